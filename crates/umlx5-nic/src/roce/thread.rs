//! The thread that waits on the socket.
//!
//! Being woken costs each sender microseconds, so it stays away while the program polls. But a program
//! may stop without a word, to spin on its memory, and a peer on another host cannot nudge it. Each
//! time that happens, the thread keeps watch for longer before it trusts the program again.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{io, process};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{Shutdown, shutdown};

use crate::PrivateFd;
use crate::card::Shared;
use crate::engine::Engine;
use crate::thread::{prefer_short_turns, work_off};

/// How soon it is noticed that the program has stopped polling.
const NAP: Duration = Duration::from_millis(1);
const SHORTEST_WATCH: Duration = Duration::from_millis(4);
const LONGEST_WATCH: Duration = Duration::from_secs(1);
/// How long one wait on the socket lasts while packets come, and when none do.
const BUSY_WAIT: Duration = Duration::from_millis(10);
const IDLE_WAIT: Duration = Duration::from_millis(500);

/// The cards that may owe acknowledgements when a process exits, each with that process.
static OPEN: Mutex<Vec<(u32, Weak<Shared>)>> = Mutex::new(Vec::new());

pub(crate) struct Listener {
    thread: JoinHandle<()>,
    receiver: Arc<PrivateFd>,
}

impl Listener {
    pub(crate) fn start(shared: &Arc<Shared>, receiver: Arc<PrivateFd>) -> io::Result<Self> {
        flush_at_exit(shared);
        let polled = shared.run(|engine| engine.core.wire.as_ref().map(|wire| wire.polled.clone()));
        let (shared, socket) = (shared.clone(), receiver.clone());
        let listen = move || listen(&shared, &socket, &polled.unwrap_or_default());
        Ok(Self { thread: umlx5_hw::spawn_quiet("umlx5-roce", listen)?, receiver })
    }

    /// The program is about to sleep.
    pub(crate) fn rouse(&self) {
        self.thread.thread().unpark();
    }

    /// The card must be closing.
    pub(crate) fn stop(self) {
        interrupt(&self.receiver);
        self.rouse();
        umlx5_hw::join_unless_current(self.thread);
    }
}

/// Ends the wait on a socket that is about to be closed.
pub(super) fn interrupt(receiver: &PrivateFd) {
    // It has that effect, though it fails on a socket that is not connected.
    let _ = receiver.with(|socket| shutdown(socket, Shutdown::Read));
}

fn listen(shared: &Shared, receiver: &PrivateFd, polled: &AtomicBool) {
    prefer_short_turns();
    let is_polling = || polled.swap(false, Ordering::Relaxed) && !shared.polls.is_sleep_expected();
    let (mut watch, mut until, mut wait) = (SHORTEST_WATCH, Instant::now(), IDLE_WAIT);
    while !shared.closing.load(Ordering::SeqCst) {
        let now = Instant::now();
        if now >= until && is_polling() {
            std::thread::park_timeout(NAP);
            while is_polling() && !shared.closing.load(Ordering::SeqCst) {
                std::thread::park_timeout(NAP);
            }
            let was_wrong = now.elapsed() < 8 * NAP;
            watch = if was_wrong { LONGEST_WATCH.min(2 * watch) } else { SHORTEST_WATCH };
            until = Instant::now() + watch;
            continue;
        }
        let held = shared.try_run(|engine| engine.holds_packets()) == Some(true);
        if held {
            std::thread::park_timeout(NAP / 10);
        }
        if held || is_readable(receiver, wait) {
            shared.run(|engine| engine.core.warm_wire());
            polled.store(false, Ordering::Relaxed);
            work_off(shared, || polled.load(Ordering::Relaxed));
            wait = BUSY_WAIT;
        } else {
            // The program may have taken the packets, which the kernel then does not tell.
            wait = if polled.load(Ordering::Relaxed) { BUSY_WAIT } else { IDLE_WAIT.min(2 * wait) };
        }
    }
}

fn is_readable(receiver: &PrivateFd, limit: Duration) -> bool {
    // SAFETY: should the socket move meanwhile, the worst is one wait on some other file.
    let socket = unsafe { BorrowedFd::borrow_raw(receiver.with(|socket| socket.as_raw_fd())) };
    let ready = poll(&mut [PollFd::new(&socket, PollFlags::IN)], limit.try_into().ok().as_ref());
    ready.is_ok_and(|count| count != 0)
}

/// A program that exits on its last message would otherwise leave the sender to time out.
fn flush_at_exit(shared: &Arc<Shared>) {
    extern "C" fn flush() {
        // In a child of `fork` the lock may never come free.
        let Ok(open) = OPEN.try_lock() else { return };
        let own = open.iter().filter(|(owner, _)| *owner == process::id());
        own.filter_map(|(_, card)| card.upgrade())
            .for_each(|card| _ = card.try_run(Engine::empty_wire));
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the function does not unwind.
    REGISTER.call_once(|| _ = unsafe { libc::atexit(flush) });
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.retain(|(_, card)| card.strong_count() != 0);
    open.push((process::id(), Arc::downgrade(shared)));
}
