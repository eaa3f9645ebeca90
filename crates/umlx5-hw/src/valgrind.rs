//! Telling Valgrind what it cannot see. Without Valgrind, each call is a few idle instructions.

#![allow(unsafe_code)]

use std::ops::Range;

const RUNNING: usize = 0x1001;
const DISCARD_TRANSLATIONS: usize = 0x1002;
/// Memcheck's `MAKE_MEM_DEFINED_IF_ADDRESSABLE`.
const MARK_DEFINED: usize = 0x4d43_000b;

fn request(code: usize, range: Range<usize>) -> usize {
    let (request, mut answer) = ([code, range.start, range.len(), 0, 0, 0], 0);
    // SAFETY: on a processor this does nothing, since the rotations add up to two full turns.
    // Valgrind takes it as a client request, and only reads the array.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &raw const request, inout("rdx") answer, options(nostack),
        );
    }
    answer
}

/// Whether this process runs under Valgrind.
pub fn is_running() -> bool {
    request(RUNNING, 0..0) != 0
}

/// Says that code has changed. Valgrind runs its own translation, and expects a file's never to.
pub fn code_changed(range: Range<usize>) {
    request(DISCARD_TRANSLATIONS, range);
}

/// Says that bytes were written by a way that Valgrind does not follow.
pub fn written(range: Range<usize>) {
    request(MARK_DEFINED, range);
}
