//! The initiator: one remote disk, over as many connections as it takes.
//!
//! When a connection ends, its commands are finished first and the next queue pair is made afterwards.
//! They are sent again only once the target has shown that it has the same disk.

mod channel;
mod keys;
mod login;
mod options;
mod recovery;
mod request;
mod survey;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use umlx5::{Domain, Memory};

use crate::idle::{Idle, unparker};
use crate::{DiskInfo, Error, Result};
use channel::{Channel, Fate};
use keys::Pools;
pub use options::{InitiatorOptions, Registration, Timeouts};
use recovery::{Owed, Recovery, Step};
use request::{Command, Failure};
pub use request::{Done, Request};

/// How long a target that is busy or not ready is left alone.
const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// How often to look whether a login has ended.
const LOGIN_CHECK: Duration = Duration::from_millis(2);

/// All that it takes to log in.
#[derive(Clone)]
struct Route {
    domain: Domain,
    pools: Pools,
    address: SocketAddr,
    id: [u8; 16],
    options: InitiatorOptions,
}

impl Route {
    fn reach(&self) -> Result<(Channel, DiskInfo)> {
        let mut channel = Channel::log_in(self)?;
        let info = survey::disk(&mut channel, self.options.lun)?;
        Ok((channel, info))
    }
}

/// A remote disk. [`InitiatorOptions`] makes one, and dropping it logs out.
///
/// It works on its caller's thread: [submit](Self::submit) any number of requests, and then
/// [poll](Self::poll) or [wait](Self::wait), which sends them. They can run and end in any order.
pub struct Initiator {
    channel: Option<Channel>,
    login: Option<JoinHandle<Result<(Channel, DiskInfo)>>>,
    route: Route,
    info: DiskInfo,
    waiting: VecDeque<Command>,
    done: VecDeque<Done>,
    unfinished: usize,
    recovery: Recovery,
    /// When `recovery` is to be asked next.
    alarm: Option<Instant>,
    /// Nothing is sent before this.
    pause: Option<Instant>,
    /// The last reason for having no connection that was logged.
    complaint: String,
}

impl Initiator {
    fn new(route: Route) -> Result<Self> {
        let ((channel, info), recovery) = (route.reach()?, Recovery::new(route.options.timeouts));
        let (login, waiting, done, unfinished, alarm, pause, complaint) = Default::default();
        let channel = Some(channel);
        Ok(Self {
            channel,
            login,
            route,
            info,
            waiting,
            done,
            unfinished,
            recovery,
            alarm,
            pause,
            complaint,
        })
    }

    /// What the disk said of itself, with limits that this end can meet too.
    pub fn info(&self) -> &DiskInfo {
        &self.info
    }

    /// Where to get buffers that the target reaches fastest.
    pub fn domain(&self) -> &Domain {
        &self.route.domain
    }

    /// The kind that it uses.
    pub fn registration(&self) -> Registration {
        self.route.pools.registration()
    }

    /// How many requests have been submitted, and not handed back.
    pub fn unfinished(&self) -> usize {
        self.unfinished
    }

    /// Queues `request`. Even one that is wrong ends in a [`Done`], with `id` and its memory.
    pub fn submit(&mut self, id: u64, request: Request) {
        self.unfinished += 1;
        match request.into_command(id, &self.info, self.route.options.pieces, &self.route.domain) {
            Ok(command) => self.waiting.push_back(command),
            Err(done) => self.done.push_back(done),
        }
    }

    /// Takes a request that is done. If there is none, it does all that can be done without waiting.
    pub fn poll(&mut self) -> Option<Done> {
        if self.done.is_empty() {
            self.turn(Instant::now());
        }
        self.done.pop_front().inspect(|_| self.unfinished -= 1)
    }

    /// As [`Self::poll`], but has the task woken when there may be more to do. Time passing wakes
    /// nobody, so it must also be called by the [deadline](Self::deadline).
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Done> {
        loop {
            if let Some(done) = self.poll() {
                return Poll::Ready(done);
            } else if self.channel.as_mut().is_none_or(|it| it.poll_ready(context).is_pending()) {
                return Poll::Pending;
            }
        }
    }

    /// When it next has something to do, if nothing arrives before.
    pub fn deadline(&self) -> Option<Instant> {
        self.alarm.into_iter().chain(self.pause).min()
    }

    /// Waits for a request to be done. `None` if none is [unfinished](Self::unfinished).
    pub fn wait(&mut self) -> Option<Done> {
        let mut idle = Idle::default();
        while self.unfinished != 0 {
            if let Some(done) = self.poll() {
                return Some(done);
            } else if idle.spins() {
                continue;
            } else if let Poll::Ready(done) = self.poll_next(&mut Context::from_waker(&unparker()))
            {
                return Some(done);
            }
            match self.deadline() {
                Some(time) => thread::park_timeout(time.saturating_duration_since(Instant::now())),
                None => thread::park(),
            }
        }
        None
    }

    /// Carries out `request` while no other is unfinished, and returns its memory.
    pub fn run(&mut self, request: Request) -> Result<Memory> {
        if self.unfinished != 0 {
            return Err(Error::Invalid("other requests are unfinished"));
        }
        self.submit(0, request);
        let done = self.wait().expect("one is unfinished");
        done.result.map(|()| done.memory)
    }

    fn turn(&mut self, now: Instant) {
        self.send(now);
        self.channel.iter_mut().for_each(Channel::poll);
        loop {
            if let Some(failure) = self.channel.as_mut().and_then(|it| it.failure.take()) {
                self.disconnect(now, failure);
            }
            if let Some(worked) = self.channel.as_mut().and_then(|it| it.managed.take()) {
                self.recovery.managed(now, worked);
                self.alarm = Some(now);
            }
            self.collect(now, None);
            if self.alarm.is_some_and(|alarm| alarm <= now) {
                self.recover(now);
            } else if !self.send(now) {
                break;
            }
        }
    }

    /// Says whether any command went.
    fn send(&mut self, now: Instant) -> bool {
        let before = self.waiting.len();
        self.pause.take_if(|end| *end <= now);
        if let Some(channel) = self.channel.as_mut().filter(|_| before != 0 && self.pause.is_none())
        {
            channel.send(&mut self.waiting, now);
            self.alarm = self.alarm.or_else(|| channel.owed().map(|_| now));
        }
        self.waiting.len() != before
    }

    /// Deals with the commands that have left the channel, which has been `lost` or goes on.
    fn collect(&mut self, now: Instant, lost: Option<&Arc<Error>>) {
        let mut again = 0;
        while let Some((mut command, fate)) =
            self.channel.as_mut().and_then(|it| it.ended.pop_front())
        {
            let verdict = match fate {
                Fate::Answered(response) => command.judge(&response),
                Fate::Unanswered => Err(Failure::Transient(Error::TimedOut)),
                Fate::Unsent(error) => Err(Failure::Final(error)),
            };
            match verdict {
                Ok(()) if command.becomes_flush() => self.waiting.push_back(command),
                Ok(()) => self.done.push_back(command.end(Ok(()))),
                Err(Failure::Final(error)) => self.done.push_back(command.end(Err(error))),
                Err(Failure::Transient(error)) => {
                    self.pause = Some(now + RETRY_PAUSE);
                    let cause = lost.cloned().unwrap_or_else(|| error.into());
                    if let Some(command) = self.persevere(command, now, now, &cause) {
                        self.waiting.insert(again, command);
                        again += 1;
                    }
                }
            }
        }
    }

    /// Returns a command that has been in trouble `since` then or longer, unless it is time it failed.
    fn persevere(
        &mut self,
        mut command: Command,
        now: Instant,
        since: Instant,
        cause: &Arc<Error>,
    ) -> Option<Command> {
        if !self.recovery.gives_up(now, *command.troubled.get_or_insert(since)) {
            return Some(command);
        }
        self.done.push_back(command.end(Err(Error::GaveUp(cause.clone()))));
        None
    }

    fn recover(&mut self, now: Instant) {
        if let Some(login) = self.login.take_if(|login| login.is_finished()) {
            self.end_login(
                now,
                login.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            );
        }
        let address = self.route.address;
        let owed = self.channel.as_ref().and_then(Channel::owed);
        match (self.recovery.step(now, owed), &mut self.channel) {
            (Step::Wait(time), _) => {
                self.alarm = self.login.as_ref().map(|_| now + LOGIN_CHECK).or(time)
            }
            (Step::Probe, Some(channel)) => channel.probe(),
            (Step::Abort(tag), Some(channel)) => {
                log::warn!("{address}: a command has timed out; aborting it");
                channel.manage(Some(tag));
            }
            (Step::Reset, Some(channel)) => {
                log::warn!("{address}: the abort failed; resetting the disk");
                channel.manage(None);
            }
            (Step::Connect, _) => {
                let route = self.route.clone();
                match thread::Builder::new().name("srp-login".into()).spawn(move || route.reach()) {
                    Ok(login) => self.login = Some(login),
                    Err(error) => self.end_login(now, Err(error.into())),
                }
            }
            _ if matches!(owed, Some((Owed::Credits, _))) => {
                self.disconnect(now, Error::Protocol("it grants no credits"));
            }
            _ => self.disconnect(now, Error::TimedOut),
        }
    }

    fn disconnect(&mut self, now: Instant, cause: Error) {
        let cause = Arc::new(cause);
        self.channel.iter_mut().for_each(Channel::close);
        self.collect(now, Some(&cause));
        self.channel = None;
        self.stay_down(now, &cause);
    }

    fn end_login(&mut self, now: Instant, outcome: Result<(Channel, DiskInfo)>) {
        let is_same = |new: &DiskInfo, old: &DiskInfo| {
            (&new.name, &new.serial, new.block_size) == (&old.name, &old.serial, old.block_size)
                && new.blocks >= old.blocks
        };
        match outcome {
            Ok((channel, info)) if is_same(&info, &self.info) => {
                log::info!("{}: reconnected", self.route.address);
                (self.channel, self.complaint) = (Some(channel), String::new());
                self.recovery.connected();
            }
            outcome => self.stay_down(now, &outcome.err().unwrap_or(Error::DifferentDisk).into()),
        }
    }

    fn stay_down(&mut self, now: Instant, cause: &Arc<Error>) {
        let complaint = cause.to_string();
        if complaint != self.complaint {
            log::warn!("{}: reconnecting: {complaint}", self.route.address);
        }
        let since = self.recovery.lost(now);
        (self.complaint, self.alarm) = (complaint, Some(now));
        for command in std::mem::take(&mut self.waiting) {
            let kept = self.persevere(command, now, since, cause);
            self.waiting.extend(kept);
        }
    }
}
