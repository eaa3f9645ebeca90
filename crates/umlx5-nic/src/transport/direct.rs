//! Writes and reads that the requester carries out itself, in the peer's memory.
//!
//! It applies the responder's checks to the notices of the peer's queue pair and key. Whatever does
//! not plainly pass goes on the link instead, so that errors are always the responder's to raise.

#![allow(unsafe_code)]

use std::collections::HashSet;

use umlx5_fabric::{
    Claim, Direction, Lookout, Member, MemberId, Notice, Refused, Space, Spot, Target,
};
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::QpContext;
use umlx5_hw::wqe::Opcode;
use umlx5_hw::{Pdn, Qpn};

use super::packet::{Packet, Verdict, halves, join};
use super::replies::Sent;
use crate::engine::{Core, Engine};
use crate::key::{Access, KeyNotice};
use crate::memory::{Care, Piece, Pieces};
use crate::neighbour::Neighbour;
use crate::qp::Qp;

/// What peers are told of a queue pair that can receive.
pub(crate) struct QpNotice {
    remote_qpn: Qpn,
    first_sequence: u32,
    pd: Pdn,
    rights: Rights,
}

impl QpNotice {
    pub(crate) fn of(context: &QpContext) -> Self {
        let mut rights = Rights::empty();
        rights.set(Rights::REMOTE_READ, context.remote_read());
        rights.set(Rights::REMOTE_WRITE, context.remote_write());
        Self {
            remote_qpn: context.remote_qpn(),
            first_sequence: context.receive_psn(),
            pd: context.pd(),
            rights,
        }
    }

    pub(crate) fn encode(&self) -> Notice {
        [
            join(self.remote_qpn.0, self.first_sequence),
            join(self.pd.0, self.rights.bits().into()),
            0,
            0,
            0,
            0,
            0,
        ]
    }

    #[inline]
    fn decode(notice: Notice) -> Self {
        let ((remote_qpn, first_sequence), (pd, rights)) = (halves(notice[0]), halves(notice[1]));
        let rights = Rights::from_bits_truncate(rights.to_le_bytes()[0]);
        Self { remote_qpn: Qpn(remote_qpn), first_sequence, pd: Pdn(pd), rights }
    }

    #[inline]
    fn admits(&self, requester: &Qp, need: Rights) -> bool {
        self.remote_qpn == requester.number
            && self.first_sequence == requester.context.send_psn()
            && self.rights.contains(need)
    }
}

/// This card's view of the notices of all members.
pub(crate) struct Lookouts {
    pub(crate) queue_pairs: Lookout,
    keys: Lookout,
}

impl Lookouts {
    pub(crate) fn new(member: &Member) -> Self {
        Self {
            queue_pairs: Lookout::new(member, Space::QueuePairs),
            keys: Lookout::new(member, Space::Keys),
        }
    }

    pub(crate) fn forget(&mut self, member: MemberId) {
        self.queue_pairs.forget(member);
        self.keys.forget(member);
    }
}

/// Which of the peer's memory a direct copy is meant for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    Anywhere,
    /// Only its segments, which need no system call.
    Shared,
}

impl Core {
    /// Copies between `pieces` and the peer's memory where `packet` points.
    #[inline]
    pub(super) fn copy_direct(
        &mut self,
        neighbour: &mut Neighbour,
        qp: &Qp,
        packet: &Packet,
        pieces: &Pieces,
        reach: Reach,
    ) -> Result<(), Refused> {
        let (direction, need) = match packet.opcode {
            Opcode::READ => (Direction::Read, Rights::REMOTE_READ),
            _ => (Direction::Write, Rights::REMOTE_WRITE),
        };
        let (peer, claim) =
            (&neighbour.peer, Claim { queue_pair: packet.to.0, key: packet.key.index() });
        let responder_posting =
            self.lookouts.queue_pairs.read(peer.id(), claim.queue_pair).ok_or(Refused)?;
        let responder = QpNotice::decode(responder_posting.notice);
        if !responder.admits(qp, need) {
            return Err(Refused);
        } else if packet.remaining == 0 {
            return if peer.is_gone(self.member.fabric()) { Err(Refused) } else { Ok(()) };
        }
        let key_posting = self.lookouts.keys.read(peer.id(), claim.key).ok_or(Refused)?;
        let key = KeyNotice::decode(key_posting.notice);
        let access = Access { pd: responder.pd, qpn: packet.to, need };
        let offset = key
            .grant
            .check(packet.key, packet.address, packet.remaining, access)
            .map_err(|_| Refused)?;

        let plain = || pieces.as_slice().iter().all(|piece| piece.care == Care::Plain);
        let target = match key.shared {
            Some(spot) if plain() => Target::Shared(Spot { offset: spot.offset + offset, ..spot }),
            _ if reach == Reach::Anywhere => Target::Private(key.address + offset),
            _ => return Err(Refused),
        };
        let local = pieces.as_slice().iter().map(|piece| (piece.address, piece.length));
        let still_permitted = || responder_posting.still_stands() && key_posting.still_stands();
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
        match sent.packet.opcode {
            Opcode::READ => {
                sent.locate(qp, &self.core.keys, &mut self.scratch).map_err(|_| Refused)?
            }
            Opcode::WRITE => {
                self.scratch.pieces.clear();
                self.scratch.pieces.push(payload);
            }
            _ => return Err(Refused),
        }
        let (neighbour, pieces) = (&mut self.neighbours[index], &self.scratch.pieces);
        self.core.copy_direct(neighbour, qp, &sent.packet, pieces, Reach::Anywhere)
    }
}
