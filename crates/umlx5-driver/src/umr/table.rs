//! A translation table as a UMR needs it: aligned to 64 bytes, and padded with zeros to that.

use umlx5_hw::mkey::{MTT_READ, MTT_SIZE, MTT_WRITE, TABLE_ALIGN};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
struct Block([u8; TABLE_ALIGN]);

impl Default for Block {
    #[inline]
    fn default() -> Self {
        Self([0; TABLE_ALIGN])
    }
}

#[derive(Default)]
pub(crate) struct Table {
    /// Most tables are this one block. An aligned allocation would be a tenth of a registration.
    small: Block,
    /// In its place once there are more, and else no more than `skipped`.
    large: Vec<Block>,
    /// The blocks at its start that only align the rest.
    skipped: usize,
    length: usize,
}

impl Table {
    /// Gives an empty table room for `bytes` that never moves, and returns its address and length.
    pub(crate) fn fix(&mut self, bytes: usize) -> (usize, usize) {
        /// Silicon fetches a table from a multiple of this (`MLX5_UMR_ALIGN` in Linux).
        const SILICON_ALIGN: usize = 2048;
        let blocks = bytes.div_ceil(TABLE_ALIGN);
        self.large.reserve_exact(blocks + SILICON_ALIGN / TABLE_ALIGN);
        let first = self.large.as_ptr().expose_provenance();
        self.skipped = (first.next_multiple_of(SILICON_ALIGN) - first) / TABLE_ALIGN;
        self.large.resize(self.skipped, Block::default());
        (first + self.skipped * TABLE_ALIGN, blocks * TABLE_ALIGN)
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.large.truncate(self.skipped);
        (self.small, self.length) = (Block::default(), 0);
    }

    /// Adds `length` zero bytes, and returns them.
    #[inline(always)]
    pub(crate) fn grow(&mut self, length: usize) -> &mut [u8] {
        let start = self.length;
        self.length += length;
        if self.length <= TABLE_ALIGN {
            return &mut self.small.0[start..self.length];
        }
        self.grow_large(start)
    }

    fn grow_large(&mut self, start: usize) -> &mut [u8] {
        if self.large.len() == self.skipped {
            self.large.push(self.small);
        }
        self.large.resize(self.skipped + self.length.div_ceil(TABLE_ALIGN), Block::default());
        &mut self.large[self.skipped..].as_mut_bytes()[start..self.length]
    }

    #[inline]
    pub(crate) fn push(&mut self, entry: &(impl IntoBytes + Immutable)) {
        self.grow(size_of_val(entry)).copy_from_slice(entry.as_bytes());
    }

    /// Adds `count` consecutive pages, from the one at `first` on.
    #[inline(always)]
    pub(crate) fn push_pages(&mut self, first: usize, page_shift: u8, count: usize) {
        let entries = self.grow(count * MTT_SIZE).as_chunks_mut::<MTT_SIZE>().0;
        for (index, entry) in entries.iter_mut().enumerate() {
            *entry = ((first + (index << page_shift)) as u64 | MTT_READ | MTT_WRITE).to_be_bytes();
        }
    }

    /// The bytes of the entries, without the padding.
    #[inline]
    pub(crate) fn length(&self) -> usize {
        self.length
    }

    #[inline]
    pub(crate) fn padded(&self) -> &[u8] {
        match self.length {
            1..=TABLE_ALIGN => self.small.as_bytes(),
            _ => self.large[self.skipped..].as_bytes(),
        }
    }
}
