//! Limits that a command and all its descendants inherit.
#![allow(unsafe_code)]

use std::io;
use std::mem::offset_of;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{c_int, sock_filter};

fn check(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A core that this process may use.
pub fn current_core() -> usize {
    // SAFETY: the call takes no arguments and touches no memory of ours.
    usize::try_from(unsafe { libc::sched_getcpu() }).expect("Linux knows the current core")
}

/// Keeps `command` on `core`.
pub fn to_core(command: &mut Command, core: usize) {
    // SAFETY: all zeroes is the empty set, and `CPU_SET` checks its index.
    let set = unsafe {
        let mut set = std::mem::zeroed();
        libc::CPU_SET(core, &mut set);
        set
    };
    // SAFETY: the closure makes one system call, on a set that it owns, and does not allocate.
    unsafe { command.pre_exec(move || check(libc::sched_setaffinity(0, size_of_val(&set), &set))) };
}

/// Makes `process_vm_readv` and `process_vm_writev` fail with `EPERM`, as container runtimes do.
pub fn deny_process_vm(command: &mut Command) {
    fn instruction(code: u32, operand: impl TryInto<u32>, skip_if_true: u8) -> sock_filter {
        let (code, k) = code.try_into().ok().zip(operand.try_into().ok()).expect("it fits");
        sock_filter { code, jt: skip_if_true, jf: 0, k }
    }
    const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
    const IF_EQUAL: u32 = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
    const LENGTH: u16 = 5;
    let mut filter: [_; LENGTH as usize] = [
        instruction(LOAD, offset_of!(libc::seccomp_data, nr), 0),
        instruction(IF_EQUAL, libc::SYS_process_vm_readv, 2),
        instruction(IF_EQUAL, libc::SYS_process_vm_writev, 1),
        instruction(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        instruction(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM.unsigned_abs(), 0),
    ];
    // SAFETY: the closure makes two system calls and does not allocate. `program` points to
    // `LENGTH` instructions that the closure owns, and the kernel copies them.
    unsafe {
        command.pre_exec(move || {
            let program = libc::sock_fprog { len: LENGTH, filter: filter.as_mut_ptr() };
            let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
            check(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64))?;
            check(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program))
        })
    };
}

/// Kills `command` when the thread that starts it ends, so that an interrupt leaves nothing behind.
pub fn to_our_lifetime(command: &mut Command) {
    let signal = Some(rustix::process::Signal::KILL);
    // SAFETY: the closure makes one system call and does not allocate.
    unsafe {
        command.pre_exec(move || Ok(rustix::process::set_parent_process_death_signal(signal)?))
    };
}
