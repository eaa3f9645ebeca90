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
mod shared_segment;

use std::arch::naked_asm;
use std::ffi::{c_long, c_void};

pub(crate) use self::entries::{recover_after_fork, watch};
use crate::device;
use crate::interpose::{Next, at_load, preserving_errno};

/// A system call as the kernel will see it.
#[derive(Clone, Copy)]
#[repr(C)]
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
fn int(register: usize) -> i32 {
    register.cast_signed() as i32
}

static NEXT_SYSCALL: Next = Next::new(c"syscall");

at_load!(NEXT_SYSCALL.address());

/// Leaves by a jump, with the stack as it found it: `clone`, `vfork` and `rt_sigreturn` do not come
/// back to a wrapper's frame.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall() {
    naked_asm!(
        ".cfi_startproc",
        // Seven pushes lay out a `SystemCall` and align the stack.
        "push qword ptr [rsp + 8]",
        ".cfi_adjust_cfa_offset 8",
        ".irp register, r9, r8, rcx, rdx, rsi, rdi",
        "push \\register",
        ".cfi_adjust_cfa_offset 8",
        ".endr",
        "mov rdi, rsp",
        "call {before}",
        ".irp register, rdi, rsi, rdx, rcx, r8, r9, r11",
        "pop \\register",
        ".cfi_adjust_cfa_offset -8",
        ".endr",
        "jmp rax",
        ".cfi_endproc",
        before = sym before_syscall,
    )
}

/// Returns the function that makes the call.
extern "C" fn before_syscall(call: &SystemCall) -> *mut c_void {
    if call.number == libc::SYS_close {
        device::closing(int(call.args[0]));
    } else if entries::is_watching() {
        call.announce();
    }
    NEXT_SYSCALL.address().expect("glibc defines syscall").as_ptr()
}
