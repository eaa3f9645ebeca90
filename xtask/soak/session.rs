//! One connection's traffic, of which every byte is checked.
//!
//! The server lends a region. In each round the client writes to it, counts in it and reads it back.
//! Then it sends an order, on which the server looks at the region itself and fills a buffer of the
//! client's. Memory whose key has gone is watched for writes that come late.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use umlx5::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::PATIENCE;

/// The bytes that are lent for data. A counter follows them.
const LENT: usize = 512 << 10;
const LONGEST_MESSAGE: usize = 64 << 10;
/// How long a peer may be silent before it is given up.
const SILENCE: Duration = Duration::from_secs(3);
const RETIRED: usize = 16;
const POISON: u8 = 0xa5;

/// All data is cut from this, which is the same in every process.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 2 * LENT];
    Rng::with_seed(0).fill(&mut noise);
    noise
});

/// A piece of [`NOISE`].
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
struct Pattern {
    start: usize,
    length: usize,
}

impl Pattern {
    /// Short ones are as likely as long ones, since they travel in other ways.
    fn any(random: &mut Rng, longest: usize) -> Self {
        let longest = longest >> random.u32(..longest.ilog2());
        Self { start: random.usize(..LENT), length: random.usize(1..=longest) }
    }

    fn bytes(self) -> &'static [u8] {
        &NOISE[self.start..][..self.length]
    }

    fn at(self, offset: usize) -> Range<usize> {
        offset..offset + self.length
    }
}

/// The head of a client's message.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Order {
    round: usize,
    /// The last write before it, and where that went.
    written: Pattern,
    offset: usize,
    /// What follows in the message.
    attached: Pattern,
    /// What to write to `target`.
    wanted: Pattern,
    target: [u8; Remote::BYTES],
    _padding: [u8; 4],
}

#[track_caller]
fn verify(found: &[u8], expected: &[u8], what: &str) {
    if found != expected {
        let first = found.iter().zip(expected).position(|(found, expected)| found != expected);
        panic!("{what} is wrong from byte {first:?} of {}, of {}", found.len(), expected.len());
    }
}

/// What the sessions on one device share.
pub(crate) struct Host {
    domain: Domain,
    retired: Mutex<VecDeque<Buffer>>,
}

/// A region whose memory is retired however its session ends.
struct Loan<'a> {
    host: &'a Host,
    region: Option<Region>,
}

impl Loan<'_> {
    fn region(&self) -> &Region {
        self.region.as_ref().expect("it is there until the drop")
    }

    fn verify(&self, offset: usize, pattern: Pattern, what: &str) {
        let mut found = vec![0; pattern.length];
        self.region().read(offset, &mut found);
        verify(&found, pattern.bytes(), what);
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if let Some(Ok(mut buffer)) = self.region.take().map(Region::deregister) {
            buffer.fill(POISON);
            self.host.retired.lock().unwrap().push_back(buffer);
            self.host.release_retired(RETIRED);
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.release_retired(0);
    }
}

/// One end of a connection.
struct End {
    connection: Connection,
    requests: CompletionQueue,
    receives: CompletionQueue,
}

impl End {
    /// A request must complete, whatever has become of the peer.
    fn completion(&self) -> Result<Memory> {
        Ok(self.requests.wait(PATIENCE).expect("a request hangs").into_result()?)
    }

    fn post(&self, op: Op<'_>) -> Result<()> {
        Ok(self.connection.post(0, op).map_err(|rejected| rejected.error)?)
    }

    fn fetch(&self, op: Op<'_>) -> Result<Buffer> {
        self.post(op)?;
        Ok(self.completion()?.into_buffer()?)
    }

    fn message(&self) -> Result<Vec<u8>> {
        let received = self.receives.wait(SILENCE)?;
        let length = received.length;
        let buffer = received.into_result()?.into_buffer()?;
        let message = buffer[..length].to_vec();
        self.connection.receive(0, buffer).map_err(Error::from)?;
        Ok(message)
    }
}

impl Host {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self { domain: device.domain()?, retired: Mutex::default() })
    }

    fn release_retired(&self, keep: usize) {
        let mut retired = self.retired.lock().unwrap();
        while retired.len() > keep {
            let buffer = retired.pop_front().expect("there are more");
            verify(&buffer, &vec![POISON; buffer.len()], "deregistered memory");
        }
    }

    /// Zeros, in shared or in private memory: peers reach the two in different ways.
    fn zeros(&self, length: usize, is_shared: bool) -> Result<Buffer> {
        Ok(if is_shared { self.domain.allocate(length)? } else { vec![0; length].into() })
    }

    fn filled(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.zeros(bytes.len(), bytes.len().is_multiple_of(2))?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    fn lend(&self, length: usize, is_shared: bool) -> Result<Loan<'_>> {
        let region = self.domain.register(self.zeros(length, is_shared)?, Access::all());
        Ok(Loan { host: self, region: Some(region.map_err(Error::from)?) })
    }

    fn end(&self, connect: impl FnOnce(QueuePair) -> Result<Connection>) -> Result<End> {
        let device = self.domain.device();
        let (requests, receives) = (device.completion_queue(32)?, device.completion_queue(32)?);
        let options = QueuePairOptions::new().sends(16).receives(2).receive_completions(&receives);
        let qp = self.domain.queue_pair(&requests, &options)?;
        qp.receive(0, self.zeros(size_of::<Order>() + LONGEST_MESSAGE, true)?)
            .map_err(Error::from)?;
        Ok(End { connection: connect(qp)?, requests, receives })
    }

    /// Runs a session as the client, and adds the bytes that it checks to `checked`.
    pub(crate) fn ask(
        &self,
        peer: SocketAddr,
        random: &mut Rng,
        checked: &mut usize,
    ) -> Result<()> {
        let (device, is_shared) = (self.domain.device(), [u8::from(random.bool())]);
        let end = self.end(|qp| {
            Ok(device.connect(qp, peer, &is_shared).wait(SILENCE).map_err(Error::from)?)
        })?;
        let lent =
            Remote::from_bytes(*end.connection.private_data().first_chunk().context("no region")?);
        let mut shadow = vec![0; LENT];
        for round in 0..random.usize(1..40) {
            // The writes overlap, so they must land in order.
            let writes = Vec::from_iter((0..random.usize(1..8)).map(|_| {
                let pattern = Pattern::any(random, LENT);
                (pattern, random.usize(..=LENT - pattern.length))
            }));
            for &(pattern, offset) in &writes {
                shadow[pattern.at(offset)].copy_from_slice(pattern.bytes());
                end.post(Op::write(self.filled(pattern.bytes())?, lent.slice(pattern.at(offset))))?;
            }
            let (written, offset) = writes[writes.len() - 1];
            let [attached, wanted] = [LONGEST_MESSAGE, LENT].map(|most| Pattern::any(random, most));
            let loan = self.lend(wanted.length, random.bool())?;
            let target = loan.region().remote().to_bytes();
            let order =
                Order { round, written, offset, attached, wanted, target, _padding: [0; 4] };
            end.post(Op::send(self.filled(&[order.as_bytes(), attached.bytes()].concat())?))?;
            (0..=writes.len()).try_for_each(|_| end.completion().map(drop))?;
            verify(&end.message()?, round.as_bytes(), "an answer");
            loan.verify(0, wanted, "a write before an answer");

            let count = end.fetch(Op::fetch_add(self.zeros(8, true)?, lent.slice(LENT..), 1))?;
            verify(&count, round.as_bytes(), "the counter");
            let read = Pattern::any(random, LENT);
            let read = read.at(random.usize(..=LENT - read.length));
            let into = self.zeros(read.len(), random.bool())?;
            verify(
                &end.fetch(Op::read(into, lent.slice(read.clone())))?,
                &shadow[read.clone()],
                "a read",
            );
            *checked += written.length + attached.length + wanted.length + read.len();
        }
        let all = end.fetch(Op::read(self.zeros(LENT, random.bool())?, lent.slice(..LENT)))?;
        verify(&all, &shadow, "the whole region");
        *checked += LENT;
        Ok(())
    }

    /// Serves a session until its connection fails or ends.
    pub(crate) fn answer(&self, request: Request) -> Result<()> {
        let end;
        // It is declared later, so it is revoked while the peer may still be using it.
        let loan = self.lend(LENT + 8, request.private_data()[0] != 0)?;
        let lent = loan.region().remote().to_bytes();
        end = self.end(|qp| Ok(request.accept(qp, &lent).map_err(Error::from)?))?;
        (0_usize..).try_for_each(|round| {
            let message = end.message()?;
            let (order, attached) = Order::read_from_prefix(&message).expect("a message is short");
            assert_eq!(order.round, round, "a message was lost or repeated");
            verify(attached, order.attached.bytes(), "a message");
            loan.verify(order.offset, order.written, "a write before a message");
            end.post(Op::write(
                self.filled(order.wanted.bytes())?,
                Remote::from_bytes(order.target),
            ))?;
            end.post(Op::send(&round.to_ne_bytes()))?;
            (0..2).try_for_each(|_| end.completion().map(drop))
        })
    }
}
