//! The members that this card exchanges packets with, itself included.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::{Index, IndexMut};
use std::time::Instant;

use slab::Slab;
use umlx5_fabric::{
    Arrival, Direction, Door, Error, Header, Inbound, Lookout, Member, MemberId, Outbound, Payload,
    Peer, Roster, Seizure,
};
use umlx5_hw::Qpn;
use umlx5_hw::qp::MTU;
use umlx5_hw::wqe::Opcode;

use crate::engine::Core;
use crate::model;
use crate::qp::Qp;
use crate::transport::{Pace, Sent, Trials};

/// How many polls an acknowledgement is given to arrive inside the peer's own next packet. Reading
/// the peer's count instead would take its cache line just as it writes there, and delay that packet.
const PATIENCE: u32 = 48;

pub(crate) struct Neighbour {
    pub(crate) peer: Peer,
    /// Which of the fabric's cards it is on.
    pub(crate) device: u8,
    pub(crate) door: Door,
    pub(crate) link: Option<Outbound>,
    pub(crate) inbound: Option<Inbound>,
    /// One for each unreleased packet of `link`.
    pub(crate) sent: VecDeque<Sent>,
    /// The queue pairs that wait for room on `link`.
    pub(crate) blocked: VecDeque<Qpn>,
    pub(crate) pace: Pace,
    pub(crate) trials: Trials,
    /// It was found at rest with packets waiting, and has finished none since.
    pub(crate) unresponsive: bool,
    /// It has left packets waiting for so long that datagrams no longer wait for room.
    pub(crate) deaf: bool,
    /// It has taken up the link, which therefore outlives this member.
    pub(crate) has_answered: bool,
    /// For those of its XRC and DC initiators whose last packet left something to remember.
    pub(crate) stand_ins: HashMap<Qpn, Box<Qp>>,
    /// Those of them whose last packet found no target.
    pub(crate) gaps: HashSet<Qpn>,
    /// Something was sent or released that the peer may need waking for.
    unannounced: bool,
    /// A packet has come from it since the last one went to it.
    answers: bool,
    patience: u32,
    /// It is on the list that every pass goes through.
    active: bool,
    /// It has answered or sent something since each of the two was last cleared.
    pub(crate) replied: bool,
    busy: bool,
    /// Since when it has left packets unanswered, and when to see about that next.
    pub(crate) stall: Option<(Instant, Instant)>,
}

impl Neighbour {
    #[inline(always)]
    pub(crate) fn outbound(&mut self, member: &Member) -> Result<&mut Outbound, Error> {
        match &mut self.link {
            Some(link) => Ok(link),
            none => Ok(none.insert(Outbound::open(member, &self.peer)?)),
        }
    }

    /// Adds `length` bytes of a request to the port counters, as the packets that a wire would carry.
    #[inline(always)]
    pub(crate) fn count(&self, member: &Member, opcode: Opcode, length: usize) {
        let direction = if opcode.fetches() { Direction::Read } else { Direction::Write };
        member.commons().count(self.device, direction, length.div_ceil(MTU).max(1), length);
    }

    /// Sends the packet that room was reserved for.
    #[inline(always)]
    pub(crate) fn send(&mut self, header: Header, sent: Sent) {
        let Some(link) = &mut self.link else { return };
        self.patience =
            if std::mem::take(&mut self.answers) && self.sent.is_empty() { PATIENCE } else { 0 };
        self.sent.push_back(sent);
        self.unannounced = true;
        link.send(header, self.inbound.as_ref().map_or(0, Inbound::consumed));
    }

    #[inline]
    pub(crate) fn refresh(&mut self) {
        if let Some(link) = self.link.as_mut().filter(|_| !self.sent.is_empty()) {
            link.refresh();
        }
    }

    /// Counts a poll, and returns whether it is time to [`Self::refresh`].
    #[inline]
    pub(crate) fn is_overdue(&mut self) -> bool {
        self.patience = self.patience.saturating_sub(1);
        self.patience == 0
    }

    #[inline]
    pub(crate) fn next_reply(&self) -> Option<(Sent, u16)> {
        let verdict = self.link.as_ref()?.verdict()?;
        Some((*self.sent.front()?, verdict))
    }

    /// What came with [`Self::next_reply`].
    #[inline]
    pub(crate) fn reply_payload(&self) -> Payload {
        self.link.as_ref().expect("a reply comes by a link").reply()
    }

    /// Is done with [`Self::next_reply`]. The peer may be waiting for the room that its data took.
    #[inline]
    pub(crate) fn release(&mut self, had_data: bool) {
        let Some(link) = &mut self.link else { return };
        link.release();
        self.sent.pop_front();
        self.unannounced |= had_data && !self.sent.is_empty();
        (self.replied, self.busy, self.unresponsive) = (true, true, false);
        (self.deaf, self.has_answered) = (false, true);
    }

    #[inline]
    pub(crate) fn next_arrival(&mut self) -> Option<Arrival> {
        let arrival = self.inbound.as_ref()?.peek()?;
        if let Some(link) = &mut self.link {
            link.acknowledge(arrival.acknowledged);
        }
        Some(arrival)
    }

    #[inline]
    pub(crate) fn finish(&mut self, verdict: u16) {
        self.inbound.iter_mut().for_each(|inbound| inbound.finish(verdict));
        (self.answers, self.busy) = (true, true);
    }

    pub(crate) fn seize(&mut self, member: &Member) -> Option<Seizure> {
        self.link.as_mut()?.seize(member, &self.peer)
    }

    pub(crate) fn give_back(&self, seizure: Seizure) {
        if let Some(link) = &self.link {
            link.give_back(seizure, &self.peer);
        }
    }

    /// Stops watching the link from it, if that has been idle since the last call.
    fn park(&mut self) {
        if std::mem::take(&mut self.busy) || !self.sent.is_empty() {
            return;
        }
        self.active = self.inbound.as_ref().is_some_and(|inbound| {
            inbound.set_watched(false);
            inbound.has_packet()
        });
    }
}

impl Core {
    /// The LID that a neighbour's packets come from. Ethernet has none.
    #[inline]
    pub(crate) fn lid_of(&self, neighbour: &Neighbour) -> u16 {
        if self.port.is_ethernet() { 0 } else { model::lid(neighbour.device) }
    }
}

#[derive(Default)]
pub(crate) struct Neighbours {
    all: Slab<Neighbour>,
    indices: HashMap<MemberId, usize>,
    /// Those with packets in flight or recent ones from them. The rest cost a poll nothing.
    pub(crate) active: Vec<usize>,
}

impl Neighbours {
    /// The neighbour that is member `id`, if that lives.
    fn meet(&mut self, id: MemberId, member: &Member) -> Result<Option<usize>, Error> {
        if let Some(&index) = self.indices.get(&id) {
            return Ok(Some(index));
        }
        let Some(peer) = member.fabric().peer(id)? else { return Ok(None) };
        let index = self.all.insert(Neighbour {
            door: Door::new(member, &peer),
            device: peer.device(),
            peer,
            deaf: false,
            has_answered: false,
            stand_ins: HashMap::new(),
            gaps: HashSet::new(),
            link: None,
            inbound: None,
            sent: VecDeque::new(),
            blocked: VecDeque::new(),
            pace: Pace::default(),
            trials: Trials::default(),
            unresponsive: false,
            unannounced: false,
            answers: false,
            patience: 0,
            active: false,
            replied: false,
            busy: true,
            stall: None,
        });
        self.indices.insert(id, index);
        Ok(Some(index))
    }

    #[inline]
    pub(crate) fn known_route(&self, qp: &Qp) -> Option<usize> {
        let (index, id) = qp.send.state.route?;
        self.all.get(index).is_some_and(|neighbour| neighbour.peer.id() == id).then_some(index)
    }

    /// The neighbour that has the peer of `qp`, if its path leads to one.
    #[inline(always)]
    pub(crate) fn route(&mut self, qp: &mut Qp, core: &mut Core) -> Result<Option<usize>, Error> {
        match self.known_route(qp) {
            Some(index) => Ok(Some(index)),
            None => self.look_up(qp, core),
        }
    }

    #[cold]
    fn look_up(&mut self, qp: &mut Qp, core: &mut Core) -> Result<Option<usize>, Error> {
        let (path, to) = (qp.context.path(), qp.context.remote_qpn());
        let index =
            self.owner(qp, core, to, path.remote_lid(), path.global().then(|| path.remote_gid()))?;
        qp.send.state.route = qp.send.state.route.filter(|_| index.is_some());
        Ok(index)
    }

    /// The neighbour that has queue pair `to`, if that is behind the port with this LID and GID.
    #[inline]
    pub(crate) fn owner(
        &mut self,
        qp: &mut Qp,
        core: &mut Core,
        to: Qpn,
        lid: u16,
        gid: Option<[u8; 16]>,
    ) -> Result<Option<usize>, Error> {
        let index = self.holder(qp, &mut core.lookouts.queue_pairs, to.0, &core.member)?;
        Ok(index.filter(|&index| {
            let device = self.all[index].device;
            match core.port.is_ethernet() {
                true => gid == Some(core.port.gid()),
                false => {
                    model::lid(device) == lid && gid.is_none_or(|gid| gid == model::gid(device))
                }
            }
        }))
    }

    /// The neighbour that has `number`, which becomes the route of `qp`.
    #[inline]
    pub(crate) fn holder(
        &mut self,
        qp: &mut Qp,
        lookout: &mut Lookout,
        number: u32,
        member: &Member,
    ) -> Result<Option<usize>, Error> {
        let index = self.holder_of(lookout, number, self.known_route(qp), member)?;
        qp.send.state.route = index.map(|index| (index, self.all[index].peer.id()));
        Ok(index)
    }

    /// The neighbour that has `number`, which may well be the one at `guess`.
    #[inline]
    pub(crate) fn holder_of(
        &mut self,
        lookout: &mut Lookout,
        number: u32,
        guess: Option<usize>,
        member: &Member,
    ) -> Result<Option<usize>, Error> {
        let last = lookout.last_owner_of(number);
        let known = match guess {
            Some(index) if Some(self.all[index].peer.id()) == last => Some(index),
            _ => last.and_then(|id| self.indices.get(&id).copied()),
        };
        match known.filter(|&index| !self.all[index].peer.is_gone(member.fabric())) {
            None => lookout.owner_of(number)?.map_or(Ok(None), |id| self.meet(id, member)),
            known => Ok(known),
        }
    }

    /// The neighbours that are on `roster`.
    pub(crate) fn enrolled(
        &mut self,
        roster: Roster,
        member: &Member,
    ) -> Result<Vec<usize>, Error> {
        let living = self
            .all
            .iter()
            .map(|(_, neighbour)| &neighbour.peer)
            .filter(|peer| !peer.is_gone(member.fabric()));
        let known: HashMap<usize, MemberId> =
            living.map(|peer| (peer.id().slot(), peer.id())).collect();
        let ids = member.enrolled(roster, |slot| known.get(&slot).copied());
        ids.into_iter().filter_map(|id| self.meet(id, member).transpose()).collect()
    }

    /// Lets a neighbour know of what has been sent or released since the last call.
    #[inline(always)]
    pub(crate) fn announce(&mut self, index: usize) {
        let Some(neighbour) = self.all.get_mut(index).filter(|neighbour| neighbour.unannounced)
        else {
            return;
        };
        neighbour.unannounced = false;
        neighbour.link.iter().for_each(|link| link.announce(&neighbour.peer));
        if !neighbour.active {
            self.activate(index);
        }
    }

    fn activate(&mut self, index: usize) {
        let neighbour = &mut self.all[index];
        neighbour.busy = true;
        neighbour.inbound.iter().for_each(|inbound| inbound.set_watched(true));
        if !std::mem::replace(&mut neighbour.active, true) {
            self.active.push(index);
        }
    }

    /// Takes up the links of the members that have called.
    #[cold]
    pub(crate) fn answer_callers(&mut self, member: &Member) {
        for caller in member.callers() {
            // Descriptors or memory may be short for the moment, and the caller will not call again.
            if self.answer(caller, member).is_err() {
                member.call_back(caller);
            }
        }
    }

    fn answer(&mut self, caller: MemberId, member: &Member) -> Result<(), Error> {
        let Some(index) = self.meet(caller, member)? else { return Ok(()) };
        let neighbour = &mut self.all[index];
        if neighbour.inbound.is_none() {
            neighbour.inbound = Inbound::accept(member, &neighbour.peer)?;
        }
        self.activate(index);
        Ok(())
    }

    /// Takes those that have been idle since the last call off the active list.
    pub(crate) fn park_idle(&mut self) {
        self.active.retain(|&index| {
            self.all[index].park();
            self.all[index].active
        });
    }

    pub(crate) fn gone(&self, member: &Member) -> Vec<usize> {
        self.all
            .iter()
            .filter(|(_, neighbour)| neighbour.peer.is_gone(member.fabric()))
            .map(|(index, _)| index)
            .collect()
    }

    /// Takes away all that stand in for `target`.
    #[expect(clippy::vec_box, reason = "that is how they are kept")]
    pub(crate) fn take_stand_ins(&mut self, target: Qpn) -> Vec<Box<Qp>> {
        let all = self.all.iter_mut().map(|(_, neighbour)| &mut neighbour.stand_ins);
        let taken = all.flat_map(|stand_ins| stand_ins.extract_if(|_, qp| qp.number == target));
        taken.map(|(_, stand_in)| stand_in).collect()
    }

    /// Closes a neighbour's links, and returns what is left of it.
    pub(crate) fn remove(&mut self, index: usize, member: &Member) -> Neighbour {
        let mut neighbour = self.all.remove(index);
        self.indices.remove(&neighbour.peer.id());
        self.active.retain(|&other| other != index);
        neighbour.link.take().into_iter().for_each(|link| link.close(member));
        neighbour.inbound.take().into_iter().for_each(|inbound| inbound.close(member));
        neighbour
    }
}

impl Drop for Neighbours {
    fn drop(&mut self) {
        self.all.iter_mut().for_each(|(_, neighbour)| neighbour.door.close(&neighbour.peer));
    }
}

impl Index<usize> for Neighbours {
    type Output = Neighbour;

    #[inline]
    fn index(&self, index: usize) -> &Neighbour {
        &self.all[index]
    }
}

impl IndexMut<usize> for Neighbours {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Neighbour {
        &mut self.all[index]
    }
}
