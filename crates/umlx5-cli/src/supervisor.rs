//! Staying as a command's parent, without its caller being able to tell.
//!
//! Both share the terminal and the process group. The parent passes on each signal that was meant for
//! the command, stops when job control stops that, and ends as that ended.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use libc::{SIG_BLOCK, SIG_DFL, SIG_SETMASK, SIG_UNBLOCK, c_int, sigset_t};
use rustix::process::{
    DumpableBehavior, Pid, Signal, WaitOptions, getpid, getppid, set_dumpable_behavior,
    set_parent_process_death_signal, waitpid,
};

pub(crate) struct Child(Pid);

/// Every signal, or only `one`.
fn signals(one: Option<c_int>) -> sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call initialises the set.
    unsafe {
        match one {
            Some(signal) => {
                _ = (libc::sigemptyset(set.as_mut_ptr()), libc::sigaddset(set.as_mut_ptr(), signal))
            }
            None => _ = libc::sigfillset(set.as_mut_ptr()),
        }
        set.assume_init()
    }
}

/// Returns the mask as it was.
fn mask(how: c_int, set: &sigset_t) -> sigset_t {
    let mut before = signals(None);
    // SAFETY: both point to sets.
    unsafe { libc::sigprocmask(how, set, &raw mut before) };
    before
}

/// Forks, and returns `None` in the child, whose signals are as they were.
pub(crate) fn split() -> io::Result<Option<Child>> {
    let (parent, blocked) = (getpid(), mask(SIG_BLOCK, &signals(None)));
    // SAFETY: this process has one thread, and no handler is set. A parent that ignored `SIGCHLD`
    // would have no child to wait for.
    let (on_child, child) = unsafe { (libc::signal(libc::SIGCHLD, SIG_DFL), libc::fork()) };
    if child < 0 {
        return Err(io::Error::last_os_error());
    } else if let Some(child) = Pid::from_raw(child) {
        // Whoever waits for the command to close a pipe must not wait for us.
        // SAFETY: nothing here uses them again.
        unsafe { (libc::close(0), libc::close(1)) };
        return Ok(Some(Child(child)));
    }
    // `SIGKILL` cannot be passed on.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid() != Some(parent) {
        suffer(libc::SIGKILL);
    }
    // SAFETY: it was ignored or the default.
    unsafe { libc::signal(libc::SIGCHLD, on_child) };
    mask(SIG_SETMASK, &blocked);
    Ok(None)
}

/// Lets `signal` take its default course with this process.
fn suffer(signal: c_int) {
    // SAFETY: no handler is set.
    unsafe { (libc::signal(signal, SIG_DFL), libc::raise(signal)) };
    let blocked = mask(SIG_UNBLOCK, &signals(Some(signal)));
    mask(SIG_SETMASK, &blocked);
}

impl Child {
    pub(crate) fn wait(self) -> io::Result<ExitStatus> {
        let child = self.0.as_raw_pid();
        // SAFETY: it takes no pointer. It gives 0, which a `Pid` cannot be, for a leader outside our
        // PID namespace.
        let leads_session = unsafe { libc::getsid(0) } == getpid().as_raw_pid();
        loop {
            // SAFETY: any bytes make a `siginfo_t`, which the call fills in.
            let (signal, is_from_kernel, sender) = unsafe {
                let mut info: libc::siginfo_t = std::mem::zeroed();
                (libc::sigwaitinfo(&signals(None), &raw mut info), info.si_code > 0, info.si_pid())
            };
            // The terminal signals the whole group, but tells only a session's leader of a hang-up.
            let is_ours_alone = match is_from_kernel {
                true => signal == libc::SIGALRM || leads_session && signal == libc::SIGHUP,
                false => sender != child,
            };
            if signal > 0 && is_ours_alone {
                // SAFETY: the child has not been reaped, so the number is still its own.
                unsafe { libc::kill(child, signal) };
            }
            let Some((_, status)) =
                waitpid(Some(self.0), WaitOptions::NOHANG | WaitOptions::UNTRACED)?
            else {
                continue;
            };
            match status.stopping_signal() {
                None => return Ok(ExitStatus::from_raw(status.as_raw())),
                // Whoever stopped it alone will continue it alone.
                Some(libc::SIGSTOP) => {}
                Some(job_control) => suffer(job_control),
            }
        }
    }
}

/// Ends this process as the command ended, or with `verdict` if that was a success.
pub(crate) fn end_as(command: ExitStatus, verdict: i32) -> ! {
    if let Some(signal) = command.signal() {
        // A core of ours would overwrite the command's.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        suffer(signal);
        // The first process of a PID namespace cannot signal itself.
        std::process::exit(128 + signal);
    }
    std::process::exit(command.code().filter(|&code| code != 0).unwrap_or(verdict))
}
