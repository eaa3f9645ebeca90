//! What a completion queue's lock guards: its ring, and the work queues that report to it.

use std::collections::VecDeque;
use std::num::{NonZeroU32, NonZeroU64};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use umlx5_driver::{Cq, CqRing};
use umlx5_hw::Qpn;
use umlx5_hw::cq::{Cqe, CqeKind};

use super::link::{Fate, Identity};
use super::options::MAX_NUMBER;
use super::receive::ReceiveQueue;
use super::send::SendQueue;
use crate::error::at_most;
use crate::{Completion, Error, Failure, Result, Status};

/// The user index of a queue pair whose receives are its own. Any other names a shared queue.
pub(super) const UNSHARED: u32 = 0;
const RESERVED: &str = "the number of entries that queue pairs need of this completion queue";

/// The receiving side of a queue pair.
pub(super) struct Receiver {
    pub(super) identity: Identity,
    pub(super) fate: Arc<Fate>,
    pub(super) own: Option<ReceiveQueue>,
}

pub(super) struct Queues {
    ring: CqRing,
    /// Completions that had to leave the ring before they were asked for, with their user indices.
    ready: VecDeque<(u32, Completion)>,
    pub(super) sends: FxHashMap<Qpn, Box<SendQueue>>,
    pub(super) receivers: FxHashMap<Qpn, Box<Receiver>>,
    pub(super) shared: FxHashMap<u32, ReceiveQueue>,
    last_index: u32,
    entries: usize,
    /// When a queue pair fails every request gets an entry, signalled or not.
    reserved: usize,
    /// The rate of the card's clock, if entries have timestamps.
    kilohertz: Option<NonZeroU32>,
}

impl Receiver {
    fn capacity(&self) -> usize {
        self.own.as_ref().map_or(0, |queue| queue.capacity)
    }
}

impl Queues {
    pub(super) fn new(ring: CqRing, entries: usize, kilohertz: Option<NonZeroU32>) -> Self {
        let (ready, sends, receivers, shared, last_index, reserved) = Default::default();
        Self { ring, ready, sends, receivers, shared, last_index, entries, reserved, kilohertz }
    }

    fn reserve(&mut self, entries: usize) -> Result<()> {
        at_most(RESERVED, self.reserved + entries, self.entries)?;
        self.reserved += entries;
        Ok(())
    }

    pub(super) fn resize(&mut self, cq: &Cq, entries: usize) -> Result<()> {
        at_most(RESERVED, self.reserved, entries)?;
        // The move takes an entry of each ring. The old one fills up again only if all that is
        // outstanding completes, and so only once.
        let entries = entries.max(self.reserved + 1);
        let mut attempt = || {
            self.drain();
            cq.resize_ring(&mut self.ring, entries)
        };
        attempt().or_else(|_| attempt())?;
        self.entries = cq.entries();
        Ok(())
    }

    pub(super) fn add_send(&mut self, qpn: Qpn, queue: SendQueue) -> Result<()> {
        self.reserve(queue.capacity).map(|()| drop(self.sends.insert(qpn, Box::new(queue))))
    }

    pub(super) fn add_receiver(&mut self, receiver: Receiver) -> Result<()> {
        self.reserve(receiver.capacity())?;
        self.receivers.insert(receiver.identity.number, Box::new(receiver));
        Ok(())
    }

    /// A user index for a new shared queue.
    pub(super) fn fresh_index(&mut self) -> u32 {
        loop {
            self.last_index = self.last_index % MAX_NUMBER + 1;
            if !self.shared.contains_key(&self.last_index) {
                return self.last_index;
            }
        }
    }

    pub(super) fn add_shared(&mut self, index: u32, queue: ReceiveQueue) -> Result<()> {
        self.reserve(queue.capacity).map(|()| drop(self.shared.insert(index, queue)))
    }

    /// Forgets a queue pair that the card has stopped, so that nothing more is heard of it. Returns
    /// what it held, to be dropped outside the lock.
    pub(super) fn remove(&mut self, qpn: Qpn) -> impl Sized + use<> {
        let (send, receiver) = (self.sends.remove(&qpn), self.receivers.remove(&qpn));
        self.reserved -= send.as_ref().map_or(0, |queue| queue.capacity);
        self.reserved -= receiver.as_ref().map_or(0, |receiver| receiver.capacity());
        let unread = self.take_out(|index, done| index == UNSHARED && done.queue_pair == qpn.0);
        (send, receiver, unread)
    }

    /// The same for a shared queue.
    pub(super) fn remove_shared(&mut self, index: u32) -> impl Sized + use<> {
        let queue = self.shared.remove(&index);
        self.reserved -= queue.as_ref().map_or(0, |queue| queue.capacity);
        (queue, self.take_out(|owner, _| owner == index))
    }

    fn take_out(&mut self, goes: impl Fn(u32, &Completion) -> bool) -> VecDeque<(u32, Completion)> {
        self.drain();
        let gone;
        (gone, self.ready) = self.ready.drain(..).partition(|(index, done)| goes(*index, done));
        gone
    }

    #[inline(always)]
    pub(super) fn next(&mut self) -> Option<Completion> {
        if !self.ready.is_empty() {
            return self.ready.pop_front().map(|(_, completion)| completion);
        }
        loop {
            let cqe = self.ring.poll()?;
            if let completion @ Some(_) = self.interpret(&cqe) {
                return completion;
            }
        }
    }

    pub(super) fn drain(&mut self) {
        while let Some(cqe) = self.ring.poll() {
            let index = if is_request(&cqe) { UNSHARED } else { cqe.user_index() };
            let completion = self.interpret(&cqe);
            self.ready.extend(completion.map(|completion| (index, completion)));
        }
    }

    #[inline(always)]
    fn interpret(&mut self, cqe: &Cqe) -> Option<Completion> {
        let failed = matches!(cqe.kind(), CqeKind::REQUEST_ERROR | CqeKind::RECEIVE_ERROR);
        let status = |fate: Option<&Fate>| match failed {
            true => Err(Fate::failure(fate, cqe.qpn(), Status::of(cqe.syndrome()))),
            false => Ok(()),
        };
        let time = self.kilohertz.filter(|_| !failed).and_then(|rate| nanoseconds(cqe, rate));
        if is_request(cqe) {
            let queue = self.sends.get_mut(&cqe.qpn())?;
            return queue.complete(cqe.wqe_counter(), status(Some(&queue.fate)), time);
        }
        // An XRC target has no receiver, and a shared queue outlasts those of its queue pairs.
        let receiver = self.receivers.get_mut(&cqe.qpn());
        let status = status(receiver.as_ref().map(|receiver| &*receiver.fate));
        let identity = receiver.as_ref().map(|receiver| receiver.identity);
        let queue = match cqe.user_index() {
            UNSHARED => receiver?.own.as_mut()?,
            index => self.shared.get_mut(&index)?,
        };
        queue.complete(cqe, identity, status, time)
    }

    /// Flushes every request in place of a card that has died, and so touches no memory any more.
    #[cold]
    pub(super) fn flush(&mut self) {
        self.drain();
        let failure =
            Failure { status: Status::Flushed, cause: Some(Arc::new(Error::DeviceFailed)) };
        for queue in self.sends.values_mut() {
            while let Some(wqe) = queue.oldest() {
                let completion = queue.complete(wqe, Err(failure.clone()), None);
                self.ready.extend(completion.map(|completion| (UNSHARED, completion)));
            }
        }
        let own = self.receivers.iter_mut();
        let own = own.filter_map(|(&qpn, it)| Some((UNSHARED, qpn, it.own.as_mut()?)));
        let shared = self.shared.iter_mut().map(|(&index, queue)| (index, Qpn(0), queue));
        for (index, qpn, queue) in own.chain(shared) {
            let cqe = Cqe::new().with_kind(CqeKind::RECEIVE_ERROR).with_qpn(qpn);
            for wqe in queue.outstanding() {
                let completion =
                    queue.complete(&cqe.with_wqe_counter(wqe), None, Err(failure.clone()), None);
                self.ready.extend(completion.map(|completion| (index, completion)));
            }
        }
    }
}

#[inline]
fn is_request(cqe: &Cqe) -> bool {
    matches!(cqe.kind(), CqeKind::REQUEST | CqeKind::REQUEST_ERROR)
}

#[inline]
fn nanoseconds(cqe: &Cqe, kilohertz: NonZeroU32) -> Option<NonZeroU64> {
    let (cycles, rate) = (cqe.timestamp(), u64::from(kilohertz.get()));
    NonZeroU64::new((cycles / rate).wrapping_mul(1_000_000) + cycles % rate * 1_000_000 / rate)
}
