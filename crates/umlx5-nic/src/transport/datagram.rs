//! Unreliable datagrams, to one queue pair or to a multicast group.
//!
//! A send completes once its packet is on the link. A wire would lose a datagram rather than wait, but
//! here the receiver may merely have lost its processor. So a full link holds the sender up, and a
//! missing buffer the link, for a short while first.

use umlx5_fabric::{Arrival, Direction, Payload};
use umlx5_hw::cq::CqeKind;
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{MTU, Service};
use umlx5_hw::wqe::{AddressVector, Grh, Opcode, SendFlags};
use umlx5_hw::{Mkey, Qpn};
use zerocopy::IntoBytes;

use super::packet::{Packet, Verdict};
use super::paging::Side;
use super::replies::Sent;
use super::requester::{Requester, Step, Stop};
use super::wqe::Wqe;
use crate::engine::Engine;
use crate::memory::{Piece, Pieces, read_payload};
use crate::qp::Blame;
use crate::{Fault, model};

/// In a work request, a Q_Key with this bit stands for the queue pair's own.
const OWN_QKEY: u32 = 1 << 31;
const FIRST_MULTICAST_LID: u16 = 0xc000;
/// In a datagram's `address`, beside its service level: its payload starts with a [`Grh`].
const GLOBAL: usize = 1 << 8;

/// Picks the share of queue pair 1 that gets a management datagram for the port with this LID.
pub type Steering = Box<dyn Fn(u16, &[u8]) -> Option<Qpn> + Send + Sync>;

impl Requester<'_> {
    #[inline]
    pub(super) fn send_datagram(&mut self, wqe: &Wqe<'_>, pieces: &mut Pieces) -> Step {
        let (message, address) = (wqe.message()?, wqe.address_vector()?);
        if message.length > MTU {
            return Err(Fault::TooLong { length: message.length, limit: MTU });
        }
        let access = self.qp.access(Rights::LOCAL_READ);
        message.local.locate(0, message.length, &self.core.keys, access, pieces)?;
        let is_management = self.qp.context.service() == Service::QP1;
        let own_qkey = address.qkey() & OWN_QKEY != 0;
        let packet = Packet {
            opcode: wqe.control.opcode(),
            service: Service::UD,
            solicited: wqe.control.flags().contains(SendFlags::SOLICITED),
            to: match address.qpn() {
                Qpn::MANAGEMENT => self.steer(&address, pieces)?,
                qpn => qpn,
            },
            from: if is_management { Qpn::MANAGEMENT } else { self.qp.number },
            remaining: message.length,
            immediate: wqe.control.immediate(),
            key: Mkey(if own_qkey { self.qp.context.qkey() } else { address.qkey() }),
            address: usize::from(address.service_level())
                | if address.global() { GLOBAL } else { 0 },
            ..Packet::default()
        };
        let grh;
        if address.global() {
            grh = Grh::for_datagram(&address, self.core.port.gid(), packet.opcode, message.length);
            pieces.prepend(Piece::of(grh.as_bytes()));
        }
        let stop = if address.remote_lid() >= FIRST_MULTICAST_LID {
            let wanted = address.global() && packet.to == Qpn::ANY;
            let listeners =
                if wanted { self.neighbours.listeners(&self.core.member)? } else { Vec::new() };
            self.send_to(&listeners, packet, pieces)?
        } else {
            let gid = address.global().then(|| address.remote_gid());
            let index =
                self.neighbours.owner(self.qp, self.core, packet.to, address.remote_lid(), gid)?;
            self.send_to(index.as_slice(), packet, pieces)?
        };
        if stop.is_none() {
            self.finish_here(wqe, message.length);
        }
        Ok(stop)
    }

    #[cold]
    fn steer(&self, address: &AddressVector, pieces: &Pieces) -> Result<Qpn, Fault> {
        let mut datagram = vec![0; pieces.bytes()];
        pieces.read(&mut datagram).map_err(Fault::LocalMemory)?;
        let steered =
            self.core.steering.as_ref().and_then(|steer| steer(address.remote_lid(), &datagram));
        let is_management = self.qp.context.service() == Service::QP1;
        Ok(steered.unwrap_or(if is_management { self.qp.number } else { Qpn::MANAGEMENT }))
    }

    /// Sends the datagram to all of these neighbours, or stops before any has it.
    #[inline(always)]
    fn send_to(&mut self, indices: &[usize], packet: Packet, pieces: &Pieces) -> Step {
        let (member, length) = (&self.core.member, pieces.bytes());
        for &index in indices {
            let neighbour = &mut self.neighbours[index];
            let has_room = neighbour.outbound(member)?.reserve(member, length)?.is_some();
            if neighbour.deaf || has_room && neighbour.has_answered {
                continue;
            }
            // A link that has not been taken up would end with this process, and the datagram with it.
            if neighbour.sent.is_empty()
                && neighbour.outbound(member)?.reserve(member, 0)?.is_some()
            {
                neighbour.send(Packet::default().encode(), Sent::unawaited(Packet::default()));
                self.neighbours.announce(index);
            }
            return Ok(Some(Stop::Blocked(index)));
        }
        for &index in indices {
            let neighbour = &mut self.neighbours[index];
            let Some(room) = neighbour.outbound(member)?.reserve(member, length)? else { continue };
            pieces.gather(room).map_err(Fault::LocalMemory)?;
            member.commons().count(neighbour.device, Direction::Write, 1, length);
            neighbour.pace.sent(length, false);
            neighbour.send(packet.encode(), Sent::unawaited(packet));
            self.neighbours.announce(index);
        }
        Ok(None)
    }
}

impl Engine {
    /// Returns `None` to leave the datagram for later.
    #[inline]
    pub(super) fn receive_datagram(
        &mut self,
        index: usize,
        packet: &Packet,
        arrival: &Arrival,
    ) -> Option<Verdict> {
        let source_lid = model::lid(self.neighbours[index].device);
        if packet.to != Qpn::ANY {
            return self
                .deliver(packet.to, source_lid, packet, arrival.payload)
                .then_some(Verdict::Done);
        }
        let head =
            Payload { length: arrival.payload.length.min(size_of::<Grh>()), ..arrival.payload };
        let members = read_payload::<Grh>(head).and_then(|grh| self.groups.get(&grh.destination()));
        let mut members = members.cloned().unwrap_or_default();
        members.retain(|&qpn| {
            qpn != packet.from
                || self.qps.get(qpn.0).is_some_and(|qp| !qp.context.blocks_own_multicast())
        });
        // All get it at one go, since none must get it twice.
        for &qpn in &members {
            let qp = self.qps.get_mut(qpn.0)?;
            if qp.can_receive()
                && qp.claim_receive(&mut self.core).is_none()
                && qp.is_worth_waiting_for(&mut self.core)
            {
                return None;
            }
        }
        for &qpn in &members {
            if !self.deliver(qpn, source_lid, packet, arrival.payload) && members.len() == 1 {
                return None;
            }
        }
        Some(Verdict::Done)
    }

    /// Lands a datagram or drops it. Returns `false` if it is worth another try.
    #[inline]
    fn deliver(&mut self, qpn: Qpn, source_lid: u16, packet: &Packet, payload: Payload) -> bool {
        let Some(qp) = self.qps.get_mut(qpn.0) else { return true };
        let global = packet.address & GLOBAL != 0;
        let skipped = if global { 0 } else { size_of::<Grh>() };
        if !(qp.can_receive()
            && qp.context.service().is_datagram()
            && qp.context.qkey() == packet.key.0)
        {
            return true;
        } else if qp.receive.state.paging.is_waiting() {
            return false;
        }
        let Some((segments, access)) = qp.claim_receive(&mut self.core) else {
            return !qp.is_worth_waiting_for(&mut self.core);
        };
        let (list, pieces) = (self.scratch.wqe.fetch_receive(&segments), &mut self.scratch.pieces);
        let (length, room) = (skipped + payload.length, list.bytes());
        let landed = match length <= room {
            true => list.locate(skipped, payload.length, &self.core.keys, access, pieces),
            false => Err(Fault::ShortReceive { length, room }),
        };
        if let Err(fault) = landed.and_then(|()| pieces.write(payload).map_err(Fault::LocalMemory))
        {
            let (paging, events) = (&mut qp.receive.state.paging, &mut self.core.reports.events);
            let Err(fault) = paging.absorb(fault, qpn, Side::Responder, events) else {
                return false;
            };
            self.fail(qpn, Blame::Receive, fault);
            return true;
        }
        let kind =
            if packet.opcode == Opcode::SEND { CqeKind::SEND } else { CqeKind::SEND_IMMEDIATE };
        let cqe = qp.receive_cqe(kind, length, packet.immediate, packet.from, source_lid);
        let cqe = cqe.with_service_level(packet.address.to_le_bytes()[0]).with_global(global);
        self.core.reports.complete(qp.receive.cq, cqe, packet.solicited);
        true
    }
}
