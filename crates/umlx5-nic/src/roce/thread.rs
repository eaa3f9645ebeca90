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
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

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

/// A process, its card, and the card's socket.
type Opening = (u32, Weak<Shared>, Weak<PrivateFd>);

/// The cards that must hear of an exit or a `fork`.
static OPEN: Mutex<Vec<Opening>> = Mutex::new(Vec::new());

pub(crate) struct Listener {
    thread: JoinHandle<()>,
    bell: Arc<PrivateFd>,
}

impl Listener {
    pub(crate) fn start(shared: &Arc<Shared>, files: [Arc<PrivateFd>; 2]) -> io::Result<Self> {
        follow_process(shared, &files[0]);
        let polled = shared.run(|engine| engine.core.wire.as_ref().map(|wire| wire.polled.clone()));
        let (shared, bell) = (shared.clone(), files[1].clone());
        let listen = move || listen(&shared, &files, &polled.unwrap_or_default());
        Ok(Self { thread: umlx5_hw::spawn_quiet("umlx5-roce", listen)?, bell })
    }

    /// The program is about to sleep.
    pub(crate) fn rouse(&self) {
        self.thread.thread().unpark();
    }

    /// The card must be closing.
    pub(crate) fn stop(self) {
        interrupt(&self.bell);
        self.rouse();
        umlx5_hw::join_unless_current(self.thread);
    }
}

/// Ends the thread's wait.
pub(super) fn interrupt(bell: &PrivateFd) {
    // It fails only if it has been rung without end.
    let _ = bell.with(|bell| rustix::io::write(bell, &1_u64.to_ne_bytes()));
}

/// `files` are the socket and the bell.
fn listen(shared: &Shared, files: &[Arc<PrivateFd>; 2], polled: &AtomicBool) {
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
        if held || is_readable(files, wait) {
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

fn is_readable(files: &[Arc<PrivateFd>; 2], limit: Duration) -> bool {
    // SAFETY: should one move meanwhile, the worst is one wait on some other file.
    let unlocked =
        |file: &Arc<PrivateFd>| unsafe { BorrowedFd::borrow_raw(file.with(|fd| fd.as_raw_fd())) };
    let mut waits =
        files.each_ref().map(|file| PollFd::from_borrowed_fd(unlocked(file), PollFlags::IN));
    let _ = poll(&mut waits, limit.try_into().ok().as_ref());
    let [is_readable, is_rung] = waits.map(|wait| !wait.revents().is_empty());
    if is_rung {
        let _ = files[1].with(|bell| rustix::io::read(bell, &mut [0_u8; 8]));
    }
    is_readable
}

fn follow_process(shared: &Arc<Shared>, receiver: &Arc<PrivateFd>) {
    /// A program that exits on its last message would otherwise leave the sender to time out.
    extern "C" fn exiting() {
        // In a child of `fork` the lock may never come free.
        let Ok(open) = OPEN.try_lock() else { return };
        let own = open.iter().filter(|(owner, ..)| *owner == process::id());
        own.filter_map(|(_, card, _)| card.upgrade())
            .for_each(|card| _ = card.try_run(Engine::empty_wire));
    }
    /// A child's copy would keep the port from passing on.
    extern "C" fn forked() {
        let Ok(mut open) = OPEN.try_lock() else { return };
        for receiver in
            open.iter_mut().filter_map(|(.., receiver)| std::mem::take(receiver).upgrade())
        {
            let blank =
                socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
            blank.into_iter().for_each(|blank| receiver.replace_unless_locked(blank));
        }
    }
    static REGISTER: Once = Once::new();
    // SAFETY: neither function unwinds, and the second only makes system calls.
    REGISTER.call_once(|| unsafe {
        libc::atexit(exiting);
        libc::pthread_atfork(None, None, Some(forked));
    });
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.retain(|(_, card, _)| card.strong_count() != 0);
    open.push((process::id(), Arc::downgrade(shared), Arc::downgrade(receiver)));
}
