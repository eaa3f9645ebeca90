//! How a loop waits: it polls for a moment, and then sleeps until a waker or a socket ends that.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

/// Being woken by another process takes two threads' turns, and about this long on a busy machine.
const SPIN: Duration = Duration::from_micros(200);

struct Bell(OwnedFd);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // It fails only when it has been rung a great many times already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

pub(crate) struct Sleeper {
    bell: Arc<Bell>,
    waker: Waker,
    idle_since: Option<Instant>,
}

impl Sleeper {
    pub(crate) fn new() -> io::Result<Self> {
        let bell = Arc::new(Bell(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?));
        Ok(Self { waker: bell.clone().into(), bell, idle_since: None })
    }

    pub(crate) fn waker(&self) -> &Waker {
        &self.waker
    }

    pub(crate) fn context(&self) -> Context<'_> {
        Context::from_waker(&self.waker)
    }

    /// Takes note of a turn of the loop, and says whether the time to sleep has come. Until then an
    /// idle turn gives the core away, as the peer may need that very core.
    pub(crate) fn is_tired(&mut self, has_worked: bool) -> bool {
        if has_worked {
            self.idle_since = None;
            return false;
        }
        thread::yield_now();
        self.idle_since.get_or_insert_with(Instant::now).elapsed() >= SPIN
    }

    /// Sleeps until the waker is woken or the time is up. It may also end for no reason.
    pub(crate) fn sleep(&self, timeout: Option<Duration>) {
        self.sleep_on(&mut Vec::new(), timeout);
    }

    /// The same, or until one of `files` is ready.
    pub(crate) fn sleep_on<'a>(&'a self, files: &mut Vec<PollFd<'a>>, timeout: Option<Duration>) {
        files.push(PollFd::new(&self.bell.0, PollFlags::IN));
        let _ = poll(files, timeout.and_then(|time| time.try_into().ok()).as_ref());
        if files.pop().is_some_and(|bell| !bell.revents().is_empty()) {
            let _ = rustix::io::read(&self.bell.0, &mut [0; 8]);
        }
    }
}
