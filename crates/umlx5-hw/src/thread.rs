//! Threads that live inside somebody else's program.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::thread::JoinHandleExt;
use std::thread::{Builder, JoinHandle};

/// Starts a thread that takes none of the program's signals, as no thread of a kernel would.
pub fn spawn_quiet(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read. The new thread inherits the full mask.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let thread = Builder::new().name(name.to_owned()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        thread
    }
}

/// Waits for `thread`, unless it is the caller, as when an event handler held the last reference.
pub fn join_unless_current(thread: JoinHandle<()>) {
    // `thread::current` would leave a block on the program's thread that Valgrind reports.
    // SAFETY: no precondition.
    if thread.as_pthread_t() != unsafe { libc::pthread_self() } {
        let _ = thread.join();
    }
}
