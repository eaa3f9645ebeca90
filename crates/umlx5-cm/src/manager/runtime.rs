//! The machine, the mailbox and the clock, put together.
//!
//! Whichever thread holds the lock carries out the machine's actions. Only the manager's own thread
//! calls handlers, in order and with the lock free, so a handler may call the manager.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use umlx5_wire::cm::{CommId, Reason};
use umlx5_wire::ip::ServiceId;

use super::{Connection, Incoming, Mailbox, Manager, Owner};
use crate::endpoint::introduction;
use crate::{Action, Arrival, Binding, Event, Host, Machine, Seat, Ticket, Watch, lock};

/// How often peers on this host are looked at, while there are any.
const WATCH_PERIOD: Duration = Duration::from_millis(20);

pub(super) type Handler = Arc<dyn Fn(Event) + Send + Sync>;
pub(super) type Greeter = Arc<dyn Fn(Incoming) + Send + Sync>;

pub(super) struct Runtime {
    pub(super) machine: Machine,
    pub(super) mailbox: Mailbox,
    host: Arc<dyn Host>,
    pub(super) handlers: HashMap<CommId, Handler>,
    pub(super) listeners: HashMap<Ticket, (Binding, Greeter)>,
    pub(super) watches: HashMap<CommId, Watch>,
    pub(super) on_card_death: Option<Box<dyn FnOnce() + Send>>,
    /// Those whose peers were found dead at the last look. What those had sent has come in since.
    bereaved: Vec<CommId>,
    next_look: Instant,
    /// Only `Admit` and `Report`.
    deliveries: VecDeque<Action>,
    /// When the thread will wake by itself.
    alarm: Option<Instant>,
    pub(super) closing: bool,
}

impl Runtime {
    pub(super) fn new(machine: Machine, mailbox: Mailbox, host: Arc<dyn Host>) -> Self {
        let (handlers, listeners, watches, bereaved, deliveries, alarm, closing) =
            Default::default();
        let next_look = Instant::now();
        Self {
            machine,
            mailbox,
            host,
            handlers,
            listeners,
            watches,
            on_card_death: None,
            bereaved,
            next_look,
            deliveries,
            alarm,
            closing,
        }
    }

    /// Carries out what the machine has asked for and takes in what has come, until neither is left.
    pub(super) fn settle(&mut self, now: Instant) {
        loop {
            while let Some((back, datagram)) = self.mailbox.receive() {
                self.machine.receive(now, &back, &datagram);
            }
            self.machine.actions().into_iter().for_each(|action| self.carry_out(action));
            if !self.mailbox.flush() {
                return;
            }
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Send(path, datagram) => return self.mailbox.send(path, datagram),
            Action::Retire(id) => return drop(self.watches.remove(&id)),
            Action::Admit(id, ref arrival) => {
                let watch = self.host.watch(&arrival.path, Seat::of(arrival.remote_id));
                self.watches.extend(watch.map(|watch| (id, watch)));
            }
            // The port may have changed hands since the request was sent.
            Action::Report(id, Event::Accepted(_)) => {
                let peer = self.machine.terms(id).zip(self.machine.remote_id(id));
                let watch =
                    peer.and_then(|(terms, peer)| self.host.watch(&terms.path, Seat::of(peer)));
                self.watches.extend(watch.map(|watch| (id, watch)));
            }
            Action::Report(id, _) if self.machine.terms(id).is_none() => {
                self.watches.remove(&id);
            }
            Action::Report(..) => {}
        }
        self.deliveries.push_back(action);
    }

    fn look_at_peers(&mut self, now: Instant) {
        self.next_look = now + WATCH_PERIOD;
        self.bereaved.drain(..).for_each(|id| self.machine.peer_died(now, id));
        self.bereaved.extend(self.watches.extract_if(|_, is_gone| is_gone()).map(|gone| gone.0));
    }

    fn deadline(&self) -> Option<Instant> {
        let is_watching = !self.watches.is_empty() || !self.bereaved.is_empty();
        self.machine.deadline().into_iter().chain(is_watching.then_some(self.next_look)).min()
    }

    /// Wakes the thread if a call has given it something to do before it meant to wake.
    pub(super) fn rouse(&self) {
        let sooner = self.deadline().is_some_and(|due| self.alarm.is_none_or(|alarm| due < alarm));
        if sooner || self.closing || !self.deliveries.is_empty() {
            self.wake();
        }
    }

    pub(super) fn wake(&self) {
        self.mailbox.reader.get().into_iter().for_each(Thread::unpark);
    }

    fn greeter(&self, service: ServiceId, arrival: &Arrival) -> Option<(Binding, Greeter)> {
        let destination = introduction(&arrival.offer.private_data).map(|ends| ends.1);
        let takes = |binding: &Binding| binding.service() == service && binding.takes(destination);
        self.listeners.values().find(|(binding, _)| takes(binding)).cloned()
    }
}

/// The work of the manager's thread.
pub(super) fn serve(runtime: &Mutex<Runtime>, owner: &Weak<Owner>) {
    lock(runtime).mailbox.reader.get_or_init(thread::current);
    loop {
        let (mut locked, now) = (lock(runtime), Instant::now());
        if locked.closing {
            return;
        }
        if locked.mailbox.device.check_alive().is_err()
            && let Some(handler) = locked.on_card_death.take()
        {
            drop(locked);
            handler();
            continue;
        }
        if locked.deliveries.is_empty() {
            locked.mailbox.arm();
            locked.settle(now);
            if now >= locked.next_look {
                locked.look_at_peers(now);
            }
            locked.machine.tick(now);
            locked.settle(now);
        }
        match locked.deliveries.pop_front() {
            Some(Action::Report(id, event)) => {
                let handler = locked.handlers.get(&id).cloned();
                drop(locked);
                if let Some(handler) = handler {
                    handler(event);
                }
            }
            Some(Action::Admit(id, arrival)) => {
                let Some((binding, greeter)) = locked.greeter(arrival.service, &arrival) else {
                    locked.machine.refuse(now, id, Reason::INVALID_SERVICE_ID);
                    continue;
                };
                drop(locked);
                if let Some(owner) = owner.upgrade() {
                    greeter(Incoming::new(Connection::new(Manager(owner), id), &binding, *arrival));
                }
            }
            _ => {
                let alarm = locked.deadline();
                locked.alarm = alarm;
                drop(locked);
                alarm.map_or_else(thread::park, |alarm| {
                    thread::park_timeout(alarm.saturating_duration_since(Instant::now()));
                });
            }
        }
    }
}
