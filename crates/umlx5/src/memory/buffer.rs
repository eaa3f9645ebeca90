//! Bytes with one owner.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;
use std::{fmt, ptr, slice};

use umlx5_driver::Pd;

use super::arena::{Arena, Pinned};
use super::heap::Block;
use crate::Result;
use crate::error::index;

/// Bytes that neither the card nor a peer can touch while you hold them.
///
/// Get one from [`Domain::allocate`](crate::Domain::allocate), which is fastest, or from a `Vec<u8>`
/// or `Box<[u8]>`, with no copy.
///
/// A buffer is pinned and given a local key when a domain first needs that, and remembers both until
/// its memory is freed, keeping the domain alive. All parts of a split buffer share them.
pub struct Buffer {
    block: Arc<Block>,
    /// No other buffer has any of these.
    addresses: Range<usize>,
}

impl Buffer {
    /// The first `length` bytes of `block`.
    pub(super) fn new(block: Block, length: usize) -> Self {
        assert!(length <= block.addresses.len());
        let start = block.addresses.start;
        Self { block: Arc::new(block), addresses: start..start + length }
    }

    /// Maps `length` private, page-aligned zero bytes, which take up memory only where they are
    /// touched or pinned. It suits a large [on-demand](crate::RegionOptions::on_demand) region.
    pub fn sparse(length: usize) -> Result<Self> {
        Ok(Self::new(Block::whole(Arena::private(length.max(1))?), length))
    }

    /// Takes away the bytes from `at` on, without copying or allocating.
    ///
    /// # Panics
    /// If `at` is past the end.
    #[must_use]
    #[inline]
    #[track_caller]
    pub fn split_off(&mut self, at: usize) -> Self {
        let middle = self.addresses.start + index(..at, self.len()).end;
        let end = std::mem::replace(&mut self.addresses.end, middle);
        Self { block: self.block.clone(), addresses: middle..end }
    }

    /// Takes away the bytes before `at`, likewise.
    ///
    /// # Panics
    /// If `at` is past the end.
    #[must_use]
    #[inline]
    #[track_caller]
    pub fn split_to(&mut self, at: usize) -> Self {
        let rest = self.split_off(at);
        std::mem::replace(self, rest)
    }

    /// Appends `next` if it was split from this buffer's end, and else gives it back.
    #[inline]
    pub fn unsplit(&mut self, next: Self) -> Result<(), Self> {
        if !Arc::ptr_eq(&self.block, &next.block) || self.addresses.end != next.addresses.start {
            return Err(next);
        }
        self.addresses.end = next.addresses.end;
        Ok(())
    }

    /// Its process addresses. Unlike dereferencing, this is fine while the card has the bytes.
    #[inline]
    pub(crate) fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    #[inline]
    pub(crate) fn pinned(&self, pd: &Arc<Pd>) -> Result<&Pinned> {
        self.block.arena.pinned(pd)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        let start = ptr::with_exposed_provenance(self.addresses.start);
        // SAFETY: the block keeps the bytes, and whatever lets the card at them takes the buffer.
        unsafe { slice::from_raw_parts(start, self.addresses.len()) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        let start = ptr::with_exposed_provenance_mut(self.addresses.start);
        // SAFETY: as above, and no other buffer has them.
        unsafe { slice::from_raw_parts_mut(start, self.addresses.len()) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Default for Buffer {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        let length = bytes.len();
        Self::new(Block::whole(Arena::of_vec(bytes)), length)
    }
}

impl From<Box<[u8]>> for Buffer {
    fn from(bytes: Box<[u8]>) -> Self {
        bytes.into_vec().into()
    }
}

/// Gives back the very vector that a whole buffer was made from, and copies any other buffer.
impl From<Buffer> for Vec<u8> {
    fn from(mut buffer: Buffer) -> Self {
        let whole = Arc::get_mut(&mut buffer.block).filter(|it| it.addresses == buffer.addresses);
        let original = whole.and_then(|block| Arc::get_mut(&mut block.arena)?.take_vec());
        original.unwrap_or_else(|| buffer.to_vec())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x})", self.addresses.len(), self.addresses.start)
    }
}
