//! Many connections at once, between programs that act at random, over a bad wire.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use umlx5_cm::*;
use umlx5_hw::qp::QpState;
use umlx5_wire::cm::{CommId, Reason};

use crate::wire::*;

const CONNECTIONS: u32 = 20;

/// What a program knows of an end that it holds.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Asked,
    Offered(u32),
    Replied,
    Established,
    Closed,
}

struct Storm {
    wire: Wire,
    rng: Rng,
    held: [HashMap<CommId, Stage>; 2],
    established: usize,
}

impl Storm {
    fn new(seed: u64) -> Self {
        let (mut wire, mut rng) = (Wire::new(), Rng::with_seed(seed));
        let mut weather = rng.fork();
        wire.fate = Box::new(move |_| {
            let copies = [0, 1, 1, 1, 2][weather.usize(..5)];
            (0..copies).map(|_| Duration::from_millis(weather.u64(..1000))).collect()
        });
        Self { wire, rng, held: Default::default(), established: 0 }
    }

    /// Checks that each event may follow the one before, and does what a program must.
    fn listen(&mut self) {
        for (id, arrival) in std::mem::take(&mut self.wire.arrivals) {
            self.held[SERVER].insert(id, Stage::Offered(arrival.offer.qpn.0));
        }
        for side in [CLIENT, SERVER] {
            for (id, event) in std::mem::take(&mut self.wire.events[side]) {
                let (machine, now) = (&mut self.wire.machines[side], self.wire.now);
                let stage = self.held[side].get_mut(&id).expect("no event after a release");
                *stage = match (*stage, &event) {
                    (Stage::Asked, Event::Accepted(offer)) => {
                        if let Some(terms) = machine.terms(id) {
                            let own = terms.attributes(QpState::READY_TO_SEND).unwrap().receive_psn;
                            assert_eq!(offer.psn % 100, own % 100, "the reply is another's");
                            machine.confirm(now, id).unwrap();
                        }
                        Stage::Established
                    }
                    (Stage::Replied, Event::Established) => {
                        self.established += 1;
                        Stage::Established
                    }
                    (Stage::Replied | Stage::Established, Event::Disconnected) => {
                        machine.disconnect(now, id);
                        Stage::Closed
                    }
                    (Stage::Closed, Event::TimeWaitOver) => Stage::Closed,
                    (stage, Event::Rejected(_)) if stage != Stage::Closed => Stage::Closed,
                    // Only if the other end has let go, and its last word was lost.
                    (Stage::Replied, Event::Unreachable) => Stage::Closed,
                    (stage, event) => panic!("{event:?} in {stage:?}"),
                };
            }
        }
    }

    fn act(&mut self, side: usize, wayward: bool) {
        let mut ends: Vec<_> = self.held[side].iter().map(|(&id, &stage)| (id, stage)).collect();
        ends.sort_by_key(|end| end.0);
        let (machine, now) = (&mut self.wire.machines[side], self.wire.now);
        for (id, stage) in ends {
            match (stage, self.rng.u8(..40)) {
                (_, 0) if wayward => {
                    machine.release(now, id);
                    self.held[side].remove(&id);
                }
                (Stage::Offered(_), 1) if wayward => {
                    machine.reject(now, id, Reason::CONSUMER_DEFINED, b"no").unwrap();
                    self.held[side].insert(id, Stage::Closed);
                }
                (Stage::Offered(number), 2..10) => {
                    let own = offer(number + 100 * self.rng.u32(1..100_000));
                    machine.accept(now, id, &own).unwrap();
                    self.held[side].insert(id, Stage::Replied);
                }
                (Stage::Established, 1..3) if wayward => machine.disconnect(now, id),
                _ => {}
            }
        }
    }

    fn blow(&mut self, wayward: bool) {
        for step in 0..400 {
            if step < CONNECTIONS {
                self.held[CLIENT].insert(self.wire.connect(&offer(step)), Stage::Asked);
            }
            self.wire.run(Duration::from_millis(self.rng.u64(..2000)));
            self.listen();
            self.act(CLIENT, wayward);
            self.act(SERVER, wayward);
        }
    }

    fn assert_nothing_is_left(mut self) {
        // A request that was on its way when the rest let go is let go of in a later round.
        for _ in 0..3 {
            self.listen();
            for side in [CLIENT, SERVER] {
                for (id, _) in self.held[side].drain() {
                    self.wire.machines[side].release(self.wire.now, id);
                }
            }
            self.wire.run(Duration::from_secs(3600));
        }
        assert!(self.wire.machines.iter().all(Machine::is_empty));
    }
}

fn for_each_seed(test: fn(Storm)) {
    for seed in 0..50 {
        println!("seed {seed}");
        test(Storm::new(seed));
    }
}

#[test]
fn every_connection_is_made_exactly_once() {
    for_each_seed(|mut storm| {
        storm.blow(false);
        assert_eq!([storm.established, storm.held[SERVER].len()], [CONNECTIONS as usize; 2]);
        storm.assert_nothing_is_left();
    });
}

#[test]
fn giving_up_at_any_moment_leaves_nothing() {
    for_each_seed(|mut storm| {
        storm.blow(true);
        assert!(storm.established > 0);
        storm.assert_nothing_is_left();
    });
}
