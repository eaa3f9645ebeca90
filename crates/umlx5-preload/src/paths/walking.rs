//! `glob` and `nftw`, which read directories through calls inside glibc that no hook sees.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_int};

use super::hooks::with_redirected;
use super::{Opaque, PathBuffer, Text};
use crate::fabric_dir;
use crate::interpose::{fail, hook};

/// `glob_t`.
#[repr(C)]
struct Glob {
    results: [usize; 3],
    flags: c_int,
    /// `closedir`, `readdir`, `opendir`, `lstat` and `stat`, for `GLOB_ALTDIRFUNC`.
    functions: [*const (); 5],
}

macro_rules! globbing {
    ($($name:ident)+) => {$(hook! {
        fn $name(pattern: Text, flags: c_int, on_error: Opaque, out: *mut Glob) -> c_int = |next| {
            // SAFETY: the program's own arguments, and the functions that glibc would stand in for.
            unsafe {
                if out.is_null() || flags & libc::GLOB_ALTDIRFUNC != 0 || fabric_dir::get().is_none() {
                    return next(pattern, flags, on_error, out);
                }
                (*out).functions = [
                    libc::closedir as _, libc::readdir as _, libc::opendir as _,
                    libc::lstat as _, libc::stat as _,
                ];
                let result = next(pattern, flags | libc::GLOB_ALTDIRFUNC, on_error, out);
                (*out).flags &= !libc::GLOB_ALTDIRFUNC;
                result
            }
        }
    })+};
}

globbing!(glob glob64);

/// `struct FTW`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Place {
    name_offset: c_int,
    level: c_int,
}

/// That of `ftw` ignores the last argument.
type Visitor = unsafe extern "C-unwind" fn(Text, Opaque, c_int, *mut Place) -> c_int;

/// A walk whose root was redirected.
#[derive(Clone, Copy)]
struct Tour {
    visitor: Visitor,
    /// The root as the program named it.
    given: *const [u8],
    /// The length of the root that glibc was given.
    real_len: usize,
}

thread_local!(static TOUR: Cell<Option<Tour>> = const { Cell::new(None) });

/// Calls the program's visitor with the path that it expects.
unsafe extern "C-unwind" fn visit(
    path: Text,
    status: Opaque,
    kind: c_int,
    at: *mut Place,
) -> c_int {
    let Some(tour) = TOUR.get() else { return fail(libc::EINVAL) };
    // SAFETY: glibc passes a C string and a place, and the root outlives the walk.
    unsafe {
        let below = CStr::from_ptr(path).to_bytes().get(tour.real_len..).unwrap_or_default();
        let Some(shown) = PathBuffer::concat(&[&*tour.given, below]) else {
            return fail(libc::ENAMETOOLONG);
        };
        let name_offset = shown.as_bytes().iter().rposition(|&byte| byte == b'/');
        let name_offset = name_offset.map_or(0, |slash| slash + 1).try_into().unwrap_or_default();
        let result =
            (tour.visitor)(shown.as_ptr(), status, kind, &mut Place { name_offset, ..*at });
        // The visitor may have made a walk of its own.
        TOUR.set(Some(tour));
        result
    }
}

/// # Safety
///
/// `root` is a C string, and `walk` is `nftw` with its other arguments.
unsafe fn tour(
    root: Text,
    visitor: Visitor,
    walk: impl FnOnce(Text, Visitor) -> c_int + Copy,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        // glibc drops these slashes too.
        let trimmed = |path| {
            let path = CStr::from_ptr(path).to_bytes();
            &path[..path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1)]
        };
        with_redirected(libc::AT_FDCWD, root, move |real, _| {
            if real == root {
                return walk(root, visitor);
            }
            TOUR.set(Some(Tour { visitor, given: trimmed(root), real_len: trimmed(real).len() }));
            walk(real, visit)
        })
    }
}

macro_rules! touring {
    ($($name:ident($($flags:ident)?))+) => {$(hook! {
        fn $name(root: Text, visitor: Visitor, fds: c_int $(, $flags: c_int)?) -> c_int = |next| {
            // SAFETY: the program's own arguments. glibc gives the visitor of `ftw` a place too.
            unsafe { tour(root, visitor, |root, visitor| next(root, visitor, fds $(, $flags)?)) }
        }
    })+};
}

touring!(ftw() ftw64() nftw(flags) nftw64(flags));
