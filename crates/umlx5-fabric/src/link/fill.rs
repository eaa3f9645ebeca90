//! Writing a payload with whichever stores are faster at the moment.
//!
//! Between cores that share a cache, ordinary stores are more than twice as fast as streaming ones,
//! which go to memory. Between cores that do not, they are two to six times slower, as each line has
//! to be taken back from the reader. Which case holds changes as threads move, so both are timed in use.

#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

/// Smaller copies are over before their stores could make a difference.
const WORTH_CHOOSING: usize = 2048;
/// So many bytes at the start of each lap always take ordinary stores, which are timed. Elsewhere,
/// their time would depend on how the last lap was written.
const PROBE: usize = 8192;
/// Ordinary stores at this many bytes a nanosecond need no rival, since the reader of streamed ones
/// has to go to memory.
const FAST_ENOUGH: f32 = 18.0;
const LINE: usize = 64;

/// Which stores a bulk area gets.
#[derive(Default)]
pub(super) struct Stores {
    /// Up to three. It takes two results to turn it, since an interrupt can spoil one.
    for_streaming: u8,
    /// The next copy starts a lap.
    pub(super) probing: bool,
    /// The rate of a slow probe, which the next bytes are streamed to compare with.
    to_beat: Option<f32>,
}

impl Stores {
    fn record(&mut self, streaming_won: bool) {
        self.for_streaming = match streaming_won {
            true => 3.min(self.for_streaming + 1),
            false => self.for_streaming.saturating_sub(1),
        };
    }

    fn streams(&self) -> bool {
        self.for_streaming >= 2
    }

    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`].
    unsafe fn copy(&mut self, target: *mut u8, source: *const u8, length: usize) {
        // SAFETY: each part is of what the caller vouches for, and at least `WORTH_CHOOSING` long.
        let copy = |streaming, part: Range<usize>| unsafe {
            copy(streaming, target.add(part.start), source.add(part.start), part.len());
        };
        let mut rest = 0..length;
        if std::mem::take(&mut self.probing) {
            rest.start = if length < PROBE + WORTH_CHOOSING { length } else { PROBE };
            let ordinary = rate(rest.start, || copy(false, 0..rest.start));
            self.to_beat = Some(ordinary).filter(|&rate| rate < FAST_ENOUGH);
            if self.to_beat.is_none() {
                self.record(false);
            }
        }
        if rest.is_empty() {
            return;
        }
        match self.to_beat.take() {
            Some(ordinary) => self.record(rate(rest.len(), || copy(true, rest)) > ordinary),
            None => copy(self.streams(), rest),
        }
    }
}

/// In bytes a nanosecond, until the last store has been made.
#[expect(clippy::cast_precision_loss, reason = "a payload is at most 64 KiB")]
fn rate(length: usize, copy: impl FnOnce()) -> f32 {
    let start = Instant::now();
    copy();
    fence(Ordering::SeqCst);
    length as f32 / start.elapsed().as_secs_f32() / 1e9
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
    // SAFETY: head, lines and tail make up what the caller vouches for; AVX is checked for.
    unsafe {
        ptr::copy_nonoverlapping(source, target, head);
        let (to, from) = (target.add(head), source.add(head));
        if streaming {
            stream_lines(to.cast(), from.cast(), lines);
        } else if is_x86_feature_detected!("avx") {
            store_lines(to.cast(), from.cast(), lines);
        } else {
            ptr::copy_nonoverlapping(from, to, lines * LINE);
        }
        ptr::copy_nonoverlapping(source.add(tail), target.add(tail), length - tail);
    }
}

/// # Safety
/// `target` is aligned, and both hold `lines` lines.
#[target_feature(enable = "avx")]
unsafe fn store_lines(target: *mut __m256i, source: *const __m256i, lines: usize) {
    for part in 0..lines * (LINE / size_of::<__m256i>()) {
        // SAFETY: in bounds. Volatile, or the compiler would turn the loop back into `memcpy`.
        unsafe { target.add(part).write_volatile(source.add(part).read_unaligned()) }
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
    fn one_result_changes_nothing_and_two_do() {
        let mut stores = Stores::default();
        let streams = [0, 1, 0, 1, 1, 1, 1, 0, 0].map(|won| {
            stores.record(won == 1);
            u8::from(stores.streams())
        });
        assert_eq!(streams, [0, 0, 0, 0, 1, 1, 1, 1, 0]);
    }

    #[test]
    fn a_probe_and_its_rival_copy_everything() {
        let source: Vec<u8> = (1..=251).cycle().take(3 * PROBE).collect();
        for length in [WORTH_CHOOSING, PROBE + 1, PROBE + WORTH_CHOOSING, 3 * PROBE] {
            for (probing, to_beat) in [(true, None), (false, Some(0.0))] {
                let (mut stores, mut target) =
                    (Stores { probing, to_beat, for_streaming: 0 }, vec![0; length]);
                // SAFETY: both hold `length` bytes.
                unsafe { stores.copy(target.as_mut_ptr(), source.as_ptr(), length) };
                assert_eq!(target, source[..length]);
            }
        }
    }
}
