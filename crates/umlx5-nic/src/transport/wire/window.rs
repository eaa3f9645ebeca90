//! How much may be on its way to one address, from all queue pairs together.
//!
//! A peer's socket drops what it has no room for, and each loss costs all that was sent after it. The
//! window starts at what a socket with Linux's default limits holds, and finds the rest out.

use std::collections::VecDeque;

use umlx5_hw::Qpn;

const FIRST: usize = 128 << 10;
const SMALLEST: usize = 16 << 10;
/// More would only push the packets out of the cache before they are read.
const LARGEST: usize = 1 << 20;
/// About what the kernel charges a socket for a packet, beside its bytes.
const OVERHEAD: usize = 1024;
/// A window grows by this much each time that it has been filled.
const STEP: usize = 16 << 10;

pub(super) struct Window {
    size: usize,
    used: usize,
    /// Rounds of housekeeping since it was last used.
    idle: u32,
    /// The queue pairs that wait for room.
    pub(super) blocked: VecDeque<Qpn>,
}

impl Default for Window {
    fn default() -> Self {
        Self { size: FIRST, used: 0, idle: 0, blocked: VecDeque::new() }
    }
}

impl Window {
    /// Takes room for a burst. One always fits.
    pub(super) fn take(&mut self, length: usize) -> bool {
        let fits = self.used == 0 || self.used + length + OVERHEAD <= self.size;
        self.used += if fits { length + OVERHEAD } else { 0 };
        self.idle = 0;
        fits
    }

    pub(super) fn give_back(&mut self, length: usize) {
        self.used -= length + OVERHEAD;
    }

    /// A burst has arrived. `room` is what this end's own socket holds.
    pub(super) fn grow(&mut self, length: usize, room: usize) {
        self.size =
            (self.size + STEP * (length + OVERHEAD) / self.size).min(room.clamp(FIRST, LARGEST));
    }

    pub(super) fn shrink(&mut self) {
        self.size = (self.size / 2).max(SMALLEST);
    }

    /// Counts a round of housekeeping.
    pub(super) fn is_worth_keeping(&mut self) -> bool {
        self.idle += 1;
        self.used != 0 || !self.blocked.is_empty() || self.idle < 1000
    }
}
