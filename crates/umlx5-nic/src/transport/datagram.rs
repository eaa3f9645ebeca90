//! Unreliable datagrams, to one queue pair or to a multicast group.
//!
//! A send completes once its packet is on the link. A wire would lose a datagram rather than wait, but
//! here the receiver may merely have lost its processor. So a full link holds the sender up, and a
//! missing buffer the link, for a short while first.

use std::net::SocketAddr;

use umlx5_fabric::{Arrival, Direction, Payload, Roster};
use umlx5_hw::command::{Command, ObjectIn};
use umlx5_hw::cq::CqeKind;
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{QpState, Service};
use umlx5_hw::wqe::{AddressVector, Grh, Opcode, SendFlags};
use umlx5_hw::{Mkey, Qpn};
use umlx5_wire::mad;
use umlx5_wire::roce::{self, Envelope};
use zerocopy::{FromBytes, IntoBytes};

use super::packet::{Packet, Verdict};
use super::paging::Side;
use super::replies::Sent;
use super::requester::{Requester, Step, Stop};
use super::wqe::Wqe;
use crate::Fault;
use crate::engine::Engine;
use crate::memory::{Piece, Pieces, read_payload};
use crate::qp::Blame;

/// In a work request, a Q_Key with this bit stands for the queue pair's own.
const OWN_QKEY: u32 = 1 << 31;
const FIRST_MULTICAST_LID: u16 = 0xc000;
/// In a datagram's `address`, beside its service level: its payload starts with a [`Grh`].
pub(super) const GLOBAL: usize = 1 << 8;

/// Picks the share of queue pair 1 that gets a management datagram for the port with this LID.
pub type Steering = Box<dyn Fn(u16, &[u8]) -> Option<Qpn> + Send + Sync>;

impl Requester<'_> {
    #[inline]
    pub(super) fn send_datagram(&mut self, wqe: &Wqe<'_>, pieces: &mut Pieces) -> Step {
        let (message, address, port) = (wqe.message()?, wqe.address_vector()?, &self.core.port);
        let (length, limit) = (message.length, 128 << port.mtu());
        if length > limit {
            return Err(Fault::TooLong { length, limit });
        }
        let access = self.qp.access(Rights::LOCAL_READ);
        message.local.locate(0, length, &self.core.keys, access, pieces)?;
        let is_management = self.qp.context.service() == Service::QP1;
        let own_qkey = address.qkey() & OWN_QKEY != 0;
        // Ethernet has no other kind of address, so software does not say.
        let gid = (address.global() || port.is_ethernet()).then(|| address.remote_gid());
        let packet = Packet {
            opcode: wqe.control.opcode(),
            service: Service::UD,
            first: true,
            solicited: wqe.control.flags().contains(SendFlags::SOLICITED),
            to: address.qpn(),
            from: if is_management { Qpn::MANAGEMENT } else { self.qp.number },
            remaining: length,
            length,
            immediate: wqe.control.immediate(),
            key: Mkey(if own_qkey { self.qp.context.qkey() } else { address.qkey() }),
            address: usize::from(address.service_level()) | if gid.is_some() { GLOBAL } else { 0 },
            ..Packet::default()
        };
        let stop = match gid {
            Some(gid) if self.core.is_far(gid) => self.emit_datagram(&address, &packet, pieces)?,
            _ => self.send_nearby(&address, gid, packet, pieces)?,
        };
        if stop.is_none() {
            if self.core.capture.is_some() && !gid.is_some_and(|gid| self.core.is_far(gid)) {
                message.local.locate(0, length, &self.core.keys, access, pieces)?;
                let card = address.remote_lid().wrapping_sub(1).to_le_bytes()[0];
                self.core.mirror_request(self.qp, card, &packet, &[], pieces);
            }
            self.finish_here(wqe, length);
        }
        Ok(stop)
    }

    /// Sends a datagram within the fabric.
    #[inline(always)]
    fn send_nearby(
        &mut self,
        address: &AddressVector,
        gid: Option<[u8; 16]>,
        mut packet: Packet,
        pieces: &mut Pieces,
    ) -> Step {
        if packet.to == Qpn::MANAGEMENT {
            packet.to = self.steer(address, pieces)?;
        }
        let (grh, mut to_group) =
            (gid.map(|_| self.grh(address, &packet)), address.remote_lid() >= FIRST_MULTICAST_LID);
        if let Some(grh) = &grh {
            pieces.prepend(Piece::of(grh.as_bytes()));
            if self.core.port.is_ethernet() {
                to_group = roce::address_of(address.remote_gid()).is_multicast();
            }
        }
        if !to_group {
            let last = self.qp.send.state.route;
            let index =
                self.neighbours.owner(self.qp, self.core, packet.to, address.remote_lid(), gid)?;
            // Only the last route is announced when the send queue stops.
            if let Some((earlier, _)) = last.filter(|_| last != self.qp.send.state.route) {
                self.neighbours.announce(earlier);
            }
            match index {
                Some(index)
                    if self.neighbours[index].has_answered
                        && self.put(index, packet, pieces)? =>
                {
                    Ok(None)
                }
                _ => self.send_to(index.as_slice(), packet, pieces),
            }
        } else if gid.is_some() && packet.to == Qpn::ANY {
            let listeners = self.neighbours.enrolled(Roster::Multicast, &self.core.member)?;
            self.send_to(&listeners, packet, pieces)
        } else {
            Ok(None)
        }
    }

    /// What the receiver's buffer is to start with.
    fn grh(&self, address: &AddressVector, packet: &Packet) -> Grh {
        let own = self.core.port.gid();
        let grh = Grh::for_datagram(address, own, packet.opcode, packet.length);
        if !self.core.port.is_ethernet() {
            return grh;
        }
        let ends = Envelope::new(
            SocketAddr::new(roce::address_of(own), 0),
            roce::address_of(address.remote_gid()),
        );
        let (traffic_class, hop_limit) = (address.traffic_class(), address.hop_limit());
        Envelope { traffic_class, hop_limit, ..ends }.grh(grh.payload_length())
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
    #[inline(never)]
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
            self.put(index, packet, pieces)?;
            self.neighbours.announce(index);
        }
        Ok(None)
    }

    /// Puts the datagram on a neighbour's link, and returns whether that had room.
    #[inline(always)]
    fn put(&mut self, index: usize, packet: Packet, pieces: &Pieces) -> Result<bool, Fault> {
        let (member, neighbour, length) =
            (&self.core.member, &mut self.neighbours[index], pieces.bytes());
        let Some(room) = neighbour.outbound(member)?.reserve(member, length)? else {
            return Ok(false);
        };
        pieces.gather(room).map_err(Fault::LocalMemory)?;
        member.commons().count(neighbour.device, Direction::Write, 1, length);
        neighbour.pace.sent(length, false);
        neighbour.send(packet.encode(), Sent::unawaited(packet));
        Ok(true)
    }
}

impl Engine {
    /// Whether the command `input` would destroy a queue pair whose datagrams are held up by a link.
    /// A card would have sent those already, and a link holds them only for a short while.
    pub(crate) fn would_strand_datagrams(&mut self, input: &[u8]) -> bool {
        ObjectIn::read_from_prefix(input).is_ok_and(|(head, _)| {
            head.command() == Command::DESTROY_QP
                && self.qps.get(head.number()).is_some_and(|qp| {
                    qp.context.service() == Service::UD
                        && qp.context.state() == QpState::READY_TO_SEND
                        && qp.send.state.queued
                })
        })
    }

    /// Returns `None` to leave the datagram for later.
    #[inline]
    pub(super) fn receive_datagram(
        &mut self,
        index: usize,
        packet: &Packet,
        arrival: &Arrival,
    ) -> Option<Verdict> {
        let source_lid = self.core.lid_of(&self.neighbours[index]);
        if packet.to != Qpn::ANY {
            return self
                .deliver(packet.to, source_lid, packet, arrival.payload)
                .map(|_| Verdict::Done);
        }
        let head =
            Payload { length: arrival.payload.length.min(size_of::<Grh>()), ..arrival.payload };
        let members =
            read_payload::<Grh>(head).and_then(|grh| self.groups.get(&roce::gids_of(&grh)[1]));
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
            if self.deliver(qpn, source_lid, packet, arrival.payload).is_none()
                && members.len() == 1
            {
                return None;
            }
        }
        Some(Verdict::Done)
    }

    /// Returns whether a datagram has landed, or `None` if it is worth another try.
    #[inline]
    pub(super) fn deliver(
        &mut self,
        qpn: Qpn,
        source_lid: u16,
        packet: &Packet,
        payload: Payload,
    ) -> Option<bool> {
        let Some(qp) = self.qps.get_mut(qpn.0) else { return Some(false) };
        let global = packet.address & GLOBAL != 0;
        let skipped = if global { 0 } else { size_of::<Grh>() };
        // Anybody can send to queue pair 1, which must outlast whatever that is.
        let is_oversized = qp.context.service() == Service::QP1
            && skipped + payload.length > size_of::<Grh>() + mad::SIZE;
        if is_oversized
            || !(qp.can_receive()
                && qp.context.service().is_datagram()
                && qp.context.qkey() == packet.key.0)
        {
            return Some(false);
        } else if qp.receive.state.paging.is_waiting() {
            return None;
        }
        let Some((segments, access)) = qp.claim_receive(&mut self.core) else {
            return (!qp.is_worth_waiting_for(&mut self.core)).then_some(false);
        };
        let (list, pieces) = (self.scratch.wqe.fetch_receive(&segments), &mut self.scratch.pieces);
        let (length, room) = (skipped + payload.length, list.bytes());
        let landed = match length <= room {
            true => list.locate(skipped, payload.length, &self.core.keys, access, pieces),
            false => Err(Fault::ShortReceive { length, room }),
        };
        let landed = landed.and_then(|()| pieces.write(payload).map_err(Fault::LocalMemory));
        self.core.reports.report_bad_fields(pieces, qp.receive.cq);
        if let Err(fault) = landed {
            let (paging, events) = (&mut qp.receive.state.paging, &mut self.core.reports.events);
            let Err(fault) = paging.absorb(fault, qpn, Side::Responder, events) else {
                return None;
            };
            self.fail(qpn, Blame::Receive, fault);
            return Some(false);
        }
        let kind =
            if packet.opcode == Opcode::SEND { CqeKind::SEND } else { CqeKind::SEND_IMMEDIATE };
        let cqe = qp.receive_cqe(kind, length, packet.immediate, packet.from, source_lid);
        // The two fields share their bits.
        let cqe = match self.core.port.is_ethernet() {
            true => {
                cqe.with_ip_kind(1 + u8::from(roce::address_of(self.core.port.gid()).is_ipv4()))
            }
            false => cqe.with_service_level(packet.address.to_le_bytes()[0]),
        }
        .with_global(global);
        self.core.reports.complete(qp.receive.cq, cqe, packet.solicited);
        Some(true)
    }
}
