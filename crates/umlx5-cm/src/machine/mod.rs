//! The protocol, with no I/O and no clock.
//!
//! This file has the table of ends and the program's calls. `receive` matches datagrams to ends, and
//! `end` has the states. An end stays in the table until it is over and the program has released it.

mod end;
mod format;
mod receive;

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use umlx5_hw::Qpn;
use umlx5_wire::PathRecord;
use umlx5_wire::cm::{Answer, CommId, Datagram, Lookup, LookupStatus, Reason, Reject};
use umlx5_wire::ip::ServiceId;

use crate::{Error, Offer, Seat, Terms, Transport};
use end::{End, State, Turn};
pub(crate) use format::guid_of;
use format::{padded, time};

/// How long either end may take to answer, which is 4.3 seconds, and how often it is asked again.
const RESPONSE_TIME: u8 = 20;
const RETRIES: u8 = 15;

/// What a machine says of its card.
#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// The node's GUID.
    pub guid: u64,
    /// The exponent of the time that the card may take to acknowledge a packet.
    pub ack_delay: u8,
}

/// What happens to an end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Its request was accepted. Set up the queue pair, and then confirm or reject.
    Accepted(Offer),
    /// Its reply was confirmed.
    Established,
    /// The other end refused, or gave up.
    Rejected(Box<Reject>),
    /// Its request, reply or look-up was never answered.
    Unreachable,
    /// The connection has ended. If the other end began that, disconnect this one to confirm it.
    Disconnected,
    /// It has ended, though the other end never confirmed that.
    DisconnectUnanswered,
    /// No packet of the connection is left, so its queue pair may be used again.
    TimeWaitOver,
    /// Its look-up was answered.
    Answered(Box<Answer>),
}

/// A new request or look-up.
#[derive(Clone, Debug)]
pub struct Arrival {
    /// The sender's ID.
    pub remote_id: CommId,
    /// What it is for.
    pub service: ServiceId,
    /// The way back.
    pub path: PathRecord,
    /// `None` for a look-up.
    pub transport: Option<Transport>,
    /// Of a look-up, only the private data.
    pub offer: Offer,
}

/// What a machine wants done.
#[derive(Clone, Debug)]
pub enum Action {
    /// Send a datagram to queue pair 1 at the end of a path.
    Send(PathRecord, Box<Datagram>),
    /// Offer a new end to whoever listens. It must be released, refused or ignored.
    Admit(CommId, Box<Arrival>),
    /// Tell the program.
    Report(CommId, Event),
    /// The end has left the table.
    Retire(CommId),
}

/// What tells copies of one request from other requests.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Origin {
    Request { card: Card, id: CommId },
    Lookup { lid: u16, gid: [u8; 16], id: CommId },
}

/// A GUID, and on Ethernet the address behind it, since any host can claim any GUID.
type Card = (u64, Option<[u8; 16]>);

fn card(path: &PathRecord, guid: u64) -> Card {
    (guid, path.is_ethernet().then(|| path.remote_gid()))
}

/// All the connections of one manager.
pub struct Machine {
    identity: Identity,
    seat: Seat,
    issued: u32,
    ends: HashMap<CommId, End>,
    origins: HashMap<Origin, CommId>,
    /// The live ends, by their peer's card and queue pair.
    tied: HashMap<(Card, Qpn), CommId>,
    deadlines: BTreeSet<(Instant, CommId)>,
    actions: Vec<Action>,
}

impl Machine {
    /// A machine whose IDs start at a place that `seed` picks.
    pub fn new(identity: Identity, seat: Seat, seed: u32) -> Self {
        let (ends, origins, tied, deadlines, actions) = Default::default();
        Self { identity, seat, issued: seed, ends, origins, tied, deadlines, actions }
    }

    /// Takes what there is to do, oldest first.
    pub fn actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Whether it remembers nothing.
    pub fn is_empty(&self) -> bool {
        self.ends.len() + self.origins.len() + self.tied.len() + self.deadlines.len() == 0
    }

    /// When [`Self::tick`] next has work.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|first| first.0)
    }

    /// Sends again, gives up and forgets, as far as that is due.
    pub fn tick(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.deadlines.first().filter(|first| first.0 <= now) {
            self.turn(now, id, |turn| turn.on_deadline());
        }
    }

    fn insert(&mut self, end: End) -> Result<CommId, Error> {
        let ids = self.seat.ids();
        let count = ids.end - ids.start;
        let mut candidates = (0..count).map(|_| {
            self.issued = (self.issued % count + 1) % count;
            CommId(ids.start + self.issued)
        });
        // Twice what a program can hold, and all that a flood of requests can cost.
        let has_room = self.ends.len() < 1 << 17;
        let id = has_room.then(|| candidates.find(|id| !self.ends.contains_key(id))).flatten();
        let id = id.ok_or(Error::Exhausted("communication ID"))?;
        self.origins.extend(end.origin.map(|origin| (origin, id)));
        self.ends.insert(id, End { id, ..end });
        Ok(id)
    }

    /// Runs `work` on an end, if there is one, and brings the indices up to date.
    fn turn<T>(
        &mut self,
        now: Instant,
        id: CommId,
        work: impl FnOnce(&mut Turn) -> T,
    ) -> Option<T> {
        let end = self.ends.get_mut(&id)?;
        if let Some(deadline) = end.deadline {
            self.deadlines.remove(&(deadline, id));
        }
        let result = work(&mut Turn { end, now, actions: &mut self.actions });
        self.deadlines.extend(end.deadline.map(|deadline| (deadline, id)));
        let peer = (card(&end.terms.path, end.remote_guid), end.terms.remote_qpn);
        if !end.is_live() && self.tied.get(&peer) == Some(&id) {
            self.tied.remove(&peer);
        }
        if end.state == State::Over {
            end.origin.take().map(|origin| self.origins.remove(&origin));
            if end.released {
                self.ends.remove(&id);
                self.actions.push(Action::Retire(id));
            }
        }
        Some(result)
    }

    fn call(
        &mut self,
        now: Instant,
        id: CommId,
        work: impl FnOnce(&mut Turn) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.turn(now, id, work).unwrap_or(Err(Error::State("be used")))
    }

    /// Makes an end that will ask for something at the other end of `terms.path`.
    fn begin(&mut self, terms: Terms) -> Result<CommId, Error> {
        let life = terms.path.packet_life();
        let patience: Duration = time(RESPONSE_TIME) + 2 * time(life);
        let terms = Terms { active: true, ack_timeout: life + 1, ..terms };
        self.insert(End { terms, patience, retries: RETRIES, ..End::default() })
    }

    /// Asks for a connection.
    pub fn connect(
        &mut self,
        now: Instant,
        (path, service): (PathRecord, ServiceId),
        transport: Transport,
        offer: &Offer,
    ) -> Result<CommId, Error> {
        let request = format::request(&path, transport, offer)?
            .with_service_id(service)
            .with_guid(self.identity.guid)
            .with_ack_timeout(format::ack_timeout(&path, self.identity.ack_delay))
            .with_local_response_time(RESPONSE_TIME)
            .with_remote_response_time(RESPONSE_TIME)
            .with_max_cm_retries(RETRIES);
        let retry_count = offer.retry_count.min(format::MOST_RETRIES);
        let id = self.begin(Terms { path, transport, retry_count, ..Terms::default() })?;
        self.turn(now, id, |turn| {
            turn.end.terms.say(offer);
            turn.end.transaction = id.0.into();
            turn.ask(State::RequestSent, request.with_local_id(id), offer.vendor_options);
        });
        Ok(id)
    }

    /// Asks which datagram queue pair gives a service.
    pub fn look_up(
        &mut self,
        now: Instant,
        (path, service): (PathRecord, ServiceId),
        private_data: &[u8],
    ) -> Result<CommId, Error> {
        let lookup = Lookup::new().with_pkey(path.pkey()).with_service_id(service);
        let lookup = lookup.with_private_data(padded(private_data)?);
        let id = self.begin(Terms { path, ..Terms::default() })?;
        self.turn(now, id, |turn| {
            turn.end.transaction = id.0.into();
            turn.ask(State::LookupSent, lookup.with_request_id(id), 0);
        });
        Ok(id)
    }

    /// Has a request or a look-up that finds nobody listening be sent again, `until` then.
    pub fn expect_service(&mut self, id: CommId, until: Instant) {
        self.ends.entry(id).and_modify(|end| end.expects_until = Some(until));
    }

    /// Accepts a request.
    pub fn accept(&mut self, now: Instant, id: CommId, offer: &Offer) -> Result<(), Error> {
        let Identity { guid, ack_delay } = self.identity;
        self.call(now, id, |turn| {
            if turn.end.state != State::RequestReceived {
                return Err(Error::State("be accepted"));
            }
            let reply = format::reply(turn.end.terms.transport, offer)?
                .with_local_id(id)
                .with_remote_id(turn.end.remote_id)
                .with_guid(guid)
                .with_ack_delay(ack_delay);
            turn.end.terms.say(offer);
            turn.ask(State::ReplySent, reply, offer.vendor_options);
            Ok(())
        })
    }

    /// Confirms a reply, which establishes the connection.
    pub fn confirm(&mut self, now: Instant, id: CommId) -> Result<(), Error> {
        self.call(now, id, |turn| turn.confirm())
    }

    /// Takes a packet on the queue pair as the confirmation of this end's reply.
    pub fn establish(&mut self, now: Instant, id: CommId) -> Result<(), Error> {
        self.call(now, id, |turn| turn.on_ready())
    }

    /// Answers a look-up with a queue pair and its key.
    pub fn answer(
        &mut self,
        now: Instant,
        id: CommId,
        (qpn, qkey): (Qpn, u32),
        private_data: &[u8],
    ) -> Result<(), Error> {
        let answer = Answer::new().with_private_data(padded(private_data)?);
        self.call(now, id, |turn| turn.answer(answer.with_qpn(qpn).with_qkey(qkey)))
    }

    /// Rejects a look-up, or a connection that is not established.
    pub fn reject(
        &mut self,
        now: Instant,
        id: CommId,
        reason: Reason,
        private_data: &[u8],
    ) -> Result<(), Error> {
        self.call(now, id, |turn| {
            if turn.end.state != State::LookupReceived {
                let reject = Reject::new().with_private_data(padded(private_data)?);
                return turn.reject(reject.with_reason(reason));
            }
            let unheard = reason == Reason::INVALID_SERVICE_ID;
            let status = if unheard { LookupStatus::UNSUPPORTED } else { LookupStatus::REJECT };
            turn.answer(Answer::new().with_status(status).with_private_data(padded(private_data)?))
        })
    }

    /// Ends a connection, or confirms that the other end has. In any other state it does nothing.
    pub fn disconnect(&mut self, now: Instant, id: CommId) {
        self.turn(now, id, |turn| turn.disconnect());
    }

    /// Lets go of an end, which rejects or disconnects if it must. Nothing more is reported of it.
    pub fn release(&mut self, now: Instant, id: CommId) {
        let guid = self.identity.guid;
        self.turn(now, id, |turn| turn.release(guid));
    }

    /// Forgets a new end, so that the next copy of its request counts as the first.
    pub fn ignore(&mut self, now: Instant, id: CommId) {
        self.turn(now, id, |turn| {
            turn.end.released = true;
            turn.enter(State::Over);
        });
    }

    /// Rejects a new end and forgets it, so that requests which nobody takes cost no memory.
    pub fn refuse(&mut self, now: Instant, id: CommId, reason: Reason) {
        // If it is in no state to be rejected, its sender has given up already.
        let _ = self.reject(now, id, reason, &[]);
        self.ignore(now, id);
    }

    /// Says that the other end's process has died, so that it is treated as released.
    pub fn peer_died(&mut self, now: Instant, id: CommId) {
        self.turn(now, id, |turn| turn.mourn());
    }

    /// The settings of an end's queue pair, while it is being connected or is.
    pub fn terms(&self, id: CommId) -> Option<Terms> {
        use State::{Established, ReplyReceived, ReplySent, RequestReceived, RequestSent};
        let end = self.ends.get(&id)?;
        matches!(end.state, RequestSent | RequestReceived | ReplySent | ReplyReceived | Established)
            .then_some(end.terms)
    }

    /// The other end's ID, once it is known.
    pub fn remote_id(&self, id: CommId) -> Option<CommId> {
        self.ends.get(&id).map(|end| end.remote_id).filter(|&id| id != CommId::default())
    }
}
