//! Memory that peers reach with one plain copy.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use umlx5_fabric::Spot;

use crate::card::Shared;

/// Zeroed, page-aligned memory that a child of `fork` does not inherit. Dropping it unmaps it, so
/// no key may still cover it then.
pub struct Segment {
    memory: umlx5_fabric::Segment,
    card: Arc<Shared>,
}

impl Segment {
    pub(crate) fn new(card: &Arc<Shared>, length: usize) -> Result<Self, umlx5_fabric::Error> {
        let memory = umlx5_fabric::Segment::new(&card.member, length)?;
        card.run(|engine| engine.core.keys.segments.insert(&memory));
        Ok(Self { memory, card: card.clone() })
    }

    /// Where it starts.
    pub fn address(&self) -> usize {
        self.memory.range().start
    }

    /// Its size in bytes.
    pub fn length(&self) -> usize {
        self.memory.range().len()
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.card.run(|engine| engine.core.keys.segments.remove(&self.memory));
    }
}

/// The end and the number of each of a card's segments, by its start.
#[derive(Default)]
pub(crate) struct Segments(BTreeMap<usize, (usize, NonZeroU32)>);

impl Segments {
    pub(crate) fn insert(&mut self, segment: &umlx5_fabric::Segment) {
        self.0.insert(segment.range().start, (segment.range().end, segment.number()));
    }

    pub(crate) fn remove(&mut self, segment: &umlx5_fabric::Segment) {
        self.0.remove(&segment.range().start);
    }

    /// Where `range` starts, if it lies wholly within one segment.
    #[inline]
    pub(crate) fn find(&self, range: &Range<usize>) -> Option<Spot> {
        let (&start, &(end, segment)) = self.0.range(..=range.start).next_back()?;
        (range.end <= end).then_some(Spot { segment, offset: range.start - start })
    }
}
