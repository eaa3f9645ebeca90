//! A mutex for use inside hooks: it calls no libc function, and the child of a `fork` can break it.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::futex;

const FREE: u32 = 0;
const HELD: u32 = 1;
const CONTENDED: u32 = 2;

pub(crate) struct Lock<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: `with` lends the value to one thread at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self { state: AtomicU32::new(FREE), value: UnsafeCell::new(value) }
    }

    #[inline]
    pub(crate) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        if self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_err() {
            while self.state.swap(CONTENDED, Acquire) != FREE {
                // Whether woken, interrupted or too late to sleep, try again.
                let _ = futex::wait(&self.state, futex::Flags::PRIVATE, CONTENDED, None);
            }
        }
        // SAFETY: the lock is held.
        let result = work(unsafe { &mut *self.value.get() });
        if self.state.swap(FREE, Release) == CONTENDED {
            // Waking fails only for a bad address.
            let _ = futex::wake(&self.state, futex::Flags::PRIVATE, 1);
        }
        result
    }

    /// If the lock is held, frees it and puts `fresh` in place of the half-updated value.
    ///
    /// # Safety
    ///
    /// No thread that still exists is using the lock.
    pub(crate) unsafe fn recover(&self, fresh: T) {
        if self.state.load(Relaxed) != FREE {
            // SAFETY: the caller's promise.
            unsafe { self.value.get().write(fresh) };
            self.state.store(FREE, Release);
        }
    }
}
