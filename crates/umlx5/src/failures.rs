//! The API on cards that only a wrapper can play: one that pins by handle, and ones that fail.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tempfile::TempDir;
use umlx5_fabric::Fabric;
use umlx5_hw::command::{self, Command, CreateMkeyIn, ObjectIn, ObjectOut};
use umlx5_hw::mkey::{AccessMode, MkeyContext, Rights};
use umlx5_hw::{CommandError, Cqn, EventHandler, Hca, Mkey, Pdn, PinError, Pinned, Qpn};
use umlx5_nic::Card;
use umlx5_nic::model::Choice;
use zerocopy::{FromBytes, IntoBytes};

use crate::cache::Profile;
use crate::soft::Sharer;
use crate::*;

const PATIENCE: Duration = Duration::from_secs(60);
/// With this, every region is made and ended by a firmware command.
const NO_UMR: &[&str] = &["umr_modify_entity_size_disabled"];

type Refusal = Box<dyn FnMut(Command) -> bool + Send>;

struct Wrapper {
    card: Arc<Card>,
    by_handle: bool,
    refusal: Mutex<Refusal>,
    /// The keys made from now on fail every UMR.
    spoils_keys: AtomicBool,
    /// It reports an internal error as soon as a completion queue is armed.
    is_doomed: AtomicBool,
    handler: Arc<OnceLock<EventHandler>>,
    _fabric: TempDir,
}

impl Wrapper {
    fn call(&self, input: &[u8]) -> u32 {
        let mut output = ObjectOut::new();
        // SAFETY: it names only memory that the driver is pinning.
        unsafe { self.card.execute(input, output.as_mut_bytes()) }.unwrap();
        output.number()
    }

    fn refuse(&self, commands: &'static [Command]) {
        *lock(&self.refusal) = Box::new(|command| commands.contains(&command));
    }
}

impl Hca for Wrapper {
    unsafe fn execute(&self, input: &[u8], output: &mut [u8]) -> Result<(), CommandError> {
        let (command, mut input) =
            (ObjectIn::read_from_prefix(input).unwrap().0.command(), input.to_vec());
        if lock(&self.refusal)(command) {
            let (status, cause) = (command::Status::INTERNAL_ERROR, Arc::new(Error::TimedOut));
            return Err(CommandError { command, status, cause });
        } else if command == Command::CREATE_MKEY && self.spoils_keys.load(Ordering::SeqCst) {
            let (request, _) = CreateMkeyIn::mut_from_prefix(&mut input).unwrap();
            *request = request.with_context(request.context().with_umr_enabled(false));
        }
        // SAFETY: passed on to the caller.
        unsafe { self.card.execute(&input, output) }
    }

    fn pin(&self, range: Range<usize>, writable: bool, pd: Pdn) -> Result<Pinned, PinError> {
        let address = self.card.pin(range.clone(), writable, pd)?;
        if !self.by_handle {
            return Ok(address);
        }
        let context = MkeyContext::new().with_access_mode(AccessMode::PA).with_qpn(Qpn::ANY);
        let context = context.with_rights(Rights::LOCAL_READ | Rights::LOCAL_WRITE).with_pd(pd);
        let request = CreateMkeyIn::new().with_command(Command::CREATE_MKEY);
        let request =
            request.with_context(context.with_start(range.start).with_length(range.len()));
        Ok(Pinned::Handle(Mkey::new(self.call(request.as_bytes()), 0)))
    }

    fn unpin(&self, pinned: Pinned, _: usize) {
        if let Pinned::Handle(key) = pinned {
            let request = ObjectIn::new().with_command(Command::DESTROY_MKEY);
            self.call(request.with_number(key.index()).as_bytes());
        }
    }

    fn ring_doorbell(&self, qpn: Qpn) {
        self.card.ring_doorbell(qpn);
    }

    fn arm(&self, cqn: Cqn, solicited_only: bool) {
        match self.is_doomed.load(Ordering::SeqCst) {
            true => self.handler.get().unwrap()(umlx5_hw::Event::InternalError),
            false => self.card.arm(cqn, solicited_only),
        }
    }

    fn progress(&self) -> bool {
        self.card.progress()
    }

    fn on_event(&self, handler: EventHandler) {
        let relay = self.handler.clone();
        relay.get_or_init(|| handler);
        self.card.on_event(Box::new(move |event| relay.get().unwrap()(event)));
    }
}

struct Rig {
    domain: Domain,
    cq: CompletionQueue,
    card: Arc<Wrapper>,
}

impl Rig {
    fn new(capabilities: &[&str], by_handle: bool) -> Self {
        let (folder, mut choice) = (tempfile::tempdir().unwrap(), Choice::default());
        capabilities.iter().for_each(|name| choice.set(name, "1").unwrap());
        let fabric = Fabric::open(Some(folder.path()), &choice.settings()).unwrap();
        let card = Arc::new(Wrapper {
            card: Arc::new(Card::open(&fabric, 0).unwrap()),
            by_handle,
            refusal: Mutex::new(Box::new(|_| false)),
            spoils_keys: false.into(),
            is_doomed: false.into(),
            handler: Arc::default(),
            _fabric: folder,
        });
        let driver = umlx5_driver::Device::open(card.clone(), Profile::Empty).unwrap();
        let device = Device::new(driver, Sharer(Some(card.card.clone()))).unwrap();
        Self { domain: device.domain().unwrap(), cq: device.completion_queue(1024).unwrap(), card }
    }

    fn looped(&self, options: QueuePairOptions) -> QueuePair {
        let qp = self.domain.queue_pair(&self.cq, &options).unwrap();
        qp.connect(qp.address()).unwrap();
        qp
    }

    fn next(&self) -> Completion {
        self.cq.wait(PATIENCE).unwrap()
    }

    fn read(&self, qp: &QueuePair, remote: Remote) -> Vec<u8> {
        qp.post(0, Op::read(Buffer::from(vec![0; remote.length]), remote)).unwrap();
        self.next().into_result().unwrap().into_buffer().unwrap().into()
    }

    /// A buffer stays pinned exactly as long as it is not freed.
    fn pinned(&self) -> usize {
        self.domain.device().pinned_pages()
    }
}

fn page(byte: u8) -> Buffer {
    let mut buffer = Buffer::sparse(4096).unwrap();
    buffer.fill(byte);
    buffer
}

#[test]
fn every_kind_of_key_works_on_memory_that_is_pinned_by_handle() {
    let rig = Rig::new(&[], true);
    let qp = rig.looped(QueuePairOptions::new().fast_pool(2, 2));
    let mut region = rig.domain.register(page(1).split_off(96), Access::READ).unwrap();
    assert_eq!(rig.read(&qp, region.remote()), [1; 4000]);
    region.replace(&rig.domain, page(2), RegionOptions::new(Access::READ).at(0)).unwrap();
    assert_eq!(rig.read(&qp, region.remote()), [2; 4096]);
    assert!(rig.domain.device().cache_report().iter().all(|bucket| bucket.kind.indirect));

    let mapping = qp.map(vec![page(3), page(4)], Access::READ).unwrap();
    assert_eq!(rig.read(&qp, mapping.remotes()[0]), [[3; 4096], [4; 4096]].concat());
    qp.invalidate(0, mapping).unwrap();
    let pages = rig.next().into_result().unwrap();

    let pool = rig.domain.fmr_pool(FmrPoolOptions::new(1, 2, Access::READ)).unwrap();
    let mapping = pool.map(pages).unwrap();
    assert_eq!(rig.read(&qp, mapping.remotes()[0].slice(4095..4097)), [3, 4]);

    let window = rig.domain.window(WindowKind::Type2).unwrap();
    qp.bind(0, window, region.slice(..3), Access::READ).unwrap();
    let window = rig.next().into_result().unwrap().into_window().unwrap();
    assert_eq!(rig.read(&qp, window.remote().unwrap()), [2; 3]);
    drop((window, mapping, pool, region));
    assert_eq!(rig.pinned(), 0);
}

#[test]
fn after_a_failed_umr_memory_comes_back_only_if_its_key_is_destroyed() {
    for (refused, length) in [(&[][..], 4096), (&[Command::DESTROY_MKEY], 0)] {
        let rig = Rig::new(&[], false);
        let mut region = rig.domain.register(page(1), Access::READ).unwrap();
        rig.card.spoils_keys.store(true, Ordering::SeqCst);
        let qp = rig.looped(QueuePairOptions::new().fast_pool(1, 1));
        let pool = rig.domain.fmr_pool(FmrPoolOptions::new(1, 1, Access::READ)).unwrap();
        rig.card.refuse(refused);

        let rejected = rig.domain.register(page(2), Access::WRITE).unwrap_err();
        assert!(rejected.to_string().contains("not made for UMR"), "{rejected}");
        assert_eq!(rejected.value.len(), length);
        assert_eq!(pool.map(page(3)).unwrap_err().value.len(), length);
        qp.invalidate(0, qp.map(page(4), Access::WRITE).unwrap()).unwrap();
        let done = rig.next();
        assert_eq!((done.status.is_err(), done.memory.len()), (true, length));

        // Paging on demand takes another key, and the region keeps its own if that fails cleanly.
        let paged = RegionOptions::new(Access::READ).on_demand();
        assert_eq!(region.replace(&rig.domain, page(5), paged).unwrap_err().value.len(), length);
        assert_eq!(region.deregister().map_or(0, |buffer| buffer.len()), length);
    }
}

#[test]
fn memory_under_a_key_that_cannot_be_destroyed_is_never_freed() {
    let rig = Rig::new(NO_UMR, false);
    let qp = rig.looped(QueuePairOptions::new());
    let [first, second] = [1, 2].map(|byte| rig.domain.register(page(byte), Access::READ).unwrap());
    let remotes = [first.remote(), second.remote()];
    rig.card.refuse(&[Command::DESTROY_MKEY]);
    let lost = first.deregister().unwrap_err().value;
    assert!(matches!(lost.deregister().unwrap_err().error, Error::Lost));
    drop(second);
    assert_eq!(rig.pinned(), 2);
    assert_eq!(remotes.map(|remote| rig.read(&qp, remote)), [[1; 4096], [2; 4096]]);
}

#[test]
fn a_batch_that_cannot_be_undone_keeps_its_buffers() {
    let (rig, mut made) = (Rig::new(NO_UMR, false), 0);
    *lock(&rig.card.refusal) = Box::new(move |command| {
        made += u32::from(command == Command::CREATE_MKEY);
        made > 1
    });
    let rejected = rig.domain.register_all(vec![page(1), page(2)], Access::WRITE).unwrap_err();
    assert_eq!((rejected.value.len(), rig.pinned()), (0, 2));
}

#[test]
fn a_queue_pair_that_cannot_be_stopped_keeps_all_that_it_was_given() {
    let rig = Rig::new(&[], false);
    let options = SharedReceiveOptions::new(1);
    let shared = rig.domain.shared_receive_queue(&rig.cq, &options).unwrap();
    let qp = rig.looped(QueuePairOptions::new().fast_pool(2, 1).shared_receives(&shared));
    qp.drain().unwrap();
    shared.receive(0, page(1)).unwrap();
    qp.post(0, Op::send(page(2))).unwrap();
    let [taken, dropped] = [3, 4].map(|byte| qp.map(page(byte), Access::WRITE).unwrap());
    rig.card.refuse(&[Command::TO_ERROR_QP, Command::TO_RESET_QP, Command::DESTROY_QP]);
    drop((qp, shared, dropped));
    assert_eq!((taken.into_memory().unwrap().len(), rig.pinned()), (0, 4));
}

#[test]
fn a_card_that_dies_under_a_waiter_gives_everything_back() {
    let rig = Rig::new(&[], false);
    let (qp, events) = (rig.looped(QueuePairOptions::new()), rig.domain.device().events());
    let options = SharedReceiveOptions::new(1);
    let shared = rig.domain.shared_receive_queue(&rig.cq, &options).unwrap();
    qp.drain().unwrap();
    qp.post(0, Op::send(b"").unsignalled()).unwrap();
    qp.receive(1, Buffer::from(vec![7])).unwrap();
    shared.receive(2, Buffer::from(vec![7; 2])).unwrap();
    rig.card.is_doomed.store(true, Ordering::SeqCst);

    for (id, length) in [(0, 0), (1, 1), (2, 2)] {
        let done = rig.next();
        let cause = done.status.unwrap_err().cause.unwrap();
        assert!(matches!(cause.downcast_ref(), Some(Error::DeviceFailed)));
        assert_eq!((done.id, done.memory.len()), (id, length));
    }
    let heard = std::iter::from_fn(|| events.poll());
    assert_eq!(heard.filter(|event| matches!(event, Event::DeviceFailed)).count(), 1);
}
