//! Looking at what a program leaves behind.
//!
//! Handlers run in the reverse of their order of registration. This one is registered before the
//! program starts, and so runs after the program's own and after every library's destructors.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use crate::fabric_dir;
use crate::interpose::at_load;

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// A program that gives up after an error is not expected to tidy up.
extern "C" fn exiting(status: c_int, _: *mut c_void) {
    if status == 0 {
        umlx5_uverbs::exiting();
    }
}

fn register() -> c_int {
    // SAFETY: the handler lasts as long as the process, since a preloaded library is never unloaded.
    unsafe { on_exit(exiting, std::ptr::null_mut()) }
}

at_load!(fabric_dir::get().map(|_| register()));
