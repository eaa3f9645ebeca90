//! The interface of a ConnectX card, with no I/O.
//!
//! The driver and the software card share this crate and nothing else. It declares the command
//! mailboxes ([`command`]), the contexts inside them ([`mkey`], [`qp`], [`srq`], [`cq`], [`caps`]), the
//! entries of work queues ([`wqe`]) and the [`Hca`] trait that carries them. Layouts and codes
//! record their C names, so that a test can hold them to Linux's and rdma-core's headers.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("umlx5 runs on x86-64 Linux only");

#[macro_use]
pub mod layout;

pub mod caps;
pub mod command;
pub mod cq;
pub mod dc;
mod dma;
mod hca;
pub mod mkey;
mod number;
pub mod qp;
pub mod signature;
pub mod srq;
mod thread;
pub mod user;
pub mod valgrind;
pub mod wqe;

pub use dma::Dma;
pub use hca::{Cause, CommandError, Event, EventHandler, Hca, PinError, Pinned, QpAlarm};
pub use number::{Cqn, Mkey, Pdn, Qpn};
pub use thread::{join_unless_current, spawn_quiet};

/// Log2 of the smallest page, for the card and the host alike.
pub const PAGE_SHIFT: u8 = 12;
/// The smallest page, for the card and the host alike.
pub const PAGE_SIZE: usize = 1 << PAGE_SHIFT;
