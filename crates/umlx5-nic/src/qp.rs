//! A queue pair's state, and how it ends in error.
//!
//! The card keeps no copy of posted work. It holds positions in the rings, and reads a WQE again
//! whenever it needs it, as silicon does.

use std::sync::Arc;

use umlx5_fabric::MemberId;
use umlx5_hw::cq::{Cqe, CqeKind, Syndrome};
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{QpContext, QpState, RECEIVE_RECORD, ReceiveKind, SEND_RECORD, Service};
use umlx5_hw::wqe::{self, BLOCK, ControlSegment, Opcode};
use umlx5_hw::{Dma, Event, QpAlarm, Qpn};

use crate::Fault;
use crate::cq::{CqSlot, Reports};
use crate::engine::{Core, Engine};
use crate::key::Access;
use crate::srq::Srq;
use crate::transport::{
    Hazards, Landing, Mirror, Paging, QpNotice, Remote, Retry, Sabotage, Target,
};

pub(crate) struct Qp {
    pub(crate) number: Qpn,
    /// As commands have set it. Its sequence numbers are the first ones of the connection.
    pub(crate) context: QpContext,
    record: Dma,
    pub(crate) send: SendQueue,
    pub(crate) receive: ReceiveQueue,
    /// Set if its peer is across the wire.
    pub(crate) remote: Option<Box<Remote>>,
    /// Set if it is a DC target, which the commands on queue pairs do not know.
    pub(crate) target: Option<Box<Target>>,
    /// It carries out `MMO`.
    pub(crate) copies_memory: bool,
}

/// A place in the stream of packets that a send queue makes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position {
    pub(crate) wqe: u16,
    /// The bytes of that WQE's message that come before.
    pub(crate) offset: usize,
    pub(crate) sequence: u32,
}

pub(crate) struct SendQueue {
    pub(crate) ring: Dma,
    pub(crate) cq: CqSlot,
    pub(crate) state: Sending,
}

/// What a reset clears of a send queue.
#[derive(Default)]
pub(crate) struct Sending {
    /// The first WQE that has not completed.
    pub(crate) oldest: u16,
    pub(crate) next: Position,
    /// How many blocks from `next` on have been started before. UMRs among them are not run again.
    pub(crate) rewound: u16,
    /// Replies count only if their packet was sent in this attempt. It is unique in the engine.
    pub(crate) attempt: u64,
    pub(crate) in_flight: u32,
    pub(crate) fetches_in_flight: u32,
    /// It waits for its own packets to be answered.
    pub(crate) stalled: bool,
    /// It is on a list that will run it.
    pub(crate) queued: bool,
    /// The end of the present drain is to raise an event.
    pub(crate) reports_drain: bool,
    /// Software has said that it posted, since work was last found unannounced.
    pub(crate) announced: bool,
    /// The neighbour that has the peer queue pair, as last looked up.
    pub(crate) route: Option<(usize, MemberId)>,
    pub(crate) landing: Landing,
    pub(crate) mirror: Mirror,
    pub(crate) retry: Retry,
    pub(crate) hazards: Hazards,
    pub(crate) sabotage: Sabotage,
    pub(crate) paging: Paging,
}

pub(crate) struct ReceiveQueue {
    pub(crate) ring: Dma,
    /// The shared queue that stands in for the ring.
    pub(crate) srq: Option<u32>,
    pub(crate) cq: CqSlot,
    pub(crate) state: Receiving,
}

/// What a reset clears of a receive queue.
#[derive(Default)]
pub(crate) struct Receiving {
    pub(crate) next: u16,
    /// The WQE of a shared queue that the present message has.
    pub(crate) claimed: Option<u16>,
    /// The round in which an unreliable message first found no WQE, if none has found one since.
    starved: Option<u32>,
    pub(crate) sequence: u32,
    /// The length of the message that has begun to land, or zero.
    pub(crate) arriving: usize,
    pub(crate) established: bool,
    pub(crate) paging: Paging,
}

/// What carries the error when a queue pair fails.
#[derive(Clone, Copy)]
pub(crate) enum Blame {
    /// The send WQE with this index.
    Send(u16),
    /// The next receive WQE.
    Receive,
    Alarm(QpAlarm),
}

impl Qp {
    pub(crate) fn new(
        number: Qpn,
        context: QpContext,
        rings: &Dma,
        record: Dma,
        cqs: [CqSlot; 2],
    ) -> Self {
        let (receive, send) = (context.receive_ring_bytes(), context.send_ring_bytes());
        Self {
            number,
            context,
            record,
            remote: None,
            target: None,
            copies_memory: false,
            send: SendQueue {
                ring: rings.part(receive, send),
                cq: cqs[0],
                state: Sending::default(),
            },
            receive: ReceiveQueue {
                ring: rings.part(0, receive),
                srq: (context.receive_kind() == ReceiveKind::SHARED).then(|| context.srq()),
                cq: cqs[1],
                state: Receiving::default(),
            },
        }
    }

    /// One that only receives, through a shared queue with this number.
    pub(crate) fn without_rings(
        number: Qpn,
        context: QpContext,
        (srq, srq_number): (&Srq, u32),
        cq: CqSlot,
    ) -> Self {
        let context = context
            .with_no_send_queue(true)
            .with_receive_kind(ReceiveKind::SHARED)
            .with_srq(srq_number);
        Self::new(number, context, &srq.ring, srq.record.part(0, 0), [cq; 2])
    }

    /// Another like one that has no rings, with nothing under way.
    pub(crate) fn twin(&self) -> Self {
        let (record, cqs) = (self.record.part(0, 0), [self.receive.cq; 2]);
        Self::new(self.number, self.context, &self.receive.ring, record, cqs)
    }

    #[inline]
    pub(crate) fn can_receive(&self) -> bool {
        !matches!(self.context.state(), QpState::RESET | QpState::INIT | QpState::ERROR)
    }

    /// Whether an unreliable message that finds no WQE should wait: briefly, for a program that has
    /// yet to see the completions of those before it, as it then posts more.
    pub(crate) fn is_worth_waiting_for(&mut self, core: &mut Core) -> bool {
        const ROUNDS: u32 = 5;
        let waited = self.receive.state.starved.map(|since| core.rounds.wrapping_sub(since));
        if waited.is_none() && core.reports.unconsumed(self.receive.cq) != 0 {
            self.receive.state.starved = Some(core.rounds);
            return true;
        }
        waited.is_some_and(|rounds| rounds < ROUNDS)
    }

    #[inline]
    pub(crate) fn access(&self, need: Rights) -> Access {
        Access { pd: self.context.pd(), qpn: self.number, need }
    }

    /// The blocks that software has posted from `wqe` on.
    #[inline]
    pub(crate) fn posted_from(&self, wqe: u16) -> u16 {
        match self.send.ring.length() {
            0 => 0,
            _ => self.record.counter(SEND_RECORD).wrapping_sub(wqe),
        }
    }

    #[inline]
    pub(crate) fn has_receive(&self) -> bool {
        self.receive.ring.length() != 0
            && self.record.counter(RECEIVE_RECORD) != self.receive.state.next
    }

    /// Whether software has posted work that nothing is going to start.
    pub(crate) fn has_unannounced_work(&self) -> bool {
        let send = &self.send.state;
        match self.context.state() {
            QpState::ERROR => self.posted_from(send.oldest) != 0 || self.has_receive(),
            QpState::SEND_ERROR => self.posted_from(send.oldest) != 0,
            QpState::READY_TO_SEND => {
                let waiting = send.queued
                    || send.stalled
                    || send.retry.is_waiting()
                    || send.paging.is_waiting();
                !waiting && self.posted_from(send.next.wqe) != 0
            }
            _ => false,
        }
    }

    #[inline]
    pub(crate) fn cqe(&self, kind: CqeKind, counter: u16) -> Cqe {
        let cqe = Cqe::new().with_qpn(self.number).with_user_index(self.context.user_index());
        cqe.with_kind(kind).with_wqe_counter(counter)
    }

    /// Consumes the receive WQE that a message has landed in, and returns its completion.
    #[inline(always)]
    pub(crate) fn receive_cqe(
        &mut self,
        kind: CqeKind,
        length: usize,
        immediate: u32,
        from: Qpn,
        source_lid: u16,
    ) -> Cqe {
        self.receive.state.starved = None;
        let (counter, immediate) =
            (self.consume_receive(), if kind == CqeKind::SEND { 0 } else { immediate });
        let cqe = self.cqe(kind, counter).with_length(length).with_immediate(immediate);
        cqe.with_source_qpn(from).with_source_lid(source_lid)
    }

    /// Reports the success of the signalled WQE at `wqe`.
    #[inline(always)]
    pub(crate) fn complete_send(
        &self,
        wqe: u16,
        opcode: Opcode,
        length: usize,
        reports: &mut Reports,
    ) {
        reports.complete(self.send.cq, self.send_cqe(wqe, opcode, length), false);
    }

    #[inline(always)]
    pub(crate) fn send_cqe(&self, wqe: u16, opcode: Opcode, length: usize) -> Cqe {
        self.cqe(CqeKind::REQUEST, wqe).with_opcode(opcode).with_length(length)
    }

    fn fail_oldest_send(&mut self, syndrome: Syndrome, reports: &mut Reports) {
        let wqe = self.send.state.oldest;
        let control: ControlSegment =
            self.send.ring.read(usize::from(wqe) * BLOCK % self.send.ring.length());
        let cqe = self.cqe(CqeKind::REQUEST_ERROR, wqe).with_opcode(control.opcode());
        let blocks = wqe::blocks(control.segments()).min(self.posted_from(wqe));
        self.send.state.oldest = wqe.wrapping_add(blocks);
        reports.complete(self.send.cq, cqe.with_syndrome(syndrome), true);
    }

    fn fail_next_receive(&mut self, syndrome: Syndrome, reports: &mut Reports) {
        let counter = self.consume_receive();
        let cqe = self.cqe(CqeKind::RECEIVE_ERROR, counter).with_syndrome(syndrome);
        reports.complete(self.receive.cq, cqe, true);
    }

    pub(crate) fn fail_claimed_receive(&mut self, syndrome: Syndrome, reports: &mut Reports) {
        if self.receive.state.claimed.is_some() {
            self.fail_next_receive(syndrome, reports);
        }
    }

    /// Completes all that is posted and that its state does not carry, signalled or not, as flushed.
    pub(crate) fn flush(&mut self, reports: &mut Reports) {
        while self.posted_from(self.send.state.oldest) != 0 {
            self.fail_oldest_send(Syndrome::FLUSHED, reports);
        }
        (self.send.state.next.wqe, self.send.state.next.offset) = (self.send.state.oldest, 0);
        if self.context.state() == QpState::ERROR {
            self.fail_claimed_receive(Syndrome::FLUSHED, reports);
            while self.has_receive() {
                self.fail_next_receive(Syndrome::FLUSHED, reports);
            }
        }
    }
}

impl Engine {
    /// Puts a queue pair in the error state, and reports `fault` through `blame`.
    #[cold]
    pub(crate) fn fail(&mut self, qpn: Qpn, blame: Blame, fault: Fault) {
        self.explain(qpn, Some(blame), None, &fault);
        self.fail_explained(qpn, blame, fault);
    }

    /// As [`Self::fail`], for a caller that knows what the peer asked and has said so.
    #[cold]
    pub(crate) fn fail_explained(&mut self, qpn: Qpn, blame: Blame, fault: Fault) {
        let unreliable = self.qps.get(qpn.0).is_some_and(|qp| !qp.context.service().is_reliable());
        // Without acknowledgements, a failed send need not stop what is received.
        let sends_only = unreliable && matches!(blame, Blame::Send(_));
        let (syndrome, events) = (fault.syndrome(), &mut self.core.reports.events);
        let alarm = if let Blame::Alarm(alarm) = blame { Some(alarm) } else { None };
        events.push(Event::QpFailed { qpn, alarm, cause: Arc::new(fault) });
        self.halt(qpn, if sends_only { QpState::SEND_ERROR } else { QpState::ERROR });
        let Some(qp) = self.qps.get_mut(qpn.0) else { return };
        let reports = &mut self.core.reports;
        match blame {
            Blame::Send(wqe) => {
                qp.send.state.oldest = wqe;
                qp.fail_oldest_send(syndrome, reports);
            }
            Blame::Receive => qp.fail_next_receive(syndrome, reports),
            Blame::Alarm(_) => {}
        }
        qp.flush(reports);
    }

    /// Moves a queue pair to a state in which it sends nothing, and replies to its packets are ignored.
    /// Unless only its send queue has failed, no peer writes through it once this returns.
    pub(crate) fn halt(&mut self, qpn: Qpn, state: QpState) {
        if state != QpState::SEND_ERROR {
            self.hide(qpn);
        }
        self.flush_wire();
        self.ground(qpn);
        let Some(qp) = self.qps.get_mut(qpn.0) else { return };
        let shares = qp.receive.srq.is_some() || qp.context.xrcd() != 0;
        if shares && state == QpState::ERROR && qp.context.state() != state {
            self.core.reports.events.push(Event::LastReceive(qpn));
        }
        qp.context = qp.context.with_state(state);
        if let Some(deadline) = qp.send.state.retry.deadline() {
            self.timers.remove(&(deadline, qpn));
        }
        let Sending { oldest, next, queued, .. } = qp.send.state;
        qp.send.state = Sending { queued, ..Sending::default() };
        if state != QpState::RESET {
            (qp.send.state.oldest, qp.send.state.next) = (oldest, next);
            self.watch.suspect(qpn);
        } else {
            (qp.receive.state, qp.remote) = (Receiving::default(), None);
        }
    }

    /// Posts the notice that lets the peer use this queue pair unaided, if it can be so used.
    pub(crate) fn show(&self, qpn: Qpn) {
        if let Some(qp) = self.qps.get(qpn.0)
            && qp.can_receive()
            && qp.remote.is_none()
            && !qp.context.service().is_datagram()
            && qp.context.service() != Service::REG_UMR
            && !self.core.is_cut_off
        {
            self.qps.post(qpn.0, QpNotice::of(&qp.context).encode());
        }
    }

    /// Takes down the notice that lets the peer use this queue pair unaided.
    pub(crate) fn hide(&self, qpn: Qpn) {
        if self.qps.withdraw(qpn.0) {
            self.core.member.shut_out(|claim| claim.queue_pair == qpn.0);
        }
    }
}
