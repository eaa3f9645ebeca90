//! Keys whose memory the program unmaps or protects while they are live.
//!
//! A real card holds the pages, which outlive their mapping. This one holds only addresses, so it
//! records which of them a key has lost, and refuses those for as long as the key stays loaded.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{Keys, hide};
use crate::KeyFault;
use crate::memory::Care;

/// What is about to happen to a range of the program's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryChange {
    /// Its pages are unmapped, moved, replaced or discarded.
    Unmapped,
    /// Its pages lose the right to be read or written.
    Protected,
}

/// What has happened to a key's memory.
#[derive(Default)]
pub(super) struct Damage {
    /// Sorted, and apart from each other.
    holes: Vec<Range<usize>>,
    protected: bool,
}

impl Damage {
    pub(super) fn has_holes(&self) -> bool {
        !self.holes.is_empty()
    }

    fn add_hole(&mut self, hole: Range<usize>) {
        let first = self.holes.partition_point(|other| other.end < hole.start);
        let end = self.holes.partition_point(|other| other.start <= hole.end);
        let touching = self.holes.drain(first..end);
        let merged = touching.fold(hole, |all, one| all.start.min(one.start)..all.end.max(one.end));
        self.holes.insert(first, merged);
    }

    /// How to treat these bytes, if the key still has them.
    #[cold]
    pub(super) fn care(&self, address: usize, length: usize) -> Result<Care, KeyFault> {
        match self.holes.get(self.holes.partition_point(|hole| hole.end <= address)) {
            Some(hole) if hole.start < address + length => {
                Err(KeyFault::Unmapped(hole.start.max(address)))
            }
            _ if self.protected => Ok(Care::Protected),
            _ => Ok(Care::Plain),
        }
    }
}

/// Finds the keys near a range. Spans are grouped by log2 of their size, so that within a group one
/// that overlaps a range starts less than a known distance before it.
#[derive(Default)]
pub(super) struct Spans(BTreeSet<(u32, usize, u32)>);

impl Spans {
    pub(super) fn insert(&mut self, span: &Range<usize>, index: u32) {
        if let Some(class) = span.len().checked_ilog2() {
            self.0.insert((class, span.start, index));
        }
    }

    pub(super) fn remove(&mut self, span: &Range<usize>, index: u32) {
        if let Some(class) = span.len().checked_ilog2() {
            self.0.remove(&(class, span.start, index));
        }
    }

    fn near(&self, range: &Range<usize>) -> Vec<u32> {
        let class_from = |class| self.0.range((class, 0, 0)..).next().map(|first| first.0);
        let classes = std::iter::successors(class_from(0), |class| class_from(class + 1));
        let spans = classes.flat_map(|class| {
            let earliest = range.start.saturating_sub(2_usize.saturating_pow(class + 1));
            self.0.range((class, earliest, 0)..(class, range.end, 0))
        });
        spans.map(|&(_, _, index)| index).collect()
    }
}

impl Keys {
    /// Returns once neither this card nor a peer will touch `range` as if nothing had changed.
    pub(crate) fn memory_changing(&mut self, range: Range<usize>, change: MemoryChange) {
        if range.is_empty() {
            return;
        }
        let spans = self.spans.get_or_insert_with(|| {
            let mut spans = Spans::default();
            self.board.values().for_each(|key| spans.insert(&key.span, key.grant.key.index()));
            spans
        });
        for index in spans.near(&range) {
            let Some((key, place)) =
                self.board.entry(index).filter(|(key, _)| key.span.end > range.start)
            else {
                continue;
            };
            let damage = key.damage.get_or_insert_default();
            match change {
                MemoryChange::Unmapped => damage.add_hole(range.clone()),
                MemoryChange::Protected => damage.protected = true,
            }
            hide(&self.member, place, index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_cover_exactly_what_was_unmapped() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..50 {
            let (mut damage, mut lost) = (Damage::default(), [false; 64]);
            for _ in 0..6 {
                let start = random.usize(..56);
                let hole = start..start + random.usize(1..8);
                lost[hole.clone()].fill(true);
                damage.add_hole(hole);
            }
            for (start, length) in (0..60).flat_map(|start| [(start, 1), (start, 4)]) {
                assert_eq!(
                    damage.care(start, length).is_err(),
                    lost[start..][..length].contains(&true)
                );
            }
        }
    }

    #[test]
    fn every_overlapping_span_is_near() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut range = || {
            let (start, bits) = (random.usize(..1 << 16), random.u32(..16));
            start..start + random.usize(1..=1 << bits)
        };
        let all: Vec<_> = (0..300).map(|index| (index, range())).collect();
        let mut spans = Spans::default();
        all.iter().for_each(|(index, span)| spans.insert(span, *index));
        for query in (0..100).map(|_| range()) {
            let near = spans.near(&query);
            for (index, span) in all.iter().filter(|(_, span)| span.end > query.start) {
                assert_eq!(near.contains(index), span.start < query.end);
            }
        }
    }
}
