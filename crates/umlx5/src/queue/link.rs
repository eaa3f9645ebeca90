//! What ties a queue pair's parts together, and may outlive it.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use umlx5_driver::Listener;
use umlx5_hw::{Event, Qpn};

use super::send::SendQueue;
use super::slots::Report;
use crate::events::Herald;
use crate::pool::Load;
use crate::{Cause, CompletionQueue, Device, Error, Failure, Memory, Status, lock};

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

#[derive(Debug, thiserror::Error)]
#[error("a request failed with {0:?}, and a real card says no more")]
struct Untold(Status);

/// Why a queue pair stopped, once it has.
#[derive(Default)]
pub(super) struct Fate {
    cause: Mutex<Option<Cause>>,
    is_known: AtomicBool,
    awaited: AtomicBool,
    /// Set if its card raises no event for a failure that a completion reports.
    stand_in: OnceLock<Arc<Herald>>,
}

impl Fate {
    /// Hears the events of its queue pair, and passes them on to the program.
    pub(super) fn listener(self: &Arc<Self>, device: &Device) -> Listener {
        if device.driver.host_caps().unprivileged() {
            self.stand_in.get_or_init(|| device.herald.clone());
        }
        let (fate, herald) = (self.clone(), device.herald.clone());
        Arc::new(move |event| {
            match &event {
                Event::QpFailed { cause, .. } => fate.seal(cause.clone()),
                Event::InternalError => fate.seal(Arc::new(Error::DeviceFailed)),
                _ => {}
            }
            herald.announce(event);
        })
    }

    /// Only the first cause counts.
    pub(super) fn seal(&self, cause: Cause) {
        lock(&self.cause).get_or_insert(cause);
        self.is_known.store(true, Ordering::Release);
    }

    /// Starts over, for a queue pair that has recovered.
    pub(super) fn clear(&self) {
        self.is_known.store(false, Ordering::Release);
        self.awaited.store(false, Ordering::Relaxed);
        *lock(&self.cause) = None;
    }

    #[inline]
    pub(super) fn is_known(&self) -> bool {
        self.is_known.load(Ordering::Acquire)
    }

    pub(super) fn cause(&self) -> Option<Cause> {
        lock(&self.cause).clone()
    }

    #[cold]
    pub(super) fn failure(fate: Option<&Self>, qpn: Qpn, status: Status) -> Failure {
        if let Some(fate) = fate.filter(|fate| !fate.awaited.swap(true, Ordering::Relaxed)) {
            let is_first = status != Status::Flushed && !fate.is_known();
            if let Some(herald) = fate.stand_in.get().filter(|_| is_first) {
                let cause: Cause = Arc::new(Untold(status));
                fate.seal(cause.clone());
                herald.announce(Event::QpFailed { qpn, alarm: None, cause });
            }
            let start = Instant::now();
            while !fate.is_known() && start.elapsed() < CAUSE_PATIENCE {
                std::thread::yield_now();
            }
        }
        Failure { status, cause: fate.and_then(Self::cause) }
    }
}

/// The way to a queue pair's send queue.
pub(crate) struct Link {
    pub(crate) identity: Identity,
    pub(super) cq: CompletionQueue,
    /// Its queue pair was dropped, but the card would not stop it.
    pub(super) runs_on: AtomicBool,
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
    pub(crate) fn release(&self, load: Box<Load>) -> Result<Memory, Box<Load>> {
        self.visit(|queue| match queue {
            Some(_) if load.live_keys().next().is_some() => Err(load),
            Some(queue) => Ok(queue.release(load)),
            None => Ok(self.outlive(load)),
        })
    }

    /// Ends a mapping that nobody waits for.
    #[cold]
    pub(crate) fn abandon(&self, load: Box<Load>) {
        let left = self.visit(|queue| match queue {
            Some(queue) => {
                queue.invalidate(0, load, Report::Never);
                None
            }
            None => Some(load),
        });
        match left {
            Some(load) => drop(self.outlive(load)),
            None => self.ring_doorbell(),
        }
    }

    /// Ends a mapping whose queue pair has been dropped.
    #[cold]
    fn outlive(&self, mut load: Box<Load>) -> Memory {
        if !self.runs_on.load(Ordering::Relaxed) {
            return load.destroy();
        }
        // Its requests may yet run, and would load these keys, or the next ones with their numbers.
        std::mem::forget(load);
        Memory::None
    }
}
