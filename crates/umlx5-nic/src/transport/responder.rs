//! Carrying out a peer's packets.
//!
//! The checks run in the order of the specification: connection and sequence, opcode, resources,
//! length, key. Nothing about the queue pair changes until a packet's bytes have landed, so a packet
//! that is interrupted or put off is simply taken again.

use umlx5_fabric::{Arrival, Inbound};
use umlx5_hw::cq::{Cqe, CqeKind, Syndrome};
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{QpState, Service};
use umlx5_hw::wqe::{AtomicSegment, Opcode};
use umlx5_hw::{Event, Mkey, QpAlarm};
use zerocopy::IntoBytes;

use super::packet::{Packet, Verdict};
use super::paging::Side;
use crate::engine::{Core, Engine, Scratch};
use crate::memory::{Piece, Pieces};
use crate::qp::{Blame, Qp};
use crate::{Fault, model};

/// One turn on a link ends after this much, counting each packet as at least [`PACKET_COST`] bytes.
const TURN: usize = 512 << 10;
const PACKET_COST: usize = 4096;

/// A verdict, or `None` to leave the packet for later.
type Outcome = Result<Option<Verdict>, Fault>;

impl Engine {
    /// Takes one turn at a neighbour's packets, and returns how many it finished.
    #[inline]
    pub(crate) fn serve(&mut self, index: usize) -> usize {
        let (mut count, mut spent) = (0, 0);
        while spent < TURN
            && let Some(arrival) = self.neighbours[index].next_arrival()
        {
            let packet = Packet::decode(arrival.header);
            // The program gets a chance to post more receives before the peer is told to wait.
            let Some(verdict) = self.answer(index, &packet, &arrival, count != 0) else { break };
            self.neighbours[index].finish(verdict.encode());
            (count, spent) = (count + 1, spent + packet.length().max(PACKET_COST));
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
        let Some(qp) = self.qps.get_mut(packet.to.0).filter(|qp| expects(qp, packet)) else {
            return Some(Verdict::Dropped);
        };
        if qp.receive.state.paging.is_waiting() {
            return None;
        }
        let link = self.neighbours[index].inbound.as_mut()?;
        let mut responder = Responder { qp, core: &mut self.core, link, packet, arrival };
        let fault = match responder.carry_out(&mut self.scratch) {
            Ok(Some(Verdict::Done)) => {
                responder.advance();
                return Some(Verdict::Done);
            }
            Ok(Some(Verdict::NotReady(_))) if lenient => return None,
            Ok(verdict) => return verdict,
            Err(fault) => fault,
        };
        let (paging, events) = (&mut qp.receive.state.paging, &mut self.core.reports.events);
        let fault = paging.absorb(fault, packet.to, Side::Responder, events).err()?;
        let nak = fault.nak();
        let blame = match (&fault, nak) {
            (Fault::ShortReceive { .. } | Fault::LocalKey(..) | Fault::LocalMemory(_), _) => {
                Blame::Receive
            }
            (_, Syndrome::REMOTE_ACCESS) => Blame::Alarm(QpAlarm::Access),
            (_, Syndrome::REMOTE_INVALID_REQUEST) => Blame::Alarm(QpAlarm::InvalidRequest),
            _ => Blame::Alarm(QpAlarm::Fatal),
        };
        self.fail(packet.to, blame, fault);
        Some(Verdict::Refused(nak))
    }
}

#[inline]
fn expects(qp: &Qp, packet: &Packet) -> bool {
    matches!(qp.context.state(), QpState::READY_TO_RECEIVE | QpState::READY_TO_SEND)
        && qp.context.service() == Service::RC
        && qp.context.remote_qpn() == packet.from
        && qp.receive.state.sequence == packet.sequence
}

struct Responder<'a> {
    qp: &'a mut Qp,
    core: &'a mut Core,
    link: &'a mut Inbound,
    packet: &'a Packet,
    arrival: &'a Arrival,
}

impl Responder<'_> {
    #[inline]
    fn carry_out(&mut self, scratch: &mut Scratch) -> Outcome {
        if Verdict::decode(self.arrival.verdict) == Verdict::Rescued {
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
        state.sequence = state.sequence.wrapping_add(1);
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
        if !self.qp.has_receive() {
            return self.not_ready();
        }
        let (packet, landed) = (self.packet, self.qp.receive.state.landed);
        let (list, access) =
            (scratch.wqe.fetch_receive(self.qp), self.qp.access(Rights::LOCAL_WRITE));
        let (length, room) = (landed + packet.remaining, list.bytes());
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
                .check_invalidation(key, access)
                .map_err(|fault| Fault::RemoteKey(key, fault))?;
        }
        list.locate(landed, packet.length(), &self.core.keys, access, &mut scratch.pieces)?;
        if !self.land(&scratch.pieces, Fault::LocalMemory)? {
            return Ok(None);
        }
        if let Some(key) = invalidated.filter(|_| packet.is_last()) {
            self.core.keys.invalidate(key);
        }
        self.count_landed(match packet.opcode {
            Opcode::SEND_IMMEDIATE => CqeKind::SEND_IMMEDIATE,
            Opcode::SEND_INVALIDATE => CqeKind::SEND_INVALIDATE,
            _ => CqeKind::SEND,
        });
        Ok(Some(Verdict::Done))
    }

    #[inline]
    fn write(&mut self, pieces: &mut Pieces) -> Outcome {
        let immediate = self.packet.opcode == Opcode::WRITE_IMMEDIATE;
        if immediate && self.packet.is_last() && !self.qp.has_receive() {
            return self.not_ready();
        }
        self.locate(Rights::REMOTE_WRITE, pieces)?;
        if !self.land(pieces, Fault::RemoteMemory)? {
            return Ok(None);
        }
        if immediate {
            self.count_landed(CqeKind::WRITE_IMMEDIATE);
        }
        Ok(Some(Verdict::Done))
    }

    fn read(&mut self, pieces: &mut Pieces) -> Outcome {
        self.locate(Rights::REMOTE_READ, pieces)?;
        self.reply(pieces, self.packet.length())
    }

    fn atomic(&mut self, pieces: &mut Pieces) -> Outcome {
        let mut operands = AtomicSegment::new();
        if self.arrival.payload.length != size_of_val(&operands)
            || self.packet.remaining != size_of::<u64>()
        {
            return Err(Fault::BadPacket);
        }
        if !self.packet.address.is_multiple_of(size_of::<u64>()) {
            return Err(Fault::Misaligned(self.packet.address));
        }
        pieces.clear();
        pieces.push(Piece::in_link(self.arrival.payload));
        pieces.read(operands.as_mut_bytes()).map_err(Fault::RemoteMemory)?;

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
        self.reply(pieces, old.len())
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
        let located = checked.and_then(|()| match self.packet.length() {
            0 => Ok(()),
            length => keys.translate(key, address, length, access, pieces),
        });
        located.map_err(|fault| Fault::RemoteKey(key, fault))
    }

    /// Returns whether the whole payload landed.
    #[inline]
    fn land(
        &self,
        pieces: &Pieces,
        blame: fn(crate::Inaccessible) -> Fault,
    ) -> Result<bool, Fault> {
        if self.arrival.payload.length != self.packet.length() {
            return Err(Fault::BadPacket);
        }
        Ok(pieces
            .scatter(self.arrival.payload, self.link.guard(self.arrival))
            .map_err(blame)?
            .is_ok())
    }

    fn reply(&mut self, pieces: &Pieces, length: usize) -> Outcome {
        let Some(room) = self.link.reserve(&self.core.member, length)? else { return Ok(None) };
        pieces.gather(room).map_err(Fault::RemoteMemory)?;
        Ok(Some(Verdict::Done))
    }

    /// Adds the packet to its message, and completes the receive WQE with the last one.
    #[inline]
    fn count_landed(&mut self, kind: CqeKind) {
        let state = &mut self.qp.receive.state;
        state.landed += self.packet.length();
        if !self.packet.is_last() {
            return;
        }
        let (counter, length) = (state.next, std::mem::take(&mut state.landed));
        state.next = counter.wrapping_add(1);
        let immediate = if kind == CqeKind::SEND { 0 } else { self.packet.immediate };
        let cqe: Cqe = self.qp.cqe(kind, counter).with_length(length).with_immediate(immediate);
        let cqe = cqe.with_source_qpn(self.packet.from).with_source_lid(model::LID);
        let cqe = cqe.with_service_level(self.qp.context.path().service_level());
        self.core.reports.complete(self.qp.receive.cq, cqe, self.packet.solicited);
    }
}
