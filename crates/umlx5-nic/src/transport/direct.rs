//! Writes and reads that the requester carries out itself, in the peer's memory.
//!
//! It applies the responder's checks to the notices of the peer's queue pair and key. Whatever does
//! not plainly pass goes on the link instead, so that errors are always the responder's to raise.

#![allow(unsafe_code)]

use std::collections::HashSet;

use umlx5_fabric::{
    Arrival, Claim, Direction, Lookout, Member, MemberId, Notice, Refused, Space, Spot, Target,
};
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{QpContext, QpState, Service};
use umlx5_hw::wqe::Opcode;
use umlx5_hw::{Mkey, Pdn, Qpn};

use super::packet::{Manner, Packet, Verdict, halves, join};
use super::replies::Sent;
use crate::engine::{Core, Engine};
use crate::key::{Access, KeyNotice};
use crate::memory::{Care, Piece, Pieces};
use crate::neighbour::Neighbour;
use crate::qp::Qp;

/// What peers are told of a queue pair that can receive.
pub(crate) struct QpNotice {
    pub(super) service: Service,
    pub(super) remote_qpn: Qpn,
    pub(super) first_sequence: u32,
    pd: Pdn,
    pub(super) rights: Rights,
    pub(super) min_rnr_timer: u8,
    pub(super) xrcd: u32,
    access_key: u64,
    /// It cannot send yet, and so raises an event at its first packet.
    listens: bool,
}

impl QpNotice {
    pub(crate) fn of(context: &QpContext) -> Self {
        Self {
            service: context.service(),
            remote_qpn: context.remote_qpn(),
            first_sequence: context.receive_psn(),
            pd: context.pd(),
            rights: context.remote_rights(),
            min_rnr_timer: context.min_rnr_timer(),
            xrcd: context.xrcd(),
            access_key: context.access_key(),
            listens: context.state() == QpState::READY_TO_RECEIVE,
        }
    }

    pub(crate) fn encode(&self) -> Notice {
        let small = u32::from_le_bytes([
            self.rights.bits(),
            self.service.0,
            self.min_rnr_timer,
            self.listens.into(),
        ]);
        [
            join(self.remote_qpn.0, self.first_sequence),
            join(self.pd.0, small),
            self.xrcd.into(),
            self.access_key,
            0,
            0,
            0,
        ]
    }

    #[inline]
    pub(super) fn decode(notice: Notice) -> Self {
        let ((remote_qpn, first_sequence), (pd, small)) = (halves(notice[0]), halves(notice[1]));
        let [rights, service, min_rnr_timer, listens] = small.to_le_bytes();
        Self {
            service: Service(service),
            remote_qpn: Qpn(remote_qpn),
            first_sequence,
            pd: Pdn(pd),
            rights: Rights::from_bits_truncate(rights),
            min_rnr_timer,
            xrcd: halves(notice[2]).0,
            access_key: notice[3],
            listens: listens != 0,
        }
    }

    pub(super) fn is_connected_to(&self, qpn: Qpn) -> bool {
        self.remote_qpn == qpn
    }

    /// The access key, if this is a DC target.
    pub(super) fn target_key(&self) -> Option<u64> {
        (self.service == Service::DCT).then_some(self.access_key)
    }

    #[inline]
    fn admits(&self, ours: &Qp, need: Rights) -> bool {
        // A local right is used only at the peer's own invitation.
        let invited = (Rights::LOCAL_READ | Rights::LOCAL_WRITE).contains(need);
        match (self.service, ours.context.service()) {
            (theirs, own) if theirs == own => {
                let would_go_unnoticed =
                    self.listens && ours.send.state.next.sequence == self.first_sequence;
                self.remote_qpn == ours.number
                    && (invited
                        || self.first_sequence == ours.context.send_psn()
                            && self.rights.contains(need)
                            && !would_go_unnoticed)
            }
            (Service::DCT, Service::DCI) => {
                self.access_key == ours.context.access_key()
                    && (invited || self.rights.contains(need))
            }
            services => services == (Service::DCI, Service::DCT) && invited,
        }
    }
}

/// This card's view of the notices of all members.
pub(crate) struct Lookouts {
    pub(crate) queue_pairs: Lookout,
    pub(crate) shared_queues: Lookout,
    keys: Lookout,
}

impl Lookouts {
    pub(crate) fn new(member: &Member) -> Self {
        Self {
            queue_pairs: Lookout::new(member, Space::QueuePairs),
            shared_queues: Lookout::new(member, Space::SharedQueues),
            keys: Lookout::new(member, Space::Keys),
        }
    }

    pub(crate) fn forget(&mut self, member: MemberId) {
        self.queue_pairs.forget(member);
        self.shared_queues.forget(member);
        self.keys.forget(member);
    }

    /// The notice of a queue pair, whichever member has it.
    pub(super) fn queue_pair_anywhere(&mut self, qpn: Qpn) -> Option<QpNotice> {
        let lookout = &mut self.queue_pairs;
        let owner = lookout.last_owner_of(qpn.0).or_else(|| lookout.owner_of(qpn.0).ok()?)?;
        Some(QpNotice::decode(lookout.read(owner, qpn.0)?.notice))
    }
}

/// Which of the peer's memory a direct copy is meant for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    Anywhere,
    /// Only its segments, which need no system call.
    Shared,
}

/// A copy to or from a peer's memory.
#[derive(Clone, Copy)]
pub(super) struct Errand {
    pub(super) queue_pair: Qpn,
    /// The access that the peer's key must permit.
    pub(super) key: Mkey,
    pub(super) address: usize,
    pub(super) length: usize,
    pub(super) need: Rights,
    /// How far into that access the copy starts.
    pub(super) skip: usize,
    pub(super) reach: Reach,
}

impl Errand {
    /// What the responder would do for the rest of the message.
    #[inline]
    pub(super) fn of(packet: &Packet, reach: Reach) -> Self {
        let need = match packet.opcode {
            Opcode::READ => Rights::REMOTE_READ,
            Opcode::WRITE | Opcode::WRITE_IMMEDIATE => Rights::REMOTE_WRITE,
            _ => Rights::LOCAL_WRITE,
        };
        let Packet { to, key, address, remaining, .. } = *packet;
        Self { queue_pair: to, key, address, length: remaining, need, skip: 0, reach }
    }
}

impl Core {
    /// Copies between `pieces` and the peer's memory. If that is for an `arrival`, it copies nothing
    /// once the link has been seized.
    #[inline(always)]
    pub(super) fn copy_direct(
        &mut self,
        neighbour: &mut Neighbour,
        qp: &Qp,
        errand: Errand,
        pieces: &Pieces,
        arrival: Option<&Arrival>,
    ) -> Result<(), Refused> {
        let Errand { queue_pair, need, reach, .. } = errand;
        let direction = if need.writes() { Direction::Write } else { Direction::Read };
        let (peer, claim) =
            (&neighbour.peer, Claim { queue_pair: queue_pair.0, key: errand.key.index() });
        let qp_posting =
            self.lookouts.queue_pairs.read(peer.id(), claim.queue_pair).ok_or(Refused)?;
        let theirs = QpNotice::decode(qp_posting.notice);
        if !theirs.admits(qp, need) || pieces.is_signed() {
            return Err(Refused);
        } else if errand.length == 0 {
            return if peer.is_gone(self.member.fabric()) { Err(Refused) } else { Ok(()) };
        }
        let key_posting = self.lookouts.keys.read(peer.id(), claim.key).ok_or(Refused)?;
        let key = KeyNotice::decode(key_posting.notice);
        let access = Access { pd: theirs.pd, qpn: queue_pair, need };
        let checked = key.grant.check(errand.key, errand.address, errand.length, access);
        let offset = checked.map_err(|_| Refused)? + errand.skip;

        let plain = || pieces.as_slice().iter().all(|piece| piece.care == Care::Plain);
        let target = match key.shared {
            Some(spot) if plain() => Target::Shared(Spot { offset: spot.offset + offset, ..spot }),
            _ if reach == Reach::Anywhere => Target::Private(key.address + offset),
            _ => return Err(Refused),
        };
        let local = pieces.as_slice().iter().map(|piece| (piece.address, piece.length));
        let seized = || {
            neighbour.inbound.iter().zip(arrival).any(|(link, arrival)| link.was_seized(arrival))
        };
        let still_permitted =
            || qp_posting.still_stands() && key_posting.still_stands() && !seized();
        // SAFETY: the pieces come from a live key that permits the access, and plain ones are mapped.
        unsafe { neighbour.door.copy(peer, direction, local, target, claim, still_permitted) }
    }
}

impl Engine {
    /// Carries out the writes and reads that a stopped neighbour has left on its link.
    ///
    /// A queue pair's packets are rescued up to the first that needs the peer, such as a send.
    #[cold]
    pub(crate) fn rescue(&mut self, index: usize) {
        let neighbour = &self.neighbours[index];
        let rescuable = |sent: &Sent| sent.packet.opcode.is_plain_copy() && self.is_awaited(sent);
        if !neighbour.door.is_open()
            || neighbour.blocked.is_empty() && !neighbour.sent.iter().any(rescuable)
        {
            return;
        }
        let Some(seizure) = self.neighbours[index].seize(&self.core.member) else { return };
        self.collect(index);
        let mut held_up = HashSet::new();
        for (place, number) in (0..self.neighbours[index].sent.len()).zip(0..) {
            let sent = self.neighbours[index].sent[place];
            if !self.is_awaited(&sent) || held_up.contains(&sent.packet.from) {
                continue;
            }
            let Some(link) = &self.neighbours[index].link else { break };
            if self
                .rescue_one(index, &sent, Piece::in_link(link.payload(&seizure, number)))
                .is_err()
            {
                held_up.insert(sent.packet.from);
                continue;
            }
            let neighbour = &mut self.neighbours[index];
            neighbour
                .link
                .iter()
                .for_each(|link| link.settle(&seizure, number, Verdict::Rescued.encode()));
            neighbour.sent[place].attempt = Sent::SETTLED;
            self.acknowledged(&sent);
        }
        let neighbour = &mut self.neighbours[index];
        neighbour.give_back(seizure);
        neighbour.unresponsive = !neighbour.sent.is_empty();
        self.runnable.extend(neighbour.blocked.drain(..));
    }

    fn rescue_one(&mut self, index: usize, sent: &Sent, payload: Piece) -> Result<(), Refused> {
        let qp = self.qps.get(sent.packet.from.0).ok_or(Refused)?;
        let (packet, scratch) = (&sent.packet, &mut self.scratch);
        if !packet.opcode.is_plain_copy() || packet.service == Service::XRC {
            return Err(Refused);
        } else if packet.opcode == Opcode::WRITE && packet.manner == Manner::Carrying {
            scratch.pieces.clear();
            scratch.pieces.push(payload);
        } else {
            sent.locate(qp, &self.core.keys, scratch).map_err(|_| Refused)?;
        }
        let errand = Errand::of(packet, Reach::Anywhere);
        self.core.copy_direct(&mut self.neighbours[index], qp, errand, &scratch.pieces, None)
    }
}
