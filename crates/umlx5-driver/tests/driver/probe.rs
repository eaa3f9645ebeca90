//! The software card behind a wrapper that watches the driver and can get in its way.
//!
//! The wrapper gives the card a doorbell record of its own for the UMR queue pair. So it reads each UMR
//! before the card does, and can hold it back, or spoil it so that the card itself fails it.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use tempfile::TempDir;
use umlx5_fabric::Fabric;
use umlx5_hw::command::{Command, CreateMkeyIn, ObjectIn, ObjectOut, QpIn, Status};
use umlx5_hw::mkey::{AccessMode, MkeyContext, OCTOWORD, Rights};
use umlx5_hw::qp::{RECORD_SIZE, SEND_RECORD, Service};
use umlx5_hw::wqe::{
    self, BLOCK, ControlSegment, DataSegment, SEGMENT, UmrFlags, UmrMask, UmrSegment,
};
use umlx5_hw::{
    CommandError, Cqn, Dma, Event, EventHandler, Hca, Mkey, Pdn, PinError, Pinned, Qpn,
};
use umlx5_nic::Card;
use umlx5_nic::model::Choice;
use zerocopy::{FromBytes, IntoBytes};

/// Something that the driver asks of the card.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    Command(Command),
    Pin,
    Unpin,
    /// The doorbell of the UMR queue pair.
    Doorbell,
    Umr {
        key: Mkey,
        control: UmrSegment,
        context: MkeyContext,
        table: Vec<u8>,
    },
}

/// When the card gets to see the UMRs that have been posted.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Pace {
    #[default]
    AtOnce,
    OnePerPoll,
    Held,
}

/// What is on the card.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Live {
    pub(crate) keys: usize,
    pub(crate) others: usize,
    pub(crate) pins: usize,
}

type Fault = Arc<dyn Fn(&Step) -> bool + Send + Sync>;

struct UmrQp {
    qpn: Qpn,
    ring: Dma,
    drivers_record: Dma,
    /// The blocks that have been read, and where each WQE ends that the card has not been shown.
    read: u16,
    held: std::collections::VecDeque<u16>,
}

#[derive(Default)]
struct State {
    journal: Option<Vec<Step>>,
    fault: Option<Fault>,
    pace: Pace,
    dead: bool,
    live: Live,
    umr_qp: Option<UmrQp>,
}

pub(crate) struct Probe {
    card: Card,
    by_handle: bool,
    state: Mutex<State>,
    cards_record: AtomicU64,
    handler: Arc<OnceLock<EventHandler>>,
    _fabric: TempDir,
}

impl Probe {
    /// A card with `caps` overridden. `by_handle`, it pins memory as a real card does for a process.
    pub(crate) fn new(caps: &[(&str, u8)], by_handle: bool) -> Arc<Self> {
        let mut choice = Choice::default();
        caps.iter().for_each(|(name, value)| choice.set(name, &value.to_string()).unwrap());
        let folder = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        let card = Card::open(&Fabric::open(Some(folder.path()), &choice.settings()).unwrap(), 0);
        let (card, handler) = (card.unwrap(), Arc::new(OnceLock::<EventHandler>::new()));
        let relay = handler.clone();
        card.on_event(Box::new(move |event| relay.get().unwrap()(event)));
        let (state, cards_record) = Default::default();
        Arc::new(Self { card, by_handle, state, cards_record, handler, _fabric: folder })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// From now on, fails each step that `fault` picks. To delay a command or a pin, it may block.
    pub(crate) fn fail(&self, fault: impl Fn(&Step) -> bool + Send + Sync + 'static) {
        self.state().fault = Some(Arc::new(fault));
    }

    /// Fails one step: the one that `counts` picks after `skipped` others.
    pub(crate) fn fail_nth(&self, skipped: u64, counts: fn(&Step) -> bool) {
        let seen = AtomicU64::new(0);
        self.fail(move |step| counts(step) && seen.fetch_add(1, Ordering::SeqCst) == skipped);
    }

    pub(crate) fn set_pace(&self, pace: Pace) {
        self.state().pace = pace;
    }

    /// How many UMRs are posted and held back.
    pub(crate) fn held(&self) -> usize {
        self.state().umr_qp.as_ref().map_or(0, |qp| qp.held.len())
    }

    pub(crate) fn kill(&self) {
        self.set_pace(Pace::Held);
        self.state().dead = true;
        self.handler.get().unwrap()(Event::InternalError);
    }

    pub(crate) fn live(&self) -> Live {
        self.state().live
    }

    /// The steps that `work` takes, with its result.
    pub(crate) fn watch<T>(&self, work: impl FnOnce() -> T) -> (T, Vec<Step>) {
        self.state().journal = Some(Vec::new());
        let result = work();
        (result, self.state().journal.take().unwrap())
    }

    /// Notes a step, and says whether it fails.
    fn take(&self, step: &Step) -> bool {
        let mut state = self.state();
        state.journal.iter_mut().for_each(|journal| journal.push(step.clone()));
        let (fault, dead) = (state.fault.clone(), state.dead);
        drop(state);
        dead || fault.is_some_and(|fault| fault(step))
    }

    fn cards_record(&self) -> Dma {
        // SAFETY: it is only reached atomically, and outlives the card.
        unsafe { Dma::new(self.cards_record.as_ptr().expose_provenance(), RECORD_SIZE) }
    }

    /// Runs a command of the wrapper's own, or one that it has changed, and returns the number made.
    fn call(&self, input: &[u8]) -> Result<u32, CommandError> {
        let mut output = ObjectOut::new();
        // SAFETY: it names only memory that the driver has vouched for, and our own record.
        unsafe { self.card.execute(input, output.as_mut_bytes()) }.map(|()| output.number())
    }

    fn create_umr_qp(&self, request: QpIn, pages: &[u8]) -> Result<u32, CommandError> {
        let context = request.context();
        let ours = request.with_context(context.with_record_address(self.cards_record().address()));
        self.cards_record().publish(SEND_RECORD, 0);
        let qpn = Qpn(self.call(&[ours.as_bytes(), pages].concat())?);
        let start =
            usize::from_be_bytes(*pages.first_chunk().unwrap()) + context.page_offset() * 64;
        // SAFETY: the driver keeps both while the queue pair exists, and rings it only then.
        let (ring, drivers_record) = unsafe {
            let ring = Dma::new(start + context.receive_ring_bytes(), context.send_ring_bytes());
            (ring, Dma::new(context.record_address(), RECORD_SIZE))
        };
        self.state().umr_qp = Some(UmrQp { qpn, ring, drivers_record, read: 0, held: [].into() });
        Ok(qpn.0)
    }

    /// Reads the next UMR that has been posted, and returns it with where its control segment is.
    fn next_umr(&self) -> Option<(Step, Dma)> {
        let mut state = self.state();
        let qp =
            state.umr_qp.as_mut().filter(|qp| qp.read != qp.drivers_record.counter(SEND_RECORD))?;
        let at = |block: usize| (usize::from(qp.read) + block) * BLOCK % qp.ring.length();
        let head: ControlSegment = qp.ring.read(at(0));
        let place = qp.ring.part(at(0) + SEGMENT, size_of::<UmrSegment>());
        let (control, context): (UmrSegment, _) = (place.read(0), qp.ring.read(at(1)));
        let length = control.table_octowords() * OCTOWORD;
        let table = match control.flags().contains(UmrFlags::INLINE) {
            true => qp.ring.read::<[u8; BLOCK]>(at(2))[..length].to_vec(),
            false => {
                let address = qp.ring.read::<DataSegment>(at(2)).address();
                let start = std::ptr::with_exposed_provenance(address);
                // SAFETY: the driver keeps a table as it is until its UMR completes.
                unsafe { std::slice::from_raw_parts(start, length) }.to_vec()
            }
        };
        qp.read = qp.read.wrapping_add(wqe::blocks(head.segments()));
        Some((Step::Umr { key: Mkey(head.immediate()), control, context, table }, place))
    }

    /// Shows the card the UMRs that are due.
    fn release(&self, polling: bool) {
        let mut state = self.state();
        let State { pace, umr_qp: Some(qp), .. } = &mut *state else { return };
        let due = match pace {
            Pace::AtOnce => qp.held.len(),
            Pace::OnePerPoll if polling => qp.held.len().min(1),
            _ => 0,
        };
        if let Some(end) = qp.held.drain(..due).next_back() {
            self.cards_record().publish(SEND_RECORD, end.into());
            self.card.ring_doorbell(qp.qpn);
        }
    }
}

impl Hca for Probe {
    unsafe fn execute(&self, input: &[u8], output: &mut [u8]) -> Result<(), CommandError> {
        let head = ObjectIn::read_from_prefix(input).unwrap().0;
        let command = head.command();
        if self.take(&Step::Command(command)) {
            let cause = Arc::new(std::io::Error::other("the test says so"));
            return Err(CommandError { command, status: Status::INTERNAL_ERROR, cause });
        }
        let mut state = self.state();
        let umr_qp = state.umr_qp.as_mut().filter(|qp| qp.qpn.0 == head.number());
        match (command, QpIn::read_from_prefix(input), umr_qp) {
            (Command::CREATE_QP, Ok((request, pages)), _)
                if request.context().service() == Service::REG_UMR =>
            {
                drop(state);
                let number = self.create_umr_qp(request, pages)?;
                ObjectOut::new().with_number(number).write_to_prefix(output).unwrap();
            }
            (Command::TO_RESET_QP, _, Some(qp)) => {
                self.call(input)?;
                (qp.read, qp.held) = Default::default();
                self.cards_record().publish(SEND_RECORD, 0);
                return Ok(());
            }
            _ => {
                drop(state);
                // SAFETY: passed on to the caller.
                unsafe { self.card.execute(input, output) }?;
            }
        }
        let live = &mut self.state().live;
        match command {
            Command::CREATE_MKEY => live.keys += 1,
            Command::DESTROY_MKEY => live.keys -= 1,
            Command::ALLOC_PD | Command::ALLOC_UAR | Command::CREATE_CQ | Command::CREATE_QP => {
                live.others += 1
            }
            Command::DEALLOC_PD
            | Command::DEALLOC_UAR
            | Command::DESTROY_CQ
            | Command::DESTROY_QP => live.others -= 1,
            _ => {}
        }
        Ok(())
    }

    fn pin(&self, range: Range<usize>, writable: bool, pd: Pdn) -> Result<Pinned, PinError> {
        if self.take(&Step::Pin) && !self.state().dead {
            return Err(PinError::Unmapped(range.start));
        }
        let address = self.card.pin(range.clone(), writable, pd)?;
        self.state().live.pins += 1;
        if !self.by_handle {
            return Ok(address);
        }
        let rights =
            if writable { Rights::LOCAL_READ | Rights::LOCAL_WRITE } else { Rights::LOCAL_READ };
        let context = MkeyContext::new().with_access_mode(AccessMode::PA).with_rights(rights);
        let context =
            context.with_pd(pd).with_qpn(Qpn::ANY).with_start(range.start).with_length(range.len());
        let request = CreateMkeyIn::new().with_command(Command::CREATE_MKEY).with_context(context);
        Ok(Pinned::Handle(Mkey::new(self.call(request.as_bytes()).unwrap(), 0)))
    }

    fn unpin(&self, pinned: Pinned, _: usize) {
        self.take(&Step::Unpin);
        self.state().live.pins -= 1;
        if let Pinned::Handle(key) = pinned {
            let request = ObjectIn::new().with_command(Command::DESTROY_MKEY);
            self.call(request.with_number(key.index()).as_bytes()).unwrap();
        }
    }

    fn ring_doorbell(&self, qpn: Qpn) {
        if self.state().umr_qp.as_ref().is_none_or(|qp| qp.qpn != qpn) {
            return self.card.ring_doorbell(qpn);
        }
        self.take(&Step::Doorbell);
        while let Some((umr, place)) = self.next_umr() {
            if self.take(&umr) {
                // No card knows this bit.
                place.write(
                    0,
                    &place.read::<UmrSegment>(0).with_mask(UmrMask::from_bits_retain(1 << 63)),
                );
            }
            self.state().umr_qp.iter_mut().for_each(|qp| qp.held.push_back(qp.read));
        }
        self.release(false);
    }

    fn arm(&self, cqn: Cqn, solicited_only: bool) {
        self.card.arm(cqn, solicited_only);
    }

    fn progress(&self) -> bool {
        self.release(true);
        self.card.progress()
    }

    fn on_event(&self, handler: EventHandler) {
        self.handler.get_or_init(|| handler);
    }
}
