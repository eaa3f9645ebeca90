//! Disks over the SCSI RDMA Protocol (SRP), on the public API of [`umlx5`].
//!
//! A [`Target`] serves files and block devices. An [`Initiator`] reaches them, or those of Linux's
//! target, and opens its memory to the target for one command at a time. [`nbd`] offers such a disk to
//! other programs.
//!
//! ```
//! use umlx5_srp::{Disk, Initiator, Io, Target};
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("disk.img");
//! # std::fs::write(&path, [0; 8192])?;
//! # let device = umlx5::Device::options().fabric(folder.path().join("fabric")).open()?;
//!
//! let target = Target::start(&device, "127.0.0.1:0", vec![Disk::open(&path, false)?], &[])?;
//!
//! let mut initiator = Initiator::options().log_in(&device, target.address())?;
//! let mut block = initiator.domain().allocate(4096)?;
//! block.fill(42);
//! initiator.run(0, Io::write(4096, block).durable())?;
//! assert_eq!(std::fs::read(&path)?[4096..], [42; 4096]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[macro_use]
mod declare;

mod error;
mod initiator;
pub mod iu;
pub mod nbd;
pub mod scsi;
mod sleep;
mod spares;
mod target;

pub use error::{Error, Result};
pub use initiator::{Done, Initiator, InitiatorOptions, Io, Registration, Statistics};
pub use ipnet::IpNet;
pub use scsi::DiskInfo;
pub use target::{Disk, Storage, Target};

/// A length that a limit has already held to 32 bits.
fn narrow(length: usize) -> u32 {
    u32::try_from(length).expect("transfers are far shorter than 4 GiB")
}
