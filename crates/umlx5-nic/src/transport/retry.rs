//! When a requester tries again, and when it gives up (InfiniBand specification, 9.7.5.2.8 and
//! 9.7.6.1.3).

use std::time::{Duration, Instant};

use umlx5_hw::qp::{QpContext, RNR_RETRY_FOREVER};

/// Why a packet has to be sent again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Setback {
    Unanswered,
    /// The wire has lost it, as the responder or a time-out has told already.
    Lost,
    /// With the code of the time that the responder asks for.
    NotReady(u8),
    /// It has to travel another way, which costs neither a try nor a wait.
    Declined,
    /// An injected fault holds it back, which costs no try.
    Delayed(Duration),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Wait {
    #[default]
    None,
    Until(Instant),
    /// An injected fault asks for it.
    Delayed(Instant),
    /// The time-out is switched off.
    Forever,
}

/// The setbacks since the last packet that got through.
#[derive(Debug, Default)]
pub(crate) struct Retry {
    unanswered: u8,
    not_ready: u8,
    wait: Wait,
}

/// No tries are left.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Exhausted;

impl Retry {
    #[inline]
    pub(crate) fn is_waiting(&self) -> bool {
        self.wait != Wait::None
    }

    pub(super) fn is_delayed(&self) -> bool {
        matches!(self.wait, Wait::Delayed(_))
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        match self.wait {
            Wait::Until(deadline) | Wait::Delayed(deadline) => Some(deadline),
            Wait::None | Wait::Forever => None,
        }
    }

    #[inline]
    pub(super) fn succeeded(&mut self) {
        (self.unanswered, self.not_ready) = (0, 0);
    }

    /// Starts the wait that `setback` calls for.
    pub(super) fn suffer(
        &mut self,
        setback: Setback,
        context: &QpContext,
        now: Instant,
    ) -> Result<(), Exhausted> {
        self.wait = match setback {
            Setback::Declined => Wait::None,
            Setback::Delayed(time) => Wait::Delayed(now + time),
            Setback::Lost => {
                self.unanswered += 1;
                return self.expire(context);
            }
            Setback::Unanswered => {
                self.unanswered += 1;
                match context.path().ack_timeout() {
                    0 => Wait::Forever,
                    exponent => Wait::Until(now + Duration::from_nanos(4096 << exponent)),
                }
            }
            Setback::NotReady(code) => {
                (self.unanswered, self.not_ready) = (0, self.not_ready.saturating_add(1));
                if context.rnr_retry() != RNR_RETRY_FOREVER && self.not_ready > context.rnr_retry()
                {
                    return Err(Exhausted);
                }
                Wait::Until(now + rnr_delay(code))
            }
        };
        Ok(())
    }

    /// Ends the wait. Silence is known to be final only now, once the last time-out has run out.
    pub(super) fn expire(&mut self, context: &QpContext) -> Result<(), Exhausted> {
        self.wait = Wait::None;
        if self.unanswered > context.retry_count() { Err(Exhausted) } else { Ok(()) }
    }
}

/// The codes step through 1, 2, 3, 4, 6, 8, 12... times 10 µs, and zero stands last.
fn rnr_delay(code: u8) -> Duration {
    let steps = match code % 32 {
        0 => 1 << 16,
        1 => 1,
        code => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * steps)
}

#[cfg(test)]
mod tests {
    use umlx5_hw::qp::AddressPath;

    use super::*;

    fn context(timeout: u8, retries: u8, rnr_retries: u8) -> QpContext {
        let context = QpContext::new().with_path(AddressPath::new().with_ack_timeout(timeout));
        context.with_retry_count(retries).with_rnr_retry(rnr_retries)
    }

    /// How long the same setback goes on before the requester gives up, within 1000 tries.
    fn endurance(setback: Setback, context: &QpContext) -> Option<Duration> {
        let (start, mut retry) = (Instant::now(), Retry::default());
        let mut now = start;
        for _ in 0..1000 {
            if retry.suffer(setback, context, now).is_err() {
                return Some(now - start);
            }
            now = retry.deadline()?;
            if retry.expire(context).is_err() {
                return Some(now - start);
            }
        }
        None
    }

    #[test]
    fn rnr_delays_match_the_specification() {
        let micros = [1, 2, 3, 5, 12, 13, 31, 0].map(|code| rnr_delay(code).as_micros());
        assert_eq!(micros, [10, 20, 30, 60, 640, 960, 491_520, 655_360]);
    }

    #[test]
    fn silence_lasts_one_time_out_for_each_try() {
        let timeout = Duration::from_nanos(4096 << 14);
        assert_eq!(endurance(Setback::Unanswered, &context(14, 7, 0)), Some(8 * timeout));
        assert_eq!(endurance(Setback::Unanswered, &context(14, 0, 7)), Some(timeout));
        assert_eq!(endurance(Setback::Unanswered, &context(0, 0, 0)), None);
    }

    #[test]
    fn seven_rnr_retries_never_run_out() {
        let not_ready = Setback::NotReady(1);
        assert_eq!(endurance(not_ready, &context(14, 0, 0)), Some(Duration::ZERO));
        assert_eq!(endurance(not_ready, &context(14, 0, 6)), Some(Duration::from_micros(60)));
        assert_eq!(endurance(not_ready, &context(14, 0, 7)), None);
    }

    #[test]
    fn a_packet_that_gets_through_restores_the_tries() {
        let (context, mut retry) = (context(1, 1, 0), Retry::default());
        for _ in 0..3 {
            retry.suffer(Setback::Unanswered, &context, Instant::now()).unwrap();
            assert_eq!(retry.expire(&context), Ok(()));
            retry.succeeded();
        }
    }
}
