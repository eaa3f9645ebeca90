//! The receiving end of XRC.
//!
//! A request names a shared receive queue, and is carried out in that queue's process and protection
//! domain. The target queue pair may be another member's, so it is known by its notice. What the
//! responder must remember meanwhile it keeps in a stand-in queue pair for each sender.

use umlx5_fabric::Arrival;
use umlx5_hw::cq::Syndrome;
use umlx5_hw::qp::{QpContext, QpState, Service};
use umlx5_hw::{QpAlarm, Qpn};

use super::direct::QpNotice;
use super::explain::Request;
use super::packet::{Packet, Verdict};
use super::paging::{Paging, Side};
use super::responder::{self, Responder, Via};
use crate::Fault;
use crate::engine::Engine;
use crate::qp::{Blame, Qp};

impl Engine {
    /// Returns `None` to leave the packet for later.
    pub(super) fn answer_xrc(
        &mut self,
        index: usize,
        packet: &Packet,
        arrival: &Arrival,
        lenient: bool,
    ) -> Option<Verdict> {
        let notice = self.core.lookouts.queue_pair_anywhere(packet.to);
        let target =
            notice.filter(|target| target.is_connected_to(packet.from) && target.xrcd != 0);
        let gaps = &mut self.neighbours[index].gaps;
        // The notice may be back in a moment. What follows must then still wait for this one's turn.
        let Some(target) = target.filter(|_| packet.opening || !gaps.contains(&packet.from)) else {
            gaps.insert(packet.from);
            return Some(Verdict::Dropped);
        };
        gaps.remove(&packet.from);
        let stand_in = self.neighbours[index].stand_ins.remove(&packet.from);
        let Some(mut qp) = self.stand_in(stand_in, &target, packet) else {
            let (alarm, fault) =
                (QpAlarm::InvalidRequest, Fault::NoSharedQueue(packet.shared_queue));
            self.explain(
                packet.to,
                Some(Blame::Alarm(alarm)),
                Some(Request::arrived(packet)),
                &fault,
            );
            return Some(self.refuse_xrc(packet.to, alarm, fault));
        };
        let verdict = match packet.opening || qp.receive.state.sequence == packet.sequence {
            true => self.carry_out_xrc(index, &mut qp, packet, arrival, lenient),
            false => Some(Verdict::Dropped),
        };
        // It is needed only in mid-message, or to drop what follows a packet that was not taken.
        if verdict != Some(Verdict::Done) || !packet.is_last() {
            self.neighbours[index].stand_ins.insert(packet.from, qp);
        }
        verdict
    }

    fn carry_out_xrc(
        &mut self,
        index: usize,
        qp: &mut Qp,
        packet: &Packet,
        arrival: &Arrival,
        lenient: bool,
    ) -> Option<Verdict> {
        qp.receive.state.sequence = packet.sequence;
        if self.core.srqs.get(packet.shared_queue)?.paging.is_waiting() {
            return None;
        }
        let (neighbours, via) = (&mut self.neighbours, Via::Link(index, arrival));
        let responder = Responder { qp, core: &mut self.core, neighbours, packet, via };
        let fault = match responder.respond(&mut self.scratch, lenient) {
            Ok(verdict) => return verdict,
            Err(fault) => fault,
        };
        let (paging, events) = (
            &mut self.core.srqs.get_mut(packet.shared_queue)?.paging,
            &mut self.core.reports.events,
        );
        let fault =
            paging.absorb(fault, Qpn(packet.shared_queue), Side::SharedQueue, events).err()?;
        *paging = Paging::Idle;
        let blame = responder::blame(&fault);
        self.explain(packet.to, Some(blame), Some(Request::arrived(packet)), &fault);
        responder::abandon_receive(qp, &fault, &mut self.core.reports);
        let alarm = if let Blame::Alarm(alarm) = blame { alarm } else { QpAlarm::InvalidRequest };
        Some(self.refuse_xrc(packet.to, alarm, fault))
    }

    /// Only a target of this member's own can be put in error from here. The sender fails either way.
    fn refuse_xrc(&mut self, target: Qpn, alarm: QpAlarm, fault: Fault) -> Verdict {
        let nak = fault.nak();
        if self.qps.get(target.0).is_some() {
            self.fail_explained(target, Blame::Alarm(alarm), fault);
        }
        Verdict::Refused(nak)
    }

    /// The stand-in for `packet`, which goes on from the `last` one, if the target may use the queue.
    fn stand_in(
        &mut self,
        last: Option<Box<Qp>>,
        target: &QpNotice,
        packet: &Packet,
    ) -> Option<Box<Qp>> {
        let mut sequence = packet.sequence;
        match last {
            Some(last)
                if last.receive.srq == Some(packet.shared_queue)
                    && self.core.srqs.get(packet.shared_queue).is_some() =>
            {
                return Some(last);
            }
            Some(last) => {
                sequence = last.receive.state.sequence;
                self.dismiss(last);
            }
            None => {}
        }
        let srq = self
            .core
            .srqs
            .get(packet.shared_queue)
            .filter(|srq| srq.context.xrcd() == target.xrcd)?;
        let context = QpContext::new()
            .with_state(QpState::READY_TO_SEND)
            .with_service(Service::XRC)
            .with_pd(srq.context.pd())
            .with_user_index(srq.context.user_index())
            .with_remote_rights(target.rights)
            .with_min_rnr_timer(target.min_rnr_timer);
        let mut qp = Qp::without_rings(packet.to, context, (srq, packet.shared_queue), srq.cq?);
        qp.receive.state.sequence = sequence;
        Some(Box::new(qp))
    }

    /// Gives back the WQE that a message which will never end had claimed.
    pub(crate) fn dismiss(&mut self, mut stand_in: Box<Qp>) {
        if stand_in.receive.srq.is_some_and(|number| self.core.srqs.get(number).is_some()) {
            stand_in.fail_claimed_receive(Syndrome::FLUSHED, &mut self.core.reports);
        }
    }
}
