//! Copies and system calls that cannot go on, unchecked, after their thread was stopped.
//!
//! Each runs as a restartable sequence (rseq) that starts by comparing a shared word. Whenever the
//! kernel takes the thread off its processor, it sends it back to that comparison. So another
//! process can change the word, see that the thread is at rest, and know that it will do no more.

#![allow(unsafe_code)]

use std::arch::asm;
use std::sync::atomic::AtomicU32;

unsafe extern "C" {
    /// Where glibc keeps each thread's `struct rseq`, from the thread pointer.
    safe static __rseq_offset: isize;
    /// Zero if glibc could not register it. The structure is there all the same.
    safe static __rseq_size: u32;
}

/// The bytes that one turn of the vector loop moves.
const STRIDE: usize = 128;
const WORD: usize = size_of::<u64>();

/// Whether the C library has registered restartable sequences with the kernel.
pub fn is_supported() -> bool {
    __rseq_size != 0
}

/// The processor that this thread is on.
#[inline]
pub(crate) fn processor() -> u32 {
    // SAFETY: it only reads the thread's own state.
    unsafe { libc::sched_getcpu() }.cast_unsigned()
}

/// Runs the instructions if `$guard` holds, and evaluates to whether they ran to their end. They
/// start again after an interruption, with registers as they were left.
macro_rules! guarded {
    ($guard:expr, [$($instruction:literal),*], $($operand:tt)*) => {{
        let finished: usize;
        asm!(
            // A `struct rseq_cs`: version, flags, start, length, where to go on interruption.
            ".pushsection .data.rel.ro, \"aw\"",
            ".balign 32",
            "2: .long 0, 0",
            ".quad 4f, 5f - 4f, 3f",
            ".popsection",
            "jmp 3f",
            // The kernel jumps only to an address after the signature that glibc registered.
            ".long 0x53053053",
            "3: lea {scratch}, [rip + 2b]",
            "mov fs:[{area} + 8], {scratch}",
            "4: xor {scratch:e}, {scratch:e}",
            "cmp [{word}], {expected:e}",
            "jne 6f",
            $($instruction,)*
            "5: inc {scratch:e}",
            "6:",
            scratch = out(reg) finished,
            area = in(reg) __rseq_offset,
            word = in(reg) $guard.word.as_ptr(),
            expected = in(reg) $guard.expected,
            $($operand)*
        );
        if finished == 1 { Ok(()) } else { Err(Interrupted) }
    }};
}

/// Permission that lasts while a shared word keeps its value.
#[derive(Clone, Copy)]
pub struct Guard<'a> {
    word: &'a AtomicU32,
    expected: u32,
}

/// The word of a [`Guard`] changed. The work may have been done in part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interrupted;

impl<'a> Guard<'a> {
    pub(crate) fn new(word: &'a AtomicU32, expected: u32) -> Self {
        Self { word, expected }
    }

    /// A guard that always holds.
    pub fn none() -> Guard<'static> {
        static NEVER_CHANGES: AtomicU32 = AtomicU32::new(0);
        Guard::new(&NEVER_CHANGES, 0)
    }

    /// Copies `length` bytes. The last eight land last and at once, because programs wait for a
    /// message by watching its end.
    ///
    /// # Safety
    /// `source` must be readable and `target` writable for `length` bytes, apart from each other.
    #[inline]
    pub unsafe fn copy(
        self,
        target: usize,
        source: usize,
        length: usize,
    ) -> Result<(), Interrupted> {
        let tail = if length >= WORD { WORD } else { length.min(1) };
        let body = length - tail;
        // SAFETY: the parts lie within what the caller vouches for.
        unsafe {
            if body != 0 {
                self.copy_body(target, source, body)?;
            }
            match tail {
                WORD => guarded!(self, ["mov {value}, [{source}]", "mov [{target}], {value}"],
                    value = out(reg) _, source = in(reg) source + body, target = in(reg) target + body),
                _ => self.copy_bytes(target + body, source + body, tail),
            }
        }
    }

    /// # Safety
    /// As for [`Self::copy`].
    unsafe fn copy_body(
        self,
        target: usize,
        source: usize,
        length: usize,
    ) -> Result<(), Interrupted> {
        let mut done = 0;
        // SAFETY: the parts lie within what the caller vouches for, and AVX is checked for.
        unsafe {
            if length >= 7 * STRIDE && is_x86_feature_detected!("avx") {
                let head = target.wrapping_neg() % 64;
                let strides = (length - head) / STRIDE * STRIDE;
                self.copy_bytes(target, source, head)?;
                self.copy_strides(target + head, source + head, strides)?;
                done = head + strides;
            }
            self.copy_bytes(target + done, source + done, length - done)
        }
    }

    /// # Safety
    /// As for [`Self::copy`].
    #[inline]
    unsafe fn copy_bytes(
        self,
        target: usize,
        source: usize,
        length: usize,
    ) -> Result<(), Interrupted> {
        // SAFETY: the caller vouches for the memory. The registers always say what is left to do.
        unsafe {
            guarded!(self, ["rep movsb"],
                inout("rdi") target => _, inout("rsi") source => _, inout("rcx") length => _)
        }
    }

    /// Faster than `rep movsb` on lines that another core has just written.
    ///
    /// # Safety
    /// As for [`Self::copy`], and `length` is a multiple of [`STRIDE`].
    #[target_feature(enable = "avx")]
    unsafe fn copy_strides(
        self,
        target: usize,
        source: usize,
        length: usize,
    ) -> Result<(), Interrupted> {
        // SAFETY: the caller vouches for the memory. One register counts, so any restart is sound.
        let copied = unsafe {
            guarded!(self, [
                "test {left}, {left}",
                "jz 5f",
                "7: vmovdqu ymm0, [{source} + {left}]",
                "vmovdqu ymm1, [{source} + {left} + 32]",
                "vmovdqu ymm2, [{source} + {left} + 64]",
                "vmovdqu ymm3, [{source} + {left} + 96]",
                "vmovdqu [{target} + {left}], ymm0",
                "vmovdqu [{target} + {left} + 32], ymm1",
                "vmovdqu [{target} + {left} + 64], ymm2",
                "vmovdqu [{target} + {left} + 96], ymm3",
                "add {left}, 128",
                "jnz 7b"],
                left = inout(reg) length.wrapping_neg() => _,
                source = in(reg) source + length, target = in(reg) target + length,
                out("ymm0") _, out("ymm1") _, out("ymm2") _, out("ymm3") _)
        };
        // The compiler does not see that it is due, and without it SSE code runs slowly.
        std::arch::x86_64::_mm256_zeroupper();
        copied
    }

    /// Makes a system call, and returns what the kernel does: a count or a negated errno.
    ///
    /// # Safety
    /// The call must be sound with these arguments.
    #[inline]
    pub(crate) unsafe fn syscall(
        self,
        number: i64,
        arguments: [usize; 6],
    ) -> Result<i64, Interrupted> {
        let [first, second, third, fourth, fifth, sixth] = arguments;
        let returned;
        // SAFETY: the caller vouches for the call. It is the sequence's last instruction, so once
        // in the kernel the thread is outside the sequence, as rseq demands.
        unsafe {
            guarded!(self, ["syscall"], inout("rax") number => returned,
                in("rdi") first, in("rsi") second, in("rdx") third,
                in("r10") fourth, in("r8") fifth, in("r9") sixth, out("rcx") _, out("r11") _)?;
        }
        Ok(returned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copy(guard: Guard<'_>, target: &mut [u8], source: &[u8]) -> Result<(), Interrupted> {
        assert_eq!(target.len(), source.len());
        let (to, from) =
            (target.as_mut_ptr().expose_provenance(), source.as_ptr().expose_provenance());
        // SAFETY: two slices of this length.
        unsafe { guard.copy(to, from, source.len()) }
    }

    #[test]
    fn every_length_and_alignment_is_copied_exactly() {
        let mut random = fastrand::Rng::with_seed(1);
        let source: Vec<u8> = (0..5000).map(|_| random.u8(1..)).collect();
        for length in (0..80).chain(1000..1400).chain([4096]) {
            let (from, to) = (random.usize(..64), random.usize(..64));
            let (mut target, mut expected) = (vec![0; 5000], vec![0; 5000]);
            expected[to..][..length].copy_from_slice(&source[from..][..length]);
            copy(Guard::none(), &mut target[to..][..length], &source[from..][..length]).unwrap();
            assert_eq!(target, expected, "{length} bytes from {from} to {to}");
        }
    }

    #[test]
    fn a_changed_word_stops_the_copy() {
        let word = AtomicU32::new(1);
        for length in [1, 8, 100, 4096] {
            let mut target = vec![0; length];
            assert_eq!(copy(Guard::new(&word, 0), &mut target, &vec![1; length]), Err(Interrupted));
            assert_eq!(target, vec![0; length]);
        }
    }
}
