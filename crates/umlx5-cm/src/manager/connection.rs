//! The program's hold on one end of a connection.

use std::sync::Arc;
use std::time::Instant;

use umlx5_hw::Qpn;
use umlx5_wire::cm::{CommId, Reason};
use umlx5_wire::ip::IpHeader;

use super::{Manager, Route};
use crate::endpoint::introduction;
use crate::{
    Address, Arrival, Binding, Endpoint, Error, Event, Machine, Offer, Terms, Transport, lock,
};

/// One end of a connection or of a look-up. Dropping it rejects or disconnects, as its state needs.
pub struct Connection {
    manager: Manager,
    id: CommId,
}

impl Connection {
    pub(super) fn new(manager: Manager, id: CommId) -> Self {
        Self { manager, id }
    }

    fn call<T>(&self, work: impl FnOnce(&mut Machine, Instant) -> T) -> T {
        self.manager.0.call(|runtime, now| work(&mut runtime.machine, now))
    }

    /// Sets who gets its events, which may be called once more after this is dropped. None is missed
    /// if the greeter that got the connection calls this.
    pub fn on_event(&self, handler: impl Fn(Event) + Send + Sync + 'static) {
        let _replaced = lock(&self.manager.0.runtime).handlers.insert(self.id, Arc::new(handler));
    }

    /// See [`Machine::terms`].
    pub fn terms(&self) -> Option<Terms> {
        lock(&self.manager.0.runtime).machine.terms(self.id)
    }

    /// See [`Machine::accept`].
    pub fn accept(&self, offer: &Offer) -> Result<(), Error> {
        self.call(|machine, now| machine.accept(now, self.id, offer))
    }

    /// See [`Machine::confirm`].
    pub fn confirm(&self) -> Result<(), Error> {
        self.call(|machine, now| machine.confirm(now, self.id))
    }

    /// See [`Machine::establish`].
    pub fn establish(&self) -> Result<(), Error> {
        self.call(|machine, now| machine.establish(now, self.id))
    }

    /// See [`Machine::answer`].
    pub fn answer(&self, qpn: Qpn, qkey: u32, private_data: &[u8]) -> Result<(), Error> {
        self.call(|machine, now| machine.answer(now, self.id, (qpn, qkey), private_data))
            .map(|()| self.manager.0.part())
    }

    /// See [`Machine::reject`].
    pub fn reject(&self, reason: Reason, private_data: &[u8]) -> Result<(), Error> {
        self.call(|machine, now| machine.reject(now, self.id, reason, private_data))
            .map(|()| self.manager.0.part())
    }

    /// See [`Machine::disconnect`].
    pub fn disconnect(&self) {
        self.call(|machine, now| machine.disconnect(now, self.id));
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Dropped with the lock free, since a handler can own anything.
        let _handler = self.manager.0.call(|runtime, now| {
            runtime.machine.release(now, self.id);
            runtime.handlers.remove(&self.id)
        });
    }
}

/// A request or a look-up that has come to a listener. Dropping it rejects it.
pub struct Incoming {
    /// This end.
    pub connection: Connection,
    /// The way back: its source is the address that was asked for.
    pub route: Route,
    /// `None` for a look-up.
    pub transport: Option<Transport>,
    /// What the other end says. The IP header has been taken off its private data.
    pub offer: Offer,
}

impl Incoming {
    pub(super) fn new(connection: Connection, listener: &Binding, arrival: Arrival) -> Self {
        let (Arrival { path, transport, mut offer, .. }, port) = (arrival, listener.endpoint.port);
        let is_ip = matches!(listener.endpoint.address, Address::Ip(_));
        let (source, destination) = match introduction(&offer.private_data).filter(|_| is_ip) {
            Some((mut peer, own)) => {
                // What another host says of its own address is not to be trusted.
                if path.is_ethernet() && path.remote_gid() != path.local_gid() {
                    peer.set_ip(umlx5_wire::roce::address_of(path.remote_gid()));
                }
                offer.private_data.drain(..size_of::<IpHeader>());
                (Endpoint { address: Address::Ip(own), port }, peer.into())
            }
            None => {
                let at = |gid: [u8; 16]| Endpoint { address: Address::Gid(gid.into()), port };
                (at(path.local_gid()), at(path.remote_gid()))
            }
        };
        let route = Route { source, destination, space: listener.space, path };
        Self { connection, route, transport, offer }
    }

    /// Drops it without a word, as a full backlog does. Its sender will ask again.
    pub fn ignore(self) {
        self.connection.call(|machine, now| machine.ignore(now, self.connection.id));
    }
}
