//! Completion queues, and the three ways to get at a completion.

use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{fmt, future};

use umlx5_driver::{self as driver, Cq};
use umlx5_hw::Hca;

use super::queues::Queues;
use crate::{Completion, Device, Error, Result, lock};

/// About what sleeping and being woken cost, so that a wait takes at most twice the least it could.
const SPIN: Duration = Duration::from_micros(50);

/// Where requests complete. Clones are the same queue, and each completion goes to one caller.
#[derive(Clone)]
pub struct CompletionQueue(Arc<Shared>);

struct Shared {
    queues: Mutex<Queues>,
    sleepers: Arc<Mutex<Vec<Waker>>>,
    cq: Arc<Cq>,
    device: Arc<driver::Device>,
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

impl CompletionQueue {
    pub(crate) fn new(device: &Device, entries: usize) -> Result<Self> {
        let sleepers = Arc::new(Mutex::new(Vec::new()));
        let woken = sleepers.clone();
        let listener = Arc::new(move |_| {
            // A waker may run anything, so the lock is not held.
            let wakers = std::mem::take(&mut *lock(&woken));
            wakers.into_iter().for_each(Waker::wake);
        });
        let (cq, ring) = Cq::with_ring(&device.driver, entries, &device.page, listener)?;
        let queues = Mutex::new(Queues::new(ring, cq.entries()));
        Ok(Self(Arc::new(Shared { queues, sleepers, cq, device: device.driver.clone() })))
    }

    /// Takes the next completion, if there is one. An empty poll lends the thread to the card.
    #[inline]
    pub fn poll(&self) -> Option<Completion> {
        self.take().or_else(|| self.hca().progress().then(|| self.take())?)
    }

    /// Waits for the next completion: it polls briefly, and then sleeps until the card wakes it.
    ///
    /// It fails only with [`Error::TimedOut`]. `Duration::MAX` waits for ever.
    #[inline]
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        self.poll().map_or_else(|| self.wait_longer(timeout), Ok)
    }

    fn wait_longer(&self, timeout: Duration) -> Result<Completion> {
        let start = Instant::now();
        while start.elapsed() < SPIN.min(timeout) {
            // Several polls take as long as one look at the clock.
            if let Some(completion) = (0..8).find_map(|_| self.poll()) {
                return Ok(completion);
            }
        }
        let left = timeout.saturating_sub(start.elapsed());
        block_on(left, |context| self.poll_next(context)).ok_or(Error::TimedOut)
    }

    /// Awaits the next completion, on any runtime. Dropping the future loses nothing.
    pub async fn next(&self) -> Completion {
        future::poll_fn(|context| self.poll_next(context)).await
    }

    /// Takes the next completion, or arranges for the task to be woken when there may be one.
    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Completion> {
        if let Some(completion) = self.poll() {
            return Poll::Ready(completion);
        }
        let waker = context.waker().clone();
        let mut sleepers = lock(&self.0.sleepers);
        if !sleepers.iter().any(|sleeper| sleeper.will_wake(&waker)) {
            sleepers.push(waker);
        }
        drop(sleepers);
        self.hca().arm(self.0.cq.number(), false);
        // An entry that an earlier event covered raises no other.
        self.take().map_or(Poll::Pending, Poll::Ready)
    }

    #[inline]
    fn take(&self) -> Option<Completion> {
        let mut queues = self.queues();
        if let Err(death) = self.0.device.check_alive() {
            queues.flush(death);
        }
        queues.next()
    }

    #[inline]
    pub(super) fn queues(&self) -> MutexGuard<'_, Queues> {
        lock(&self.0.queues)
    }

    #[inline]
    pub(super) fn hca(&self) -> &dyn Hca {
        self.0.device.hca()
    }

    /// The queue as the driver knows it, if it is one of `device`.
    pub(super) fn on(&self, device: &Device) -> Result<&Arc<Cq>> {
        match Arc::ptr_eq(&self.0.device, &device.driver) {
            true => Ok(&self.0.cq),
            false => Err(Error::Invalid("the completion queue belongs to another device")),
        }
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue").field("entries", &self.0.cq.entries()).finish()
    }
}
