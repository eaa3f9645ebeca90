//! [`umlx5_hw::Hca`] on a real ConnectX, through the DEVX calls of rdma-core, which is loaded at run time.
//!
//! The driver writes the mailboxes of a kernel. Each is turned into what Linux and the firmware take
//! from a user process, and the driver is told by [`HostCaps::unprivileged`] not to ask for the rest.
//!
//! It has been run only on the software card, under `umlx5 run`. What it does for silicon alone
//! follows Linux, rdma-core and UCX, and says which.
//!
//! [`HostCaps::unprivileged`]: umlx5_hw::caps::HostCaps::unprivileged

mod card;
mod commands;
mod doorbell;
mod error;
mod events;
mod library;
mod objects;
mod port;
mod session;
mod states;

pub use card::Card;
pub use error::Error;
pub use session::names;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
