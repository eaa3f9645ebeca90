//! A running connection manager, and the ports that it holds.

mod connection;
mod mailbox;
mod runtime;

use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use umlx5_wire::PathRecord;
use umlx5_wire::ip::{PortSpace, ServiceId};

use crate::terms::PORT;
use crate::{
    Binding, Endpoint, Error, Event, Host, Identity, Machine, Offer, Sharing, Stage, Ticket,
    Transport, lock, ports, random,
};
pub use connection::{Connection, Incoming};
pub use mailbox::Mailbox;
use runtime::Runtime;

/// How long last words may take to leave. Only a stopped peer holds them up for so long.
const PARTING: Duration = Duration::from_millis(200);
const PARTING_NAP: Duration = Duration::from_micros(50);
/// How long a connected neighbour is given to start listening. Programs such as perftest agree on
/// another connection and then race, and on a real subnet the listener wins, because the route takes
/// a query. Here it may not even have a processor.
const HEAD_START: Duration = Duration::from_millis(200);

/// A connection manager with a thread of its own. Clones are the same manager, and all that it makes
/// keeps it running.
#[derive(Clone)]
pub struct Manager(Arc<Owner>);

struct Owner {
    runtime: Arc<Mutex<Runtime>>,
    host: Arc<dyn Host>,
    identity: Identity,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Owner {
    fn call<T>(&self, work: impl FnOnce(&mut Runtime, Instant) -> T) -> T {
        let (mut runtime, now) = (lock(&self.runtime), Instant::now());
        let result = work(&mut runtime, now);
        runtime.settle(now);
        runtime.rouse();
        result
    }

    /// Waits until what has been sent has left, for a process that may exit next.
    fn part(&self) {
        let start = Instant::now();
        while !self.call(|runtime, _| runtime.mailbox.is_idle()) && start.elapsed() < PARTING {
            lock(&self.runtime).mailbox.arm();
            thread::sleep(PARTING_NAP);
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.part();
        self.call(|runtime, _| runtime.closing = true);
        let thread = lock(&self.thread).take();
        thread.into_iter().for_each(umlx5_hw::join_unless_current);
    }
}

/// Where a connection is to go.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// This end.
    pub source: Endpoint,
    /// The other.
    pub destination: Endpoint,
    /// The set of ports of both.
    pub space: PortSpace,
    /// The way there.
    pub path: PathRecord,
}

impl Manager {
    /// Starts a manager. The datagrams for the seat of `host` must be steered to `mailbox`.
    pub fn start(mailbox: Mailbox, host: Arc<dyn Host>) -> Result<Self, Error> {
        let guid = mailbox.device.query_port(PORT)?.node_guid();
        let identity = Identity { guid, ack_delay: mailbox.device.caps().local_ca_ack_delay() };
        let machine = Machine::new(identity, host.seat(), random());
        let runtime = Arc::new(Mutex::new(Runtime::new(machine, mailbox, host.clone())));
        let owner =
            Arc::new(Owner { runtime: runtime.clone(), host, identity, thread: None.into() });
        let served = Arc::downgrade(&owner);
        let thread = umlx5_hw::spawn_quiet("umlx5-cm", move || runtime::serve(&runtime, &served));
        *lock(&owner.thread) =
            Some(thread.map_err(|error| umlx5_driver::Error::Thread(error.kind()))?);
        Ok(Self(owner))
    }

    /// The GUID of its card.
    pub fn guid(&self) -> u64 {
        self.0.identity.guid
    }

    /// Has its thread call `handler` once its card has failed, or at once if it has already.
    pub fn on_card_death(&self, handler: impl FnOnce() + Send + 'static) {
        let mut runtime = lock(&self.0.runtime);
        runtime.on_card_death = Some(Box::new(handler));
        runtime.wake();
    }

    /// Says that the program has stopped polling the card, which must now wake for datagrams.
    pub fn expect_sleep(&self) {
        lock(&self.0.runtime).mailbox.arm();
    }

    /// Takes a port, at a wildcard or at an address of the device.
    pub fn bind(
        &self,
        space: PortSpace,
        endpoint: Endpoint,
        sharing: Sharing,
    ) -> Result<Bound, Error> {
        let mut binding = Binding { space, endpoint, sharing, stage: Stage::Bound };
        let ticket = ports::bind(&*self.0.host, &mut binding)?;
        Ok(Bound { manager: self.clone(), ticket, binding })
    }

    fn listener(&self, space: PortSpace, destination: Endpoint) -> Option<crate::Seat> {
        let (service, socket) =
            (ServiceId::new(space, destination.port), destination.to_socket_address());
        ports::listener(&*self.0.host, service, socket.map(|it| it.ip())).map(|holder| holder.seat)
    }

    /// The route to `destination`, from port zero. A wildcard stands for this host.
    pub fn route(&self, space: PortSpace, mut destination: Endpoint) -> Result<Route, Error> {
        let found = self.0.host.route(destination.address, self.listener(space, destination));
        let (address, path) = found.ok_or(Error::NoRoute(destination.address))?;
        if destination.address.is_wildcard() {
            destination.address = address;
        }
        Ok(Route { source: Endpoint { address, port: 0 }, destination, space, path })
    }

    /// Asks for a connection, or with no transport for a datagram service. `handler` gets its events.
    pub fn connect(
        &self,
        route: &Route,
        transport: Option<Transport>,
        offer: &Offer,
        handler: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Connection, Error> {
        let Route { source, destination, space, path } = *route;
        let private_data = source.introduce(destination.address, &offer.private_data);
        let header = private_data.len() - offer.private_data.len();
        let (offer, to) = (
            Offer { private_data, ..offer.clone() },
            (path, ServiceId::new(space, destination.port)),
        );
        let watch =
            self.listener(space, destination).and_then(|seat| self.0.host.watch(&path, seat));
        let is_unheard_here = watch.is_none() && self.0.host.owns(destination.address);
        let handler = Arc::new(handler);
        let id = self.0.call(|runtime, now| {
            let id = match transport {
                Some(transport) => runtime.machine.connect(now, to, transport, &offer),
                None => runtime.machine.look_up(now, to, &offer.private_data),
            }?;
            if is_unheard_here && !runtime.watches.is_empty() {
                runtime.machine.expect_service(id, now + HEAD_START);
            }
            runtime.handlers.insert(id, handler.clone());
            runtime.watches.extend(watch.map(|watch| (id, watch)));
            Ok(id)
        });
        id.map(|id| Connection::new(self.clone(), id)).map_err(|error| match error {
            Error::PrivateData { length, limit } => {
                Error::PrivateData { length: length - header, limit: limit - header }
            }
            error => error,
        })
    }
}

/// A port that is held until this is dropped.
pub struct Bound {
    manager: Manager,
    ticket: Ticket,
    binding: Binding,
}

impl Bound {
    /// What it holds.
    pub fn binding(&self) -> Binding {
        self.binding
    }

    /// Changes who else may bind the port from now on.
    pub fn share(&mut self, sharing: Sharing) {
        self.binding.sharing = sharing;
        self.manager.0.host.amend(self.ticket, &self.binding);
    }

    /// Hands each request for the port to `greeter`, which may get one more after this is dropped.
    pub fn listen(
        &mut self,
        greeter: impl Fn(Incoming) + Send + Sync + 'static,
    ) -> Result<(), Error> {
        let Owner { host, runtime, .. } = &*self.manager.0;
        ports::monopolise(&**host, self.ticket, &mut self.binding)?;
        self.binding.stage = Stage::Listening;
        let _replaced =
            lock(runtime).listeners.insert(self.ticket, (self.binding, Arc::new(greeter)));
        host.amend(self.ticket, &self.binding);
        Ok(())
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        // Dropped with the lock free, since a greeter can own anything.
        let _greeter = lock(&self.manager.0.runtime).listeners.remove(&self.ticket);
        self.manager.0.host.withdraw(self.ticket);
    }
}
