//! Whether large messages are quicker split between both processes or carried by the link.
//!
//! That depends on whether the two cores share a cache and on how warm the buffers are, and both
//! change as a program runs. So a stream is timed in windows, and now and then tries the other way.

use std::time::{Duration, Instant};

/// A window is timed only after this much, by when a change of way has stopped showing.
const SETTLING: usize = 6 << 20;
const TIMED: usize = 8 << 20;
/// One window in this many tries the slower way.
const TRIAL_EVERY: u32 = 48;
/// A program that posts again within this is streaming. Its queue may still be empty each time, since
/// posting does the copy.
const PAUSE: Duration = Duration::from_micros(50);
/// A trial that pauses this often is given up, since its way may be what makes the pauses.
const RESTARTS: u32 = 4;

#[derive(Default)]
pub(crate) struct Trials {
    splitting: bool,
    /// The last two rates of the link, then of splitting. The higher counts, since losing the
    /// processor can spoil one.
    rates: [[f64; 2]; 2],
    windows: u32,
    restarts: u32,
    bytes: usize,
    timed_from: Option<Instant>,
    /// When the send queue ran out of work.
    idle_from: Option<Instant>,
}

impl Trials {
    #[inline]
    pub(super) fn favour_splitting(&self) -> bool {
        self.splitting
    }

    /// Counts part of a large message. A window with a pause in it says nothing, and begins again.
    #[inline]
    pub(super) fn count(&mut self, length: usize, more_waits: bool, now: impl Fn() -> Instant) {
        let has_paused = self.idle_from.is_some_and(|idle| now() - idle > PAUSE);
        self.idle_from = (!more_waits).then(&now);
        self.bytes += length;
        match self.timed_from {
            _ if has_paused => self.restart_window(),
            None if self.bytes >= SETTLING => (self.bytes, self.timed_from) = (0, Some(now())),
            Some(start) if self.bytes >= TIMED => {
                let rates = &mut self.rates[usize::from(self.splitting)];
                *rates = [self.bytes as f64 / (now() - start).as_secs_f64(), rates[0]];
                self.next_window();
            }
            _ => {}
        }
    }

    /// The peer cannot do its half, at least for now.
    pub(super) fn declined(&mut self) {
        (self.rates[1], self.splitting) = ([0.0; 2], false);
        (self.bytes, self.timed_from) = (0, None);
    }

    fn is_splitting_quicker(&self) -> bool {
        let [carried, split] = self.rates.map(|[last, before]| last.max(before));
        split > carried
    }

    fn restart_window(&mut self) {
        (self.bytes, self.timed_from, self.restarts) = (0, None, self.restarts.saturating_add(1));
        if self.restarts >= RESTARTS {
            self.splitting = self.is_splitting_quicker();
        }
    }

    fn next_window(&mut self) {
        self.splitting = self.is_splitting_quicker() != self.windows.is_multiple_of(TRIAL_EVERY);
        self.restarts = 0;
        (self.windows, self.bytes, self.timed_from) = (self.windows.wrapping_add(1), 0, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Streams 4 GiB, and returns the share that was split.
    fn stream(trials: &mut Trials, now: &mut Instant, micros_per_mib: [u64; 2]) -> f64 {
        let was_split = |_: &u32| {
            let split = trials.favour_splitting();
            *now += Duration::from_micros(micros_per_mib[usize::from(split)]);
            trials.count(1 << 20, true, || *now);
            split
        };
        (0..4096).filter(was_split).count() as f64 / 4096.0
    }

    #[test]
    fn the_quicker_way_takes_over_whenever_that_changes() {
        let (mut trials, mut now) = (Trials::default(), Instant::now());
        assert!(stream(&mut trials, &mut now, [60, 38]) > 0.95);
        assert!(stream(&mut trials, &mut now, [28, 38]) < 0.2);
        assert!(stream(&mut trials, &mut now, [28, 38]) < 0.05);
        assert!(stream(&mut trials, &mut now, [60, 38]) > 0.95);
    }

    #[test]
    fn a_trial_that_only_pauses_is_given_up() {
        let (mut trials, mut now) = (Trials::default(), Instant::now());
        let was_split = |_: &u32| {
            let split = trials.favour_splitting();
            now += if split { PAUSE * 2 } else { PAUSE / 2 };
            trials.count(1 << 20, false, || now);
            split
        };
        assert!((1..100).contains(&(0..4096).filter(was_split).count()));
    }

    #[test]
    fn a_stream_is_timed_even_if_its_queue_never_fills() {
        for (gap, is_timed) in [(PAUSE / 2, true), (PAUSE * 2, false)] {
            let (mut trials, mut now) = (Trials::default(), Instant::now());
            for part in 0..(2 * SETTLING + TIMED) >> 16 {
                now += if part % 16 == 0 { gap } else { Duration::from_micros(5) };
                trials.count(64 << 10, part % 16 != 15, || now);
            }
            assert_eq!(trials.favour_splitting(), is_timed);
        }
    }
}
