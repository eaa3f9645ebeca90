//! InfiniBand connection management (specification, chapter 12), as Linux carries it out.
//!
//! The [`Machine`] is the protocol: it takes calls, datagrams and the time, and returns actions. A
//! [`Manager`] runs one on a share of queue pair 1. Linux has one manager for a host, and here each
//! open device has its own: what they must agree on goes through a [`Host`], and [`Steering`] says
//! which of them a datagram is for. Nothing here knows which link carries it.

mod endpoint;
mod error;
mod host;
mod machine;
mod manager;
mod ports;
mod steering;
mod terms;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use endpoint::{Address, Endpoint};
pub use error::Error;
pub use host::{Holder, Host, Seat, Ticket, Watch};
pub use machine::{Action, Arrival, Event, Identity, Machine};
pub use manager::{Bound, Connection, Incoming, Mailbox, Manager, Route};
pub use ports::{Binding, Sharing, Stage};
pub use steering::Steering;
pub use terms::{Offer, Terms, Transport, address_path};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From the kernel, since a generator's state would be the same on both sides of a `fork`.
pub fn random() -> u32 {
    let mut bytes = [0; 4];
    let flags = rustix::rand::GetRandomFlags::empty();
    match rustix::rand::getrandom(&mut bytes, flags) {
        Ok(_) => u32::from_ne_bytes(bytes),
        Err(_) => fastrand::u32(..),
    }
}
