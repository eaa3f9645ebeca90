//! The responder's end of a link.

use std::sync::atomic::{Ordering, fence};

use super::bulk::Bulk;
use super::fill::Room;
use super::{FILE_SIZE, Header, Payload, REPLY_BULK, REQUEST_BULK, Ring};
use crate::mapping::Mapping;
use crate::{Error, Guard, Member, MemberId, Peer, lease, task};

/// Takes one peer's packets in order, and answers them.
pub struct Inbound {
    ring: Mapping<Ring>,
    bulk: Bulk,
    pid: u32,
    consumed: u32,
}

/// The packet that is next on a link.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// What it says.
    pub header: Header,
    /// What it carries.
    pub payload: Payload,
    /// Nonzero if the requester settled it while it had seized the link.
    pub verdict: u16,
    /// For the link that runs the other way: see [`super::Outbound::acknowledge`].
    pub acknowledged: u32,
    epoch: u32,
}

impl Member {
    /// Whether [`Self::callers`] has anything to say.
    #[inline]
    pub fn has_callers(&self) -> bool {
        !self.desk.callers.0.is_empty()
    }

    /// The members that have sent on a link that is new or not watched. One that cannot be looked
    /// up now, for want of descriptors or memory, is named again next time.
    pub fn callers(&self) -> Vec<MemberId> {
        let slots: Vec<usize> = self.desk.callers.0.drain().collect();
        let found =
            |slot| self.fabric.peer_in(slot).inspect_err(|_| self.desk.callers.0.insert(slot));
        slots.into_iter().filter_map(|slot| Some(found(slot).ok()??.id())).collect()
    }

    /// Has [`Self::callers`] name `caller` again.
    pub fn call_back(&self, caller: MemberId) {
        self.desk.callers.0.insert(caller.slot());
    }
}

impl Inbound {
    /// Takes up the link that `peer` has made to `member`, if there is one.
    pub fn accept(member: &Member, peer: &Peer) -> Result<Option<Self>, Error> {
        let path = super::path(&member.fabric, member.id(), peer.id().slot());
        let ring = lease::visit::<Ring>(&path, FILE_SIZE)?;
        let ring = ring.filter(|ring| ring.requester.load(Ordering::Acquire) == peer.id().0);
        Ok(ring.map(|ring| {
            // With no name, the memory goes when both ends do, however they end.
            let _ = std::fs::remove_file(&path);
            let pid = member.desk.pid.load(Ordering::Relaxed);
            Self { ring, bulk: Bulk::new(REPLY_BULK), pid, consumed: 0 }
        }))
    }

    /// Says whether this end looks at the link unasked. After `false`, look once more.
    pub fn set_watched(&self, watched: bool) {
        self.ring.watched.store(watched.into(), Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Whether a packet waits.
    #[inline]
    pub fn has_packet(&self) -> bool {
        self.has_arrived(self.consumed)
    }

    #[inline]
    fn has_arrived(&self, number: u32) -> bool {
        self.ring.cell(number).stamp.load(Ordering::Acquire) == number.wrapping_add(1)
    }

    /// How many packets wait, up to `limit`. Counting fetches their cells all at once.
    #[inline]
    pub fn backlog(&self, limit: u32) -> u32 {
        (0..limit)
            .find(|&ahead| !self.has_arrived(self.consumed.wrapping_add(ahead)))
            .unwrap_or(limit)
    }

    /// The next packet, which stays next until it is finished.
    #[inline]
    pub fn peek(&self) -> Option<Arrival> {
        if !self.has_packet() {
            return None;
        }
        // Named before the epoch is read, so that a requester that seizes watches the right thread.
        let thread = task::cached_thread_id(self.pid);
        if self.ring.thread.load(Ordering::Relaxed) != thread {
            self.ring.thread.store(thread, Ordering::SeqCst);
        }
        let epoch = self.ring.epoch.load(Ordering::SeqCst);
        let cell = self.ring.cell(self.consumed);
        epoch.is_multiple_of(2).then(|| Arrival {
            header: (
                std::array::from_fn(|word| cell.header[word].load(Ordering::Relaxed)),
                cell.header_tail.load(Ordering::Relaxed),
            ),
            payload: cell.payload(self.ring.address() + REQUEST_BULK),
            verdict: cell.verdict.load(Ordering::Relaxed),
            acknowledged: cell.acknowledged(),
            epoch,
        })
    }

    /// The guard under which to land `arrival`. If it is interrupted, peek again.
    #[inline]
    pub fn guard(&self, arrival: &Arrival) -> Guard<'_> {
        Guard::new(&self.ring.epoch, arrival.epoch)
    }

    /// Whether the requester has seized the link since `arrival` was read.
    #[inline]
    pub fn was_seized(&self, arrival: &Arrival) -> bool {
        self.ring.epoch.load(Ordering::SeqCst) != arrival.epoch
    }

    /// Finds room for the reply to the next packet, in place of its own payload. Returns `None` until
    /// the requester releases more.
    #[inline]
    pub fn reserve(&mut self, member: &Member, length: usize) -> Result<Option<Room<'_>>, Error> {
        let released = || self.ring.released.0.load(Ordering::Acquire);
        self.bulk.reserve(member, &self.ring, self.consumed, length, released)
    }

    /// Makes what has been put in the room the next packet's reply.
    #[inline]
    pub fn attach(&self) {
        self.bulk.describe(self.ring.cell(self.consumed));
    }

    /// Answers the next packet. The requester's attention must be notified after the last of a batch.
    #[inline]
    pub fn finish(&mut self, verdict: u16) {
        if verdict != 0 {
            self.ring.cell(self.consumed).verdict.store(verdict, Ordering::Relaxed);
            self.ring.judged.store(self.consumed.wrapping_add(1), Ordering::Relaxed);
        }
        self.consumed = self.consumed.wrapping_add(1);
        self.ring.consumed.0.store(self.consumed, Ordering::Release);
    }

    /// How many packets have been finished.
    #[inline]
    pub fn consumed(&self) -> u32 {
        self.consumed
    }

    /// Closes the link.
    pub fn close(self, member: &Member) {
        self.bulk.refund(member);
    }
}
