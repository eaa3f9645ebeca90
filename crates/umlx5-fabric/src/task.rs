//! What the kernel says of processes and threads.
//!
//! Members are not identified by these numbers. They serve only the fast paths, between members that
//! see the same PIDs.

use std::cell::Cell;
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

/// The calling thread's id. A child of `fork` gets a fresh answer too.
pub(crate) fn thread_id() -> u32 {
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

/// The fields of a `stat` file with these `numbers`, counted as in proc(5), from 3 on.
pub(crate) fn stat_fields<const N: usize>(
    directory: &str,
    numbers: [usize; N],
) -> io::Result<[String; N]> {
    let stat = fs::read(format!("/proc/{directory}/stat"))?;
    // The command's name comes before, and may hold anything.
    let fields = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    let fields = String::from_utf8_lossy(fields);
    let field = |number: usize| fields.split_whitespace().nth(number - 3).unwrap_or_default();
    Ok(numbers.map(|number| field(number).to_owned()))
}

/// Where this process's main thread is, if it is running.
pub fn main_thread_processor() -> Option<usize> {
    let [state, processor] = stat_fields("self", [3, 39]).ok()?;
    processor.parse().ok().filter(|_| state == "R")
}

/// Whether a thread is known to be stopped, asleep or gone, and so in the middle of no copy.
pub(crate) fn is_at_rest(pid: u32, thread: u32) -> bool {
    match stat_fields(&format!("{pid}/task/{thread}"), [3]) {
        Ok([state]) => !matches!(state.as_str(), "R" | "D" | ""),
        Err(error) => matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
    }
}
