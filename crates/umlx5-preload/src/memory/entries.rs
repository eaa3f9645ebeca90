//! Standing in for glibc's wrappers of the system calls that take memory away.
//!
//! Each wrapper's entry jumps to a thunk of ours, which announces the call and then makes it.
//!
//! UCX and Open MPI patch the same entries, and UCX 1.13 then moves the break with an inline system
//! call. So we stay in front: where another library's jump is found, ours displaces it and the
//! thunk carries on to its target. One that patches or unpatches later ends by making the code
//! read-only again, which we see, and answer by checking the entries.
//!
//! A thunk's route never changes, because such a library may keep our jump and put it back later.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_long};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{mem, ptr};

use super::patch::{Code, PatchError, Site};
use super::{SystemCall, effects, int, program_break, sanitizer};
use crate::interpose::fail;
use crate::lock::Lock;

unsafe extern "C" {
    /// glibc's record of the break, which `sbrk` relies on `brk` to keep.
    static mut __curbrk: usize;
}

/// Any of the wrappers: none takes more than six integers, and extra ones are ignored.
type Wrapper = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> isize;

struct Entry {
    name: &'static CStr,
    number: c_long,
    /// Set before the first patch.
    address: AtomicUsize,
    /// Set if a breakpoint was in the way of the first patch: the code that glibc's file has there.
    original: OnceLock<Code>,
}

/// In place of a system call number for `sbrk`, which has none. glibc's goes through `brk`, so it
/// needs a thunk only once another library has replaced it.
const SBRK: c_long = -1;

static ENTRIES: [Entry; 10] = [
    Entry::new(c"munmap", libc::SYS_munmap),
    Entry::new(c"mmap", libc::SYS_mmap),
    Entry::new(c"mremap", libc::SYS_mremap),
    Entry::new(c"madvise", libc::SYS_madvise),
    Entry::new(c"mprotect", libc::SYS_mprotect),
    Entry::new(c"pkey_mprotect", libc::SYS_pkey_mprotect),
    Entry::new(c"brk", libc::SYS_brk),
    Entry::new(c"sbrk", SBRK),
    Entry::new(c"shmat", libc::SYS_shmat),
    Entry::new(c"shmdt", libc::SYS_shmdt),
];

/// What a thunk stands in for.
#[derive(Clone, Copy, PartialEq)]
struct Route {
    number: c_long,
    /// The target of the jump that ours replaced.
    displaced: Option<usize>,
}

macro_rules! thunks {
    ($($slot:literal)+) => { [$(thunk::<$slot>),+] };
}

/// Enough for every entry to be patched by us alone and by a few other libraries.
const SLOTS: usize = 36;
static THUNKS: [Wrapper; SLOTS] = thunks!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17
    18 19 20 21 22 23 24 25 26 27 28 29 30 31 32 33 34 35
);
static ROUTES: [OnceLock<Route>; SLOTS] = [const { OnceLock::new() }; SLOTS];

static PATCHING: Lock<()> = Lock::new(());
static WATCHING: AtomicBool = AtomicBool::new(false);

#[derive(Debug, thiserror::Error)]
pub(crate) enum WatchError {
    #[error("glibc, with its {}, is not loaded", .0.to_string_lossy())]
    Missing(&'static CStr),
    #[error("glibc's {} must be patched to see memory being freed, but {}", .0.to_string_lossy(), .1)]
    Unpatchable(&'static CStr, PatchError),
}

/// Once this succeeds, every change to memory made through glibc is announced first.
pub(crate) fn watch() -> Result<(), WatchError> {
    if !is_watching() {
        // Outside our lock: the loader takes its own, under which a constructor may be patching.
        ENTRIES.iter().try_for_each(Entry::locate)?;
        PATCHING.with(|()| ENTRIES.iter().try_for_each(Entry::claim))?;
        sanitizer::watch();
        WATCHING.store(true, Release);
    }
    Ok(())
}

pub(super) fn is_watching() -> bool {
    WATCHING.load(Acquire)
}

/// # Safety
///
/// The caller is the only thread, in the child of a `fork`.
pub(crate) unsafe fn recover_after_fork() {
    // SAFETY: the caller's promise.
    unsafe { PATCHING.recover(()) };
}

impl Entry {
    const fn new(name: &'static CStr, number: c_long) -> Self {
        Self { name, number, address: AtomicUsize::new(0), original: OnceLock::new() }
    }

    /// Finds glibc's own definition, whoever else defines the symbol.
    fn locate(&self) -> Result<(), WatchError> {
        // SAFETY: both names are C strings, and `RTLD_NOLOAD` runs no code.
        let address = unsafe {
            let glibc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if glibc.is_null() { ptr::null_mut() } else { libc::dlsym(glibc, self.name.as_ptr()) }
        };
        if address.is_null() {
            return Err(WatchError::Missing(self.name));
        }
        self.address.store(address.expose_provenance(), Relaxed);
        // SAFETY: it is a function in glibc.
        if let Some(code) = unsafe { Site::of(address.addr()) }.code_under_breakpoint() {
            self.original.get_or_init(|| code);
        }
        Ok(())
    }

    /// Makes the entry jump to a thunk, unless it does already. Needs `PATCHING`.
    fn claim(&self) -> Result<(), WatchError> {
        // SAFETY: `locate` found the function.
        let site = unsafe { Site::of(self.address.load(Relaxed)) };
        let displaced = site.jump_target();
        let is_ours = THUNKS.iter().any(|&thunk| Some(thunk as usize) == displaced);
        if is_ours || (self.number == SBRK && displaced.is_none()) {
            return Ok(());
        }
        let route = Route { number: self.number, displaced };
        ROUTES
            .iter()
            .position(|slot| *slot.get_or_init(|| route) == route)
            .ok_or(PatchError::Crowded)
            // SAFETY: with this route, the thunk does all that the entry did.
            .and_then(|slot| unsafe { site.write_jump(THUNKS[slot] as usize, self.original.get()) })
            .map_err(|reason| WatchError::Unpatchable(self.name, reason))
    }
}

unsafe extern "C" fn thunk<const SLOT: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    // In every wrapper that has a fourth argument it is an `int`, and the kernel reads all 64 bits.
    let d = int(d).cast_unsigned() as usize;
    // SAFETY: the program called the wrapper with these arguments.
    unsafe { stand_in(SLOT, [a, b, c, d, e, f]) }
}

/// # Safety
///
/// Whatever the wrapper that this slot stands in for requires.
#[inline(never)]
unsafe fn stand_in(slot: usize, args: [usize; 6]) -> isize {
    let route = ROUTES[slot].get().expect("a route is set before its jump is written");
    let call = SystemCall { number: route.number, args };
    if let Some(result) = map_device(&call) {
        return result;
    }
    // SAFETY: the caller's promise. A displaced target has the wrapper's signature.
    let result = unsafe {
        if let Some(displaced) = route.displaced {
            let [a, b, c, d, e, f] = args;
            if call.number == SBRK { sbrk_as_brk(a) } else { call }.announce();
            mem::transmute::<*const (), Wrapper>(ptr::with_exposed_provenance(displaced))(
                a, b, c, d, e, f,
            )
        } else if let Some(address) = resize_in_place(&call) {
            address
        } else {
            call.announce();
            make_as_glibc(&call)
        }
    };
    if call.number == libc::SYS_mprotect && result == 0 {
        reclaim_entries(&call);
    }
    result
}

/// Answers an `mmap` of the device file, if that is the device's to answer.
fn map_device(call: &SystemCall) -> Option<isize> {
    let (libc::SYS_mmap, [0, length, _, _, fd, offset]) = (call.number, call.args) else {
        return None;
    };
    let mapped = umlx5_uverbs::mapping(int(fd), length, offset)?;
    Some(mapped.map_or_else(
        |errno| fail(errno.raw_os_error()),
        |address| address.expose_provenance().cast_signed(),
    ))
}

fn sbrk_as_brk(increment: usize) -> SystemCall {
    let end = program_break().saturating_add_signed(increment.cast_signed());
    SystemCall { number: libc::SYS_brk, args: [end, 0, 0, 0, 0, 0] }
}

/// Tries a growing `mremap` without leave to move, so that pages which stay are not announced.
///
/// # Safety
///
/// Whatever the call requires.
unsafe fn resize_in_place(call: &SystemCall) -> Option<isize> {
    let [start, old_len, new_len, flags, ..] = call.args;
    if call.number != libc::SYS_mremap || int(flags) != libc::MREMAP_MAYMOVE || new_len <= old_len {
        return None;
    }
    // SAFETY: the kernel might have done just this for the original call.
    let result = unsafe { SystemCall { args: [start, old_len, new_len, 0, 0, 0], ..*call }.make() };
    (result >= 0).then_some(result)
}

/// # Safety
///
/// Whatever the call requires.
unsafe fn make_as_glibc(call: &SystemCall) -> isize {
    // SAFETY: the caller's promise.
    let result = unsafe { call.make() };
    if call.number == libc::SYS_brk {
        // SAFETY: callers of `brk` exclude each other.
        unsafe { __curbrk = result.cast_unsigned() };
        return if result.cast_unsigned() < call.args[0] { fail(libc::ENOMEM) } else { 0 };
    }
    // No user address is negative.
    if result < 0 { fail(int(result.unsigned_abs())) } else { result }
}

/// Takes back the entries in code that `mprotect` has just made read-only.
fn reclaim_entries(mprotect: &SystemCall) {
    let [start, len, access, ..] = mprotect.args;
    if int(access) == libc::PROT_READ | libc::PROT_EXEC
        && let Some(pages) = effects::pages(start, len)
    {
        for entry in ENTRIES.iter().filter(|entry| pages.contains(&entry.address.load(Relaxed))) {
            // If this fails the other library's jump stays, and we see what it passes to `syscall`.
            let _ = PATCHING.with(|()| entry.claim());
        }
    }
}
