//! A receive queue, and the memory that waits in it. Receives complete in order.

use std::collections::VecDeque;
use std::sync::Arc;

use umlx5_driver::ReceiveRing;
use umlx5_hw::cq::{Cqe, CqeKind};
use umlx5_hw::wqe::DataSegment;

use super::completion::Invalidation;
use super::link::{Epoch, Fate, Identity};
use crate::{Completion, Error, Failure, Memory, Operation, Rejected, Result};

pub(super) struct ReceiveQueue {
    identity: Identity,
    pub(super) fate: Arc<Fate>,
    ring: ReceiveRing,
    slots: VecDeque<(u64, Memory, Epoch)>,
    pub(super) capacity: usize,
}

impl ReceiveQueue {
    pub(super) fn new(
        ring: ReceiveRing,
        identity: Identity,
        fate: Arc<Fate>,
        capacity: usize,
    ) -> Self {
        Self { identity, fate, ring, slots: VecDeque::with_capacity(capacity), capacity }
    }

    #[inline]
    pub(super) fn post(
        &mut self,
        id: u64,
        memory: Memory,
        pieces: &[DataSegment],
    ) -> Result<(), Rejected<Memory>> {
        if self.slots.len() == self.capacity {
            return Err(Rejected::new(Error::QueueFull, memory));
        }
        self.slots.push_back((id, memory, Epoch::present()));
        self.ring.post(pieces);
        Ok(())
    }

    /// Ends the oldest receive.
    #[inline]
    pub(super) fn complete(
        &mut self,
        cqe: &Cqe,
        status: Result<(), Failure>,
    ) -> Option<Completion> {
        let ((id, memory, posted), kind) = (self.slots.pop_front()?, cqe.kind());
        let is_write = kind == CqeKind::WRITE_IMMEDIATE;
        let invalidation = Invalidation { key: cqe.immediate(), queue_pair: self.identity, posted };
        Some(Completion {
            id,
            queue_pair: self.identity.number.0,
            operation: if is_write { Operation::ReceiveWrite } else { Operation::Receive },
            length: if status.is_ok() { cqe.length() } else { 0 },
            status,
            immediate: (is_write || kind == CqeKind::SEND_IMMEDIATE).then(|| cqe.immediate()),
            memory,
            invalidation: (kind == CqeKind::SEND_INVALIDATE).then_some(invalidation),
        })
    }
}
