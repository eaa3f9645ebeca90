//! The hooks on librdmacm's event channels: its commands, and its check that it has opened a device.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::slice;

use umlx5_uverbs::rdma_cm::{self, Written};

use crate::fabric_dir;
use crate::interpose::{fail, hook, preserving_errno};

/// What [`command`] returns when there is no event yet.
const NO_EVENT: c_int = -1;

unsafe extern "C-unwind" {
    /// Declared here because a thread can be cancelled in it.
    fn read(fd: c_int, buffer: *mut c_void, length: usize) -> isize;
}

/// Returns 0, [`NO_EVENT`] or an errno.
///
/// # Safety
///
/// The bytes are readable, and as for [`rdma_cm::write`].
unsafe extern "C" fn command(fd: c_int, bytes: *const u8, length: usize) -> c_int {
    let Some(fabric) = fabric_dir::get().filter(|_| !bytes.is_null()) else { return libc::EFAULT };
    // SAFETY: the caller's promise.
    match unsafe { rdma_cm::write(fabric, fd, slice::from_raw_parts(bytes, length)) } {
        Written::Done(outcome) => outcome.map_or_else(rustix::io::Errno::raw_os_error, |()| 0),
        Written::NoEvent => NO_EVENT,
    }
}

hook! {
    fn write(fd: c_int, bytes: *const u8, length: usize) -> isize = |next| {
        if umlx5_uverbs::umad::is_file(fd) {
            // SAFETY: the program wrote these bytes.
            return unsafe { crate::management::write(fd, bytes, length) };
        } else if !rdma_cm::is_channel(fd) {
            // SAFETY: the program's own arguments.
            return unsafe { next(fd, bytes, length) };
        }
        let mut count = 0_u64;
        loop {
            // SAFETY: the program wrote this command.
            match preserving_errno(|| unsafe { command(fd, bytes, length) }) {
                0 => return length.cast_signed(),
                // SAFETY: the buffer has that size.
                NO_EVENT if unsafe { read(fd, (&raw mut count).cast(), size_of::<u64>()) } < 0 => return -1,
                NO_EVENT => {}
                errno => return fail(errno),
            }
        }
    }
}

/// Has an event channel pass for the character device that it stands for.
///
/// # Safety
///
/// `status` is writable if `result` is zero.
unsafe fn disguise(result: c_int, fd: c_int, status: *mut libc::stat) -> c_int {
    if result == 0 && rdma_cm::is_channel(fd) {
        // SAFETY: the caller's promise.
        unsafe { (*status).st_mode = libc::S_IFCHR | 0o666 };
    }
    result
}

macro_rules! disguise {
    ($($name:ident($($version:ident)?)),+) => {$(
        hook! {
            fn $name($($version: c_int,)? fd: c_int, status: *mut libc::stat) -> c_int = |next| {
                // SAFETY: the program's own arguments.
                unsafe { disguise(next($($version,)? fd, status), fd, status) }
            }
        }
    )+};
}

disguise!(fstat(), fstat64(), __fxstat(version), __fxstat64(version));
