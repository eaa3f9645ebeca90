//! Whether a member will notice work by itself, and how to wake it if not.
//!
//! A member's thread announces a sleep, looks for work once more, and sleeps. A peer hands over
//! work, and then looks at the announcement. A full fence on each side means that one of them sees
//! the other. Every sleep is timed, so a peer that dies in between only delays the work.

use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::time::Duration;

use rustix::thread::futex;
use zerocopy::FromBytes;

const AWAKE: u32 = 0;
/// The thread sleeps, but the program polls and so finds work sooner than a wake-up could.
const COVERED: u32 = 1;
const ASLEEP: u32 = 2;

/// The word on which a member's thread sleeps.
#[derive(FromBytes)]
#[repr(transparent)]
pub struct Attention(AtomicU32);

impl Attention {
    /// Sleeps for at most `limit`, unless `found_work`, called once peers can tell, says otherwise.
    /// If `covered`, only [`Self::insist`] ends the sleep early.
    pub fn sleep(&self, covered: bool, limit: Duration, found_work: impl FnOnce() -> bool) {
        let state = if covered { COVERED } else { ASLEEP };
        self.0.store(state, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if !found_work() {
            let limit = limit.try_into().ok();
            // A time-out, a signal and a changed word all mean the same: look again.
            let _ = futex::wait(&self.0, futex::Flags::empty(), state, limit.as_ref());
        }
        self.0.store(AWAKE, Ordering::Relaxed);
    }

    /// Says that work has been handed over, waking the thread if nobody else will see it.
    #[inline]
    pub fn notify(&self) {
        fence(Ordering::SeqCst);
        self.notify_after_fence();
    }

    #[inline]
    pub(crate) fn notify_after_fence(&self) {
        if self.0.load(Ordering::Relaxed) == ASLEEP {
            self.insist();
        }
    }

    /// Wakes the thread even if the program was last seen polling.
    pub fn insist(&self) {
        if self.0.swap(AWAKE, Ordering::SeqCst) != AWAKE {
            let _ = futex::wake(&self.0, futex::Flags::empty(), 1);
        }
    }

    /// Whether the program was polling when the thread last looked.
    pub fn is_covered(&self) -> bool {
        self.0.load(Ordering::Relaxed) == COVERED
    }

    /// Says that the program has stopped polling, so that peers wake the thread again. Work handed
    /// over before this is the caller's to look for.
    pub fn uncover(&self) {
        let _ = self.0.compare_exchange(COVERED, ASLEEP, Ordering::SeqCst, Ordering::SeqCst);
    }
}
