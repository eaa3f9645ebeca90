//! The two machines, and the wire between them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use umlx5_cm::*;
use umlx5_hw::Qpn;
use umlx5_wire::PathRecord;
use umlx5_wire::cm::{CommId, Datagram, Message};
use umlx5_wire::ip::ServiceId;

pub(crate) const CLIENT: usize = 0;
pub(crate) const SERVER: usize = 1;
pub(crate) const SERVICE: ServiceId = ServiceId(0x0106_1c06);

/// How long each copy of a message takes. With none it is lost.
type Fate = Box<dyn FnMut(&Message) -> Vec<Duration>>;

/// Its receiver, the way back and its bytes.
type Packet = (usize, PathRecord, [u8; 256]);

pub(crate) struct Wire {
    pub(crate) now: Instant,
    pub(crate) machines: [Machine; 2],
    pub(crate) arrivals: Vec<(CommId, Arrival)>,
    pub(crate) events: [Vec<(CommId, Event)>; 2],
    pub(crate) sent: Vec<Datagram>,
    pub(crate) fate: Fate,
    in_flight: BTreeMap<(Instant, usize, usize), Packet>,
}

pub(crate) fn machine(side: usize, seed: u32) -> Machine {
    Machine::new(
        Identity { guid: 100 + side as u64, ack_delay: 16 },
        Seat(side.try_into().unwrap()),
        seed,
    )
}

pub(crate) fn path() -> PathRecord {
    let path = PathRecord::new().with_local_lid(1).with_remote_lid(2);
    path.with_local_gid([1; 16]).with_remote_gid([2; 16]).with_mtu(4).with_packet_life(18)
}

pub(crate) fn offer(number: u32) -> Offer {
    let private_data = number.to_be_bytes().into();
    Offer { qpn: Qpn(number), psn: number + 1000, private_data, ..Offer::default() }
}

impl Wire {
    pub(crate) fn new() -> Self {
        Self {
            now: Instant::now(),
            machines: [machine(CLIENT, u32::MAX), machine(SERVER, 7)],
            arrivals: Vec::new(),
            events: Default::default(),
            sent: Vec::new(),
            fate: Box::new(|_| vec![Duration::ZERO]),
            in_flight: BTreeMap::new(),
        }
    }

    /// Loses the next `count` messages that are `lost`.
    pub(crate) fn lose(&mut self, mut count: usize, lost: fn(&Message) -> bool) {
        self.fate = Box::new(move |message| {
            let is_lost = lost(message) && count > 0;
            count -= usize::from(is_lost);
            if is_lost { vec![] } else { vec![Duration::ZERO] }
        });
    }

    fn collect(&mut self) {
        for side in [CLIENT, SERVER] {
            for action in self.machines[side].actions() {
                match action {
                    Action::Send(path, datagram) => {
                        for (copy, delay) in (self.fate)(&datagram.message).into_iter().enumerate()
                        {
                            let packet = (1 - side, path.reversed(), datagram.to_bytes());
                            self.in_flight
                                .insert((self.now + delay, self.sent.len(), copy), packet);
                        }
                        self.sent.push(*datagram);
                    }
                    Action::Admit(id, arrival) => self.arrivals.push((id, *arrival)),
                    Action::Report(id, event) => self.events[side].push((id, event)),
                    Action::Retire(_) => {}
                }
            }
        }
    }

    /// Lets `time` pass.
    pub(crate) fn run(&mut self, time: Duration) {
        let end = self.now + time;
        for _ in 0..100_000 {
            self.collect();
            let packet = self.in_flight.keys().next().map(|key| key.0);
            let next = self.machines.iter().filter_map(Machine::deadline).chain(packet).min();
            let Some(next) = next.filter(|&next| next <= end) else { return self.now = end };
            self.now = next;
            if packet == Some(next) {
                let (side, back, bytes) = self.in_flight.pop_first().unwrap().1;
                self.machines[side].receive(next, &back, &Datagram::parse(&bytes).unwrap());
            }
            self.machines.iter_mut().for_each(|machine| machine.tick(next));
        }
        panic!("the machines never rest");
    }

    /// Makes a call on one side, and delivers what follows at once.
    pub(crate) fn call<T>(
        &mut self,
        side: usize,
        call: impl FnOnce(&mut Machine, Instant) -> T,
    ) -> T {
        let result = call(&mut self.machines[side], self.now);
        self.run(Duration::ZERO);
        result
    }

    pub(crate) fn connect(&mut self, offer: &Offer) -> CommId {
        self.call(CLIENT, |it, now| it.connect(now, (path(), SERVICE), Transport::Rc, offer))
            .unwrap()
    }

    /// Takes the events of one side.
    pub(crate) fn heard(&mut self, side: usize) -> Vec<Event> {
        self.events[side].drain(..).map(|heard| heard.1).collect()
    }
}
