//! What a completion queue's lock guards: its ring, and the work queues that report to it.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use umlx5_driver::CqRing;
use umlx5_hw::Qpn;
use umlx5_hw::cq::{Cqe, CqeKind};

use super::link::Fate;
use super::receive::ReceiveQueue;
use super::send::SendQueue;
use crate::error::at_most;
use crate::{Completion, DriverError, Failure, Result, Status};

pub(super) struct Queues {
    ring: CqRing,
    /// Completions that had to leave the ring before they were asked for.
    ready: VecDeque<Completion>,
    pub(super) sends: FxHashMap<Qpn, Box<SendQueue>>,
    pub(super) receives: FxHashMap<Qpn, Box<ReceiveQueue>>,
    entries: usize,
    /// When a queue pair fails every request gets an entry, signalled or not.
    reserved: usize,
}

impl Queues {
    pub(super) fn new(ring: CqRing, entries: usize) -> Self {
        let (sends, receives) = Default::default();
        Self { ring, ready: VecDeque::new(), sends, receives, entries, reserved: 0 }
    }

    fn reserve(&mut self, entries: usize) -> Result<()> {
        let what = "the number of entries that queue pairs need of this completion queue";
        at_most(what, self.reserved + entries, self.entries)?;
        self.reserved += entries;
        Ok(())
    }

    pub(super) fn add_send(&mut self, qpn: Qpn, queue: SendQueue) -> Result<()> {
        self.reserve(queue.capacity).map(|()| drop(self.sends.insert(qpn, Box::new(queue))))
    }

    pub(super) fn add_receive(&mut self, qpn: Qpn, queue: ReceiveQueue) -> Result<()> {
        self.reserve(queue.capacity).map(|()| drop(self.receives.insert(qpn, Box::new(queue))))
    }

    /// Forgets a queue pair that the card has stopped, so that nothing more is heard of it. Returns
    /// what it held, to be dropped outside the lock.
    pub(super) fn remove(&mut self, qpn: Qpn) -> impl Sized + use<> {
        let (send, receive) = (self.sends.remove(&qpn), self.receives.remove(&qpn));
        self.reserved -= send.as_ref().map_or(0, |queue| queue.capacity);
        self.reserved -= receive.as_ref().map_or(0, |queue| queue.capacity);
        self.drain();
        self.ready.retain(|completion| completion.queue_pair != qpn.0);
        (send, receive)
    }

    #[inline]
    pub(super) fn next(&mut self) -> Option<Completion> {
        if self.ready.is_empty() { self.read() } else { self.ready.pop_front() }
    }

    #[inline]
    fn read(&mut self) -> Option<Completion> {
        loop {
            let cqe = self.ring.poll()?;
            if let completion @ Some(_) = self.interpret(&cqe) {
                return completion;
            }
        }
    }

    #[inline]
    fn interpret(&mut self, cqe: &Cqe) -> Option<Completion> {
        let status = |fate: &Fate| match cqe.kind() {
            CqeKind::REQUEST_ERROR | CqeKind::RECEIVE_ERROR => {
                Err(fate.failure(Status::of(cqe.syndrome())))
            }
            _ => Ok(()),
        };
        if matches!(cqe.kind(), CqeKind::REQUEST | CqeKind::REQUEST_ERROR) {
            let queue = self.sends.get_mut(&cqe.qpn())?;
            queue.complete(cqe.wqe_counter(), status(&queue.fate))
        } else {
            let queue = self.receives.get_mut(&cqe.qpn())?;
            queue.complete(cqe, status(&queue.fate))
        }
    }

    fn drain(&mut self) {
        while let Some(completion) = self.read() {
            self.ready.push_back(completion);
        }
    }

    /// Flushes every request in place of a card that has died, and so touches no memory any more.
    #[cold]
    pub(super) fn flush(&mut self, death: DriverError) {
        self.drain();
        let failure = Failure { status: Status::Flushed, cause: Some(Arc::new(death)) };
        for queue in self.sends.values_mut() {
            while let Some(wqe) = queue.oldest() {
                self.ready.extend(queue.complete(wqe, Err(failure.clone())));
            }
        }
        let cqe = Cqe::new().with_kind(CqeKind::RECEIVE_ERROR);
        for queue in self.receives.values_mut() {
            self.ready.extend(std::iter::from_fn(|| queue.complete(&cqe, Err(failure.clone()))));
        }
    }
}
