//! Keeping the card's thread off the processor of a program that rings its own doorbells.
//!
//! On the same processor, the program can answer a message only once the thread has gone to sleep,
//! so the answer waits for a timer. On another, it answers while the thread is still up.

use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// A look at where the program runs takes some microseconds.
const LOOK_EVERY: Duration = Duration::from_millis(4);

/// Where the calling thread may run.
#[derive(Default)]
pub(crate) struct Seat {
    looked: Option<Instant>,
    /// The processors that it was given, and those that it has kept to.
    narrowed: Option<(CpuSet, CpuSet)>,
}

impl Seat {
    /// Avoids the program's main thread for as long as that runs and `is_ringing`.
    pub(crate) fn choose(&mut self, now: Instant, is_ringing: impl FnOnce() -> bool) {
        if self.looked.is_some_and(|looked| now - looked < LOOK_EVERY) {
            return;
        }
        self.looked = Some(now);
        let processor = is_ringing().then(umlx5_fabric::main_thread_processor).flatten();
        if processor.is_some() || self.narrowed.is_some() {
            self.avoid(processor);
        }
    }

    fn avoid(&mut self, processor: Option<usize>) {
        let Ok(current) = sched_getaffinity(None) else { return };
        // Any other mask has been set from outside, and is what counts from now on.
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
        let (mut seat, mask) = (Seat::default(), || sched_getaffinity(None).unwrap());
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
