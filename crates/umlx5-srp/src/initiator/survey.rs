//! Asking a target what disks it has, one command at a time.

use std::collections::VecDeque;
use std::thread;
use std::time::Instant;

use super::RETRY_PAUSE;
use super::channel::{Channel, Fate};
use super::request::{Command, Failure};
use crate::scsi::{Cdb, Page, Sense, SenseKey, decode_luns};
use crate::{DiskInfo, Error, MAX_TRANSFER, Result};

/// What the shortest allocation length can ask for, in whole words.
const ROOM: usize = 252;
/// Enough for every logical unit that one level can address.
const LUN_ROOM: usize = 8 + 8 * (1 << 14);

pub(super) fn all(channel: &mut Channel) -> Result<Vec<DiskInfo>> {
    let report = ask(channel, 0, Cdb::ReportLuns { select: 0, room: LUN_ROOM }, LUN_ROOM)?;
    let found = decode_luns(&report).into_iter().map(|lun| disk(channel, lun));
    found.filter(|disk| !matches!(disk, Err(Error::NoSuchDisk(_)))).collect()
}

pub(super) fn disk(channel: &mut Channel, lun: u16) -> Result<DiskInfo> {
    let (mut info, room) = (DiskInfo { lun, ..DiskInfo::default() }, ROOM);
    let mut ask = |cdb| match ask(channel, lun, cdb, room) {
        Err(Error::Sense(Sense::NO_SUCH_UNIT)) => Err(Error::NoSuchDisk(lun)),
        answer => answer,
    };
    if !info.learn_inquiry(&ask(Cdb::Inquiry { page: None, room })?) {
        return Err(Error::NoSuchDisk(lun));
    }
    info.learn_capacity(&ask(Cdb::ReadCapacity16 { room })?);
    if !DiskInfo::is_block_size(info.block_size) {
        return Err(Error::Unsupported("blocks of a power of two from 512 to 65536 bytes"));
    }
    let mut optional = |cdb| match ask(cdb) {
        Err(Error::Sense(sense)) if sense.key == SenseKey::ILLEGAL_REQUEST => Ok(Vec::new()),
        answer => answer,
    };
    info.learn_modes(&optional(Cdb::ModeSense { asked: DiskInfo::MODES, room })?);
    let inquiry = |page: Page| Cdb::Inquiry { page: Some(page), room };
    let supported = optional(inquiry(Page::SUPPORTED))?;
    for page in DiskInfo::PAGES {
        let is_there = supported.iter().skip(4).any(|&code| code == page.0);
        info.learn_page(page, &if is_there { optional(inquiry(page))? } else { Vec::new() });
    }
    let ours = (MAX_TRANSFER / info.block_size) as u64;
    info.max_transfer = if info.max_transfer == 0 { ours } else { info.max_transfer.min(ours) };
    Ok(info)
}

/// Runs `cdb`, and returns the data that came.
fn ask(channel: &mut Channel, lun: u16, cdb: Cdb, room: usize) -> Result<Vec<u8>> {
    let (start, timeout) = (Instant::now(), channel.route.options.timeouts.login);
    let buffer = channel.route.domain.allocate(room)?;
    let (mut queue, mut is_first) = (VecDeque::from([Command::new(lun, cdb, buffer.into())]), true);
    while let Some(left) = timeout.checked_sub(start.elapsed()) {
        channel.send(&mut queue, start);
        if channel.ended.is_empty() && channel.failure.is_none() {
            channel.wait(left);
        }
        channel.failure.take().map_or(Ok(()), Err)?;
        let (command, response) = match channel.ended.pop_front() {
            Some((command, Fate::Answered(response))) => (command, response),
            Some((_, Fate::Unsent(error))) => return Err(error),
            _ => continue,
        };
        match command.judge(&response) {
            Ok(()) => {
                let unused = usize::try_from(response.residuals[1]).unwrap_or(0);
                return Ok(command.memory.into_buffer()?[..room.saturating_sub(unused)].to_vec());
            }
            Err(Failure::Final(error)) => return Err(error),
            // A new connection is owed one unit attention.
            Err(Failure::Transient(_)) if std::mem::take(&mut is_first) => {}
            Err(Failure::Transient(_)) => thread::sleep(RETRY_PAUSE),
        }
        queue.push_back(command);
    }
    Err(Error::TimedOut)
}
