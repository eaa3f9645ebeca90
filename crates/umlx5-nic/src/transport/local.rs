//! The rarer things that a card does by itself: copying memory, setting PSVs, reporting bad signatures.

use umlx5_fabric::Payload;
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::QpState;
use umlx5_hw::signature::PsvSegment;
use umlx5_hw::wqe::{DataSegment, MMO_COPY, Opcode};
use zerocopy::FromBytes;

use super::requester::{Requester, Step, Stop};
use super::wqe::Wqe;
use crate::cq::{CqSlot, Reports};
use crate::memory::{Care, Piece, Pieces, payload_of};
use crate::qp::Qp;
use crate::{Fault, WqeFault};

impl Requester<'_> {
    /// Carries out an `MMO` or a `SET_PSV`. Packets that may be sent again must not see its effect.
    #[inline(never)]
    pub(super) fn run_offload(
        &mut self,
        wqe: &Wqe<'_>,
        pieces: &mut Pieces,
        buffer: &mut Vec<u8>,
    ) -> Step {
        let (opcode, send) = (wqe.control.opcode(), &self.qp.send.state);
        if opcode == Opcode::MMO && !(self.qp.copies_memory && wqe.control.op_mod() == MMO_COPY) {
            return Err(WqeFault::Opcode(opcode).into());
        } else if send.in_flight != 0 {
            return Ok(Some(Stop::Stalled));
        }
        let length = if opcode == Opcode::MMO {
            self.copy_memory(wqe, pieces, buffer)?
        } else {
            let (request, _) =
                PsvSegment::ref_from_prefix(wqe.body).map_err(|_| WqeFault::Truncated)?;
            self.core.keys.psvs.set(request, self.qp.context.pd()).map(|()| 0)?
        };
        self.qp.report_bad_requests(pieces, &mut self.core.reports);
        self.finish_here(wqe, length);
        Ok(None)
    }

    fn copy_memory(
        &self,
        wqe: &Wqe<'_>,
        pieces: &mut Pieces,
        buffer: &mut Vec<u8>,
    ) -> Result<usize, Fault> {
        let [status, source, target] =
            <[DataSegment; 3]>::ref_from_bytes(wqe.body).map_err(|_| WqeFault::Truncated)?;
        let (length, room) = (source.length(), target.length());
        let limit = 1 << self.core.caps.general.log_dma_mmo_max_size();
        if length == 0 || length > limit {
            // Zero stands for 2 GiB.
            return Err(Fault::TooLong {
                length: if length == 0 { 1 << 31 } else { length },
                limit,
            });
        } else if length > room {
            return Err(Fault::ShortReceive { length, room });
        }
        let locate = |segment: &DataSegment, length, need, pieces: &mut Pieces| {
            pieces.clear();
            let (key, access) = (segment.key(), self.qp.access(need));
            let found = self.core.keys.translate(key, segment.address(), length, access, pieces);
            found.map_err(|fault| Fault::LocalKey(key, fault))
        };
        locate(status, 1, Rights::LOCAL_WRITE, pieces)?;
        locate(source, length, Rights::LOCAL_READ, pieces)?;
        let payload = match *pieces.as_slice() {
            [Piece { address, care: Care::Plain, .. }] => Payload { address, length },
            _ => {
                buffer.resize(length, 0);
                pieces.read(buffer).map_err(Fault::LocalMemory)?;
                payload_of(buffer)
            }
        };
        locate(target, length, Rights::LOCAL_WRITE, pieces)?;
        pieces.write(payload).map(|()| length).map_err(Fault::LocalMemory)
    }
}

impl Reports {
    /// Puts the bad fields that moving `pieces` has met into a CQ.
    #[inline(always)]
    pub(super) fn report_bad_fields(&mut self, pieces: &mut Pieces, cq: CqSlot) {
        if pieces.has_bad_fields() {
            self.complete_bad_fields(pieces, cq);
        }
    }

    #[cold]
    fn complete_bad_fields(&mut self, pieces: &mut Pieces, cq: CqSlot) {
        for report in pieces.take_bad_fields() {
            self.complete(cq, zerocopy::transmute!(report), true);
        }
    }
}

impl Qp {
    /// Reports the bad fields that its own requests have met, which may start a drain.
    #[inline(always)]
    pub(super) fn report_bad_requests(&mut self, pieces: &mut Pieces, reports: &mut Reports) {
        if pieces.has_bad_fields() {
            self.heed_bad_fields(pieces, reports);
        }
    }

    #[cold]
    fn heed_bad_fields(&mut self, pieces: &mut Pieces, reports: &mut Reports) {
        reports.complete_bad_fields(pieces, self.send.cq);
        if self.context.drains_on_bad_signature() && self.context.state() == QpState::READY_TO_SEND
        {
            self.context = self.context.with_state(QpState::DRAINING);
            let send = &mut self.send.state;
            // The last reply then runs the queue again, which ends the drain.
            (send.reports_drain, send.stalled) = (true, !send.queued);
        }
    }
}
