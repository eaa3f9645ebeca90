//! Finding the end that a datagram is for, and telling new requests from copies and stale ones.

use std::time::Instant;

use umlx5_hw::Qpn;
use umlx5_wire::PathRecord;
use umlx5_wire::cm::{
    CommId, Datagram, Disconnect, Disconnected, Lookup, Message, Reason, Reject, Reply, Request,
    Subject,
};

use super::end::{End, State, Turn};
use super::format::{self, time};
use super::{Action, Arrival, Card, Event, Machine, Origin, RESPONSE_TIME, card};
use crate::{Offer, Terms};

/// The codes of the MTUs from 256 to 4096.
const MTUS: std::ops::RangeInclusive<u8> = 1..=5;

impl Machine {
    /// Takes a datagram, whose sender is at the end of `back`. One that fits no state is dropped.
    pub fn receive(&mut self, now: Instant, back: &PathRecord, datagram: &Datagram) {
        if back.is_ethernet()
            && self.proper_sender(back, datagram).is_some_and(|gid| gid != back.remote_gid())
        {
            return;
        }
        match datagram.message {
            Message::Request(request) => self.on_request(now, back, datagram, &request),
            Message::Lookup(lookup) => self.on_lookup(now, back, datagram.transaction, &lookup),
            Message::Reply(reply) => self.on_reply(now, datagram.vendor_options, &reply),
            Message::Disconnect(disconnect) => {
                self.on_disconnect(now, back, datagram.transaction, &disconnect);
            }
            Message::Reject(reject) => {
                self.turn(now, self.rejected(back, &reject), |turn| turn.on_reject(reject));
            }
            Message::Receipt(receipt) => {
                self.turn(now, receipt.remote_id(), |turn| turn.on_receipt(&receipt));
            }
            Message::Ready(ready) => {
                self.between(now, ready.remote_id(), ready.local_id(), |turn| _ = turn.on_ready());
            }
            Message::Disconnected(done) => {
                self.between(now, done.remote_id(), done.local_id(), |turn| turn.on_disconnected());
            }
            Message::Answer(answer) => {
                self.turn(now, answer.request_id(), |turn| turn.on_answer(answer));
            }
        }
    }

    /// The GID that a datagram must come from, since any host can send one that names another.
    fn proper_sender(&self, back: &PathRecord, datagram: &Datagram) -> Option<[u8; 16]> {
        let id = match datagram.message {
            Message::Request(request) => return Some(request.local_gid()),
            Message::Reject(reject) => self.rejected(back, &reject),
            _ => datagram.message.addressee()?,
        };
        Some(self.ends.get(&id)?.terms.path.remote_gid())
    }

    fn rejected(&self, back: &PathRecord, reject: &Reject) -> CommId {
        let origin = |guid| {
            self.origins.get(&Origin::Request { card: card(back, guid), id: reject.local_id() })
        };
        format::guid_of(reject).and_then(origin).copied().unwrap_or(reject.remote_id())
    }

    /// Runs `work` on the end `id` if its peer is `remote_id`, and returns whether it is.
    fn between(
        &mut self,
        now: Instant,
        id: CommId,
        remote_id: CommId,
        work: impl FnOnce(&mut Turn),
    ) -> bool {
        self.remote_id(id) == Some(remote_id) && self.turn(now, id, work).is_some()
    }

    /// If `origin` has asked before, lets its end answer again.
    fn is_copy(&mut self, now: Instant, origin: Origin) -> bool {
        let known = self.origins.get(&origin).copied();
        known
            .and_then(|id| self.turn(now, id, |turn| turn.on_duplicate(Subject::REQUEST)))
            .is_some()
    }

    /// Ties the end `id` to a queue pair. If that has a connection already, its owner has forgotten
    /// the old one, which is ended here too (12.9.8.3).
    fn tie(&mut self, now: Instant, id: CommId, peer: (Card, Qpn)) -> bool {
        let holder = *self.tied.entry(peer).or_insert(id);
        if holder != id {
            self.disconnect(now, holder);
        }
        holder == id
    }

    fn on_request(&mut self, now: Instant, back: &PathRecord, whole: &Datagram, request: &Request) {
        let (remote_guid, remote_id) = (request.guid(), request.local_id());
        let origin = Origin::Request { card: card(back, remote_guid), id: remote_id };
        if self.is_copy(now, origin) {
            return;
        }
        let (path, transport) = (format::path_of(request, back), format::transport_of(request));
        let offer = format::offer_of_request(request, whole.vendor_options);
        let mut terms = Terms {
            path,
            transport: transport.unwrap_or_default(),
            retry_count: offer.retry_count,
            ack_timeout: request.ack_timeout(),
            ..Terms::default()
        };
        terms.hear(&offer);
        // With no ID to give it, the request is left for its sender to repeat.
        let Ok(id) = self.insert(End {
            remote_id,
            remote_guid,
            state: State::RequestReceived,
            terms,
            transaction: whole.transaction,
            origin: Some(origin),
            patience: time(request.local_response_time()),
            retries: request.max_cm_retries(),
            ..End::default()
        }) else {
            return;
        };
        if transport.is_none() {
            self.refuse(now, id, Reason::INVALID_TRANSPORT_TYPE);
        } else if !MTUS.contains(&path.mtu())
            || back.is_ethernet()
                && path.mtu() > back.mtu()
                && back.remote_gid() != back.local_gid()
        {
            self.refuse(now, id, Reason::INVALID_MTU);
        } else if !self.tie(now, id, (card(&path, remote_guid), offer.qpn)) {
            self.refuse(now, id, Reason::STALE_CONNECTION);
        } else {
            let arrival =
                Arrival { remote_id, service: request.service_id(), path, transport, offer };
            self.actions.push(Action::Admit(id, Box::new(arrival)));
        }
    }

    fn on_lookup(&mut self, now: Instant, back: &PathRecord, transaction: u64, lookup: &Lookup) {
        let (remote_id, service, path) = (lookup.request_id(), lookup.service_id(), *back);
        let origin =
            Origin::Lookup { lid: path.remote_lid(), gid: path.remote_gid(), id: remote_id };
        if self.is_copy(now, origin) {
            return;
        }
        // The answer is kept for longer than the sender waits before it asks again.
        let terms = Terms { path, ack_timeout: RESPONSE_TIME + 1, ..Terms::default() };
        let (state, origin) = (State::LookupReceived, Some(origin));
        let end = End { remote_id, state, service, terms, transaction, origin, ..End::default() };
        if let Ok(id) = self.insert(end) {
            let offer = Offer { private_data: lookup.private_data().into(), ..Offer::default() };
            let arrival = Arrival { remote_id, service, path, transport: None, offer };
            self.actions.push(Action::Admit(id, Box::new(arrival)));
        }
    }

    fn on_reply(&mut self, now: Instant, vendor_options: u32, reply: &Reply) {
        let (id, remote_id) = (reply.remote_id(), reply.local_id());
        let Some(end) = self.ends.get_mut(&id).filter(|end| end.state == State::RequestSent) else {
            if self.remote_id(id).is_none_or(|known| known == remote_id) {
                self.turn(now, id, |turn| turn.on_duplicate(Subject::REPLY));
            }
            return;
        };
        let offer = format::offer_of_reply(reply, end.terms.transport, vendor_options);
        (end.remote_id, end.remote_guid) = (remote_id, reply.guid());
        end.terms.hear(&offer);
        end.terms.ack_timeout = format::ack_timeout(&end.terms.path, reply.ack_delay());
        let peer = (card(&end.terms.path, reply.guid()), offer.qpn);
        let is_stale = !self.tie(now, id, peer);
        self.turn(now, id, |turn| {
            if !is_stale {
                return turn.report(State::ReplyReceived, Event::Accepted(offer));
            }
            let reject = Reject::new().with_reason(Reason::STALE_CONNECTION);
            turn.report(State::ReplyReceived, Event::Rejected(Box::new(reject)));
            let _ = turn.reject(reject);
        });
    }

    fn on_disconnect(
        &mut self,
        now: Instant,
        back: &PathRecord,
        transaction: u64,
        disconnect: &Disconnect,
    ) {
        let (id, remote_id) = (disconnect.remote_id(), disconnect.local_id());
        let is_known = self.between(now, id, remote_id, |turn| {
            if turn.end.terms.qpn == disconnect.remote_qpn() {
                turn.on_disconnect(transaction);
            }
        });
        if !is_known {
            let done = Disconnected::new().with_local_id(id).with_remote_id(remote_id);
            self.actions.push(Action::Send(*back, Box::new(Datagram::new(transaction, done))));
        }
    }
}
