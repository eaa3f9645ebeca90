//! The members that this card exchanges packets with, itself included.

use std::collections::{HashMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::time::Instant;

use slab::Slab;
use umlx5_fabric::{
    Arrival, Door, Error, Header, Inbound, Member, MemberId, Outbound, Payload, Peer, Seizure,
};
use umlx5_hw::Qpn;

use crate::engine::Core;
use crate::model;
use crate::qp::Qp;
use crate::transport::{Pace, Sent, Trials};

/// How many polls an acknowledgement is given to arrive inside the peer's own next packet. Reading
/// the peer's count instead would take its cache line just as it writes there, and delay that packet.
const PATIENCE: u32 = 48;

pub(crate) struct Neighbour {
    pub(crate) peer: Peer,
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
    pub(crate) fn next_reply(&self) -> Option<(Sent, u32)> {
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
    pub(crate) fn finish(&mut self, verdict: u32) {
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
            peer,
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
        let (path, port) = (qp.context.path(), model::port());
        qp.send.state.route = None;
        if path.remote_lid() != port.lid() || path.global() && path.remote_gid() != port.gid() {
            return Ok(None);
        }
        let Some(owner) = core.lookouts.queue_pairs.owner_of(qp.context.remote_qpn().0)? else {
            return Ok(None);
        };
        qp.send.state.route = self.meet(owner, &core.member)?.map(|index| (index, owner));
        Ok(self.known_route(qp))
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

    /// Drops a neighbour, and returns its unanswered packets and the queue pairs that waited for it.
    pub(crate) fn remove(
        &mut self,
        index: usize,
        member: &Member,
    ) -> (VecDeque<Sent>, VecDeque<Qpn>) {
        let neighbour = self.all.remove(index);
        self.indices.remove(&neighbour.peer.id());
        self.active.retain(|&other| other != index);
        neighbour.link.into_iter().for_each(|link| link.close(member));
        neighbour.inbound.into_iter().for_each(|inbound| inbound.close(member));
        (neighbour.sent, neighbour.blocked)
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
