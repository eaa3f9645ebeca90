//! Writing a payload with whichever stores are faster at the moment.
//!
//! Between cores that share a cache, ordinary stores are more than twice as fast as streaming ones,
//! which go to memory. Between cores that do not, they are six times slower, as each line has to be
//! taken back from the reader. Which case holds changes as threads move, so it is measured in use.

#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::ptr;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

/// Smaller copies are over before their stores could make a difference.
const WORTH_CHOOSING: usize = 2048;
/// So many bytes at the start of each lap always take ordinary stores, which are timed. Elsewhere,
/// their time would depend on how the last lap was written.
const PROBE: usize = 8192;
/// Streaming beats this on any machine.
const SLOW_BYTES_PER_NANOSECOND: u128 = 5;
const LINE: usize = 64;

/// Which stores a bulk area gets.
#[derive(Default)]
pub(super) struct Stores {
    /// How many probes in a row were slow. It takes two, since an interrupt can spoil one.
    slow: u8,
    /// The next copy starts a lap.
    pub(super) probing: bool,
}

impl Stores {
    fn record(&mut self, length: usize, time: Duration) {
        let slow = time.as_nanos() * SLOW_BYTES_PER_NANOSECOND > length as u128;
        self.slow = if slow { self.slow.saturating_add(1) } else { 0 };
    }

    fn streams(&self) -> bool {
        self.slow >= 2
    }

    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`].
    unsafe fn copy(&mut self, target: *mut u8, source: *const u8, length: usize) {
        let mut probed = 0;
        if std::mem::take(&mut self.probing) {
            probed = if length < PROBE + WORTH_CHOOSING { length } else { PROBE };
            let start = Instant::now();
            // SAFETY: part of what the caller vouches for.
            unsafe { copy(false, target, source, probed) };
            fence(Ordering::SeqCst);
            self.record(probed, start.elapsed());
        }
        if probed < length {
            // SAFETY: the rest of it.
            unsafe { copy(self.streams(), target.add(probed), source.add(probed), length - probed) }
        }
    }
}

/// The place for one payload, filled from its start.
pub struct Room<'a> {
    address: usize,
    left: usize,
    stores: Option<&'a mut Stores>,
}

impl<'a> Room<'a> {
    #[inline]
    pub(super) fn new(address: usize, length: usize, stores: Option<&'a mut Stores>) -> Self {
        Self { address, left: length, stores }
    }

    /// Hands out the next `length` bytes, by address, for the caller to fill.
    #[inline]
    pub fn take(&mut self, length: usize) -> usize {
        assert!(length <= self.left);
        self.left -= length;
        self.address += length;
        self.address - length
    }

    /// Fills the next `length` bytes from `source`.
    ///
    /// # Safety
    /// `source` must be readable for `length` bytes, outside the link.
    #[inline]
    pub unsafe fn append(&mut self, source: usize, length: usize) {
        let target = ptr::with_exposed_provenance_mut(self.take(length));
        let source = ptr::with_exposed_provenance::<u8>(source);
        // SAFETY: the caller vouches for the source, and the target is this room's alone.
        unsafe {
            match &mut self.stores {
                Some(stores) if length >= WORTH_CHOOSING => stores.copy(target, source, length),
                _ => ptr::copy_nonoverlapping(source, target, length),
            }
        }
    }
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`], with at least a line to copy.
unsafe fn copy(streaming: bool, target: *mut u8, source: *const u8, length: usize) {
    let head = target.align_offset(LINE);
    let lines = (length - head) / LINE;
    let tail = head + lines * LINE;
    // SAFETY: head, lines and tail make up what the caller vouches for; AVX-512 is checked for.
    unsafe {
        ptr::copy_nonoverlapping(source, target, head);
        let (to, from) = (target.add(head), source.add(head));
        if streaming {
            stream_lines(to.cast(), from.cast(), lines);
        } else if is_x86_feature_detected!("avx512f") {
            store_lines(to.cast(), from.cast(), lines);
        } else {
            ptr::copy_nonoverlapping(from, to, lines * LINE);
        }
        ptr::copy_nonoverlapping(source.add(tail), target.add(tail), length - tail);
    }
}

/// # Safety
/// `target` is aligned, and both hold `lines` lines.
#[target_feature(enable = "avx512f")]
unsafe fn store_lines(target: *mut __m512i, source: *const __m512i, lines: usize) {
    for line in 0..lines {
        // SAFETY: in bounds. Volatile, or the compiler would turn the loop back into `memcpy`.
        unsafe { target.add(line).write_volatile(source.add(line).read_unaligned()) }
    }
}

/// # Safety
/// `target` is aligned, and both hold `lines` lines.
unsafe fn stream_lines(target: *mut __m128i, source: *const __m128i, lines: usize) {
    // SAFETY: in bounds. The fence orders these stores before the one that publishes them.
    unsafe {
        for part in 0..lines * (LINE / size_of::<__m128i>()) {
            _mm_stream_si128(target.add(part), source.add(part).read_unaligned());
        }
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_store_copy_exactly() {
        let source: Vec<u8> = (1..=251).cycle().take(3000).collect();
        for (streaming, offset) in
            [false, true].into_iter().flat_map(|kind| [(kind, 0), (kind, 37)])
        {
            let mut target = vec![0; 3100];
            // SAFETY: both hold 2999 bytes from these starts.
            unsafe { copy(streaming, target[offset..].as_mut_ptr(), source[1..].as_ptr(), 2999) };
            assert_eq!(target[offset..][..2999], source[1..]);
            assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), 2999);
        }
    }

    #[test]
    fn one_slow_sample_changes_nothing_and_two_do() {
        let mut stores = Stores::default();
        let streams = [230, 3500, 230, 3500, 3500, 3500, 230].map(|nanos| {
            stores.record(PROBE, Duration::from_nanos(nanos));
            stores.streams()
        });
        assert_eq!(streams, [false, false, false, false, true, true, false]);
    }
}
