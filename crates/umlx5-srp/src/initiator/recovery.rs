//! What to do about a command that takes too long or a connection that is lost, and when.
//!
//! It reads no clock and does no I/O. Each remedy that fails or takes too long leads to the next:
//! abort the command, reset the disk, reconnect. For a lack of credits there is only the last.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::Timeouts;

/// How often to find out whether a target that is slow to answer is still there.
const PROBE_EVERY: Duration = Duration::from_secs(1);
const PAUSES: RangeInclusive<Duration> = Duration::from_millis(5)..=Duration::from_millis(500);
/// Any longer time-out is as good as none, and could overflow.
const FOREVER: Duration = Duration::from_secs(1 << 32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Nothing is due before this time, or at all.
    Wait(Option<Instant>),
    Probe,
    /// Abort the command with this tag.
    Abort(u64),
    Reset,
    /// End the connection and finish its commands, and then call [`Recovery::lost`].
    Disconnect,
    /// Log in, and then call [`Recovery::connected`] or [`Recovery::lost`].
    Connect,
}

/// What the target owes.
#[derive(Clone, Copy)]
pub(super) enum Owed {
    /// To the command with this tag.
    Answer(u64),
    /// Commands wait for them, and no answer is due that could bring any.
    Credits,
}

#[derive(Clone, Copy)]
enum State {
    Working { probed: Option<Instant> },
    Aborting { until: Instant },
    Resetting { until: Instant },
    Down { until: Instant },
    Connecting,
}

pub(super) struct Recovery {
    timeouts: Timeouts,
    state: State,
    /// Since when there has been no connection, and the last pause before a login.
    outage: Option<(Instant, Duration)>,
}

fn after(start: Instant, timeout: Duration) -> Instant {
    start + timeout.min(FOREVER)
}

impl Recovery {
    pub(super) fn new(timeouts: Timeouts) -> Self {
        Self { timeouts, state: State::Working { probed: None }, outage: None }
    }

    /// What is due at `now`, given what has been `owed` the longest and since when.
    pub(super) fn step(&mut self, now: Instant, owed: Option<(Owed, Instant)>) -> Step {
        let until = after(now, self.timeouts.management);
        let (state, step) = match (self.state, owed) {
            (State::Working { .. }, None) | (State::Connecting, _) => return Step::Wait(None),
            (State::Working { probed }, Some((owed, since))) => {
                let late = after(since, self.timeouts.command);
                let probe = probed.map_or(since, |probed| probed.max(since)) + PROBE_EVERY;
                if now >= late {
                    let Owed::Answer(tag) = owed else { return Step::Disconnect };
                    (State::Aborting { until }, Step::Abort(tag))
                } else if now >= probe {
                    (State::Working { probed: Some(now) }, Step::Probe)
                } else {
                    return Step::Wait(Some(late.min(probe)));
                }
            }
            (State::Aborting { until } | State::Resetting { until } | State::Down { until }, _)
                if now < until =>
            {
                return Step::Wait(Some(until));
            }
            (State::Aborting { .. }, _) => (State::Resetting { until }, Step::Reset),
            (State::Resetting { .. }, _) => return Step::Disconnect,
            (State::Down { .. }, _) => (State::Connecting, Step::Connect),
        };
        self.state = state;
        step
    }

    /// The abort or the reset has been answered.
    pub(super) fn managed(&mut self, now: Instant, worked: bool) {
        match &mut self.state {
            State::Aborting { .. } | State::Resetting { .. } if worked => self.connected(),
            State::Aborting { until } | State::Resetting { until } => *until = now,
            _ => {}
        }
    }

    /// The connection has ended, or a login has failed. Returns when the outage began.
    pub(super) fn lost(&mut self, now: Instant) -> Instant {
        let (since, last) = self.outage.unwrap_or((now, Duration::ZERO));
        let pause = (2 * last).clamp(*PAUSES.start(), *PAUSES.end());
        (self.state, self.outage) = (State::Down { until: now + pause }, Some((since, pause)));
        since
    }

    pub(super) fn connected(&mut self) {
        (self.state, self.outage) = (State::Working { probed: None }, None);
    }

    /// Whether a command that has been in trouble `since` then is to fail.
    pub(super) fn gives_up(&self, now: Instant, since: Instant) -> bool {
        now >= after(since, self.timeouts.patience)
    }
}

#[cfg(test)]
mod tests {
    use super::Step::*;
    use super::*;

    /// The steps that follow for a command that is never answered, each with its second, and the
    /// number of probes. `answer` says how each abort or reset is answered, if it is.
    fn course(answer: impl Fn(Step) -> Option<bool>) -> (Vec<(u64, Step)>, usize) {
        let (start, mut recovery) = (Instant::now(), Recovery::new(Timeouts::default()));
        let (mut now, mut oldest, mut steps, mut probes) =
            (start, Some((Owed::Answer(7), start)), vec![], 0);
        loop {
            match recovery.step(now, oldest) {
                Wait(None) => return (steps, probes),
                Wait(Some(time)) => now = time,
                Probe => probes += 1,
                step => {
                    steps.push(((now - start).as_secs(), step));
                    if step == Disconnect {
                        recovery.lost(now);
                    } else if let Some(worked) = answer(step) {
                        recovery.managed(now, worked);
                        oldest.take_if(|_| worked);
                    }
                }
            }
        }
    }

    #[test]
    fn silence_leads_through_every_remedy() {
        let steps = vec![(30, Abort(7)), (35, Reset), (40, Disconnect), (40, Connect)];
        assert_eq!(course(|_| None), (steps, 29));
    }

    #[test]
    fn a_remedy_that_fails_leads_to_the_next_at_once_and_one_that_works_is_the_last() {
        assert_eq!(course(|_| Some(true)).0, [(30, Abort(7))]);
        assert_eq!(course(|step| Some(step == Reset)).0, [(30, Abort(7)), (30, Reset)]);
        assert_eq!(course(|_| Some(false)).0[2..], [(30, Disconnect), (30, Connect)]);
    }

    #[test]
    fn a_lack_of_credits_lasts_as_long_as_a_command_may() {
        let (start, mut recovery) = (Instant::now(), Recovery::new(Timeouts::default()));
        let step =
            |time| recovery.step(start + Duration::from_secs(time), Some((Owed::Credits, start)));
        assert_eq!([0, 29, 30].map(step), [Wait(Some(start + PROBE_EVERY)), Probe, Disconnect]);
    }

    #[test]
    fn logins_back_off_and_an_outage_counts_from_its_start() {
        let (start, mut recovery) = (Instant::now(), Recovery::new(Timeouts::default()));
        let (mut now, mut pauses) = (start, vec![]);
        loop {
            let since = recovery.lost(now);
            if recovery.gives_up(now, since) {
                break;
            }
            let Wait(Some(next)) = recovery.step(now, None) else { panic!("no pause") };
            pauses.push((next - now).as_millis());
            now = next;
            assert_eq!([(); 2].map(|()| recovery.step(now, None)), [Connect, Wait(None)]);
        }
        assert_eq!(pauses[..9], [5, 10, 20, 40, 80, 160, 320, 500, 500]);
        assert_eq!((now - start).as_secs(), 60);
        recovery.connected();
        assert_eq!(recovery.lost(now), now);
    }

    #[test]
    fn endless_time_outs_do_not_overflow() {
        let [command, management, login, patience] = [Duration::MAX; 4];
        let mut recovery = Recovery::new(Timeouts { command, management, login, patience });
        let now = Instant::now();
        assert_eq!(recovery.step(now, Some((Owed::Answer(1), now))), Wait(Some(now + PROBE_EVERY)));
        assert!(!recovery.gives_up(now, now));
    }
}
