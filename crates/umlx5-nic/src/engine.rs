//! All of a card's state, and the order in which its work gets done.
//!
//! A [`Engine::pass`] does what can be done now and reads no clock. A [`Engine::tick`] does what
//! depends on time. Neither waits for a peer.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use umlx5_fabric::{Board, Member, Space};
use umlx5_hw::caps::Port;
use umlx5_hw::qp::QpState;
use umlx5_hw::{QpAlarm, Qpn};

use crate::command::{Numbers, UserMemory};
use crate::cq::Reports;
use crate::inject::Injector;
use crate::key::Keys;
use crate::memory::Pieces;
use crate::model::Capabilities;
use crate::neighbour::Neighbours;
use crate::qp::{Blame, Qp};
use crate::roce::{Capture, Medium};
use crate::srq::Srq;
use crate::transport::{Lookouts, Steering, Wire, WqeBuffer};
use crate::watch::Watch;
use crate::{Fault, Witness};

/// How often doorbell records are swept and dead neighbours dropped.
const HOUSEKEEPING: Duration = Duration::from_millis(10);
/// How many rounds of that a link must be idle for before it is no longer polled.
const PARK_EVERY: u32 = 16;
/// A neighbour that has answered nothing for this long is not polling after all, and is woken.
const NUDGE_AFTER: Duration = Duration::from_micros(10);
/// After this long it may be stopped.
const RESCUE_AFTER: Duration = Duration::from_millis(1);
/// After this long, datagrams that find no room on its link are dropped.
const DEAF_AFTER: Duration = Duration::from_millis(250);

pub(crate) struct Engine {
    pub(crate) neighbours: Neighbours,
    pub(crate) qps: Board<Box<Qp>>,
    pub(crate) core: Core,
    pub(crate) scratch: Scratch,
    pub(crate) domains: Numbers,
    pub(crate) xrc_domains: Numbers,
    pub(crate) doorbell_pages: Numbers,
    pub(crate) user: UserMemory,
    /// The queue pairs in each multicast group.
    pub(crate) groups: BTreeMap<[u8; 16], Vec<Qpn>>,
    /// Its share of queue pair 1.
    pub(crate) management: Option<Qpn>,
    pub(crate) device_memory: Vec<umlx5_fabric::Segment>,
    /// Send queues that can go on.
    pub(crate) runnable: VecDeque<Qpn>,
    pub(crate) timers: BTreeSet<(Instant, Qpn)>,
    pub(crate) watch: Watch,
    /// There is something that the thread's present sleep did not allow for.
    pub(crate) wants_thread: bool,
    /// How many polls in a row have found nothing to do.
    pub(crate) idle_polls: u32,
    /// How many requests have failed or been refused.
    pub(crate) failures: u64,
    attempts: u64,
    next_housekeeping: Instant,
}

/// What a queue pair works with.
pub(crate) struct Core {
    pub(crate) caps: Capabilities,
    pub(crate) port: Port,
    pub(crate) wire: Option<Wire>,
    pub(crate) capture: Option<Capture>,
    pub(crate) injector: Option<Box<Injector>>,
    /// Injected faults have taken the port down, or killed the card.
    pub(crate) is_cut_off: bool,
    pub(crate) is_dead: bool,
    pub(crate) keys: Keys,
    pub(crate) srqs: Board<Box<Srq>>,
    pub(crate) reports: Reports,
    pub(crate) lookouts: Lookouts,
    pub(crate) witness: Option<Arc<dyn Witness>>,
    pub(crate) steering: Option<Steering>,
    /// A coarse clock: how often housekeeping has been done.
    pub(crate) rounds: u32,
    /// The caller should give up its processor once it has let go of the lock.
    pub(crate) should_yield: bool,
    pub(crate) member: Arc<Member>,
}

/// Buffers that are reused, so that moving data allocates nothing.
#[derive(Default)]
pub(crate) struct Scratch {
    pub(crate) wqe: WqeBuffer,
    pub(crate) pieces: Pieces,
    pub(crate) table: Vec<u8>,
}

/// Who runs a pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Runner {
    /// The program, which will be back in a moment.
    Poller,
    /// The thread, which may sleep next.
    Thread,
}

impl Engine {
    pub(crate) fn new(member: &Arc<Member>, device: u8, caps: Capabilities, now: Instant) -> Self {
        Self {
            neighbours: Neighbours::default(),
            qps: Board::new(member, Space::QueuePairs),
            core: Core {
                caps,
                port: caps.port(device),
                wire: None,
                capture: None,
                injector: None,
                is_cut_off: false,
                is_dead: false,
                keys: Keys::new(member, caps),
                srqs: Board::new(member, Space::SharedQueues),
                witness: None,
                steering: None,
                rounds: 0,
                reports: Reports::default(),
                lookouts: Lookouts::new(member),
                should_yield: false,
                member: member.clone(),
            },
            scratch: Scratch::default(),
            domains: Numbers::default(),
            xrc_domains: Numbers::apart_from_others(member),
            doorbell_pages: Numbers::default(),
            user: UserMemory::default(),
            groups: BTreeMap::new(),
            management: None,
            device_memory: Vec::new(),
            runnable: VecDeque::new(),
            timers: BTreeSet::new(),
            watch: Watch::default(),
            wants_thread: false,
            idle_polls: 0,
            failures: 0,
            attempts: 0,
            next_housekeeping: now + HOUSEKEEPING,
        }
    }

    /// Connects the port. Strangers can then send to it, so its numbers become hard to guess.
    pub(crate) fn plug_in(&mut self, medium: Box<dyn Medium>) {
        self.core.wire = Some(Wire::new(medium));
        self.core.keys.scatter();
        self.qps.scatter();
    }

    /// Never zero, which is the attempt of a queue pair that cannot send.
    pub(crate) fn next_attempt(&mut self) -> u64 {
        self.attempts += 1;
        self.attempts
    }

    #[inline]
    pub(crate) fn ring_doorbell(&mut self, qpn: Qpn) {
        self.run_send_queue(qpn);
        // A program that posts and never polls makes room for itself.
        let Some(qp) = self.qps.get_mut(qpn.0) else { return };
        qp.send.state.announced = true;
        if qp.send.state.queued {
            self.collect_for(qpn);
        }
    }

    /// Gives everything that has work one turn, and returns how many packets and queues moved.
    #[inline]
    pub(crate) fn pass(&mut self, runner: Runner) -> usize {
        if self.core.member.has_callers() {
            self.neighbours.answer_callers(&self.core.member);
        }
        let mut moved = 0;
        for place in 0..self.neighbours.active.len() {
            let index = self.neighbours.active[place];
            moved += self.serve(index);
            let neighbour = &mut self.neighbours[index];
            if !neighbour.sent.is_empty() {
                if neighbour.is_overdue() || runner == Runner::Thread {
                    neighbour.refresh();
                }
                moved += self.exchange_replies(index);
            }
        }
        if self.core.is_wire_warm() {
            moved += self.pass_wire(runner);
        }
        for _ in 0..self.runnable.len() {
            let Some(qpn) = self.runnable.pop_front() else { break };
            self.run_queued(qpn);
            moved += 1;
        }
        if self.watch.has_suspects() {
            moved += self.look_at_suspects();
        }
        moved
    }

    /// Collects a neighbour's replies, and gives the room that they leave to the queues that wait.
    #[inline]
    pub(crate) fn exchange_replies(&mut self, index: usize) -> usize {
        let collected = self.collect(index);
        if collected != 0 {
            while let Some(qpn) = self.neighbours[index].blocked.pop_front() {
                let waiting = self.neighbours[index].blocked.len();
                self.run_queued(qpn);
                if self.neighbours[index].blocked.len() > waiting {
                    break;
                }
            }
            self.neighbours.announce(index);
        }
        collected
    }

    fn run_queued(&mut self, qpn: Qpn) {
        if let Some(qp) = self.qps.get_mut(qpn.0) {
            qp.send.state.queued = false;
            self.run_send_queue(qpn);
        }
    }

    /// Does what is due at `now`, and returns how long it is until more could be.
    pub(crate) fn tick(&mut self, now: Instant) -> Duration {
        self.expire_timers(now);
        self.time_out_flights(now);
        if now >= self.next_housekeeping {
            self.keep_house(now);
        }
        let mut next = self.next_housekeeping;
        next = self.core.reports.release_events(now).map_or(next, |due| next.min(due));
        for place in 0..self.neighbours.active.len() {
            let due = self.see_to_stall(self.neighbours.active[place], now);
            next = due.map_or(next, |due| next.min(due));
        }
        if self.core.injector.is_some() {
            next = self.inject_due(now).map_or(next, |due| next.min(due));
        }
        next = self.timers.first().map_or(next, |timer| next.min(timer.0));
        next.saturating_duration_since(now).min(self.watch.nap(now))
    }

    /// Wakes a neighbour that leaves packets unanswered, and rescues them if that does not help.
    /// A neighbour that lives is never timed out, so a program may sit at a breakpoint.
    fn see_to_stall(&mut self, index: usize, now: Instant) -> Option<Instant> {
        let neighbour = &mut self.neighbours[index];
        if std::mem::take(&mut neighbour.replied) || neighbour.sent.is_empty() {
            neighbour.stall = None;
        }
        let copying = neighbour.sent.front()?.copying_time();
        let (since, due) = neighbour.stall.get_or_insert((now, now + NUDGE_AFTER + copying));
        let stalled = now - *since;
        if now >= *due {
            *due = now + (stalled / 4).clamp(RESCUE_AFTER, HOUSEKEEPING);
            neighbour.peer.attention().insist();
            if stalled >= DEAF_AFTER && !std::mem::replace(&mut neighbour.deaf, true) {
                self.runnable.extend(neighbour.blocked.drain(..));
            }
            if stalled >= RESCUE_AFTER {
                self.rescue(index);
            }
        }
        // The thread is woken by a reply, so it need not get up early just to nudge.
        self.neighbours[index].stall.map(|(_, due)| due.max(now + RESCUE_AFTER))
    }

    fn keep_house(&mut self, now: Instant) {
        (self.next_housekeeping, self.core.rounds) =
            (now + HOUSEKEEPING, self.core.rounds.wrapping_add(1));
        for index in self.neighbours.gone(&self.core.member) {
            self.bury(index);
        }
        if self.core.rounds.is_multiple_of(PARK_EVERY) {
            self.neighbours.park_idle();
        }
        self.sweep();
        self.core.reports.sweep();
        self.keep_wire();
    }

    /// What a dead neighbour sent or acknowledged still counts. The rest is lost, as on a wire.
    fn bury(&mut self, index: usize) {
        while self.serve(index) != 0 {}
        self.neighbours[index].refresh();
        self.collect(index);
        self.core.lookouts.forget(self.neighbours[index].peer.id());
        let gone = self.neighbours.remove(index, &self.core.member);
        gone.sent.iter().for_each(|sent| self.lost(sent));
        gone.stand_ins.into_values().for_each(|stand_in| self.dismiss(stand_in));
        self.runnable.extend(gone.blocked);
    }

    /// Fails the queue pairs of every CQ that has overflowed.
    #[cold]
    pub(crate) fn fail_overrun(&mut self) {
        while let Some((cq, number)) = self.core.reports.overrun.pop() {
            let working = |qp: &&Qp| !matches!(qp.context.state(), QpState::RESET | QpState::ERROR);
            let users = self
                .qps
                .values()
                .map(|qp| &**qp)
                .filter(|qp| qp.send.cq == cq || qp.receive.cq == cq);
            for qpn in users.filter(working).map(|qp| qp.number).collect::<Vec<_>>() {
                self.fail(qpn, Blame::Alarm(QpAlarm::Fatal), Fault::CqOverrun(number));
            }
        }
    }
}
