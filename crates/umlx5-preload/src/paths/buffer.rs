//! A path on the stack, for hooks that may be called from inside `malloc`.

use std::ffi::{CStr, c_char};
use std::ops::Range;

pub(super) const PATH_MAX: usize = libc::PATH_MAX as usize;

/// A C string of any length that the kernel takes for a path. Changes give `None` if it overflows.
pub(crate) struct PathBuffer {
    bytes: [u8; PATH_MAX],
    len: usize,
}

impl PathBuffer {
    pub(super) const EMPTY: Self = Self { bytes: [0; PATH_MAX], len: 0 };

    pub(crate) fn concat(parts: &[&[u8]]) -> Option<Self> {
        let mut path = Self::EMPTY;
        parts.iter().try_for_each(|part| path.push(part))?;
        Some(path)
    }

    pub(super) fn push(&mut self, part: &[u8]) -> Option<()> {
        self.splice(self.len..self.len, part)
    }

    pub(super) fn splice(&mut self, old: Range<usize>, new: &[u8]) -> Option<()> {
        let len = Some(self.len - old.len() + new.len()).filter(|&len| len < PATH_MAX)?;
        self.bytes.copy_within(old.end..self.len, old.start + new.len());
        self.bytes[old.start..][..new.len()].copy_from_slice(new);
        self.truncate(len);
        Some(())
    }

    pub(super) fn truncate(&mut self, len: usize) {
        (self.len, self.bytes[len]) = (len, 0);
    }

    /// Replaces the path by what `read` writes, which returns its length.
    pub(super) fn fill(&mut self, read: impl FnOnce(&mut [u8]) -> Option<usize>) -> Option<()> {
        let len = read(&mut self.bytes).filter(|&len| len < PATH_MAX);
        self.truncate(len.unwrap_or(0));
        len.map(drop)
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub(super) fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }

    pub(crate) fn as_ptr(&self) -> *const c_char {
        self.bytes.as_ptr().cast()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_room_for_its_terminator() {
        let tail = [b'x'; PATH_MAX - 2];
        let longest = PathBuffer::concat(&[b"/", &tail]).unwrap();
        assert_eq!(longest.as_c_str().count_bytes(), PATH_MAX - 1);
        assert!(PathBuffer::concat(&[b"//", &tail]).is_none());
    }
}
