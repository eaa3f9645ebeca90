//! Starting the workers, troubling them, and judging the outcome.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use rustix::process::{Signal, kill_process};
use umlx5::Device;
use umlx5_fabric::Fabric;
use xtask::confine;
use xtask::job::Job;

use crate::{PATIENCE, Place, WORKERS};

/// So many workers keep one device open throughout, so that a small leak adds up.
const ELDERS: u16 = 4;
const STEP: Duration = Duration::from_millis(100);

struct Worker {
    index: u16,
    job: Job,
    /// When its stop or its fault is to end.
    troubled_until: Option<Instant>,
    /// The size of its journal, and since when it has had that.
    heard: (u64, Instant),
    /// It has written there since it was started. Killing a silent one could hide a hang.
    is_lively: bool,
}

#[derive(Default)]
struct Counts {
    kills: u32,
    stops: u32,
    faults: u32,
}

impl Worker {
    fn start(place: Place<'_>, index: u16, seed: u64) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.arg("worker").arg(place.0).args([index.to_string(), seed.to_string()]);
        if index % 4 == 3 {
            confine::deny_process_vm(&mut command);
        }
        let heard = (journal_size(place, index), Instant::now());
        let job = Job::start(&mut command)?;
        Ok(Self { index, job, troubled_until: None, heard, is_lively: false })
    }

    /// Fails if it has ended or hangs.
    fn checked(mut self, place: Place<'_>) -> Result<Self> {
        let (index, size) = (self.index, journal_size(place, self.index));
        if size != self.heard.0 {
            (self.heard, self.is_lively) = ((size, Instant::now()), true);
        }
        self.is_lively &= self.heard.1.elapsed() < 20 * STEP;
        ensure!(!self.job.has_ended(), "worker {index} ended: {}", self.job.kill()?);
        ensure!(self.heard.1.elapsed() < PATIENCE, "worker {index} hangs: {}", self.job.kill()?);
        Ok(self)
    }

    /// Does what `umlx5 fault` does. It fails while the worker is slow, or between two devices.
    fn inject(&self, fabric: &Fabric, plan: &str) -> bool {
        let pid = self.job.pid().as_raw_pid().cast_unsigned();
        let peer = fabric.peers().into_iter().flatten().find(|peer| peer.pid() == pid);
        peer.is_some_and(|peer| umlx5_soft::control::inject(fabric, &peer, plan).is_ok())
    }

    fn heal_if_due(&mut self, fabric: &Fabric) -> Result<()> {
        if self.troubled_until.is_some_and(|time| time <= Instant::now()) {
            kill_process(self.job.pid(), Signal::CONT)?;
            self.troubled_until = (!self.inject(fabric, "none")).then(Instant::now);
        }
        Ok(())
    }
}

fn journal_size(place: Place<'_>, worker: u16) -> u64 {
    fs::metadata(place.journal(worker)).map_or(0, |file| file.len())
}

/// The sessions that `worker` began: whether each was whole, and its bytes.
fn sessions(place: Place<'_>, worker: u16) -> Vec<(bool, u64)> {
    let journal = fs::read_to_string(place.journal(worker)).unwrap_or_default();
    let lines = journal.lines().filter_map(|line| line.split_once(' '));
    lines.map(|(end, bytes)| (end == "whole", bytes.parse().unwrap_or(0))).collect()
}

fn whole_sessions(place: Place<'_>, worker: u16) -> usize {
    sessions(place, worker).iter().filter(|session| session.0).count()
}

/// A command that destroys is never failed: the driver then leaks the object, as it must.
fn fault(random: &mut Rng, may_kill: bool) -> String {
    let commands = ["CREATE_MKEY", "CREATE_CQ", "CREATE_QP", "INIT2RTR_QP", "RTR2RTS_QP"];
    match random.u8(..8 + u8::from(may_kill)) {
        0 => format!("fail-registration={}", random.u8(1..4)),
        1 => format!("fail-command={}:1", commands[random.usize(..commands.len())]),
        2 => format!("fail-umr={}", random.u8(1..4)),
        3 => format!("fail-request={}", random.u8(1..40)),
        4 => format!("drop={}%,seed={}", random.u8(1..30), random.u32(..)),
        5 => format!("delay={}us", random.u16(10..5000)),
        6 => "port-down".into(),
        7 => "slow-firmware,memlock=1MiB".into(),
        _ => "kill-card".into(),
    }
}

fn files(place: Place<'_>) -> Result<BTreeSet<OsString>> {
    fs::read_dir(place.fabric())?.map(|entry| Ok(entry?.file_name())).collect()
}

/// Takes one look at every worker, and ends the trouble that is due to end.
fn tend(workers: Vec<Worker>, place: Place<'_>, fabric: &Fabric) -> Result<Vec<Worker>> {
    thread::sleep(STEP);
    let tend = |worker: Worker| {
        let mut worker = worker.checked(place)?;
        worker.heal_if_due(fabric).map(|()| worker)
    };
    workers.into_iter().map(tend).collect()
}

pub(crate) fn run(seconds: u64, seed: u64) -> Result<()> {
    println!("soak: {WORKERS} processes for {seconds} s, with seed {seed}");
    let folder = xtask::scratch_folder()?;
    let (place, mut random) = (Place(folder.path()), Rng::with_seed(seed));
    drop(Device::options().fabric(place.fabric()).open()?.listen("127.0.0.1:0")?);
    let (fabric, lasting) = (Fabric::join(&place.fabric())?, files(place)?);
    let start = |index| Worker::start(place, index, random.u64(..));
    let mut workers = (0..WORKERS).map(start).collect::<Result<Vec<_>>>()?;

    let (mut counts, started) = (Counts::default(), Instant::now());
    while started.elapsed().as_secs() < seconds {
        workers = tend(workers, place, &fabric)?;
        // Each step draws the same, so that one that is skipped changes no later choice.
        let (index, mut random) = (random.u16(..WORKERS), random.fork());
        let (worker, is_mortal) = (&mut workers[usize::from(index)], index >= ELDERS);
        let until = Some(Instant::now() + Duration::from_millis(random.u64(..1500)));
        match random.u8(..8) {
            // This one may be stopped, or amid a fault.
            0 if is_mortal && worker.is_lively => {
                drop(workers.remove(index.into()));
                workers.insert(index.into(), Worker::start(place, index, random.u64(..))?);
                counts.kills += 1;
            }
            _ if worker.troubled_until.is_some() => {}
            1 | 2 => {
                kill_process(worker.job.pid(), Signal::STOP)?;
                (worker.troubled_until, counts.stops) = (until, counts.stops + 1);
            }
            3..=5 => {
                counts.faults += u32::from(worker.inject(&fabric, &fault(&mut random, is_mortal)));
                worker.troubled_until = until;
            }
            _ => {}
        }
    }

    let workers = recover(workers, place, &fabric)?;
    finish(workers, place)?;
    let left = Vec::from_iter(files(place)?.difference(&lasting).cloned());
    ensure!(left.is_empty(), "files are left in the fabric: {left:?}");

    let all = Vec::from_iter((0..WORKERS).flat_map(|worker| sessions(place, worker)));
    let whole = all.iter().filter(|session| session.0).count();
    let megabytes = all.iter().map(|session| session.1).sum::<u64>() / 1_000_000;
    let Counts { kills, stops, faults } = counts;
    println!("soak: {kills} kills, {stops} stops and {faults} faults");
    println!(
        "soak: {whole} whole sessions, {} cut short, {megabytes} MB checked",
        all.len() - whole
    );
    println!("soak: no wrong byte, hang or leak");
    Ok(())
}

/// Ends all trouble, and waits until every worker has had a whole session since.
fn recover(mut workers: Vec<Worker>, place: Place<'_>, fabric: &Fabric) -> Result<Vec<Worker>> {
    let deadline = Instant::now() + PATIENCE;
    let mut before = Vec::new();
    loop {
        let now = Vec::from_iter((0..WORKERS).map(|worker| whole_sessions(place, worker)));
        if before.is_empty() || workers.iter().any(|worker| worker.troubled_until.is_some()) {
            before.clone_from(&now);
        }
        // The first may have begun earlier.
        let Some(ill) = before.iter().zip(now).position(|(before, now)| now < before + 2) else {
            return Ok(workers);
        };
        if Instant::now() > deadline {
            bail!("worker {ill} does not recover: {}", workers.remove(ill).job.kill()?);
        }
        workers = tend(workers, place, fabric)?;
    }
}

fn finish(workers: Vec<Worker>, place: Place<'_>) -> Result<()> {
    fs::write(place.end(), "")?;
    let deadline = Instant::now() + 2 * PATIENCE;
    for Worker { index, job, .. } in workers {
        while !job.has_ended() && Instant::now() < deadline {
            thread::sleep(STEP);
        }
        let outcome = job.finish().with_context(|| format!("worker {index} hangs"))?;
        ensure!(outcome.status.success(), "worker {index} failed: {outcome}");
    }
    Ok(())
}
