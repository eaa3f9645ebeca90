//! Names that survive a restart.

use std::fs;

/// A number for `name` on this machine. It is FNV-1a, which unlike Rust's hashers never changes.
pub(crate) fn fingerprint(name: &[u8]) -> u64 {
    let machine = fs::read("/etc/machine-id").unwrap_or_default();
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    machine.iter().chain(name).fold(0xcbf2_9ce4_8422_2325, mix)
}
