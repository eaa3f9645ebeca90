//! What holds a disk's bytes.

use std::fs::{self, File, TryLockError};
use std::hash::Hasher;
use std::io::{self, ErrorKind, IoSliceMut, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::UNIX_EPOCH;

use rustix::fs::{FallocateFlags, Mode, OFlags};
use rustix::io::{Errno, ReadWriteFlags};

/// The bytes of a [`Disk`](crate::Disk). Several threads call it at once, always within the disk.
pub trait Storage: Send + Sync + 'static {
    /// Fills all of `into`.
    fn read(&self, into: &mut [u8], offset: u64) -> io::Result<()>;

    /// Does the same if that takes no waiting, and says whether it did.
    fn read_at_once(&self, _into: &mut [u8], _offset: u64) -> bool {
        false
    }

    /// Takes all of `bytes`, so that they outlast this process.
    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// Puts all that was written on stable storage.
    fn sync(&self) -> io::Result<()>;

    /// Makes a range read as zeros, and frees its space if `deallocate`. On
    /// [`ErrorKind::Unsupported`] the zeros are written instead.
    fn zero(&self, _offset: u64, _length: u64, _deallocate: bool) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }
}

/// A file or a block device, locked against other targets. The lock outlasts every write, even one
/// that is under way when the process is killed.
pub(super) struct Locked {
    file: File,
    /// Its file system can say that a read would wait.
    tells_of_waits: AtomicBool,
    pub(super) size: u64,
    pub(super) block_size: usize,
    /// The same whenever this file is served.
    pub(super) identity: u64,
}

impl Locked {
    pub(super) fn open(path: &Path, read_only: bool) -> io::Result<Self> {
        let kind = fs::metadata(path)?.file_type();
        let is_device = kind.is_block_device();
        if !is_device && !kind.is_file() {
            return Err(io::Error::other("it is neither a file nor a block device"));
        }
        let mut flags = OFlags::CLOEXEC | if read_only { OFlags::RDONLY } else { OFlags::RDWR };
        flags.set(OFlags::EXCL, is_device);
        let mut file = match rustix::fs::open(path, flags, Mode::empty()) {
            Err(Errno::BUSY) => return Err(io::Error::other("it is mounted, or served already")),
            opened => File::from(opened?),
        };
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("it is served already, or else locked"),
            TryLockError::Error(error) => error,
        })?;
        let block_size = if is_device { rustix::fs::ioctl_blksszget(&file)? } else { 512 };

        // A file keeps its inode when it is renamed, and a device's node is made anew at each boot.
        let (mut hasher, metadata) = (fnv::FnvHasher::default(), file.metadata()?);
        if is_device {
            hasher.write(path.canonicalize()?.as_os_str().as_bytes());
        } else {
            let born = metadata.created().ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
            hasher.write_u64(metadata.ino());
            hasher.write_u128(born.unwrap_or_default().as_nanos());
        }
        Ok(Self {
            size: file.seek(SeekFrom::End(0))?,
            block_size: block_size as usize,
            identity: hasher.finish(),
            tells_of_waits: true.into(),
            file,
        })
    }
}

impl Storage for Locked {
    fn read(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(into, offset)
    }

    /// Of the file systems that cannot tell, the usual one is tmpfs, which never waits.
    fn read_at_once(&self, into: &mut [u8], offset: u64) -> bool {
        if self.tells_of_waits.load(Ordering::Relaxed) {
            let (length, list) = (into.len(), &mut [IoSliceMut::new(into)]);
            match rustix::io::preadv2(&self.file, list, offset, ReadWriteFlags::NOWAIT) {
                Err(Errno::NOTSUP) => self.tells_of_waits.store(false, Ordering::Relaxed),
                outcome => return outcome == Ok(length),
            }
        }
        self.read(into, offset).is_ok()
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn zero(&self, offset: u64, length: u64, deallocate: bool) -> io::Result<()> {
        let how = if deallocate { FallocateFlags::PUNCH_HOLE } else { FallocateFlags::ZERO_RANGE };
        Ok(rustix::fs::fallocate(&self.file, how | FallocateFlags::KEEP_SIZE, offset, length)?)
    }
}
