//! The only way from the driver to a card.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use crate::command::{Command, Status};
use crate::wqe::AddressVector;
use crate::{Cqn, Mkey, Pdn, Qpn};

/// The rule that a card saw broken. The software card's causes are typed and can be downcast.
pub type Cause = Arc<dyn std::error::Error + Send + Sync>;

/// Receives a card's events, on whichever thread ran the card and with none of its locks held.
pub type EventHandler = Box<dyn Fn(Event) + Send + Sync>;

/// A host channel adapter, as a driver reaches silicon.
pub trait Hca: Send + Sync {
    /// Runs the firmware command in `input`, and writes its answer and status to `output`.
    ///
    /// # Safety
    /// The card trusts addresses. Memory named by the command, or later by a UMR on a queue pair
    /// that it creates with `fast_registration`, must stay valid until the object is destroyed or the key freed.
    unsafe fn execute(&self, input: &[u8], output: &mut [u8]) -> Result<(), CommandError>;

    /// Makes `range` of this process reachable by the card, for the keys and queues of `pd`. Queues
    /// name their memory by process address, and an unprivileged card pins that by itself.
    fn pin(&self, range: Range<usize>, writable: bool, pd: Pdn) -> Result<Pinned, PinError>;

    /// Undoes a [`Hca::pin`] of `length` bytes. No key or queue may still use the memory.
    fn unpin(&self, pinned: Pinned, length: usize);

    /// Checks that `range` could be pinned, for memory that is paged on demand and so is not.
    fn probe(&self, range: Range<usize>, writable: bool, pd: Pdn) -> Result<(), PinError> {
        self.pin(range.clone(), writable, pd).map(|pinned| self.unpin(pinned, range.len()))
    }

    /// Says that the send doorbell record of `qpn` has advanced.
    fn ring_doorbell(&self, qpn: Qpn);

    /// Asks for one [`Event::Completion`], as soon as `cqn` holds an entry that software has not
    /// consumed and that no event has covered.
    fn arm(&self, cqn: Cqn, solicited_only: bool);

    /// Lends the caller's thread to the card. Returns whether that may have written a completion.
    fn progress(&self) -> bool;

    /// Sets the receiver of events. Only the first call counts.
    fn on_event(&self, handler: EventHandler);

    /// Adds to the way of a datagram what only the kernel can find, such as a MAC address.
    fn route(&self, to: AddressVector) -> Result<AddressVector, Cause> {
        Ok(to)
    }
}

/// How a card names pinned memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pinned {
    /// By page addresses, contiguous from this one, which names the first byte. They go in MTTs.
    Address(usize),
    /// By a key that covers it at its process addresses. Pieces of it go in KLMs.
    Handle(Mkey),
}

/// Why memory cannot be pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PinError {
    /// Part of the range is not mapped, or lies past the end of its file.
    #[error("no readable memory is mapped at or after {0:#x}")]
    Unmapped(usize),
    /// Part of the range may not be written.
    #[error("the memory at or after {0:#x} is not writable")]
    ReadOnly(usize),
    /// The kernel failed with this errno.
    #[error("the kernel cannot pin the memory, which `ulimit -l` limits: {}", std::io::Error::from_raw_os_error(*.0))]
    Refused(i32),
    /// The process may not lock so much memory.
    #[error(
        "{wanted} bytes of pages, with the {held} that are pinned, exceed the locked-memory limit of {limit}"
    )]
    Limit {
        /// The bytes of the pages that the range touches.
        wanted: usize,
        /// Those that the process has pinned already.
        held: usize,
        /// Those that it may pin.
        limit: usize,
    },
}

/// A command that the firmware refused. It changed nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{command:?} failed with {status:?}: {cause}")]
pub struct CommandError {
    /// What was asked.
    pub command: Command,
    /// The status in the answer.
    pub status: Status,
    /// Why.
    pub cause: Cause,
}

/// What an interrupt would tell the driver.
#[derive(Clone, Debug)]
pub enum Event {
    /// An armed CQ has an entry.
    Completion(Cqn),
    /// A CQ had no room for an entry, and takes no more.
    CqOverrun(Cqn),
    /// A queue pair that cannot send yet received its first packet.
    Established(Qpn),
    /// A queue pair that was asked to has drained its send queue.
    Drained(Qpn),
    /// A request to an armed DC target carried the wrong access key.
    KeyViolation(Qpn),
    /// A DC target that was asked to has ended all its connections.
    TargetDrained(Qpn),
    /// A queue pair in the error state will take no more WQEs from its shared receive queue.
    LastReceive(Qpn),
    /// The shared receive queue with this number has fallen below its limit.
    SrqLimit(u32),
    /// A queue pair entered the error state, or stopped sending, by itself.
    QpFailed {
        /// Which one.
        qpn: Qpn,
        /// Set where no completion carries the error.
        alarm: Option<QpAlarm>,
        /// Why.
        cause: Cause,
    },
    /// A queue pair waits for pages of an on-demand key, until `PAGE_FAULT_RESUME`.
    PageFault {
        /// The queue pair that waits.
        qpn: Qpn,
        /// What to resume it with.
        token: u32,
        /// The key that lacks pages.
        key: Mkey,
        /// The I/O addresses that the access needs.
        range: Range<usize>,
        /// Whether the access writes them.
        write: bool,
    },
    /// The port has gone down or come up.
    Port {
        /// Whether it carries traffic now.
        active: bool,
    },
    /// The card has stopped for good. It touches no memory from now on.
    InternalError,
}

/// The asynchronous error that a queue pair's failure raises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpAlarm {
    /// The peer broke a rule of access.
    Access,
    /// The peer's request made no sense.
    InvalidRequest,
    /// The queue pair cannot report through its CQ.
    Fatal,
}
