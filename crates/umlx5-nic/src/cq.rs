//! Completion queues, and the events that they raise.

use std::collections::HashMap;

use slab::Slab;
use umlx5_hw::cq::{CONSUMER_RECORD, COUNTER_MASK, CqContext, Cqe};
use umlx5_hw::{Cqn, Dma, Event};
use zerocopy::IntoBytes;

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

    fn notify(&mut self, events: &mut Vec<Event>) {
        (self.arming, self.notified) = (Arming::Off, self.produced);
        events.push(Event::Completion(self.number));
    }
}

/// Everything that the card reports: its CQs, and the events that wait to be delivered.
#[derive(Default)]
pub(crate) struct Reports {
    cqs: Slab<Cq>,
    slots: HashMap<Cqn, CqSlot>,
    /// Numbers go round, so that a late event cannot be taken for a new CQ's.
    last_number: u32,
    pub(crate) events: Vec<Event>,
    /// CQs that have overflowed, and whose queue pairs have yet to fail.
    pub(crate) overrun: Vec<(CqSlot, Cqn)>,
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
            overrun: false,
            users: 0,
        });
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
        self.slots.remove(&self.cqs.remove(slot.0).number);
    }

    /// Whether software has consumed every entry.
    #[inline]
    pub(crate) fn is_drained(&mut self, slot: CqSlot) -> bool {
        self.cqs[slot.0].read_consumer() == 0
    }

    pub(crate) fn arm(&mut self, number: Cqn, solicited_only: bool) {
        let Some(slot) = self.find(number) else { return };
        let cq = &mut self.cqs[slot.0];
        cq.arming = cq.arming.max(if solicited_only { Arming::Solicited } else { Arming::Any });
        let fresh = cq.read_consumer().min(cq.produced.wrapping_sub(cq.notified));
        let since_wanted = if solicited_only { cq.produced.wrapping_sub(cq.solicited) } else { 0 };
        if since_wanted < fresh {
            cq.notify(&mut self.events);
        }
    }

    /// Writes a completion. An error counts as `solicited`.
    #[inline]
    pub(crate) fn complete(&mut self, slot: CqSlot, cqe: Cqe, solicited: bool) {
        let cq = &mut self.cqs[slot.0];
        if cq.overrun
            || cq.unconsumed() >= cq.size && !cq.ignore_overrun && cq.read_consumer() >= cq.size
        {
            return self.overflow(slot);
        }
        // Software looks at the last word, of the last 64 bytes of an entry.
        let cqe = cqe.with_owner(cq.produced & cq.size != 0);
        let (body, last) = cqe.as_bytes().split_last_chunk().expect("a CQE has 64 bytes");
        let end = ((cq.produced & (cq.size - 1)) as usize + 1) * cq.entry_size;
        cq.ring.write(end - size_of::<Cqe>(), body);
        cq.ring.publish(end - last.len(), u32::from_be_bytes(*last));
        cq.produced = cq.produced.wrapping_add(1);
        self.completed = true;
        if solicited {
            cq.solicited = cq.produced;
        }
        if cq.arming == Arming::Any || cq.arming == Arming::Solicited && solicited {
            cq.notify(&mut self.events);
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
