//! The libc functions that take a path, with the device's paths sent into the fabric.
//!
//! glibc's functions call each other directly, so each spelling needs its own hook: the 64-bit
//! ones, the fortified ones, and the `__xstat` family of programs built before glibc 2.33.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libc::AT_FDCWD;
use umlx5_uverbs::sysfs;

use super::redirect::{Walk, as_shown, may_matter};
use super::{Opaque, Text};
use crate::interpose::{Failure, fail, hook, preserving_errno};
use crate::{fabric_dir, fork};

/// One of the device's files.
#[derive(Clone, Copy)]
pub(super) struct Ours<'a> {
    fabric: &'a Path,
    /// Its absolute path, as the program knows it.
    shown: &'a [u8],
}

/// Calls `forward` with `path`, which starts from `directory`, or with the fabric's counterpart.
///
/// # Safety
///
/// `path` is null or a C string.
pub(super) unsafe fn with_redirected<T: Failure>(
    directory: c_int,
    path: Text,
    forward: impl FnOnce(Text, Option<Ours<'_>>) -> T + Copy,
) -> T {
    if !path.is_null() {
        // SAFETY: the caller's promise.
        let text = unsafe { CStr::from_ptr(path) };
        if may_matter(text.to_bytes())
            && let Some(fabric) = fabric_dir::get()
        {
            return resolve_and_forward(fabric, directory, text, forward);
        }
    }
    forward(path, None)
}

/// Out of line, so that other paths do not pay for the buffer on a small signal stack.
#[inline(never)]
fn resolve_and_forward<T: Failure>(
    fabric: &Path,
    directory: c_int,
    path: &CStr,
    forward: impl FnOnce(Text, Option<Ours<'_>>) -> T + Copy,
) -> T {
    let root = fabric.as_os_str().as_bytes();
    let mut walk = Walk::new(root);
    let Some(found) = walk.resolve(directory, path.to_bytes()) else {
        return forward(path.as_ptr(), None);
    };
    let ours = as_shown(root, found.as_bytes()).map(|shown| Ours { fabric, shown });
    match ours.as_ref().map_or(0, |ours| preserving_errno(|| refresh(ours))) {
        0 => forward(found.as_ptr(), ours),
        errno => fail(errno),
    }
}

/// Returns 0 or an errno.
extern "C" fn refresh(ours: &Ours<'_>) -> c_int {
    let Some(counter) = sysfs::Counter::at(ours.shown) else { return 0 };
    fork::follow();
    counter.refresh(ours.fabric).map_or_else(|e| e.raw_os_error().unwrap_or(libc::EIO), |()| 0)
}

/// Hooks each function in brackets. `$path` is the argument to redirect, which starts from the
/// directory after `from`. `$finish` has the last word on a result.
macro_rules! redirect {
    ($path:ident then $finish:ident: $([$($name:ident),+] $args:tt from $start:ident -> $result:ty;)+) => {
        $($(redirect!(@one $path $finish $name $args $start $result);)+)+
    };
    (@one $path:ident $finish:ident $name:ident ($($arg:ident: $type:ty),+) $start:ident $result:ty) => {
        hook! {
            fn $name($($arg: $type),+) -> $result = |next| {
                // SAFETY: the arguments are the program's, bar one C string put for another.
                unsafe {
                    with_redirected($start, $path, move |$path, ours| $finish(next($($arg),+), ours))
                }
            }
        }
    };
}

fn unchanged<T>(result: T, _: Option<Ours<'_>>) -> T {
    result
}

/// Makes a descriptor of a device file stand for its card.
fn opened(fd: c_int, ours: Option<Ours<'_>>) -> c_int {
    extern "C" fn label(fd: c_int, ours: &Ours<'_>) -> c_int {
        fork::follow();
        sysfs::opened(ours.fabric, ours.shown, fd)
            .map_or_else(rustix::io::Errno::raw_os_error, |()| 0)
    }
    match ours.filter(|_| fd >= 0).map_or(0, |ours| preserving_errno(|| label(fd, &ours))) {
        0 => fd,
        errno => {
            // SAFETY: the program has not seen the descriptor.
            unsafe { libc::close(fd) };
            fail(errno)
        }
    }
}

/// Takes the fabric's directory off a resolved path.
///
/// # Safety
///
/// `path` is null or a writable C string.
unsafe fn hide_fabric(path: *mut c_char, _: Option<Ours<'_>>) -> *mut c_char {
    if let Some(fabric) = fabric_dir::get().filter(|_| !path.is_null()) {
        let fabric = fabric.as_os_str().as_bytes();
        // SAFETY: the caller's promise. The tail moves with its terminator.
        unsafe {
            if let Some(len) = as_shown(fabric, CStr::from_ptr(path).to_bytes()).map(<[u8]>::len) {
                path.copy_from(path.add(fabric.len()), len + 1);
            }
        }
    }
    path
}

redirect! { path then opened:
    [open, open64] (path: Text, flags: c_int, mode: c_uint) from AT_FDCWD -> c_int;
    [__open_2, __open64_2] (path: Text, flags: c_int) from AT_FDCWD -> c_int;
    [openat, openat64] (dir: c_int, path: Text, flags: c_int, mode: c_uint) from dir -> c_int;
    [__openat_2, __openat64_2] (dir: c_int, path: Text, flags: c_int) from dir -> c_int;
}

redirect! { path then hide_fabric:
    [realpath] (path: Text, out: Opaque) from AT_FDCWD -> *mut c_char;
    [__realpath_chk] (path: Text, out: Opaque, room: usize) from AT_FDCWD -> *mut c_char;
    [canonicalize_file_name] (path: Text) from AT_FDCWD -> *mut c_char;
}

redirect! { path then unchanged:
    [fopen, fopen64] (path: Text, mode: Text) from AT_FDCWD -> Opaque;
    [freopen, freopen64] (path: Text, mode: Text, stream: Opaque) from AT_FDCWD -> Opaque;

    [opendir] (path: Text) from AT_FDCWD -> Opaque;
    [chdir] (path: Text) from AT_FDCWD -> c_int;
    [inotify_add_watch] (fd: c_int, path: Text, events: u32) from AT_FDCWD -> c_int;

    [stat, stat64, lstat, lstat64] (path: Text, out: Opaque) from AT_FDCWD -> c_int;
    [fstatat, fstatat64] (dir: c_int, path: Text, out: Opaque, flags: c_int) from dir -> c_int;
    [statx] (dir: c_int, path: Text, flags: c_int, mask: c_uint, out: Opaque) from dir -> c_int;
    [__xstat, __xstat64, __lxstat, __lxstat64]
        (version: c_int, path: Text, out: Opaque) from AT_FDCWD -> c_int;
    [__fxstatat, __fxstatat64]
        (version: c_int, dir: c_int, path: Text, out: Opaque, flags: c_int) from dir -> c_int;
    [statfs, statfs64, statvfs, statvfs64] (path: Text, out: Opaque) from AT_FDCWD -> c_int;
    [access, eaccess, euidaccess] (path: Text, mode: c_int) from AT_FDCWD -> c_int;
    [faccessat] (dir: c_int, path: Text, mode: c_int, flags: c_int) from dir -> c_int;
    [pathconf] (path: Text, name: c_int) from AT_FDCWD -> isize;

    [readlink] (path: Text, out: Opaque, len: usize) from AT_FDCWD -> isize;
    [__readlink_chk] (path: Text, out: Opaque, len: usize, room: usize) from AT_FDCWD -> isize;
    [readlinkat] (dir: c_int, path: Text, out: Opaque, len: usize) from dir -> isize;
    [__readlinkat_chk]
        (dir: c_int, path: Text, out: Opaque, len: usize, room: usize) from dir -> isize;

    [getxattr, lgetxattr] (path: Text, name: Text, out: Opaque, len: usize) from AT_FDCWD -> isize;
    [listxattr, llistxattr] (path: Text, out: Opaque, len: usize) from AT_FDCWD -> isize;
}
