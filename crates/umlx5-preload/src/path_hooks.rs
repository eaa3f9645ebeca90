//! The libc functions that take a path, with the device's paths sent into the fabric.
//!
//! glibc's functions call each other directly, so each spelling needs its own hook: the 64-bit
//! ones, the fortified ones, and the `__xstat` family of programs built before glibc 2.33.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;

use crate::fabric_dir;
use crate::interpose::{Failure, fail, hook};
use crate::redirect::{PathBuffer, is_device_path};

type Text = *const c_char;
/// A pointer that is only passed on.
type Opaque = *mut c_void;

/// Calls `forward` with `path`, or with the fabric's counterpart of it.
///
/// # Safety
///
/// `path` is null or a C string.
unsafe fn with_redirected<T: Failure>(path: Text, forward: impl FnOnce(Text) -> T + Copy) -> T {
    if !path.is_null() {
        // SAFETY: the caller's promise.
        let bytes = unsafe { CStr::from_ptr(path) }.to_bytes();
        if is_device_path(bytes)
            && let Some(fabric) = fabric_dir::get()
        {
            return forward_under(fabric.as_os_str().as_bytes(), bytes, forward);
        }
    }
    forward(path)
}

/// Out of line, so that other paths do not pay for the buffer on a small signal stack.
#[inline(never)]
fn forward_under<T: Failure>(
    root: &[u8],
    path: &[u8],
    forward: impl FnOnce(Text) -> T + Copy,
) -> T {
    match &PathBuffer::concat(&[root, path]) {
        Some(redirected) => forward(redirected.as_ptr()),
        None => fail(libc::ENAMETOOLONG),
    }
}

/// Hooks each function in brackets. `$path` is the argument to redirect.
macro_rules! redirect {
    ($path:ident in $([$($name:ident),+] $args:tt -> $result:ty;)+) => {
        $($(redirect!(@one $path $name $args $result);)+)+
    };
    (@one $path:ident $name:ident ($($arg:ident: $type:ty),+) $result:ty) => {
        hook! {
            fn $name($($arg: $type),+) -> $result = |next| {
                // SAFETY: the arguments are the program's, bar one C string put for another.
                unsafe { with_redirected($path, move |$path| next($($arg),+)) }
            }
        }
    };
}

redirect! { path in
    [open, open64] (path: Text, flags: c_int, mode: c_uint) -> c_int;
    [__open_2, __open64_2] (path: Text, flags: c_int) -> c_int;
    [openat, openat64] (dir: c_int, path: Text, flags: c_int, mode: c_uint) -> c_int;
    [__openat_2, __openat64_2] (dir: c_int, path: Text, flags: c_int) -> c_int;
    [fopen, fopen64] (path: Text, mode: Text) -> Opaque;
    [freopen, freopen64] (path: Text, mode: Text, stream: Opaque) -> Opaque;

    [opendir] (path: Text) -> Opaque;
    [scandir, scandir64] (path: Text, list: Opaque, filter: Opaque, order: Opaque) -> c_int;
    [scandirat, scandirat64]
        (dir: c_int, path: Text, list: Opaque, filter: Opaque, order: Opaque) -> c_int;
    [chdir] (path: Text) -> c_int;
    [inotify_add_watch] (fd: c_int, path: Text, events: u32) -> c_int;

    [stat, stat64, lstat, lstat64] (path: Text, out: Opaque) -> c_int;
    [fstatat, fstatat64] (dir: c_int, path: Text, out: Opaque, flags: c_int) -> c_int;
    [statx] (dir: c_int, path: Text, flags: c_int, mask: c_uint, out: Opaque) -> c_int;
    [__xstat, __xstat64, __lxstat, __lxstat64] (version: c_int, path: Text, out: Opaque) -> c_int;
    [__fxstatat, __fxstatat64]
        (version: c_int, dir: c_int, path: Text, out: Opaque, flags: c_int) -> c_int;
    [statfs, statfs64, statvfs, statvfs64] (path: Text, out: Opaque) -> c_int;
    [access, eaccess, euidaccess] (path: Text, mode: c_int) -> c_int;
    [faccessat] (dir: c_int, path: Text, mode: c_int, flags: c_int) -> c_int;

    [readlink] (path: Text, out: Opaque, len: usize) -> isize;
    [__readlink_chk] (path: Text, out: Opaque, len: usize, room: usize) -> isize;
    [readlinkat] (dir: c_int, path: Text, out: Opaque, len: usize) -> isize;
    [__readlinkat_chk] (dir: c_int, path: Text, out: Opaque, len: usize, room: usize) -> isize;
    [realpath] (path: Text, out: Opaque) -> Opaque;
    [__realpath_chk] (path: Text, out: Opaque, room: usize) -> Opaque;
    [canonicalize_file_name] (path: Text) -> Opaque;

    [getxattr, lgetxattr] (path: Text, name: Text, out: Opaque, len: usize) -> isize;
    [listxattr, llistxattr] (path: Text, out: Opaque, len: usize) -> isize;
}
