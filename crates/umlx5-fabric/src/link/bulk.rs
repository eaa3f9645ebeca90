//! Space for the payloads that do not fit in a cell, used in a circle.
//!
//! The circle starts empty and grows only as traffic runs around it, up to what a ring full of such
//! payloads would take. Large is fast: the writer should come back to a line only after it has left
//! the reader's private cache.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use rustix::io::Errno;

use super::fill::{Room, Stores};
use super::{CELLS, Cell, INLINE, MAX_PAYLOAD, Ring, reached};
use crate::mapping::Mapping;
use crate::{Error, Member};

pub(super) const CAPACITY: usize = 4 << 20;
/// What any link may grow to.
const ALLOWANCE: usize = 4 * MAX_PAYLOAD;
/// Past this much in all, a member's links keep to their allowance. Docker's `/dev/shm` is 64 MiB.
const BUDGET: usize = 16 << 20;

/// The writer's view of one bulk area.
pub(super) struct Bulk {
    /// Where the area starts in the link's file.
    start: usize,
    circle: Circle,
    stores: Stores,
    /// The length of the payload that room was last found for, and its bytes or offset. They wait
    /// here so that the cell is written at one go, or its reader would take the line back in between.
    staged: (usize, [u64; INLINE / 8]),
}

impl Bulk {
    pub(super) fn new(start: usize) -> Self {
        Self {
            start,
            circle: Circle::default(),
            stores: Stores::default(),
            staged: Default::default(),
        }
    }

    /// Finds room for the payload of packet `number`, given that those before `released` are done.
    /// Returns `None` if it has to wait for more of them.
    #[inline(always)]
    pub(super) fn reserve<'a>(
        &'a mut self,
        member: &Member,
        ring: &'a Mapping<Ring>,
        number: u32,
        length: usize,
        released: impl FnOnce() -> u32,
    ) -> Result<Option<Room<'a>>, Error> {
        self.staged.0 = length;
        if length <= INLINE {
            return Ok(Some(Room::new(
                self.staged.1.as_mut_ptr().expose_provenance(),
                length,
                None,
            )));
        }
        let Some(offset) = self.place(member, ring, number, length, released)? else {
            return Ok(None);
        };
        self.staged.1[0] = offset as u64;
        Ok(Some(Room::new(ring.address() + self.start + offset, length, Some(&mut self.stores))))
    }

    /// Gives `cell` the payload that room was last found for.
    #[inline(always)]
    pub(super) fn describe(&self, cell: &Cell) {
        let (length, inline) = self.staged;
        cell.length.store(u32::try_from(length).unwrap_or(0), Ordering::Relaxed);
        for (word, value) in cell.inline.iter().zip(inline) {
            word.store(value, Ordering::Relaxed);
        }
    }

    fn place(
        &mut self,
        member: &Member,
        ring: &Mapping<Ring>,
        number: u32,
        length: usize,
        released: impl FnOnce() -> u32,
    ) -> Result<Option<usize>, Error> {
        assert!(length <= MAX_PAYLOAD);
        let size = length.next_multiple_of(64);
        if self.circle.head + size > self.circle.size {
            self.grow(member, ring, size).map_err(Error::at(member.fabric.path()))?;
        }
        let offset = self.circle.take(number, size, released);
        self.stores.probing = offset == Some(0);
        Ok(offset)
    }

    /// Fails only if the circle stays too small for a payload of `size`.
    fn grow(&mut self, member: &Member, ring: &Mapping<Ring>, size: usize) -> Result<(), Errno> {
        let within_budget = member.grown.load(Ordering::Relaxed) < BUDGET;
        let limit = if within_budget { CAPACITY } else { ALLOWANCE };
        let (old, new) = (self.circle.size, self.circle.size + MAX_PAYLOAD);
        if old >= limit.min(size * CELLS as usize) {
            return Ok(());
        }
        match ring.back(self.start + old..self.start + new) {
            Ok(()) => {
                self.circle.size = new;
                member.grown.fetch_add(MAX_PAYLOAD, Ordering::Relaxed);
                Ok(())
            }
            Err(errno) if old == 0 => Err(errno),
            Err(_) => Ok(()),
        }
    }

    /// Returns what the area took to the member's budget.
    pub(super) fn refund(&self, member: &Member) {
        member.grown.fetch_sub(self.circle.size, Ordering::Relaxed);
    }
}

#[derive(Default)]
struct Circle {
    size: usize,
    /// Where the newest payload ends.
    head: usize,
    /// The number and offset of each payload that may be in use, oldest first.
    used: VecDeque<(u32, usize)>,
}

impl Circle {
    fn take(&mut self, number: u32, size: usize, released: impl FnOnce() -> u32) -> Option<usize> {
        // A packet that was given room and then put off asks again.
        if let Some((_, offset)) = self.used.pop_back_if(|(last, _)| *last == number) {
            self.head = offset;
        }
        // The ring's size alone shows these to be done, however long ago they were sent.
        while self.used.pop_front_if(|(first, _)| number.wrapping_sub(*first) >= CELLS).is_some() {}
        let offset = self.place(size).or_else(|| {
            let released = released();
            while self.used.pop_front_if(|(first, _)| !reached(*first, released)).is_some() {}
            self.place(size)
        })?;
        self.used.push_back((number, offset));
        self.head = offset + size;
        Some(offset)
    }

    fn place(&self, size: usize) -> Option<usize> {
        match self.used.front() {
            Some(&(_, tail)) if tail >= self.head => {
                (self.head + size <= tail).then_some(self.head)
            }
            _ if self.head + size <= self.size => Some(self.head),
            Some(&(_, tail)) => (size <= tail).then_some(0),
            None => Some(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_payloads_never_overlap_and_an_empty_circle_never_refuses() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut circle = Circle { size: 1000, ..Circle::default() };
            let mut live = VecDeque::<(usize, usize)>::new();
            let mut next = u32::MAX - 500;
            for _ in 0..2000 {
                live.drain(..random.usize(..=1).min(live.len()));
                if random.usize(..200) == 0 {
                    circle.size += 100;
                }
                let size = random.usize(1..400);
                let released = next.wrapping_sub(live.len().try_into().unwrap());
                let Some(offset) = circle.take(next, size, || released) else {
                    assert!(!live.is_empty(), "seed {seed}");
                    continue;
                };
                assert!(offset + size <= circle.size, "seed {seed}");
                let apart =
                    |&(start, end): &(usize, usize)| end <= offset || offset + size <= start;
                assert!(live.iter().all(apart), "seed {seed}");
                if random.usize(..10) != 0 {
                    live.push_back((offset, offset + size));
                    next = next.wrapping_add(1);
                }
            }
        }
    }
}
