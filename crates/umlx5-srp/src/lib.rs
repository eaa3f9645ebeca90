//! Disks over the SCSI RDMA Protocol, on the public [`umlx5`] API.
//!
//! A [`Target`] serves files and block devices. An [`Initiator`] reaches one remote disk, with a fresh
//! memory key for every command, and an [`nbd::Export`] offers that disk to other programs.
//!
//! ```
//! use umlx5_srp::{Disk, InitiatorOptions, Request, TargetOptions};
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("disk");
//! # std::fs::write(&path, vec![0; 1 << 20])?;
//! # let device = umlx5::Device::options().fabric(folder.path().join("fabric")).open()?;
//!
//! let disks = vec![Disk::open(&path)?];
//! let target = TargetOptions::new().serve(&device, "127.0.0.1:0".parse()?, disks)?;
//!
//! let mut disk = InitiatorOptions::new().connect(&device, target.address())?;
//! let mut block = disk.domain().allocate(512)?;
//! block[..5].copy_from_slice(b"hello");
//! disk.run(Request::write(4096, block).durable())?;
//! assert_eq!(&std::fs::read(&path)?[4096..][..5], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Logins, lost connections and disk errors are reported through the `log` crate.

#[macro_use]
mod declare;

mod error;
mod identity;
mod idle;
mod initiator;
pub mod iu;
pub mod nbd;
pub mod scsi;
mod target;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use error::{Error, Result};
pub use initiator::{Done, Initiator, InitiatorOptions, Registration, Request, Timeouts};
pub use ipnet::IpNet;
pub use scsi::DiskInfo;
pub use target::{Disk, Storage, Target, TargetOptions};

/// The most bytes in one command, at either end.
const MAX_TRANSFER: usize = 1 << 20;

/// A size as the wire has it. One that does not fit becomes the largest that does.
fn narrow(size: usize) -> u32 {
    size.try_into().unwrap_or(u32::MAX)
}

/// The same for a size that came as 64 bits.
fn size(bytes: u64) -> usize {
    bytes.try_into().unwrap_or(usize::MAX)
}

/// What these locks guard is whole at every step, so a panic elsewhere spoils nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
