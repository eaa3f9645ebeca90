//! Carrying out a peer's packets.
//!
//! The checks run in the order of the specification: connection and sequence, opcode, resources,
//! length, key. Nothing about the queue pair changes until a packet's bytes have landed, so a packet
//! that is interrupted or put off is simply taken again.

use umlx5_fabric::{Arrival, Guard, Payload};
use umlx5_hw::cq::{Cqe, CqeKind, Syndrome};
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{QpState, Service};
use umlx5_hw::wqe::{AtomicSegment, DataSegment, Opcode};
use umlx5_hw::{Event, Mkey, QpAlarm, Qpn};
use zerocopy::IntoBytes;

use super::direct::{Errand, Reach};
use super::explain::Request;
use super::packet::{Manner, Packet, RELAYED, Verdict};
use super::paging::Side;
use super::scatter::Scattered;
use super::wqe::List;
use crate::Fault;
use crate::cq::Reports;
use crate::engine::{Core, Engine, Scratch};
use crate::memory::{Piece, Pieces, read_payload};
use crate::neighbour::Neighbours;
use crate::qp::{Blame, Qp};

/// One turn on a link ends after this much, in bytes or in packets.
const TURN: usize = 512 << 10;
const TURN_PACKETS: u32 = 128;

/// A verdict, or `None` to leave the packet for later.
type Outcome = Result<Option<Verdict>, Fault>;

/// How a packet has come.
#[derive(Clone, Copy)]
pub(super) enum Via<'a> {
    /// From the neighbour with this index.
    Link(usize, &'a Arrival),
    Wire(Payload),
}

impl Via<'_> {
    #[inline]
    fn payload(self) -> Payload {
        match self {
            Self::Link(_, arrival) => arrival.payload,
            Self::Wire(payload) => payload,
        }
    }
}

impl Engine {
    /// Takes one turn at a neighbour's packets, and returns how many it finished.
    #[inline]
    pub(crate) fn serve(&mut self, index: usize) -> usize {
        let (mut count, mut spent) = (0, 0);
        // Later ones are left: following the writer closely would take each line from under it.
        let backlog =
            self.neighbours[index].inbound.as_ref().map_or(0, |link| link.backlog(TURN_PACKETS));
        while spent < TURN
            && count < backlog as usize
            && let Some(arrival) = self.neighbours[index].next_arrival()
        {
            let packet = Packet::decode(arrival.header);
            // The program gets a chance to post more receives before the peer is told to wait.
            let Some(verdict) = self.answer(index, &packet, &arrival, count != 0) else { break };
            self.neighbours[index].finish(verdict.encode());
            (count, spent) = (count + 1, spent + packet.length);
        }
        if count != 0 {
            self.neighbours[index].peer.attention().notify();
        }
        count
    }

    #[inline]
    fn answer(
        &mut self,
        index: usize,
        packet: &Packet,
        arrival: &Arrival,
        lenient: bool,
    ) -> Option<Verdict> {
        if self.core.is_cut_off && Verdict::decode(arrival.verdict) != Verdict::Rescued {
            return Some(Verdict::Dropped);
        }
        match packet.service {
            Service::UD => return self.receive_datagram(index, packet, arrival),
            Service::XRC => return self.answer_xrc(index, packet, arrival, lenient),
            Service::DCI => return self.answer_dc(index, packet, arrival, lenient),
            RELAYED => return self.take_relayed(packet, arrival, lenient).then_some(Verdict::Done),
            _ => {}
        }
        if !self.qps.get(packet.to.0).is_some_and(|qp| expects(qp, packet)) {
            return Some(Verdict::Dropped);
        }
        self.respond(packet, Via::Link(index, arrival), lenient)
    }

    /// Carries out a packet whose turn it is. Returns `None` to leave it for later.
    #[inline(always)]
    pub(super) fn respond(
        &mut self,
        packet: &Packet,
        via: Via<'_>,
        lenient: bool,
    ) -> Option<Verdict> {
        let qp =
            self.qps.get_mut(packet.to.0).filter(|qp| !qp.receive.state.paging.is_waiting())?;
        let responder =
            Responder { qp, core: &mut self.core, neighbours: &mut self.neighbours, packet, via };
        let fault = match responder.respond(&mut self.scratch, lenient) {
            Ok(verdict) => return verdict,
            Err(fault) => fault,
        };
        let (paging, events) = (&mut qp.receive.state.paging, &mut self.core.reports.events);
        let fault = paging.absorb(fault, packet.to, Side::Responder, events).err()?;
        Some(self.refuse(packet.to, packet.service, Some(packet), fault))
    }

    #[cold]
    pub(super) fn refuse(
        &mut self,
        qpn: Qpn,
        service: Service,
        packet: Option<&Packet>,
        fault: Fault,
    ) -> Verdict {
        let (nak, blame) = (fault.nak(), blame(&fault));
        // With nobody to tell, a request that is not permitted is simply not carried out.
        let is_dropped = service == Service::UC && !matches!(blame, Blame::Receive);
        self.explain(qpn, (!is_dropped).then_some(blame), packet.map(Request::arrived), &fault);
        if is_dropped {
            return Verdict::Dropped;
        }
        self.fail_explained(qpn, blame, fault);
        Verdict::Refused(nak)
    }
}

/// What carries a responder's fault.
pub(super) fn blame(fault: &Fault) -> Blame {
    match (fault, fault.nak()) {
        (Fault::ShortReceive { .. } | Fault::LocalKey(..) | Fault::LocalMemory(_), _) => {
            Blame::Receive
        }
        (_, Syndrome::REMOTE_ACCESS) => Blame::Alarm(QpAlarm::Access),
        (_, Syndrome::REMOTE_INVALID_REQUEST) => Blame::Alarm(QpAlarm::InvalidRequest),
        _ => Blame::Alarm(QpAlarm::Fatal),
    }
}

/// Ends the receive that a refused message had claimed, on a target that goes on serving others.
pub(super) fn abandon_receive(qp: &mut Qp, fault: &Fault, reports: &mut Reports) {
    let is_to_blame = matches!(blame(fault), Blame::Receive);
    let syndrome = if is_to_blame { fault.syndrome() } else { Syndrome::FLUSHED };
    qp.fail_claimed_receive(syndrome, reports);
}

/// An unreliable connection takes up the sequence again with each message.
#[inline]
fn expects(qp: &Qp, packet: &Packet) -> bool {
    qp.can_receive()
        && qp.remote.is_none()
        && qp.context.service() == packet.service
        && qp.context.remote_qpn() == packet.from
        && (qp.receive.state.sequence == packet.sequence
            || packet.service == Service::UC && packet.first)
}

pub(super) struct Responder<'a> {
    pub(super) qp: &'a mut Qp,
    pub(super) core: &'a mut Core,
    pub(super) neighbours: &'a mut Neighbours,
    pub(super) packet: &'a Packet,
    pub(super) via: Via<'a>,
}

impl Responder<'_> {
    /// If `lenient`, a packet that finds no receive WQE is left for later.
    #[inline(always)]
    pub(super) fn respond(mut self, scratch: &mut Scratch, lenient: bool) -> Outcome {
        let verdict = self.carry_out(scratch)?;
        let waits = match verdict {
            Some(Verdict::Done) => {
                self.advance();
                false
            }
            Some(Verdict::NotReady(_)) if self.packet.service == Service::UC => {
                self.qp.is_worth_waiting_for(self.core)
            }
            Some(Verdict::NotReady(_)) => lenient,
            _ => false,
        };
        Ok(verdict.filter(|_| !waits))
    }

    #[inline]
    fn carry_out(&mut self, scratch: &mut Scratch) -> Outcome {
        if matches!(self.via, Via::Link(_, arrival) if Verdict::decode(arrival.verdict) == Verdict::Rescued)
        {
            return Ok(Some(Verdict::Done));
        }
        let (opcode, context) = (self.packet.opcode, &self.qp.context);
        match opcode {
            Opcode::SEND | Opcode::SEND_IMMEDIATE | Opcode::SEND_INVALIDATE => {
                self.receive(scratch)
            }
            Opcode::WRITE | Opcode::WRITE_IMMEDIATE if context.remote_write() => {
                self.write(&mut scratch.pieces)
            }
            Opcode::READ if context.remote_read() => self.read(&mut scratch.pieces),
            _ if opcode.is_atomic() && context.remote_atomic() => self.atomic(&mut scratch.pieces),
            _ => Err(Fault::NotEnabled(opcode)),
        }
    }

    #[inline]
    fn advance(&mut self) {
        let state = &mut self.qp.receive.state;
        state.sequence = self.packet.sequence.wrapping_add(1);
        if !std::mem::replace(&mut state.established, true)
            && self.qp.context.state() == QpState::READY_TO_RECEIVE
        {
            self.core.reports.events.push(Event::Established(self.qp.number));
        }
    }

    fn not_ready(&self) -> Outcome {
        Ok(Some(Verdict::NotReady(self.qp.context.min_rnr_timer())))
    }

    #[inline]
    fn receive(&mut self, scratch: &mut Scratch) -> Outcome {
        let Some((segments, access)) = self.qp.claim_receive(self.core) else {
            return self.not_ready();
        };
        let (packet, length) = (self.packet, self.message_length());
        let list = scratch.wqe.fetch_receive(&segments);
        let (landed, room) = (length - packet.remaining, list.bytes());
        if length > room {
            return Err(Fault::ShortReceive { length, room });
        }
        if landed == 0 && !packet.is_last() {
            list.check(length, &self.core.keys, access)?;
        }
        let invalidated =
            (packet.opcode == Opcode::SEND_INVALIDATE).then_some(Mkey(packet.immediate));
        if let Some(key) = invalidated {
            self.core
                .keys
                .check_invalidation(key, self.qp.access(access.need))
                .map_err(|fault| Fault::RemoteKey(key, fault))?;
        }
        if packet.manner == Manner::Asking {
            let piece = list.sole_piece().copied();
            scratch.pieces.clear();
            scratch.pieces.push(Piece::of(piece.as_slice().as_bytes()));
            return self.reply(&mut scratch.pieces);
        }
        list.locate(landed, packet.length, &self.core.keys, access, &mut scratch.pieces)?;
        if self.qp.context.scatter_receives() != 0 && self.scatter(list, &mut scratch.pieces) {
            return Ok(Some(Verdict::Done));
        }
        let landed = self.land(&mut scratch.pieces, Fault::LocalMemory)?;
        if landed != Some(Verdict::Done) {
            return Ok(landed);
        }
        if let Some(key) = invalidated.filter(|_| packet.is_last()) {
            self.core.keys.invalidate(key);
        }
        self.count_landed(self.kind_of_send());
        Ok(Some(Verdict::Done))
    }

    #[inline]
    fn kind_of_send(&self) -> CqeKind {
        match self.packet.opcode {
            Opcode::SEND_IMMEDIATE => CqeKind::SEND_IMMEDIATE,
            Opcode::SEND_INVALIDATE => CqeKind::SEND_INVALIDATE,
            _ => CqeKind::SEND,
        }
    }

    /// Completes the receive with the message inside, and returns whether that could be done.
    #[inline(never)]
    fn scatter(&mut self, list: List<'_>, pieces: &mut Pieces) -> bool {
        let (packet, payload, cq) = (self.packet, self.via.payload(), self.qp.receive.cq);
        let is_whole = packet.first && packet.is_last() && payload.length == packet.length;
        if !is_whole || packet.opcode == Opcode::SEND_INVALIDATE {
            return false;
        }
        let mode = self.qp.context.scatter_receives();
        let Some(data) = Scattered::of(payload, (list, pieces), mode, (&self.core.reports, cq))
        else {
            return false;
        };
        let cqe = self.completion(self.kind_of_send(), packet.length);
        data.complete(&mut self.core.reports, cq, cqe, packet.solicited);
        true
    }

    #[inline]
    fn write(&mut self, pieces: &mut Pieces) -> Outcome {
        let immediate = self.packet.opcode == Opcode::WRITE_IMMEDIATE;
        if immediate && self.packet.is_last() && self.qp.claim_receive(self.core).is_none() {
            return self.not_ready();
        }
        self.locate(Rights::REMOTE_WRITE, pieces)?;
        let landed = self.land(pieces, Fault::RemoteMemory)?;
        if immediate && landed == Some(Verdict::Done) {
            self.count_landed(CqeKind::WRITE_IMMEDIATE);
        }
        Ok(landed)
    }

    fn read(&mut self, pieces: &mut Pieces) -> Outcome {
        self.locate(Rights::REMOTE_READ, pieces)?;
        match self.packet.manner {
            Manner::Lending => self.copy_lent(pieces),
            _ => self.reply(pieces),
        }
    }

    fn atomic(&mut self, pieces: &mut Pieces) -> Outcome {
        let operands = read_payload::<AtomicSegment>(self.via.payload());
        let operands = operands
            .filter(|_| self.packet.remaining == size_of::<u64>())
            .ok_or(Fault::BadPacket)?;
        if !self.packet.address.is_multiple_of(size_of::<u64>()) {
            return Err(Fault::Misaligned(self.packet.address));
        }
        self.locate(Rights::ATOMIC, pieces)?;
        let change = |old: u64| match self.packet.opcode {
            Opcode::FETCH_ADD => old.wrapping_add(operands.swap_or_add()),
            _ if old == operands.compare() => operands.swap_or_add(),
            _ => old,
        };
        let old = pieces.update(change).map_err(Fault::RemoteMemory)?.to_ne_bytes();
        pieces.clear();
        pieces.push(Piece::of(&old));
        // Eight bytes fit in the packet's own cell, so this is never put off and run again.
        self.reply(pieces)
    }

    /// Checks the rest of the message against its key, and finds this packet's part. An empty
    /// message needs no key.
    #[inline]
    fn locate(&self, need: Rights, pieces: &mut Pieces) -> Result<(), Fault> {
        let Packet { key, address, remaining, .. } = *self.packet;
        let (keys, access) = (&self.core.keys, self.qp.access(need));
        pieces.clear();
        let checked = if self.packet.is_last() {
            Ok(())
        } else {
            keys.check(key, address, remaining, access)
        };
        let located = checked.and_then(|()| match self.packet.length {
            0 => Ok(()),
            length => keys.translate(key, address, length, access, pieces),
        });
        located.map_err(|fault| Fault::RemoteKey(key, fault))
    }

    /// Moves the packet's bytes into `pieces`.
    #[inline]
    fn land(&mut self, pieces: &mut Pieces, blame: fn(crate::Inaccessible) -> Fault) -> Outcome {
        if self.packet.manner == Manner::Lending {
            return self.copy_lent(pieces);
        } else if self.via.payload().length != self.packet.length {
            return Err(Fault::BadPacket);
        }
        let guard = match self.via {
            Via::Link(index, arrival) => {
                self.neighbours[index].inbound.as_ref().map(|link| link.guard(arrival))
            }
            Via::Wire(_) => Some(Guard::none()),
        };
        let Some(guard) = guard else { return Ok(None) };
        let landed = pieces.scatter(self.via.payload(), guard);
        self.core.reports.report_bad_fields(pieces, self.qp.receive.cq);
        Ok(landed.map_err(blame)?.ok().map(|()| Verdict::Done))
    }

    /// Copies between `pieces` and the memory that the packet lends.
    #[inline(never)]
    fn copy_lent(&mut self, pieces: &Pieces) -> Outcome {
        let Via::Link(index, arrival) = self.via else { return Err(Fault::BadPacket) };
        let lent = read_payload::<DataSegment>(arrival.payload).ok_or(Fault::BadPacket)?;
        let errand = Errand {
            queue_pair: self.packet.from,
            key: lent.key(),
            address: lent.address(),
            length: self.packet.length,
            need: self.packet.local_need(),
            skip: 0,
            reach: Reach::Anywhere,
        };
        let neighbour = &mut self.neighbours[index];
        let copied = self.core.copy_direct(neighbour, self.qp, errand, pieces, Some(arrival));
        Ok(match (copied, &neighbour.inbound) {
            (Ok(()), _) => Some(Verdict::Done),
            // The requester may have settled the packet itself.
            (_, Some(link)) if link.was_seized(arrival) => None,
            _ => Some(Verdict::Declined),
        })
    }

    /// Every packet of a message tells how much is left, so the first tells its length.
    #[inline]
    fn message_length(&self) -> usize {
        let begun = if self.packet.first { 0 } else { self.qp.receive.state.arriving };
        begun.max(self.packet.remaining)
    }

    fn reply(&mut self, pieces: &mut Pieces) -> Outcome {
        let outcome = self.fill_reply(pieces);
        self.core.reports.report_bad_fields(pieces, self.qp.receive.cq);
        outcome
    }

    #[inline]
    fn fill_reply(&mut self, pieces: &Pieces) -> Outcome {
        let Via::Link(index, _) = self.via else {
            let Some(wire) = &mut self.core.wire else { return Ok(None) };
            wire.answer.resize(pieces.bytes(), 0);
            pieces.read(&mut wire.answer).map_err(Fault::RemoteMemory)?;
            return Ok(Some(Verdict::Done));
        };
        let Some(link) = &mut self.neighbours[index].inbound else { return Ok(None) };
        let Some(room) = link.reserve(&self.core.member, pieces.bytes())? else { return Ok(None) };
        pieces.gather(room).map_err(Fault::RemoteMemory)?;
        link.attach();
        Ok(Some(Verdict::Done))
    }

    /// Adds the packet to its message, and completes the receive WQE with the last one.
    #[inline]
    fn count_landed(&mut self, kind: CqeKind) {
        let length = self.message_length();
        let state = &mut self.qp.receive.state;
        state.arriving = if self.packet.is_last() { 0 } else { length };
        if !self.packet.is_last() {
            return;
        }
        let cqe = self.completion(kind, length);
        self.core.reports.complete(self.qp.receive.cq, cqe, self.packet.solicited);
    }

    /// Consumes the receive WQE.
    #[inline(always)]
    fn completion(&mut self, kind: CqeKind, length: usize) -> Cqe {
        let (packet, source_lid) = match self.via {
            Via::Link(index, _) => (self.packet, self.core.lid_of(&self.neighbours[index])),
            Via::Wire(_) => (self.packet, 0),
        };
        let cqe = self.qp.receive_cqe(kind, length, packet.immediate, packet.from, source_lid);
        cqe.with_service_level(self.qp.context.path().service_level())
    }
}
