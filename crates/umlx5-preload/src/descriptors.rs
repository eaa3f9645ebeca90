//! The calls that close descriptors.
//!
//! Closing a device destroys what was made on it. The descriptors that we keep for ourselves are not
//! the program's to close: it finds them closed already, and if it wants one's number, ours moves.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_long, c_uint, c_void};
use std::os::fd::RawFd;

use rustix::io::Errno;

use crate::interpose::{Registers, fail, hook, preserving_errno};
use crate::memory::{int, next_syscall};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, before: &mut c_int) -> c_int;
}

/// Announces that `fd` is about to close. Returns false if it must not.
#[inline(never)]
extern "C" fn closing(fd: RawFd) -> bool {
    // Tearing down sleeps and joins threads, and a cancellation must not unwind through that.
    let mut state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut state);
    let may_close = preserving_errno(|| umlx5_uverbs::closing(fd));
    pthread_setcancelstate(state, &mut 0);
    may_close
}

fn close_one(fd: RawFd, close: impl FnOnce() -> c_int) -> c_int {
    if closing(fd) { close() } else { fail(libc::EBADF) }
}

/// Has `close` close the parts of a range, usually an endless one, that lie between our descriptors.
fn close_around(
    mut first: c_uint,
    last: c_uint,
    mut close: impl FnMut(c_uint, c_uint) -> c_int,
) -> c_int {
    // Devices go first, and take their private descriptors with them.
    let known = first..=last.min(umlx5_uverbs::highest_descriptor());
    known.clone().for_each(|fd| _ = closing(fd.cast_signed()));
    for ours in known.filter(|fd| !closing(fd.cast_signed())) {
        if first < ours && close(first, ours - 1) < 0 {
            return -1;
        } else if ours == last {
            return 0;
        }
        first = ours + 1;
    }
    close(first, last)
}

fn close_many(
    first: c_uint,
    last: c_uint,
    flags: c_uint,
    mut close: impl FnMut(c_uint, c_uint) -> c_int,
) -> c_int {
    let closes = flags & !libc::CLOSE_RANGE_UNSHARE == 0;
    if closes { close_around(first, last, close) } else { close(first, last) }
}

/// Returns 0 or an errno.
extern "C" fn vacate(target: RawFd, source: RawFd) -> c_int {
    // SAFETY: `F_GETFD` only reads, and takes any number.
    if target == source || unsafe { libc::fcntl(source, libc::F_GETFD) } < 0 {
        return 0;
    }
    umlx5_uverbs::replacing(target).map_or_else(Errno::raw_os_error, |()| 0)
}

fn replace(source: RawFd, target: RawFd, flags: c_int, duplicate: impl FnOnce() -> c_int) -> c_int {
    let may_be_ours = target.cast_unsigned() <= umlx5_uverbs::highest_descriptor();
    if may_be_ours
        && flags & !libc::O_CLOEXEC == 0
        && let errno @ 1.. = preserving_errno(|| vacate(target, source))
    {
        return fail(errno);
    }
    duplicate()
}

hook! {
    fn close(fd: c_int) -> c_int = |next| {
        // SAFETY: the program's own argument.
        close_one(fd, || unsafe { next(fd) })
    }
}

hook! {
    fn closefrom(first: c_int) -> () = |next| {
        // SAFETY: the program asked for all of these to be closed.
        close_around(first.max(0).cast_unsigned(), c_uint::MAX, |first, last| unsafe {
            if last == c_uint::MAX {
                next(first.cast_signed());
                return 0;
            }
            (first..=last).for_each(|fd| _ = preserving_errno(|| libc::close(fd.cast_signed())));
            0
        });
    }
}

hook! {
    fn close_range(first: c_uint, last: c_uint, flags: c_uint) -> c_int = |next| {
        // SAFETY: part of the program's own range.
        close_many(first, last, flags, |first, last| unsafe { next(first, last, flags) })
    }
}

hook! {
    fn dup2(source: c_int, target: c_int) -> c_int = |next| {
        // SAFETY: the program's own arguments.
        replace(source, target, 0, || unsafe { next(source, target) })
    }
}

hook! {
    fn dup3(source: c_int, target: c_int, flags: c_int) -> c_int = |next| {
        // SAFETY: the program's own arguments.
        replace(source, target, flags, || unsafe { next(source, target, flags) })
    }
}

/// The function to stand in for `syscall`, if the call is one of these.
pub(crate) fn stand_in([number, ..]: &Registers) -> Option<*mut c_void> {
    let closers = [libc::SYS_close, libc::SYS_close_range, libc::SYS_dup2, libc::SYS_dup3];
    closers.contains(&(number.cast_signed() as c_long)).then_some(closing_syscall as *mut c_void)
}

unsafe extern "C" fn closing_syscall(number: c_long, a: usize, b: usize, c: usize) -> c_long {
    type Syscall = unsafe extern "C" fn(c_long, ...) -> c_int;
    // SAFETY: that is the signature, and these calls return an `int`.
    let next = unsafe { std::mem::transmute::<*mut c_void, Syscall>(next_syscall()) };
    let [a, b, c] = [a, b, c].map(int);
    // SAFETY: the program's own arguments, or part of its range.
    let make = |a: c_int, b: c_int| unsafe { next(number, a, b, c) };
    let [first, last, flags] = [a, b, c].map(c_int::cast_unsigned);
    c_long::from(match number {
        libc::SYS_close => close_one(a, || make(a, b)),
        libc::SYS_dup2 => replace(a, b, 0, || make(a, b)),
        libc::SYS_dup3 => replace(a, b, c, || make(a, b)),
        _ => close_many(first, last, flags, |a, b| make(a.cast_signed(), b.cast_signed())),
    })
}
