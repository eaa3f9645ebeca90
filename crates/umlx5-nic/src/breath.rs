//! How long the card's thread waits between looks at a stream.
//!
//! Looking at a ring takes its next lines from the writer, so a stream is given time to get ahead.
//! That must not fill the writer's window, so now and then a deep breath shows how wide that is.

use std::time::Duration;

pub(crate) struct Breath {
    usual: Duration,
    taken: u32,
}

impl Breath {
    const SHORTEST: Duration = Duration::from_micros(2);
    const DEEP: Duration = Duration::from_micros(20);
    const DEEP_EVERY: u32 = 512;
    /// Less than half of what a writer needs for a packet.
    const PER_PACKET: Duration = Duration::from_nanos(80);

    pub(crate) fn new() -> Self {
        Self { usual: Self::SHORTEST, taken: Self::DEEP_EVERY - 32 }
    }

    /// The time from a look that `found` so many packets to the next.
    pub(crate) fn after(&mut self, found: usize) -> Duration {
        if self.taken == 0 {
            let window = Self::PER_PACKET * found.try_into().unwrap_or(0);
            self.usual = window.clamp(Self::SHORTEST, Self::DEEP / 2);
        }
        self.taken = (self.taken + 1) % Self::DEEP_EVERY;
        if self.taken == 0 { Self::DEEP } else { self.usual }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wide_window_gets_long_breaths() {
        for (window, expected) in [(4, 2), (25, 2), (100, 8), (5000, 10)] {
            let (mut breath, mut pause) = (Breath::new(), Duration::ZERO);
            for _ in 0..100 {
                pause = breath.after(window.min(10 * pause.subsec_micros() as usize));
            }
            assert_eq!(pause, Duration::from_micros(expected), "a window of {window}");
        }
    }
}
