//! What `write` and `ioctl` do on a file for management queries.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong, c_void};
use std::slice;

use rustix::io::Errno;
use umlx5_uverbs::umad;

use crate::interpose::{fail, preserving_errno};
use crate::memory::int;

/// # Safety
///
/// The bytes are readable, unless the pointer is null.
pub(crate) unsafe extern "C" fn write(fd: c_int, bytes: *const u8, length: usize) -> isize {
    // SAFETY: the caller's promise.
    let bytes = (!bytes.is_null()).then(|| unsafe { slice::from_raw_parts(bytes, length) });
    let written = preserving_errno(|| umad::write(fd, bytes.ok_or(Errno::FAULT)?));
    written.map_or_else(|errno| fail(errno.raw_os_error()), |()| length.cast_signed())
}

/// `None` for a request that is the kernel's to answer.
///
/// # Safety
///
/// As for [`umad::ioctl`].
pub(crate) unsafe fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> Option<c_int> {
    let request = int(request.try_into().ok()?).cast_unsigned();
    // SAFETY: the caller's promise.
    match preserving_errno(|| unsafe { umad::ioctl(fd, request, argument) }) {
        Ok(()) => Some(0),
        Err(Errno::NOTTY) => None,
        Err(errno) => Some(fail(errno.raw_os_error())),
    }
}
