//! A translation table as a UMR needs it: aligned to 64 bytes, and padded with zeros to that.

use umlx5_hw::mkey::{MTT_READ, MTT_SIZE, MTT_WRITE, TABLE_ALIGN};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
struct Block([u8; TABLE_ALIGN]);

#[derive(Default)]
pub(crate) struct Table {
    blocks: Vec<Block>,
    length: usize,
}

impl Table {
    #[inline]
    pub(crate) fn clear(&mut self) {
        self.blocks.clear();
        self.length = 0;
    }

    /// Adds `length` zero bytes, and returns them.
    #[inline]
    pub(crate) fn grow(&mut self, length: usize) -> &mut [u8] {
        let start = self.length;
        self.length += length;
        self.blocks.resize(self.length.div_ceil(TABLE_ALIGN), Block([0; TABLE_ALIGN]));
        &mut self.blocks.as_mut_bytes()[start..self.length]
    }

    #[inline]
    pub(crate) fn push(&mut self, entry: &(impl IntoBytes + Immutable)) {
        self.grow(size_of_val(entry)).copy_from_slice(entry.as_bytes());
    }

    /// Adds `count` consecutive pages, from the one at `first` on.
    #[inline]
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
        self.blocks.as_bytes()
    }
}
