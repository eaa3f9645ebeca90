//! What a descriptor of a device file stands for.
//!
//! Every such file is the same real device. So for verbs the card's number goes where the kernel keeps the
//! signal for an open file's asynchronous I/O, which that device never sends. It then follows the
//! descriptor through `dup`, `fork` and `exec`.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{DupFlags, Errno, FdFlags, dup3, fcntl_getfd};

const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;

fn control(fd: RawFd, command: c_int, argument: c_int) -> Result<c_int, Errno> {
    // SAFETY: the commands take an integer, and the kernel checks the descriptor.
    match unsafe { libc::fcntl(fd, command, argument) } {
        ..0 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        answer => Ok(answer),
    }
}

/// Must be called when the program has opened `fd` on `path`, which is absolute and one of the fabric's.
pub fn opened(fabric: &Path, path: &[u8], fd: RawFd) -> Result<(), Errno> {
    if path == b"/dev/infiniband/rdma_cm" {
        return crate::rdma_cm::opened(fd);
    }
    let card = |kind| -> Option<u8> {
        str::from_utf8(path)
            .ok()?
            .strip_prefix("/dev/infiniband/")?
            .strip_prefix(kind)?
            .parse()
            .ok()
    };
    match (card("uverbs"), card("umad")) {
        (Some(card @ 1..), _) => control(fd, F_SETSIG, card.into()).map(drop),
        (_, Some(card)) => crate::umad::opened(fabric, card, fd),
        _ => Ok(()),
    }
}

/// Puts `new` in the place of `fd`, which the program has just opened, with the flags that it asked for.
pub(crate) fn substitute(fd: RawFd, new: OwnedFd) -> Result<(), Errno> {
    // SAFETY: it is open, the program has not seen it, and it is not closed here.
    let mut file = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(fd) });
    fcntl_setfl(&new, fcntl_getfl(&*file)? & OFlags::NONBLOCK)?;
    let mut on_exec = DupFlags::empty();
    on_exec.set(DupFlags::CLOEXEC, fcntl_getfd(&*file)?.contains(FdFlags::CLOEXEC));
    dup3(new, &mut file, on_exec)
}

/// The card behind `fd`, which is open on a verbs device file.
pub(crate) fn card_of(fd: RawFd) -> Result<u8, Errno> {
    control(fd, F_GETSIG, 0)?.try_into().map_err(|_| Errno::NODEV)
}
