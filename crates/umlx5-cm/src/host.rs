//! What the managers of one host share.

use std::ops::Range;

use umlx5_wire::PathRecord;
use umlx5_wire::cm::CommId;
use umlx5_wire::ip::ServiceId;

use crate::{Address, Binding, Error};

/// A manager's number on its host, below [`Seat::COUNT`]. It is the top of each communication ID
/// that the manager gives out, so an ID says whose it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat(pub u32);

impl Seat {
    /// How many there are.
    pub const COUNT: u32 = 1 << 10;
    const IDS: u32 = u32::MAX / Self::COUNT + 1;

    /// The seat that gave out `id`.
    pub fn of(id: CommId) -> Self {
        Self(id.0 / Self::IDS)
    }

    /// The IDs that it may give out. None is zero.
    pub fn ids(self) -> Range<u32> {
        self.0 * Self::IDS + 1..self.0 * Self::IDS + (Self::IDS - 1)
    }
}

/// Names one of a manager's bindings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub usize);

/// A binding of some living manager.
#[derive(Clone, Copy, Debug)]
pub struct Holder {
    /// Whose it is.
    pub seat: Seat,
    /// Which of theirs.
    pub ticket: Ticket,
    /// What it holds.
    pub binding: Binding,
}

/// Returns whether a manager has gone. It is called often.
pub type Watch = Box<dyn Fn() -> bool + Send>;

/// One manager's view of its host. A manager's bindings end with it, however it ends.
pub trait Host: Send + Sync {
    /// This manager's seat.
    fn seat(&self) -> Seat;

    /// Shows a binding to all. Of two managers that each post and then look, one sees the other's.
    fn post(&self, binding: &Binding) -> Result<Ticket, Error>;

    /// Changes the stage or the sharing of a binding, with the same guarantee.
    fn amend(&self, ticket: Ticket, binding: &Binding);

    /// Takes a binding down.
    fn withdraw(&self, ticket: Ticket);

    /// The bindings of a port.
    fn holders(&self, service: ServiceId) -> Result<Vec<Holder>, Error>;

    /// Whether `address`, which is no wildcard, is one of the device's.
    fn owns(&self, address: Address) -> bool;

    /// The source address and the path that lead to `destination`. If that is on this host,
    /// `listener` is who listens there.
    fn route(&self, destination: Address, listener: Option<Seat>) -> Option<(Address, PathRecord)>;

    /// A watch on the manager in `seat`, unless `path` leads to another host.
    fn watch(&self, path: &PathRecord, seat: Seat) -> Option<Watch>;
}
