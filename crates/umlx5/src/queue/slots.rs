//! What each outstanding request of a send queue holds.
//!
//! Slots are filled and emptied where they lie. Moving a whole one just after its narrow fields are
//! written would stall the processor for longer than the rest of posting takes.

use crate::pool::Load;
use crate::{Memory, Operation};

/// When the poster hears of a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Report {
    Always,
    OnFailure,
    Never,
}

pub(super) struct Slot {
    pub(super) id: u64,
    /// The index of its WQE.
    pub(super) wqe: u16,
    pub(super) operation: Operation,
    pub(super) report: Report,
    pub(super) length: usize,
    /// What it moves, or the window that it changes.
    pub(super) memory: Memory,
    /// The mapping that it invalidates.
    pub(super) load: Option<Box<Load>>,
}

/// A ring of slots. Those that are not in use hold nothing.
pub(super) struct Slots {
    /// Their number is a power of two.
    all: Box<[Slot]>,
    /// How many have ever been emptied, and filled.
    tail: usize,
    head: usize,
}

impl Slots {
    pub(super) fn new(capacity: usize) -> Self {
        let (operation, report) = (Operation::Send, Report::Never);
        let blank = |_| Slot {
            id: 0,
            wqe: 0,
            operation,
            report,
            length: 0,
            memory: Memory::None,
            load: None,
        };
        Self { all: (0..capacity.next_power_of_two()).map(blank).collect(), tail: 0, head: 0 }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.head - self.tail
    }

    #[inline(always)]
    fn place(&self, count: usize) -> usize {
        count & (self.all.len() - 1)
    }

    /// Takes the next slot, for the WQE at index `wqe`.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        id: u64,
        wqe: u16,
        operation: Operation,
        report: Report,
    ) -> &mut Slot {
        assert!(self.len() < self.all.len(), "requests are admitted only if there is room");
        let slot = &mut self.all[self.place(self.head)];
        self.head += 1;
        (slot.id, slot.wqe, slot.operation, slot.report) = (id, wqe, operation, report);
        slot.length = 0;
        slot
    }

    pub(super) fn oldest(&self) -> Option<&Slot> {
        (self.len() != 0).then(|| &self.all[self.place(self.tail)])
    }

    /// Ends every request up to the one at `wqe`, whose slot the caller must empty.
    #[inline(always)]
    pub(super) fn pop_through(&mut self, wqe: u16) -> Option<&mut Slot> {
        while self.len() != 0 {
            let place = self.place(self.tail);
            self.tail += 1;
            if self.all[place].wqe == wqe {
                return Some(&mut self.all[place]);
            } else if !matches!(self.all[place].memory, Memory::None) {
                self.all[place].memory = Memory::None;
            }
        }
        None
    }
}

impl Slot {
    /// Gives it `memory`, without the cost of dropping the none that it has.
    #[inline(always)]
    pub(super) fn hold(&mut self, memory: Memory) {
        std::mem::forget(std::mem::replace(&mut self.memory, memory));
    }
}
