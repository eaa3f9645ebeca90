//! Keeping the hooks in front of an rdma-core that is loaded with `RTLD_DEEPBIND`.
//!
//! That flag would bind the library straight to glibc. Its purpose is to keep the library's calls to
//! itself from reaching another definition, so it is dropped only when there is no other.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use crate::fabric_dir;
use crate::interpose::{Next, Registers, at_load, detour};

/// The libraries that reach the device, each with a function that any stand-in would define.
const LIBRARIES: [(&[u8], &CStr); 5] = [
    (b"libibverbs.so", c"ibv_get_device_list"),
    (b"libmlx5.so", c"mlx5dv_init_obj"),
    (b"librdmacm.so", c"rdma_create_id"),
    (b"libibumad.so", c"umad_open_port"),
    (b"libibmad.so", c"mad_rpc_open_port"),
];

static NEXT_DLOPEN: Next = Next::new(c"dlopen");

at_load!(NEXT_DLOPEN.address());

// The loader tells from the return address whose search path to use.
detour!(dlopen, before_dlopen);

extern "C" fn before_dlopen([file, flags, ..]: &mut Registers) -> *mut c_void {
    const DEEPBIND: usize = c_int::cast_unsigned(libc::RTLD_DEEPBIND) as usize;
    if *flags & DEEPBIND != 0 && *file != 0 && fabric_dir::get().is_some() {
        // SAFETY: `dlopen` takes a C string.
        let path = unsafe { CStr::from_ptr(ptr::with_exposed_provenance(*file)) }.to_bytes();
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let library = LIBRARIES.iter().find(|(prefix, _)| name.starts_with(prefix));
        // SAFETY: the name is a C string. `dlopen` clears the error that a failure leaves.
        let is_undefined =
            |name: &CStr| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }.is_null();
        if library.is_some_and(|(_, function)| is_undefined(function)) {
            *flags &= !DEEPBIND;
        }
    }
    NEXT_DLOPEN.address().expect("glibc defines dlopen").as_ptr()
}
