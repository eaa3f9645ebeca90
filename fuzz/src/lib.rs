//! Fuzz targets for every decoder, which `cargo xtask fuzz` runs under libFuzzer.
//!
//! A target takes any bytes and panics at a finding. Those with state read their input as a
//! `script` of steps. Where a step names memory that the card trusts, the address is first moved into
//! the `arena`, so any crash is ours.

mod arena;
mod card;
mod ingress;
mod mailboxes;
mod nbd;
mod packets;
mod rdma_cm;
mod script;
mod srp;
#[cfg(test)]
mod tests;
mod uverbs;
mod wqes;

use std::net::Ipv4Addr;

use tempfile::TempDir;
use umlx5_fabric::Fabric;
use umlx5_nic::model::Choice;

use crate::arena::Arena;

/// One decoder, or a family of them.
pub struct Target {
    /// What `cargo xtask fuzz` calls it.
    pub name: &'static str,
    /// Tries one input.
    pub run: fn(&Rig, &[u8]) -> Tally,
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($name:ident),*) => {
        &[$(Target { name: stringify!($name), run: $name::run, seeds: $name::seeds }),*]
    };
}

/// Every target.
pub const TARGETS: &[Target] =
    targets![mailboxes, wqes, uverbs, rdma_cm, packets, ingress, srp, nbd];

/// How the parts of an input fared, which shows whether a seed is as valid as it is meant to be.
#[derive(Debug, Default)]
pub struct Tally(Vec<bool>);

impl Tally {
    fn note(&mut self, is_accepted: bool) {
        self.0.push(is_accepted);
    }

    /// Whether something was accepted, and nothing refused.
    pub fn is_clean(&self) -> bool {
        !self.0.is_empty() && !self.0.contains(&false)
    }
}

/// What lasts from one input to the next. A process can have only one at a time.
pub struct Rig {
    arena: Arena,
    infiniband: Fabric,
    ethernet: Fabric,
    _folder: TempDir,
}

impl Rig {
    /// Maps the arena and makes the fabrics.
    pub fn new() -> Result<Self, Box<dyn std::error::Error>> {
        let (folder, mut choice) = (TempDir::with_prefix("umlx5-fuzz-")?, Choice::default());
        // A longer message takes no other path, only more time.
        choice.set("log_max_msg", "18")?;
        let infiniband = Fabric::open(Some(&folder.path().join("ib")), &choice.settings())?;
        choice.set_roce(&loopback(1).to_string())?;
        let ethernet = Fabric::open(Some(&folder.path().join("roce")), &choice.settings())?;
        Ok(Self { arena: Arena::map()?, infiniband, ethernet, _folder: folder })
    }
}

/// An address on loopback that no other process uses.
fn loopback(host: u8) -> Ipv4Addr {
    let [_, top, high, low] = std::process::id().to_be_bytes();
    Ipv4Addr::new(127, 0x40 | host << 4 | top & 0xf, high, low)
}
