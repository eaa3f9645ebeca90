//! Recording what crosses a link as the RoCEv2 packets that it would have been.
//!
//! The requester records both its requests and their answers. A card with a LID appears as
//! 127.0.0.LID. XRC and DC are shown as RC.

use std::net::{IpAddr, SocketAddr};

use umlx5_fabric::Payload;
use umlx5_hw::qp::{MTU, Service};
use umlx5_wire::frame::{self, Frame, Operation};
use umlx5_wire::roce::{self, Envelope};

use super::super::packet::{Packet, Verdict};
use super::super::requester::{Requester, Step};
use super::super::wqe::Wqe;
use super::flight::request_frame;
use super::inflow::acknowledgement;
use crate::engine::Core;
use crate::memory::{Piece, Pieces, read_payload};
use crate::model;
use crate::qp::Qp;

/// How many packets a wire would have carried for a queue pair, and how many of them answered.
#[derive(Clone, Copy, Default)]
pub(crate) struct Mirror {
    sent: u32,
    answered: u32,
}

impl Mirror {
    /// The queue pair starts again from the first that is not answered.
    pub(crate) fn rewind(&mut self) {
        self.sent = self.answered;
    }
}

fn mtu(qp: &Qp) -> usize {
    if qp.context.service().is_datagram() { MTU } else { 128 << qp.context.mtu() }
}

impl Requester<'_> {
    /// Sends `packet` on the link, which is the one way on which all of it can be seen.
    #[cold]
    pub(in super::super) fn send_mirrored(
        &mut self,
        index: usize,
        wqe: &Wqe<'_>,
        operands: &[u8],
        packet: Packet,
        pieces: &mut Pieces,
    ) -> Step {
        let stop = self.send_carrying(index, wqe, operands, packet, pieces)?;
        if stop.is_none() {
            self.core.mirror_request(
                self.qp,
                self.neighbours[index].device,
                &packet,
                operands,
                pieces,
            );
        }
        Ok(stop)
    }
}

impl Core {
    /// This card's address, and that of the card `other`.
    fn mirrored_ends(&self, other: u8) -> [IpAddr; 2] {
        [self.port.lid(), model::lid(other)].map(|lid| match self.port.is_ethernet() {
            true => roce::address_of(self.port.gid()),
            false => [127, 0, 0, lid.to_le_bytes()[0]].into(),
        })
    }

    fn mirror(
        &self,
        [source, destination]: [IpAddr; 2],
        frame: Frame,
        pieces: &Pieces,
        mtu: usize,
    ) {
        let envelope = Envelope::new(SocketAddr::new(source, 0xc000), destination);
        for (frame, range) in frame.cut(pieces.bytes(), mtu) {
            self.capture
                .as_ref()
                .inspect(|capture| capture.imagine(&envelope, frame, pieces, range));
        }
    }

    /// Records a request to the card `other`, whose payload is `pieces` unless it fetches.
    #[cold]
    pub(in super::super) fn mirror_request(
        &self,
        qp: &mut Qp,
        other: u8,
        packet: &Packet,
        operands: &[u8],
        pieces: &Pieces,
    ) {
        let service = if packet.service.is_reliable() { Service::RC } else { packet.service };
        let psn = qp.context.send_psn().wrapping_add(qp.send.state.mirror.sent);
        let (frame, none) =
            (request_frame(&Packet { service, ..*packet }, operands, psn), Pieces::default());
        self.mirror(
            self.mirrored_ends(other),
            frame,
            if packet.opcode.fetches() { &none } else { pieces },
            mtu(qp),
        );
        let count = frame::packets(packet.length, mtu(qp));
        let mirror = &mut qp.send.state.mirror;
        mirror.sent = mirror.sent.wrapping_add(count);
    }

    /// Records the answer to `packet`, with the `data` that it brought.
    #[cold]
    pub(in super::super) fn mirror_reply(
        &self,
        qp: &mut Qp,
        other: u8,
        packet: &Packet,
        verdict: Verdict,
        data: Payload,
    ) {
        let (count, mut pieces) = (frame::packets(packet.length, mtu(qp)), Pieces::default());
        let psn = qp.context.send_psn().wrapping_add(qp.send.state.mirror.answered);
        let plain = Frame {
            first: true,
            last: true,
            to: packet.from,
            psn,
            acknowledgement: acknowledgement(verdict),
            ..Frame::default()
        };
        let frame = match verdict {
            _ if !packet.service.is_reliable() => return,
            Verdict::Done if packet.opcode.is_atomic() => {
                let original = read_payload::<u64>(data).unwrap_or(0).to_be_bytes();
                Frame { operation: Operation::AtomicAcknowledge, original, ..plain }
            }
            Verdict::Done if packet.opcode.fetches() => {
                pieces.push(Piece::in_link(data));
                Frame { operation: Operation::ReadResponse, ..plain }
            }
            Verdict::Done => Frame { psn: psn.wrapping_add(count - 1), ..plain },
            Verdict::NotReady(_) | Verdict::Refused(_) => plain,
            _ => return,
        };
        let [here, there] = self.mirrored_ends(other);
        self.mirror([there, here], frame, &pieces, mtu(qp));
        let mirror = &mut qp.send.state.mirror;
        mirror.answered =
            mirror.answered.wrapping_add(if verdict == Verdict::Done { count } else { 0 });
    }
}
