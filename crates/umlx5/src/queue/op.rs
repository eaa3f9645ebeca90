//! Requests that move data.

use std::ops::{Bound, RangeBounds};

use umlx5_hw::wqe::{AtomicSegment, Opcode, SendFlags};

use crate::{AddressHandle, Memory, Operation, Remote};

/// What a send or a write carries. Bytes and every kind of [`Memory`] convert with `into`.
#[derive(Debug)]
pub enum Data<'a> {
    /// A few bytes, which are copied into the request as it is posted and need no registration.
    Inline(&'a [u8]),
    /// Memory, which the request keeps until it completes.
    Memory(Memory),
}

impl<T: Into<Memory>> From<T> for Data<'_> {
    #[inline]
    fn from(memory: T) -> Self {
        Self::Memory(memory.into())
    }
}

impl<'a> From<&'a [u8]> for Data<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self::Inline(bytes)
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Data<'a> {
    #[inline]
    fn from(bytes: &'a [u8; N]) -> Self {
        Self::Inline(bytes)
    }
}

/// Where a request goes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Route<'a> {
    Peer,
    Datagram(&'a AddressHandle),
    SharedQueue(u32),
}

/// A request for [`QueuePair::post`](crate::QueuePair::post).
///
/// It moves as many bytes as its local memory has. Its [`Remote`] must have at least as many.
#[derive(Debug)]
#[must_use]
pub struct Op<'a> {
    pub(super) opcode: Opcode,
    pub(super) flags: SendFlags,
    /// Immediate data, or the key to invalidate.
    pub(super) immediate: u32,
    pub(super) route: Route<'a>,
    pub(super) remote: Remote,
    pub(super) operands: AtomicSegment,
    pub(super) range: (Bound<usize>, Bound<usize>),
    pub(super) inline: Option<&'a [u8]>,
    pub(super) memory: Memory,
}

impl<'a> Op<'a> {
    #[inline]
    fn new(opcode: Opcode, data: Data<'a>, remote: Remote, immediate: u32) -> Self {
        let (inline, memory) = match data {
            Data::Inline(bytes) => (Some(bytes), Memory::None),
            Data::Memory(memory) => (None, memory),
        };
        let (flags, range) = (SendFlags::SIGNALLED, (Bound::Unbounded, Bound::Unbounded));
        let (route, operands) = (Route::Peer, AtomicSegment::new());
        Self { opcode, flags, immediate, route, remote, operands, range, inline, memory }
    }

    /// Sends a message, which fills the peer's next receive.
    #[inline]
    pub fn send(data: impl Into<Data<'a>>) -> Self {
        Self::new(Opcode::SEND, data.into(), Remote::default(), 0)
    }

    /// Sends a message, and a number that the peer finds in its completion.
    #[inline]
    pub fn send_with_immediate(data: impl Into<Data<'a>>, immediate: u32) -> Self {
        Self::new(Opcode::SEND_IMMEDIATE, data.into(), Remote::default(), immediate)
    }

    /// Sends a message, and invalidates the `key` of the peer's mapping or window of type 2.
    #[inline]
    pub fn send_with_invalidate(data: impl Into<Data<'a>>, key: u32) -> Self {
        Self::new(Opcode::SEND_INVALIDATE, data.into(), Remote::default(), key)
    }

    /// Writes to the peer's memory, without its taking part.
    #[inline]
    pub fn write(data: impl Into<Data<'a>>, to: Remote) -> Self {
        Self::new(Opcode::WRITE, data.into(), to, 0)
    }

    /// Writes, and then completes the peer's next receive with a number.
    #[inline]
    pub fn write_with_immediate(data: impl Into<Data<'a>>, to: Remote, immediate: u32) -> Self {
        Self::new(Opcode::WRITE_IMMEDIATE, data.into(), to, immediate)
    }

    /// Reads the peer's memory.
    #[inline]
    pub fn read(into: impl Into<Memory>, from: Remote) -> Self {
        Self::new(Opcode::READ, Data::Memory(into.into()), from, 0)
    }

    /// Adds to an aligned word of the peer's. Its former value lands in the eight bytes of `old`.
    #[inline]
    pub fn fetch_add(old: impl Into<Memory>, word: Remote, addend: u64) -> Self {
        let operands = AtomicSegment::new().with_swap_or_add(addend);
        Self { opcode: Opcode::FETCH_ADD, operands, ..Self::read(old, word) }
    }

    /// Sets such a word to `new` if it is `expected`. Its former value lands in `old` either way.
    #[inline]
    pub fn compare_swap(old: impl Into<Memory>, word: Remote, expected: u64, new: u64) -> Self {
        let operands = AtomicSegment::new().with_swap_or_add(new).with_compare(expected);
        Self { opcode: Opcode::COMPARE_SWAP, operands, ..Self::read(old, word) }
    }

    /// Says where a datagram goes.
    #[inline]
    pub fn to(self, handle: &'a AddressHandle) -> Self {
        Self { route: Route::Datagram(handle), ..self }
    }

    /// Names the [shared receive queue](crate::SharedReceiveQueue::number) that an XRC request is for.
    /// A write, read or atomic operation uses the keys of that queue's domain.
    #[inline]
    pub fn via(self, shared_queue: u32) -> Self {
        Self { route: Route::SharedQueue(shared_queue), ..self }
    }

    /// Uses only these bytes of the local memory. All of it still comes back.
    #[inline]
    pub fn range(self, range: impl RangeBounds<usize>) -> Self {
        Self { range: (range.start_bound().cloned(), range.end_bound().cloned()), ..self }
    }

    /// Yields a completion only if it fails, which suits inline data and slices.
    ///
    /// It keeps its place in the queue, and its memory, until a later request's completion is polled.
    /// Its memory is then dropped. The queue pair asks the card for such completions by itself if need
    /// be, so a stream of these needs only an occasional [poll](crate::CompletionQueue::poll).
    #[inline]
    pub fn unsignalled(self) -> Self {
        Self { flags: self.flags - SendFlags::SIGNALLED, ..self }
    }

    /// Starts only once earlier reads and atomic operations have completed.
    #[inline]
    pub fn fenced(self) -> Self {
        Self { flags: self.flags | SendFlags::FENCE, ..self }
    }

    /// Wakes a peer that waits for solicited messages only.
    #[inline]
    pub fn solicited(self) -> Self {
        Self { flags: self.flags | SendFlags::SOLICITED, ..self }
    }

    #[inline]
    pub(super) fn operation(&self) -> Operation {
        match self.opcode {
            Opcode::WRITE | Opcode::WRITE_IMMEDIATE => Operation::Write,
            Opcode::READ => Operation::Read,
            opcode if opcode.is_atomic() => Operation::Atomic,
            _ => Operation::Send,
        }
    }
}
