//! What the kernel and the processors allow.

use std::{fs, io, thread};

use super::{Finding, Grade};

pub(super) fn fast_paths() -> [Finding; 4] {
    [direct_copies(), restartable_copies(), short_turns(), processors()]
}

fn limited_unless(holds: bool, fine: String, limited: String, remedy: &'static str) -> Finding {
    Finding::of(if holds { Ok(fine) } else { Err(limited) }, Grade::Limited, remedy)
}

/// Copies a byte within this process, which only a seccomp filter would refuse.
#[allow(unsafe_code)]
fn try_process_vm() -> io::Result<()> {
    let mut bytes = [0_u8; 2];
    let [from, to] =
        bytes.each_mut().map(|byte| libc::iovec { iov_base: (&raw mut *byte).cast(), iov_len: 1 });
    // SAFETY: each names one byte of ours.
    match unsafe {
        libc::process_vm_writev(libc::getpid(), &raw const from, 1, &raw const to, 1, 0)
    } {
        1 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn direct_copies() -> Finding {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let (fact, remedy) = match (try_process_vm(), scope.trim()) {
        (Err(error), _) => (
            format!("no direct copies: process_vm_writev fails with {error}"),
            "allow it and process_vm_readv in the seccomp profile; in Docker, --cap-add SYS_PTRACE",
        ),
        (_, "" | "0") => {
            return Finding::of(
                Ok("direct copies work between all your processes".into()),
                Grade::Fine,
                "",
            );
        }
        (_, "1") => (
            "direct copies work only within one `umlx5 run`, as Yama's ptrace_scope is 1".into(),
            "start both sides under one `umlx5 run`, or set kernel.yama.ptrace_scope to 0",
        ),
        (_, scope) => (
            format!("no direct copies: Yama's ptrace_scope is {scope}"),
            "set kernel.yama.ptrace_scope to 0 or 1",
        ),
    };
    Finding::of(Err(fact), Grade::Limited, remedy)
}

fn restartable_copies() -> Finding {
    limited_unless(
        umlx5_fabric::has_restartable_sequences(),
        "copies are restartable, so a stopped process holds up no other".into(),
        "there are no restartable sequences, which copies to and from a stopped process need"
            .into(),
        "use glibc 2.35 or later, allow rseq, and do not set glibc.pthread.rseq=0",
    )
}

fn short_turns() -> Finding {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0_u32));
    let (major, minor) = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    limited_unless(
        (major, minor) >= (6, 12),
        format!("Linux {major}.{minor} lets the card's thread interrupt a program that spins"),
        format!("on Linux {major}.{minor} the card's thread may wait behind a program that spins"),
        "leave a processor free, or use Linux 6.12 or later",
    )
}

fn processors() -> Finding {
    let count = thread::available_parallelism().map_or(1, usize::from);
    limited_unless(
        count > 1,
        format!("there are {count} processors, so two peers can run at once"),
        "there is one processor, so peers take turns".into(),
        "give the programs two or more",
    )
}
