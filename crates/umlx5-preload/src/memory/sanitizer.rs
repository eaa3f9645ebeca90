//! Seeing a sanitizer's allocator give memory back, which it does with inline system calls.
//!
//! Its large blocks are mappings of their own, unmapped some time after they are freed. So freeing
//! one counts as unmapping it.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::sync::OnceLock;

use umlx5_uverbs::MemoryChange;

use crate::interpose::{Next, preserving_errno};

/// Blocks past 128 KiB are large, counting a red zone and the padding for page alignment.
const LARGE: usize = 120 << 10;

type Owns = unsafe extern "C" fn(*const c_void) -> c_int;
type SizeOf = unsafe extern "C" fn(*const c_void) -> usize;
type Install = unsafe extern "C" fn(
    extern "C" fn(*const c_void, usize),
    extern "C" fn(*const c_void),
) -> c_int;

static ALLOCATOR: OnceLock<(Owns, SizeOf)> = OnceLock::new();

/// Does nothing in a program without a sanitizer.
pub(super) fn watch() -> Option<()> {
    let find = |name: &'static CStr| Next::anywhere(name).address();
    let install = find(c"__sanitizer_install_malloc_and_free_hooks")?;
    let owns = find(c"__sanitizer_get_ownership")?;
    let size_of = find(c"__sanitizer_get_allocated_size")?;
    // SAFETY: the signatures are those of `sanitizer/allocator_interface.h`.
    unsafe {
        let functions = (
            transmute::<*mut c_void, Owns>(owns.as_ptr()),
            transmute::<*mut c_void, SizeOf>(size_of.as_ptr()),
        );
        ALLOCATOR.set(functions).ok()?;
        transmute::<*mut c_void, Install>(install.as_ptr())(allocated, freeing);
    }
    Some(())
}

extern "C" fn allocated(_: *const c_void, _: usize) {}

extern "C" fn freeing(block: *const c_void) {
    let Some((owns, size_of)) = ALLOCATOR.get() else { return };
    // SAFETY: any pointer may be asked about. A bad one is left for the sanitizer to report.
    let size = unsafe { if owns(block) == 0 { 0 } else { size_of(block) } };
    if size >= LARGE {
        let range = block.addr()..block.addr() + size;
        preserving_errno(|| umlx5_uverbs::memory_changing(range, MemoryChange::Unmapped));
    }
}
