//! What ties a queue pair's parts together, and may outlive it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use umlx5_hw::Qpn;

use super::send::{Report, SendQueue};
use crate::pool::Load;
use crate::{Cause, CompletionQueue, Failure, Memory, Status};

/// How long the event with a failure's cause may trail the completion, on another thread.
const CAUSE_PATIENCE: Duration = Duration::from_millis(100);

static EPOCHS: AtomicU64 = AtomicU64::new(0);

/// A span of this process's life. They change seldom, so that reading the present one costs nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(u64);

impl Epoch {
    #[inline]
    pub(crate) fn present() -> Self {
        Self(EPOCHS.load(Ordering::SeqCst))
    }

    /// Starts a new one.
    pub(crate) fn begin() -> Self {
        Self(EPOCHS.fetch_add(1, Ordering::SeqCst) + 1)
    }
}

/// Names a queue pair for good, though its number may be used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub(crate) number: Qpn,
    born: Epoch,
}

impl Identity {
    pub(super) fn new(number: Qpn) -> Self {
        Self { number, born: Epoch::begin() }
    }
}

/// Why a queue pair stopped, once it has.
#[derive(Default)]
pub(super) struct Fate {
    pub(super) cause: OnceLock<Cause>,
    awaited: AtomicBool,
}

impl Fate {
    #[cold]
    pub(super) fn failure(&self, status: Status) -> Failure {
        if !self.awaited.swap(true, Ordering::Relaxed) {
            let start = Instant::now();
            while self.cause.get().is_none() && start.elapsed() < CAUSE_PATIENCE {
                std::thread::yield_now();
            }
        }
        Failure { status, cause: self.cause.get().cloned() }
    }
}

/// The way to a queue pair's send queue.
pub(crate) struct Link {
    pub(crate) identity: Identity,
    pub(super) cq: CompletionQueue,
}

impl Link {
    /// Runs `work` under the lock, with the send queue unless its queue pair has been dropped.
    #[inline]
    fn visit<T>(&self, work: impl FnOnce(Option<&mut SendQueue>) -> T) -> T {
        let mut queues = self.cq.queues();
        let queue = queues.sends.get_mut(&self.identity.number);
        work(queue.map(|queue| &mut **queue).filter(|queue| queue.identity == self.identity))
    }

    #[inline]
    pub(super) fn ring_doorbell(&self) {
        self.cq.hca().ring_doorbell(self.identity.number);
    }

    /// Ends a mapping without posting anything, if that can be done.
    #[inline]
    pub(crate) fn release(&self, mut load: Box<Load>) -> Result<Memory, Box<Load>> {
        self.visit(|queue| match queue {
            Some(_) if load.live_keys().next().is_some() => Err(load),
            Some(queue) => Ok(queue.release(load)),
            None => Ok(load.destroy()),
        })
    }

    /// Ends a mapping that nobody waits for.
    #[cold]
    pub(crate) fn abandon(&self, load: Box<Load>) {
        if self.visit(|queue| queue.map(|queue| queue.invalidate(0, load, Report::Never))).is_some()
        {
            self.ring_doorbell();
        }
    }
}
