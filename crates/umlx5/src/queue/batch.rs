//! Checking and posting requests. A request that is refused here never reaches the card, where it
//! would stop its queue pair.

use std::ops::Range;
use std::sync::Arc;

use umlx5_driver::Pd;
use umlx5_hw::Mkey;
use umlx5_hw::wqe::{DataSegment, INLINE_HEADER, Opcode, RemoteSegment, XrcSegment};
use zerocopy::IntoBytes;

use super::op::Route;
use super::options::{MAX_NUMBER, MAX_PIECES};
use super::slots::Report;
use crate::error::{at_most, or_reject, require, within};
use crate::region::iova;
use crate::{
    Access, Error, Mapping, Memory, Op, Operation, QueuePair, Rejected, Result, Transport,
};

/// Posts requests behind one doorbell, which rings when this is dropped. It holds no lock.
#[derive(Debug)]
pub struct Batch<'a> {
    qp: &'a QueuePair,
    has_posted: bool,
}

impl<'a> Batch<'a> {
    #[inline]
    pub(super) fn new(qp: &'a QueuePair) -> Self {
        Self { qp, has_posted: false }
    }

    /// As [`QueuePair::post`].
    #[inline(always)]
    pub fn post(&mut self, id: u64, op: Op<'_>) -> Result<(), Rejected<Memory>> {
        let (qp, opcode) = (self.qp, op.opcode);
        let range = or_reject!(self.check(&op), op.memory);
        let shared_queue;
        let route = match op.route {
            Route::Peer => &[],
            Route::Datagram(handle) => handle.0.as_bytes(),
            Route::SharedQueue(number) => {
                shared_queue = XrcSegment::new().with_srq(number);
                shared_queue.as_bytes()
            }
        };
        let remote = RemoteSegment::new().with_address(iova(op.remote.address));
        let (remote, operands) = (remote.with_key(Mkey(op.remote.key)), op.operands);
        let remote = if opcode.has_remote_segment() { remote.as_bytes() } else { &[] };
        let operands = if opcode.is_atomic() { operands.as_bytes() } else { &[] };
        let length = range.len();
        if let Some(bytes) = op.inline.filter(|_| length != 0) {
            let header = DataSegment::new().with_inline(true).with_length(length);
            let parts = [route, remote, &header.as_bytes()[..INLINE_HEADER], &bytes[range]];
            qp.with_send_queue(|queue| queue.transfer(id, op, length, &parts))?;
        } else {
            let mut list = List::new();
            let pieces =
                or_reject!(list.fill(&qp.pd, qp.options.pieces, &op.memory, range), op.memory);
            let parts = [route, remote, operands, pieces.as_bytes()];
            qp.with_send_queue(|queue| queue.transfer(id, op, length, &parts))?;
        }
        self.has_posted = true;
        Ok(())
    }

    /// Returns the bytes of its local memory that `op` moves.
    #[inline(always)]
    fn check(&self, op: &Op<'_>) -> Result<Range<usize>> {
        let range = within(op.range, op.inline.map_or_else(|| op.memory.len(), <[u8]>::len))?;
        let length = range.len();
        at_most("the length of a message", length, self.qp.max_message)?;
        check_route(self.qp.options.transport, op)?;
        if op.inline.is_some() {
            at_most("the length of inline data", length, self.qp.options.inline)?;
        }
        if op.opcode.has_remote_segment() {
            within(..length, op.remote.length)?;
        }
        if op.opcode.is_atomic() {
            require(self.qp.pd.device().caps().atomic(), || {
                Error::Unsupported("atomic operations")
            })?;
            require(length == size_of::<u64>() && op.remote.address.is_multiple_of(8), || {
                Error::Invalid("an atomic operation takes 8 local bytes and an aligned remote word")
            })?;
        }
        Ok(range)
    }

    /// As [`QueuePair::map`].
    #[inline]
    pub fn map(
        &mut self,
        memory: impl Into<Memory>,
        access: Access,
    ) -> Result<Mapping, Rejected<Memory>> {
        let (qp, memory) = (self.qp, memory.into());
        self.has_posted = true;
        let load = qp.with_send_queue(|queue| queue.map(memory, access, &qp.pd))?;
        Ok(Mapping::new(load, qp.link.clone()))
    }

    /// As [`QueuePair::invalidate`].
    #[inline]
    pub fn invalidate(&mut self, id: u64, mut mapping: Mapping) -> Result<(), Rejected<Mapping>> {
        let Some(load) = mapping.surrender(&self.qp.link) else {
            return Err(Rejected::new(Error::WrongQueuePair, mapping));
        };
        self.qp.with_send_queue(|queue| queue.invalidate(id, load, Report::Always));
        self.has_posted = true;
        Ok(())
    }
}

#[inline(always)]
fn check_route(transport: Transport, op: &Op<'_>) -> Result<()> {
    let is_plain_send = matches!(op.opcode, Opcode::SEND | Opcode::SEND_IMMEDIATE);
    let broken = match (transport, op.route) {
        (Transport::Reliable, Route::Peer) => return Ok(()),
        (Transport::Unreliable, Route::Peer) => {
            (!is_plain_send && op.operation() != Operation::Write).then_some(
                "an unreliable connection carries only writes, and sends that do not invalidate",
            )
        }
        (Transport::Datagram { .. }, Route::Datagram(_)) => {
            (!is_plain_send).then_some("a datagram is a send, with or without immediate data")
        }
        (Transport::Xrc, Route::SharedQueue(number)) => {
            return at_most("the number of a shared queue", number as usize, MAX_NUMBER as usize);
        }
        (Transport::Datagram { .. }, _) => Some("a datagram needs an address, from `Op::to`"),
        (Transport::Xrc, _) => Some("an XRC request needs a shared queue, from `Op::via`"),
        _ => Some("a connected queue pair reaches only its peer"),
    };
    broken.map_or(Ok(()), |rule| Err(Error::Invalid(rule)))
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.has_posted {
            self.qp.link.ring_doorbell();
        }
    }
}

/// Room for a scatter or gather list. The long one is not even cleared unless it is needed.
pub(super) struct List {
    one: [DataSegment; 1],
    many: Option<[DataSegment; MAX_PIECES]>,
}

impl List {
    #[inline]
    pub(super) fn new() -> Self {
        Self { one: [DataSegment::new()], many: None }
    }

    /// Names the bytes of `memory` in `range`.
    #[inline]
    pub(super) fn fill(
        &mut self,
        pd: &Arc<Pd>,
        most_pieces: usize,
        memory: &Memory,
        range: Range<usize>,
    ) -> Result<&[DataSegment]> {
        let segments: &mut [DataSegment] = match memory {
            Memory::Buffers(_) | Memory::Slices(_) => {
                self.many.insert([DataSegment::new(); MAX_PIECES])
            }
            _ => &mut self.one,
        };
        let (mut skip, mut left, mut count) = (range.start, range.len(), 0);
        for piece in memory.pieces() {
            let skipped = skip.min(piece.len());
            let length = left.min(piece.len() - skipped);
            (skip, left) = (skip - skipped, left - length);
            // The card would read a length of zero as 2 GiB.
            if length != 0 {
                let (key, address) = piece.locate(pd)?;
                if let Some(segment) = segments.get_mut(count) {
                    let named = DataSegment::new().with_key(key).with_address(address + skipped);
                    *segment = named.with_length(length);
                }
                count += 1;
            }
        }
        at_most("the number of pieces", count, most_pieces)?;
        Ok(&segments[..count])
    }
}
