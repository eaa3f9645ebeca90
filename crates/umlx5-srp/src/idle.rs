//! What a thread does when it has no work: it looks again for a moment, and then sleeps.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Longer than the other end takes over a queue of small commands, or both would sleep in every round.
const SPIN: Duration = Duration::from_micros(150);

/// How long a thread has had no work.
#[derive(Default)]
pub(crate) struct Idle(Option<Instant>);

impl Idle {
    pub(crate) fn end(&mut self) {
        self.0 = None;
    }

    /// Whether to look again rather than sleep. Whoever will bring the work may need this processor,
    /// so it is offered first.
    pub(crate) fn spins(&mut self) -> bool {
        let now = Instant::now();
        let spins = now - *self.0.get_or_insert(now) < SPIN;
        if spins {
            thread::yield_now();
        }
        spins
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// A waker that unparks this thread.
pub(crate) fn unparker() -> Waker {
    thread_local!(static UNPARK: Waker = Arc::new(Unpark(thread::current())).into());
    UNPARK.with(Waker::clone)
}
