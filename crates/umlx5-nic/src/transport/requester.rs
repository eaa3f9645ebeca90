//! Carrying out a send queue.

use std::time::{Duration, Instant};

use umlx5_fabric::MAX_PAYLOAD;
use umlx5_hw::qp::{QpState, Service};
use umlx5_hw::wqe::{Opcode, SendFlags};
use umlx5_hw::{Event, Mkey, Qpn};

use super::direct::{Errand, Reach};
use super::pace::{MAX_DIRECT, Signs};
use super::packet::{Manner, Packet};
use super::paging::Side;
use super::replies::Sent;
use super::retry::Setback;
use super::split::{Landing, MIN_SPLIT};
use super::wqe::{Message, Wqe};
use crate::engine::{Core, Engine, Scratch};
use crate::key::{Keys, Umr};
use crate::memory::{Piece, Pieces};
use crate::neighbour::{Neighbour, Neighbours};
use crate::qp::{Blame, Qp, Sending};
use crate::{Fault, WqeFault};

const ATOMIC_BYTES: usize = 8;
/// Two copies of so many bytes, between cores, take longer than an answer does.
const WORTH_A_WAIT: usize = 4096;

/// Why a send queue stops.
pub(super) enum Stop {
    /// It is empty, or waits for something that will run it again.
    Idle,
    /// It needs the replies to its own packets first.
    Stalled,
    /// The link to the neighbour with this index is full.
    Blocked(usize),
    /// It waits for room on the wire.
    Congested,
    /// It has had its turn.
    Yielded,
    Unreachable,
    /// An injected fault holds it back.
    Delayed(Duration),
}

pub(super) type Step = Result<Option<Stop>, Fault>;

impl Engine {
    /// Starts all that can be started of a queue pair's posted work.
    pub(crate) fn run_send_queue(&mut self, qpn: Qpn) {
        let Some(qp) = self.qps.get_mut(qpn.0) else { return };
        let send = &qp.send.state;
        match qp.context.state() {
            QpState::READY_TO_SEND | QpState::DRAINING
                if !(send.queued || send.retry.is_waiting() || send.paging.is_waiting()) => {}
            QpState::ERROR | QpState::SEND_ERROR => return qp.flush(&mut self.core.reports),
            _ => return,
        }
        let mut requester =
            Requester { qp, core: &mut self.core, neighbours: &mut self.neighbours, turn: (0, 0) };
        let stop = requester.run(&mut self.scratch);
        let send = &mut qp.send.state;
        if let Some((index, _)) = send.route {
            self.neighbours.announce(index);
        }
        send.stalled = matches!(stop, Ok(Stop::Stalled));
        send.queued = matches!(stop, Ok(Stop::Blocked(_) | Stop::Congested | Stop::Yielded));
        match stop {
            Ok(Stop::Idle | Stop::Stalled | Stop::Congested) => {}
            Ok(Stop::Blocked(index)) => self.neighbours[index].blocked.push_back(qpn),
            Ok(Stop::Yielded) => self.runnable.push_back(qpn),
            Ok(Stop::Unreachable) => {
                let next = send.next;
                self.set_back(qpn, next, Setback::Unanswered);
            }
            Ok(Stop::Delayed(time)) => {
                let next = send.next;
                self.set_back(qpn, next, Setback::Delayed(time));
            }
            Err(fault) => {
                let wqe = send.next.wqe;
                self.fail(qpn, Blame::Send(wqe), fault);
            }
        }
        self.flush_wire();
    }
}

pub(super) struct Requester<'a> {
    pub(super) qp: &'a mut Qp,
    pub(super) core: &'a mut Core,
    pub(super) neighbours: &'a mut Neighbours,
    /// When this turn began: the first WQE that had not completed, and the end of those posted.
    pub(super) turn: (u16, u16),
}

impl Requester<'_> {
    #[inline]
    fn run(&mut self, scratch: &mut Scratch) -> Result<Stop, Fault> {
        let draining = |qp: &Qp| qp.context.state() == QpState::DRAINING;
        self.turn = (self.qp.send.state.oldest, self.qp.posted_from(0));
        while self.qp.posted_from(self.qp.send.state.next.wqe) != 0 {
            if draining(self.qp)
                && self.qp.send.state.next.offset == 0
                && self.qp.send.state.rewound == 0
            {
                break;
            }
            let step = self.step(scratch);
            self.qp.report_bad_requests(&mut scratch.pieces, &mut self.core.reports);
            match step {
                Ok(None) => {}
                Ok(Some(stop)) => return Ok(stop),
                // Completions come in order, so the fault is met again once its turn has come.
                Err(_) if self.qp.send.state.in_flight != 0 => return Ok(Stop::Stalled),
                Err(fault) => {
                    let (paging, events) =
                        (&mut self.qp.send.state.paging, &mut self.core.reports.events);
                    return paging
                        .absorb(fault, self.qp.number, Side::Requester, events)
                        .map(|()| Stop::Idle);
                }
            }
        }
        Ok(if draining(self.qp) { self.end_drain() } else { Stop::Idle })
    }

    /// Every message that had begun has been sent.
    #[cold]
    fn end_drain(&mut self) -> Stop {
        if self.qp.send.state.in_flight != 0 {
            return Stop::Stalled;
        }
        self.qp.context = self.qp.context.with_state(QpState::DRAINED);
        if self.qp.send.state.reports_drain {
            self.core.reports.events.push(Event::Drained(self.qp.number));
        }
        Stop::Idle
    }

    /// Carries out a local WQE, or the next part of a message.
    #[inline]
    fn step(&mut self, scratch: &mut Scratch) -> Step {
        let wqe = scratch.wqe.fetch_send(self.qp, self.qp.send.state.next.wqe)?;
        if self.core.injector.is_some() | self.qp.send.state.hazards.awaits_fence() {
            self.check_fence(&wqe);
            if let Some(step) = self.sabotage(&wqe) {
                return step;
            }
        }
        let (opcode, send) = (wqe.control.opcode(), &self.qp.send.state);
        if wqe.control.flags().contains(SendFlags::FENCE)
            && send.next.offset == 0
            && send.fetches_in_flight != 0
        {
            return Ok(Some(Stop::Stalled));
        }
        let carried = match opcode {
            Opcode::UMR if !self.qp.context.fast_registration() => {
                return self.run_watched(&wqe, &mut scratch.pieces, &mut scratch.table);
            }
            Opcode::NOP | Opcode::UMR => {
                return self.run_local(&wqe, &mut scratch.pieces, &mut scratch.table);
            }
            _ if wqe.service == Service::REG_UMR => false,
            Opcode::SEND | Opcode::SEND_IMMEDIATE => true,
            Opcode::SET_PSV | Opcode::MMO => {
                return self.run_offload(&wqe, &mut scratch.pieces, &mut scratch.table);
            }
            Opcode::WRITE | Opcode::WRITE_IMMEDIATE => !wqe.service.is_datagram(),
            Opcode::SEND_INVALIDATE | Opcode::READ => wqe.service.is_reliable(),
            _ => opcode.is_atomic() && wqe.service.is_reliable() && self.core.caps.general.atomic(),
        };
        if !carried {
            Err(WqeFault::Opcode(opcode).into())
        } else if wqe.service.is_datagram() {
            self.send_datagram(&wqe, &mut scratch.pieces)
        } else if wqe.service == Service::DCI
            && let Some(stop) = self.aim(&wqe, &mut scratch.pieces)?
        {
            Ok(Some(stop))
        } else {
            self.transmit(&wqe, &mut scratch.pieces)
        }
    }

    /// An unsignalled, unfenced UMR overtakes packets in flight, so that registering the next
    /// request's memory does not wait for the last request.
    #[inline(never)]
    pub(super) fn run_local(
        &mut self,
        wqe: &Wqe<'_>,
        pieces: &mut Pieces,
        table: &mut Vec<u8>,
    ) -> Step {
        let waits = wqe
            .control
            .flags()
            .intersects(SendFlags::SIGNALLED | SendFlags::SMALL_FENCE | SendFlags::FENCE);
        if waits && self.qp.send.state.in_flight != 0 {
            return Ok(Some(Stop::Stalled));
        }
        if wqe.control.opcode() == Opcode::UMR && self.qp.send.state.rewound == 0 {
            let umr = Umr::parse(
                Mkey(wqe.control.immediate()),
                wqe.body,
                self.qp.number,
                &self.qp.context,
            )?;
            self.core.keys.rewrite(&umr, pieces, table)?;
        }
        self.finish_here(wqe, 0);
        Ok(None)
    }

    /// Ends a WQE that needs no reply.
    #[inline(always)]
    pub(super) fn finish_here(&mut self, wqe: &Wqe<'_>, length: usize) {
        if wqe.control.flags().contains(SendFlags::SIGNALLED) {
            self.qp.complete_send(
                wqe.control.index(),
                wqe.control.opcode(),
                length,
                &mut self.core.reports,
            );
        }
        let send = &mut self.qp.send.state;
        send.pass(wqe.blocks);
        if send.in_flight == 0 {
            send.oldest = send.next.wqe;
        }
    }

    #[inline(always)]
    fn transmit(&mut self, wqe: &Wqe<'_>, pieces: &mut Pieces) -> Step {
        let (opcode, next) = (wqe.control.opcode(), self.qp.send.state.next);
        let message = wqe.message()?;
        let limit =
            if opcode.is_atomic() { ATOMIC_BYTES } else { 1 << self.qp.context.log_max_message() };
        if message.length > limit || opcode.is_atomic() && message.length != limit {
            return Err(Fault::TooLong { length: message.length, limit });
        }
        let packet = Packet {
            opcode,
            service: wqe.service,
            first: next.offset == 0,
            opening: self.qp.send.state.in_flight == 0,
            shared_queue: wqe.shared_queue(),
            solicited: wqe.control.flags().contains(SendFlags::SOLICITED),
            to: self.qp.context.remote_qpn(),
            from: self.qp.number,
            sequence: next.sequence,
            remaining: message.length.checked_sub(next.offset).ok_or(WqeFault::Truncated)?,
            immediate: wqe.control.immediate(),
            key: message.remote.key(),
            address: message.remote.address().wrapping_add(next.offset),
            ..Packet::default()
        }
        .moving(Manner::Carrying);
        if self.qp.remote.is_some() {
            return self.send_on_wire(wqe, message, packet, pieces);
        }
        let access = self.qp.access(packet.local_need());
        if next.offset == 0 && message.length > MAX_PAYLOAD {
            message.local.check(message.length, &self.core.keys, access)?;
        }
        // A read's memory is found now too, so that it is paged in before the reply comes.
        message.local.locate(next.offset, packet.length, &self.core.keys, access, pieces)?;

        let route = match wqe.service {
            Service::XRC => self.route_xrc(packet.shared_queue)?,
            _ => self.neighbours.route(self.qp, self.core)?,
        };
        let in_flight = self.qp.send.state.in_flight;
        let index = match route {
            Some(index) => index,
            None if in_flight != 0 => return Ok(Some(Stop::Stalled)),
            None if wqe.service.is_reliable() => return Ok(Some(Stop::Unreachable)),
            None => {
                self.finish_here(wqe, message.length);
                return Ok(None);
            }
        };
        if self.core.capture.is_some() {
            return self.send_mirrored(index, wqe, message.operands, packet, pieces);
        }
        if opcode.is_plain_copy()
            && in_flight == 0
            && wqe.service != Service::XRC
            && let Some(step) = self.try_direct(index, wqe, message, packet, pieces)
        {
            return step;
        }
        if opcode.is_plain_copy() && in_flight != 0 && self.waits_to_go_direct(index, packet) {
            return Ok(Some(Stop::Stalled));
        }
        if packet.remaining >= MIN_SPLIT
            && matches!(wqe.service, Service::RC | Service::DCI)
            && let Some(step) = self.split(index, wqe, message, packet, pieces)
        {
            return step;
        }
        self.send_carrying(index, wqe, message.operands, packet, pieces)
    }

    /// Sends `packet` with `pieces`, or with `operands` if it fetches.
    #[inline(always)]
    pub(super) fn send_carrying(
        &mut self,
        index: usize,
        wqe: &Wqe<'_>,
        operands: &[u8],
        packet: Packet,
        pieces: &mut Pieces,
    ) -> Step {
        if packet.opcode.fetches() {
            pieces.clear();
            pieces.push(Piece::of(operands));
        }
        self.send_packet(index, wqe, packet, pieces)
    }

    /// The neighbour that has the shared queue, or else the one whose target will refuse it. Replies
    /// come in order only on one link, so there is none while another's are awaited.
    #[inline(never)]
    fn route_xrc(&mut self, shared_queue: u32) -> Result<Option<usize>, Fault> {
        let last = self.qp.send.state.route;
        let (path, to) = (self.qp.context.path(), self.qp.context.remote_qpn());
        let gid = path.global().then(|| path.remote_gid());
        let mut route = self.neighbours.owner(self.qp, self.core, to, path.remote_lid(), gid)?;
        if let Some(target) = route {
            let lookout = &mut self.core.lookouts.shared_queues;
            let holder =
                self.neighbours.holder(self.qp, lookout, shared_queue, &self.core.member)?;
            let same_card =
                |&index: &usize| self.neighbours[index].device == self.neighbours[target].device;
            route = holder.filter(same_card).or(route);
        }
        let send = &mut self.qp.send.state;
        let new = route.map(|index| (index, self.neighbours[index].peer.id()));
        send.route = if send.in_flight == 0 { new } else { last };
        last.into_iter()
            .filter(|_| new != last)
            .for_each(|(index, _)| self.neighbours.announce(index));
        Ok(route.filter(|_| send.route == new))
    }

    /// Whether a write or read should let the sends before it be answered. It cannot overtake them
    /// anyway, and can then be one plain copy where the link takes two. Were it to follow them on the
    /// link, so would all of a storage target's data.
    #[inline]
    fn waits_to_go_direct(&self, index: usize, packet: Packet) -> bool {
        let Neighbour { peer, sent, .. } = &self.neighbours[index];
        packet.remaining >= WORTH_A_WAIT
            && sent.back().is_some_and(|last| !last.packet.opcode.is_plain_copy())
            && peer.shares_memory()
    }

    /// Copies the rest of a write or read, or returns `None` if the link is to carry `packet`.
    #[inline(always)]
    fn try_direct(
        &mut self,
        index: usize,
        wqe: &Wqe<'_>,
        message: Message<'_>,
        packet: Packet,
        pieces: &mut Pieces,
    ) -> Option<Step> {
        let (offset, length) = (self.qp.send.state.next.offset, packet.remaining.min(MAX_DIRECT));
        let access = self.qp.access(packet.local_need());
        let locate = |keys: &Keys, length, pieces: &mut Pieces| match packet.is_last() {
            true => Ok(()),
            false => message.local.locate(offset, length, keys, access, pieces),
        };
        for reach in [Reach::Shared, Reach::Anywhere] {
            if !self.goes_direct(index, wqe, packet.remaining, reach) {
                continue;
            }
            let (neighbour, errand) = (&mut self.neighbours[index], Errand::of(&packet, reach));
            if locate(&self.core.keys, length, pieces).is_ok()
                && self.core.copy_direct(neighbour, self.qp, errand, pieces, None).is_ok()
            {
                return Some(Ok(self.copied(index, wqe, &message, length, reach)));
            } else if let Err(fault) = locate(&self.core.keys, packet.length, pieces) {
                return Some(Err(fault));
            }
        }
        None
    }

    #[inline(always)]
    fn goes_direct(&mut self, index: usize, wqe: &Wqe<'_>, length: usize, reach: Reach) -> bool {
        let Neighbour { peer, door, sent, pace, unresponsive, .. } = &mut self.neighbours[index];
        if reach == Reach::Shared {
            return peer.shares_memory();
        } else if !door.is_open() {
            return false;
        }
        let signs = Signs {
            waiting: (self.qp.posted_from(wqe.control.index()) / wqe.blocks).into(),
            peer_polls: || peer.attention().is_covered(),
            unconsumed: || self.core.reports.unconsumed(self.qp.send.cq),
            now: Instant::now,
        };
        *unresponsive || sent.is_empty() && pace.prefers_direct(length, signs)
    }

    #[inline(always)]
    fn copied(
        &mut self,
        index: usize,
        wqe: &Wqe<'_>,
        message: &Message<'_>,
        length: usize,
        reach: Reach,
    ) -> Option<Stop> {
        let send = &mut self.qp.send.state;
        send.retry.succeeded();
        send.next.offset += length;
        self.neighbours[index].count(&self.core.member, wqe.control.opcode(), length);
        if send.next.offset < message.length {
            return Some(Stop::Yielded);
        }
        self.finish_here(wqe, message.length);
        let neighbour = &mut self.neighbours[index];
        if reach == Reach::Anywhere {
            let signalled = wqe.control.flags().contains(SendFlags::SIGNALLED);
            neighbour.pace.copied(length, signalled, Instant::now);
        }
        // A program that now spins on its memory would keep the peer from answering for a time slice.
        self.core.should_yield |= wqe.control.opcode() == Opcode::WRITE
            && self.core.member.shares_processor_with(&neighbour.peer);
        None
    }

    /// Sends `packet` with `pieces` as its payload.
    #[inline(always)]
    pub(super) fn send_packet(
        &mut self,
        index: usize,
        wqe: &Wqe<'_>,
        packet: Packet,
        pieces: &Pieces,
    ) -> Step {
        let carried = pieces.bytes();
        let neighbour = &mut self.neighbours[index];
        let Some(room) =
            neighbour.outbound(&self.core.member)?.reserve(&self.core.member, carried)?
        else {
            return Ok(Some(Stop::Blocked(index)));
        };
        pieces.gather(room).map_err(Fault::LocalMemory)?;

        let sent = self.qp.send.state.launch(wqe, packet, 1);
        neighbour.pace.sent(packet.length, packet.opcode.is_plain_copy());
        neighbour.count(&self.core.member, packet.opcode, packet.length);
        let large = sent.is_part_of_large() && !packet.brings_data();
        // Last, since whatever follows a store to the peer's line may have to wait for it.
        neighbour.send(packet.encode(), sent);
        if large {
            self.count_large(index, wqe, packet.length, packet.remaining - packet.length);
        }
        Ok(None)
    }
}

impl Sending {
    /// Moves past a packet that takes this many sequence numbers, and awaits its reply.
    #[inline(always)]
    pub(super) fn launch(&mut self, wqe: &Wqe<'_>, packet: Packet, numbers: u32) -> Sent {
        let signalled = wqe.control.flags().contains(SendFlags::SIGNALLED);
        let sent = Sent {
            packet,
            attempt: self.attempt,
            position: self.next,
            blocks: wqe.blocks,
            signalled,
        };
        self.in_flight += 1;
        self.fetches_in_flight += u32::from(packet.opcode.fetches());
        self.next.sequence = self.next.sequence.wrapping_add(numbers);
        self.next.offset += packet.length;
        if packet.is_last() {
            self.pass(wqe.blocks);
        }
        sent
    }

    #[inline]
    fn pass(&mut self, blocks: u16) {
        (self.next.wqe, self.next.offset) = (self.next.wqe.wrapping_add(blocks), 0);
        (self.rewound, self.landing) = (self.rewound.saturating_sub(blocks), Landing::Unasked);
    }
}
