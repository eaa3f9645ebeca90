//! Reading and writing a jump at the start of an x86-64 function.
//!
//! The jump goes in with one store, so a thread that enters the function sees all of it or none. In
//! most wrappers it covers exactly one instruction, the load of the system call number. In `mmap`,
//! `mremap` and `pkey_mprotect` it covers two, and a thread that is descheduled between those at
//! that moment would resume inside it.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ptr;

use rustix::io::Errno;
use rustix::mm::{MprotectFlags, mprotect};

use crate::PAGE_SIZE;

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const JMP_REL32: u8 = 0xe9;
const JMP_REL32_LEN: usize = 5;
const INT3: u8 = 0xcc;
const CACHE_LINE: usize = 64;

/// Enough code to hold the longest jump that we recognise.
type Code = [u8; 14];

#[derive(Debug, thiserror::Error)]
pub(crate) enum PatchError {
    #[error("this process may not make code writable: {0}")]
    Unwritable(Errno),
    #[error("a breakpoint is on its first instruction; set it once the device is open")]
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
        let has_landing_pad = Self(function).code().starts_with(&ENDBR64);
        Self(if has_landing_pad { function + ENDBR64.len() } else { function })
    }

    fn code(&self) -> Code {
        // SAFETY: glibc's text is readable and goes on past any function that we patch.
        unsafe { ptr::with_exposed_provenance::<Code>(self.0).read_volatile() }
    }

    /// Where the function jumps to, if it has been patched.
    pub(super) fn jump_target(&self) -> Option<usize> {
        decode_jump(self.0, self.code())
    }

    /// # Safety
    ///
    /// `target` can stand in for the function for the rest of the process's life.
    pub(super) unsafe fn write_jump(&self, target: usize) -> Result<(), PatchError> {
        let [first, _, _, _, _, kept @ .., _, _, _, _, _, _] = self.code();
        if first == INT3 {
            // The debugger would later put the old byte back over ours.
            return Err(PatchError::Breakpoint);
        }
        if self.0 % CACHE_LINE + size_of::<u64>() > CACHE_LINE {
            return Err(PatchError::Misaligned);
        }
        let mut word = [0; size_of::<u64>()];
        word[..JMP_REL32_LEN]
            .copy_from_slice(&encode_jump(self.0, target).ok_or(PatchError::OutOfReach)?);
        word[JMP_REL32_LEN..].copy_from_slice(&kept);

        let page = ptr::with_exposed_provenance_mut(self.0 - self.0 % PAGE_SIZE);
        let text = MprotectFlags::READ | MprotectFlags::EXEC;
        // SAFETY: the page stays executable throughout, and a store within a cache line is atomic.
        unsafe {
            mprotect(page, PAGE_SIZE, text | MprotectFlags::WRITE)
                .map_err(PatchError::Unwritable)?;
            let bits = u64::from_le_bytes(word);
            asm!("xchg [{}], {}", in(reg) self.0, inout(reg) bits => _, options(nostack));
            discard_valgrind_translations(self.0, word.len());
            mprotect(page, PAGE_SIZE, text).map_err(PatchError::Unwritable)
        }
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

/// Valgrind runs its own translation of the code, and expects a file's code never to change.
fn discard_valgrind_translations(start: usize, len: usize) {
    const DISCARD_TRANSLATIONS: usize = 0x1002;
    let request = [DISCARD_TRANSLATIONS, start, len, 0, 0, 0];
    // SAFETY: on a processor this does nothing, since the rotations add up to two full turns.
    // Valgrind takes it as a client request, and only reads the array.
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &raw const request, inout("rdx") 0_usize => _, options(nostack),
        );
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
