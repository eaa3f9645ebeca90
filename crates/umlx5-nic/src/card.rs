//! The card as a driver sees it.

#![allow(unsafe_code)]

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use umlx5_fabric::{Fabric, Member};
use umlx5_hw::command::{ObjectIn, ObjectOut};
use umlx5_hw::{CommandError, Cqn, EventHandler, Hca, Pdn, PinError, Pinned, Qpn};
use zerocopy::{FromBytes, IntoBytes};

use crate::engine::{Engine, Runner};
use crate::inject::{Injection, Memlock, Plan};
use crate::memory::Maps;
use crate::model::{Choice, ChoiceError};
use crate::roce::{self, Capture, PCAP_VAR, Socket};
use crate::seat::Seat;
use crate::thread::{self, Polls};
use crate::{Inventory, MemoryChange, PrivateFd, Remark, Segment, Steering, Witness};

/// After this many fruitless polls the poller sees to timers and lets others run, since its peer may
/// be waiting for this very processor.
const POLLS_PER_TICK: u32 = 128;
const PARTING_NAP: Duration = Duration::from_micros(50);

/// Why a card cannot be opened.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum OpenError {
    #[error(transparent)]
    Fabric(#[from] umlx5_fabric::Error),
    #[error(transparent)]
    Choice(#[from] ChoiceError),
    #[error("cannot {0}: {1}")]
    System(&'static str, std::io::Error),
}

/// Answers the questions that tools ask of a member, on the card's thread.
pub type Answerer = Box<dyn Fn(&[u8]) -> Vec<u8> + Send + Sync>;

/// One open device on a fabric. A child of `fork` must neither use nor drop it.
pub struct Card {
    shared: Arc<Shared>,
    maps: Maps,
    memlock: Memlock,
    /// The nanoseconds that an injected fault adds to each command.
    firmware_time: AtomicU64,
    thread: Option<JoinHandle<()>>,
    listener: Option<roce::thread::Listener>,
    descriptors: Vec<Arc<PrivateFd>>,
}

/// What the card and its thread share.
pub(crate) struct Shared {
    engine: Mutex<Engine>,
    handler: OnceLock<EventHandler>,
    witness: OnceLock<Arc<dyn Witness>>,
    pub(crate) answerer: OnceLock<Answerer>,
    pub(crate) polls: Polls,
    pub(crate) closing: AtomicBool,
    pub(crate) member: Arc<Member>,
}

impl Shared {
    /// Runs `work` on the engine, and then does what must wait until the lock is free.
    #[inline]
    pub(crate) fn run<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> T {
        self.run_locked(self.engine.lock().unwrap_or_else(PoisonError::into_inner), work)
    }

    /// As [`Self::run`], unless another thread is in the engine.
    #[inline]
    pub(crate) fn try_run<T>(&self, work: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        Some(self.run_locked(self.engine.try_lock().ok()?, work))
    }

    #[inline]
    fn run_locked<T>(
        &self,
        mut engine: MutexGuard<'_, Engine>,
        work: impl FnOnce(&mut Engine) -> T,
    ) -> T {
        let result = work(&mut engine);
        let core = &engine.core;
        if !core.reports.events.is_empty()
            || !core.keys.changes.list.is_empty()
            || core.should_yield
            || engine.wants_thread
            || core.reports.wants_timer
            || !engine.runnable.is_empty()
        {
            self.follow_up(engine);
        }
        result
    }

    #[inline(never)]
    fn follow_up(&self, mut engine: MutexGuard<'_, Engine>) {
        engine.fail_overrun();
        let events = std::mem::take(&mut engine.core.reports.events);
        let should_yield = std::mem::take(&mut engine.core.should_yield);
        let wants_thread = std::mem::take(&mut engine.wants_thread) || !engine.runnable.is_empty();
        let wants_timer = std::mem::take(&mut engine.core.reports.wants_timer);
        let changes = std::mem::take(&mut engine.core.keys.changes.list);
        drop(engine);
        if wants_timer {
            self.member.attention().insist();
        } else if wants_thread {
            self.member.attention().notify();
        }
        if let Some(witness) = self.witness.get() {
            changes.into_iter().for_each(|(key, is_live)| witness.key_changed(key, is_live));
        }
        if let Some(handler) = self.handler.get() {
            events.into_iter().for_each(handler);
        }
        if should_yield {
            std::thread::yield_now();
        }
    }
}

impl Card {
    /// Opens card `device` of `fabric`, counted from zero, as a new member.
    pub fn open(fabric: &Fabric, device: u8) -> Result<Self, OpenError> {
        let choice = Choice::from_settings(fabric.settings())?;
        let (interface, count) = (choice.interface()?, choice.devices());
        let caps = choice.capabilities().on(interface.as_ref());
        if device >= count {
            return Err(ChoiceError::Device { device, count }.into());
        }
        let maps =
            Maps::open().map_err(|cause| OpenError::System("read /proc/self/maps", cause))?;
        let member = Arc::new(Member::join(fabric, device)?);
        let mut engine = Engine::new(&member, device, caps, Instant::now());
        let seat =
            Seat::open().map_err(|cause| OpenError::System("read /proc/self/stat", cause))?;
        let mut descriptors = vec![maps.file.clone(), seat.stat.clone()];
        if let Some(path) = std::env::var_os(PCAP_VAR).filter(|path| !path.is_empty()) {
            let capture = Capture::open(path.as_ref())
                .map_err(|cause| OpenError::System("open the capture file", cause))?;
            descriptors.push(engine.core.capture.insert(capture).0.clone());
        }
        let mut receiver = None;
        if let Some(interface) = &interface {
            let socket = Socket::open(interface, &member).map_err(ChoiceError::from)?;
            descriptors.push(socket.sender.clone());
            descriptors
                .extend(receiver.insert([socket.receiver.clone(), socket.bell.clone()]).clone());
            engine.plug_in(Box::new(socket));
        }
        let shared = Arc::new(Shared {
            engine: Mutex::new(engine),
            handler: OnceLock::new(),
            witness: OnceLock::new(),
            answerer: OnceLock::new(),
            polls: Polls::default(),
            closing: AtomicBool::new(false),
            member,
        });
        let unstarted = |cause| OpenError::System("start a thread", cause);
        let thread = Some(thread::start(&shared, seat).map_err(unstarted)?);
        let (memlock, firmware_time) = Default::default();
        let mut card =
            Self { shared, maps, memlock, firmware_time, thread, listener: None, descriptors };
        let listen = |receiver| roce::thread::Listener::start(&card.shared, receiver);
        card.listener = receiver.map(listen).transpose().map_err(unstarted)?;
        Ok(card)
    }

    /// The fabric that it is on.
    pub fn fabric(&self) -> &Fabric {
        self.shared.member.fabric()
    }

    /// Its place in the fabric.
    pub fn member(&self) -> &Member {
        &self.shared.member
    }

    /// Sets who answers [`Fabric::ask`]. Only the first call counts.
    pub fn on_question(&self, answerer: Answerer) {
        self.shared.answerer.get_or_init(|| answerer);
    }

    /// Sets who gets the datagrams that this member sends to queue pair 1. It is called under the card's
    /// lock. Where it has no answer, the sender's own share of that queue pair gets them.
    pub fn steer_management(&self, steering: Steering) {
        self.shared.run(|engine| engine.core.steering = Some(steering));
    }

    /// Allocates `length` bytes that peers reach with one plain copy, through any key that lies wholly
    /// within them. It fails if the fabric's file system has no room.
    pub fn share(&self, length: usize) -> Result<Segment, umlx5_fabric::Error> {
        Segment::new(&self.shared, length)
    }

    /// Sets who hears its remarks. Only the first call counts.
    pub fn set_witness(&self, witness: Arc<dyn Witness>) {
        let witness = self.shared.witness.get_or_init(|| witness);
        self.shared.run(|engine| {
            engine.core.keys.changes.are_wanted = witness.traces_keys();
            engine.core.witness = Some(witness.clone());
        });
    }

    /// Passes on a remark from the layers above.
    pub fn remark(&self, remark: &Remark) {
        self.shared.witness.get().into_iter().for_each(|witness| witness.remark(remark));
    }

    /// What it holds: `take` objects of each kind, after the first `skip`.
    pub fn inventory(&self, skip: usize, take: usize) -> Inventory {
        self.shared.run(|engine| engine.inventory(skip, take))
    }

    /// Sets the faults of `plan`, but for those that are the driver's.
    pub fn inject(&self, plan: &Plan) {
        for injection in &plan.0 {
            match *injection {
                Injection::Memlock(bytes) => self.memlock.enforce(bytes),
                Injection::SlowFirmware(time) => {
                    let nanoseconds = time.as_nanos().try_into().unwrap_or(u64::MAX);
                    self.firmware_time.store(nanoseconds, Ordering::Relaxed);
                }
                Injection::None => {
                    self.memlock.lift();
                    self.firmware_time.store(0, Ordering::Relaxed);
                }
                _ => {}
            }
        }
        self.shared.run(|engine| engine.inject(plan, Instant::now()));
    }

    /// Sleeps in steps, so that the fault can be ended meanwhile.
    #[cold]
    fn be_slow(&self) {
        const STEP: Duration = Duration::from_millis(20);
        let time = || Duration::from_nanos(self.firmware_time.load(Ordering::Relaxed));
        let start = Instant::now();
        while let Some(left) = time().checked_sub(start.elapsed()) {
            std::thread::sleep(left.min(STEP));
        }
    }

    /// Records packets in `file` from now on, after [`crate::start_capture`].
    pub fn record_in(&self, file: &Path) -> std::io::Result<()> {
        let capture = Capture::open(file)?;
        self.shared.run(|engine| engine.core.capture = Some(capture));
        Ok(())
    }

    /// The descriptors that the card keeps open.
    pub fn descriptors(&self) -> &[Arc<PrivateFd>] {
        &self.descriptors
    }

    /// Promises that [`Self::memory_changing`] hears of every change from now on, pinned or not.
    /// Pinning the same memory again then takes no system call.
    pub fn expect_all_changes(&self) {
        self.maps.remember();
    }

    /// Must be called before pinned memory changes while it is still pinned. On return, neither the
    /// card nor a peer will touch `range` as if it had not.
    pub fn memory_changing(&self, range: Range<usize>, change: MemoryChange) {
        self.maps.forget(range.clone());
        // Events are left for others: this may be running inside the program's allocator.
        let mut engine = self.shared.engine.lock().unwrap_or_else(PoisonError::into_inner);
        if change == MemoryChange::Unmapped {
            engine.user_memory_unmapping(&range);
        }
        engine.core.keys.memory_changing(range, change);
    }
}

impl Hca for Card {
    unsafe fn execute(&self, input: &[u8], output: &mut [u8]) -> Result<(), CommandError> {
        output.fill(0);
        if self.firmware_time.load(Ordering::Relaxed) != 0 {
            self.be_slow();
        }
        while self.shared.run(|engine| engine.would_strand_datagrams(input)) {
            std::thread::sleep(PARTING_NAP);
        }
        self.shared.run(|engine| engine.execute(input, output)).map_err(|refusal| {
            let command =
                ObjectIn::read_from_prefix(input).map(|read| read.0).unwrap_or_default().command();
            let status = refusal.status();
            let answer = ObjectOut::new().with_status(status);
            output.iter_mut().zip(answer.as_bytes()).for_each(|(to, from)| *to = *from);
            CommandError { command, status, cause: Arc::new(refusal) }
        })
    }

    /// The card reaches memory by its addresses, so there is nothing to hold: only a range to check.
    fn pin(&self, range: Range<usize>, writable: bool, _: Pdn) -> Result<Pinned, PinError> {
        self.maps.check(range.clone(), writable)?;
        if self.memlock.is_used() {
            self.memlock.charge(&range)?;
        }
        Ok(Pinned::Address(range.start))
    }

    fn unpin(&self, pinned: Pinned, length: usize) {
        if let (true, Pinned::Address(start)) = (self.memlock.is_used(), pinned) {
            self.memlock.refund(start..start + length);
        }
    }

    fn probe(&self, range: Range<usize>, writable: bool, _: Pdn) -> Result<(), PinError> {
        self.maps.check(range, writable)
    }

    #[inline]
    fn ring_doorbell(&self, qpn: Qpn) {
        self.shared.run(|engine| engine.ring_doorbell(qpn));
    }

    fn arm(&self, cqn: Cqn, solicited_only: bool) {
        self.shared.polls.expect_sleep();
        self.shared.member.attention().uncover();
        self.listener.iter().for_each(roce::thread::Listener::rouse);
        self.shared.run(|engine| {
            engine.core.reports.arm(cqn, solicited_only);
            // Peers woke nobody for what came while the program was polling.
            engine.wants_thread |= engine.pass(Runner::Thread) != 0;
        });
    }

    #[inline]
    fn progress(&self) -> bool {
        self.shared.polls.count();
        let completed = self.shared.try_run(|engine| {
            engine.core.reports.completed = false;
            engine.idle_polls =
                if engine.pass(Runner::Poller) == 0 { engine.idle_polls + 1 } else { 0 };
            if engine.idle_polls == POLLS_PER_TICK {
                engine.idle_polls = 0;
                engine.tick(Instant::now());
                engine.core.should_yield = true;
            }
            engine.core.reports.completed
        });
        completed.unwrap_or_else(|| {
            // The holder may have been put off this processor in our favour.
            std::thread::yield_now();
            true
        })
    }

    fn on_event(&self, handler: EventHandler) {
        self.shared.handler.get_or_init(|| handler);
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        self.shared.closing.store(true, Ordering::SeqCst);
        self.shared.member.attention().insist();
        self.listener.take().into_iter().for_each(roce::thread::Listener::stop);
        self.thread.take().into_iter().for_each(umlx5_hw::join_unless_current);
    }
}
