//! One connection of the initiator: its credits, its tags, and the keys of its commands.
//!
//! A command leaves its channel only once its keys are invalid, whether it was answered or not. Tags
//! are never used twice, so an answer that comes late brings nothing but its credits.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use slab::Slab;
use umlx5::{Batch, Completion, Memory, Op, Operation, Remote};
use zerocopy::IntoBytes;

use super::Route;
use super::keys::{Mapped, Pools};
use super::login::{self, SHORT_UNIT, Session};
use super::recovery::Owed;
use super::request::{Command, copy, pieces};
use crate::iu::layout::{CommandHeader, Descriptor, Management, Notice};
use crate::iu::{Function, Kind, Reply, Response, ResponseCode, encode_command};
use crate::scsi::lun_address;
use crate::{Error, Result};

/// The low bits of a command's tag are its slot. No slot has this number, so it marks other requests.
const NO_SLOT: u64 = 0xffff;
/// For an abort, and a reset after it.
const KEPT_CREDITS: usize = 2;
/// How long a logout may take to leave.
const PARTING: Duration = Duration::from_millis(100);

/// How a command left its channel.
pub(super) enum Fate {
    Answered(Response),
    /// It was aborted, or the connection has ended.
    Unanswered,
    /// Its memory cannot be mapped.
    Unsent(Error),
}

struct Slot {
    command: Command,
    tag: u64,
    sent: Instant,
    table: Option<Mapped>,
    data: Option<Mapped>,
    fate: Option<Fate>,
}

/// A task management function that has not been answered.
struct Managing {
    tag: u64,
    /// The tag of the one command that it is for.
    task: Option<u64>,
}

pub(super) struct Channel {
    session: Arc<Session>,
    pub(super) route: Route,
    credits: usize,
    kept_credits: usize,
    /// Since when commands have waited for credits, with none under way.
    starved: Option<Instant>,
    slots: Slab<Slot>,
    tags: u64,
    managing: Option<Managing>,
    /// The slots that have a fate, and whose keys are yet to be invalidated.
    settled: Vec<usize>,
    unit: Vec<u8>,
    /// The commands that have left.
    pub(super) ended: VecDeque<(Command, Fate)>,
    /// Whether the last task management function worked, once that is known.
    pub(super) managed: Option<bool>,
    /// The first reason why it cannot go on.
    pub(super) failure: Option<Error>,
}

impl Channel {
    pub(super) fn log_in(route: &Route) -> Result<Self> {
        let session = login::log_in(route)?;
        Ok(Self {
            credits: session.credits,
            kept_credits: KEPT_CREDITS.min(session.credits - 1),
            starved: None,
            session: Arc::new(session),
            route: route.clone(),
            slots: Slab::new(),
            tags: 0,
            managing: None,
            settled: Vec::new(),
            unit: Vec::new(),
            ended: VecDeque::new(),
            managed: None,
            failure: None,
        })
    }

    fn next_tag(&mut self, slot: u64) -> u64 {
        self.tags += NO_SLOT + 1;
        self.tags | slot
    }

    fn note(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.failure.get_or_insert(error);
        }
    }

    /// Sends commands from the front of `queue` while there are credits and keys for them.
    pub(super) fn send(&mut self, queue: &mut VecDeque<Command>, now: Instant) {
        let session = self.session.clone();
        let mut batch = session.connection.batch();
        while let Some(command) = queue.pop_front_if(|command| self.has_room_for(command)) {
            let sent = self.send_one(&mut batch, command, now);
            self.note(sent);
        }
        let is_starved = !queue.is_empty() && self.slots.is_empty() && !self.has_credits();
        self.starved = is_starved.then(|| self.starved.unwrap_or(now));
    }

    fn has_credits(&self) -> bool {
        self.credits > self.kept_credits
    }

    fn has_room_for(&self, command: &Command) -> bool {
        let Route { options, pools, .. } = &self.route;
        self.failure.is_none()
            && self.managing.is_none()
            && self.has_credits()
            && self.slots.len() < options.depth
            && pools.free(&self.session.connection) >= Pools::keys_for(pieces(&command.memory))
    }

    fn send_one(
        &mut self,
        batch: &mut Batch<'_>,
        mut command: Command,
        sent: Instant,
    ) -> Result<()> {
        let (out, mut data) = (command.cdb.sends_data(), None);
        if command.length != 0 {
            match self.route.pools.map(batch, std::mem::take(&mut command.memory), out) {
                Ok(mapped) => data = Some(mapped),
                Err(rejected) => {
                    command.memory = rejected.value;
                    self.ended.push_back((command, Fate::Unsent(rejected.error.into())));
                    return Ok(());
                }
            }
        }
        let tag = self.next_tag(self.slots.vacant_key() as u64);
        let (lun, cdb) = (lun_address(command.lun), command.cdb.encode());
        let header = CommandHeader { tag: tag.into(), lun, cdb, ..CommandHeader::default() };
        let index = self.slots.insert(Slot { command, tag, sent, table: None, data, fate: None });
        let (Slot { table, data, .. }, Route { domain, pools, .. }) =
            (&mut self.slots[index], &self.route);
        let remotes = data.as_ref().map_or(&[][..], Mapped::remotes);
        if remotes.len() > 1 {
            let list = Vec::from_iter(remotes.iter().map(|&remote| Descriptor::from(remote)));
            *table = Some(pools.map(batch, copy(domain, list.as_bytes())?.into(), true)?);
        }
        let table = table.as_ref().map(|table| table.remotes()[0]);
        encode_command(&mut self.unit, header, out, remotes, table, self.session.max_request);
        let op = match self.unit.len() {
            ..=SHORT_UNIT => Op::send(&self.unit[..]),
            _ => Op::send(copy(domain, &self.unit)?),
        };
        self.credits -= 1;
        Ok(batch.post(NO_SLOT, op.unsignalled())?)
    }

    fn post(&mut self, op: Op<'_>) {
        let posted = self.session.connection.post(NO_SLOT, op.unsignalled());
        self.note(posted.map_err(Error::from));
    }

    /// Sends an empty write, which fails if the target is gone.
    pub(super) fn probe(&mut self) {
        self.post(Op::write(b"", Remote::default()));
    }

    /// Aborts the command with the tag `task`, or with none resets the disk. No command is sent until
    /// it is known how that went.
    pub(super) fn manage(&mut self, task: Option<u64>) {
        let Some(credits) = self.credits.checked_sub(1) else {
            self.managed = Some(false);
            return;
        };
        let tag = self.next_tag(NO_SLOT);
        (self.credits, self.managing) = (credits, Some(Managing { tag, task }));
        let management = Management {
            kind: Kind::MANAGEMENT,
            tag: tag.into(),
            lun: lun_address(self.route.options.lun),
            function: task.map_or(Function::RESET_UNIT, |_| Function::ABORT_TASK),
            task: task.unwrap_or(0).into(),
            ..Management::default()
        };
        self.post(Op::send(management.as_bytes()));
    }

    /// What the target has owed the longest, and since when.
    pub(super) fn owed(&self) -> Option<(Owed, Instant)> {
        let unanswered = self.slots.iter().filter(|(_, slot)| slot.fate.is_none());
        match unanswered.map(|(_, slot)| (slot.tag, slot.sent)).min() {
            Some((tag, sent)) => Some((Owed::Answer(tag), sent)),
            None => {
                self.starved.filter(|_| !self.has_credits()).map(|since| (Owed::Credits, since))
            }
        }
    }

    /// Takes in all that has completed, and invalidates the keys that are done with.
    pub(super) fn poll(&mut self) {
        loop {
            while let Some(completion) = self.session.cq.poll() {
                self.complete(completion);
            }
            if self.settled.is_empty() {
                break;
            }
            self.retire();
            if !self.ended.is_empty() {
                break;
            }
        }
    }

    /// Is ready if there may be something to [poll](Self::poll), or has the task woken when there is.
    pub(super) fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.session.cq.poll_next(context).map(|completion| self.complete(completion))
    }

    /// Waits for something to complete, and then polls.
    pub(super) fn wait(&mut self, timeout: Duration) {
        if let Ok(completion) = self.session.cq.wait(timeout) {
            self.complete(completion);
        }
        self.poll();
    }

    fn complete(&mut self, mut completion: Completion) {
        let memory = std::mem::take(&mut completion.memory);
        let outcome = match (completion.operation, &completion.status) {
            (Operation::Invalidate, status) => {
                self.release(completion.id, memory);
                status.clone().map_err(Error::from)
            }
            (_, Err(failure)) => Err(failure.clone().into()),
            (Operation::Receive, _) => self.receive(memory, &completion),
            _ => Err(Error::Protocol("it wrote with immediate data")),
        };
        self.note(outcome);
    }

    fn receive(&mut self, memory: Memory, completion: &Completion) -> Result<()> {
        let unit = memory.into_buffer()?;
        let reply = Reply::decode(&unit[..completion.length]);
        self.session.connection.receive(0, unit)?;
        let reply = reply.ok_or(Error::Protocol("it sent a malformed information unit"))?;
        let answered = match reply {
            Reply::Response(Response { tag, .. }) => self.unanswered(tag),
            _ => None,
        };
        if completion.invalidated_key().is_some() {
            let is_expected = match answered.and_then(|index| self.slots[index].data.as_mut()) {
                Some(Mapped::Fast(mapping)) => mapping.note_invalidation(completion).is_ok(),
                _ => false,
            };
            if !is_expected {
                return Err(Error::Protocol("it invalidated a key that is not the command's"));
            }
        }
        match reply {
            Reply::Logout(reason) => return Err(Error::LoggedOut(reason)),
            Reply::Request { credits, answer } => {
                self.credits = self.credits.saturating_add(credits as usize);
                self.post(Op::send(answer.as_bytes()));
            }
            Reply::Response(response) => {
                self.credits = self.credits.saturating_add(response.credits as usize);
                if let Some(index) = answered {
                    self.settle(index, Fate::Answered(response));
                } else if let Some(managing) = self.managing.take_if(|it| it.tag == response.tag) {
                    self.end_management(
                        managing.task,
                        response.code == Some(ResponseCode::COMPLETE),
                    );
                }
            }
        }
        Ok(())
    }

    /// The slot of the command with `tag`, unless that has its fate.
    fn unanswered(&self, tag: u64) -> Option<usize> {
        let index = crate::size(tag & NO_SLOT);
        self.slots.get(index).filter(|slot| slot.tag == tag && slot.fate.is_none()).map(|_| index)
    }

    fn end_management(&mut self, task: Option<u64>, worked: bool) {
        if worked {
            self.abandon(task);
        }
        // Linux's target calls it a failure if the command ended before its abort came.
        self.managed = Some(worked || task.is_some_and(|tag| self.unanswered(tag).is_none()));
    }

    /// Stops waiting for the command with the tag `task`, or for all in the order of their sending.
    fn abandon(&mut self, task: Option<u64>) {
        let mut tags = Vec::from_iter(self.slots.iter().map(|(_, slot)| slot.tag));
        tags.sort_unstable();
        for tag in tags.into_iter().filter(|&tag| task.is_none_or(|task| task == tag)) {
            if let Some(index) = self.unanswered(tag) {
                self.settle(index, Fate::Unanswered);
            }
        }
    }

    fn settle(&mut self, index: usize, fate: Fate) {
        self.slots[index].fate = Some(fate);
        self.settled.push(index);
    }

    /// Invalidates the keys of the settled commands behind one doorbell.
    fn retire(&mut self) {
        let (session, mut settled) = (self.session.clone(), std::mem::take(&mut self.settled));
        let mut batch = session.connection.batch();
        for index in settled.drain(..) {
            let slot = &mut self.slots[index];
            slot.table = None;
            let back = match slot.data.take() {
                Some(data) => data.retire(&mut batch, index as u64),
                None => Some(std::mem::take(&mut slot.command.memory)),
            };
            back.into_iter().for_each(|memory| self.release(index as u64, memory));
        }
        self.settled = settled;
        self.route.pools.revoke();
        while let Some((index, memory)) = self.route.pools.reclaim() {
            self.release(index, memory);
        }
    }

    fn release(&mut self, index: u64, memory: Memory) {
        let Slot { mut command, fate, .. } = self.slots.remove(crate::size(index));
        command.memory = memory;
        self.ended.push_back((command, fate.unwrap_or(Fate::Unanswered)));
    }

    /// Disconnects, and has every command leave. Its keys end with this queue pair, so that none is
    /// left to be invalidated on the next.
    pub(super) fn close(&mut self) {
        self.session.connection.disconnect();
        self.poll();
        self.abandon(None);
        self.poll();
        while !self.slots.is_empty() {
            self.wait(Duration::MAX);
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let Session { connection, cq, .. } = &*self.session;
        let logout = Notice { kind: Kind::INITIATOR_LOGOUT, ..Notice::default() };
        if !connection.is_closed() && connection.post(0, Op::send(logout.as_bytes())).is_ok() {
            while cq.wait(PARTING).is_ok_and(|it| it.operation != Operation::Send) {}
        }
    }
}
