//! Adding the device's entries to the listing of a real directory, such as `/sys/class`.
//!
//! They come after the real ones, so a directory is examined only when its end is reached.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_long};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{DIR, dirent64};
use rustix::fs::{Dir, Mode, OFlags};
use umlx5_uverbs::sysfs::{GRAFTS, Graft};

use super::hooks::with_redirected;
use super::redirect::path_of;
use super::{Opaque, Text};
use crate::interpose::{fail, hook, preserving_errno};
use crate::lock::Lock;
use crate::{fabric_dir, fork};

/// The streams that have come to our entries.
static TAILS: Lock<Vec<Tail>> = Lock::new(Vec::new());
static ANY_TAIL: AtomicBool = AtomicBool::new(false);

struct Tail {
    stream: usize,
    entries: Vec<dirent64>,
    read: usize,
}

/// # Safety
///
/// The caller is the only thread, in the child of a `fork`.
pub(crate) unsafe fn recover_after_fork() {
    // SAFETY: the caller's promise.
    unsafe { TAILS.recover(Vec::new()) };
}

/// The graft that shows in the open `directory`.
fn graft_in(directory: c_int) -> Option<&'static Graft> {
    fabric_dir::get()?;
    let mut path = [0; 32];
    let len = path_of(directory, &mut path)?;
    GRAFTS.iter().find(|graft| graft.listed && graft.parent.as_bytes() == &path[..len])
}

/// The entries of `graft` that its real parent does not have.
fn entries_of(graft: &Graft) -> Vec<dirent64> {
    fork::follow();
    let open = || {
        let path = fabric_dir::get()?.join(graft.parent.trim_start_matches('/'));
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        Dir::new(rustix::fs::open(path, flags, Mode::empty()).ok()?).ok()
    };
    let is_extra = |name: &CStr| {
        name.to_bytes().starts_with(graft.prefix.as_bytes())
            && rustix::fs::lstat(format!("{}/{}", graft.parent, name.to_string_lossy())).is_err()
    };
    let found = open().into_iter().flatten().flatten().filter(|entry| is_extra(entry.file_name()));
    found
        .map(|entry| {
            let name = entry.file_name().to_bytes();
            dirent64 {
                d_ino: entry.ino(),
                d_off: 0,
                d_reclen: size_of::<dirent64>().try_into().unwrap_or_default(),
                d_type: (entry.file_type().as_raw_mode() >> 12).try_into().unwrap_or_default(),
                d_name: std::array::from_fn(|at| name.get(at).map_or(0, |byte| byte.cast_signed())),
            }
        })
        .collect()
}

/// The next of our entries, or null.
///
/// # Safety
///
/// `stream` is open.
unsafe extern "C" fn past_the_end(stream: *mut DIR) -> *mut dirent64 {
    // SAFETY: the caller's promise.
    let Some(graft) = graft_in(unsafe { libc::dirfd(stream) }) else { return ptr::null_mut() };
    let entries = entries_of(graft);
    ANY_TAIL.store(true, Relaxed);
    TAILS.with(|tails| {
        let stream = stream.addr();
        let tail = match tails.iter().position(|tail| tail.stream == stream) {
            Some(known) => &mut tails[known],
            None => tails.push_mut(Tail { stream, entries, read: 0 }),
        };
        tail.read += 1;
        tail.entries.get_mut(tail.read - 1).map_or(ptr::null_mut(), ptr::from_mut)
    })
}

extern "C" fn forget(stream: *mut DIR) {
    if ANY_TAIL.load(Relaxed) {
        TAILS.with(|tails| tails.retain(|tail| tail.stream != stream.addr()));
    }
}

macro_rules! reading {
    ($($name:ident)+) => {$(hook! {
        fn $name(stream: *mut DIR) -> *mut dirent64 = |next| {
            // SAFETY: the program's own argument.
            unsafe {
                let entry = next(stream);
                if entry.is_null() { preserving_errno(|| past_the_end(stream)) } else { entry }
            }
        }
    })+};
}

reading!(readdir readdir64);

macro_rules! forgetting {
    ($($name:ident($($arg:ident: $type:ty)?) -> $result:ty;)+) => {$(hook! {
        fn $name(stream: *mut DIR $(, $arg: $type)?) -> $result = |next| {
            forget(stream);
            // SAFETY: the program's own arguments.
            unsafe { next(stream $(, $arg)?) }
        }
    })+};
}

forgetting! {
    closedir() -> c_int;
    rewinddir() -> ();
    seekdir(position: c_long) -> ();
}

type List = *mut *mut *mut dirent64;
type Filter = Option<unsafe extern "C" fn(*const dirent64) -> c_int>;
type Order = Option<unsafe extern "C" fn(*const libc::c_void, *const libc::c_void) -> c_int>;

/// What `scandir` was asked.
#[derive(Clone, Copy)]
#[repr(C)]
struct Scan {
    directory: c_int,
    path: Text,
    list: List,
    filter: Filter,
    order: Order,
}

impl Scan {
    /// # Safety
    ///
    /// The fields are valid for `scandirat`, and `scan` does what that does with another path.
    unsafe fn run(self, scan: impl FnOnce(Text) -> c_int + Copy) -> c_int {
        // SAFETY: the caller's promise.
        unsafe {
            with_redirected(self.directory, self.path, move |path, _| match scan(path) {
                found @ 0.. => Self { path, ..self }.extend(found),
                failure => failure,
            })
        }
    }

    /// Adds our entries to the `found` ones in the list, and returns their number together.
    unsafe extern "C" fn extend(&self, mut found: c_int) -> c_int {
        // SAFETY: the list and its entries are `malloc`'s, and the rest is the caller's promise.
        unsafe {
            let graft = preserving_errno(|| {
                let fd = libc::openat(self.directory, self.path, libc::O_PATH | libc::O_CLOEXEC);
                (fd >= 0).then(|| (graft_in(fd), libc::close(fd)))?.0
            });
            let Some(graft) = graft else { return found };
            let count = |found: c_int| found.cast_unsigned() as usize;
            for entry in preserving_errno(|| entries_of(graft)) {
                if self.filter.is_some_and(|wants| wants(&raw const entry) == 0) {
                    continue;
                }
                let copy = libc::malloc(size_of::<dirent64>()).cast::<dirent64>();
                let size = (count(found) + 1) * size_of::<Opaque>();
                let grown = if copy.is_null() {
                    copy.cast()
                } else {
                    libc::realloc((*self.list).cast(), size)
                };
                if grown.is_null() {
                    (0..count(found)).for_each(|at| libc::free((*self.list).add(at).read().cast()));
                    libc::free((*self.list).cast());
                    libc::free(copy.cast());
                    return fail(libc::ENOMEM);
                }
                copy.write(entry);
                *self.list = grown.cast();
                (*self.list).add(count(found)).write(copy);
                found += 1;
            }
            if self.order.is_some() && found > 1 {
                libc::qsort((*self.list).cast(), count(found), size_of::<Opaque>(), self.order);
            }
        }
        found
    }
}

macro_rules! scanning {
    ($($name:ident $name_at:ident;)+) => {$(
        hook! {
            fn $name(path: Text, list: List, filter: Filter, order: Order) -> c_int = |next| {
                let scan = Scan { directory: libc::AT_FDCWD, path, list, filter, order };
                // SAFETY: the program's own arguments.
                unsafe { scan.run(|path| next(path, list, filter, order)) }
            }
        }
        hook! {
            fn $name_at(
                directory: c_int, path: Text, list: List, filter: Filter, order: Order
            ) -> c_int = |next| {
                let scan = Scan { directory, path, list, filter, order };
                // SAFETY: the program's own arguments.
                unsafe { scan.run(|path| next(directory, path, list, filter, order)) }
            }
        }
    )+};
}

scanning! {
    scandir scandirat;
    scandir64 scandirat64;
}
