//! Offering a remote disk to other programs, by the Network Block Device protocol on a Unix socket.
//!
//! One thread serves every client and drives the initiator.

mod client;
mod jobs;
pub mod wire;

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use slab::Slab;

use crate::idle::Idle;
use crate::{DiskInfo, Error, Initiator, MAX_TRANSFER, Result};
use client::{Client, Company};
use jobs::Jobs;
use wire::{Offer, flag};

/// Any more wait for their turn.
const MAX_CLIENTS: usize = 64;

/// A Unix socket that only its owner can open. Dropping it removes the socket.
pub struct Export {
    listener: UnixListener,
    path: PathBuf,
    bell: Arc<Bell>,
    is_stopped: AtomicBool,
}

struct Bell(OwnedFd);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // It fails only if it has been rung 2^64 times.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl Export {
    /// Makes the socket at `path`. Nothing is replaced but a socket on which nobody listens.
    pub fn bind(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bound = || {
            let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
            let bell = Arc::new(Bell(rustix::event::eventfd(0, flags)?));
            let (path, listener) = (std::path::absolute(path)?, bind(path)?);
            let export = Self { listener, path, bell, is_stopped: false.into() };
            // Nobody can connect before it listens.
            fs::set_permissions(&export.path, Permissions::from_mode(0o600))?;
            rustix::net::listen(&export.listener, 128)?;
            Ok(export)
        };
        bound().map_err(|cause| Error::Path { path: path.into(), cause })
    }

    /// Where its socket is, from the root.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Has [`Self::serve`] return. Requests that have had no reply may or may not be carried out.
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::SeqCst);
        self.bell.clone().wake();
    }

    /// Serves `disk` until it is [stopped](Self::stop).
    pub fn serve(&self, disk: Initiator) -> Result<()> {
        let (offer, waker) = (offer(disk.info()), Waker::from(self.bell.clone()));
        let (mut jobs, mut clients, mut idle) = (Jobs::new(disk), Slab::new(), Idle::default());
        while !self.is_stopped.load(Ordering::SeqCst) {
            let timeout = if turn(&mut clients, &mut jobs, &offer) {
                idle.end();
                Some(Duration::ZERO)
            } else if idle.spins() {
                Some(Duration::ZERO)
            } else if let Poll::Ready(done) = jobs.disk.poll_next(&mut Context::from_waker(&waker))
            {
                jobs.complete(done);
                Some(Duration::ZERO)
            } else {
                jobs.disk.deadline().map(|time| time.saturating_duration_since(Instant::now()))
            };
            self.look(&mut clients, timeout)?;
        }
        Ok(())
    }

    /// Waits for the sockets or the bell, and notes what is ready.
    fn look(&self, clients: &mut Slab<Client>, timeout: Option<Duration>) -> io::Result<()> {
        let arrivals = if clients.len() < MAX_CLIENTS { PollFlags::IN } else { PollFlags::empty() };
        let own = [PollFd::new(&self.bell.0, PollFlags::IN), PollFd::new(&self.listener, arrivals)];
        // A hang-up is reported even unasked, again and again, so once is enough for a client that waits
        // for nothing.
        let is_watched = |client: &Client| !client.has_hung_up || !client.interest().is_empty();
        let watched = clients.iter().map(|(_, client)| client).filter(|client| is_watched(client));
        let watched = watched.map(|client| PollFd::new(&client.socket, client.interest()));
        let mut polled = Vec::from_iter(own.into_iter().chain(watched));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        if rustix::event::poll(&mut polled, timeout.as_ref()).or_else(no_news)? == 0 {
            return Ok(());
        }
        let events = Vec::from_iter(polled.iter().map(PollFd::revents));
        let watched =
            clients.iter_mut().map(|(_, client)| client).filter(|client| is_watched(client));
        for (client, &events) in watched.zip(&events[2..]) {
            let is_over = events.intersects(PollFlags::HUP | PollFlags::ERR);
            client.has_hung_up |= is_over;
            client.ready |= if is_over { PollFlags::IN | PollFlags::OUT } else { events };
        }
        if !events[0].is_empty() {
            rustix::io::read(&self.bell.0, &mut [0; 8]).or_else(no_news)?;
        }
        if !events[1].is_empty() {
            match self.listener.accept().and_then(|(socket, _)| Client::new(socket)) {
                Ok(client) => drop(clients.insert(client)),
                Err(error) => log::warn!("cannot take a client: {error}"),
            }
        }
        Ok(())
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // One that is left behind is replaced by the next to bind it.
        let _ = fs::remove_file(&self.path);
    }
}

fn no_news(errno: Errno) -> io::Result<usize> {
    if matches!(errno, Errno::INTR | Errno::AGAIN) { Ok(0) } else { Err(errno.into()) }
}

/// Does what needs no waiting, and says whether there was any.
fn turn(clients: &mut Slab<Client>, jobs: &mut Jobs, offer: &Offer) -> bool {
    let mut moved = false;
    // Commands run in any order, and nobody can wait for those of a client that has hung up. Until
    // they have ended, they could undo a newer write.
    let company = match clients.len() {
        1 => Company::None,
        _ if clients.iter().any(|(_, client)| client.has_hung_up) => Company::Departing,
        _ => Company::Living,
    };
    for (index, client) in clients.iter_mut() {
        client.company = if client.has_hung_up { Company::None } else { company };
        moved |= client.receive(index, offer, jobs);
    }
    while let Some(done) = jobs.disk.poll() {
        jobs.complete(done);
        moved = true;
    }
    while let Some(job) = jobs.finished.pop_front() {
        clients[job.client].reply(job);
    }
    clients.retain(|_, client| {
        // Its leaving may release the others.
        moved |= client.send() || client.is_finished();
        !client.is_finished()
    });
    moved
}

fn offer(disk: &DiskInfo) -> Offer {
    // With less at a time, one request could become millions of commands.
    let is_ample =
        |blocks: u64| blocks >= (MAX_TRANSFER / disk.block_size) as u64 && !disk.read_only;
    let optional = [
        (flag::READ_ONLY, disk.read_only),
        (flag::SEND_TRIM, is_ample(disk.max_discard)),
        (flag::SEND_WRITE_ZEROES, is_ample(disk.max_zero)),
    ];
    let always = flag::HAS_FLAGS | flag::SEND_FLUSH | flag::SEND_FUA | flag::CAN_MULTI_CONN;
    let flags = optional.iter().filter(|(_, has)| *has).fold(always, |all, (flag, _)| all | flag);
    Offer { size: disk.size(), flags, preferred: crate::narrow(disk.block_size.max(4096)) }
}

/// Binds without listening yet, which the standard library cannot.
fn bind(path: &Path) -> io::Result<UnixListener> {
    if let Ok(metadata) = fs::symlink_metadata(path) {
        if !metadata.file_type().is_socket() {
            return Err(io::Error::other("it exists, and is not a socket"));
        }
        match UnixStream::connect(path) {
            Ok(_) => return Err(io::Error::other("another program listens there")),
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path)?
            }
            Err(error) => return Err(error),
        }
    }
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}
