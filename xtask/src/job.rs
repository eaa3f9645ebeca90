//! Child processes that cannot hang their caller or outlive it.
//!
//! Each job leads a process group of its own, and only that group is ever signalled. The leader is
//! reaped last, so the group's number cannot have passed to a stranger.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitIdStatus, kill_process_group, waitid,
};

use crate::confine;

/// Only a hang should ever reach this.
const DEADLINE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Below those that the kernel gives out by itself.
const PORTS: Range<u16> = 20000..32000;

/// A running command whose output is being kept.
pub struct Job {
    child: Child,
    description: String,
    stdout: File,
    stderr: File,
    started: Instant,
    reaped: bool,
}

/// How a job ended.
pub struct Outcome {
    description: String,
    /// The leader's exit status.
    pub status: ExitStatus,
    /// Everything written to standard output.
    pub stdout: String,
    /// Everything written to standard error.
    pub stderr: String,
}

impl Job {
    /// Starts `command` with no input.
    pub fn start(command: &mut Command) -> Result<Self> {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let description = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        confine::to_our_lifetime(command);
        let child = command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()
            .with_context(|| format!("cannot start `{description}`"))?;
        Ok(Self { child, description, stdout, stderr, started: Instant::now(), reaped: false })
    }

    /// Starts a server, and waits until it `is_ready`.
    pub fn serve(command: &mut Command, is_ready: impl Fn() -> bool) -> Result<Self> {
        let server = Self::start(command)?;
        ensure!(server.wait_until(is_ready), "never got ready: {}", server.kill()?);
        Ok(server)
    }

    /// The leader's process ID.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Waits until `condition` holds, the job ends or its time is up. Says whether it holds.
    pub fn wait_until(&self, condition: impl Fn() -> bool) -> bool {
        while !self.has_ended() && self.started.elapsed() < DEADLINE {
            if condition() {
                return true;
            }
            thread::sleep(POLL_INTERVAL);
        }
        condition()
    }

    /// Waits for the end, which is an error only if it had to be forced.
    pub fn finish(self) -> Result<Outcome> {
        let in_time = self.wait_until(|| self.has_ended());
        let outcome = self.kill()?;
        ensure!(in_time, "still running after {DEADLINE:?}: {outcome}");
        Ok(outcome)
    }

    /// The leader's end, if it has come, without reaping it.
    fn peek(&self) -> Option<WaitIdStatus> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(self.pid()), options).expect("the leader is our unreaped child")
    }

    /// Whether the leader has ended.
    pub fn has_ended(&self) -> bool {
        self.peek().is_some()
    }

    fn has_failed(&self) -> bool {
        self.peek().is_some_and(|end| end.exit_status() != Some(0))
    }

    /// Ends it now, unless it has ended.
    pub fn kill(mut self) -> Result<Outcome> {
        Ok(Outcome {
            status: self.reap()?,
            description: self.description.clone(),
            stdout: contents(&mut self.stdout)?,
            stderr: contents(&mut self.stderr)?,
        })
    }

    fn reap(&mut self) -> io::Result<ExitStatus> {
        if !self.reaped {
            self.reaped = true;
            kill_process_group(self.pid(), Signal::KILL)?;
        }
        self.child.wait()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // Nobody is left to tell of a failure.
        let _ = self.reap();
    }
}

fn contents(file: &mut File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` ({})\n{}{}", self.description, self.status, self.stdout, self.stderr)
    }
}

/// Runs `command`, which must succeed.
pub fn run(command: &mut Command) -> Result<Outcome> {
    let outcome = Job::start(command)?.finish()?;
    ensure!(outcome.status.success(), "{outcome}");
    Ok(outcome)
}

/// Runs a server and then its client over loopback, and returns their outcomes in that order.
///
/// Both must succeed. Each is given `-p PORT` and the client also the address, which is the
/// convention of perftest, the rdma-core examples and `ucx_perftest` alike.
pub fn run_pair(server: Command, client: Command) -> Result<[Outcome; 2]> {
    run_pair_at("127.0.0.1", server, client)
}

/// As [`run_pair`], with the server's address.
pub fn run_pair_at(
    address: &str,
    mut server: Command,
    mut client: Command,
) -> Result<[Outcome; 2]> {
    let port = fresh_port()?;
    let server = Job::serve(server.args(["-p", &port.to_string()]), || is_listening(port))?;

    finish_pair(server, Job::start(client.args(["-p", &port.to_string(), address]))?)
}

/// Waits for a server and its client, which must both succeed.
pub fn finish_pair(server: Job, client: Job) -> Result<[Outcome; 2]> {
    // The survivor of a failure may spin for ever, waiting for its peer.
    client.wait_until(|| server.has_failed());
    server.wait_until(|| client.has_failed());
    let [server, client] = [server.kill()?, client.kill()?];
    ensure!(server.status.success() && client.status.success(), "{server}\n{client}");
    Ok([server, client])
}

/// A TCP port on which nothing listens. Binding one to see would lend it to any child that another
/// thread is starting.
pub fn fresh_port() -> Result<u16> {
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    // Processes that start together are far apart.
    let first = std::process::id() as usize * 1009;
    let next = || (first + TAKEN.fetch_add(1, Ordering::Relaxed)) % PORTS.len();
    let mut ports = PORTS.filter_map(|_| PORTS.clone().nth(next()));
    ports.find(|&port| !is_listening(port)).context("every port is taken")
}

/// Looks without connecting, since these servers accept only once.
fn is_listening(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [_, local, _, LISTEN, ..] if local.ends_with(&suffix))
    })
}
