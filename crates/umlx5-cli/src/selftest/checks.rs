//! What the self-test checks, each on queue pairs of its own that are connected through the port.

use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use anyhow::{Result, ensure};
use umlx5::{
    Access, Buffer, Completion, CompletionQueue, Domain, Error, Memory, Op, QueuePair,
    QueuePairOptions, Remote, SharedReceiveOptions, Status, Transport, WindowKind,
};

const PATIENCE: Duration = Duration::from_secs(10);
/// Several packets, and no whole number of pages.
const LENGTH: usize = 70_001;
const PAGE: usize = 4096;

type Check = fn(&Domain) -> Result<()>;

pub(super) const ALL: [(&str, Check); 9] = [
    ("send and receive", send),
    ("write and read a region", write_and_read),
    ("a key is refused once deregistered", deregistration),
    ("atomic operations", atomics),
    ("fast registration of a list", fast_registration),
    ("memory window", window),
    ("shared receive queue", shared_queue),
    ("datagram", datagram),
    ("a completion wakes a sleeper", waking),
];

fn pattern(length: usize) -> Vec<u8> {
    (0..=250).cycle().take(length).collect()
}

/// A queue pair, usually its own peer.
struct Loop {
    qp: QueuePair,
    cq: CompletionQueue,
}

impl Loop {
    fn with(domain: &Domain, cq: CompletionQueue, options: QueuePairOptions) -> Result<Self> {
        let qp = domain.queue_pair(&cq, &options)?;
        qp.connect(qp.address())?;
        Ok(Self { qp, cq })
    }

    fn new(domain: &Domain) -> Result<Self> {
        let options = QueuePairOptions::new().fast_pool(2, 16);
        Self::with(domain, domain.device().completion_queue(512)?, options)
    }

    fn attempt(&self, op: Op<'_>) -> Result<Completion, Error> {
        self.qp.post(0, op)?;
        self.cq.wait(PATIENCE)
    }

    fn run(&self, op: Op<'_>) -> Result<Memory, Error> {
        self.attempt(op)?.into_result()
    }

    fn check_holds(&self, remotes: &[Remote], wanted: &[u8]) -> Result<()> {
        let mut found = Vec::new();
        for &remote in remotes {
            let read = self.run(Op::read(Buffer::from(vec![0; remote.length]), remote))?;
            found.extend_from_slice(&read.into_buffer()?);
        }
        ensure!(found == wanted, "other bytes came back");
        Ok(())
    }

    /// Sends `op` to a receive that has been posted. Both give back a buffer of the pattern.
    fn check_delivers(&self, op: Op<'_>, length: usize) -> Result<()> {
        for done in [self.attempt(op)?, self.cq.wait(PATIENCE)?] {
            ensure!(
                done.into_result()?.into_buffer()?[..] == pattern(length),
                "other bytes arrived"
            );
        }
        Ok(())
    }
}

/// A refusal stops both ends, so this takes two queue pairs of its own.
fn check_refuses(domain: &Domain, remote: Remote) -> Result<()> {
    let (cq, options) = (domain.device().completion_queue(512)?, QueuePairOptions::new());
    let (qp, peer) = (domain.queue_pair(&cq, &options)?, domain.queue_pair(&cq, &options)?);
    qp.connect(peer.address()).and(peer.connect(qp.address()))?;
    let done = Loop { qp, cq }.attempt(Op::read(Buffer::from(vec![0]), remote.slice(..1)))?;
    let status = done.status.map_err(|failure| failure.status);
    ensure!(status == Err(Status::RemoteAccess), "a read ended with {status:?}");
    Ok(())
}

fn send(domain: &Domain) -> Result<()> {
    let link = Loop::new(domain)?;
    link.qp.receive(0, domain.allocate(LENGTH)?).map_err(Error::from)?;
    link.check_delivers(Op::send(Buffer::from(pattern(LENGTH))), LENGTH)
}

fn write_and_read(domain: &Domain) -> Result<()> {
    let (link, access) = (Loop::new(domain)?, Access::READ | Access::WRITE);
    let region = domain.register(vec![0; LENGTH], access).map_err(Error::from)?;
    link.run(Op::write(Buffer::from(pattern(LENGTH)), region.remote()))?;
    link.check_holds(&[region.remote()], &pattern(LENGTH))?;
    ensure!(region.deregister().map_err(Error::from)?[..] == pattern(LENGTH), "other bytes landed");
    Ok(())
}

/// The next region takes the same key from the cache, under another tag.
fn deregistration(domain: &Domain) -> Result<()> {
    let first = domain.register(pattern(100), Access::READ).map_err(Error::from)?;
    let (old, buffer) = (first.remote(), first.deregister().map_err(Error::from)?);
    check_refuses(domain, old)?;
    let second = domain.register(buffer, Access::READ).map_err(Error::from)?;
    Loop::new(domain)?.check_holds(&[second.remote()], &pattern(100))?;
    check_refuses(domain, old)
}

fn atomics(domain: &Domain) -> Result<()> {
    let (link, access) = (Loop::new(domain)?, Access::READ | Access::ATOMIC);
    let word = domain.register(domain.allocate(8)?, access).map_err(Error::from)?;
    for (addend, before) in [(5, 0_u64), (2, 5)] {
        let found = link.run(Op::fetch_add(domain.allocate(8)?, word.remote(), addend))?;
        ensure!(found.into_buffer()?[..] == before.to_ne_bytes(), "another value was fetched");
    }
    link.check_holds(&[word.remote()], &7_u64.to_ne_bytes())
}

/// It has too many pieces for its table to go inside the request.
fn fast_registration(domain: &Domain) -> Result<()> {
    let (link, bytes) = (Loop::new(domain)?, pattern(12 * PAGE));
    let mut pages = (0..12).map(|_| domain.allocate(PAGE)).collect::<Result<Vec<_>, _>>()?;
    // So that no page follows on from the one before it.
    pages.sort_by_key(|page| std::cmp::Reverse(page.as_ptr()));
    pages.iter_mut().zip(bytes.chunks(PAGE)).for_each(|(page, part)| page.copy_from_slice(part));
    let mapping = link.qp.map(pages, Access::READ).map_err(Error::from)?;
    link.check_holds(mapping.remotes(), &bytes)?;
    let old = mapping.remotes()[0];
    link.qp.invalidate(0, mapping).map_err(Error::from)?;
    let _pages = link.cq.wait(PATIENCE)?.into_result()?;
    check_refuses(domain, old)
}

fn window(domain: &Domain) -> Result<()> {
    let (link, window) = (Loop::new(domain)?, domain.window(WindowKind::Type1)?);
    let region = domain.register(pattern(LENGTH), Access::NONE).map_err(Error::from)?;
    link.qp.bind(0, window, region.slice(10..5000), Access::READ).map_err(Error::from)?;
    let window = link.cq.wait(PATIENCE)?.into_result()?.into_window()?;
    link.check_holds(window.remote().as_slice(), &pattern(5000)[10..])?;
    check_refuses(domain, region.remote())
}

fn shared_queue(domain: &Domain) -> Result<()> {
    let cq = domain.device().completion_queue(512)?;
    let queue = domain.shared_receive_queue(&cq, &SharedReceiveOptions::new(4))?;
    let link = Loop::with(domain, cq, QueuePairOptions::new().shared_receives(&queue))?;
    queue.receive(0, domain.allocate(LENGTH)?).map_err(Error::from)?;
    link.check_delivers(Op::send(Buffer::from(pattern(LENGTH))), LENGTH)
}

fn datagram(domain: &Domain) -> Result<()> {
    const KEY: u32 = 0x5e1f;
    let cq = domain.device().completion_queue(512)?;
    let options = QueuePairOptions::new().transport(Transport::Datagram { key: KEY });
    let link = Loop { qp: domain.queue_pair(&cq, &options)?, cq };
    link.qp.receive(0, domain.allocate(200)?).map_err(Error::from)?;
    let to = domain.address_handle(link.qp.address(), KEY)?;
    link.check_delivers(Op::send(Buffer::from(pattern(200))).to(&to), 200)
}

/// Often enough for the two bits that count a queue's events to wrap.
fn waking(domain: &Domain) -> Result<()> {
    struct Alarm(mpsc::SyncSender<()>);
    impl Wake for Alarm {
        fn wake(self: Arc<Self>) {
            let _ = self.0.try_send(());
        }
    }
    let link = Loop::new(domain)?;
    for round in 0..6 {
        let (alarm, rung) = mpsc::sync_channel(1);
        let waker = Waker::from(Arc::new(Alarm(alarm)));
        let early = link.cq.poll_next(&mut Context::from_waker(&waker));
        ensure!(early.is_pending(), "a completion came of nothing");
        link.qp.post(0, Op::write(b"", Remote::default())).map_err(Error::from)?;
        ensure!(rung.recv_timeout(PATIENCE).is_ok(), "event {round} never came");
        link.cq.wait(PATIENCE)?.into_result()?;
    }
    Ok(())
}
