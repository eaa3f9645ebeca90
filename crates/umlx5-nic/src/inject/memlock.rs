//! Linux's limit on pinned memory.
//!
//! A process is charged for each page that each pin touches, so overlapping regions pay twice.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use umlx5_hw::{PAGE_SIZE, PinError};

/// The pages that all cards of a process have charged, and that process. A child of `fork` has none.
static CHARGED: AtomicUsize = AtomicUsize::new(0);
static PROCESS: AtomicU32 = AtomicU32::new(0);

#[derive(Default)]
pub(crate) struct Memlock {
    /// A limit has been set at some time.
    is_used: AtomicBool,
    ledger: Mutex<Ledger>,
}

#[derive(Default)]
struct Ledger {
    limit: Limit,
    /// How many pins of each range have been charged. Those from before the limit have not.
    pins: HashMap<Range<usize>, usize>,
}

#[derive(Clone, Copy, Default)]
enum Limit {
    #[default]
    Off,
    OfProcess,
    Bytes(u64),
}

impl Limit {
    fn bytes(self) -> Option<u64> {
        let is_exempt = || {
            let held = rustix::thread::capabilities(None);
            held.is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK))
        };
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::OfProcess if !is_exempt() => getrlimit(Resource::Memlock).current,
            _ => None,
        }
    }
}

impl Memlock {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Charges pins from now on, up to `bytes` or else to the process's own limit.
    pub(crate) fn enforce(&self, bytes: Option<u64>) {
        if PROCESS.swap(std::process::id(), Relaxed) != std::process::id() {
            CHARGED.store(0, Relaxed);
        }
        self.ledger().limit = bytes.map_or(Limit::OfProcess, Limit::Bytes);
        self.is_used.store(true, Relaxed);
    }

    pub(crate) fn lift(&self) {
        self.ledger().limit = Limit::Off;
    }

    #[inline]
    pub(crate) fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    #[cold]
    pub(crate) fn charge(&self, range: &Range<usize>) -> Result<(), PinError> {
        let pages = pages_of(range);
        let mut ledger = self.ledger();
        let limit = ledger.limit.bytes().and_then(|bytes| bytes.try_into().ok());
        let limit = limit.unwrap_or(usize::MAX);
        let add = |held: usize| held.checked_add(pages).filter(|sum| *sum <= limit / PAGE_SIZE);
        CHARGED.try_update(Relaxed, Relaxed, add).map_err(|held| PinError::Limit {
            wanted: pages.saturating_mul(PAGE_SIZE),
            held: held.saturating_mul(PAGE_SIZE),
            limit,
        })?;
        *ledger.pins.entry(range.clone()).or_default() += 1;
        Ok(())
    }

    #[cold]
    pub(crate) fn refund(&self, range: Range<usize>) {
        let pins = &mut self.ledger().pins;
        let Some(count) = pins.remove(&range) else { return };
        CHARGED.fetch_sub(pages_of(&range), Relaxed);
        if count > 1 {
            pins.insert(range, count - 1);
        }
    }
}

fn pages_of(range: &Range<usize>) -> usize {
    range.end.div_ceil(PAGE_SIZE) - range.start / PAGE_SIZE
}
