//! Sleeping until the card has something to say.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::lock;

/// The tasks that wait for one thing. A waker may run anything, so none is called under the lock.
#[derive(Default)]
pub(crate) struct Sleepers(Mutex<Vec<Waker>>);

impl Sleepers {
    pub(crate) fn add(&self, context: &Context<'_>) {
        let waker = context.waker().clone();
        let mut wakers = lock(&self.0);
        if !wakers.iter().any(|known| known.will_wake(&waker)) {
            wakers.push(waker);
        }
    }

    /// This runs inside the card, on any thread, so a waker's panic must end with that waker.
    pub(crate) fn wake(&self) {
        let wakers = std::mem::take(&mut *lock(&self.0));
        for waker in wakers {
            let _ = panic::catch_unwind(AssertUnwindSafe(|| waker.wake()));
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Sleeps between calls of `poll` until that is ready, or the time is up.
pub(crate) fn block_on<T>(
    timeout: Duration,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
) -> Option<T> {
    thread_local!(static UNPARK: Waker = Arc::new(Unpark(thread::current())).into());
    let (start, waker) = (Instant::now(), UNPARK.with(Waker::clone));
    loop {
        match poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return Some(value),
            Poll::Pending => thread::park_timeout(timeout.checked_sub(start.elapsed())?),
        }
    }
}
