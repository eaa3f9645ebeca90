//! Dividing a scatter list among keys, each of which maps a list of whole pages.

use std::ops::Range;
use std::sync::Arc;

use umlx5_driver::{Extent, Pd};
use umlx5_hw::{Mkey, PAGE_SIZE};

use crate::error::{at_most, require};
use crate::memory::Pinned;
use crate::{Error, Memory, Remote, Result};

/// A scatter list, divided. It is reused, so that dividing allocates nothing.
#[derive(Default)]
pub(super) struct Runs {
    extents: Vec<Extent>,
    /// For each key, which of the extents are its own.
    shares: Vec<Range<usize>>,
    /// And how a peer names them.
    pub(super) remotes: Vec<Remote>,
    /// The pages that the last key can still take: none if its bytes end inside a page.
    room: usize,
}

impl Runs {
    /// Divides `memory` among keys of `pages`, of which there are `keys` in all and `free` to be had.
    #[inline]
    pub(super) fn divide(
        &mut self,
        memory: &Memory,
        pd: &Arc<Pd>,
        pages: usize,
        (keys, free): (usize, usize),
    ) -> Result<()> {
        self.extents.clear();
        self.shares.clear();
        self.remotes.clear();
        self.room = 0;
        // Neighbours in one allocation are one piece, wherever in a page they meet.
        let mut last: Option<(&Pinned, Range<usize>)> = None;
        for piece in memory.pieces().filter(|piece| piece.len() != 0) {
            let (pinned, addresses) = piece.pinned(pd)?;
            if let Some((before, joined)) = &mut last
                && std::ptr::eq(*before, pinned)
                && joined.end == addresses.start
            {
                joined.end = addresses.end;
            } else if let Some((pinned, addresses)) = last.replace((pinned, addresses)) {
                self.add(pinned, addresses, pages)?;
            }
        }
        let Some((pinned, addresses)) = last else { return Err(Error::Empty) };
        self.add(pinned, addresses, pages)?;
        let needed = self.shares.len();
        at_most("the number of keys that the memory needs", needed, keys)?;
        require(needed <= free, || Error::PoolEmpty { needed, free })
    }

    #[inline(always)]
    fn add(&mut self, pinned: &Pinned, addresses: Range<usize>, pages: usize) -> Result<()> {
        let mut start = addresses.start;
        while start < addresses.end {
            let skew = start % PAGE_SIZE;
            if self.room == 0 || skew != 0 {
                self.shares.push(self.extents.len()..self.extents.len());
                self.remotes.push(Remote::new(Mkey(0), start, 0));
                self.room = pages;
            }
            let length = (addresses.end - start).min(self.room * PAGE_SIZE - skew);
            pinned.push_extent(start..start + length, &mut self.extents)?;
            let key = self.shares.len() - 1;
            self.shares[key].end += 1;
            self.remotes[key].length += length;
            start += length;
            let ends_a_page = start.is_multiple_of(PAGE_SIZE);
            self.room = if ends_a_page { self.room - (skew + length) / PAGE_SIZE } else { 0 };
        }
        Ok(())
    }

    #[inline]
    pub(super) fn extents(&self, key: usize) -> &[Extent] {
        &self.extents[self.shares[key].clone()]
    }
}
