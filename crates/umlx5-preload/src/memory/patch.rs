//! Reading and writing a jump at the start of an x86-64 function.
//!
//! The jump goes in with one store, so a thread that enters the function sees all of it or none. In
//! most wrappers it covers exactly one instruction, the load of the system call number. In `mmap`,
//! `mremap` and `pkey_mprotect` it covers two, and a thread that is descheduled between those at
//! that moment would resume inside it.
//!
//! A debugger's breakpoint replaces the first byte, and the debugger puts the old one back whenever it
//! likes. So under a breakpoint that byte stays, and is made the start of something harmless.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::ptr;

use rustix::io::Errno;
use rustix::mm::{MprotectFlags, mprotect};
use umlx5_hw::valgrind;

use crate::PAGE_SIZE;

const ENDBR64_LEN: usize = 4;
const JMP_REL32: u8 = 0xe9;
const JMP_REL32_LEN: usize = 5;
const INT3: u8 = 0xcc;
const CACHE_LINE: usize = 64;

/// Enough code to hold the longest jump that we recognise.
pub(super) type Code = [u8; 14];

#[derive(Debug, thiserror::Error)]
pub(crate) enum PatchError {
    #[error("this process may not make code writable: {0}")]
    Unwritable(Errno),
    #[error("a breakpoint is in the way; set it once the device is open")]
    Breakpoint,
    #[error("it is loaded more than 2 GiB from umlx5")]
    OutOfReach,
    #[error("its first instruction straddles a cache line")]
    Misaligned,
    #[error("too many other libraries have patched it")]
    Crowded,
}

/// The place in a function where a jump goes.
pub(super) struct Site(usize);

impl Site {
    /// # Safety
    ///
    /// `function` is the address of a function in glibc.
    pub(super) unsafe fn of(function: usize) -> Self {
        // The landing pad stays, for indirect calls.
        let has_landing_pad = matches!(Self(function).code(), [0xf3 | INT3, 0x0f, 0x1e, 0xfa, ..]);
        Self(if has_landing_pad { function + ENDBR64_LEN } else { function })
    }

    fn code(&self) -> Code {
        // SAFETY: glibc's text is readable and goes on past any function that we patch.
        unsafe { ptr::with_exposed_provenance::<Code>(self.0).read_volatile() }
    }

    /// Where the function jumps to, if it has been patched.
    pub(super) fn jump_target(&self) -> Option<usize> {
        decode_jump(self.0, self.code())
    }

    /// What glibc's file has here, if a breakpoint may be hiding some of it. It takes the loader's lock.
    pub(super) fn code_under_breakpoint(&self) -> Option<Code> {
        self.code().contains(&INT3).then_some(())?;
        let mut found = MaybeUninit::uninit();
        // SAFETY: `dladdr` fills in the structure when it succeeds, and the name is a C string.
        let (file, base) = unsafe {
            let known = libc::dladdr(ptr::with_exposed_provenance(self.0), found.as_mut_ptr()) != 0;
            let found = known.then(|| found.assume_init())?;
            (OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()), found.dli_fbase.addr())
        };
        let mut code = Code::default();
        File::open(file).ok()?.read_exact_at(&mut code, (self.0 - base) as u64).ok()?;
        Some(code)
    }

    /// # Safety
    ///
    /// `target` can stand in for the function for the rest of the process's life.
    pub(super) unsafe fn write_jump(
        &self,
        target: usize,
        original: Option<&Code>,
    ) -> Result<(), PatchError> {
        let mut code = self.code();
        let (kept, filler) = match (code[0], original) {
            (INT3, Some(original)) if code[1..] == original[1..] => lead_in(original[0])?,
            (INT3, _) => return Err(PatchError::Breakpoint),
            // The distance in another library's jump may hold any byte.
            _ if self.jump_target().is_some() => (0, None),
            (_, Some(original))
                if (1..JMP_REL32_LEN).any(|at| code[at] == INT3 && original[at] != INT3) =>
            {
                return Err(PatchError::Breakpoint);
            }
            _ => (0, None),
        };
        let (place, word) = (self.0 + kept, &mut code[kept..][..size_of::<u64>()]);
        if place % CACHE_LINE + word.len() > CACHE_LINE {
            return Err(PatchError::Misaligned);
        }
        let filler = filler.as_slice();
        let jump = encode_jump(place + filler.len(), target).ok_or(PatchError::OutOfReach)?;
        word.iter_mut().zip(filler.iter().chain(&jump)).for_each(|(old, new)| *old = *new);
        let bits = u64::from_le_bytes(std::array::from_fn(|at| word[at]));

        let page = ptr::with_exposed_provenance_mut(place - place % PAGE_SIZE);
        let text = MprotectFlags::READ | MprotectFlags::EXEC;
        // SAFETY: the page stays executable throughout, and a store within a cache line is atomic.
        unsafe {
            mprotect(page, PAGE_SIZE, text | MprotectFlags::WRITE)
                .map_err(PatchError::Unwritable)?;
            asm!("xchg [{}], {}", in(reg) place, inout(reg) bits => _, options(nostack));
            valgrind::code_changed(place..place + word.len());
            mprotect(page, PAGE_SIZE, text).map_err(PatchError::Unwritable)
        }
    }
}

/// For code that must start with the byte `first`: how many bytes to keep, and what to put between
/// them and the jump, so that no argument changes.
fn lead_in(first: u8) -> Result<(usize, Option<u8>), PatchError> {
    match first {
        // mov eax, number
        0xb8 => Ok((5, None)),
        // A REX prefix, which a jump ignores.
        0x40..=0x4f => Ok((1, None)),
        // A push, and the pop that undoes it.
        0x50..=0x57 => Ok((1, Some(first + 8))),
        _ => Err(PatchError::Breakpoint),
    }
}

fn encode_jump(from: usize, to: usize) -> Option<[u8; JMP_REL32_LEN]> {
    let distance = to.wrapping_sub(from + JMP_REL32_LEN).cast_signed();
    let [a, b, c, d] = i32::try_from(distance).ok()?.to_le_bytes();
    Some([JMP_REL32, a, b, c, d])
}

/// Knows our jump, those of UCX and Open MPI, and the usual absolute one.
fn decode_jump(at: usize, code: Code) -> Option<usize> {
    match code {
        [JMP_REL32, a, b, c, d, ..] => {
            Some((at + JMP_REL32_LEN).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]) as isize))
        }
        // movabs rax, target; jmp rax
        [0x48, 0xb8, target @ .., 0xff, 0xe0, _, _]
        // movabs r11, target; jmp r11
        | [0x49, 0xbb, target @ .., 0x41, 0xff, 0xe3, _]
        // jmp [rip]
        | [0xff, 0x25, 0, 0, 0, 0, target @ ..] => Some(usize::from_le_bytes(target)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AT: usize = 0x7f00_0000_1000;

    fn decode(parts: &[&[u8]]) -> Option<usize> {
        let mut code = parts.concat();
        code.resize(size_of::<Code>(), 0x90);
        decode_jump(AT, code.try_into().unwrap())
    }

    #[test]
    fn a_near_jump_reaches_two_gibibytes_either_way() {
        assert_eq!(encode_jump(AT, AT + 0x105), Some([0xe9, 0, 1, 0, 0]));
        let (lowest, highest) = (AT + 5 - (1 << 31), AT + 4 + (1 << 31));
        for target in [lowest, AT, highest] {
            assert_eq!(decode(&[&encode_jump(AT, target).unwrap()]), Some(target));
        }
        assert_eq!(encode_jump(AT, lowest - 1), None);
        assert_eq!(encode_jump(AT, highest + 1), None);
    }

    #[test]
    fn absolute_jumps_are_told_from_a_wrapper() {
        let target = 0x1122_3344_5566_usize;
        let bytes = &target.to_le_bytes();
        assert_eq!(decode(&[&[0x48, 0xb8], bytes, &[0xff, 0xe0]]), Some(target));
        assert_eq!(decode(&[&[0x49, 0xbb], bytes, &[0x41, 0xff, 0xe3]]), Some(target));
        assert_eq!(decode(&[&[0xff, 0x25, 0, 0, 0, 0], bytes]), Some(target));
        // mov eax, 11; syscall
        assert_eq!(decode(&[&[0xb8, 11, 0, 0, 0, 0x0f, 0x05]]), None);
    }
}
