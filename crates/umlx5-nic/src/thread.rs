//! The thread that runs the engine for a program that is not polling.
//!
//! While the program polls, the thread only checks now and then that it still does. Otherwise it
//! sleeps until a peer wakes it. It stays up between packets only during a stream, and then briefly:
//! on a small machine, every moment that it spins is taken from the program.

use std::io;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, Barrier};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::breath::Breath;
use crate::card::Shared;
use crate::engine::{Engine, Runner};
use crate::seat::Seat;

/// How soon it is noticed that a program has stopped polling. Each look interrupts the program, so
/// they get rarer the longer it goes on.
const COVERED_NAPS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_millis(5);
/// How many packets since waking make a stream, and how long a gap ends it.
const STREAM: usize = 4;
const LINGER: Duration = Duration::from_micros(50);

/// Tells the thread whether the program is polling. Lost counts do no harm.
#[derive(Default)]
pub(crate) struct Polls(AtomicI32);

impl Polls {
    #[inline]
    pub(crate) fn count(&self) {
        self.0.store(self.0.load(Ordering::Relaxed).saturating_add(1), Ordering::Relaxed);
    }

    /// A program that arms a CQ polls a few more times, and then blocks.
    pub(crate) fn expect_sleep(&self) {
        self.0.store(-32, Ordering::Relaxed);
    }

    /// Whether it has polled since the last call.
    fn take(&self) -> bool {
        self.0
            .try_update(Ordering::SeqCst, Ordering::SeqCst, |polls| (polls > 0).then_some(0))
            .is_ok()
    }

    pub(crate) fn is_sleep_expected(&self) -> bool {
        self.0.load(Ordering::SeqCst) < 0
    }
}

/// Starts the thread, and returns once peers can tell that the member lives.
pub(crate) fn start(shared: &Arc<Shared>, mut seat: Seat) -> io::Result<JoinHandle<()>> {
    let has_started = Arc::new(Barrier::new(2));
    let (shared, started) = (shared.clone(), has_started.clone());
    let thread = umlx5_hw::spawn_quiet("umlx5-card", move || {
        let _life = shared.member.live();
        started.wait();
        prefer_short_turns();
        let mut covered = Duration::ZERO;
        while !shared.closing.load(Ordering::SeqCst) {
            if let Some(answerer) = shared.answerer.get() {
                shared.member.answer(answerer);
            }
            let now = Instant::now();
            seat.choose(now, || shared.try_run(|engine| engine.watch.is_ringing(now)));
            turn(&shared, &mut covered);
        }
    })?;
    has_started.wait();
    Ok(thread)
}

fn pass_and_tick(engine: &mut Engine) -> (usize, Duration) {
    (engine.pass(Runner::Thread), engine.tick(Instant::now()))
}

/// Does what there is to do, and sleeps. The program has been polling for about `covered`.
fn turn(shared: &Shared, covered: &mut Duration) {
    let attention = shared.member.attention();
    let closing = || shared.closing.load(Ordering::SeqCst);
    if shared.polls.take() {
        let longest = (*covered / 8).clamp(*COVERED_NAPS.start(), *COVERED_NAPS.end());
        *covered += longest;
        let nap = shared.try_run(pass_and_tick).map(|(_, nap)| nap.min(longest));
        // A poll that is still going on counts for the next look too.
        let nap = nap.unwrap_or_else(|| {
            shared.polls.count();
            longest
        });
        return attention.sleep(true, nap, || closing() || shared.polls.is_sleep_expected());
    }
    *covered = Duration::ZERO;
    let is_called = || shared.polls.0.load(Ordering::Relaxed) > 0 || shared.member.is_asked();
    let Some(nap) = work_off(shared, is_called) else { return };
    attention.sleep(false, nap, || {
        let (moved, new_nap) = shared.run(pass_and_tick);
        closing() || moved != 0 || new_nap < nap / 2
    });
}

/// Runs the engine until it has nothing to do, and returns how long it can then rest. Returns `None`
/// as soon as the card closes or `is_called` away.
pub(crate) fn work_off(shared: &Shared, is_called: impl Fn() -> bool) -> Option<Duration> {
    let (mut moved, mut last_work, mut breath) = (0, Instant::now(), Breath::new());
    loop {
        let now = Instant::now();
        let ((now_moved, nap), is_ringing) =
            shared.run(|engine| (pass_and_tick(engine), engine.watch.is_ringing(now)));
        if now_moved != 0 {
            (moved, last_work) = (moved + now_moved, Instant::now());
        } else if moved < STREAM || last_work.elapsed() > LINGER {
            return Some(nap);
        } else if is_ringing {
            // Such a program never yields back, so it would keep the processor until the next tick.
            return Some(nap);
        } else {
            std::thread::yield_now();
        }
        let pause = breath.after(now_moved);
        while moved >= STREAM && now.elapsed() < pause {
            std::hint::spin_loop();
        }
        if shared.closing.load(Ordering::SeqCst) || is_called() {
            return None;
        }
    }
}

/// Asks Linux 6.12 and later for short time slices, which lets the thread interrupt a program that
/// spins as soon as it is woken. It needs no privilege, and older kernels ignore it.
#[allow(unsafe_code)]
pub(crate) fn prefer_short_turns() {
    // SAFETY: both calls take a `sched_attr` of the stated size, and concern this thread only.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
