//! Trying rdma-core as a program would.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{io, ptr};

use anyhow::{Result, ensure};
use libloading::Library;

use super::{Finding, Grade};

const VERBS: &str = "libibverbs.so.1";

fn load(name: &str) -> Result<Library> {
    // SAFETY: rdma-core's libraries do nothing when loaded but register with each other.
    Ok(unsafe { Library::new(name) }?)
}

pub(super) fn libraries() -> Vec<Finding> {
    let wanted = [
        (VERBS, Grade::Missing, "install libibverbs1 (Debian, Ubuntu) or libibverbs (Fedora)"),
        (
            "libmlx5.so.1",
            Grade::Missing,
            "install ibverbs-providers (Debian, Ubuntu) or libibverbs (Fedora)",
        ),
        (
            "librdmacm.so.1",
            Grade::Limited,
            "for programs that connect by rdma_cm, install librdmacm1 or librdmacm",
        ),
    ];
    let find = |(name, grade, remedy)| {
        // Never unloaded, as a provider cannot take its registration back.
        let loaded = load(name).map(std::mem::forget);
        let outcome = loaded.map(|()| format!("{name} is installed"));
        let outcome = outcome.map_err(|error| error.root_cause().to_string());
        Finding::of(outcome, grade, remedy)
    };
    wanted.into_iter().map(find).collect()
}

/// Opens the first device and allocates a domain on it. Returns its name.
pub(super) fn open_device() -> Result<String> {
    type Call<T> = unsafe extern "C" fn(*mut c_void) -> T;
    let library = Box::leak(Box::new(load(VERBS)?));
    let made = |object: *mut c_void, call: &str| {
        ensure!(!object.is_null(), "{call}: {}", io::Error::last_os_error());
        Ok(object)
    };
    // SAFETY: each has the signature that `verbs.h` gives it, and gets what the last one returned.
    unsafe {
        let call =
            |name: &str, argument| made(library.get::<Call<_>>(name.as_bytes())?(argument), name);
        let device = *call("ibv_get_device_list", ptr::null_mut())?.cast::<*mut c_void>();
        ensure!(!device.is_null(), "it finds no device that it has a provider for");
        let context = call("ibv_open_device", device)?;
        call("ibv_alloc_pd", context)?;
        library.get::<Call<c_int>>(b"ibv_close_device")?(context);
        let name = call("ibv_get_device_name", device)?;
        Ok(CStr::from_ptr(name.cast::<c_char>()).to_string_lossy().into_owned())
    }
}
