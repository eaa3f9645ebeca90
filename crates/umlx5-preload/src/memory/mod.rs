//! Telling the driver before the program's memory goes away.
//!
//! A card holds on to the pages it was given. Ours holds addresses, so it must let go of them
//! before they get a new owner. glibc's `free` unmaps without passing through any symbol that we
//! could define, so [`entries`] patches glibc's own system call wrappers, and `syscall` is hooked
//! for those who go round them. Both ask [`effects`] which pages the call is about to affect.
//!
//! All of this may run inside `malloc`, so none of it calls `malloc` or uses thread-local storage.
#![allow(unsafe_code)]

mod effects;
mod entries;
mod patch;
mod sanitizer;
mod shared_segment;

use std::ffi::{c_long, c_void};

pub(crate) use self::entries::{recover_after_fork, watch};
use crate::descriptors;
use crate::interpose::{Next, Registers, at_load, detour, preserving_errno};

/// A system call as the kernel will see it.
#[derive(Clone, Copy)]
struct SystemCall {
    number: c_long,
    args: [usize; 6],
}

impl SystemCall {
    fn announce(&self) {
        preserving_errno(|| effects::for_each(self, umlx5_uverbs::memory_changing));
    }

    /// Makes the call with no hook in the way. An error is a negated errno.
    ///
    /// # Safety
    ///
    /// Whatever the system call requires.
    unsafe fn make(&self) -> isize {
        let result;
        // SAFETY: the kernel's calling convention; the rest is the caller's promise.
        unsafe {
            std::arch::asm!(
                "syscall",
                inlateout("rax") self.number => result,
                in("rdi") self.args[0], in("rsi") self.args[1], in("rdx") self.args[2],
                in("r10") self.args[3], in("r8") self.args[4], in("r9") self.args[5],
                lateout("rcx") _, lateout("r11") _,
                options(nostack),
            );
        }
        result
    }
}

/// The end of the heap, as the kernel has it.
fn program_break() -> usize {
    // SAFETY: asking for a break of 0 changes nothing.
    unsafe { SystemCall { number: libc::SYS_brk, args: [0; 6] }.make() }.cast_unsigned()
}

/// An `int` argument, whose register has an undefined upper half.
#[expect(clippy::cast_possible_truncation)]
pub(crate) fn int(register: usize) -> i32 {
    register.cast_signed() as i32
}

static NEXT_SYSCALL: Next = Next::new(c"syscall");

at_load!(NEXT_SYSCALL.address());

pub(crate) fn next_syscall() -> *mut c_void {
    NEXT_SYSCALL.address().expect("glibc defines syscall").as_ptr()
}

// `clone`, `vfork` and `rt_sigreturn` do not come back to a wrapper's frame.
detour!(syscall, before_syscall);

extern "C" fn before_syscall(registers: &mut Registers) -> *mut c_void {
    let [number, args @ ..] = *registers;
    if entries::is_watching() {
        SystemCall { number: number.cast_signed() as c_long, args }.announce();
    }
    descriptors::stand_in(registers).unwrap_or_else(next_syscall)
}
