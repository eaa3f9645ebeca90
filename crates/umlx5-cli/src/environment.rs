//! Adding our settings to the user's environment.
//!
//! The user's own settings are kept, and adding ours twice is the same as adding them once.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::library;

/// This process's environment, with `variables` set.
pub(crate) fn inherited_with(variables: Vec<(&str, OsString)>) -> Vec<(OsString, OsString)> {
    let mut environment: Vec<_> = env::vars_os().collect();
    environment.retain(|(name, _)| variables.iter().all(|(ours, _)| name != ours));
    environment.extend(variables.into_iter().map(|(name, value)| (name.into(), value)));
    environment
}

/// Puts `library` first, in place of any build of it that is there already.
pub(crate) fn ld_preload(library: &Path, inherited: &OsStr) -> OsString {
    let others = inherited
        .as_bytes()
        .split(|byte| library::PRELOAD_SEPARATORS.contains(byte))
        .map(OsStr::from_bytes)
        .filter(|entry| !entry.is_empty() && !library::is_ours(Path::new(entry)));
    let entries: Vec<_> = [library.as_os_str()].into_iter().chain(others).collect();
    entries.join(OsStr::new(":"))
}

/// AddressSanitizer stops the program if any library is loaded ahead of it, unless told not to.
pub(crate) fn asan_options(inherited: &OsStr) -> OsString {
    let ours = OsStr::new("verify_asan_link_order=0");
    if inherited.is_empty() {
        ours.into()
    } else if inherited.to_string_lossy().contains("verify_asan_link_order=") {
        inherited.into()
    } else {
        [ours, inherited].join(OsStr::new(":"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_library_is_preloaded_once_ahead_of_the_others() {
        let preload =
            |inherited: &str| ld_preload(Path::new("/c/libumlx5-2.so"), inherited.as_ref());
        assert_eq!(preload(""), "/c/libumlx5-2.so");
        assert_eq!(preload("a.so  /b.so:"), "/c/libumlx5-2.so:a.so:/b.so");
        assert_eq!(preload("/c/libumlx5-2.so:a.so /d/libumlx5-1.so"), "/c/libumlx5-2.so:a.so");
    }

    #[test]
    fn sanitizer_options_are_kept() {
        let once = asan_options("detect_leaks=0".as_ref());
        assert_eq!(once, "verify_asan_link_order=0:detect_leaks=0");
        assert_eq!(asan_options(&once), once);
        assert_eq!(asan_options("".as_ref()), "verify_asan_link_order=0");
    }
}
