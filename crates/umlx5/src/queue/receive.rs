//! A receive queue, of one queue pair or shared, and the memory that waits in it.

use std::num::NonZeroU64;
use std::sync::Arc;

use umlx5_driver::{Pd, ReceiveRing, SharedRing};
use umlx5_hw::cq::{Cqe, CqeKind};
use umlx5_hw::wqe::DataSegment;

use super::batch::List;
use super::completion::{Invalidation, Note};
use super::datagram::Headers;
use super::link::{Epoch, Identity};
use super::queues::Queues;
use crate::error::or_reject;
use crate::{Completion, CompletionQueue, Error, Failure, Memory, Operation, Rejected, Result};

pub(super) enum Ring {
    Own(ReceiveRing),
    Shared(SharedRing),
}

pub(super) struct ReceiveQueue {
    ring: Ring,
    /// By the place of the WQE in the ring.
    slots: Box<[Option<(u64, Memory, Epoch)>]>,
    taken: usize,
    pub(super) capacity: usize,
    /// For a queue of datagrams.
    headers: Option<Headers>,
}

/// What posting to a receive queue needs outside its lock.
pub(super) struct Intake {
    pub(super) cq: CompletionQueue,
    pub(super) pd: Arc<Pd>,
    pub(super) pieces: usize,
}

impl Intake {
    /// Posts `memory` to the queue that `find` picks.
    #[inline]
    pub(super) fn post(
        &self,
        id: u64,
        memory: Memory,
        find: impl FnOnce(&mut Queues) -> Result<&mut ReceiveQueue>,
    ) -> Result<(), Rejected<Memory>> {
        let usable = 0..memory.len().min(1 << self.pd.device().caps().log_max_msg());
        let mut list = List::new();
        let pieces = or_reject!(list.fill(&self.pd, self.pieces, &memory, usable), memory);
        let mut queues = self.cq.queues();
        or_reject!(find(&mut queues), memory).post(id, memory, pieces)
    }
}

impl ReceiveQueue {
    /// The ring has `entries`, a power of two, and `headers` has as many.
    pub(super) fn new(
        ring: Ring,
        entries: usize,
        capacity: usize,
        headers: Option<Headers>,
    ) -> Self {
        Self { ring, slots: (0..entries).map(|_| None).collect(), taken: 0, capacity, headers }
    }

    #[inline]
    fn place(&self, wqe: u16) -> usize {
        usize::from(wqe) & (self.slots.len() - 1)
    }

    #[inline]
    fn head(&self) -> Option<u16> {
        match &self.ring {
            Ring::Own(ring) => Some(ring.head()),
            Ring::Shared(ring) => ring.head(),
        }
    }

    #[inline]
    fn post(
        &mut self,
        id: u64,
        memory: Memory,
        pieces: &[DataSegment],
    ) -> Result<(), Rejected<Memory>> {
        let Some(wqe) = self.head().filter(|_| self.taken < self.capacity) else {
            return Err(Rejected::new(Error::QueueFull, memory));
        };
        let place = self.place(wqe);
        // Never drops a live one: own receives complete in order, and a shared WQE is free.
        self.slots[place] = Some((id, memory, Epoch::present()));
        self.taken += 1;
        let pieces = self.headers.as_mut().map_or(pieces, |room| room.prepend(place, pieces));
        match &mut self.ring {
            Ring::Own(ring) => ring.post(pieces),
            Ring::Shared(ring) => drop(ring.post(pieces)),
        }
        Ok(())
    }

    /// The WQEs that have not completed. Those of one queue pair come oldest first.
    pub(super) fn outstanding(&self) -> Vec<u16> {
        let head = self.head().unwrap_or(0);
        let all = (0..=u16::MAX).take(self.slots.len()).map(|step| head.wrapping_add(step));
        all.filter(|&wqe| self.slots[self.place(wqe)].is_some()).collect()
    }

    /// Ends the receive that `cqe` names, which came through the queue pair `receiver`.
    #[inline(never)]
    pub(super) fn complete(
        &mut self,
        cqe: &Cqe,
        receiver: Option<Identity>,
        status: Result<(), Failure>,
        time: Option<NonZeroU64>,
    ) -> Option<Completion> {
        let (place, kind) = (self.place(cqe.wqe_counter()), cqe.kind());
        let (id, memory, posted) = self.slots[place].take()?;
        self.taken -= 1;
        if let Ring::Shared(ring) = &mut self.ring {
            ring.recycle(place.try_into().ok()?);
        }
        let (length, note) = match &self.headers {
            _ if status.is_err() => (0, Note::None),
            Some(headers) => headers.describe(place, cqe),
            None if kind == CqeKind::SEND_INVALIDATE => {
                let queue_pair = receiver.unwrap_or_else(|| Identity::new(cqe.qpn()));
                let proof = Invalidation { key: cqe.immediate(), queue_pair, posted };
                (cqe.length(), Note::Invalidation(proof))
            }
            None => (cqe.length(), Note::None),
        };
        let is_write = kind == CqeKind::WRITE_IMMEDIATE;
        Some(Completion {
            id,
            queue_pair: cqe.qpn().0,
            operation: if is_write { Operation::ReceiveWrite } else { Operation::Receive },
            length,
            status,
            immediate: (is_write || kind == CqeKind::SEND_IMMEDIATE).then(|| cqe.immediate()),
            memory,
            note,
            time,
        })
    }
}
