//! Faults on request. They belong to one open device, and end with it.
//!
//! Until one is set the engine has no [`Injector`], and pays one untaken branch for each request.

mod memlock;
mod plan;

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use umlx5_hw::Event;
use umlx5_hw::command::Command;

pub(crate) use memlock::Memlock;
pub use plan::{FAULTS, Injection, Plan, PlanError, Syntax};

use crate::Refusal;
use crate::cq::Reports;
use crate::engine::Engine;

/// The faults that the engine carries out.
#[derive(Default)]
pub(crate) struct Injector {
    command: Option<Command>,
    commands: Countdown,
    pub(crate) umrs: Countdown,
    pub(crate) requests: Countdown,
    pub(crate) impairment: Impairment,
    /// Changes of the port and the card that are still to come, in order.
    schedule: Vec<(Instant, Injection)>,
}

/// How many more it takes to reach the one that fails, or zero.
#[derive(Default)]
pub(crate) struct Countdown(u64);

impl Countdown {
    fn to(nth: NonZeroU64) -> Self {
        Self(nth.get())
    }

    /// Counts one, and returns whether it is to fail.
    pub(crate) fn strikes(&mut self) -> bool {
        let strikes = self.0 == 1;
        self.0 = self.0.saturating_sub(1);
        strikes
    }
}

/// What befalls the packets that a card sends.
#[derive(Clone)]
pub(crate) struct Impairment {
    loss: f64,
    pub(crate) delay: Duration,
    chance: fastrand::Rng,
}

impl Default for Impairment {
    fn default() -> Self {
        Self { loss: 0.0, delay: Duration::ZERO, chance: fastrand::Rng::with_seed(0) }
    }
}

impl Impairment {
    pub(crate) fn is_harmless(&self) -> bool {
        self.loss == 0.0 && self.delay.is_zero()
    }

    /// Whether the next packet is lost.
    pub(crate) fn loses(&mut self) -> bool {
        self.loss > 0.0 && self.chance.f64() < self.loss
    }
}

impl Injector {
    /// Commands that the driver gives in the background are not counted, as their timing varies.
    #[cold]
    pub(crate) fn admit(&mut self, command: Command) -> Result<(), Refusal> {
        let is_background =
            || rustix::thread::name().is_ok_and(|name| name.to_bytes().starts_with(b"umlx5-"));
        let counts = self.commands.0 != 0
            && self.command.is_none_or(|chosen| chosen == command)
            && !is_background();
        if counts && self.commands.strikes() { Err(Refusal::Injected) } else { Ok(()) }
    }
}

impl Engine {
    /// Sets those of `plan` that are the engine's.
    #[cold]
    pub(crate) fn inject(&mut self, plan: &Plan, now: Instant) {
        if self.core.is_dead {
            return;
        }
        let mut injector = self.core.injector.take().unwrap_or_default();
        for &injection in &plan.0 {
            match injection {
                Injection::FailCommand(command, nth) => {
                    (injector.command, injector.commands) = (command, Countdown::to(nth));
                }
                Injection::FailUmr(nth) => injector.umrs = Countdown::to(nth),
                Injection::FailRequest(nth) => injector.requests = Countdown::to(nth),
                Injection::Drop(share) => injector.impairment.loss = share,
                Injection::Delay(time) => injector.impairment.delay = time,
                Injection::Seed(seed) => injector.impairment.chance.seed(seed),
                Injection::PortDown(after)
                | Injection::PortUp(after)
                | Injection::KillCard(after) => injector.schedule.push((now + after, injection)),
                Injection::None => {
                    *injector = Injector::default();
                    injector.schedule.push((now, Injection::PortUp(Duration::ZERO)));
                }
                Injection::FailRegistration(_)
                | Injection::Memlock(_)
                | Injection::SlowFirmware(_) => {}
            }
        }
        injector.schedule.sort_by_key(|(due, _)| *due);
        self.core.injector = Some(injector);
        self.impair_wire();
        self.inject_due(now);
        if plan.0.contains(&Injection::None) {
            self.end_delays(now);
        }
        self.core.reports.wants_timer = true;
    }

    /// Carries out what is due at `now`, and returns when more will be.
    #[cold]
    pub(crate) fn inject_due(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let schedule = &mut self.core.injector.as_mut()?.schedule;
            match schedule.first().copied() {
                Some((due, injection)) if due <= now => {
                    schedule.remove(0);
                    match injection {
                        Injection::KillCard(_) => self.die(),
                        _ => self.set_port(matches!(injection, Injection::PortUp(_))),
                    }
                }
                next => {
                    let times = next.map(|(due, _)| due).into_iter();
                    return times.chain(self.release_delayed(now)).min();
                }
            }
        }
    }

    fn set_port(&mut self, active: bool) {
        if std::mem::replace(&mut self.core.is_cut_off, !active) != active {
            return;
        }
        // Peers that work unaided must find the port down too.
        for qp in self.qps.values() {
            if active { self.show(qp.number) } else { self.hide(qp.number) }
        }
        self.impair_wire();
        self.core.reports.events.push(Event::Port { active });
    }

    /// The driver frees the memory of a dead card's objects without asking, so none may be left.
    fn die(&mut self) {
        for qpn in self.qps.values().map(|qp| qp.number).collect::<Vec<_>>() {
            // It exists as one or the other, which is all that these ask.
            if self.destroy_qp(qpn.0).is_err() {
                let _ = self.drain_target(qpn.0).and_then(|()| self.destroy_target(qpn.0));
            }
        }
        self.core.keys.destroy_all();
        self.core.srqs =
            umlx5_fabric::Board::new(&self.core.member, umlx5_fabric::Space::SharedQueues);
        let mut events = std::mem::take(&mut self.core.reports.events);
        events.push(Event::InternalError);
        self.core.reports = Reports::default();
        (self.core.reports.events, self.core.injector, self.core.is_dead) = (events, None, true);
        self.impair_wire();
    }
}
