//! Two devices on one fabric, and connections between them.

use std::time::Duration;

use tempfile::TempDir;
use umlx5::cache::Profile;
use umlx5::soft::{Fault, KeyFault};
use umlx5::*;

/// Only a hang should ever reach this.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const PAGE: usize = 4096;

/// The device that the tests are to reach through rdma-core. It gives no typed causes.
pub(crate) fn real_card() -> Option<String> {
    std::env::var("UMLX5_TEST_DEVICE").ok()
}

/// `near` is under test, and `far` is its peer.
pub(crate) struct Rig {
    pub(crate) near: Domain,
    pub(crate) far: Domain,
    _fabric: Option<TempDir>,
}

pub(crate) struct End {
    pub(crate) qp: QueuePair,
    pub(crate) cq: CompletionQueue,
}

impl Rig {
    /// On the card that [`real_card`] names, or else on the software one.
    pub(crate) fn new() -> Self {
        let Some(name) = real_card() else { return Self::with(Device::options()) };
        Self::open(Device::options().name(name), None)
    }

    /// Always on the software card.
    pub(crate) fn with(options: DeviceOptions) -> Self {
        let fabric = TempDir::new().unwrap();
        Self::open(options.fabric(fabric.path()), Some(fabric))
    }

    /// No keys are made in the background, so that commands can be counted.
    fn open(options: DeviceOptions, fabric: Option<TempDir>) -> Self {
        let options = options.cache_profile(Profile::Empty);
        let [near, far] = [(); 2].map(|()| options.open().unwrap().domain().unwrap());
        Self { near, far, _fabric: fabric }
    }

    pub(crate) fn connect(&self) -> (End, End) {
        self.connect_with(&QueuePairOptions::new())
    }

    pub(crate) fn connect_with(&self, near: &QueuePairOptions) -> (End, End) {
        let (near, far) = (End::new(&self.near, near), End::new(&self.far, &Default::default()));
        near.qp.connect(far.qp.address()).unwrap();
        far.qp.connect(near.qp.address()).unwrap();
        (near, far)
    }

    /// Has the peer carry out `op` on a new connection, and says what the near card thought of its key.
    fn attempt(&self, op: Op<'_>) -> Result<Memory, Option<KeyFault>> {
        let (near, far) = self.connect();
        far.qp.post(0, op).unwrap();
        let done = far.next();
        let Err(failure) = done.status else { return Ok(done.memory) };
        assert_eq!(failure.status, Status::RemoteAccess);
        Err(key_fault(&eventually(|| near.qp.failure())))
    }

    pub(crate) fn peer_reads(&self, remote: Remote) -> Result<Vec<u8>, Option<KeyFault>> {
        let read = self.attempt(Op::read(Buffer::from(vec![0; remote.length]), remote))?;
        Ok(read.into_buffer().unwrap().into())
    }

    pub(crate) fn peer_writes(&self, remote: Remote, bytes: &[u8]) -> Result<(), Option<KeyFault>> {
        self.attempt(Op::write(Buffer::from(bytes.to_vec()), remote)).map(drop)
    }

    /// A near buffer of shared memory that holds [`pattern`].
    pub(crate) fn filled(&self, length: usize, seed: u64) -> Buffer {
        let mut buffer = self.near.allocate(length).unwrap();
        buffer.copy_from_slice(&pattern(length, seed));
        buffer
    }
}

impl End {
    pub(crate) fn new(domain: &Domain, options: &QueuePairOptions) -> Self {
        let cq = domain.device().completion_queue(512).unwrap();
        Self { qp: domain.queue_pair(&cq, options).unwrap(), cq }
    }

    pub(crate) fn next(&self) -> Completion {
        self.cq.wait(PATIENCE).unwrap()
    }

    /// The memory of the next completion, which must be a success.
    #[track_caller]
    pub(crate) fn done(&self) -> Memory {
        self.next().into_result().unwrap()
    }

    #[track_caller]
    pub(crate) fn run(&self, op: Op<'_>) -> Memory {
        self.qp.post(0, op).unwrap();
        self.done()
    }

    /// Maps memory for peers that are not told of it through this queue pair. On a real card its keys
    /// work only once a later request has been carried out.
    #[track_caller]
    pub(crate) fn map(&self, memory: impl Into<Memory>, access: Access) -> Mapping {
        let mapping = self.qp.map(memory, access).unwrap();
        self.settle();
        mapping
    }

    /// Waits for what has been posted without a completion, which the software card does at once.
    pub(crate) fn settle(&self) {
        if real_card().is_some() {
            self.run(Op::write(b"", Remote::default()));
        }
    }

    /// The bytes that the next completion, which must be a success, has moved.
    #[track_caller]
    pub(crate) fn received(&self) -> Vec<u8> {
        payload(self.next())
    }

    /// Reads `remotes` one after another.
    #[track_caller]
    pub(crate) fn read(&self, remotes: &[Remote]) -> Vec<u8> {
        let read = |&remote: &Remote| {
            let into = Buffer::from(vec![0; remote.length]);
            Vec::from(self.run(Op::read(into, remote)).into_buffer().unwrap())
        };
        remotes.iter().flat_map(read).collect()
    }
}

/// What is wrong with the key that made a queue pair fail, unless the card is a real one.
pub(crate) fn key_fault(cause: &Cause) -> Option<KeyFault> {
    match cause.downcast_ref() {
        Some(Fault::RemoteKey(_, fault)) => Some(fault.clone()),
        None if real_card().is_some() => None,
        _ => panic!("{cause:?}"),
    }
}

#[track_caller]
pub(crate) fn payload(done: Completion) -> Vec<u8> {
    let length = done.length;
    done.into_result().unwrap().into_buffer().unwrap()[..length].to_vec()
}

pub(crate) fn blank(length: usize) -> Buffer {
    vec![0; length].into()
}

pub(crate) fn pattern(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) fn contents(slice: &Slice) -> Vec<u8> {
    let mut bytes = vec![0; slice.len()];
    slice.read(0, &mut bytes);
    bytes
}

#[track_caller]
pub(crate) fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = std::time::Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::yield_now();
    }
}
