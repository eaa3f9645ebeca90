//! Carrying out NBD requests, which count in bytes, on a disk that counts in blocks.
//!
//! A request is cut into parts of one command each. A part that changes less than a block reads that
//! block and writes it back, while nothing else runs.

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;
use umlx5::Buffer;

use super::wire::{Command, Errno, RequestHeader, flag};
use crate::scsi::Sense;
use crate::{Done, Error, Initiator, Request};

/// A request of a client's.
pub(super) struct Job {
    pub(super) client: usize,
    pub(super) header: RequestHeader,
    pub(super) error: Errno,
    /// What a read has fetched or a write carries, each with its offset on the disk.
    pub(super) data: Vec<(u64, Buffer)>,
    parts_left: usize,
}

impl Job {
    pub(super) fn new(client: usize, header: RequestHeader, error: Errno) -> Self {
        Self { client, header, error, data: Vec::new(), parts_left: 0 }
    }

    pub(super) fn command(&self) -> Command {
        Command(self.header.command.get())
    }

    fn bytes(&self) -> Range<u64> {
        self.header.offset.get()..self.header.offset.get() + u64::from(self.header.length.get())
    }

    fn with_flags(&self, request: Request) -> Request {
        if self.header.flags.get() & flag::FUA == 0 { request } else { request.durable() }
    }

    /// The bytes that a read asked for, in order.
    pub(super) fn into_answer(mut self) -> impl Iterator<Item = Buffer> {
        let bytes = self.bytes();
        self.data.sort_unstable_by_key(|(offset, _)| *offset);
        self.data.into_iter().map(move |(offset, mut buffer)| {
            let mut wanted = buffer.split_off(crate::size(bytes.start.saturating_sub(offset)));
            wanted.split_to(wanted.len().min(crate::size(bytes.end - bytes.start.max(offset))))
        })
    }
}

enum Part {
    /// With its offset.
    Read(u64),
    /// It reads the block at this offset, to put these bytes at this place in it.
    Patch(u64, Buffer, usize),
    Other,
}

pub(super) struct Jobs {
    pub(super) disk: Initiator,
    all: Slab<Job>,
    /// Each with its job.
    parts: Slab<(usize, Part)>,
    waiting: VecDeque<(usize, Request)>,
    is_patching: bool,
    pub(super) finished: VecDeque<Job>,
}

/// Cuts `bytes` into runs of at most `blocks` whole blocks, and the parts of blocks at its ends. Gives
/// the offset and the length of each.
fn cut(bytes: Range<u64>, block: u64, blocks: u64) -> impl Iterator<Item = (u64, u64)> {
    let mut start = bytes.start;
    std::iter::from_fn(move || {
        let left = bytes.end.checked_sub(start).filter(|&left| left != 0)?;
        let length = match (start % block, left / block) {
            (0, whole @ 1..) => whole.min(blocks) * block,
            (skew, _) => left.min(block - skew),
        };
        start += length;
        Some((start - length, length))
    })
}

impl Jobs {
    pub(super) fn new(disk: Initiator) -> Self {
        let (all, parts, waiting, finished) = Default::default();
        Self { disk, all, parts, waiting, is_patching: false, finished }
    }

    /// Gives a write the buffers for its payload.
    pub(super) fn make_room(&self, job: &mut Job) {
        let (info, domain) = (self.disk.info(), self.disk.domain());
        let allocate = |(offset, length)| Ok((offset, domain.allocate_dirty(crate::size(length))?));
        let runs = cut(job.bytes(), info.block_size as u64, info.max_transfer);
        match runs.map(allocate).collect::<umlx5::Result<_>>() {
            Ok(buffers) => job.data = buffers,
            Err(_) => job.error = Errno::NO_MEMORY,
        }
    }

    pub(super) fn start(&mut self, mut job: Job) {
        let index = self.all.vacant_key();
        if job.error == Errno::NONE && self.divide(index, &mut job).is_err() {
            job.error = Errno::NO_MEMORY;
        }
        match job.parts_left {
            0 => self.finished.push_back(job),
            _ => drop(self.all.insert(job)),
        }
        self.submit();
    }

    fn divide(&mut self, index: usize, job: &mut Job) -> umlx5::Result<()> {
        let (info, domain, bytes) = (self.disk.info(), self.disk.domain(), job.bytes());
        let block = info.block_size as u64;
        let mut add = |job: &mut Job, (part, request)| {
            job.parts_left += 1;
            self.waiting.push_back((self.parts.insert((index, part)), job.with_flags(request)));
        };
        let patch = |offset: u64, bytes: Buffer| {
            let (start, skew) = (offset - offset % block, crate::size(offset % block));
            let read = Request::read(start, domain.allocate_dirty(info.block_size)?);
            umlx5::Result::<_>::Ok((Part::Patch(start, bytes, skew), read))
        };
        match job.command() {
            Command::FLUSH => add(job, (Part::Other, Request::flush())),
            _ if bytes.is_empty() => {}
            Command::READ => {
                let covering = bytes.start - bytes.start % block..bytes.end.next_multiple_of(block);
                for (offset, length) in cut(covering, block, info.max_transfer) {
                    let buffer = domain.allocate_dirty(crate::size(length))?;
                    add(job, (Part::Read(offset), Request::read(offset, buffer)));
                }
            }
            Command::WRITE => {
                for (offset, data) in std::mem::take(&mut job.data) {
                    match data.len() < info.block_size {
                        true => add(job, patch(offset, data)?),
                        false => add(job, (Part::Other, Request::write(offset, data))),
                    }
                }
            }
            Command::WRITE_ZEROES => {
                let may_free = job.header.flags.get() & flag::NO_HOLE == 0;
                for (offset, length) in cut(bytes, block, info.max_zero) {
                    match length < block {
                        true => add(job, patch(offset, domain.allocate(crate::size(length))?)?),
                        false => add(job, (Part::Other, Request::zero(offset, length, may_free))),
                    }
                }
            }
            // A trim is only advice, so parts of blocks stay as they are.
            _ => {
                let whole = bytes.start.next_multiple_of(block)..bytes.end - bytes.end % block;
                for (offset, length) in cut(whole, block, info.max_discard) {
                    add(job, (Part::Other, Request::discard(offset, length)));
                }
            }
        }
        Ok(())
    }

    fn submit(&mut self) {
        self.is_patching &= self.disk.unfinished() != 0;
        while !self.is_patching
            && let Some(&(part, _)) = self.waiting.front()
        {
            let is_patch = matches!(self.parts[part].1, Part::Patch(..));
            let may_go = |_: &mut _| !is_patch || self.disk.unfinished() == 0;
            let Some((_, request)) = self.waiting.pop_front_if(may_go) else { break };
            self.is_patching = is_patch;
            self.disk.submit(part as u64, request);
        }
    }

    /// Takes the end of a part.
    pub(super) fn complete(&mut self, Done { id, result, memory }: Done) {
        let (index, part) = self.parts.remove(crate::size(id));
        let job = &mut self.all[index];
        match (result, part, memory.into_buffer()) {
            (Ok(()), Part::Patch(offset, bytes, skew), Ok(mut block)) => {
                block[skew..][..bytes.len()].copy_from_slice(&bytes);
                let part = self.parts.insert((index, Part::Other));
                return self
                    .disk
                    .submit(part as u64, job.with_flags(Request::write(offset, block)));
            }
            (Ok(()), Part::Read(offset), Ok(buffer)) => job.data.push((offset, buffer)),
            (Ok(()), Part::Other, _) => {}
            (Err(Error::Sense(Sense::NO_SPACE)), ..) => job.error = Errno::NO_SPACE,
            (Err(Error::Sense(Sense::WRITE_PROTECTED)), ..) => job.error = Errno::NOT_PERMITTED,
            (result, ..) => {
                result.unwrap_or_else(|error| log::warn!("a request failed: {error}"));
                job.error = Errno::IO;
            }
        }
        job.parts_left -= 1;
        if job.parts_left == 0 {
            self.finished.push_back(self.all.remove(index));
        }
        self.submit();
    }
}
