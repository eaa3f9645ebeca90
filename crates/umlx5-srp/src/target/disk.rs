//! What a target serves.

use std::fs::{self, File, TryLockError};
use std::io::{self, IoSliceMut, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use rustix::fs::{FallocateFlags, OFlags};
use rustix::io::{Errno, ReadWriteFlags};

use super::medium;
use crate::identity::fingerprint;
use crate::{DiskInfo, Error, MAX_TRANSFER, Result, lock};

const BLOCK: usize = 512;
/// Even a slow disk that has to write the zeros ends well within an initiator's time-out.
const MAX_ZEROING: u64 = 256 << 20;

/// Where a disk's bytes are kept. Any call but the first may take as long as it needs.
pub trait Storage: Send + Sync {
    /// Reads, if that needs no waiting, and says whether it did.
    fn read_at_once(&self, into: &mut [u8], offset: u64) -> bool;
    /// Fills all of `into`.
    fn read(&self, into: &mut [u8], offset: u64) -> io::Result<()>;
    /// Writes all of `bytes`, so that they outlive this process.
    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// Makes a range read as zeros without writing them, and says whether it could.
    fn zero(&self, offset: u64, length: u64, may_free: bool) -> io::Result<bool>;
    /// Puts every finished write on stable storage.
    fn flush(&self) -> io::Result<()>;
}

impl Storage for File {
    fn read_at_once(&self, into: &mut [u8], offset: u64) -> bool {
        let flags = ReadWriteFlags::NOWAIT;
        match rustix::io::preadv2(self, &mut [IoSliceMut::new(into)], offset, flags) {
            // tmpfs, for one, cannot say.
            Err(Errno::OPNOTSUPP) => self.read_exact_at(into, offset).is_ok(),
            read => read == Ok(into.len()),
        }
    }

    fn read(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(into, offset)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn zero(&self, offset: u64, length: u64, may_free: bool) -> io::Result<bool> {
        let way = if may_free { FallocateFlags::PUNCH_HOLE } else { FallocateFlags::ZERO_RANGE };
        match rustix::fs::fallocate(self, way | FallocateFlags::KEEP_SIZE, offset, length) {
            Err(Errno::OPNOTSUPP) => Ok(false),
            zeroed => Ok(zeroed.map(|()| true)?),
        }
    }

    fn flush(&self) -> io::Result<()> {
        self.sync_data()
    }
}

/// A SCSI disk for a [`Target`](crate::Target) to serve.
pub struct Disk {
    pub(super) info: DiskInfo,
    pub(super) id: u64,
    pub(super) storage: Box<dyn Storage>,
    /// Linux reports a failed write-back once, and then counts the pages as clean. So flushes take
    /// turns, and after one has failed no other may promise anything.
    flush_failure: Mutex<Option<io::ErrorKind>>,
}

impl Disk {
    /// Opens a file or a block device, and locks it against other targets.
    ///
    /// Its serial number comes from its path and the file's birth, or the medium in the device, so it
    /// survives a restart.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_path(path.as_ref(), false)
    }

    /// The same, for a disk that refuses every change.
    pub fn open_read_only(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_path(path.as_ref(), true)
    }

    fn open_path(path: &Path, read_only: bool) -> Result<Self> {
        let opened = open_locked(path, read_only).and_then(|file| Self::of_file(file, path));
        let mut disk = opened.map_err(|cause| Error::Path { path: path.into(), cause })?;
        disk.info.read_only = read_only;
        Ok(disk)
    }

    fn of_file(mut file: File, path: &Path) -> io::Result<Self> {
        let (metadata, size) = (file.metadata()?, file.seek(SeekFrom::End(0))?);
        let mut name = fs::canonicalize(path)?.as_os_str().as_bytes().to_vec();
        let mut block = BLOCK as u64;
        if metadata.is_file() {
            let born = metadata.created().ok().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
            name.extend(metadata.ino().to_be_bytes());
            name.extend(born.unwrap_or_default().as_nanos().to_be_bytes());
        } else {
            block = rustix::fs::ioctl_blksszget(&file)?.into();
            name.extend(medium::name(Path::new("/"), metadata.rdev()).unwrap_or_else(|| {
                log::warn!(
                    "'{}' has no wwid or diskseq in /sys, so after a restart initiators will take \
                     it for another disk",
                    path.display()
                );
                fastrand::u64(..).to_be_bytes().into()
            }));
        }
        if size == 0 {
            return Err(io::Error::other("it is empty; `truncate -s 1G` gives it a size"));
        } else if !size.is_multiple_of(block) {
            return Err(io::Error::other(format!(
                "its {size} bytes are not a whole number of {block}-byte blocks; \
                 `truncate -s %{block}` pads it with zeros"
            )));
        }
        Self::new(file, crate::size(block), size / block, fingerprint(&name))
            .map_err(io::Error::other)
    }

    /// A disk on any storage. Initiators know it by the low 60 bits of `id`.
    pub fn new(
        storage: impl Storage + 'static,
        block_size: usize,
        blocks: u64,
        id: u64,
    ) -> Result<Self> {
        let is_usual = DiskInfo::is_block_size(block_size);
        if !is_usual || blocks == 0 || blocks.checked_mul(block_size as u64).is_none() {
            return Err(Error::Invalid(
                "a disk has under 2^64 bytes, in blocks of a power of two from 512 to 65536",
            ));
        }
        // The NAA format for names that are assigned locally.
        let id = 3 << 60 | id & u64::MAX >> 4;
        let info = DiskInfo {
            vendor: "umlx5".into(),
            product: "SRP disk".into(),
            serial: format!("{id:016x}"),
            name: id.to_be_bytes().into(),
            block_size,
            blocks,
            fua: true,
            max_transfer: (MAX_TRANSFER / block_size) as u64,
            max_discard: MAX_ZEROING / block_size as u64,
            max_zero: MAX_ZEROING / block_size as u64,
            ..DiskInfo::default()
        };
        Ok(Self { info, id, storage: Box::new(storage), flush_failure: Mutex::default() })
    }

    /// What it tells initiators.
    pub fn info(&self) -> &DiskInfo {
        &self.info
    }

    pub(super) fn flush(&self) -> io::Result<()> {
        let mut failure = lock(&self.flush_failure);
        match *failure {
            Some(kind) => {
                Err(io::Error::new(kind, "an earlier flush failed, and may have lost data"))
            }
            None if self.info.read_only => Ok(()),
            None => self.storage.flush().inspect_err(|error| *failure = Some(error.kind())),
        }
    }

    /// Makes `length` bytes at `offset` repeat `block`.
    pub(super) fn fill(
        &self,
        block: &[u8],
        offset: u64,
        length: u64,
        may_free: bool,
    ) -> io::Result<()> {
        let is_zero = block.iter().all(|&byte| byte == 0);
        if length == 0 || is_zero && self.storage.zero(offset, length, may_free)? {
            return Ok(());
        }
        let run = block.repeat(crate::size(length).min(MAX_TRANSFER) / block.len());
        (0..length).step_by(run.len()).try_for_each(|done| {
            self.storage.write(&run[..run.len().min(crate::size(length - done))], offset + done)
        })
    }
}

fn open_locked(path: &Path, read_only: bool) -> io::Result<File> {
    // Asked first, since opening a pipe would wait.
    let kind = fs::metadata(path)?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(io::Error::other("it is neither a file nor a block device"));
    }
    // The kernel then refuses a device that is mounted.
    let flags = if kind.is_block_device() { OFlags::EXCL.bits().cast_signed() } else { 0 };
    let opened = File::options().read(true).write(!read_only).custom_flags(flags).open(path);
    let file = opened.map_err(|error| match error.kind() {
        kind @ io::ErrorKind::ResourceBusy => {
            io::Error::new(kind, "it is mounted, being served already, or in other exclusive use")
        }
        _ => error,
    })?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(error),
        Err(TryLockError::WouldBlock) => Err(io::Error::new(
            io::ErrorKind::ResourceBusy,
            "it is being served already, or another program has locked it",
        )),
    }
}
