//! The responder's side of the wire (InfiniBand specification, 9.7.4 and 9.7.5).
//!
//! A packet is carried out once, in its turn. One that comes early is refused, and one that comes
//! again is answered again: a read from memory, an atomic operation from what it found the first time.

use std::collections::VecDeque;

use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::Service;
use umlx5_hw::wqe::{AtomicSegment, Opcode};
use umlx5_hw::{Mkey, Qpn};
use umlx5_wire::frame::{self, Acknowledgement, Frame, Operation, distance};
use zerocopy::IntoBytes;

use super::super::packet::{Packet, Verdict};
use super::super::responder::Via;
use super::flight::REFUSALS;
use crate::Fault;
use crate::engine::Engine;
use crate::memory::{Piece, Pieces, payload_of};

/// As many as a requester can have outstanding.
const REMEMBERED: usize = 16;
/// How many packets can wait behind a long read. More are lost.
const MAX_BACKLOG: usize = 256;

/// What is left of a send, a write or a read.
#[derive(Clone, Copy)]
struct Rest {
    opcode: Opcode,
    done: usize,
    key: Mkey,
    address: usize,
    /// A send does not say.
    length: usize,
}

#[derive(Default)]
pub(super) struct Inflow {
    expected: u32,
    messages: u32,
    arriving: Option<Rest>,
    /// A read whose answer has not all been sent, and the sequence number of its next packet.
    reading: Option<(Rest, u32)>,
    backlog: VecDeque<(Frame, Vec<u8>)>,
    /// The last reads, as their first sequence number and how many they take.
    reads: VecDeque<(u32, u32)>,
    atomics: VecDeque<(u32, [u8; 8])>,
    /// The expected packet has been asked for again, so those after it get no answer.
    refused: bool,
    owes: bool,
    /// This end has sent a request since it last acknowledged one by itself.
    pub(super) conversing: bool,
}

impl Inflow {
    pub(super) fn expecting(psn: u32) -> Self {
        Self { expected: psn, ..Self::default() }
    }

    /// The link's packet for the next part of a send or a write, unless that makes no sense.
    fn next_part(
        &self,
        frame: &Frame,
        opcode: Opcode,
        length: usize,
        mtu: usize,
    ) -> Option<(Rest, usize)> {
        let is_write = opcode.has_remote_segment();
        let (key, address) = (frame.remote.key(), frame.remote.address());
        let rest = match self.arriving {
            None if frame.first => {
                Rest { opcode, done: 0, key, address, length: frame.remote.length() }
            }
            Some(rest) if !frame.first && rest.opcode.has_remote_segment() == is_write => rest,
            _ => return None,
        };
        let remaining =
            if is_write { rest.length - rest.done } else { length + usize::from(!frame.last) };
        let fits = if frame.last {
            length <= mtu && length == remaining
        } else {
            length == mtu && length < remaining
        };
        fits.then_some((rest, remaining))
    }
}

/// The acknowledgement header that says `verdict`, if there is one.
pub(super) fn acknowledgement(verdict: Verdict) -> Acknowledgement {
    let (kind, detail) = match verdict {
        Verdict::NotReady(timer) => (Acknowledgement::NOT_READY, timer),
        Verdict::Refused(syndrome) => {
            let known = REFUSALS.iter().find(|refusal| refusal.1 == syndrome);
            (Acknowledgement::NAK, known.map_or(Acknowledgement::OPERATION, |refusal| refusal.0))
        }
        Verdict::Dropped => (Acknowledgement::NAK, Acknowledgement::SEQUENCE),
        _ => (Acknowledgement::ACK, Acknowledgement::NO_CREDITS),
    };
    Acknowledgement::new().with_kind(kind).with_detail(detail)
}

impl Engine {
    fn inflow(&mut self, qpn: Qpn) -> Option<&mut Inflow> {
        Some(&mut self.qps.get_mut(qpn.0)?.remote.as_mut()?.inflow)
    }

    /// Takes a request. If `lenient`, one that finds no receive WQE is left, and this returns `false`.
    pub(super) fn take_request(
        &mut self,
        frame: &Frame,
        opcode: Opcode,
        payload: &[u8],
        lenient: bool,
    ) -> bool {
        let repeated =
            self.inflow(frame.to).is_some_and(|inflow| distance(frame.psn, inflow.expected) < 0);
        if repeated && opcode == Opcode::READ && !self.can_repeat(frame) {
            return self.discard().is_none();
        }
        let Some(inflow) = self.inflow(frame.to) else { return true };
        if repeated && opcode == Opcode::READ {
            // The requester has gone back, and will send the rest again.
            (inflow.reading, inflow.backlog) = (None, VecDeque::new());
        } else if inflow.reading.is_some() {
            if inflow.backlog.len() < MAX_BACKLOG {
                inflow.backlog.push_back((*frame, payload.to_vec()));
            } else {
                self.discard();
            }
            return true;
        }
        self.take_in_turn(frame, opcode, payload, lenient).unwrap_or(true)
    }

    /// Whether a read is part of one that was answered lately, and its key still stands. A copy that
    /// has merely been slow must not fail the queue pair.
    fn can_repeat(&self, frame: &Frame) -> bool {
        let Some(qp) = self.qps.get(frame.to.0) else { return false };
        let (header, access) = (frame.remote, qp.access(Rights::REMOTE_READ));
        let is_within = |&(first, count): &(u32, u32)| {
            u32::try_from(distance(frame.psn, first)).is_ok_and(|done| done < count)
        };
        qp.remote.as_ref().is_some_and(|remote| remote.inflow.reads.iter().any(is_within))
            && (header.length() == 0
                || self
                    .core
                    .keys
                    .check(header.key(), header.address(), header.length(), access)
                    .is_ok())
    }

    /// Counts a packet that gets no answer.
    fn discard(&self) -> Option<()> {
        self.core.member.commons().count_dropped();
        None
    }

    fn take_in_turn(
        &mut self,
        frame: &Frame,
        opcode: Opcode,
        payload: &[u8],
        lenient: bool,
    ) -> Option<bool> {
        let (qpn, inflow) = (frame.to, self.inflow(frame.to)?);
        if frame.service == Service::UC && frame.first {
            (inflow.expected, inflow.arriving) = (frame.psn, None);
        }
        match distance(frame.psn, inflow.expected) {
            0 if opcode == Opcode::READ && inflow.arriving.is_none() => {
                self.begin_read(frame, true)
            }
            0 => return self.carry_out(frame, opcode, payload, lenient),
            _ if frame.service == Service::UC => self.discard(),
            1.. if std::mem::replace(&mut inflow.refused, true) => self.discard(),
            1.. => {
                let psn = inflow.expected;
                self.answer_with(qpn, psn, Verdict::Dropped)
            }
            _ if opcode == Opcode::READ => self.begin_read(frame, false),
            _ if opcode.is_atomic() => {
                let (_, original) = *inflow.atomics.iter().find(|(psn, _)| *psn == frame.psn)?;
                self.send_response(
                    qpn,
                    Frame {
                        operation: Operation::AtomicAcknowledge,
                        psn: frame.psn,
                        original,
                        ..whole()
                    },
                    Verdict::Done,
                    &Pieces::default(),
                )
            }
            _ => self.owe(qpn),
        };
        None
    }

    fn carry_out(
        &mut self,
        frame: &Frame,
        opcode: Opcode,
        payload: &[u8],
        lenient: bool,
    ) -> Option<bool> {
        let (qpn, qp) = (frame.to, self.qps.get_mut(frame.to.0)?);
        let remote = qp.remote.as_mut()?;
        let operands = AtomicSegment::new()
            .with_swap_or_add(frame.atomic.swap_or_add())
            .with_compare(frame.atomic.compare());
        let part = match remote.inflow.arriving {
            None if opcode.is_atomic() => {
                let (key, address) = (frame.atomic.key(), frame.atomic.address());
                Some((Rest { opcode, done: 0, key, address, length: 8 }, 8))
            }
            _ if opcode.fetches() => None,
            _ => remote.inflow.next_part(frame, opcode, payload.len(), remote.mtu),
        };
        let Some((rest, remaining)) = part else {
            let verdict = self.refuse(qpn, frame.service, None, Fault::BadPacket);
            return self.answer_with(qpn, frame.psn, verdict).map(|()| true);
        };
        let (length, payload) = if opcode.is_atomic() {
            (remaining, operands.as_bytes())
        } else {
            (payload.len(), payload)
        };
        qp.receive.state.arriving = rest.done + remaining;
        let packet =
            Packet { opcode, remaining, length, ..rest.packet(frame, qp.context.remote_qpn()) };
        let min_rnr_timer = qp.context.min_rnr_timer();
        let verdict = match self.respond(&packet, Via::Wire(payload_of(payload)), lenient) {
            Some(verdict) => verdict,
            None if self.qps.get(qpn.0)?.receive.state.paging.is_waiting()
                && frame.service == Service::RC =>
            {
                Verdict::NotReady(min_rnr_timer)
            }
            None => return Some(false),
        };
        let answer = self.core.wire.as_ref()?.answer.first_chunk().copied().unwrap_or_default();
        let inflow = self.inflow(qpn)?;
        inflow.refused = verdict != Verdict::Done;
        if inflow.refused {
            return self.answer_with(qpn, frame.psn, verdict).map(|()| true);
        }
        inflow.arriving = (!frame.last).then_some(Rest { done: rest.done + length, ..rest });
        (inflow.expected, inflow.messages) =
            (frame.psn.wrapping_add(1), inflow.messages.wrapping_add(frame.last.into()));
        if opcode.is_atomic() {
            let original = u64::from_ne_bytes(answer).to_be_bytes();
            inflow.atomics.truncate(REMEMBERED - 1);
            inflow.atomics.push_front((frame.psn, original));
            self.send_response(
                qpn,
                Frame {
                    operation: Operation::AtomicAcknowledge,
                    psn: frame.psn,
                    original,
                    ..whole()
                },
                verdict,
                &Pieces::default(),
            )?;
        } else if frame.ack_request && frame.service == Service::RC {
            self.owe(qpn)?;
        }
        Some(true)
    }

    fn begin_read(&mut self, frame: &Frame, is_new: bool) -> Option<()> {
        let (qpn, header) = (frame.to, frame.remote);
        let remote = self.qps.get_mut(qpn.0)?.remote.as_mut()?;
        let inflow = &mut remote.inflow;
        if is_new {
            let count = frame::packets(header.length(), remote.mtu);
            inflow.reads.truncate(REMEMBERED - 1);
            inflow.reads.push_front((frame.psn, count));
            inflow.expected = frame.psn.wrapping_add(count);
            (inflow.messages, inflow.refused) = (inflow.messages.wrapping_add(1), false);
        }
        let rest = Rest {
            opcode: Opcode::READ,
            done: 0,
            key: header.key(),
            address: header.address(),
            length: header.length(),
        };
        inflow.reading = Some((rest, frame.psn));
        self.answer_read(qpn)?;
        if self.inflow(qpn)?.reading.is_some() && !self.core.wire.as_ref()?.reading.contains(&qpn) {
            self.core.wire.as_mut()?.reading.push_back(qpn);
        }
        Some(())
    }

    /// Sends one burst of the read that is being answered, unless that waits for pages.
    fn answer_read(&mut self, qpn: Qpn) -> Option<()> {
        let qp = self.qps.get(qpn.0).filter(|qp| qp.can_receive())?;
        let remote = qp.remote.as_ref()?;
        let ((rest, psn), mtu) = (remote.inflow.reading?, remote.mtu);
        let remaining = rest.length - rest.done;
        let length = remaining.min(remote.burst());
        let frame = Frame {
            operation: Operation::ReadResponse,
            first: rest.done == 0,
            last: length == remaining,
            to: qpn,
            psn,
            ..Frame::default()
        };
        let packet = Packet { remaining, length, ..rest.packet(&frame, qp.context.remote_qpn()) };
        let Some(verdict) = self.respond(&packet, Via::Wire(payload_of(&[])), false) else {
            return Some(());
        };
        let next = (
            Rest { done: rest.done + length, ..rest },
            psn.wrapping_add(frame::packets(length, mtu)),
        );
        self.inflow(qpn)?.reading = (verdict == Verdict::Done && !frame.last).then_some(next);
        if verdict != Verdict::Done {
            return self.answer_with(qpn, psn, verdict);
        }
        let mut pieces = std::mem::take(&mut self.scratch.pieces);
        pieces.clear();
        pieces.push(Piece::of(&self.core.wire.as_ref()?.answer));
        let sent = self.send_response(qpn, frame, verdict, &pieces);
        self.scratch.pieces = pieces;
        sent
    }

    /// Gives each long read one turn, and takes what has waited behind those that end.
    pub(super) fn answer_reads(&mut self) -> usize {
        let mut moved = 0;
        for _ in 0..self.core.wire.as_ref().map_or(0, |wire| wire.reading.len()) {
            let Some(qpn) = self.core.wire.as_mut().and_then(|wire| wire.reading.pop_front())
            else {
                break;
            };
            if self.answer_read(qpn).is_none() {
                continue;
            }
            while let Some((frame, payload)) = self
                .inflow(qpn)
                .filter(|inflow| inflow.reading.is_none())
                .and_then(|inflow| inflow.backlog.pop_front())
                && let Operation::Request(opcode) = frame.operation
                && self.qps.get(qpn.0).is_some_and(|qp| qp.can_receive())
            {
                self.take_in_turn(&frame, opcode, &payload, false);
            }
            let goes_on = self.inflow(qpn).is_some_and(|inflow| inflow.reading.is_some());
            let listed = self.core.wire.as_mut().map(|wire| &mut wire.reading);
            listed
                .filter(|listed| goes_on && !listed.contains(&qpn))
                .into_iter()
                .for_each(|listed| listed.push_back(qpn));
            moved += usize::from(
                self.qps.get(qpn.0).is_some_and(|qp| !qp.receive.state.paging.is_waiting()),
            );
        }
        moved
    }

    /// One acknowledgement will stand for all packets so far.
    fn owe(&mut self, qpn: Qpn) -> Option<()> {
        if !std::mem::replace(&mut self.inflow(qpn)?.owes, true) {
            self.core.wire.as_mut()?.owing.push(qpn);
        }
        Some(())
    }

    /// Sends the acknowledgements that are owed, unless `patient` and a request is likely to follow.
    pub(super) fn send_acknowledgements(&mut self, patient: bool) -> Option<()> {
        for place in (0..self.core.wire.as_ref()?.owing.len()).rev() {
            let qpn = self.core.wire.as_ref()?.owing[place];
            let inflow = self.inflow(qpn).filter(|inflow| inflow.owes);
            let last = match inflow {
                Some(inflow) if patient && inflow.conversing => {
                    inflow.conversing = false;
                    continue;
                }
                Some(inflow) => {
                    inflow.owes = false;
                    // A read that is still being answered must not be overtaken.
                    Some(inflow.reading.map_or(inflow.expected, |(_, psn)| psn).wrapping_sub(1))
                }
                None => None,
            };
            self.core.wire.as_mut()?.owing.swap_remove(place);
            last.and_then(|psn| self.answer_with(qpn, psn, Verdict::Done));
        }
        Some(())
    }

    fn answer_with(&mut self, qpn: Qpn, psn: u32, verdict: Verdict) -> Option<()> {
        self.send_response(qpn, Frame { psn, ..whole() }, verdict, &Pieces::default())
    }

    fn send_response(
        &mut self,
        qpn: Qpn,
        frame: Frame,
        verdict: Verdict,
        pieces: &Pieces,
    ) -> Option<()> {
        let qp = self.qps.get(qpn.0).filter(|qp| qp.context.service() == Service::RC)?;
        let remote = qp.remote.as_ref()?;
        let acknowledgement = acknowledgement(verdict).with_msn(remote.inflow.messages);
        let frame = Frame { to: qp.context.remote_qpn(), acknowledgement, ..frame };
        self.core.emit(remote.destination, frame, pieces, remote.mtu).ok()
    }
}

/// An acknowledgement that is a message by itself.
fn whole() -> Frame {
    Frame { first: true, last: true, ..Frame::default() }
}

impl Rest {
    fn packet(&self, frame: &Frame, from: Qpn) -> Packet {
        Packet {
            opcode: self.opcode,
            service: frame.service,
            first: frame.first,
            solicited: frame.solicited,
            to: frame.to,
            from,
            sequence: frame.psn,
            immediate: u32::from_be_bytes(frame.immediate),
            key: self.key,
            address: self.address.wrapping_add(self.done),
            ..Packet::default()
        }
    }
}
