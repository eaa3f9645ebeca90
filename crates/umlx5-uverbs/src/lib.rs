//! Linux's user verbs interface, answered in the caller's own process.
//!
//! The stock libibverbs and libmlx5 find a device in the tree that [`sysfs`] writes, open it, and send
//! it commands through [`ioctl`]. Each becomes a call to the driver, and each of the driver's errors
//! becomes the errno that Linux gives. The libraries write the WQEs and read the CQEs themselves.

pub mod abi;
mod call;
mod context;
mod counters;
mod device_file;
mod doorbell;
mod errno;
mod event_file;
mod explain;
mod management;
mod mapping;
mod process;
pub mod rdma_cm;
pub mod sysfs;
pub mod umad;
mod verbs;

pub use call::{VERBS_IOCTL, ioctl};
pub use explain::exiting;
pub use mapping::mapping;
pub use process::{closing, forked, highest_descriptor, memory_changing, replacing};
pub use umlx5_nic::MemoryChange;
