//! Descriptors that stay open inside somebody else's program.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::{Arc, PoisonError, RwLock};

use rustix::io::{self, Errno};

/// Above the standard streams, which a program may have closed and still write to.
const LOWEST: RawFd = 3;

/// An open file that can move to another number, when the program wants this one.
#[derive(Debug)]
pub struct PrivateFd(RwLock<OwnedFd>);

impl PrivateFd {
    /// Takes over `fd`.
    pub fn new(fd: OwnedFd) -> Result<Arc<Self>, Errno> {
        let fd = if fd.as_raw_fd() < LOWEST { io::fcntl_dupfd_cloexec(fd, LOWEST)? } else { fd };
        Ok(Arc::new(Self(RwLock::new(fd))))
    }

    /// Keeps the number still during `work`, which must not block.
    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(BorrowedFd<'_>) -> T) -> T {
        work(self.0.read().unwrap_or_else(PoisonError::into_inner).as_fd())
    }

    /// Closes the file, and puts `other` under its number.
    pub(crate) fn replace(&self, other: OwnedFd) -> Result<(), Errno> {
        let mut fd = self.0.write().unwrap_or_else(PoisonError::into_inner);
        io::dup3(other, &mut fd, io::DupFlags::CLOEXEC)
    }

    /// As [`Self::replace`], in the child of a `fork`, where a thread that is gone may have the lock.
    pub(crate) fn replace_unless_locked(&self, other: OwnedFd) {
        let Ok(number) = self.0.try_read().map(|fd| fd.as_raw_fd()) else { return };
        // SAFETY: the number is ours, and stays open. Not through libc, whose hook would move it.
        #[allow(unsafe_code)]
        let mut same = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
        let _ = io::dup3(other, &mut same, io::DupFlags::CLOEXEC);
    }

    /// Moves to another number. The old one is left open, for the caller to duplicate over.
    pub fn step_aside(&self) -> Result<(), Errno> {
        let mut fd = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let new = io::fcntl_dupfd_cloexec(&*fd, LOWEST)?;
        let _the_callers_now = std::mem::replace(&mut *fd, new).into_raw_fd();
        Ok(())
    }
}
