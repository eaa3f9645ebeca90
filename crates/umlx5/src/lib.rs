//! Safe RDMA on the mlx5 driver, with a software ConnectX built in.
//!
//! It needs no card, no C library and no `umlx5 run`, and talks to stock programs on the same fabric.
//!
//! ```
//! use umlx5::{Access, Device, Op, QueuePairOptions};
//! # let fabric = tempfile::tempdir()?;
//! # unsafe { std::env::set_var("UMLX5_FABRIC", fabric.path()) };
//!
//! let device = Device::open()?;
//! let (domain, cq) = (device.domain()?, device.completion_queue(1024)?);
//! let qp = domain.queue_pair(&cq, &QueuePairOptions::new())?;
//! qp.connect(qp.address())?; // Usually a peer's address.
//!
//! let target = domain.register(domain.allocate(5)?, Access::WRITE)?;
//! qp.post(1, Op::write(b"hello", target.remote()))?;
//! cq.wait(std::time::Duration::from_secs(10))?.status?;
//! assert_eq!(&target.deregister()?[..], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Who has the memory
//!
//! A [`Buffer`] is plain bytes that only its owner can reach. Whatever lets the card or a peer at
//! them takes the buffer by value, and gives it back once they no longer can:
//!
//! | Given to | Which lets | Comes back from |
//! |---|---|---|
//! | [`QueuePair::post`], [`QueuePair::receive`] | the card use it once | the [`Completion`] |
//! | [`Domain::register`] | peers and [`Slice`]s use it at any time | [`Region::deregister`] |
//! | [`QueuePair::map`] | peers use it for one request | [`QueuePair::invalidate`] |
//! | [`FmrPool::map`] | the same, on an older scheme | [`FmrPool::reclaim`] |
//! | a call that fails | nobody use it | the [`Rejected`] |
//!
//! No guarantee rests on a destructor being run: what is forgotten is merely leaked. Dropping
//! anything is safe at any time, as its memory is freed only when the card is done with it. If a card
//! ever fails so that a key may still be live, that key's memory is leaked too.
//!
//! Every object keeps its parents alive, and is `Send` and `Sync`. A child of `fork` must neither use
//! nor drop its parent's.

mod connection;
mod device;
mod domain;
mod error;
mod events;
#[cfg(test)]
mod failures;
mod memory;
#[cfg(doctest)]
mod misuse;
mod pool;
mod queue;
mod real;
mod region;
pub mod soft;
mod wake;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use connection::{Connecting, Connection, Listener, Request};
pub use device::{Capabilities, Device, Hardware, Port, Traffic};
pub use domain::Domain;
pub use error::{ConnectionError, DriverError, Error, Rejected, Result};
pub use events::{Event, Events};
pub use memory::{Buffer, Memory};
pub use pool::{FmrMapping, FmrPool, FmrPoolOptions, Mapping};
pub use queue::{
    Address, AddressHandle, Batch, Cause, Completion, CompletionQueue, Data, Failure, Group, Op,
    Operation, Peer, QueuePair, QueuePairOptions, SharedReceiveOptions, SharedReceiveQueue, State,
    Status, Transport, XrcDomain, XrcTarget,
};
pub use region::{
    Access, AddressSpace, Layout, Region, RegionOptions, Remote, Slice, Stripe, Window, WindowKind,
};
pub use soft::DeviceOptions;

/// The driver's cache of free keys, as [`Device::cache_report`] and [`Device::tune_cache`] see it.
pub mod cache {
    pub use umlx5_driver::cache::{BucketReport, Kind, Profile, Tuning};
}

/// No lock here is held across a caller's code, so a caller's panic leaves nothing half done.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
