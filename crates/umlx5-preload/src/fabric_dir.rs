//! The fabric's directory, as the environment named it when the process started.
//!
//! It is copied, since programs clear their environment or write a process title over it.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::OnceLock;

use umlx5_fabric::FABRIC_VAR;

use crate::interpose::at_load;
use crate::paths::PathBuffer;

static DIRECTORY: OnceLock<Option<PathBuffer>> = OnceLock::new();

at_load!(get());

/// `None` when the process is not on a fabric, and every hook should only forward.
pub(crate) fn get() -> Option<&'static Path> {
    // SAFETY: only the pointer is read. It is null while a sanitizer starts up ahead of libc.
    if DIRECTORY.get().is_none() && unsafe { libc::environ }.is_null() {
        return None;
    }
    let directory = DIRECTORY.get_or_init(read_environment).as_ref()?;
    Some(Path::new(OsStr::from_bytes(directory.as_bytes())))
}

#[cold]
fn read_environment() -> Option<PathBuffer> {
    let name = PathBuffer::concat(&[FABRIC_VAR.as_bytes()])?;
    // SAFETY: the name is a C string. The value is one too, and is copied at once.
    let value = unsafe { CStr::from_ptr(NonNull::new(libc::getenv(name.as_ptr()))?.as_ptr()) };
    if value.is_empty() { None } else { PathBuffer::concat(&[value.to_bytes()]) }
}
