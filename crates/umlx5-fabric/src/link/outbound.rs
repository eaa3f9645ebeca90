//! The requester's end of a link.

use std::sync::atomic::{Ordering, fence};

use super::bulk::Bulk;
use super::fill::Room;
use super::{CELLS, FILE_SIZE, Header, Payload, REPLY_BULK, REQUEST_BULK, Ring, reached};
use crate::lease::{self, Lease};
use crate::{Error, Member, Peer, task};

/// A stream takes the lines of this many cells back from the reader at once, and so waits once for
/// all. It has to store to them: a prefetch leaves a line shared.
const CLAIMED: u32 = 8;

/// Sends packets to one peer, and collects the replies in order.
pub struct Outbound {
    ring: Lease<Ring>,
    bulk: Bulk,
    slot: usize,
    sent: u32,
    /// The responder's count, as last learnt.
    consumed: u32,
    released: u32,
}

impl Outbound {
    /// Makes a link to `peer`, which finds it with the first packet.
    pub fn open(member: &Member, peer: &Peer) -> Result<Self, Error> {
        let slot = member.id().slot();
        let path = super::path(&member.fabric, peer.id(), slot);
        let ring = loop {
            // Only an earlier holder of this slot can have left the name, and only a reaper that
            // takes it for that one's can be in the way.
            let _ = lease::reap(&path);
            match Lease::<Ring>::take(path.clone(), FILE_SIZE, REQUEST_BULK)? {
                Some(ring) => break ring,
                None => std::thread::yield_now(),
            }
        };
        ring.requester.store(member.id().0, Ordering::Release);
        Ok(Self { ring, bulk: Bulk::new(REQUEST_BULK), slot, sent: 0, consumed: 0, released: 0 })
    }

    /// Finds room for the next packet's payload, or `None` until more replies are released.
    #[inline(always)]
    pub fn reserve(&mut self, member: &Member, length: usize) -> Result<Option<Room<'_>>, Error> {
        if self.sent.wrapping_sub(self.released) == CELLS {
            return Ok(None);
        }
        let consumed = self.consumed;
        self.bulk.reserve(member, &self.ring, self.sent, length, || consumed)
    }

    /// Sends the packet that room was reserved for. It tells the peer that `acknowledged` of its own
    /// packets have been consumed here. [`Self::announce`] must follow the last packet of a batch.
    #[inline(always)]
    pub fn send(&mut self, header: Header, acknowledged: u32) {
        let cell = self.ring.cell(self.sent);
        self.bulk.describe(cell);
        for (word, value) in cell.header.iter().zip(header.0) {
            word.store(value, Ordering::Relaxed);
        }
        cell.verdict.store(0, Ordering::Relaxed);
        cell.header_tail.store(header.1, Ordering::Relaxed);
        cell.set_acknowledged(acknowledged);
        self.sent = self.sent.wrapping_add(1);
        cell.stamp.store(self.sent, Ordering::Release);
        let unreleased = self.sent.wrapping_sub(self.released);
        if self.sent.is_multiple_of(CLAIMED) && (2..=CELLS - 2 * CLAIMED).contains(&unreleased) {
            for ahead in CLAIMED..2 * CLAIMED {
                self.ring.cell(self.sent.wrapping_add(ahead)).verdict.store(0, Ordering::Relaxed);
            }
        }
    }

    /// Makes sure that `peer` will see what has been sent or released.
    #[inline(always)]
    pub fn announce(&self, peer: &Peer) {
        fence(Ordering::SeqCst);
        if self.ring.watched.load(Ordering::Relaxed) == 0 {
            peer.desk.callers.0.insert(self.slot);
        }
        peer.attention().notify_after_fence();
    }

    /// Reads the responder's count. That takes its line away, so do it no more than is needed.
    #[inline]
    pub fn refresh(&mut self) {
        self.acknowledge(self.ring.consumed.0.load(Ordering::Acquire));
    }

    /// Takes the responder's count from one of its packets.
    #[inline]
    pub fn acknowledge(&mut self, consumed: u32) {
        let more = consumed.wrapping_sub(self.consumed) % (1 << 31);
        if more <= self.sent.wrapping_sub(self.consumed) {
            self.consumed = self.consumed.wrapping_add(more);
        }
    }

    /// The verdict on the oldest packet, if it is known to have one. Zero is a plain acknowledgement,
    /// and the rest are the transport's business.
    #[inline]
    pub fn verdict(&self) -> Option<u16> {
        (self.released != self.consumed).then(|| {
            match reached(self.released, self.ring.judged.load(Ordering::Relaxed)) {
                true => 0,
                false => self.ring.cell(self.released).verdict.load(Ordering::Relaxed),
            }
        })
    }

    /// What came with that verdict.
    #[inline]
    pub fn reply(&self) -> Payload {
        if self.consumed.wrapping_sub(self.released) > CLAIMED {
            // Fetches a later reply while this one is dealt with.
            self.ring.cell(self.released.wrapping_add(CLAIMED)).length.load(Ordering::Relaxed);
        }
        self.ring.cell(self.released).payload(self.ring.address() + REPLY_BULK)
    }

    /// Is done with the oldest packet. If its reply had a payload, [`Self::announce`] must follow.
    #[inline]
    pub fn release(&mut self) {
        assert_ne!(self.released, self.consumed);
        self.released = self.released.wrapping_add(1);
        self.ring.released.0.store(self.released, Ordering::Release);
    }

    /// Takes the link from a responder that is at rest, as when its process is stopped. Until the
    /// seizure ends it takes no packet, and it finishes no copy that it had begun, under its guard or
    /// through its door.
    pub fn seize(&mut self, member: &Member, peer: &Peer) -> Option<Seizure> {
        if !peer.is_visible_to(member) || peer.desk.restartable.load(Ordering::Relaxed) == 0 {
            return None;
        }
        self.ring.epoch.fetch_add(1, Ordering::SeqCst);
        let thread = self.ring.thread.load(Ordering::SeqCst);
        if thread != 0 && !task::is_at_rest(peer.desk.pid.load(Ordering::Relaxed), thread) {
            self.give_back(Seizure(()), peer);
            return None;
        }
        member.shut_out_peer(peer);
        self.refresh();
        Some(Seizure(()))
    }

    /// The payload of the packet that is `place` after the oldest unreleased one.
    pub fn payload(&self, _: &Seizure, place: u32) -> Payload {
        let cell = self.ring.cell(self.released.wrapping_add(place));
        cell.payload(self.ring.address() + REQUEST_BULK)
    }

    /// Gives that packet a verdict in the responder's stead, which the responder will find there.
    pub fn settle(&self, _: &Seizure, place: u32, verdict: u16) {
        self.ring.cell(self.released.wrapping_add(place)).verdict.store(verdict, Ordering::Relaxed);
    }

    /// Ends a seizure.
    pub fn give_back(&self, _: Seizure, peer: &Peer) {
        self.ring.epoch.fetch_add(1, Ordering::SeqCst);
        self.announce(peer);
    }

    /// Closes the link.
    pub fn close(self, member: &Member) {
        self.bulk.refund(member);
    }
}

/// Proof that a link's responder is kept out. It must go to [`Outbound::give_back`].
#[must_use]
pub struct Seizure(());
