//! The target: a thread that takes logins, and one more for each channel.
//!
//! A channel's thread does all that the page cache can satisfy, and has workers for the rest. So a
//! slow disk or a flush holds up no other initiator.

mod channel;
mod disk;
mod login;
mod medium;
mod roll;
mod tasks;
mod work;
mod workers;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::thread::{self, JoinHandle};

use umlx5::{Device, Listener};

use crate::error::at_most;
use crate::idle::unparker;
use crate::{Error, IpNet, Result};
pub use disk::{Disk, Storage};
use roll::Roll;

/// Beyond these, logical units need another way of addressing.
const MAX_DISKS: u64 = 256;

/// How to start a [`Target`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TargetOptions {
    allowed: Vec<IpNet>,
}

impl TargetOptions {
    /// The default, which admits only initiators on the device's own fabric and at loopback.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also admits initiators in `networks`.
    pub fn allow(self, networks: impl IntoIterator<Item = IpNet>) -> Self {
        Self { allowed: self.allowed.into_iter().chain(networks).collect() }
    }

    /// Whether an initiator outside the fabric, at `address`, may log in.
    pub fn admits(&self, address: IpAddr) -> bool {
        let plain = address.to_canonical();
        let holds = |network: &IpNet| network.contains(&plain) || network.contains(&address);
        plain.is_loopback() || self.allowed.iter().any(holds)
    }

    /// Starts serving `disks` at `address`, as logical units 0, 1 and so on.
    pub fn serve(
        self,
        device: &Device,
        address: SocketAddr,
        mut disks: Vec<Disk>,
    ) -> Result<Target> {
        at_most("the number of disks", disks.len() as u64, MAX_DISKS)?;
        let guid = disks.first().ok_or(Error::Invalid("a target needs a disk"))?.id;
        disks.iter_mut().zip(0..).for_each(|(disk, lun)| disk.info.lun = lun);
        let listener = device.listen(address)?;
        let (address, device, disks) = (listener.local_address(), device.clone(), disks.into());
        let shared = Arc::new(Shared { device, disks, guid, options: self, roll: Roll::default() });
        let served = shared.clone();
        let thread = thread::Builder::new().name("srp-login".into());
        let thread = thread.spawn(move || served.take_logins(listener))?;
        Ok(Target { address, shared, thread: Some(thread) })
    }
}

/// Disks that are being served. Dropping it logs every initiator out.
pub struct Target {
    address: SocketAddr,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    device: Device,
    disks: Arc<[Disk]>,
    guid: u64,
    options: TargetOptions,
    roll: Roll,
}

impl Shared {
    fn take_logins(&self, listener: Listener) {
        let waker = unparker();
        thread::scope(|scope| {
            while !self.roll.is_closed() {
                let Poll::Ready(request) = listener.poll_next(&mut Context::from_waker(&waker))
                else {
                    thread::park();
                    continue;
                };
                let thread = thread::Builder::new().name("srp-channel".into());
                if let Err(error) = thread.spawn_scoped(scope, || login::answer(self, request)) {
                    log::warn!("cannot take a login: {error}");
                }
            }
            drop(listener);
        });
    }
}

impl Target {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Both halves of its port's identifier. It is the first disk's serial number.
    pub fn guid(&self) -> u64 {
        self.shared.guid
    }

    /// Its disks, by logical unit number.
    pub fn disks(&self) -> &[Disk] {
        &self.shared.disks
    }

    /// What to write to `add_target` of Linux's `ib_srp`, for an initiator that finds it at `address`.
    pub fn add_target_line(&self, address: SocketAddr) -> String {
        format!("id_ext={0:016x},ioc_guid={0:016x},dest={address}", self.guid())
    }

    /// Logs every initiator out, and then flushes the disks.
    pub fn stop(mut self) -> Result<()> {
        self.end_channels();
        let flushes: Vec<_> = self.disks().iter().map(Disk::flush).collect();
        Ok(flushes.into_iter().try_for_each(|flush| flush)?)
    }

    fn end_channels(&mut self) {
        self.shared.roll.close();
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            // A panic has been printed already.
            let _ = thread.join();
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.end_channels();
    }
}
