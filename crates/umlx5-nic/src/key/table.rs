//! A key's translation table. It takes memory only for what has been loaded, and reads as zero
//! elsewhere.

use std::collections::BTreeMap;
use std::ops::Range;

use umlx5_hw::mkey::{Klm, MTT_SIZE, OCTOWORD, REPEAT_BLOCK_OP, RepeatBlock, RepeatEntry};
use zerocopy::FromBytes;

/// The unit in which a sparse table grows.
const CHUNK: usize = 512;
/// A freed key keeps this much for its next use.
const KEPT: usize = 4096;

pub(super) enum Table {
    Dense {
        bytes: Vec<u8>,
        /// For a table of pieces: where each ends, counted in the key's bytes or in one turn.
        ends: Vec<usize>,
    },
    /// For on-demand paging, which loads a little here and there.
    Sparse(BTreeMap<usize, Box<[u8; CHUNK]>>),
}

impl Default for Table {
    fn default() -> Self {
        Self::Dense { bytes: Vec::new(), ends: Vec::new() }
    }
}

impl Table {
    #[cold]
    pub(super) fn make_sparse(&mut self) {
        if let Self::Dense { bytes, .. } = self {
            let bytes = std::mem::take(bytes);
            *self = Self::Sparse(BTreeMap::new());
            self.load(0, &bytes);
        }
    }

    /// Stores whole octowords from `octoword` on.
    pub(super) fn load(&mut self, octoword: usize, mut entries: &[u8]) {
        let mut at = octoword * OCTOWORD;
        match self {
            Self::Dense { bytes, .. } if bytes.len() == at => bytes.extend_from_slice(entries),
            Self::Dense { bytes, .. } => {
                bytes.resize(bytes.len().max(at + entries.len()), 0);
                bytes[at..][..entries.len()].copy_from_slice(entries);
            }
            Self::Sparse(chunks) => {
                while !entries.is_empty() {
                    let (part, rest) = entries.split_at(entries.len().min(CHUNK - at % CHUNK));
                    if *part != [0; CHUNK][..part.len()] || chunks.contains_key(&(at / CHUNK)) {
                        let chunk =
                            chunks.entry(at / CHUNK).or_insert_with(|| Box::new([0; CHUNK]));
                        chunk[at % CHUNK..][..part.len()].copy_from_slice(part);
                    }
                    (at, entries) = (at + part.len(), rest);
                }
            }
        }
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        match self {
            Self::Dense { bytes, .. } if bytes.capacity() <= KEPT => bytes.clear(),
            _ => *self = Self::default(),
        }
    }

    /// Entry `index` of a table of `T`.
    #[inline(always)]
    pub(super) fn entry<T: FromBytes>(&self, index: usize) -> T {
        let at = index * size_of::<T>();
        let bytes = match self {
            Self::Dense { bytes, .. } => bytes.get(at..),
            Self::Sparse(chunks) => chunks.get(&(at / CHUNK)).map(|chunk| &chunk[at % CHUNK..]),
        };
        T::read_from_prefix(bytes.unwrap_or_default())
            .map_or_else(|_| T::new_zeroed(), |read| read.0)
    }

    /// Page address `index`, with its flags.
    #[inline(always)]
    pub(super) fn page(&self, index: usize) -> usize {
        usize::from_be_bytes(self.entry::<[u8; MTT_SIZE]>(index))
    }

    /// The least range that holds the first `count` pages, and whether they fill it in order.
    #[inline(always)]
    pub(super) fn survey_pages(&self, count: usize, page_size: usize) -> (Range<usize>, bool) {
        let Self::Dense { bytes, .. } = self else { return (0..0, false) };
        let entries = bytes.as_chunks().0;
        let first = self.page(0) & !(page_size - 1);
        let (mut low, mut high, mut expected) = (first, first, first);
        let mut contiguous = count <= entries.len() && self.page(0) != 0;
        for entry in entries.iter().take(count) {
            let page = usize::from_be_bytes(*entry) & !(page_size - 1);
            contiguous &= page == expected;
            (low, high, expected) =
                (low.min(page), high.max(page), expected.wrapping_add(page_size));
        }
        match high.checked_add(page_size) {
            Some(end) => (low..end, contiguous),
            None => (low..usize::MAX, false),
        }
    }

    /// The head of the table, if its pieces are interleaved.
    pub(super) fn repeat_block(&self) -> Option<RepeatBlock> {
        Some(self.entry::<RepeatBlock>(0)).filter(|block| block.op() == REPEAT_BLOCK_OP)
    }

    /// Prepares [`Self::find_piece`].
    #[inline(never)]
    pub(super) fn index_pieces(&mut self) {
        let Self::Dense { bytes, .. } = self else { return };
        let loaded = bytes.len() / OCTOWORD;
        let mut lengths: Vec<usize> = match self.repeat_block() {
            Some(block) => (1..loaded.min(block.entries() + 1))
                .map(|n| self.entry::<RepeatEntry>(n).length())
                .collect(),
            None => (0..loaded).map(|n| self.entry::<Klm>(n).length()).collect(),
        };
        let mut end = 0;
        for length in &mut lengths {
            end += *length;
            *length = end;
        }
        if let Self::Dense { ends, .. } = self {
            *ends = lengths;
        }
    }

    /// The bytes of all pieces, or of one turn.
    pub(super) fn piece_bytes(&self) -> usize {
        self.ends().last().copied().unwrap_or(0)
    }

    /// The piece that holds byte `offset`, and the bytes that it holds.
    pub(super) fn find_piece(&self, offset: usize) -> Option<(usize, Range<usize>)> {
        let ends = self.ends();
        let index = ends.partition_point(|&end| end <= offset);
        Some((index, index.checked_sub(1).map_or(0, |before| ends[before])..*ends.get(index)?))
    }

    fn ends(&self) -> &[usize] {
        match self {
            Self::Dense { ends, .. } => ends,
            Self::Sparse(_) => &[],
        }
    }
}
