//! The calls that the standard library makes differently from how we need them, or not at all.
//!
//! A program under `umlx5 run` must start as `umlx5` itself was started. Rust's start-up code
//! ignores `SIGPIPE` and reopens closed standard streams, and `Command` resets signals, so neither
//! is used.
#![allow(unsafe_code)]

use std::ffi::{CString, OsString, c_char, c_int};
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::{io, ptr};

use rustix::mm::{self, MapFlags, ProtFlags};

/// On glibc, `std::env::args` works without Rust's start-up code.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
extern "C" fn main() -> c_int {
    // Unlike returning, `exit` flushes Rust's standard output.
    std::process::exit(crate::dispatch().map_or_else(|failure| failure.report(), |()| 0))
}

/// Replaces this process, searching `PATH` as a shell does. Returns only if that fails.
pub(crate) fn exec(command: &[OsString], environment: Vec<(OsString, OsString)>) -> io::Error {
    let arguments = c_strings(command.iter().cloned());
    let variables =
        c_strings(environment.into_iter().map(|(name, value)| [name, value].join("=".as_ref())));
    let (argv, envp) = (pointers(&arguments), pointers(&variables));
    // SAFETY: both are null-terminated arrays of C strings that outlive the call.
    unsafe { libc::execvpe(arguments[0].as_ptr(), argv.as_ptr(), envp.as_ptr()) };
    io::Error::last_os_error()
}

fn c_strings(strings: impl Iterator<Item = OsString>) -> Vec<CString> {
    strings.map(|string| CString::new(string.into_vec()).expect("came from a C string")).collect()
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}

/// Fails where the loader would, as on a `noexec` mount.
pub(crate) fn check_loadable(file: &File) -> io::Result<()> {
    let access = ProtFlags::READ | ProtFlags::EXEC;
    // SAFETY: the kernel picks an unused address, and the mapping is never touched.
    unsafe {
        let page = mm::mmap(ptr::null_mut(), 1, access, MapFlags::PRIVATE, file, 0)?;
        Ok(mm::munmap(page, 1)?)
    }
}
