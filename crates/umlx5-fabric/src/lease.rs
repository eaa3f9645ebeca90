//! Names in the fabric's directory that last as long as their holder.
//!
//! A lease is a file whose holder locks it, maps it and closes the descriptor. The lock belongs to
//! the open file, which only the mapping keeps open. So it ends with the holder's address space, by
//! exit, `exec` or `SIGKILL` alike, and no PID or descriptor is involved.
//!
//! The holder locks two bytes. Others test the first to see whether it lives, and take the second to
//! remove what it left, so a stopped reaper cannot make the dead look alive. A file is never reused:
//! whoever still maps an old one sees only its old holder.

#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::mapping::{Mapping, Shared};
use crate::{Error, Fabric};

const SUFFIX: &str = "lease";
const LIFE: Range<i64> = 0..1;
const REAPING: Range<i64> = 1..2;

/// A name held by this process, and the shared memory behind it.
pub(crate) struct Lease<T> {
    path: PathBuf,
    mapping: Mapping<T>,
}

pub(crate) fn path(fabric: &Fabric, name: std::fmt::Arguments<'_>) -> PathBuf {
    fabric.path().join(format!("{name}.{SUFFIX}"))
}

impl<T: Shared> Lease<T> {
    /// Takes the name `path` for `length` zero bytes, and backs the first `backed` of them.
    /// Returns `None` if the name is taken.
    pub(crate) fn take(path: PathBuf, length: usize, backed: usize) -> Result<Option<Self>, Error> {
        let file = match options().create_new(true).open(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(None),
            file => file.map_err(Error::at(&path))?,
        };
        // Until it is locked, the file looks abandoned and a reaper may get there first.
        if !lock_if_linked(&file, LIFE.start..REAPING.end).map_err(Error::at(&path))? {
            return Ok(None);
        }
        file.set_len(length as u64).map_err(Error::at(&path))?;
        let mapping = Mapping::new(&file, length).map_err(Error::at(&path))?;
        let lease = Self { path, mapping };
        lease.back(0..backed).map_err(Error::at(&lease.path))?;
        Ok(Some(lease))
    }
}

impl<T> Deref for Lease<T> {
    type Target = Mapping<T>;

    fn deref(&self) -> &Mapping<T> {
        &self.mapping
    }
}

impl<T> Drop for Lease<T> {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Maps another's lease, if it has a living holder who has given it at least `length` bytes.
pub(crate) fn visit<T: Shared>(path: &Path, length: usize) -> Result<Option<Mapping<T>>, Error> {
    let visit = || {
        let file = options().open(path)?;
        let size = usize::try_from(file.metadata()?.len()).unwrap_or(0);
        let ready = size >= length && is_held(&file)?;
        Ok(ready.then(|| Mapping::new(&file, size)).transpose()?)
    };
    visit().or_else(|error: io::Error| match error.kind() {
        ErrorKind::NotFound => Ok(None),
        _ => Err(Error::at(path)(error)),
    })
}

/// Removes the lease at `path` if its holder is gone.
pub(crate) fn reap(path: &Path) -> io::Result<()> {
    let file = options().open(path)?;
    if lock_if_linked(&file, REAPING)? { fs::remove_file(path) } else { Ok(()) }
}

/// The leases of `fabric`, living or not.
///
/// Not through `opendir`, which calls `malloc`: this may run under the card's lock.
pub(crate) fn list(fabric: &Fabric) -> Result<impl Iterator<Item = PathBuf>, Error> {
    let directory = File::open(fabric.path()).map_err(Error::at(fabric.path()))?;
    let entries = rustix::fs::Dir::new(directory).map_err(Error::at(fabric.path()))?.flatten();
    let paths =
        entries.map(|entry| fabric.path().join(OsStr::from_bytes(entry.file_name().to_bytes())));
    Ok(paths.filter(|path| path.extension().is_some_and(|suffix| suffix == SUFFIX)))
}

pub(crate) fn options() -> fs::OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600);
    options
}

fn lock_if_linked(file: &File, bytes: Range<i64>) -> io::Result<bool> {
    match lock_command(file, libc::F_OFD_SETLK, bytes) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
        locked => Ok(locked.and_then(|_| file.metadata())?.nlink() > 0),
    }
}

fn is_held(file: &File) -> io::Result<bool> {
    Ok(i32::from(lock_command(file, libc::F_OFD_GETLK, LIFE)?.l_type) != libc::F_UNLCK)
}

#[expect(clippy::cast_possible_truncation, reason = "libc types these constants too widely")]
fn lock_command(file: &File, command: i32, bytes: Range<i64>) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
        l_pid: 0,
    };
    // SAFETY: both commands take a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    impl Shared for AtomicU64 {}

    #[test]
    fn the_mapping_alone_holds_the_name() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a.lease");
        let lease = Lease::<AtomicU64>::take(path.clone(), 8, 8).unwrap().unwrap();
        lease.store(7, Relaxed);

        reap(&path).unwrap();
        assert!(Lease::<AtomicU64>::take(path.clone(), 8, 8).unwrap().is_none());
        assert_eq!(visit::<AtomicU64>(&path, 8).unwrap().unwrap().load(Relaxed), 7);
        drop(lease);
        assert!(!path.exists());
    }

    #[test]
    fn an_abandoned_name_is_absent_and_then_reaped() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a.lease");
        fs::write(&path, [1; 8]).unwrap();
        assert!(visit::<AtomicU64>(&path, 8).unwrap().is_none());
        reap(&path).unwrap();
        assert!(!path.exists());
    }
}
