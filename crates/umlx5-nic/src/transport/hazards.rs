//! Races between a UMR and the requests around it.
//!
//! This card runs a send queue in order, so neither race can hurt here. Silicon overlaps them, and
//! loses now and then. Only what the program cannot know to be safe is reported, once for each queue
//! pair. Queues that may register pages are not watched: only the driver's own code posts on those.

use umlx5_hw::Mkey;
use umlx5_hw::wqe::{Opcode, SendFlags};

use super::explain::Request;
use super::requester::{Requester, Step};
use super::wqe::{Part, Wqe, WqeBuffer};
use crate::memory::Pieces;
use crate::{Remark, Topic};

/// How many requests before a UMR are looked at.
const LOOK_BACK: usize = 64;
/// The field that holds a WQE's fence. Each of its values waits for earlier UMRs.
const FENCES: u8 = 0xe0;

#[derive(Default)]
pub(crate) struct Hazards {
    unfenced: Option<Unfenced>,
    told_of_fence: bool,
    told_of_rebinding: bool,
}

/// The UMRs that no fence has followed.
#[derive(Clone, Copy)]
struct Unfenced {
    /// The keys of the last few.
    keys: [Mkey; 4],
    /// How many completions the send CQ had had before the last.
    mark: u32,
}

impl Hazards {
    #[inline]
    pub(super) fn awaits_fence(&self) -> bool {
        self.unfenced.is_some()
    }
}

impl Requester<'_> {
    /// Whether `wqe` moves data through `key`, under whatever tag.
    fn uses(&self, wqe: &Wqe<'_>, key: Mkey) -> bool {
        let is_local = matches!(wqe.control.opcode(), Opcode::UMR | Opcode::NOP);
        wqe.message().ok().filter(|_| !is_local).is_some_and(|mut message| {
            let is_it = |other: Mkey| other.index() == key.index();
            self.qp.remote.is_none() && is_it(message.remote.key())
                || message.local.any(|part| matches!(part, Part::Keyed { key, .. } if is_it(key)))
        })
    }

    fn report(&self, key: Mkey, bug: &str) {
        let (qpn, topic) = (self.qp.number, Topic::Bug);
        let text = format!("queue pair {qpn}: {bug}");
        let remark = Remark { topic, text, queue_pair: Some(qpn), key: Some(key) };
        self.core.witness.iter().for_each(|witness| witness.remark(&remark));
    }

    /// Carries out a UMR that a program has posted itself.
    #[inline(never)]
    pub(super) fn run_watched(
        &mut self,
        umr: &Wqe<'_>,
        pieces: &mut Pieces,
        table: &mut Vec<u8>,
    ) -> Step {
        if self.qp.send.state.rewound != 0 {
            return self.run_local(umr, pieces, table);
        }
        self.check_rebinding(umr);
        let mark = self.core.reports.mark(self.qp.send.cq);
        let stop = self.run_local(umr, pieces, table)?;
        if stop.is_none() {
            self.await_fence(Mkey(umr.control.immediate()), mark);
        }
        Ok(stop)
    }

    /// Looks for requests that may still be using the key that `umr` is about to change.
    fn check_rebinding(&mut self, umr: &Wqe<'_>) {
        let (send, here) = (&self.qp.send.state, umr.control.index());
        let is_fenced = umr.control.flags().bits() & FENCES > SendFlags::SMALL_FENCE.bits();
        let key = self.core.keys.live_key(Mkey(umr.control.immediate()).index());
        let Some(key) = key.filter(|_| !is_fenced && !send.hazards.told_of_rebinding) else {
            return;
        };
        // What has completed since the UMR was posted had not when the program decided on it.
        let (first, posted) = self.turn;
        let was_posted = here.wrapping_sub(first) < posted.wrapping_sub(first);
        let (mut index, mut buffer) =
            (if was_posted { first } else { send.oldest }, WqeBuffer::default());
        for _ in 0..LOOK_BACK {
            let Some(wqe) = buffer.fetch_send(self.qp, index).ok().filter(|_| index != here) else {
                return;
            };
            if self.uses(&wqe, key) {
                self.qp.send.state.hazards.told_of_rebinding = true;
                let request = Request::posted(&wqe);
                return self.report(key, &format!(
                    "key {key} is rebound or invalidated while an earlier {request} may still be \
                     using it; wait for that to complete, or post the change with IBV_SEND_FENCE"
                ));
            }
            index = index.wrapping_add(wqe.blocks);
        }
    }

    /// Notes that a UMR on `key` has run, before which its CQ stood at `mark`.
    fn await_fence(&mut self, key: Mkey, mark: u32) {
        let hazards = &mut self.qp.send.state.hazards;
        if !hazards.told_of_fence && self.core.keys.live_key(key.index()).is_some() {
            let mut keys = hazards.unfenced.map_or([key; 4], |unfenced| unfenced.keys);
            keys.rotate_right(1);
            keys[0] = key;
            hazards.unfenced = Some(Unfenced { keys, mark });
        }
    }

    /// A key is ready after a fence, or once the program has seen a completion from its UMR on.
    #[cold]
    pub(super) fn check_fence(&mut self, wqe: &Wqe<'_>) {
        let Some(Unfenced { keys, mark }) = self.qp.send.state.hazards.unfenced else { return };
        if wqe.control.flags().bits() & FENCES != 0
            || self.core.reports.has_consumed_past(self.qp.send.cq, mark)
        {
            self.qp.send.state.hazards.unfenced = None;
        } else if let Some(key) = keys.into_iter().find(|&key| self.uses(wqe, key)) {
            let hazards = &mut self.qp.send.state.hazards;
            (hazards.unfenced, hazards.told_of_fence) = (None, true);
            let (request, key) =
                (Request::posted(wqe), self.core.keys.live_key(key.index()).unwrap_or(key));
            self.report(key, &format!(
                "its {request} uses key {key} with no fence after the key's UMR, and could overtake \
                 that; set MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE, or wait for the UMR to complete"
            ));
        }
    }
}
