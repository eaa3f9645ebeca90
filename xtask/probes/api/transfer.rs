//! Writes between two processes, on buffers from the allocator. The second process is this program.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{env, hint};

use anyhow::{Context, Result, ensure};
use umlx5::{
    Access, CompletionQueue, Device, Domain, Op, QueuePair, QueuePairOptions, Region, Remote,
};

use crate::time_of;

const PATIENCE: Duration = Duration::from_secs(30);
/// The ball that ends a game of ping-pong.
const LAST: u64 = u64::MAX;

struct Side {
    domain: Domain,
    qp: QueuePair,
    cq: CompletionQueue,
    own: Region,
    peers: Remote,
}

fn pattern(length: usize) -> Vec<u8> {
    (0..251).cycle().take(length).collect()
}

impl Side {
    fn meet(length: usize, mut hear: impl BufRead, mut tell: impl Write) -> Result<Self> {
        let device = Device::open()?;
        let (domain, cq) = (device.domain()?, device.completion_queue(256)?);
        let qp = domain.queue_pair(&cq, &QueuePairOptions::new())?;
        let own = domain.register(domain.allocate(length)?, Access::WRITE)?;
        tell.write_all(&own.remote().to_bytes())?;
        writeln!(tell, "{}", qp.address())?;
        let (mut remote, mut address) = ([0; Remote::BYTES], String::new());
        hear.read_exact(&mut remote)?;
        hear.read_line(&mut address)?;
        qp.connect(address.parse()?)?;
        // Neither starts before both are connected.
        writeln!(tell)?;
        hear.read_line(&mut address)?;
        Ok(Self { domain, qp, cq, own, peers: Remote::from_bytes(remote) })
    }

    fn hit(&self, ball: u64) -> Result<()> {
        self.qp.post(0, Op::write(&ball.to_ne_bytes(), self.peers))?;
        Ok(self.cq.wait(PATIENCE)?.status?)
    }

    /// Spins until the ball is no longer `old`.
    fn watch(&self, old: u64) -> Result<u64> {
        let word = self.own.word(0);
        let changed = (0..u32::MAX).map(|_| word.load(Ordering::Acquire)).find(|&ball| ball != old);
        changed.context("the peer has stopped playing")
    }

    /// Half a round trip.
    fn latency(&self) -> Result<f64> {
        let mut ball = 0;
        let mut round_trip = || {
            ball += 1;
            self.hit(ball)?;
            ensure!(self.watch(ball - 1)? == ball, "the wrong ball came back");
            Ok(())
        };
        // The first run lets the scheduler give each process a core.
        let seconds = time_of(&mut round_trip).and_then(|_| time_of(round_trip))?;
        self.hit(LAST).map(|()| seconds / 2.0)
    }

    fn stream(&self) -> Result<f64> {
        let source = self.domain.register(self.domain.allocate(self.own.len())?, Access::NONE)?;
        source.write(0, &pattern(source.len()));
        time_of(|| {
            self.qp.post(0, Op::write(source.slice(..), self.peers))?;
            Ok(self.cq.wait(PATIENCE)?.status?)
        })
    }
}

/// Times the probe called `name` against a follower, which checks what it gets.
pub(crate) fn lead(name: &str, length: usize) -> Result<f64> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(format!("follow_{name}")).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut follower = command.spawn()?;
    let (hear, tell) = follower.stdout.take().zip(follower.stdin.as_mut()).context("no pipes")?;
    let side = Side::meet(length, BufReader::new(hear), tell)?;
    let seconds = if name == "write_lat" { side.latency() } else { side.stream() }?;
    ensure!(follower.wait()?.success(), "the follower failed");
    Ok(seconds)
}

pub(crate) fn follow(plays: bool, length: usize) -> Result<()> {
    let side = Side::meet(length, io::stdin().lock(), io::stdout())?;
    let mut ball = 0;
    while plays && ball != LAST {
        ball = side.watch(ball)?;
        side.hit(ball)?;
    }
    // The leader closes the pipe when it is done.
    io::read_to_string(io::stdin())?;
    ensure!(plays || side.own.deregister()?[..] == pattern(length), "the bytes differ");
    Ok(())
}

/// A copy between two such buffers, within one process.
pub(crate) fn memcpy(length: usize) -> Result<f64> {
    let domain = Device::open()?.domain()?;
    let (mut from, mut to) = (domain.allocate(length)?, domain.allocate(length)?);
    from.copy_from_slice(&pattern(length));
    time_of(|| {
        hint::black_box(&mut to[..]).copy_from_slice(hint::black_box(&from));
        Ok(())
    })
}
