//! What a SCSI command asks of a disk, and doing it.

use std::io;
use std::sync::atomic::{AtomicU8, Ordering};

use super::Disk;
use crate::DiskInfo;
use crate::scsi::{Cdb, Extent, Sense, decode_unmap, encode_luns};

/// What each disk has yet to tell one initiator, on any of its channels.
pub(super) struct Attentions(Vec<AtomicU8>);

impl Attentions {
    /// Each includes those before it.
    const SENSES: [Option<Sense>; 3] = [None, Some(Sense::UNIT_RESET), Some(Sense::POWER_ON)];

    pub(super) fn after_power_on(disks: usize) -> Self {
        Self((0..disks).map(|_| AtomicU8::new(2)).collect())
    }

    pub(super) fn note_reset(&self, lun: usize) {
        self.0[lun].fetch_max(1, Ordering::Relaxed);
    }

    fn take(&self, lun: usize) -> Option<Sense> {
        let pending = &self.0[lun];
        let is_due = pending.load(Ordering::Relaxed) != 0;
        is_due.then(|| Self::SENSES[usize::from(pending.swap(0, Ordering::Relaxed))])?
    }
}

/// A command that has been checked.
pub(super) enum Work {
    Answer(Vec<u8>),
    /// With the number of its disk.
    Access(usize, Access),
}

/// Offsets and lengths are in bytes, and lie on the disk.
#[derive(Clone, Copy)]
pub(super) enum Access {
    Read { offset: u64, length: usize, fua: bool },
    Write { offset: u64, length: usize, fua: bool },
    Fill { offset: u64, length: u64, block: usize, may_free: bool },
    Unmap { list: usize },
    Flush,
}

impl Work {
    /// Checks `cdb` for the disk at `lun`, if there is one.
    pub(super) fn plan(
        cdb: &[u8; 16],
        disks: &[Disk],
        lun: Option<usize>,
        attentions: &Attentions,
    ) -> Result<Self, Sense> {
        let answer = |mut data: Vec<u8>, room: usize| {
            data.truncate(room);
            Ok(Self::Answer(data))
        };
        let (cdb, info) = (Cdb::decode(cdb), lun.map(|lun| &disks[lun].info));
        let pending = || lun.map_or(Some(Sense::NO_SUCH_UNIT), |lun| attentions.take(lun));
        // These are answered whatever is pending.
        let info = match (cdb, info) {
            (Ok(Cdb::Inquiry { page: None, room }), _) => {
                return answer(DiskInfo::inquiry(info), room);
            }
            (Ok(Cdb::Inquiry { page: Some(page), room }), Some(info)) => {
                return answer(info.page(page)?, room);
            }
            (Ok(Cdb::ReportLuns { select: select @ 0..=2, room }), _) => {
                // Selection 1 is of well-known logical units, and there are none.
                let listed = disks.iter().filter(|_| select != 1);
                return answer(encode_luns(listed.map(|disk| disk.info.lun)), room);
            }
            (Ok(Cdb::RequestSense { descriptor_format, room }), _) => {
                let sense = pending().unwrap_or(Sense::NONE);
                let (fixed, descriptor) = (sense.to_fixed(), sense.to_descriptor());
                return answer(
                    if descriptor_format { descriptor.into() } else { fixed.into() },
                    room,
                );
            }
            _ => pending().map_or(info.ok_or(Sense::NO_SUCH_UNIT), Err)?,
        };
        let access = match cdb? {
            cdb if cdb.sends_data() && info.read_only => return Err(Sense::WRITE_PROTECTED),
            Cdb::TestUnitReady | Cdb::Unmap { length: 0 } => return answer(Vec::new(), 0),
            Cdb::ModeSense { asked, room } => return answer(info.modes(asked)?, room),
            Cdb::ReadCapacity10 => return answer(info.short_capacity(), usize::MAX),
            Cdb::ReadCapacity16 { room } => return answer(info.capacity(), room),
            Cdb::Read { extent, fua } => {
                let (offset, length) = locate(info, extent, info.max_transfer)?;
                Access::Read { offset, length: crate::size(length), fua }
            }
            Cdb::Write { extent, fua } => {
                let (offset, length) = locate(info, extent, info.max_transfer)?;
                Access::Write { offset, length: crate::size(length), fua }
            }
            Cdb::WriteSame { extent, unmap } if extent.blocks != 0 => {
                let (offset, length) = locate(info, extent, info.max_zero)?;
                Access::Fill { offset, length, block: info.block_size, may_free: unmap }
            }
            Cdb::Unmap { length } => Access::Unmap { list: length },
            Cdb::SynchronizeCache(extent) => {
                locate(info, extent, u64::MAX).map(|_| Access::Flush)?
            }
            _ => return Err(Sense::INVALID_FIELD),
        };
        Ok(Self::Access(info.lun.into(), access))
    }

    /// How many bytes of data-out it takes, and of data-in it gives. At least one is zero.
    pub(super) fn sizes(&self) -> [usize; 2] {
        match *self {
            Self::Answer(ref data) => [0, data.len()],
            Self::Access(_, Access::Read { length, .. }) => [0, length],
            Self::Access(_, Access::Flush) => [0, 0],
            Self::Access(
                _,
                Access::Write { length: bytes, .. }
                | Access::Fill { block: bytes, .. }
                | Access::Unmap { list: bytes },
            ) => [bytes, 0],
        }
    }
}

impl Access {
    /// Does it if that is quick, as it is when it goes no further than the page cache.
    pub(super) fn try_now(self, disk: &Disk, data: &mut [u8]) -> Option<Result<(), Sense>> {
        match self {
            Self::Read { offset, fua: false, .. } => {
                disk.storage.read_at_once(data, offset).then_some(Ok(()))
            }
            Self::Write { fua: false, .. } => Some(self.perform(disk, data)),
            _ => None,
        }
    }

    /// Does it, however long that takes. `data` has the larger of its [sizes](Work::sizes).
    pub(super) fn perform(self, disk: &Disk, data: &mut [u8]) -> Result<(), Sense> {
        let flush_if = |fua: bool| if fua { disk.flush() } else { Ok(()) };
        let outcome = match self {
            Self::Read { offset, fua, .. } => {
                flush_if(fua).and_then(|()| disk.storage.read(data, offset))
            }
            Self::Write { offset, fua, .. } => {
                disk.storage.write(data, offset).and_then(|()| flush_if(fua))
            }
            Self::Fill { offset, length, may_free, .. } => {
                disk.fill(data, offset, length, may_free)
            }
            Self::Unmap { .. } => {
                let zeros = vec![0; disk.info.block_size];
                let free = |(offset, length)| disk.fill(&zeros, offset, length, true);
                unmapped(&disk.info, data)?.into_iter().try_for_each(free)
            }
            Self::Flush => disk.flush(),
        };
        outcome.map_err(|error| {
            let sense = match (self, error.kind()) {
                (Self::Read { .. }, _) => Sense::READ_ERROR,
                (
                    _,
                    io::ErrorKind::StorageFull
                    | io::ErrorKind::QuotaExceeded
                    | io::ErrorKind::FileTooLarge,
                ) => Sense::NO_SPACE,
                _ => Sense::WRITE_ERROR,
            };
            log::warn!("LUN {}: {sense}: {error}", disk.info.lun);
            sense
        })
    }
}

/// The offset and the length of `extent`, which may have at most `limit` blocks.
fn locate(info: &DiskInfo, extent: Extent, limit: u64) -> Result<(u64, u64), Sense> {
    let block = info.block_size as u64;
    if !info.holds(extent) {
        Err(Sense::OUT_OF_RANGE)
    } else if extent.blocks > limit {
        Err(Sense::INVALID_FIELD)
    } else {
        Ok((extent.start * block, extent.blocks * block))
    }
}

/// The ranges in an UNMAP's `list`. All are checked before any is touched.
fn unmapped(info: &DiskInfo, list: &[u8]) -> Result<Vec<(u64, u64)>, Sense> {
    let extents = decode_unmap(list)?;
    let ranges = extents.iter().map(|&extent| locate(info, extent, u64::MAX));
    let ranges = ranges.collect::<Result<_, _>>()?;
    let blocks: u64 = extents.iter().map(|extent| extent.blocks).sum();
    if blocks <= info.max_discard { Ok(ranges) } else { Err(Sense::INVALID_PARAMETER) }
}
