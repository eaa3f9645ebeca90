//! Completion queues, and the events that they raise.
//!
//! A program that arms a CQ itself only stores to the doorbell record, which nothing traps. So the card
//! marks each request there that it has taken, and a slow sweep finds the CQs that need watching.

use std::collections::HashMap;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use slab::Slab;
use umlx5_hw::cq::{CONSUMER_RECORD, COUNTER_MASK, CqContext, Cqe, CqeKind};
use umlx5_hw::user::ArmRecord;
use umlx5_hw::{Cqn, Dma, Event};
use zerocopy::IntoBytes;

/// How many CQs that are not watched one sweep looks at.
const PER_SWEEP: usize = 512;

/// Where a CQ is kept. Unlike its number, it is reused at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct CqSlot(usize);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Arming {
    Off,
    Solicited,
    Any,
}

struct Cq {
    number: Cqn,
    context: CqContext,
    /// Software arms it through its doorbell record, and says nothing.
    watched: bool,
    /// It is the driver's, whose memory stays, and whose requests are usually announced.
    announces: bool,
    ring: Dma,
    record: Dma,
    size: u32,
    entry_size: usize,
    ignore_overrun: bool,
    produced: u32,
    /// Software's counter, as last read.
    consumed: u32,
    /// What `produced` was at the last event, and after the last solicited entry.
    notified: u32,
    solicited: u32,
    arming: Arming,
    timestamps: bool,
    /// An event waits this long for so many completions.
    moderation: Option<(Duration, u16)>,
    /// How many have come since the event that is being held back was due.
    held: u16,
    overrun: bool,
    users: usize,
}

impl Cq {
    #[inline]
    fn unconsumed(&self) -> u32 {
        self.produced.wrapping_sub(self.consumed) & COUNTER_MASK
    }

    #[inline]
    fn read_consumer(&mut self) -> u32 {
        self.consumed = self.record.acquire(CONSUMER_RECORD);
        self.unconsumed()
    }

    #[inline(always)]
    fn is_full(&mut self) -> bool {
        self.overrun
            || self.unconsumed() >= self.size
                && !self.ignore_overrun
                && self.read_consumer() >= self.size
    }

    /// Where the next entry ends.
    #[inline(always)]
    fn next_end(&self) -> usize {
        ((self.produced & (self.size - 1)) as usize + 1) * self.entry_size
    }

    #[inline(always)]
    fn write(&mut self, cqe: Cqe) {
        // Software looks at the last word, of the last 64 bytes of an entry.
        let cqe = cqe.with_owner(self.produced & self.size != 0);
        let (body, last) = cqe.as_bytes().split_last_chunk().expect("a CQE has 64 bytes");
        let end = self.next_end();
        self.ring.write(end - size_of::<Cqe>(), body);
        self.ring.publish(end - last.len(), u32::from_be_bytes(*last));
        self.produced = self.produced.wrapping_add(1);
    }

    /// What software has written to arm it, since this was last called.
    fn take_request(&self) -> Option<ArmRecord> {
        let taken = u32::from_be_bytes(zerocopy::transmute!(ArmRecord::new().with_taken(true)));
        let word = (self.record.acquire(ArmRecord::OFFSET) & taken == 0)
            .then(|| self.record.set_bits(ArmRecord::OFFSET, taken))?;
        Some(zerocopy::transmute!(word.to_be_bytes()))
    }

    fn notify(&mut self, events: &mut Vec<Event>) {
        (self.arming, self.notified, self.held) = (Arming::Off, self.produced, 0);
        // The event answers a repeated request too.
        self.take_request();
        events.push(Event::Completion(self.number));
    }
}

/// Either half being zero switches it off.
fn moderation(context: &CqContext) -> Option<(Duration, u16)> {
    let (period, count) = (context.period(), context.max_count());
    (period != 0 && count != 0).then_some((Duration::from_micros(period.into()), count))
}

/// The card's clock, which is the host's monotonic one in nanoseconds.
///
/// Not through rustix, whose search for the vDSO crashes under Valgrind.
#[allow(unsafe_code)]
pub fn clock() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut now) };
    (now.tv_sec * 1_000_000_000 + now.tv_nsec).cast_unsigned()
}

/// Everything that the card reports: its CQs, and the events that wait to be delivered.
#[derive(Default)]
pub(crate) struct Reports {
    cqs: Slab<Cq>,
    slots: HashMap<Cqn, CqSlot>,
    watched: Vec<CqSlot>,
    swept: usize,
    /// Numbers go round, so that a late event cannot be taken for a new CQ's.
    last_number: u32,
    pub(crate) events: Vec<Event>,
    /// CQs that have overflowed, and whose queue pairs have yet to fail.
    pub(crate) overrun: Vec<(CqSlot, Cqn)>,
    /// When each event that moderation holds back is due.
    held: Vec<(Instant, Cqn)>,
    /// There is a new one of those, which the thread's sleep did not allow for.
    pub(crate) wants_timer: bool,
    /// Set by every completion.
    pub(crate) completed: bool,
}

impl Reports {
    pub(crate) fn count(&self) -> usize {
        self.cqs.len()
    }

    pub(crate) fn create(&mut self, context: &CqContext, ring: Dma, record: Dma) -> Cqn {
        let number = Cqn(crate::command::next_free(&mut self.last_number, |number| {
            self.slots.contains_key(&Cqn(number))
        }));
        let slot = self.cqs.insert(Cq {
            number,
            context: *context,
            watched: false,
            announces: true,
            ring,
            record,
            size: 1 << context.log_size(),
            entry_size: size_of::<Cqe>() << context.entry_size(),
            ignore_overrun: context.ignore_overrun(),
            produced: 0,
            consumed: 0,
            notified: 0,
            solicited: 0,
            arming: Arming::Off,
            timestamps: context.timestamps(),
            moderation: moderation(context),
            held: 0,
            overrun: false,
            users: 0,
        });
        self.cqs[slot].take_request();
        self.slots.insert(number, CqSlot(slot));
        number
    }

    pub(crate) fn find(&self, number: Cqn) -> Option<CqSlot> {
        self.slots.get(&number).copied()
    }

    /// How many work queues complete on the CQ.
    pub(crate) fn users(&mut self, slot: CqSlot) -> &mut usize {
        &mut self.cqs[slot.0].users
    }

    pub(crate) fn destroy(&mut self, slot: CqSlot) {
        self.stop_watching(self.cqs[slot.0].number);
        self.slots.remove(&self.cqs.remove(slot.0).number);
    }

    /// Has the card look in the CQ's doorbell record for requests to arm it.
    pub(crate) fn watch(&mut self, slot: CqSlot) {
        let cq = &mut self.cqs[slot.0];
        (cq.watched, cq.announces) = (true, false);
        self.watched.push(slot);
    }

    pub(crate) fn stop_watching(&mut self, number: Cqn) {
        if let Some(slot) = self.find(number).filter(|slot| self.cqs[slot.0].watched) {
            self.cqs[slot.0].watched = false;
            self.watched.retain(|&other| other != slot);
        }
    }

    #[inline(never)]
    fn look_for_request(&mut self, slot: CqSlot) {
        // Software arms and then polls, so one side or the other must see what the other wrote.
        fence(Ordering::SeqCst);
        if let Some(request) = self.cqs[slot.0].take_request() {
            self.obey(slot, request.solicited_only());
        }
    }

    /// Finds the requests that came after the completion that they ask about.
    pub(crate) fn sweep(&mut self) {
        (0..self.watched.len()).for_each(|place| self.look_for_request(self.watched[place]));
        for _ in 0..self.cqs.capacity().min(PER_SWEEP) {
            self.swept = (self.swept + 1) % self.cqs.capacity();
            let Some(cq) = self.cqs.get_mut(self.swept).filter(|cq| cq.announces && !cq.watched)
            else {
                continue;
            };
            if let Some(request) = cq.take_request() {
                cq.watched = true;
                self.watched.push(CqSlot(self.swept));
                self.obey(CqSlot(self.swept), request.solicited_only());
            }
        }
    }

    pub(crate) fn context(&self, slot: CqSlot) -> CqContext {
        let cq = &self.cqs[slot.0];
        let context = cq.context.with_log_size(cq.size.ilog2().to_le_bytes()[0]);
        let context = context.with_entry_size((cq.entry_size > size_of::<Cqe>()).into());
        context.with_produced(cq.produced).with_consumed(cq.record.acquire(CONSUMER_RECORD))
    }

    pub(crate) fn moderate(&mut self, slot: CqSlot, context: &CqContext) {
        let cq = &mut self.cqs[slot.0];
        cq.context = cq.context.with_period(context.period()).with_max_count(context.max_count());
        cq.moderation = moderation(context);
    }

    /// Moves a CQ to `ring`, after an entry in the old one that says so. Fails with the number of
    /// entries that it holds if they would not fit.
    pub(crate) fn resize(
        &mut self,
        slot: CqSlot,
        context: &CqContext,
        ring: Dma,
    ) -> Result<(), u32> {
        let (cq, size) = (&mut self.cqs[slot.0], 1 << context.log_size());
        if cq.read_consumer() >= size.min(cq.size) {
            return Err(cq.unconsumed());
        }
        cq.write(Cqe::new().with_kind(CqeKind::RESIZE));
        (cq.ring, cq.size, cq.entry_size) = (ring, size, size_of::<Cqe>() << context.entry_size());
        cq.notified = cq.notified.wrapping_add(1);
        Ok(())
    }

    /// Raises the events that have been held back until `now`, and returns when the next is due.
    pub(crate) fn release_events(&mut self, now: Instant) -> Option<Instant> {
        for (_, number) in self.held.extract_if(.., |(due, _)| *due <= now) {
            let cq = self.slots.get(&number).map(|slot| &mut self.cqs[slot.0]);
            cq.into_iter().for_each(|cq| cq.notify(&mut self.events));
        }
        self.held.iter().map(|(due, _)| *due).min()
    }

    /// Raises the event that a completion calls for, unless moderation holds it back.
    fn signal(&mut self, slot: CqSlot) {
        let cq = &mut self.cqs[slot.0];
        cq.held += 1;
        match cq.moderation {
            Some((period, count)) if cq.held == 1 && count > 1 => {
                self.held.push((Instant::now() + period, cq.number));
                self.wants_timer = true;
            }
            Some((_, count)) if cq.held < count => {}
            _ => {
                self.held.retain(|(_, number)| *number != cq.number);
                cq.notify(&mut self.events);
            }
        }
    }

    /// How many entries software has not consumed.
    #[inline]
    pub(crate) fn unconsumed(&mut self, slot: CqSlot) -> usize {
        self.cqs[slot.0].read_consumer() as usize
    }

    /// How many entries a CQ has.
    pub(crate) fn size(&self, number: Cqn) -> Option<u32> {
        self.find(number).map(|slot| self.cqs[slot.0].size)
    }

    /// Stands for the next entry that will be written.
    pub(crate) fn mark(&self, slot: CqSlot) -> u32 {
        self.cqs[slot.0].produced
    }

    /// Whether software has consumed the entry that `mark` stands for.
    pub(crate) fn has_consumed_past(&mut self, slot: CqSlot, mark: u32) -> bool {
        let cq = &mut self.cqs[slot.0];
        cq.read_consumer() < cq.produced.wrapping_sub(mark)
    }

    /// Takes a request for an event that software announces.
    pub(crate) fn arm(&mut self, number: Cqn, solicited_only: bool) {
        let Some(slot) = self.find(number) else { return };
        let cq = &self.cqs[slot.0];
        // A sweep may have come between the store and the announcement.
        let is_obeyed = cq.announces && cq.take_request().is_none() && cq.watched;
        if cq.announces && cq.watched {
            self.stop_watching(number);
        }
        if !is_obeyed {
            self.obey(slot, solicited_only);
        }
    }

    fn obey(&mut self, slot: CqSlot, solicited_only: bool) {
        let cq = &mut self.cqs[slot.0];
        cq.arming = cq.arming.max(if solicited_only { Arming::Solicited } else { Arming::Any });
        let fresh = cq.read_consumer().min(cq.produced.wrapping_sub(cq.notified));
        let since_wanted = if solicited_only { cq.produced.wrapping_sub(cq.solicited) } else { 0 };
        if since_wanted < fresh {
            self.signal(slot);
        }
    }

    pub(crate) fn has_wide_entries(&self, slot: CqSlot) -> bool {
        self.cqs[slot.0].entry_size > size_of::<Cqe>()
    }

    /// Fills the first half of the wide entry that the next completion takes.
    pub(crate) fn precede(&mut self, slot: CqSlot, bytes: &[u8; 64]) {
        let cq = &mut self.cqs[slot.0];
        if !cq.is_full() {
            cq.ring.write(cq.next_end() - cq.entry_size, bytes);
        }
    }

    /// Writes a completion. An error counts as `solicited`.
    #[inline(always)]
    pub(crate) fn complete(&mut self, slot: CqSlot, cqe: Cqe, solicited: bool) {
        let cq = &mut self.cqs[slot.0];
        if cq.is_full() {
            return self.overflow(slot);
        }
        let failed = cqe.kind().0 >= CqeKind::SIGNATURE_ERROR.0;
        cq.write(if cq.timestamps && !failed { cqe.with_timestamp(clock()) } else { cqe });
        self.completed = true;
        if solicited {
            cq.solicited = cq.produced;
        }
        if cq.arming == Arming::Any || cq.arming == Arming::Solicited && solicited {
            self.signal(slot);
        } else if cq.watched {
            self.look_for_request(slot);
        }
    }

    #[cold]
    fn overflow(&mut self, slot: CqSlot) {
        let cq = &mut self.cqs[slot.0];
        if !std::mem::replace(&mut cq.overrun, true) {
            self.events.push(Event::CqOverrun(cq.number));
            self.overrun.push((slot, cq.number));
        }
    }
}
