//! Queue memory, which a card and software use at the same time.
//!
//! No Rust reference into it outlives a call. An entry changes hands through one 32-bit word, a
//! doorbell record or the end of a CQE, stored with release and loaded with acquire ordering.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A view of queue memory. Every access is checked against its bounds.
#[derive(Debug)]
pub struct Dma {
    address: usize,
    length: usize,
}

impl Dma {
    /// Views `length` bytes at `address`.
    ///
    /// # Safety
    /// The bytes must stay readable and writable, and free of Rust references, for as long as this
    /// view or any part of it is used.
    pub unsafe fn new(address: usize, length: usize) -> Self {
        Self { address, length }
    }

    /// Where the memory starts.
    pub fn address(&self) -> usize {
        self.address
    }

    /// The size of the memory in bytes.
    pub fn length(&self) -> usize {
        self.length
    }

    /// Views `length` bytes from `offset` on.
    pub fn part(&self, offset: usize, length: usize) -> Self {
        Self { address: self.at(offset, length).addr(), length }
    }

    #[inline(always)]
    fn at(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.length && length <= self.length - offset);
        ptr::with_exposed_provenance_mut(self.address + offset)
    }

    /// Copies a value out.
    #[inline(always)]
    pub fn read<T: FromBytes>(&self, offset: usize) -> T {
        // SAFETY: the bytes are in bounds, and any bytes make a `T`.
        unsafe { self.at(offset, size_of::<T>()).cast::<T>().read_unaligned() }
    }

    /// Copies a value in.
    #[inline(always)]
    pub fn write<T: IntoBytes + Immutable + ?Sized>(&self, offset: usize, value: &T) {
        let bytes = value.as_bytes();
        // SAFETY: the bytes are in bounds, and `value`, being a reference, is not among them.
        unsafe {
            self.at(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }

    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU32 {
        let word = self.at(offset, size_of::<u32>()).cast::<u32>();
        assert!(word.is_aligned());
        // SAFETY: the word is aligned and in bounds, and the other side accesses it whole.
        unsafe { AtomicU32::from_ptr(word) }
    }

    /// Loads a big-endian word, and sees what was written before it was published.
    #[inline(always)]
    pub fn acquire(&self, offset: usize) -> u32 {
        u32::from_be(self.word(offset).load(Ordering::Acquire))
    }

    /// Stores a big-endian word after everything written so far.
    #[inline(always)]
    pub fn publish(&self, offset: usize, value: u32) {
        self.word(offset).store(value.to_be(), Ordering::Release);
    }

    /// Sets `bits` in a big-endian word, and returns what it held.
    pub fn set_bits(&self, offset: usize, bits: u32) -> u32 {
        u32::from_be(self.word(offset).fetch_or(bits.to_be(), Ordering::AcqRel))
    }

    /// Loads the 16-bit counter of a work queue's doorbell record.
    #[inline(always)]
    pub fn counter(&self, offset: usize) -> u16 {
        let [.., high, low] = self.acquire(offset).to_be_bytes();
        u16::from_be_bytes([high, low])
    }
}
