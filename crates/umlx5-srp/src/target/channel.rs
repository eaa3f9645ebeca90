//! One channel of the target: its requests, its credits and its end.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::task::{Context, Poll};
use std::thread;
use std::time::{Duration, Instant};

use umlx5::{Completion, CompletionQueue, Connection, Domain, Op, Operation, Remote};
use zerocopy::IntoBytes;

use super::Disk;
use super::roll::{Abort, Inbox, Message, Place};
use super::tasks::Tasks;
use super::workers::Workers;
use crate::Error;
use crate::idle::{Idle, unparker};
use crate::iu::layout::{Management, Notice};
use crate::iu::{Function, Kind, LogoutReason, Request, Response, ResponseCode};
use crate::scsi::lun_number;

/// How many requests an initiator may have outstanding on a channel.
pub(super) const CREDITS: usize = 128;
/// After so long a silence, an empty write finds out whether the initiator is still there.
const SILENCE: Duration = Duration::from_secs(30);
/// How long a logout may take to leave.
const PARTING: Duration = Duration::from_millis(100);
const PROBE: u64 = u64::MAX;
const LOGOUT: u64 = u64::MAX - 1;

pub(super) struct Wire {
    pub(super) connection: Connection,
    pub(super) cq: CompletionQueue,
    pub(super) domain: Domain,
    /// The offset of immediate data, if the login agreed on one.
    pub(super) immediate: Option<usize>,
}

/// Why a channel ends.
enum End {
    InitiatorLeft,
    Logout(LogoutReason),
    Broken(Error),
}

impl<E: Into<Error>> From<E> for End {
    fn from(error: E) -> Self {
        Self::Broken(error.into())
    }
}

pub(super) struct Channel<'a> {
    wire: Arc<Wire>,
    tasks: Tasks<'a>,
    place: &'a Place<'a>,
    inbox: Inbox,
    disks: usize,
    /// The requests whose credits the initiator has not had back.
    outstanding: usize,
    awaits_credit_response: bool,
    unit: Vec<u8>,
}

impl<'a> Channel<'a> {
    pub(super) fn new(
        wire: Wire,
        disks: &'a Arc<[Disk]>,
        place: &'a Place<'a>,
        inbox: Inbox,
    ) -> Self {
        let (wire, workers) = (Arc::new(wire), Workers::new(disks.clone(), inbox.clone()));
        let tasks = Tasks::new(wire.clone(), disks, &place.attentions, workers);
        let (disks, unit) = (disks.len(), Vec::new());
        Self {
            wire,
            tasks,
            place,
            inbox,
            disks,
            outstanding: 0,
            awaits_credit_response: false,
            unit,
        }
    }

    /// Returns once nothing more of this channel's can reach a disk.
    pub(super) fn serve(mut self, messages: &Receiver<Message>) {
        let Err(end) = self.run(messages);
        self.place.begin_to_leave();
        self.tasks.cancel();
        let peer = self.wire.connection.peer_address();
        match end {
            End::InitiatorLeft => log::info!("{peer}: logged out"),
            End::Broken(error) => log::warn!("{peer}: connection lost: {error}"),
            End::Logout(reason) => {
                log::info!("{peer}: logged out by the target: {reason}");
                self.say_goodbye(reason);
            }
        }
        self.wire.connection.disconnect();
    }

    fn run(&mut self, messages: &Receiver<Message>) -> Result<std::convert::Infallible, End> {
        let (mut idle, waker) = (Idle::default(), unparker());
        loop {
            if self.round(messages)? {
                idle.end();
            } else if !idle.spins() {
                match self.wire.cq.poll_next(&mut Context::from_waker(&waker)) {
                    Poll::Ready(completion) => self.complete(completion)?,
                    Poll::Pending => self.sleep()?,
                }
            }
        }
    }

    /// Does some of what there is to do, and says whether there was any.
    ///
    /// The software card moves data with one copy, not two, only while nothing that was sent awaits its
    /// acknowledgement. So the disk's work and a poll come between the responses and the next transfers.
    fn round(&mut self, messages: &Receiver<Message>) -> Result<bool, End> {
        let mut worked = self.listen(messages)? | self.respond()?;
        if self.tasks.start_waiting()? {
            self.listen(messages)?;
            worked = true;
        }
        Ok(self.tasks.post_transfers()? | worked)
    }

    fn listen(&mut self, messages: &Receiver<Message>) -> Result<bool, End> {
        let mut heard = false;
        for message in messages.try_iter() {
            self.heed(message)?;
            heard = true;
        }
        while let Some(completion) = self.wire.cq.poll() {
            self.complete(completion)?;
            heard = true;
        }
        Ok(heard)
    }

    fn sleep(&mut self) -> Result<(), End> {
        // With no response to carry them, the credits of aborted tasks go by themselves.
        if self.tasks.aborted != 0 && !self.awaits_credit_response {
            let (kind, value) = (Kind::CREDIT_REQUEST, self.give_credits(0).into());
            self.awaits_credit_response = true;
            let request = Notice { kind, value, ..Notice::default() };
            return Ok(self.wire.connection.post(0, Op::send(request.as_bytes()).unsignalled())?);
        }
        let start = Instant::now();
        thread::park_timeout(SILENCE);
        if start.elapsed() >= SILENCE {
            self.wire.connection.post(PROBE, Op::write(b"", Remote::default()))?;
        }
        Ok(())
    }

    fn heed(&mut self, message: Message) -> Result<(), End> {
        match message {
            Message::Performed { task, data, outcome } => {
                self.tasks.performed_elsewhere(task, data, outcome)?
            }
            Message::Abort(abort) => self.tasks.abort(&abort),
            Message::Aborted(tag) => self.answer_management(tag, ResponseCode::COMPLETE),
            Message::End(reason) => return Err(End::Logout(reason)),
        }
        Ok(())
    }

    fn complete(&mut self, completion: Completion) -> Result<(), End> {
        let Completion { id, operation, status, length, memory, .. } = completion;
        status?;
        match operation {
            Operation::Receive => {
                let unit = memory.into_buffer()?;
                let request = Request::decode(&unit[..length], self.wire.immediate);
                self.take(request.map_err(End::Logout)?)?;
                Ok(self.wire.connection.receive(0, unit)?)
            }
            Operation::ReceiveWrite => Err(End::Logout(LogoutReason::INVALID_LENGTH)),
            _ if id == PROBE => Ok(()),
            _ => Ok(self.tasks.transferred(crate::size(id), memory.into_buffer()?)?),
        }
    }

    fn take(&mut self, request: Request<'_>) -> Result<(), End> {
        match request {
            Request::Logout => return Err(End::InitiatorLeft),
            Request::CreditResponse => {
                let was_asked = std::mem::take(&mut self.awaits_credit_response);
                return was_asked.then_some(()).ok_or(End::Logout(LogoutReason::UNASKED_RESPONSE));
            }
            _ if self.outstanding == CREDITS => return Err(End::Logout(LogoutReason::UNSPECIFIED)),
            Request::Command(command) => self.tasks.add(&command, self.lun(command.header.lun)),
            Request::Management(management) => self.manage(management),
        }
        self.outstanding += 1;
        Ok(())
    }

    fn lun(&self, address: [u8; 8]) -> Option<usize> {
        lun_number(address).map(usize::from).filter(|&lun| lun < self.disks)
    }

    /// Each initiator has a task set of its own, so no function ends another's commands.
    fn manage(&mut self, management: &Management) {
        let (tag, function) = (management.tag.get(), management.function);
        let task = match function {
            Function::ABORT_TASK => Some(management.task.get()),
            Function::ABORT_TASK_SET | Function::CLEAR_TASK_SET | Function::RESET_UNIT => None,
            _ => return self.answer_management(tag, ResponseCode::NOT_SUPPORTED),
        };
        let Some(lun) = self.lun(management.lun) else {
            return self.answer_management(tag, ResponseCode::INVALID_FIELD);
        };
        let abort = Arc::new(Abort { lun, task, tag, asker: self.inbox.clone() });
        self.tasks.abort(&abort);
        if task.is_none() {
            self.place.spread(&abort);
        }
        if function == Function::RESET_UNIT {
            self.place.announce_reset(lun);
        }
    }

    fn answer_management(&mut self, tag: u64, code: ResponseCode) {
        self.tasks.responses.push_back(Response { tag, code: Some(code), ..Response::default() });
    }

    fn give_credits(&mut self, answered: usize) -> u32 {
        let credits = answered + std::mem::take(&mut self.tasks.aborted);
        self.outstanding -= credits;
        crate::narrow(credits)
    }

    fn respond(&mut self) -> Result<bool, End> {
        let (wire, has_any) = (self.wire.clone(), !self.tasks.responses.is_empty());
        let mut batch = wire.connection.batch();
        while let Some(response) = self.tasks.responses.pop_front() {
            Response { credits: self.give_credits(1), ..response }.encode(&mut self.unit);
            batch.post(0, Op::send(&self.unit[..]).unsignalled())?;
        }
        Ok(has_any)
    }

    fn say_goodbye(&self, reason: LogoutReason) {
        let logout =
            Notice { kind: Kind::TARGET_LOGOUT, value: reason.0.into(), ..Notice::default() };
        if self.wire.connection.post(LOGOUT, Op::send(logout.as_bytes())).is_ok() {
            while self.wire.cq.wait(PARTING).is_ok_and(|completion| completion.id != LOGOUT) {}
        }
    }
}
