//! One end of a connection or of a look-up, and what moves it from state to state (12.9.7).

use std::time::{Duration, Instant};

use umlx5_wire::cm::{
    Answer, CommId, Datagram, Disconnect, Disconnected, LookupStatus, Message, Ready, Reason,
    Receipt, Reject, Subject,
};
use umlx5_wire::ip::ServiceId;

use super::format::{self, time};
use super::{Action, Event, Origin};
use crate::{Error, Terms};

/// How long a program may take to accept once it has been asked twice: 69 seconds.
const SERVICE_TIME: u8 = 24;
/// How often a service that is expected is asked for.
const ASKING_PERIOD: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum State {
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    LookupSent,
    LookupReceived,
    /// Disconnected, while packets of the connection may still be about.
    TimeWait,
    /// Rejected or answered, while copies of the request may still be about.
    Lingering,
    #[default]
    Over,
}

#[derive(Default)]
pub(super) struct End {
    pub(super) id: CommId,
    pub(super) remote_id: CommId,
    pub(super) remote_guid: u64,
    pub(super) state: State,
    pub(super) service: ServiceId,
    pub(super) terms: Terms,
    pub(super) transaction: u64,
    /// Who asked, if the other end did.
    pub(super) origin: Option<Origin>,
    /// The program has let go of it.
    pub(super) released: bool,
    /// What is sent again, when the time is up or the peer repeats itself.
    pub(super) last: Option<Datagram>,
    pub(super) deadline: Option<Instant>,
    pub(super) patience: Duration,
    pub(super) retries: u8,
    pub(super) retries_left: u8,
    /// Until then, hearing that nobody listens is not final.
    pub(super) expects_until: Option<Instant>,
}

/// An end, at one moment.
pub(super) struct Turn<'a> {
    pub(super) end: &'a mut End,
    pub(super) now: Instant,
    pub(super) actions: &'a mut Vec<Action>,
}

impl End {
    /// Whether its queue pair is, or is about to be, tied to the peer's.
    pub(super) fn is_live(&self) -> bool {
        !matches!(self.state, State::TimeWait | State::Lingering | State::Over)
    }
}

impl Turn<'_> {
    fn transmit(&mut self, datagram: Datagram) {
        self.actions.push(Action::Send(self.end.terms.path, Box::new(datagram)));
    }

    fn repeat(&mut self) {
        self.end.last.into_iter().for_each(|datagram| self.transmit(datagram));
    }

    /// Sends a message that needs no answer.
    fn tell(&mut self, message: impl Into<Message>) {
        self.end.last = Some(Datagram::new(self.end.transaction, message));
        self.repeat();
    }

    /// Sends a message until it is answered.
    pub(super) fn ask(&mut self, state: State, message: impl Into<Message>, vendor_options: u32) {
        self.enter(state);
        let datagram = Datagram { vendor_options, ..Datagram::new(self.end.transaction, message) };
        (self.end.last, self.end.retries_left) = (Some(datagram), self.end.retries);
        self.end.deadline = Some(self.now + self.end.patience);
        self.repeat();
    }

    pub(super) fn enter(&mut self, state: State) {
        let waits = matches!(state, State::TimeWait | State::Lingering);
        self.end.deadline = waits
            .then(|| self.now + time(self.end.terms.ack_timeout.min(super::RESPONSE_TIME + 1)));
        (self.end.state, self.end.last) = (state, None);
    }

    pub(super) fn report(&mut self, state: State, event: Event) {
        self.enter(state);
        if !self.end.released {
            self.actions.push(Action::Report(self.end.id, event));
        }
    }

    pub(super) fn confirm(&mut self) -> Result<(), Error> {
        if self.end.state != State::ReplyReceived {
            return Err(Error::State("confirm a reply"));
        }
        self.enter(State::Established);
        self.tell(Ready::new().with_local_id(self.end.id).with_remote_id(self.end.remote_id));
        Ok(())
    }

    pub(super) fn reject(&mut self, reject: Reject) -> Result<(), Error> {
        let (local_id, subject) = match self.end.state {
            State::RequestReceived => (CommId::default(), Subject::REQUEST),
            State::ReplyReceived => (self.end.id, Subject::REPLY),
            State::RequestSent | State::ReplySent => (self.end.id, Subject::OTHER),
            _ => return Err(Error::State("be rejected")),
        };
        self.enter(State::Lingering);
        let remote_id = self.end.remote_id;
        self.tell(reject.with_local_id(local_id).with_remote_id(remote_id).with_subject(subject));
        Ok(())
    }

    pub(super) fn answer(&mut self, answer: Answer) -> Result<(), Error> {
        if self.end.state != State::LookupReceived {
            return Err(Error::State("answer a look-up"));
        }
        self.enter(State::Lingering);
        self.tell(answer.with_request_id(self.end.remote_id).with_service_id(self.end.service));
        Ok(())
    }

    pub(super) fn disconnect(&mut self) {
        let End { id, remote_id, terms, .. } = *self.end;
        match self.end.state {
            State::Established => {
                self.end.transaction = id.0.into();
                let disconnect = Disconnect::new().with_local_id(id).with_remote_id(remote_id);
                self.ask(State::DisconnectSent, disconnect.with_remote_qpn(terms.remote_qpn), 0);
            }
            State::DisconnectReceived => {
                self.enter(State::TimeWait);
                self.confirm_disconnect();
            }
            _ => {}
        }
    }

    fn confirm_disconnect(&mut self) {
        self.tell(
            Disconnected::new().with_local_id(self.end.id).with_remote_id(self.end.remote_id),
        );
    }

    /// Says what must be said when the program lets go.
    pub(super) fn release(&mut self, guid: u64) {
        self.end.released = true;
        // Each is refused only in a state that has nothing to say.
        let _ = match self.end.state {
            State::RequestSent => self.reject(format::withdrawal(guid)),
            State::LookupReceived => self.answer(Answer::new().with_status(LookupStatus::REJECT)),
            State::LookupSent => return self.enter(State::Over),
            State::Established | State::DisconnectReceived => return self.disconnect(),
            _ => self.reject(Reject::new().with_reason(Reason::CONSUMER_DEFINED)),
        };
    }

    /// Acts on what [`Self::release`] would have sent from the other end, had that lived.
    pub(super) fn mourn(&mut self) {
        let rejected = |reason| Event::Rejected(Box::new(Reject::new().with_reason(reason)));
        match self.end.state {
            State::RequestReceived => self.report(State::Lingering, rejected(Reason::TIMEOUT)),
            State::RequestSent | State::ReplySent | State::ReplyReceived => {
                self.report(State::Lingering, rejected(Reason::CONSUMER_DEFINED));
            }
            State::Established => self.report(State::DisconnectReceived, Event::Disconnected),
            State::DisconnectSent => self.report(State::TimeWait, Event::Disconnected),
            State::LookupSent => self.on_answer(Answer::new().with_status(LookupStatus::REJECT)),
            _ => {}
        }
    }

    pub(super) fn on_deadline(&mut self) {
        match self.end.state {
            State::TimeWait => self.report(State::Over, Event::TimeWaitOver),
            State::Lingering => self.enter(State::Over),
            _ if self.end.retries_left > 0 => {
                self.end.retries_left -= 1;
                self.end.deadline = Some(self.now + self.end.patience);
                self.repeat();
            }
            State::DisconnectSent => self.report(State::TimeWait, Event::DisconnectUnanswered),
            _ => self.report(State::Lingering, Event::Unreachable),
        }
    }

    /// The peer has sent its request, its reply or its look-up again.
    pub(super) fn on_duplicate(&mut self, subject: Subject) {
        match (self.end.state, subject) {
            (State::RequestReceived, Subject::REQUEST) | (State::ReplyReceived, Subject::REPLY) => {
                let receipt = Receipt::new().with_subject(subject).with_service_time(SERVICE_TIME);
                self.tell(receipt.with_local_id(self.end.id).with_remote_id(self.end.remote_id));
            }
            (State::Established, Subject::REPLY) | (State::Lingering, _) => self.repeat(),
            _ => {}
        }
    }

    pub(super) fn on_receipt(&mut self, receipt: &Receipt) {
        let awaited = match self.end.state {
            State::RequestSent => receipt.subject() == Subject::REQUEST,
            State::ReplySent => {
                receipt.subject() == Subject::REPLY && receipt.local_id() == self.end.remote_id
            }
            _ => false,
        };
        if awaited {
            let extension = time(receipt.service_time()) + time(self.end.terms.ack_timeout);
            self.end.deadline = Some(self.now + extension);
        }
    }

    /// Has the request or the look-up sent again in a moment, if its service may yet come.
    fn asks_again(&mut self) -> bool {
        let is_early = self.end.expects_until.is_some_and(|until| self.now < until);
        if is_early {
            self.end.retries_left = self.end.retries;
            self.end.deadline = Some(self.now + ASKING_PERIOD);
        }
        is_early
    }

    pub(super) fn on_reject(&mut self, reject: Reject) {
        let concerned = match self.end.state {
            State::RequestSent => {
                reject.reason() != Reason::INVALID_SERVICE_ID || !self.asks_again()
            }
            State::DisconnectReceived | State::LookupSent | State::LookupReceived => false,
            _ => self.end.is_live() && reject.local_id() == self.end.remote_id,
        };
        if concerned {
            self.report(State::Lingering, Event::Rejected(Box::new(reject)));
        }
    }

    pub(super) fn on_ready(&mut self) -> Result<(), Error> {
        match self.end.state {
            State::ReplySent => self.report(State::Established, Event::Established),
            State::Established => return Err(Error::Established),
            _ => return Err(Error::State("be established")),
        }
        Ok(())
    }

    pub(super) fn on_disconnect(&mut self, transaction: u64) {
        match self.end.state {
            State::ReplySent | State::Established => {
                self.end.transaction = transaction;
                return self.report(State::DisconnectReceived, Event::Disconnected);
            }
            State::DisconnectSent => self.report(State::TimeWait, Event::Disconnected),
            State::TimeWait | State::Lingering | State::Over => {}
            _ => return,
        }
        self.end.transaction = transaction;
        self.confirm_disconnect();
    }

    pub(super) fn on_disconnected(&mut self) {
        if self.end.state == State::DisconnectSent {
            self.report(State::TimeWait, Event::Disconnected);
        }
    }

    pub(super) fn on_answer(&mut self, answer: Answer) {
        let is_unheard = answer.status() == LookupStatus::UNSUPPORTED;
        if self.end.state == State::LookupSent && !(is_unheard && self.asks_again()) {
            self.report(State::Over, Event::Answered(Box::new(answer)));
        }
    }
}
