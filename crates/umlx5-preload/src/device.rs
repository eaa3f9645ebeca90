//! The hooks on descriptors: verbs commands and RDMA netlink.
//!
//! No command reaches the device until unmapping is being watched.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong, c_void};
use std::io::{self, Write};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;
use umlx5_uverbs::VERBS_IOCTL;

use crate::interpose::{fail, hook, preserving_errno};
use crate::{fabric_dir, fork, management, memory};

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
        } else if umlx5_uverbs::umad::is_file(fd)
            // SAFETY: as above.
            && let Some(result) = unsafe { management::ioctl(fd, request, argument) }
        {
            return result;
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
    // SAFETY: the caller's promise.
    unsafe { umlx5_uverbs::ioctl(fabric, fd, header) }.map_or_else(Errno::raw_os_error, |()| 0)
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
