//! The requester's side of the wire (InfiniBand specification, 9.7.3 to 9.7.6).
//!
//! After a loss it goes back to the first packet that is not acknowledged, and sends all from there.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use umlx5_hw::Qpn;
use umlx5_hw::cq::Syndrome;
use umlx5_hw::qp::MTU;
use umlx5_hw::wqe::{AddressVector, AtomicSegment};
use umlx5_wire::frame::{self, Acknowledgement, Atomic, Frame, Operation, distance};
use umlx5_wire::roce;
use zerocopy::FromBytes;

use super::super::packet::Packet;
use super::super::replies::Sent;
use super::super::requester::{Requester, Step, Stop};
use super::super::retry::Setback;
use super::super::wqe::{Message, Wqe};
use crate::Fault;
use crate::engine::Engine;
use crate::memory::{Pieces, payload_of};
use crate::roce::Destination;

/// A peer is a process, and can be kept off its processor for this long. A ConnectX has a floor too.
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(30);

/// The refusals that a NAK can carry.
pub(super) const REFUSALS: [(u8, Syndrome); 3] = [
    (Acknowledgement::INVALID_REQUEST, Syndrome::REMOTE_INVALID_REQUEST),
    (Acknowledgement::ACCESS, Syndrome::REMOTE_ACCESS),
    (Acknowledgement::OPERATION, Syndrome::REMOTE_OPERATION),
];

/// What has been sent and not answered.
#[derive(Default)]
pub(super) struct Flight {
    bursts: VecDeque<Sent>,
    /// How many packets of the first burst have been answered.
    answered: u32,
    /// One past the furthest sequence number that was ever sent.
    furthest: Option<u32>,
    /// It has gone back, and nothing has come through since. Old answers may still tell of the gap.
    recovering: bool,
    /// When it was first seen with no progress since.
    since: Option<Instant>,
    /// Its bursts have been out for so long that they fill no socket, and their room has gone to others.
    written_off: bool,
    listed: bool,
}

/// The headers of a request, before it is cut. `operands` are those of an atomic operation.
pub(super) fn request_frame(packet: &Packet, operands: &[u8], psn: u32) -> Frame {
    let fetches = packet.opcode.fetches();
    let operands = AtomicSegment::read_from_bytes(operands).unwrap_or_default();
    let remote = frame::Remote::new().with_address(packet.address).with_key(packet.key);
    let atomic = Atomic::new().with_address(packet.address).with_key(packet.key);
    Frame {
        service: packet.service,
        operation: Operation::Request(packet.opcode),
        first: packet.first || fetches,
        last: packet.is_last() || fetches,
        solicited: packet.solicited,
        ack_request: packet.service.is_reliable(),
        to: packet.to,
        psn,
        datagram: frame::Datagram::new().with_qkey(packet.key.0).with_from(packet.from),
        remote: remote.with_length(if fetches { packet.length } else { packet.remaining }),
        atomic: atomic.with_swap_or_add(operands.swap_or_add()).with_compare(operands.compare()),
        immediate: packet.immediate.to_be_bytes(),
        ..Frame::default()
    }
}

impl Requester<'_> {
    #[inline(never)]
    pub(in super::super) fn emit_datagram(
        &mut self,
        path: &AddressVector,
        packet: &Packet,
        pieces: &Pieces,
    ) -> Step {
        let (traffic_class, hop_limit) = (path.traffic_class(), path.hop_limit());
        let to =
            Destination { address: roce::address_of(path.remote_gid()), traffic_class, hop_limit };
        let psn = &mut self.qp.send.state.next.sequence;
        let frame = request_frame(packet, &[], std::mem::replace(psn, psn.wrapping_add(1)));
        self.core.emit(to, frame, pieces, MTU).map(|()| None).map_err(Fault::LocalMemory)
    }

    /// Sends the next burst of a message.
    #[inline(never)]
    pub(in super::super) fn send_on_wire(
        &mut self,
        wqe: &Wqe<'_>,
        message: Message<'_>,
        mut packet: Packet,
        pieces: &mut Pieces,
    ) -> Step {
        let (access, send) = (self.qp.access(packet.local_need()), &self.qp.send.state);
        let (Some(remote), Some(wire)) = (&mut self.qp.remote, &mut self.core.wire) else {
            return Ok(Some(Stop::Idle));
        };
        // Bursts always end at the same places, so a read that is repeated asks for no more than before.
        packet.length = packet.remaining.min(remote.burst() - send.next.offset % remote.burst());
        let (to, mtu, fetches) = (remote.destination, remote.mtu, packet.opcode.fetches());
        if remote.flight.written_off
            || fetches && send.fetches_in_flight >= 1 << self.qp.context.log_reads_sent()
        {
            return Ok(Some(Stop::Stalled));
        }
        if packet.first && !packet.is_last() {
            message.local.check(message.length, &self.core.keys, access)?;
        }
        message.local.locate(send.next.offset, packet.length, &self.core.keys, access, pieces)?;
        if fetches {
            pieces.clear();
        }
        let reliable = packet.service.is_reliable();
        if reliable {
            let window = wire.windows.entry(to.address).or_default();
            if !window.take(packet.length) {
                window.blocked.push_back(self.qp.number);
                return Ok(Some(Stop::Congested));
            }
        }
        // Now, since some of the packets may leave even if the rest cannot.
        let (count, furthest) = (frame::packets(packet.length, mtu), &mut remote.flight.furthest);
        let end = packet.sequence.wrapping_add(count);
        *furthest = furthest.filter(|&furthest| distance(furthest, end) > 0).or(Some(end));
        let emitted = self.core.emit(
            to,
            request_frame(&packet, message.operands, packet.sequence),
            pieces,
            mtu,
        );
        let (Some(remote), Some(wire)) = (&mut self.qp.remote, &mut self.core.wire) else {
            return Ok(Some(Stop::Idle));
        };
        if let Err(fault) = emitted {
            wire.windows
                .get_mut(&to.address)
                .filter(|_| reliable)
                .into_iter()
                .for_each(|window| window.give_back(packet.length));
            return Err(Fault::LocalMemory(fault));
        }
        remote.inflow.conversing = true;
        let send = &mut self.qp.send.state;
        if !reliable {
            (send.next.sequence, send.next.offset) =
                (packet.sequence.wrapping_add(count), send.next.offset + packet.length);
            if packet.is_last() {
                self.finish_here(wqe, message.length);
            }
            return Ok(None);
        }
        let flight = &mut remote.flight;
        flight.bursts.push_back(send.launch(wqe, packet, count));
        if !std::mem::replace(&mut flight.listed, true) {
            wire.flying.push(self.qp.number);
        }
        Ok(None)
    }
}

impl Engine {
    fn flight(&mut self, qpn: Qpn) -> Option<(&mut Flight, usize)> {
        let remote = self.qps.get_mut(qpn.0)?.remote.as_mut()?;
        Some((&mut remote.flight, remote.mtu))
    }

    /// Whether a response is to a packet that has been sent.
    pub(super) fn was_sent(&mut self, response: &Frame) -> bool {
        let furthest = self.flight(response.to).and_then(|(flight, _)| flight.furthest);
        furthest.is_some_and(|furthest| distance(response.psn, furthest) < 0)
    }

    /// Acts on an acknowledgement, a refusal, or data that was asked for.
    pub(super) fn take_response(&mut self, frame: &Frame, payload: &[u8]) -> Option<()> {
        let (qpn, header) = (frame.to, frame.acknowledgement);
        let acknowledges =
            frame.operation == Operation::Acknowledge && header.kind() == Acknowledgement::ACK;
        // Whatever it is, it says that all before it has been carried out.
        let (front, answered) =
            self.acknowledge_before(qpn, frame.psn.wrapping_add(acknowledges.into()))?;
        (distance(frame.psn, front.packet.sequence) == answered.cast_signed()).then_some(())?;
        match (frame.operation, header.kind()) {
            (Operation::ReadResponse, _) if !front.packet.opcode.is_atomic() => {
                self.land_response(front, answered, payload)
            }
            (Operation::AtomicAcknowledge, _) if front.packet.opcode.is_atomic() => self
                .land_response(front, answered, &u64::from_be_bytes(frame.original).to_ne_bytes()),
            (Operation::Acknowledge, Acknowledgement::NOT_READY) => {
                self.go_back(qpn, Setback::NotReady(header.detail()))
            }
            (Operation::Acknowledge, Acknowledgement::NAK) => {
                match REFUSALS.iter().find(|(detail, _)| *detail == header.detail()) {
                    Some(&(_, syndrome)) => {
                        self.fail_sent(&front, Fault::Refused(syndrome));
                        Some(())
                    }
                    None => self.mend_gap(qpn),
                }
            }
            _ => None,
        }
    }

    /// Completes the bursts before `end`, and returns the first that is left and its answered packets.
    fn acknowledge_before(&mut self, qpn: Qpn, end: u32) -> Option<(Sent, u32)> {
        loop {
            let (flight, mtu) = self.flight(qpn)?;
            let (front, answered) = (*flight.bursts.front()?, flight.answered);
            let Ok(covered @ 1..) =
                u32::try_from(distance(end, front.packet.sequence.wrapping_add(answered)))
            else {
                return Some((front, answered));
            };
            if front.packet.opcode.fetches() {
                // Its answer has been lost.
                return self.mend_gap(qpn).and(None);
            }
            self.advance(qpn, covered.min(frame::packets(front.packet.length, mtu) - answered))?;
        }
    }

    /// Counts more packets of the first burst as answered.
    fn advance(&mut self, qpn: Qpn, packets: u32) -> Option<()> {
        let (qp, wire) = (self.qps.get_mut(qpn.0)?, self.core.wire.as_mut()?);
        let remote = qp.remote.as_mut()?;
        let flight = &mut remote.flight;
        (flight.answered, flight.recovering, flight.since) =
            (flight.answered + packets, false, None);
        qp.send.state.retry.succeeded();
        let whole =
            |front: &mut Sent| flight.answered == frame::packets(front.packet.length, remote.mtu);
        let Some(front) = flight.bursts.pop_front_if(whole) else { return Some(()) };
        flight.answered = 0;
        let window = wire.windows.get_mut(&remote.destination.address)?;
        if !flight.written_off {
            window.give_back(front.packet.length);
        }
        flight.written_off &= !flight.bursts.is_empty();
        window.grow(front.packet.length, wire.outlet.medium.room());
        self.runnable.extend(window.blocked.drain(..));
        self.acknowledged(&front);
        Some(())
    }

    fn land_response(&mut self, front: Sent, answered: u32, payload: &[u8]) -> Option<()> {
        let (qpn, mtu) = (front.packet.from, self.flight(front.packet.from)?.1);
        front.packet.opcode.fetches().then_some(())?;
        let mut part = front.skipping(answered, mtu);
        part.packet.length = part.packet.length.min(mtu);
        match self.land_part(&part, payload_of(payload)) {
            Ok(()) => self.advance(qpn, 1),
            Err(fault) => {
                self.fail_sent(&front, fault);
                Some(())
            }
        }
    }

    fn mend_gap(&mut self, qpn: Qpn) -> Option<()> {
        if self.flight(qpn)?.0.recovering { None } else { self.go_back(qpn, Setback::Lost) }
    }

    fn go_back(&mut self, qpn: Qpn, setback: Setback) -> Option<()> {
        let remote = self.qps.get_mut(qpn.0)?.remote.as_mut()?;
        let position =
            remote.flight.bursts.front()?.skipping(remote.flight.answered, remote.mtu).position;
        remote.flight.recovering = true;
        if setback == Setback::Lost {
            self.core.wire.as_mut()?.windows.get_mut(&remote.destination.address)?.shrink();
        }
        self.set_back(qpn, position, setback);
        Some(())
    }

    /// Forgets the packets that a queue pair has unanswered, and frees their room.
    pub(crate) fn ground(&mut self, qpn: Qpn) -> Option<()> {
        self.write_off(qpn);
        let remote = self.qps.get_mut(qpn.0)?.remote.as_mut()?;
        (remote.flight.answered, remote.flight.since, remote.flight.written_off) = (0, None, false);
        remote.flight.bursts.clear();
        Some(())
    }

    /// Frees the room that a queue pair's unanswered packets take.
    fn write_off(&mut self, qpn: Qpn) -> Option<()> {
        let remote =
            self.qps.get_mut(qpn.0)?.remote.as_mut().filter(|it| !it.flight.written_off)?;
        let window = self.core.wire.as_mut()?.windows.get_mut(&remote.destination.address)?;
        remote.flight.written_off = true;
        remote.flight.bursts.iter().for_each(|burst| window.give_back(burst.packet.length));
        self.runnable.extend(window.blocked.drain(..));
        Some(())
    }

    /// Has each queue pair go back that has heard nothing for too long.
    pub(crate) fn time_out_flights(&mut self, now: Instant) {
        let Some(wire) = &mut self.core.wire else { return };
        let mut silent = Vec::new();
        wire.flying.retain(|&qpn| {
            let Some(qp) = self.qps.get_mut(qpn.0) else { return false };
            let Some(flight) = qp.remote.as_mut().map(|remote| &mut remote.flight) else {
                return false;
            };
            flight.listed = !flight.bursts.is_empty();
            let exponent = qp.context.path().ack_timeout();
            let timeout = Duration::from_nanos(4096 << exponent);
            let silence = flight.listed.then(|| now - *flight.since.get_or_insert(now));
            if silence >= Some(SHORTEST_TIMEOUT) {
                silent.push((qpn, exponent != 0 && silence >= Some(timeout)));
            }
            flight.listed
        });
        for (qpn, is_overdue) in silent {
            self.write_off(qpn);
            if is_overdue {
                self.go_back(qpn, Setback::Lost);
            }
        }
    }
}

impl Sent {
    /// What is left of a burst after its first `packets`.
    fn skipping(mut self, packets: u32, mtu: usize) -> Self {
        let bytes = packets as usize * mtu;
        (self.position.offset, self.position.sequence) =
            (self.position.offset + bytes, self.position.sequence.wrapping_add(packets));
        (self.packet.remaining, self.packet.length) =
            (self.packet.remaining - bytes, self.packet.length - bytes);
        self
    }
}
