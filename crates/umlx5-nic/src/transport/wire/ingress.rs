//! Packets as they come off the wire: checking each, and finding whose it is.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use umlx5_fabric::{Arrival, Direction, Roster, WIRE};
use umlx5_hw::qp::{MTU, Service};
use umlx5_hw::wqe::Grh;
use umlx5_hw::{Mkey, Qpn};
use umlx5_wire::frame::{Frame, MAX_HEADERS, Operation};
use umlx5_wire::roce::{self, Envelope, ICRC};
use zerocopy::IntoBytes;

use super::super::datagram::GLOBAL;
use super::super::packet::{Packet, RELAYED};
use super::super::replies::Sent;
use crate::engine::{Engine, Runner};
use crate::memory::{Piece, Pieces, payload_of};
use crate::roce::Received;

/// How many system calls one turn makes at most.
const TURN: usize = 8;
/// How long unreliable packets that find no buffer may hold up all the others.
const PATIENCE: Duration = Duration::from_millis(3);

/// The last packets received, and how far they have been dealt with.
#[derive(Default)]
pub(super) struct Inbox {
    bytes: Vec<u8>,
    received: Option<Received>,
    taken: usize,
    /// When a packet was first left for later, since the socket was last empty.
    held_since: Option<Instant>,
}

impl Engine {
    /// Returns how many packets it dealt with.
    pub(super) fn receive_from_wire(&mut self, runner: Runner) -> usize {
        let Some(wire) = &mut self.core.wire else { return 0 };
        let (mut inbox, mut count) = (std::mem::take(&mut wire.inbox), 0);
        inbox.bytes.resize(1 << 16, 0);
        for _ in 0..TURN {
            if inbox.received.is_none() {
                let received = self
                    .core
                    .wire
                    .as_mut()
                    .and_then(|wire| wire.outlet.medium.receive(&mut inbox.bytes));
                (inbox.received, inbox.taken) = (received, 0);
                inbox.held_since = inbox.held_since.filter(|_| received.is_some());
            }
            // A program that waits for this completion should not wait for one more system call.
            if !self.empty_inbox(&mut inbox, &mut count)
                || runner == Runner::Poller && self.core.reports.completed
            {
                break;
            }
        }
        self.core.wire.iter_mut().for_each(|wire| wire.inbox = std::mem::take(&mut inbox));
        count
    }

    /// Whether a packet has been left for later.
    pub(crate) fn holds_packets(&self) -> bool {
        self.core.wire.as_ref().is_some_and(|wire| wire.inbox.received.is_some())
    }

    /// Returns whether there were packets, and none has been left for later.
    fn empty_inbox(&mut self, inbox: &mut Inbox, count: &mut usize) -> bool {
        let Some(Received { source, length, packet_size }) = inbox.received else { return false };
        self.core.warm_wire();
        let local = roce::address_of(self.core.port.gid());
        let mut envelope = Envelope::new(source, local);
        if length == 0 {
            self.core.member.commons().count_dropped();
        }
        for bytes in inbox.bytes[inbox.taken..length].chunks(packet_size.max(1)) {
            let mut packet = envelope.open(bytes);
            if packet
                .is_some_and(|packet| !self.take_packet(source.ip(), packet, None, *count != 0))
            {
                let is_reliable =
                    |packet| Frame::parse(packet).is_ok_and(|it| it.0.service == Service::RC);
                if packet.take().is_some_and(is_reliable)
                    || inbox.held_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE
                {
                    return false;
                }
            }
            self.core.capture.as_ref().inspect(|capture| capture.record(&envelope, bytes));
            match packet {
                Some(_) => self.core.member.commons().count(WIRE, Direction::Read, 1, bytes.len()),
                None => self.core.member.commons().count_dropped(),
            }
            // Packets that were sent together count up.
            envelope.identification = envelope.identification.wrapping_add(1);
            (inbox.taken, *count) = (inbox.taken + bytes.len(), *count + 1);
        }
        inbox.received = None;
        true
    }

    /// Takes a packet that another member has passed on. Returns `false` to leave it for later.
    pub(in super::super) fn take_relayed(
        &mut self,
        relay: &Packet,
        arrival: &Arrival,
        lenient: bool,
    ) -> bool {
        let mut bytes = vec![0; arrival.payload.length];
        self.scratch.pieces.clear();
        self.scratch.pieces.push(Piece::in_link(arrival.payload));
        let read = self.scratch.pieces.read(&mut bytes).ok().and(bytes.split_first_chunk());
        let taken = read.is_none_or(|(gid, packet)| {
            self.take_packet(roce::address_of(*gid), packet, Some(relay.to), lenient)
        });
        self.core.warm_wire();
        taken
    }

    /// `addressee` is the queue pair that whoever passed it on meant it for.
    fn take_packet(
        &mut self,
        source: IpAddr,
        packet: &[u8],
        addressee: Option<Qpn>,
        lenient: bool,
    ) -> bool {
        let parsed = Frame::parse(packet).ok().filter(|(_, payload)| payload.len() <= MTU);
        let taken = parsed.and_then(|(frame, payload)| {
            let to = match addressee.unwrap_or(frame.to) {
                Qpn::MANAGEMENT => self.steer_from_wire(payload),
                qpn => qpn,
            };
            match self.qps.get(to.0) {
                Some(_) if frame.service == Service::UD => {
                    self.take_datagram(to, source, &frame, payload, packet.len())
                }
                Some(qp) => {
                    let from_peer = qp
                        .remote
                        .as_ref()
                        .is_some_and(|remote| remote.destination.address == source);
                    (from_peer
                        && to == frame.to
                        && qp.can_receive()
                        && qp.context.service() == frame.service)
                        .then_some(())?;
                    match frame.operation {
                        Operation::Request(opcode) => {
                            Some(self.take_request(&frame, opcode, payload, lenient))
                        }
                        _ => self.was_sent(&frame).then(|| {
                            self.take_response(&frame, payload);
                            true
                        }),
                    }
                }
                // Only one that has still to be steered is passed on twice.
                None if addressee.is_none() || addressee != Some(to) => {
                    self.relay(to, source, packet).map(|()| true)
                }
                None => None,
            }
        });
        taken.unwrap_or_else(|| {
            self.core.member.commons().count_dropped();
            true
        })
    }

    /// A member with no share of queue pair 1 cannot tell, and leaves that to one that has.
    fn steer_from_wire(&self, datagram: &[u8]) -> Qpn {
        let steered = || self.core.steering.as_ref()?(0, datagram);
        self.management.map_or(Qpn::MANAGEMENT, |own| steered().unwrap_or(own))
    }

    fn take_datagram(
        &mut self,
        to: Qpn,
        source: IpAddr,
        frame: &Frame,
        payload: &[u8],
        length: usize,
    ) -> Option<bool> {
        let Operation::Request(opcode) = frame.operation else { return None };
        let envelope =
            Envelope::new(SocketAddr::new(source, 0), roce::address_of(self.core.port.gid()));
        let mut bytes = [0; size_of::<Grh>() + MTU];
        let (grh, body) = bytes[..size_of::<Grh>() + payload.len()].split_at_mut(size_of::<Grh>());
        grh.copy_from_slice(envelope.grh(length + ICRC).as_bytes());
        body.copy_from_slice(payload);
        let packet = Packet {
            opcode,
            solicited: frame.solicited,
            from: frame.datagram.from(),
            immediate: u32::from_be_bytes(frame.immediate),
            key: Mkey(frame.datagram.qkey()),
            address: GLOBAL,
            ..Packet::default()
        };
        let landed =
            self.deliver(to, 0, &packet, payload_of(&bytes[..size_of::<Grh>() + payload.len()]));
        landed.map_or(Some(false), |landed| landed.then_some(true))
    }

    /// Passes a packet on to the member that has queue pair `to`. A full link loses it, so that a
    /// member that is stopped holds nobody else up.
    fn relay(&mut self, to: Qpn, source: IpAddr, packet: &[u8]) -> Option<()> {
        let member = &self.core.member;
        let index = match to {
            Qpn::MANAGEMENT => {
                *self.neighbours.enrolled(Roster::Management, member).ok()?.first()?
            }
            _ => self
                .neighbours
                .holder_of(&mut self.core.lookouts.queue_pairs, to.0, None, member)
                .ok()??,
        };
        let (neighbour, gid, mut pieces) =
            (&mut self.neighbours[index], roce::gid_of(source), Pieces::default());
        (neighbour.peer.id() != member.id() && packet.len() <= MAX_HEADERS + MTU).then_some(())?;
        [&gid[..], packet].into_iter().for_each(|bytes| pieces.push(Piece::of(bytes)));
        pieces
            .gather(neighbour.outbound(member).ok()?.reserve(member, pieces.bytes()).ok()??)
            .ok()?;
        let relay = Packet { service: RELAYED, to, ..Packet::default() };
        neighbour.send(relay.encode(), Sent::unawaited(relay));
        self.neighbours.announce(index);
        Some(())
    }
}
