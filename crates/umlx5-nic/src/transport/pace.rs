//! Which way a write or read should travel while its link is empty.
//!
//! A direct copy costs a system call, and needs nothing of the peer. The link is fifteen times cheaper
//! for a small message and keeps two cores busy for a large one, but may have to wake a thread. So a
//! program that waits for each request gets direct copies, and one that streams gets the link.

use std::time::{Duration, Instant};

/// The weight of traffic that counts as a stream. A request weighs one, and one more per 64 KiB.
const STREAM: usize = 8;
/// No peer can have answered a request in less, so the next one did not wait for that.
const BACK_TO_BACK: Duration = Duration::from_nanos(400);
/// A long copy leaves the program's caches cold, so it gets a nanosecond more for so many bytes.
const BYTES_PER_NANOSECOND: usize = 64;
/// A program that lets completions pile up waits for none of them. It gets this much more, as it may
/// be slow to post: with long gather lists, or with queue pairs that have left the cache.
const SLOW_POST: Duration = Duration::from_nanos(1200);
/// A lone request of this size repays the waking of a thread.
pub(super) const MAX_DIRECT: usize = 2 << 20;

fn weight(length: usize) -> usize {
    1 + (length >> 16)
}

/// The recent traffic to one neighbour.
#[derive(Default)]
pub(crate) struct Pace {
    /// The weight of the direct copies that followed each other with no pause.
    run: usize,
    /// When the last of them ended, if the program may be running ahead.
    ended: Option<Instant>,
    timing: bool,
    /// The weight of what has gone on the link since it was last found empty.
    burst: usize,
    /// The burst held more than writes and reads, so the peer's engine is needed anyway.
    conversing: bool,
    /// The last direct copy was signalled.
    signalled: bool,
}

/// What the choice depends on, each asked for only if it is needed.
pub(super) struct Signs<P, C, N> {
    /// About how many requests are posted and not begun, this one included.
    pub(super) waiting: usize,
    pub(super) peer_polls: P,
    /// How many completions the program has not consumed.
    pub(super) unconsumed: C,
    pub(super) now: N,
}

impl Pace {
    #[inline]
    pub(super) fn prefers_direct(
        &mut self,
        length: usize,
        signs: Signs<impl FnOnce() -> bool, impl FnOnce() -> usize, impl FnOnce() -> Instant>,
    ) -> bool {
        let (burst, conversing) =
            (std::mem::take(&mut self.burst), std::mem::take(&mut self.conversing));
        let queued = signs.waiting.saturating_sub(1) * weight(length);
        if burst + queued >= STREAM || length > MAX_DIRECT || conversing && (signs.peer_polls)() {
            return false;
        }
        let unconsumed = self.signalled.then(signs.unconsumed);
        self.timing = unconsumed != Some(0);
        let ended = self.ended.take().filter(|_| self.timing);
        let mut pause = BACK_TO_BACK + Duration::from_nanos((length / BYTES_PER_NANOSECOND) as u64);
        if unconsumed >= Some(STREAM) {
            pause += SLOW_POST;
        }
        if ended.is_none_or(|ended| (signs.now)() - ended >= pause) {
            self.run = 0;
        }
        self.run < STREAM
    }

    #[inline]
    pub(super) fn copied(&mut self, length: usize, signalled: bool, now: impl FnOnce() -> Instant) {
        (self.run, self.signalled) = (self.run + weight(length), signalled);
        self.ended = self.timing.then(now);
    }

    #[inline]
    pub(super) fn sent(&mut self, length: usize, plain_copy: bool) {
        self.burst += weight(length);
        self.conversing |= !plain_copy;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Posts `count` writes `gap` apart, and returns how many went direct before the first did not.
    fn direct_run(pace: &mut Pace, count: usize, length: usize, gap: u64, waits: bool) -> usize {
        let mut now = Instant::now();
        let goes_direct = |_: &usize| {
            now += Duration::from_nanos(gap);
            let signs = Signs { waiting: 1, peer_polls: || false, unconsumed: || 0, now: || now };
            pace.prefers_direct(length, signs) && {
                pace.copied(length, waits, || now);
                true
            }
        };
        (0..count).take_while(goes_direct).count()
    }

    #[test]
    fn a_program_that_waits_stays_direct() {
        assert_eq!(direct_run(&mut Pace::default(), 100, 8, 50, true), 100);
        assert_eq!(direct_run(&mut Pace::default(), 100, 8, 1500, false), 100);
    }

    #[test]
    fn a_slow_stream_is_told_by_its_completions() {
        let (mut pace, mut now) = (Pace::default(), Instant::now());
        let direct = (0..100).take_while(|&posted| {
            now += Duration::from_micros(1);
            let signs =
                Signs { waiting: 1, peer_polls: || false, unconsumed: || posted, now: || now };
            let is_direct = pace.prefers_direct(8, signs);
            pace.copied(8, true, || now);
            is_direct
        });
        assert_eq!(direct.count(), 2 * STREAM - 1);
    }

    #[test]
    fn a_stream_moves_to_the_link_and_a_lull_ends_that() {
        assert_eq!(direct_run(&mut Pace::default(), 100, 1 << 20, 50, false), 1);
        let mut pace = Pace::default();
        assert_eq!(direct_run(&mut pace, 100, 8, 50, false), STREAM);
        (0..100).for_each(|_| pace.sent(8, true));
        assert_eq!(direct_run(&mut pace, 100, 8, 50, true), 0);
        pace.sent(8, true);
        assert_eq!(direct_run(&mut pace, 100, 8, 50, true), 100);
    }
}
