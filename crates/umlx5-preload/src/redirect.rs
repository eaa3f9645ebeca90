//! Which paths belong to the device, and where the fabric keeps them.
//!
//! `/sys/class/infiniband*` and `/dev/infiniband*` live at the same path under the fabric's
//! directory. Nothing here allocates: `open` may be called from inside `malloc`.

use std::ffi::c_char;

const PATH_MAX: usize = libc::PATH_MAX as usize;

/// The directories whose `infiniband*` entries are ours.
const PARENTS: [&[&[u8]]; 2] = [&[b"sys", b"class"], &[b"dev"]];

/// Whether `path` is one of the device's, or below one.
pub(crate) fn is_device_path(path: &[u8]) -> bool {
    path.starts_with(b"/")
        && PARENTS.iter().any(|parent| {
            let mut names =
                path.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']));
            parent.iter().all(|&expected| names.next() == Some(expected))
                && names.next().is_some_and(|name| name.starts_with(b"infiniband"))
        })
}

/// A C string of any length that the kernel takes for a path.
pub(crate) struct PathBuffer {
    bytes: [u8; PATH_MAX],
    len: usize,
}

impl PathBuffer {
    /// `None` if the parts are too long together.
    pub(crate) fn concat(parts: &[&[u8]]) -> Option<Self> {
        let mut path = Self { bytes: [0; PATH_MAX], len: 0 };
        for part in parts {
            let end = path.len + part.len();
            path.bytes[..PATH_MAX - 1].get_mut(path.len..end)?.copy_from_slice(part);
            path.len = end;
        }
        Some(path)
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub(crate) fn as_ptr(&self) -> *const c_char {
        self.bytes.as_ptr().cast()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_paths_match_however_they_are_typed() {
        for path in [
            "/sys/class/infiniband",
            "/sys/class/infiniband/",
            "/sys/class/infiniband_verbs/uverbs0/dev",
            "//sys//class/./infiniband//mlx5_0",
            "/dev/infiniband/uverbs0",
        ] {
            assert!(is_device_path(path.as_bytes()), "{path}");
        }
    }

    #[test]
    fn other_paths_are_left_alone() {
        for path in [
            "",
            "/",
            "/sys/class",
            "/sys/class/net/infiniband",
            "/sys/infiniband",
            "/devices/infiniband",
            "dev/infiniband",
            "/dev/shm/fabric/dev/infiniband/uverbs0",
        ] {
            assert!(!is_device_path(path.as_bytes()), "{path}");
        }
    }

    #[test]
    fn a_path_keeps_room_for_its_terminator() {
        let tail = [b'x'; PATH_MAX - 2];
        let longest = PathBuffer::concat(&[b"/", &tail]).unwrap();
        assert_eq!(longest.as_bytes().len(), PATH_MAX - 1);
        assert_eq!(longest.bytes[PATH_MAX - 1], 0);
        assert!(PathBuffer::concat(&[b"//", &tail]).is_none());
    }
}
