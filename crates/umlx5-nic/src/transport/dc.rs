//! Dynamically connected transport.
//!
//! An initiator is connected to one target at a time. It takes the address from each request into its
//! own context, waits for all replies before it turns to another, and is otherwise a reliable
//! connected queue pair. A target is a queue pair with no rings, which serves every sender in turn.
//! What it must remember of one between packets it keeps in a stand-in, as [`super::xrc`] does.

use umlx5_fabric::Arrival;
use umlx5_hw::cq::Syndrome;
use umlx5_hw::dc::DctContext;
use umlx5_hw::qp::Service;
use umlx5_hw::wqe::{AddressVector, Opcode};
use umlx5_hw::{Event, Qpn};

use super::direct::QpNotice;
use super::explain::Request;
use super::packet::{Manner, Packet, Verdict};
use super::paging::{Paging, Side};
use super::requester::{Requester, Step, Stop};
use super::responder::{self, Responder, Via};
use super::wqe::Wqe;
use crate::Fault;
use crate::engine::Engine;
use crate::memory::Pieces;
use crate::qp::Qp;

/// A packet has no room for the access key, so the initiator compares it with the target's notice. If
/// it is wrong, it sends this in place of the request, for the target to count and refuse.
const WRONG_KEY: Opcode = Opcode::NOP;

/// What a target has besides a queue pair's state.
pub(crate) struct Target {
    pub(crate) context: DctContext,
    /// The next wrong key raises an event.
    pub(crate) armed: bool,
}

impl Requester<'_> {
    /// Connects an initiator to the target of `wqe`, unless it has to stop.
    #[inline(never)]
    pub(super) fn aim(&mut self, wqe: &Wqe<'_>, pieces: &mut Pieces) -> Step {
        let (to, context) = (wqe.address_vector()?, &self.qp.context);
        // Ethernet has no other kind of address, so software does not say.
        let (path, global) = (context.path(), to.global() || self.core.port.is_ethernet());
        let is_same = (context.remote_qpn(), context.access_key()) == (to.qpn(), to.access_key())
            && (path.remote_lid(), path.global()) == (to.remote_lid(), global)
            && (!global || path.remote_gid() == to.remote_gid());
        match is_same && self.neighbours.known_route(self.qp).is_some() {
            true => Ok(None),
            false => self.turn_to(&to.with_global(global), wqe, pieces),
        }
    }

    #[inline(never)]
    fn turn_to(&mut self, to: &AddressVector, wqe: &Wqe<'_>, pieces: &mut Pieces) -> Step {
        if self.qp.send.state.in_flight != 0 {
            return Ok(Some(Stop::Stalled));
        } else if to.global() && self.core.is_far(to.remote_gid()) {
            return Err(Fault::DynamicAcrossHosts);
        }
        let context = self.qp.context.with_remote_qpn(to.qpn()).with_access_key(to.access_key());
        let path = context.path().with_remote_lid(to.remote_lid()).with_global(to.global());
        self.qp.context = context.with_path(path.with_remote_gid(to.remote_gid()));
        self.qp.send.state.route = None;
        let Some(index) = self.neighbours.route(self.qp, self.core)? else {
            return Ok(Some(Stop::Unreachable));
        };
        let posting =
            self.core.lookouts.queue_pairs.read(self.neighbours[index].peer.id(), to.qpn().0);
        match posting.and_then(|posting| QpNotice::decode(posting.notice).target_key()) {
            Some(key) if key == to.access_key() => Ok(None),
            Some(_) => self.own_up(index, wqe, pieces),
            None => Ok(Some(Stop::Unreachable)),
        }
    }

    #[cold]
    fn own_up(&mut self, index: usize, wqe: &Wqe<'_>, pieces: &mut Pieces) -> Step {
        let packet = Packet {
            opcode: WRONG_KEY,
            service: Service::DCI,
            opening: true,
            manner: Manner::Asking,
            to: self.qp.context.remote_qpn(),
            from: self.qp.number,
            ..Packet::default()
        };
        self.qp.send.state.route = None;
        pieces.clear();
        let stop = self.send_packet(index, wqe, packet, pieces)?;
        self.neighbours.announce(index);
        Ok(stop.or(Some(Stop::Stalled)))
    }
}

/// Exchanges what the two know of a sender. All senders wait for pages together.
fn trade(target: &mut Qp, stand_in: &mut Qp) {
    stand_in.receive.state.paging = target.receive.state.paging;
    std::mem::swap(&mut target.receive.state, &mut stand_in.receive.state);
}

impl Engine {
    /// Returns `None` to leave the packet for later.
    #[inline(never)]
    pub(super) fn answer_dc(
        &mut self,
        index: usize,
        packet: &Packet,
        arrival: &Arrival,
        lenient: bool,
    ) -> Option<Verdict> {
        let stand_ins = &mut self.neighbours[index].stand_ins;
        let mut stand_in = if stand_ins.is_empty() { None } else { stand_ins.remove(&packet.from) };
        stand_in
            .take_if(|last| last.number != packet.to)
            .into_iter()
            .for_each(|last| self.dismiss(last));
        let Some(qp) =
            self.qps.get_mut(packet.to.0).filter(|qp| qp.target.is_some() && qp.can_receive())
        else {
            stand_in.into_iter().for_each(|stand_in| self.dismiss(stand_in));
            return Some(Verdict::Dropped);
        };
        let mut in_turn = true;
        if let Some(last) = &mut stand_in {
            in_turn = packet.opening || last.receive.state.sequence == packet.sequence;
            trade(qp, last);
        }
        let verdict = match in_turn {
            true => self.carry_out_dc(index, packet, arrival, lenient),
            false => Some(Verdict::Dropped),
        };
        // It is needed only in mid-message, or to drop what follows a packet that was not taken.
        if verdict != Some(Verdict::Done) || !packet.is_last() {
            let qp = self.qps.get_mut(packet.to.0)?;
            let mut stand_in = stand_in.unwrap_or_else(|| Box::new(qp.twin()));
            trade(qp, &mut stand_in);
            self.neighbours[index].stand_ins.insert(packet.from, stand_in);
        }
        verdict
    }

    /// A request that is refused fails its initiator, and the target goes on.
    #[inline(always)]
    fn carry_out_dc(
        &mut self,
        index: usize,
        packet: &Packet,
        arrival: &Arrival,
        lenient: bool,
    ) -> Option<Verdict> {
        let qp = self.qps.get_mut(packet.to.0)?;
        qp.receive.state.sequence = packet.sequence;
        if packet.opcode == WRONG_KEY {
            return Some(self.count_violation(packet.to));
        } else if qp.receive.state.paging.is_waiting() {
            return None;
        }
        let (neighbours, via) = (&mut self.neighbours, Via::Link(index, arrival));
        let responder = Responder { qp, core: &mut self.core, neighbours, packet, via };
        let fault = match responder.respond(&mut self.scratch, lenient) {
            Ok(verdict) => return verdict,
            Err(fault) => fault,
        };
        let (paging, reports) = (&mut qp.receive.state.paging, &mut self.core.reports);
        let fault = paging.absorb(fault, packet.to, Side::Responder, &mut reports.events).err()?;
        *paging = Paging::Idle;
        responder::abandon_receive(qp, &fault, reports);
        self.explain(packet.to, None, Some(Request::arrived(packet)), &fault);
        Some(Verdict::Refused(fault.nak()))
    }

    #[cold]
    fn count_violation(&mut self, number: Qpn) -> Verdict {
        if let Some(target) = self.qps.get_mut(number.0).and_then(|qp| qp.target.as_mut()) {
            target.context =
                target.context.with_violations(target.context.violations().wrapping_add(1));
            if std::mem::take(&mut target.armed) {
                self.core.reports.events.push(Event::KeyViolation(number));
            }
        }
        self.explain(number, None, None, &Fault::AccessKey);
        Verdict::Refused(Syndrome::REMOTE_ACCESS)
    }
}
