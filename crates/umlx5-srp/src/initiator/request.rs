//! What a program asks of a remote disk, and the command that does it.

use std::time::Instant;

use umlx5::{Buffer, Domain, Memory};

use crate::error::at_most;
use crate::iu::{Response, ResponseCode};
use crate::scsi::{Cdb, Extent, SenseKey, Status, encode_unmap};
use crate::{DiskInfo, Error, Result};

const FLUSH: Cdb = Cdb::SynchronizeCache(Extent { start: 0, blocks: 0 });

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Read,
    Write,
    Flush,
    Discard,
    Zero { may_free: bool },
}

/// A request for an [`Initiator`](crate::Initiator). Offsets and lengths are in bytes, and must be
/// whole blocks. The pieces of a list can have any length.
#[derive(Debug)]
#[must_use]
pub struct Request {
    action: Action,
    offset: u64,
    length: u64,
    is_durable: bool,
    memory: Memory,
}

/// The end of a request. No key reaches its memory any more.
#[derive(Debug)]
#[must_use]
pub struct Done {
    /// What it was submitted under.
    pub id: u64,
    /// Whether it worked.
    pub result: Result<()>,
    /// What it was given.
    pub memory: Memory,
}

impl Request {
    fn new(action: Action, offset: u64, length: u64) -> Self {
        Self { action, offset, length, is_durable: false, memory: Memory::None }
    }

    /// Fills a buffer, a slice of a region, or a list of either.
    pub fn read(offset: u64, into: impl Into<Memory>) -> Self {
        let memory = into.into();
        let length = memory.len() as u64;
        Self { memory, ..Self::new(Action::Read, offset, length) }
    }

    /// Writes such memory.
    pub fn write(offset: u64, from: impl Into<Memory>) -> Self {
        Self { action: Action::Write, ..Self::read(offset, from) }
    }

    /// Puts every write that is done on stable storage.
    pub fn flush() -> Self {
        Self::new(Action::Flush, 0, 0)
    }

    /// Says that a range is no longer needed.
    pub fn discard(offset: u64, length: u64) -> Self {
        Self::new(Action::Discard, offset, length)
    }

    /// Makes a range read as zeros. If the disk `may_free` its space, a later write can find none.
    pub fn zero(offset: u64, length: u64, may_free: bool) -> Self {
        Self::new(Action::Zero { may_free }, offset, length)
    }

    /// Has a change be done only once it is on stable storage.
    pub fn durable(self) -> Self {
        Self { is_durable: !matches!(self.action, Action::Read | Action::Flush), ..self }
    }

    /// The command for it, or its end if it cannot be sent.
    pub(super) fn into_command(
        self,
        id: u64,
        disk: &DiskInfo,
        max_pieces: usize,
        domain: &Domain,
    ) -> Result<Command, Done> {
        let (cdb, parameters) = match self.translate(disk, max_pieces, domain) {
            Ok(translated) => translated,
            Err(error) => return Err(Done { id, result: Err(error), memory: self.memory }),
        };
        let then_flush = self.is_durable && !matches!(cdb, Cdb::Write { fua: true, .. });
        let kept = parameters.is_some().then_some(Memory::None);
        let data = parameters.map_or(self.memory, Memory::from);
        Ok(Command { id, then_flush, kept, ..Command::new(disk.lun, cdb, data) })
    }

    fn translate(
        &self,
        disk: &DiskInfo,
        max_pieces: usize,
        domain: &Domain,
    ) -> Result<(Cdb, Option<Buffer>)> {
        let (&Self { action, offset, length, .. }, block) = (self, disk.block_size as u64);
        if !offset.is_multiple_of(block) || !length.is_multiple_of(block) {
            return Err(Error::Unaligned { offset, length, block_size: disk.block_size });
        }
        let limit = match action {
            Action::Discard if disk.max_discard == 0 => {
                return Err(Error::Unsupported("discarding"));
            }
            Action::Zero { .. } if disk.max_zero == 0 => return Err(Error::Unsupported("zeroing")),
            Action::Discard => disk.max_discard,
            Action::Zero { .. } => disk.max_zero,
            _ => disk.max_transfer,
        };
        at_most("the length of the request", length, limit * block)?;
        at_most("the number of pieces", pieces(&self.memory) as u64, max_pieces as u64)?;
        let extent = Extent { start: offset / block, blocks: length / block };
        Ok(match action {
            Action::Flush => (FLUSH, None),
            Action::Read => (Cdb::Read { extent, fua: false }, None),
            Action::Write => (Cdb::Write { extent, fua: self.is_durable && disk.fua }, None),
            // To WRITE SAME, no blocks would mean all that follow.
            _ if length == 0 => (Cdb::Write { extent, fua: false }, None),
            Action::Zero { may_free } => (
                Cdb::WriteSame { extent, unmap: may_free },
                Some(domain.allocate(disk.block_size)?),
            ),
            Action::Discard => {
                let list = encode_unmap(extent);
                (Cdb::Unmap { length: list.len() }, Some(copy(domain, &list)?))
            }
        })
    }
}

pub(super) fn pieces(memory: &Memory) -> usize {
    match memory {
        Memory::Buffers(list) => list.len(),
        Memory::Slices(list) => list.len(),
        _ => usize::from(!memory.is_empty()),
    }
}

pub(super) fn copy(domain: &Domain, bytes: &[u8]) -> Result<Buffer> {
    let mut buffer = domain.allocate_dirty(bytes.len())?;
    buffer.copy_from_slice(bytes);
    Ok(buffer)
}

/// A SCSI command, which can be sent any number of times.
pub(super) struct Command {
    id: u64,
    pub(super) lun: u16,
    pub(super) cdb: Cdb,
    /// Its data, except while that is mapped.
    pub(super) memory: Memory,
    pub(super) length: usize,
    /// The program's memory, if that is not the command's data.
    kept: Option<Memory>,
    then_flush: bool,
    /// Since when it has had to be sent again, or had no connection.
    pub(super) troubled: Option<Instant>,
}

/// Why a command did not work.
pub(super) enum Failure {
    Transient(Error),
    Final(Error),
}

impl Command {
    pub(super) fn new(lun: u16, cdb: Cdb, memory: Memory) -> Self {
        let length = memory.len();
        Self { id: 0, lun, cdb, memory, length, kept: None, then_flush: false, troubled: None }
    }

    /// Whether `response` means that it worked. Only a description may be shorter than its buffer.
    pub(super) fn judge(&self, response: &Response) -> Result<(), Failure> {
        let needs_all = self.cdb.sends_data() || matches!(self.cdb, Cdb::Read { .. });
        let sense = response.sense.filter(|_| response.status == Status::CHECK_CONDITION);
        let is_good = response.status == Status::GOOD
            || sense.is_some_and(|sense| sense.key == SenseKey::RECOVERED_ERROR);
        Err(match (response.status, sense) {
            _ if response.code.is_some_and(|code| code != ResponseCode::COMPLETE) => {
                Failure::Final(Error::Protocol("it did not understand a command"))
            }
            _ if is_good && needs_all && response.residuals != [0; 2] => {
                Failure::Final(Error::Protocol("it moved only part of a command's data"))
            }
            _ if is_good => return Ok(()),
            (_, Some(sense)) if sense.is_transient() => Failure::Transient(Error::Sense(sense)),
            (_, Some(sense)) => Failure::Final(Error::Sense(sense)),
            (status @ (Status::BUSY | Status::TASK_SET_FULL | Status::TASK_ABORTED), _) => {
                Failure::Transient(Error::Status(status))
            }
            (status, _) => Failure::Final(Error::Status(status)),
        })
    }

    /// Turns a command that has worked into the flush that must follow it, if one must.
    pub(super) fn becomes_flush(&mut self) -> bool {
        if self.then_flush {
            self.kept.get_or_insert(std::mem::take(&mut self.memory));
            (self.cdb, self.length) = (FLUSH, 0);
        }
        std::mem::take(&mut self.then_flush)
    }

    pub(super) fn end(self, result: Result<()>) -> Done {
        Done { id: self.id, result, memory: self.kept.unwrap_or(self.memory) }
    }
}
