//! The private queue pair on which the driver rewrites keys.
//!
//! A completion belongs to a request, not to a key, so any number may be queued on one key (Linux:
//! "IB/mlx5: Refactor UMR to have its own context struct"). Whoever waits reads the CQ for everybody.
//!
//! A failed request puts the queue pair in error, and the card flushes those behind it. Posting then
//! stops until the last of them has come back, which is the barrier. The queue pair is reset, and the
//! requests that were only flushed are posted again, so a failure reaches nobody but its owner. If the
//! reset fails, so do they, and the next request tries it again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use umlx5_hw::command::Command;
use umlx5_hw::cq::{Cqe, CqeKind, Syndrome};
use umlx5_hw::mkey::{MkeyContext, TABLE_ALIGN};
use umlx5_hw::wqe::{SendFlags, UmrSegment};
use umlx5_hw::{Cause, Event, Mkey, Pdn};

use super::Umr;
use crate::firmware::{Firmware, Object};
use crate::key::Key;
use crate::queue::{Cq, CqRing, Qp, SendRing};
use crate::sync::{Mutex, MutexGuard, lock, sleep, yield_now};
use crate::{DoorbellPage, Error};

/// How many requests may be in flight, and so how many one doorbell can carry.
const DEPTH: usize = 256;
const INLINE_LIMIT: usize = TABLE_ALIGN;
/// The fence keeps requests on one key in order.
const FLAGS: SendFlags = SendFlags::SIGNALLED.union(SendFlags::SMALL_FENCE);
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

/// One caller's requests. As an iterator, it gives those that have yet to be posted.
struct Call<'a> {
    id: u64,
    requests: &'a [Umr<'a>],
    next: usize,
}

/// A request is in the ring and on no list yet. Its completion may have been read.
struct Begun(Option<Cqe>);

/// A request as it goes into the ring, kept in case it has to go in again.
#[derive(Clone, Copy)]
struct Request {
    ticket: Ticket,
    key: Mkey,
    control: UmrSegment,
    context: MkeyContext,
    /// The table or its pointer, in the first `length` bytes.
    rest: [u8; INLINE_LIMIT],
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
    calls: u64,
}

pub(crate) struct UmrQueue {
    state: Mutex<State>,
    qp: Qp,
    /// An unprivileged card has none, and gets only tables that fit in a request.
    table_key: Option<Key>,
    pd: Object,
    /// Why the queue pair last failed, if the card said.
    cause: Arc<std::sync::Mutex<Option<Cause>>>,
    timeout: Duration,
    firmware: Arc<Firmware>,
}

impl UmrQueue {
    pub(crate) fn new(firmware: &Arc<Firmware>) -> Result<Self, Error> {
        let pd = firmware.allocate(Command::ALLOC_PD, Command::DEALLOC_PD)?;
        let for_tables = || Key::for_tables(firmware, Pdn(pd.number));
        let table_key = (!firmware.host.unprivileged()).then(for_tables).transpose()?;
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

    #[cfg(test)]
    pub(crate) fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The driver's own domain, where no user's queue pair can reach a key.
    pub(crate) fn pd(&self) -> Pdn {
        Pdn(self.pd.number)
    }

    /// The key through which requests on this queue name their tables.
    pub(crate) fn table_key(&self) -> Mkey {
        self.table_key.as_ref().map_or(Mkey(0), Key::number)
    }

    /// Has `request` move its key to `pd`, unless keys never leave this queue's domain.
    #[inline(always)]
    pub(crate) fn moving<'a>(&self, request: Umr<'a>, pd: Pdn) -> Umr<'a> {
        if self.table_key.is_some() { request.in_domain(pd) } else { request }
    }

    pub(crate) fn pins_by_handle(&self) -> bool {
        self.qp.is_pinned_by_handle()
    }

    /// Carries out one request.
    #[inline(always)]
    pub(crate) fn run(&self, request: Umr<'_>) -> Result<(), Error> {
        let mut state = lock(&self.state);
        if state.draining || !state.posted.is_empty() || self.check(&request).is_err() {
            return self.run_slowly(state, request, None);
        }
        // Alone on the queue, it needs no bookkeeping if the card has finished it with the doorbell.
        state.ring.push_umr(&request, FLAGS, INLINE_LIMIT);
        state.ring.ring_doorbell(&*self.firmware.hca);
        match state.completions.poll() {
            Some(cqe) if cqe.kind() == CqeKind::REQUEST => Ok(()),
            cqe => self.run_slowly(state, request, Some(Begun(cqe))),
        }
    }

    #[inline(never)]
    fn run_slowly<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        request: Umr<'_>,
        begun: Option<Begun>,
    ) -> Result<(), Error> {
        let (requests, mut outcome) = ([request], Ok(()));
        let mut call = state.call(&requests);
        if let Some(Begun(cqe)) = begun {
            state.posted.extend(call.by_ref().map(|(ticket, umr)| Request::new(ticket, umr)));
            cqe.iter().for_each(|cqe| self.complete_oldest(&mut state, cqe));
        }
        self.see_through(state, call, |_, result| outcome = result);
        outcome
    }

    /// Carries out `requests` in order, behind one doorbell as far as there is room.
    pub(crate) fn run_batch(&self, requests: &[Umr<'_>]) -> Vec<Result<(), Error>> {
        let mut outcomes = vec![Ok(()); requests.len()];
        let mut state = lock(&self.state);
        let call = state.call(requests);
        self.see_through(state, call, |index, outcome| outcomes[index] = outcome);
        outcomes
    }

    /// Gives `report` each request's outcome. On return the card is done with all, whatever happened.
    fn see_through<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        mut call: Call<'_>,
        mut report: impl FnMut(usize, Result<(), Error>),
    ) {
        let (mut reported, mut waiting_since) = (0, None);
        loop {
            self.submit(&mut state, &mut call);
            self.reap(&mut state, &mut call);
            for (ticket, result) in state.finished.extract_if(.., |done| done.0.call == call.id) {
                report(ticket.index, result);
                (reported, waiting_since) = (reported + 1, None);
            }
            if reported == call.requests.len() {
                return;
            }
            let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
            if waited >= self.timeout {
                self.give_up(&mut state, &mut call);
                waiting_since = None;
            }
            drop(state);
            self.firmware.hca.progress();
            if waited < PATIENCE {
                yield_now()
            } else {
                sleep(PATIENCE)
            }
            state = lock(&self.state);
        }
    }

    #[inline(always)]
    fn check(&self, umr: &Umr<'_>) -> Result<(), Error> {
        self.firmware.check_alive().and_then(|()| umr.check(&self.firmware.caps))
    }

    /// Posts as many of a call's requests as there is room for.
    #[inline]
    fn submit(&self, state: &mut State, call: &mut Call<'_>) {
        let in_flight = state.posted.len();
        while !state.draining
            && state.posted.len() < DEPTH
            && let Some((ticket, umr)) = call.next()
        {
            match self.check(umr) {
                Ok(()) => state.post(Request::new(ticket, umr)),
                Err(error) => state.finished.push((ticket, Err(error))),
            }
        }
        if state.posted.len() != in_flight {
            state.ring.ring_doorbell(&*self.firmware.hca);
        }
    }

    /// Hands out the completions that have come, and recovers once a failure has drained.
    #[inline]
    fn reap(&self, state: &mut State, call: &mut Call<'_>) {
        self.read_completions(state);
        let mut usable = self.firmware.check_alive();
        if usable.is_ok() && state.draining && state.posted.is_empty() {
            usable = self.qp.reset_umr().and_then(|()| self.restart(state));
        }
        if let Err(error) = usable {
            // The card is dead or the queue pair is stopped, so nothing that was posted will run.
            state.flushed.extend(state.posted.drain(..));
            state.fail_flushed(|_| Some(error.clone()));
            call.fail_rest(state, |_| error.clone());
        }
    }

    #[inline]
    fn read_completions(&self, state: &mut State) {
        while let Some(cqe) = state.completions.poll() {
            self.complete_oldest(state, &cqe);
        }
    }

    #[inline]
    fn complete_oldest(&self, state: &mut State, cqe: &Cqe) {
        let Some(request) = state.posted.pop_front() else { return };
        let failed = cqe.kind() != CqeKind::REQUEST;
        state.draining |= failed;
        match cqe.syndrome() {
            _ if !failed => state.finished.push((request.ticket, Ok(()))),
            Syndrome::FLUSHED => state.flushed.push(request),
            syndrome => {
                let cause = self.cause.lock().ok().and_then(|mut cause| cause.take());
                let error = Error::Umr { key: request.key, syndrome, cause };
                state.finished.push((request.ticket, Err(error)));
            }
        }
    }

    /// Takes a call's requests off the card, so that none can run after its owner has gone. Until the
    /// card lets go of them, their owner has to go on waiting.
    #[cold]
    fn give_up(&self, state: &mut State, call: &mut Call<'_>) {
        call.fail_rest(state, Error::UmrTimeout);
        let is_ours = |request: &Request| request.ticket.call == call.id;
        if state.posted.iter().any(is_ours) {
            if self.qp.reset_umr().is_err() {
                return;
            }
            // The reset has done the work of a barrier, so the next to look can restart the queue.
            self.read_completions(state);
            state.flushed.extend(state.posted.drain(..));
            state.draining = true;
        }
        state.fail_flushed(|request| is_ours(request).then_some(Error::UmrTimeout(request.key)));
    }

    /// Brings the queue pair back from reset, and posts again what was flushed.
    #[cold]
    fn restart(&self, state: &mut State) -> Result<(), Error> {
        state.ring.reset();
        self.qp.restart_umr()?;
        state.draining = false;
        if !state.flushed.is_empty() {
            std::mem::take(&mut state.flushed).into_iter().for_each(|request| state.post(request));
            state.ring.ring_doorbell(&*self.firmware.hca);
        }
        Ok(())
    }
}

impl<'a> Iterator for Call<'a> {
    type Item = (Ticket, &'a Umr<'a>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (ticket, umr) =
            (Ticket { call: self.id, index: self.next }, self.requests.get(self.next)?);
        self.next += 1;
        Some((ticket, umr))
    }
}

impl Call<'_> {
    /// Fails the requests that have not been posted.
    #[cold]
    fn fail_rest(&mut self, state: &mut State, error: impl Fn(Mkey) -> Error) {
        state.finished.extend(self.map(|(ticket, umr)| (ticket, Err(error(umr.key)))));
    }
}

impl State {
    fn call<'a>(&mut self, requests: &'a [Umr<'a>]) -> Call<'a> {
        self.calls += 1;
        Call { id: self.calls, requests, next: 0 }
    }

    #[inline(always)]
    fn post(&mut self, request: Request) {
        let Request { key, control, context, ref rest, length, .. } = request;
        self.ring.push_segments(key, FLAGS, control, context, &rest[..length]);
        self.posted.push_back(request);
    }

    /// Fails the flushed requests for which `verdict` has an error.
    #[cold]
    fn fail_flushed(&mut self, verdict: impl Fn(&Request) -> Option<Error>) {
        self.flushed.retain(|request| {
            verdict(request).map(|error| self.finished.push((request.ticket, Err(error)))).is_none()
        });
    }
}

impl Request {
    #[inline(always)]
    fn new(ticket: Ticket, umr: &Umr<'_>) -> Self {
        umr.encode(INLINE_LIMIT, |control, context, bytes| {
            let mut rest = [0; INLINE_LIMIT];
            rest[..bytes.len()].copy_from_slice(bytes);
            Self { ticket, key: umr.key, control, context, rest, length: bytes.len() }
        })
    }
}
