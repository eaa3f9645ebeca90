//! Small messages that go into their completion, for software to copy to the buffer.
//!
//! Software copies to the address in the WQE as it stands. So this is done only where the key permits
//! the access and leads to that very address; anything else lands as usual.

use umlx5_fabric::Payload;
use umlx5_hw::cq::Cqe;
use umlx5_hw::qp::{SCATTER_32, SCATTER_64};
use zerocopy::IntoBytes;

use super::replies::Sent;
use super::wqe::{List, Part};
use crate::cq::{CqSlot, Reports};
use crate::engine::Engine;
use crate::memory::{Care, Piece, Pieces};

/// The data of a completion.
pub(super) struct Scattered {
    mode: u8,
    bytes: [u8; 64],
}

impl Scattered {
    /// A whole message for `list`, which leads to `pieces`, if it can go into a CQE of `cq`.
    #[inline(never)]
    pub(super) fn of(
        payload: Payload,
        (mut list, pieces): (List<'_>, &mut Pieces),
        mode: u8,
        (reports, cq): (&Reports, CqSlot),
    ) -> Option<Self> {
        let room = match mode {
            SCATTER_32 => 32,
            SCATTER_64 if reports.has_wide_entries(cq) => 64,
            _ => return None,
        };
        let Part::Keyed { address, length, .. } = list.next()? else { return None };
        let whole = Piece { address, length: payload.length, care: Care::Plain };
        if payload.length > length.min(room) || pieces.as_slice() != [whole] {
            return None;
        }
        let mut bytes = [0; 64];
        pieces.clear();
        pieces.push(Piece::in_link(payload));
        pieces.read(&mut bytes[..payload.length]).ok().map(|()| Self { mode, bytes })
    }

    /// Writes `cqe` with the data.
    pub(super) fn complete(&self, reports: &mut Reports, cq: CqSlot, cqe: Cqe, solicited: bool) {
        let mut cqe = cqe.with_scattered(self.mode);
        match self.mode {
            SCATTER_32 => cqe.as_mut_bytes()[..32].copy_from_slice(&self.bytes[..32]),
            _ => reports.precede(cq, &self.bytes),
        }
        reports.complete(cq, cqe, solicited);
    }
}

impl Engine {
    /// Completes a read or an atomic operation with its data, if that can be done.
    #[inline(never)]
    pub(super) fn scatter_reply(&mut self, sent: &Sent, payload: Payload) -> Option<()> {
        let (packet, wqe) = (&sent.packet, sent.position.wqe);
        let is_whole = packet.first && packet.is_last() && payload.length == packet.length;
        let qp = self.qps.get(packet.from.0).filter(|_| sent.signalled && is_whole)?;
        sent.locate(qp, &self.core.keys, &mut self.scratch).ok()?;
        let list = self.scratch.wqe.fetch_send(qp, wqe).ok()?.message().ok()?.local;
        let (mode, reports) = (qp.context.scatter_replies() & 0xf, &mut self.core.reports);
        let data =
            Scattered::of(payload, (list, &mut self.scratch.pieces), mode, (reports, qp.send.cq))?;
        data.complete(reports, qp.send.cq, qp.send_cqe(wqe, packet.opcode, packet.length), false);
        self.acknowledged(&Sent { signalled: false, ..*sent });
        Some(())
    }
}
