//! How to reach a target.

use std::net::SocketAddr;
use std::time::Duration;

use umlx5::Device;

use super::channel::Channel;
use super::keys::Pools;
use super::{Initiator, Route, survey};
use crate::error::at_most;
use crate::identity::fingerprint;
use crate::{DiskInfo, Error, Result};

/// How memory is opened to the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Registration {
    /// By requests on the connection's own send queue.
    Fast,
    /// With fast memory regions, which are revoked in batches.
    Fmr,
}

/// How long an [`Initiator`] waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    /// For a command, before it aborts it, and for credits, before it reconnects: 30 s.
    pub command: Duration,
    /// For an abort, before it resets the disk, and for that, before it reconnects: 5 s.
    pub management: Duration,
    /// For each step of a login: 10 s.
    pub login: Duration,
    /// For a target that is gone or keeps failing, before requests fail: 60 s.
    pub patience: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        let [command, management, login, patience] = [30, 5, 10, 60].map(Duration::from_secs);
        Self { command, management, login, patience }
    }
}

/// How to make an [`Initiator`].
#[derive(Clone, Debug)]
#[must_use]
pub struct InitiatorOptions {
    pub(super) lun: u16,
    pub(super) guid: u64,
    name: Option<u64>,
    registration: Option<Registration>,
    pub(super) depth: usize,
    pub(super) pieces: usize,
    keys: Option<usize>,
    pub(super) timeouts: Timeouts,
}

impl Default for InitiatorOptions {
    fn default() -> Self {
        let (lun, guid, name, registration, keys, timeouts) = Default::default();
        Self { lun, guid, name, registration, depth: 64, pieces: 8, keys, timeouts }
    }
}

impl InitiatorOptions {
    /// The defaults, which each method states.
    pub fn new() -> Self {
        Self::default()
    }

    /// Which of the target's disks: 0.
    pub fn lun(self, lun: u16) -> Self {
        Self { lun, ..self }
    }

    /// The target's GUID. Linux's target needs it, and ours checks it unless it is 0, the default.
    pub fn guid(self, guid: u64) -> Self {
        Self { guid, ..self }
    }

    /// Makes it the same initiator as others of this name on this machine. Its login then ends
    /// theirs, and waits for their writes. By default each is a new one.
    pub fn name(self, name: impl AsRef<[u8]>) -> Self {
        Self { name: Some(fingerprint(name.as_ref())), ..self }
    }

    /// The default is fast registration if the card has it, and else FMRs.
    pub fn registration(self, registration: Registration) -> Self {
        Self { registration: Some(registration), ..self }
    }

    /// How many commands the target gets at once, if it takes so many: 64.
    pub fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// How long a scatter list can be: 8, and at most 255.
    pub fn pieces(self, pieces: usize) -> Self {
        Self { pieces, ..self }
    }

    /// How many keys its pool has. The default covers the worst list in every command. With fewer,
    /// commands wait for keys.
    pub fn keys(self, keys: usize) -> Self {
        Self { keys: Some(keys), ..self }
    }

    /// Replaces [`Timeouts::default`].
    pub fn timeouts(self, timeouts: Timeouts) -> Self {
        Self { timeouts, ..self }
    }

    /// Logs in to the target at `address`, and finds the disk.
    pub fn connect(&self, device: &Device, address: SocketAddr) -> Result<Initiator> {
        Initiator::new(self.route(device, address)?)
    }

    /// Describes every disk of the target at `address`.
    pub fn list(&self, device: &Device, address: SocketAddr) -> Result<Vec<DiskInfo>> {
        survey::all(&mut Channel::log_in(&self.route(device, address)?)?)
    }

    fn route(&self, device: &Device, address: SocketAddr) -> Result<Route> {
        at_most("the number of pieces", self.pieces as u64, u8::MAX.into())?;
        at_most("the depth", self.depth as u64, u16::MAX.into())?;
        let worst = Pools::keys_for(self.pieces);
        let keys = self.keys.unwrap_or(usize::MAX).min(self.depth * worst);
        if self.depth == 0 || self.pieces == 0 || keys < worst {
            return Err(Error::Invalid("there must be room and keys for one command"));
        }
        let domain = device.domain()?;
        let pools = Pools::new(&domain, self.registration, keys)?;
        let id = self.name.map_or_else(|| fastrand::u128(..), u128::from).to_be_bytes();
        Ok(Route { domain, pools, address, id, options: self.clone() })
    }
}
