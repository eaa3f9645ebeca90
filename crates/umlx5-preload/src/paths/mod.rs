//! Showing the program the device's files, which lie in the fabric, where Linux would have them.

mod buffer;
mod hooks;
mod listing;
mod redirect;
mod walking;

pub(crate) use self::buffer::PathBuffer;
pub(crate) use self::listing::recover_after_fork;

type Text = *const std::ffi::c_char;
/// A pointer that is only passed on.
type Opaque = *mut std::ffi::c_void;
