//! Keeping the card's thread off the processor of a program that rings its own doorbells.
//!
//! On the same processor, the program can answer a message only once the thread has gone to sleep,
//! so the answer waits for a timer. On another, it answers while the thread is still up.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use umlx5_fabric::field_of_stat;

use crate::PrivateFd;

/// A look at where the program runs takes some microseconds.
const LOOK_EVERY: Duration = Duration::from_millis(4);

/// Where the calling thread may run.
pub(crate) struct Seat {
    /// Says where the program's main thread is.
    pub(crate) stat: Arc<PrivateFd>,
    looked: Option<Instant>,
    /// The processors that it was given, and those that it has kept to.
    narrowed: Option<(CpuSet, CpuSet)>,
}

impl Seat {
    pub(crate) fn open() -> io::Result<Self> {
        let stat = PrivateFd::new(File::open("/proc/self/stat")?.into())?;
        Ok(Self { stat, looked: None, narrowed: None })
    }

    /// Avoids the program's main thread for as long as that runs and `is_ringing`, where that is known.
    pub(crate) fn choose(&mut self, now: Instant, is_ringing: impl FnOnce() -> Option<bool>) {
        let is_due = self.looked.is_none_or(|looked| now - looked >= LOOK_EVERY);
        let Some(is_ringing) = is_due.then(is_ringing).flatten() else { return };
        self.looked = Some(now);
        let processor = is_ringing.then(|| self.busy_processor()).flatten();
        if processor.is_some() || self.narrowed.is_some() {
            self.avoid(processor);
        }
    }

    fn busy_processor(&self) -> Option<usize> {
        const STATE: usize = 3;
        const PROCESSOR: usize = 39;
        let mut stat = [0; 1024];
        let length = self.stat.with(|file| rustix::io::pread(file, &mut stat, 0)).ok()?;
        let field = |number| field_of_stat(&stat[..length], number);
        field(PROCESSOR)?.parse().ok().filter(|_| field(STATE).is_some_and(|state| state == "R"))
    }

    fn avoid(&mut self, processor: Option<usize>) {
        let Ok(current) = sched_getaffinity(None) else { return };
        // A mask set from outside counts from now on, unless it happens to be the one that was kept to.
        let given = self.narrowed.filter(|&(_, kept)| kept == current).map_or(current, |it| it.0);
        let mut kept = given;
        if let Some(processor) = processor.filter(|&it| it < CpuSet::MAX_CPU && given.count() > 1) {
            kept.unset(processor);
        }
        if kept == current || sched_setaffinity(None, &kept).is_ok() {
            self.narrowed = (kept != given).then_some((given, kept));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_keeps_within_what_it_was_given_and_gets_that_back() {
        let (mut seat, mask) = (Seat::open().unwrap(), || sched_getaffinity(None).unwrap());
        let (given, first) = (mask(), rustix::thread::sched_getcpu());
        seat.avoid(Some(first));
        assert_eq!(mask().is_set(first), given.count() == 1);
        seat.avoid(None);
        assert_eq!(mask(), given);

        seat.avoid(Some(first));
        let mut bound = CpuSet::new();
        bound.set(first);
        sched_setaffinity(None, &bound).unwrap();
        for processor in [Some(first), None] {
            seat.avoid(processor);
            assert_eq!(mask(), bound);
        }
    }
}
