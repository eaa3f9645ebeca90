//! Registered memory that the card or a peer may be using at this very moment.
//!
//! No Rust reference to its bytes ever exists, except to whole words as atomics.

#![allow(unsafe_code)]

use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::{fmt, ptr};

use umlx5_driver::{self as driver, Pd};
use umlx5_hw::Mkey;

use crate::error::{index, require};
use crate::{Buffer, Error, Remote, Result};

/// A key, and the memory that must outlive it.
pub(super) struct Exposed {
    /// `None` once it has been given up.
    pub(super) key: Option<driver::Region>,
    /// `None` for a whole address space, and for device memory, which the key holds.
    pub(super) buffer: Option<Buffer>,
}

impl Exposed {
    #[inline]
    pub(super) fn key(&self) -> Result<&driver::Region> {
        match &self.key {
            Some(key) => Ok(key),
            None => Err(Error::Lost),
        }
    }

    /// Ends all access, or else leaks the memory.
    #[inline]
    pub(super) fn revoke(&mut self) -> Result<()> {
        let revoked = self.key.take().map_or(Ok(()), driver::Region::deregister);
        Ok(revoked.inspect_err(|_| std::mem::forget(self.buffer.take()))?)
    }
}

impl Drop for Exposed {
    #[inline]
    fn drop(&mut self) {
        let _ = self.revoke();
    }
}

/// Part of a [`Region`](crate::Region), which stays registered while this exists.
///
/// Slices are cheap to clone and may overlap, so any number of operations can share one registration.
/// Their bytes can change at any time, and so are reached only by copying or as atomic words.
#[derive(Clone)]
pub struct Slice {
    pub(super) exposed: Arc<Exposed>,
    /// Where it is in this process.
    pub(super) addresses: Range<usize>,
}

impl Slice {
    /// Its size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.addresses.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty()
    }

    /// The bytes at these offsets into it.
    ///
    /// # Panics
    /// If they are not all within it.
    #[must_use]
    #[inline]
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let (range, start) = (index(range, self.len()), self.addresses.start);
        Self { exposed: self.exposed.clone(), addresses: start + range.start..start + range.end }
    }

    /// How a peer names these bytes. The key is the region's, and so reaches all of that; a
    /// [`Window`](crate::Window) has a narrower one.
    #[inline]
    pub fn remote(&self) -> Remote {
        let named = |key: &driver::Region| Remote::new(key.key(), self.iova(key), self.len());
        self.exposed.key.as_ref().map(named).unwrap_or_default()
    }

    /// Copies bytes out, from `offset` on. Those that are being written may be old or new.
    ///
    /// # Panics
    /// If they are not all within the slice.
    #[inline]
    #[track_caller]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: both ranges are valid, and a reference cannot lie within a slice.
        unsafe { copy_racing(self.at(offset, into.len()), into.as_mut_ptr(), into.len()) }
    }

    /// Copies `bytes` in, from `offset` on.
    ///
    /// # Panics
    /// If they do not all fit.
    #[inline]
    #[track_caller]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: as above.
        unsafe { copy_racing(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len()) }
    }

    /// The eight bytes at `offset`: a flag to watch, or the target of atomic operations.
    ///
    /// # Panics
    /// If they are not all within the slice, or not aligned.
    #[inline]
    #[track_caller]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        let word = self.at(offset, size_of::<u64>()).cast::<u64>();
        assert!(word.is_aligned(), "the word at offset {offset} is not aligned");
        // SAFETY: it is aligned, lives as long as `self`, and Rust reaches it only atomically.
        unsafe { AtomicU64::from_ptr(word) }
    }

    /// Loads the pages of an on-demand region now, so that the card need not fault on them.
    pub fn prefetch(&self) -> Result<()> {
        let key = self.exposed.key()?;
        Ok(key.prefetch(self.iova(key), self.len(), true)?)
    }

    #[inline]
    #[track_caller]
    fn at(&self, offset: usize, length: usize) -> *mut u8 {
        let range = index(offset..offset.saturating_add(length), self.len());
        ptr::with_exposed_provenance_mut(self.addresses.start + range.start)
    }

    #[inline]
    fn iova(&self, key: &driver::Region) -> usize {
        key.registration().iova + (self.addresses.start - key.registration().address)
    }

    #[inline]
    pub(crate) fn locate(&self, pd: &Arc<Pd>) -> Result<(Mkey, usize)> {
        let key = self.exposed.key()?;
        require(Arc::ptr_eq(key.pd(), pd), || Error::WrongDomain)?;
        Ok((key.key(), self.iova(key)))
    }

    /// Its region's buffer and its own addresses, unless the region is not to be pinned.
    #[inline]
    pub(crate) fn in_pinned_buffer(&self) -> Option<(&Buffer, Range<usize>)> {
        self.exposed.key.as_ref().filter(|key| !key.registration().on_demand)?;
        Some((self.exposed.buffer.as_ref()?, self.addresses.clone()))
    }
}

/// A copy that may race with other accesses: it acts as relaxed atomic accesses to each byte would.
/// Rust has no such `memcpy` yet.
///
/// # Safety
/// Both ranges must be valid, and must not overlap.
#[inline]
unsafe fn copy_racing(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the instruction touches those ranges only, and the ABI keeps the direction flag clear.
    unsafe {
        std::arch::asm!(
            "rep movsb",
            inout("rsi") from => _,
            inout("rdi") to => _,
            inout("rcx") length => _,
            options(nostack, preserves_flags),
        );
    }
}

impl fmt::Debug for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Slice").field(&self.remote()).finish()
    }
}
