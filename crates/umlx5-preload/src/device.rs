//! The hooks on descriptors: verbs commands, closing, and RDMA netlink.
//!
//! No command reaches the device until unmapping is being watched.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_ulong, c_void};
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};

use rustix::io::Errno;
use umlx5_uverbs::VERBS_IOCTL;

use crate::interpose::{fail, hook, preserving_errno};
use crate::{fabric_dir, fork, memory};

/// No descriptor above this has carried a verbs command. Negative until one has.
static HIGHEST_DEVICE_FD: AtomicI32 = AtomicI32::new(-1);

hook! {
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int = |next| {
        // The kernel reads 32 bits, and callers that hold the request in an `int` sign-extend it.
        if request & c_ulong::from(u32::MAX) == VERBS_IOCTL {
            // SAFETY: the argument is what the program passed with this request.
            match preserving_errno(|| unsafe { verbs_command(fd, argument) }) {
                0 => return 0,
                libc::ENOTTY => {}
                errno => return fail(errno),
            }
        }
        // SAFETY: the program's own arguments.
        unsafe { next(fd, request, argument) }
    }
}

/// Returns 0 or an errno, which is `ENOTTY` if the descriptor is not the device.
///
/// # Safety
///
/// As for [`umlx5_uverbs::ioctl`].
unsafe extern "C" fn verbs_command(fd: RawFd, header: *mut c_void) -> c_int {
    static EXPLAINED: AtomicBool = AtomicBool::new(false);

    let Some(fabric) = fabric_dir::get() else { return libc::ENOTTY };
    fork::follow();
    if let Err(reason) = memory::watch() {
        if !EXPLAINED.swap(true, Relaxed) {
            let line = format!("umlx5: cannot open the device: {reason}\n");
            // The errno still tells a program that has closed its standard error.
            let _ = io::stderr().write_all(line.as_bytes());
        }
        return libc::EPERM;
    }
    if fd > HIGHEST_DEVICE_FD.load(Relaxed) {
        HIGHEST_DEVICE_FD.fetch_max(fd, Relaxed);
    }
    // SAFETY: the caller's promise.
    unsafe { umlx5_uverbs::ioctl(fabric, fd, header) }.map_or_else(Errno::raw_os_error, |()| 0)
}

/// Announces that `fd` is about to close.
#[inline(never)]
pub(crate) extern "C" fn closing(fd: RawFd) {
    preserving_errno(|| umlx5_uverbs::closing(fd));
}

/// Announces the part of a range, usually an endless one, in which a device can be.
fn closing_range(first: RawFd, last: RawFd) {
    for fd in first.max(0)..=last.min(HIGHEST_DEVICE_FD.load(Relaxed)) {
        closing(fd);
    }
}

/// Announces that `target` is about to close, unless duplicating `source` onto it will not happen.
fn replacing(target: RawFd, source: RawFd) {
    // SAFETY: `F_GETFD` only reads, and takes any number.
    let is_open = |fd| preserving_errno(|| unsafe { libc::fcntl(fd, libc::F_GETFD) }) >= 0;
    if HIGHEST_DEVICE_FD.load(Relaxed) >= 0 && target != source && is_open(source) {
        closing(target);
    }
}

hook! {
    fn close(fd: c_int) -> c_int = |next| {
        closing(fd);
        // SAFETY: the program's own argument.
        unsafe { next(fd) }
    }
}

hook! {
    fn closefrom(first: c_int) -> () = |next| {
        closing_range(first, RawFd::MAX);
        // SAFETY: the program's own argument.
        unsafe { next(first) }
    }
}

hook! {
    fn close_range(first: c_uint, last: c_uint, flags: c_uint) -> c_int = |next| {
        if flags & !libc::CLOSE_RANGE_UNSHARE == 0
            && let Ok(first) = first.try_into()
        {
            closing_range(first, last.try_into().unwrap_or(RawFd::MAX));
        }
        // SAFETY: the program's own arguments.
        unsafe { next(first, last, flags) }
    }
}

hook! {
    fn dup2(source: c_int, target: c_int) -> c_int = |next| {
        replacing(target, source);
        // SAFETY: the program's own arguments.
        unsafe { next(source, target) }
    }
}

hook! {
    fn dup3(source: c_int, target: c_int, flags: c_int) -> c_int = |next| {
        if flags & !libc::O_CLOEXEC == 0 {
            replacing(target, source);
        }
        // SAFETY: the program's own arguments.
        unsafe { next(source, target, flags) }
    }
}

hook! {
    fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int = |next| {
        // Where RDMA netlink answers, rdma-core believes its list of devices and skips sysfs.
        let is_rdma = (domain, protocol) == (libc::AF_NETLINK, libc::NETLINK_RDMA);
        if is_rdma && fabric_dir::get().is_some() {
            return fail(libc::EPROTONOSUPPORT);
        }
        // SAFETY: the program's own arguments.
        unsafe { next(domain, kind, protocol) }
    }
}
