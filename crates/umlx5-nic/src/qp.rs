//! A queue pair's state, and how it ends in error.
//!
//! The card keeps no copy of posted work. It holds positions in the rings, and reads a WQE again
//! whenever it needs it, as silicon does.

use std::sync::Arc;

use umlx5_fabric::MemberId;
use umlx5_hw::cq::{Cqe, CqeKind, Syndrome};
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{QpContext, QpState, RECEIVE_RECORD, SEND_RECORD};
use umlx5_hw::wqe::{self, BLOCK, ControlSegment, Opcode};
use umlx5_hw::{Dma, Event, QpAlarm, Qpn};

use crate::Fault;
use crate::cq::{CqSlot, Reports};
use crate::engine::Engine;
use crate::key::Access;
use crate::transport::{Landing, Paging, Retry};

pub(crate) struct Qp {
    pub(crate) number: Qpn,
    /// As commands have set it. Its sequence numbers are the first ones of the connection.
    pub(crate) context: QpContext,
    record: Dma,
    pub(crate) send: SendQueue,
    pub(crate) receive: ReceiveQueue,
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
    /// Software has said that it posted, since work was last found unannounced.
    pub(crate) announced: bool,
    /// The neighbour that has the peer queue pair, as last looked up.
    pub(crate) route: Option<(usize, MemberId)>,
    pub(crate) landing: Landing,
    pub(crate) retry: Retry,
    pub(crate) paging: Paging,
}

pub(crate) struct ReceiveQueue {
    pub(crate) ring: Dma,
    pub(crate) cq: CqSlot,
    pub(crate) state: Receiving,
}

/// What a reset clears of a receive queue.
#[derive(Default)]
pub(crate) struct Receiving {
    pub(crate) next: u16,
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
            send: SendQueue {
                ring: rings.part(receive, send),
                cq: cqs[0],
                state: Sending::default(),
            },
            receive: ReceiveQueue {
                ring: rings.part(0, receive),
                cq: cqs[1],
                state: Receiving::default(),
            },
        }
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

    /// Reports the success of the signalled WQE at `wqe`.
    #[inline]
    pub(crate) fn complete_send(
        &self,
        wqe: u16,
        opcode: Opcode,
        length: usize,
        reports: &mut Reports,
    ) {
        let cqe = self.cqe(CqeKind::REQUEST, wqe).with_opcode(opcode).with_length(length);
        reports.complete(self.send.cq, cqe, false);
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
        let cqe = self.cqe(CqeKind::RECEIVE_ERROR, self.receive.state.next).with_syndrome(syndrome);
        self.receive.state.next = self.receive.state.next.wrapping_add(1);
        reports.complete(self.receive.cq, cqe, true);
    }

    /// Completes everything posted, signalled or not, as flushed.
    pub(crate) fn flush(&mut self, reports: &mut Reports) {
        while self.posted_from(self.send.state.oldest) != 0 {
            self.fail_oldest_send(Syndrome::FLUSHED, reports);
        }
        while self.has_receive() {
            self.fail_next_receive(Syndrome::FLUSHED, reports);
        }
    }
}

impl Engine {
    /// Puts a queue pair in the error state, and reports `fault` through `blame`.
    #[cold]
    pub(crate) fn fail(&mut self, qpn: Qpn, blame: Blame, fault: Fault) {
        self.halt(qpn, QpState::ERROR);
        let Some(qp) = self.qps.get_mut(qpn.0) else { return };
        let reports = &mut self.core.reports;
        let syndrome = fault.syndrome();
        let alarm = if let Blame::Alarm(alarm) = blame { Some(alarm) } else { None };
        reports.events.push(Event::QpFailed { qpn, alarm, cause: Arc::new(fault) });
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

    /// Moves a queue pair to a state in which it carries nothing. Once this returns no peer writes
    /// through it, and replies to its packets are ignored.
    pub(crate) fn halt(&mut self, qpn: Qpn, state: QpState) {
        self.hide(qpn);
        let Some(qp) = self.qps.get_mut(qpn.0) else { return };
        qp.context = qp.context.with_state(state);
        if let Some(deadline) = qp.send.state.retry.deadline() {
            self.timers.remove(&(deadline, qpn));
        }
        let Sending { oldest, next, queued, .. } = qp.send.state;
        qp.send.state = Sending { queued, ..Sending::default() };
        if state == QpState::ERROR {
            (qp.send.state.oldest, qp.send.state.next) = (oldest, next);
            self.watch.suspect(qpn);
        } else {
            qp.receive.state = Receiving::default();
        }
    }

    /// Takes down the notice that lets the peer use this queue pair unaided.
    pub(crate) fn hide(&self, qpn: Qpn) {
        if self.qps.withdraw(qpn.0) {
            self.core.member.shut_out(|claim| claim.queue_pair == qpn.0);
        }
    }
}
