//! Files of the fabric, mapped into memory.
//!
//! The files are sparse, and touching a hole on a full file system raises `SIGBUS`. So whoever first
//! uses a range backs it, which fails with an error instead. A child of `fork` inherits no mapping.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::os::fd::AsFd;
use std::ptr;

use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use zerocopy::FromBytes;

const PAGE: usize = 4096;

/// A structure at the start of a shared file. It holds atomics and nothing else.
pub(crate) trait Shared: FromBytes + Sync {}

/// Keeps a word that one side writes often away from the words of the other. It spans two cache
/// lines, since processors fetch them in pairs.
#[derive(FromBytes)]
#[repr(C, align(128))]
pub(crate) struct Apart<T>(pub(crate) T);

/// A shared file that starts with a `T`.
pub(crate) struct Mapping<T> {
    address: usize,
    length: usize,
    head: PhantomData<T>,
}

impl<T: Shared> Mapping<T> {
    /// Maps `length` bytes of `file`, which is at least that long and never shrinks.
    pub(crate) fn new(file: impl AsFd, length: usize) -> Result<Self> {
        assert!(length >= size_of::<T>());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that nothing else uses.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), length, access, MapFlags::SHARED, file, 0)? };
        let mapping = Self { address: start.expose_provenance(), length, head: PhantomData };
        mapping.advise(0..length, Advice::LinuxDontFork)?;
        Ok(mapping)
    }

    /// Gives `range` memory of its own.
    pub(crate) fn back(&self, range: Range<usize>) -> Result<()> {
        let full = |errno| if errno == Errno::FAULT { Errno::NOSPC } else { errno };
        self.advise(range, Advice::LinuxPopulateWrite).map_err(full)
    }

    /// Frees the pages, for every process that maps them.
    pub(crate) fn discard(&self) {
        // Where the file system cannot, they go with the last mapping.
        let _ = self.advise(0..self.length, Advice::LinuxRemove);
    }

    fn advise(&self, range: Range<usize>, advice: Advice) -> Result<()> {
        assert!(range.end <= self.length);
        let start = range.start / PAGE * PAGE;
        let address = ptr::with_exposed_provenance_mut(self.address + start);
        // SAFETY: the range is ours, and holds only atomics, which may change at any time.
        unsafe { mm::madvise(address, range.end - start, advice) }
    }

    pub(crate) fn address(&self) -> usize {
        self.address
    }

    pub(crate) fn length(&self) -> usize {
        self.length
    }
}

impl<T: Shared> Deref for Mapping<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and holds a `T`; any bytes make one, and its atomics
        // may be changed by others.
        unsafe { &*ptr::with_exposed_provenance(self.address) }
    }
}

impl<T> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrowed `self`.
        let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.address), self.length) };
    }
}
