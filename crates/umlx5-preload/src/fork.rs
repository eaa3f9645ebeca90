//! Putting the child of a `fork` in order.
//!
//! No lock of ours is held across `fork`. glibc takes its arena locks after the prepare handlers
//! have run, and a thread that holds one of those may be waiting for ours, in the middle of an
//! unmap. The child instead discards whatever a vanished thread had locked.
//!
//! Our handler is the first to run in the child, since the others may unmap and close.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::Once;

use crate::interpose::hook;
use crate::{allocator, fabric_dir, memory, paths};

type Handler = Option<unsafe extern "C" fn()>;

/// Registers our handler, once.
pub(crate) fn follow() {
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler lasts as long as the process, since a preloaded library is never
    // unloaded.
    REGISTERED.call_once(|| unsafe {
        assert_eq!(libc::pthread_atfork(None, None, Some(IN_CHILD)), 0, "out of memory");
    });
}

/// In a static so that it has one address to be recognised by.
static IN_CHILD: unsafe extern "C" fn() = in_child;

unsafe extern "C" fn in_child() {
    // SAFETY: the child has one thread, and it is here.
    unsafe {
        allocator::recover_after_fork();
        memory::recover_after_fork();
        paths::recover_after_fork();
    }
    umlx5_uverbs::forked();
}

// What `pthread_atfork` calls. Child handlers run in the order they were registered.
hook! {
    fn __register_atfork(
        prepare: Handler, parent: Handler, child: Handler, owner: *mut c_void
    ) -> c_int = |next| {
        let is_ours = child.is_some_and(|child| std::ptr::fn_addr_eq(child, IN_CHILD));
        if !is_ours && fabric_dir::get().is_some() {
            follow();
        }
        // SAFETY: the program's own arguments.
        unsafe { next(prepare, parent, child, owner) }
    }
}
