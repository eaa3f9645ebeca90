//! Finding work that nobody announces.
//!
//! A doorbell is a plain store that nothing traps, so a program that rings its own is seen only by
//! looking at its doorbell records. The same goes for receives posted to a failed queue pair, which
//! must be flushed. A slow sweep visits every queue pair, and one where it finds something is a
//! suspect that every pass looks at for a while.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::time::{Duration, Instant};

use umlx5_hw::Qpn;
use umlx5_hw::qp::QpState;

use crate::engine::Engine;

/// These bound the cost of one sweep and of one pass, however many queue pairs there are.
const PER_SWEEP: usize = 512;
const PER_PASS: usize = 4;
/// How many sweeps a suspect stays one after its last work.
const PROBATION: u64 = 20;
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const RINGING: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Watch {
    /// Every queue pair, and for a suspect the sweep at which it was last found with work.
    all: BTreeMap<Qpn, Option<u64>>,
    suspects: VecDeque<Qpn>,
    swept: Qpn,
    sweeps: u64,
    /// A program has rung its own doorbell since [`Self::nap`] last looked.
    rung: bool,
    last_rung: Option<Instant>,
}

impl Watch {
    pub(crate) fn add(&mut self, qpn: Qpn) {
        self.all.insert(qpn, None);
    }

    pub(crate) fn remove(&mut self, qpn: Qpn) {
        self.all.remove(&qpn);
    }

    pub(crate) fn suspect(&mut self, qpn: Qpn) {
        if self.all.get_mut(&qpn).is_some_and(|found| found.replace(self.sweeps).is_none()) {
            self.suspects.push_back(qpn);
        }
    }

    #[inline]
    pub(crate) fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    /// Whether the program has rung its own doorbell lately.
    pub(crate) fn is_ringing(&self, now: Instant) -> bool {
        self.last_rung.is_some_and(|rung| now - rung < RINGING)
    }

    /// How long the thread may sleep: the longer no doorbell has been rung, the longer.
    pub(crate) fn nap(&mut self, now: Instant) -> Duration {
        if std::mem::take(&mut self.rung) {
            self.last_rung = Some(now);
        }
        self.last_rung.map_or(Duration::MAX, |rung| SHORTEST_NAP.max((now - rung) / 4))
    }
}

impl Engine {
    fn look_at(&mut self, qpn: Qpn) -> bool {
        let Some(qp) = self.qps.get_mut(qpn.0).filter(|qp| qp.has_unannounced_work()) else {
            return false;
        };
        let failed = qp.context.state() != QpState::READY_TO_SEND;
        // One that announces its work has only been caught between posting and saying so.
        if failed || !std::mem::take(&mut qp.send.state.announced) {
            self.watch.rung |= !failed;
            self.watch.suspect(qpn);
        }
        self.run_send_queue(qpn);
        true
    }

    /// Looks at a few suspects, and returns how many had work.
    pub(crate) fn look_at_suspects(&mut self) -> usize {
        let mut found = 0;
        for _ in 0..self.watch.suspects.len().min(PER_PASS) {
            self.watch.suspects.rotate_left(1);
            let Some(&qpn) = self.watch.suspects.back() else { break };
            found += usize::from(self.look_at(qpn));
        }
        found
    }

    pub(crate) fn sweep(&mut self) {
        let Watch { all, suspects, swept, sweeps, .. } = &mut self.watch;
        *sweeps += 1;
        suspects.retain(|qpn| {
            all.get_mut(qpn).is_some_and(|found| {
                *found = found.filter(|sweep| *sweeps - sweep < PROBATION);
                found.is_some()
            })
        });
        let round =
            all.range((Bound::Excluded(*swept), Bound::Unbounded)).chain(all.range(..=*swept));
        let batch: Vec<Qpn> = round.take(PER_SWEEP).map(|(&qpn, _)| qpn).collect();
        for qpn in batch {
            self.watch.swept = qpn;
            self.look_at(qpn);
        }
    }
}
