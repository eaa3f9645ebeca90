//! What a requester does with the replies to its packets: complete, go back, or fail.
//!
//! A link answers in order, so completions are in order too. After a setback the queue pair starts a
//! new attempt from that packet; the responder drops what followed it, and those replies are ignored.

use std::time::{Duration, Instant};

use umlx5_fabric::Payload;
use umlx5_hw::Qpn;
use umlx5_hw::qp::Service;

use super::packet::{Manner, Packet, Verdict};
use super::retry::Setback;
use super::split::{Landing, MIN_SPLIT};
use crate::Fault;
use crate::engine::{Engine, Scratch};
use crate::key::Keys;
use crate::memory::{payload_of, read_payload};
use crate::qp::{Blame, Position, Qp};

/// A packet whose reply has not been collected.
#[derive(Clone, Copy)]
pub(crate) struct Sent {
    pub(super) packet: Packet,
    pub(super) attempt: u64,
    pub(super) position: Position,
    pub(super) blocks: u16,
    pub(super) signalled: bool,
}

impl Sent {
    /// No queue pair is ever in this attempt while it can send.
    pub(super) const SETTLED: u64 = u64::MAX;

    /// For a packet whose fate is nobody's concern.
    #[inline]
    pub(super) fn unawaited(packet: Packet) -> Self {
        Self {
            packet,
            attempt: Self::SETTLED,
            position: Position::default(),
            blocks: 0,
            signalled: false,
        }
    }

    #[inline]
    pub(super) fn is_part_of_large(&self) -> bool {
        self.position.offset + self.packet.remaining >= MIN_SPLIT
    }

    /// How long a responder may need for it, at 4 GB/s.
    pub(crate) fn copying_time(&self) -> Duration {
        Duration::from_nanos(self.packet.length as u64 / 4)
    }

    /// Sets the scratch pieces to this packet's part of the requester's memory.
    pub(super) fn locate(&self, qp: &Qp, keys: &Keys, scratch: &mut Scratch) -> Result<(), Fault> {
        let message = scratch.wqe.fetch_send(qp, self.position.wqe)?.message()?;
        let (skip, length) = (self.position.offset, self.packet.length);
        if message.length != skip + self.packet.remaining {
            return Err(crate::WqeFault::Truncated.into());
        }
        message.local.locate(
            skip,
            length,
            keys,
            qp.access(self.packet.local_need()),
            &mut scratch.pieces,
        )
    }
}

impl Engine {
    /// Acts on the replies that a neighbour is known to have given, and returns how many there were.
    #[inline]
    pub(crate) fn collect(&mut self, index: usize) -> usize {
        let mut count = 0;
        while let Some((sent, verdict)) = self.neighbours[index].next_reply() {
            if self.is_awaited(&sent) {
                if self.core.capture.is_some() {
                    self.record_reply(index, &sent, Verdict::decode(verdict));
                }
                match Verdict::decode(verdict) {
                    Verdict::Done if sent.packet.brings_data() => {
                        self.land(&sent, self.neighbours[index].reply_payload());
                        if sent.is_part_of_large() {
                            self.neighbours[index].count_fetched(sent.packet.length);
                        }
                    }
                    Verdict::Done if sent.packet.manner == Manner::Asking => {
                        self.note_landing(&sent, self.neighbours[index].reply_payload())
                    }
                    Verdict::Declined => {
                        self.neighbours[index].trials.declined();
                        self.set_back(sent.packet.from, sent.position, Setback::Declined);
                    }
                    Verdict::Done => self.acknowledged(&sent),
                    _ if sent.packet.service == Service::UC => self.acknowledged(&sent),
                    Verdict::Dropped | Verdict::Rescued => self.lost(&sent),
                    Verdict::NotReady(code) => {
                        self.set_back(sent.packet.from, sent.position, Setback::NotReady(code))
                    }
                    Verdict::Refused(syndrome) => self.fail_sent(&sent, Fault::Refused(syndrome)),
                }
            }
            self.neighbours[index].release(sent.packet.brings_data());
            count += 1;
        }
        count
    }

    /// Collects what the peer of `qpn` has answered so far.
    pub(crate) fn collect_for(&mut self, qpn: Qpn) {
        if let Some(index) = self.qps.get(qpn.0).and_then(|qp| self.neighbours.known_route(qp)) {
            self.neighbours[index].refresh();
            self.exchange_replies(index);
        }
    }

    #[inline]
    pub(super) fn is_awaited(&self, sent: &Sent) -> bool {
        self.qps.get(sent.packet.from.0).is_some_and(|qp| qp.send.state.attempt == sent.attempt)
    }

    #[cold]
    fn record_reply(&mut self, index: usize, sent: &Sent, verdict: Verdict) {
        let neighbour = &self.neighbours[index];
        let has_data = verdict == Verdict::Done && sent.packet.brings_data();
        let data = if has_data { neighbour.reply_payload() } else { payload_of(&[]) };
        if let Some(qp) = self.qps.get_mut(sent.packet.from.0) {
            self.core.mirror_reply(qp, neighbour.device, &sent.packet, verdict, data);
        }
    }

    fn land(&mut self, sent: &Sent, payload: Payload) {
        let scatters =
            self.qps.get(sent.packet.from.0).is_some_and(|qp| qp.context.scatter_replies() != 0);
        if scatters && self.scatter_reply(sent, payload).is_some() {
            return;
        }
        match self.land_part(sent, payload) {
            Ok(()) => self.acknowledged(sent),
            Err(fault) => self.fail_sent(sent, fault),
        }
    }

    /// Puts what `sent` has fetched into the requester's memory.
    pub(super) fn land_part(&mut self, sent: &Sent, payload: Payload) -> Result<(), Fault> {
        let qp =
            self.qps.get_mut(sent.packet.from.0).filter(|_| payload.length == sent.packet.length);
        let qp = qp.ok_or(Fault::BadPacket)?;
        sent.locate(qp, &self.core.keys, &mut self.scratch)?;
        let written = self.scratch.pieces.write(payload);
        qp.report_bad_requests(&mut self.scratch.pieces, &mut self.core.reports);
        written.map_err(Fault::LocalMemory)
    }

    fn note_landing(&mut self, sent: &Sent, payload: Payload) {
        let piece = read_payload(payload);
        // The link may have taken the message over while the question was out.
        if let Some(qp) = self.qps.get_mut(sent.packet.from.0)
            && qp.send.state.next.wqe == sent.position.wqe
        {
            qp.send.state.landing = piece.map_or(Landing::Scattered, Landing::At);
        }
        self.acknowledged(sent);
    }

    pub(super) fn fail_sent(&mut self, sent: &Sent, fault: Fault) {
        self.fail(sent.packet.from, Blame::Send(sent.position.wqe), fault);
    }

    #[inline]
    pub(super) fn acknowledged(&mut self, sent: &Sent) {
        let (packet, wqe) = (&sent.packet, sent.position.wqe);
        let Some(qp) = self.qps.get_mut(packet.from.0) else { return };
        if packet.is_last() && sent.signalled {
            let length = sent.position.offset + packet.remaining;
            qp.complete_send(wqe, packet.opcode, length, &mut self.core.reports);
        }
        let send = &mut qp.send.state;
        send.retry.succeeded();
        send.in_flight -= 1;
        send.fetches_in_flight -= u32::from(packet.opcode.fetches());
        send.oldest = match (send.in_flight, packet.is_last()) {
            (0, _) => send.next.wqe,
            (_, true) => wqe.wrapping_add(sent.blocks),
            (_, false) => wqe,
        };
        if send.stalled && (send.in_flight == 0 || packet.opcode.fetches()) {
            (send.stalled, send.queued) = (false, true);
            self.runnable.push_back(packet.from);
        }
    }

    /// Treats a packet as a wire would that had lost it.
    pub(crate) fn lost(&mut self, sent: &Sent) {
        match sent.packet.service {
            _ if !self.is_awaited(sent) => {}
            Service::UC => self.acknowledged(sent),
            _ => self.set_back(sent.packet.from, sent.position, Setback::Unanswered),
        }
    }

    /// Rewinds a send queue to `position`, to go on from there after a wait.
    #[cold]
    pub(super) fn set_back(&mut self, qpn: Qpn, position: Position, setback: Setback) {
        let attempt = self.next_attempt();
        self.ground(qpn);
        let Some(qp) = self.qps.get_mut(qpn.0) else { return };
        let send = &mut qp.send.state;
        send.rewound = send.rewound.wrapping_add(send.next.wqe.wrapping_sub(position.wqe));
        (send.next, send.oldest, send.attempt) = (position, position.wqe, attempt);
        (send.in_flight, send.fetches_in_flight, send.stalled) = (0, 0, false);
        send.landing = Landing::Unasked;
        send.mirror.rewind();
        if setback == Setback::Unanswered {
            send.route = None;
        }
        if send.retry.suffer(setback, &qp.context, Instant::now()).is_err() {
            let fault = if setback == Setback::Lost { Fault::Unanswered } else { Fault::NotReady };
            let peer = qp.context.remote_qpn();
            self.fail(qpn, Blame::Send(position.wqe), fault(peer));
        } else if let Some(deadline) = send.retry.deadline() {
            self.timers.insert((deadline, qpn));
            self.wants_thread = true;
        } else if !send.retry.is_waiting() && !std::mem::replace(&mut send.queued, true) {
            self.runnable.push_back(qpn);
        }
    }

    /// Ends the waits that have run out by `now`.
    pub(crate) fn expire_timers(&mut self, now: Instant) {
        while let Some(&(deadline, qpn)) = self.timers.first().filter(|timer| timer.0 <= now) {
            self.timers.remove(&(deadline, qpn));
            let Some(qp) = self.qps.get_mut(qpn.0) else { continue };
            if qp.send.state.retry.expire(&qp.context).is_err() {
                let (wqe, peer) = (qp.send.state.next.wqe, qp.context.remote_qpn());
                self.fail(qpn, Blame::Send(wqe), Fault::Unanswered(peer));
            } else {
                self.run_send_queue(qpn);
            }
        }
    }
}
