//! A word that the kernel changes when a member dies, so that peers can tell with one load.
//!
//! It is a robust futex, which one thread of the member holds for as long as the member lasts. The
//! kernel marks it when that thread ends: before the process's PID can be reused, and before `exec`
//! replaces its memory. Where robust futexes are missing the word stays zero, and only the member's
//! lease tells.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::task;

/// `FUTEX_OWNER_DIED`.
pub(crate) const DIED: u32 = 0x4000_0000;

/// The kernel's `robust_list_head`, and the one entry of its circular list.
#[repr(C)]
struct RobustList {
    first: usize,
    word_offset: usize,
    pending: usize,
    entry: usize,
}

/// Ties a member's life to the thread that holds this. That thread can use no robust mutex.
pub struct Life<'a> {
    word: &'a AtomicU32,
    _list: Box<RobustList>,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl<'a> Life<'a> {
    pub(crate) fn begin(word: &'a AtomicU32) -> Self {
        let mut list = Box::new(RobustList { first: 0, word_offset: 0, pending: 0, entry: 0 });
        list.first = (&raw const list.entry).expose_provenance();
        list.entry = (&raw const *list).expose_provenance();
        list.word_offset = word.as_ptr().expose_provenance().wrapping_sub(list.first);
        if set_robust_list(&raw const *list) {
            word.store(task::thread_id(), Ordering::Release);
        }
        Self { word, _list: list, _stays_on_its_thread: PhantomData }
    }
}

impl Drop for Life<'_> {
    fn drop(&mut self) {
        self.word.store(DIED, Ordering::SeqCst);
        set_robust_list(ptr::null());
    }
}

fn set_robust_list(list: *const RobustList) -> bool {
    let head_size = std::mem::offset_of!(RobustList, entry);
    // SAFETY: the kernel follows the list only when this thread ends, and `Life` withdraws it before
    // freeing it or ending its borrow of the word.
    unsafe { libc::syscall(libc::SYS_set_robust_list, list, head_size) == 0 }
}
