//! Completion queues, and the three ways to get at a completion.

use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use std::{fmt, future};

use umlx5_driver::{self as driver, Cq};
use umlx5_hw::Hca;

use super::queues::Queues;
use crate::error::{at_most, require};
use crate::wake::{Sleepers, block_on};
use crate::{Completion, Device, Error, Result, lock};

/// About what sleeping and being woken cost, so that a wait takes at most twice the least it could.
const SPIN: Duration = Duration::from_micros(50);

/// Where requests complete. Clones are the same queue, and each completion goes to one caller.
#[derive(Clone)]
pub struct CompletionQueue(Arc<Shared>);

struct Shared {
    queues: Mutex<Queues>,
    sleepers: Arc<Sleepers>,
    cq: Arc<Cq>,
    device: Arc<driver::Device>,
}

impl CompletionQueue {
    pub(crate) fn new(device: &Device, entries: usize, is_timed: bool) -> Result<Self> {
        let kilohertz = NonZeroU32::new(device.driver.caps().device_frequency_khz());
        require(!is_timed || kilohertz.is_some(), || Error::Unsupported("timestamps"))?;
        let sleepers = Arc::<Sleepers>::default();
        let (woken, herald) = (sleepers.clone(), device.herald.clone());
        let listener = Arc::new(move |event| {
            herald.announce(event);
            woken.wake();
        });
        let make = if is_timed { Cq::with_timed_ring } else { Cq::with_ring };
        let (cq, ring) = make(&device.driver, entries, &device.page, listener)?;
        let queues = Mutex::new(Queues::new(ring, cq.entries(), kilohertz.filter(|_| is_timed)));
        Ok(Self(Arc::new(Shared { queues, sleepers, cq, device: device.driver.clone() })))
    }

    /// How many entries it has.
    pub fn entries(&self) -> usize {
        self.0.cq.entries()
    }

    /// Gives it at least `entries`, which must cover those that are reserved. No completion is lost,
    /// and its queue pairs carry on meanwhile.
    pub fn resize(&self, entries: usize) -> Result<()> {
        self.queues().resize(&self.0.cq, entries)
    }

    /// Lets sleepers sleep until `count` completions have come, or `period` after the first of them.
    /// Zero for either wakes them at once, which is the default. Polling is not affected.
    pub fn moderate(&self, count: u16, period: Duration) -> Result<()> {
        let microseconds = period.as_nanos().div_ceil(1000).try_into().unwrap_or(usize::MAX);
        at_most("the period in microseconds", microseconds, Cq::MAX_PERIOD.into())?;
        Ok(self.0.cq.moderate(count, microseconds.try_into().unwrap_or(Cq::MAX_PERIOD))?)
    }

    /// Takes the next completion, if there is one. An empty poll lends the thread to the card.
    #[inline(always)]
    pub fn poll(&self) -> Option<Completion> {
        match self.take() {
            None => self.poll_card(),
            completion => completion,
        }
    }

    #[inline(never)]
    fn poll_card(&self) -> Option<Completion> {
        self.hca().progress().then(|| self.take())?
    }

    /// Waits for the next completion: it polls briefly, and then sleeps until the card wakes it.
    ///
    /// It fails only with [`Error::TimedOut`]. `Duration::MAX` waits for ever.
    #[inline(always)]
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        match self.take() {
            Some(completion) => Ok(completion),
            None => self.wait_longer(timeout),
        }
    }

    #[inline(never)]
    fn wait_longer(&self, timeout: Duration) -> Result<Completion> {
        if let Some(completion) = self.poll_card() {
            return Ok(completion);
        }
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
    ///
    /// The waker may run inside any call on the device, so it must schedule its task, as the usual
    /// runtimes do, and not poll it on the spot.
    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Completion> {
        if let Some(completion) = self.poll() {
            return Poll::Ready(completion);
        }
        self.0.sleepers.add(context);
        self.hca().arm(self.0.cq.number(), false);
        // An entry that an earlier event covered raises no other.
        self.take().map_or(Poll::Pending, Poll::Ready)
    }

    #[inline(always)]
    fn take(&self) -> Option<Completion> {
        let mut queues = self.queues();
        if self.0.device.check_alive().is_err() {
            queues.flush();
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

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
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
        f.debug_struct("CompletionQueue").field("entries", &self.entries()).finish()
    }
}
