//! The private queue pair on which the driver rewrites keys.
//!
//! A completion belongs to a request, not to a key, so any number may be queued on one key (Linux:
//! "IB/mlx5: Refactor UMR to have its own context struct"). Whoever waits reads the CQ for everybody.
//!
//! A failed request puts the queue pair in error, and the card flushes those behind it. Posting then
//! stops until the last of them has come back, which is the barrier. The queue pair is reset, and the
//! requests that were only flushed are posted again, so a failure reaches nobody but its owner.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use umlx5_hw::command::Command;
use umlx5_hw::cq::{CqeKind, Syndrome};
use umlx5_hw::mkey::{MkeyContext, TABLE_ALIGN};
use umlx5_hw::wqe::{Opcode, SendFlags, UmrSegment};
use umlx5_hw::{Cause, Event, Mkey, Pdn};

use super::Umr;
use crate::firmware::{Firmware, Object};
use crate::key::Key;
use crate::queue::{Cq, CqRing, Qp, SendRing};
use crate::sync::{Mutex, lock, yield_now};
use crate::{DoorbellPage, Error};

/// How many requests may be in flight, and so how many one doorbell can carry.
const DEPTH: usize = 256;
const INLINE_LIMIT: usize = TABLE_ALIGN;
const MAX_BODY: usize = size_of::<UmrSegment>() + size_of::<MkeyContext>() + INLINE_LIMIT;
/// Room for [`DEPTH`] requests of three blocks.
const LOG_BLOCKS: u8 = 10;
/// A UMR takes a microsecond, so a waiter polls. After this long it sleeps between polls.
const PATIENCE: Duration = Duration::from_millis(1);
/// After this long it gives up. It is Linux's limit for a firmware command.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Whose request this is: which call, and which of that call's requests.
#[derive(Clone, Copy)]
struct Ticket {
    call: u64,
    index: usize,
}

/// A request as it goes into the ring, kept in case it has to go in again.
#[derive(Clone, Copy)]
struct Request {
    ticket: Ticket,
    key: Mkey,
    body: [u8; MAX_BODY],
    length: usize,
}

struct State {
    ring: SendRing,
    completions: CqRing,
    /// On the card, in order.
    posted: VecDeque<Request>,
    /// Flushed by the failure of another, and waiting for the reset.
    flushed: Vec<Request>,
    finished: Vec<(Ticket, Result<(), Error>)>,
    /// The queue pair is in error, and nothing may be posted.
    draining: bool,
    /// It could not be brought back, for this reason.
    broken: Option<Error>,
    calls: u64,
}

pub(crate) struct UmrQueue {
    state: Mutex<State>,
    qp: Qp,
    table_key: Key,
    pd: Object,
    /// Why the queue pair last failed, if the card said.
    cause: Arc<std::sync::Mutex<Option<Cause>>>,
    timeout: Duration,
    firmware: Arc<Firmware>,
}

impl UmrQueue {
    pub(crate) fn new(firmware: &Arc<Firmware>) -> Result<Self, Error> {
        let pd = firmware.allocate(Command::ALLOC_PD, Command::DEALLOC_PD)?;
        let table_key = Key::for_tables(firmware, Pdn(pd.number))?;
        let page = DoorbellPage::on(firmware)?;
        let (cq, completions) = Cq::driver_owned(firmware, Pdn(pd.number), &page, DEPTH, None)?;

        let cause = Arc::new(std::sync::Mutex::new(None));
        let last_cause = cause.clone();
        let listener = Arc::new(move |event| {
            if let (Event::QpFailed { cause, .. }, Ok(mut last)) = (event, last_cause.lock()) {
                *last = Some(cause);
            }
        });
        let (qp, ring) = Qp::for_umr(firmware, Pdn(pd.number), &page, &cq, LOG_BLOCKS, listener)?;
        qp.restart_umr()?;
        let state = State {
            ring,
            completions,
            posted: VecDeque::new(),
            flushed: Vec::new(),
            finished: Vec::new(),
            draining: false,
            broken: None,
            calls: 0,
        };
        Ok(Self {
            state: Mutex::new(state),
            qp,
            table_key,
            pd,
            cause,
            timeout: TIMEOUT,
            firmware: firmware.clone(),
        })
    }

    /// The driver's own domain, where no user's queue pair can reach a key.
    pub(crate) fn pd(&self) -> Pdn {
        Pdn(self.pd.number)
    }

    /// The key through which requests on this queue name their tables.
    pub(crate) fn table_key(&self) -> Mkey {
        self.table_key.number()
    }

    pub(crate) fn pins_by_handle(&self) -> bool {
        self.qp.is_pinned_by_handle()
    }

    /// Carries out one request.
    #[inline]
    pub(crate) fn run(&self, request: Umr<'_>) -> Result<(), Error> {
        let mut outcome = Ok(());
        self.run_all(&[request], |_, result| outcome = result);
        outcome
    }

    /// Carries out `requests` in order, behind one doorbell as far as there is room, and gives `report`
    /// the outcome of each. On return the card is done with all of them, whatever happened.
    pub(crate) fn run_all(
        &self,
        requests: &[Umr<'_>],
        mut report: impl FnMut(usize, Result<(), Error>),
    ) {
        let mut state = lock(&self.state);
        state.calls += 1;
        let (call, mut next, mut reported, mut waiting_since) = (state.calls, 0, 0, None);
        loop {
            next = self.submit(&mut state, call, requests, next);
            self.reap(&mut state);
            let before = reported;
            for (ticket, result) in state.finished.extract_if(.., |(ticket, _)| ticket.call == call)
            {
                report(ticket.index, result);
                reported += 1;
            }
            if reported == requests.len() {
                return;
            } else if reported != before {
                waiting_since = None;
                continue;
            }
            let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
            if waited >= self.timeout {
                self.give_up(&mut state, call);
                continue;
            }
            drop(state);
            self.firmware.hca.progress();
            if waited < PATIENCE {
                yield_now()
            } else {
                std::thread::sleep(PATIENCE)
            }
            state = lock(&self.state);
        }
    }

    /// Posts the requests from `next` on that there is room for, and returns the first that is left.
    #[inline]
    fn submit(&self, state: &mut State, call: u64, requests: &[Umr<'_>], mut next: usize) -> usize {
        let in_flight = state.posted.len();
        while let Some(umr) = requests.get(next) {
            let ticket = Ticket { call, index: next };
            let usable = self.firmware.check_alive().and(state.broken.clone().map_or(Ok(()), Err));
            if let Err(error) = usable.and_then(|()| umr.check(&self.firmware.caps)) {
                state.finished.push((ticket, Err(error)));
            } else if state.draining || state.posted.len() == DEPTH {
                break;
            } else {
                state.post(umr.encode(INLINE_LIMIT, |parts| Request::new(ticket, umr.key, parts)));
            }
            next += 1;
        }
        if state.posted.len() != in_flight {
            state.ring.ring_doorbell(&*self.firmware.hca);
        }
        next
    }

    /// Hands out the completions that have come, and recovers once a failure has drained.
    #[inline]
    fn reap(&self, state: &mut State) {
        self.read_completions(state);
        if let Err(dead) = self.firmware.check_alive() {
            state.abandon(dead);
        } else if state.draining && state.posted.is_empty() {
            self.recover(state, |_| None);
        }
    }

    #[inline]
    fn read_completions(&self, state: &mut State) {
        while let Some(cqe) = state.completions.poll()
            && let Some(request) = state.posted.pop_front()
        {
            let failed = cqe.kind() != CqeKind::REQUEST;
            state.draining |= failed;
            match cqe.syndrome() {
                _ if !failed => state.finished.push((request.ticket, Ok(()))),
                Syndrome::FLUSHED => state.flushed.push(request),
                syndrome => {
                    let cause = self.cause.lock().ok().and_then(|mut cause| cause.take());
                    state.finished.push((
                        request.ticket,
                        Err(Error::Umr { key: request.key, syndrome, cause }),
                    ));
                }
            }
        }
    }

    /// Takes a call's requests off the card, so that none can run after its owner has gone. If they
    /// never got there, those in their way go instead, having been stuck for at least as long.
    #[cold]
    fn give_up(&self, state: &mut State, call: u64) {
        let is_ours = |request: &Request| request.ticket.call == call;
        let has_any = state.posted.iter().chain(&state.flushed).any(is_ours);
        self.recover(state, |request| {
            (is_ours(request) || !has_any).then_some(Error::UmrTimeout(request.key))
        });
    }

    /// Resets the queue pair, and posts again what had not run, unless `verdict` fails it.
    #[cold]
    fn recover(&self, state: &mut State, verdict: impl Fn(&Request) -> Option<Error>) {
        let restarted = self.qp.reset_umr().and_then(|()| {
            self.read_completions(state);
            state.ring.reset();
            self.qp.restart_umr()
        });
        if let Err(error) = restarted {
            return state.abandon(error);
        }
        state.draining = false;
        for request in state.take_unfinished() {
            match verdict(&request) {
                Some(error) => state.finished.push((request.ticket, Err(error))),
                None => state.post(request),
            }
        }
        state.ring.ring_doorbell(&*self.firmware.hca);
    }
}

impl State {
    #[inline]
    fn post(&mut self, request: Request) {
        self.ring.push(
            Opcode::UMR,
            SendFlags::SIGNALLED,
            request.key.0,
            &[&request.body[..request.length]],
        );
        self.posted.push_back(request);
    }

    fn take_unfinished(&mut self) -> Vec<Request> {
        self.flushed.drain(..).chain(self.posted.drain(..)).collect()
    }

    /// Fails every request, now and from now on.
    #[cold]
    fn abandon(&mut self, error: Error) {
        let failed =
            self.take_unfinished().into_iter().map(|request| (request.ticket, Err(error.clone())));
        self.finished.extend(failed);
        (self.draining, self.broken) = (false, Some(error));
    }
}

impl Request {
    #[inline]
    fn new(ticket: Ticket, key: Mkey, parts: [&[u8]; 3]) -> Self {
        let mut request = Self { ticket, key, body: [0; MAX_BODY], length: 0 };
        for part in parts {
            request.body[request.length..][..part.len()].copy_from_slice(part);
            request.length += part.len();
        }
        request
    }
}
