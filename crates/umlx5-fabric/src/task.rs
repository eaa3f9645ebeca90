//! What the kernel says of processes and threads.
//!
//! Members are not identified by these numbers. They serve only the fast paths, between members that
//! see the same PIDs.

use std::cell::Cell;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

/// The calling thread's id. A child of `fork` gets a fresh answer too.
pub fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_pid().cast_unsigned()
}

/// [`thread_id`] without the system call, for a thread of the process `pid`.
#[inline]
pub(crate) fn cached_thread_id(pid: u32) -> u32 {
    thread_local!(static KNOWN: Cell<(u32, u32)> = const { Cell::new((0, 0)) });
    if KNOWN.get().0 != pid {
        KNOWN.set((pid, thread_id()));
    }
    KNOWN.get().1
}

/// Names this process's PID namespace, provided that `/proc` shows that namespace.
pub(crate) fn pid_namespace() -> Option<u64> {
    let shown_as: u32 = fs::read_link("/proc/self").ok()?.to_str()?.parse().ok()?;
    let namespace = fs::metadata("/proc/self/ns/pid").ok()?.ino();
    (shown_as == std::process::id()).then_some(namespace)
}

/// Field `number` of a `stat` file, counted as in proc(5), from 3 on.
pub fn field_of_stat(stat: &[u8], number: usize) -> Option<String> {
    // The command's name comes before, and may hold anything.
    let fields = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    String::from_utf8_lossy(fields).split_whitespace().nth(number - 3).map(str::to_owned)
}

pub(crate) fn stat_field(directory: &str, number: usize) -> io::Result<String> {
    let stat = fs::read(format!("/proc/{directory}/stat"))?;
    field_of_stat(&stat, number).ok_or(io::ErrorKind::InvalidData.into())
}

/// Whether a thread is known to be stopped, asleep or gone, and so in the middle of no copy.
pub fn is_at_rest(pid: u32, thread: u32) -> bool {
    match stat_field(&format!("{pid}/task/{thread}"), 3) {
        Ok(state) => !matches!(state.as_str(), "R" | "D"),
        Err(error) => matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
    }
}
