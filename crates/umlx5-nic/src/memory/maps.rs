//! Checks that a range is mapped, as pinning it would, without touching its pages.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::io::Errno;
use rustix::ioctl::{self, Updater, opcode};
use rustix::mm::{self, Advice};
use umlx5_hw::{PAGE_SIZE, PinError};

use super::checked::Checked;
use crate::PrivateFd;

const PATH: &str = "/proc/self/maps";
/// Up to this size, faulting a range in is quicker than reading the whole maps file.
const POPULATE_LIMIT: usize = 256 << 10;

/// `struct procmap_query` of Linux 6.11, as far as it is used.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: usize,
    query_flags: u64,
    address: usize,
    start: usize,
    end: usize,
    flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    rest: [u64; 4],
}

#[derive(Clone, Copy)]
struct Area {
    start: usize,
    end: usize,
    readable: bool,
    writable: bool,
    is_file: bool,
}

/// This process's mappings.
pub(crate) struct Maps {
    pub(crate) file: Arc<PrivateFd>,
    /// Kept only for a process that announces every change.
    checked: OnceLock<Mutex<Checked>>,
}

impl Maps {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self { file: PrivateFd::new(File::open(PATH)?.into())?, checked: OnceLock::new() })
    }

    /// From now on, [`Self::forget`] is called before every change.
    pub(crate) fn remember(&self) {
        self.checked.get_or_init(Mutex::default);
    }

    pub(crate) fn forget(&self, pages: Range<usize>) {
        self.checked().into_iter().for_each(|mut checked| checked.remove(pages.clone()));
    }

    #[inline]
    fn checked(&self) -> Option<MutexGuard<'_, Checked>> {
        Some(self.checked.get()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    #[inline]
    pub(crate) fn check(&self, range: Range<usize>, write: bool) -> Result<(), PinError> {
        if range.is_empty() || self.checked().is_some_and(|checked| checked.covers(&range)) {
            return Ok(());
        }
        let found = walk(range.clone(), write, |address| self.query(address));
        let lasting = found.unwrap_or_else(|_| check_without_query(range.clone(), write))?;
        if lasting && let Some(mut checked) = self.checked() {
            checked
                .insert(range.start / PAGE_SIZE * PAGE_SIZE..range.end.next_multiple_of(PAGE_SIZE));
        }
        Ok(())
    }

    fn query(&self, address: usize) -> Result<Option<Area>, Errno> {
        const PROCMAP_QUERY: ioctl::Opcode = opcode::read_write::<Query>(b'f', 17);
        let mut query = Query { size: size_of::<Query>(), address, ..Query::default() };
        // SAFETY: the request takes this structure, which names no buffer.
        match self.file.with(|file| unsafe {
            ioctl::ioctl(file, Updater::<PROCMAP_QUERY, _>::new(&mut query))
        }) {
            Err(Errno::NOENT) => Ok(None),
            answer => answer.map(|()| {
                let Query { start, end, flags, inode, .. } = query;
                let (readable, writable) = (flags & 1 != 0, flags & 2 != 0);
                Some(Area { start, end, readable, writable, is_file: inode != 0 })
            }),
        }
    }
}

fn check_without_query(range: Range<usize>, write: bool) -> Result<bool, PinError> {
    if range.len() <= POPULATE_LIMIT && populate(range.clone(), write) {
        return Ok(false);
    }
    let text = std::fs::read(PATH).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let mut areas = text.lines().filter_map(parse_area);
    let next =
        |address| Ok(areas.find(|area| area.end > address).filter(|area| area.start <= address));
    walk(range, write, next).unwrap_or_else(|never: std::convert::Infallible| match never {})
}

/// Visits the areas under `range`, each of which `find` gives for an address in it. Returns
/// whether they are writable, and can change only by a call of this process's own.
fn walk<E>(
    range: Range<usize>,
    write: bool,
    mut find: impl FnMut(usize) -> Result<Option<Area>, E>,
) -> Result<Result<bool, PinError>, E> {
    let (mut address, mut lasting) = (range.start, true);
    while address < range.end {
        let Some(area) = find(address)?.filter(|area| area.readable || area.writable) else {
            return Ok(Err(PinError::Unmapped(address)));
        };
        if write && !area.writable {
            return Ok(Err(PinError::ReadOnly(address)));
        }
        // A mapping may run on past the end of its file.
        let last = area.end.min(range.end) - 1;
        if area.is_file && !populate(last..last + 1, !area.readable) {
            return Ok(Err(PinError::Unmapped(address)));
        }
        (address, lasting) = (area.end, lasting && area.writable && !area.is_file);
    }
    Ok(Ok(lasting))
}

fn parse_area(line: &str) -> Option<Area> {
    let mut fields = line.split_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let rights = fields.next()?;
    Some(Area {
        start: usize::from_str_radix(start, 16).ok()?,
        end: usize::from_str_radix(end, 16).ok()?,
        readable: rights.contains('r'),
        writable: rights.contains('w'),
        is_file: fields.nth(2)? != "0",
    })
}

/// Faults `range` in, and returns whether that worked.
pub(super) fn populate(range: Range<usize>, write: bool) -> bool {
    let start = range.start / PAGE_SIZE * PAGE_SIZE;
    let advice = if write { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: neither advice changes what memory holds.
    unsafe {
        mm::madvise(std::ptr::without_provenance_mut(start), range.end - start, advice).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags};

    use super::*;

    #[test]
    fn old_and_new_kernels_agree() {
        const PART: usize = 2 * POPULATE_LIMIT;
        let file = tempfile::tempfile().unwrap();
        file.set_len(3 * PART as u64).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, of which the test touches nothing.
        let base = unsafe {
            let base = mm::mmap(std::ptr::null_mut(), 4 * PART, access, MapFlags::SHARED, &file, 0);
            let base = base.unwrap();
            mm::mprotect(base.byte_add(PART), PART, MprotectFlags::READ).unwrap();
            base.addr()
        };
        let maps = Maps::open().unwrap();
        for (range, write, expected) in [
            (base + 1..base + 100, true, Ok(())),
            (base..base + 3 * PART, false, Ok(())),
            (base..base + PART + 1, true, Err(PinError::ReadOnly(base + PART))),
            (base + 2 * PART..base + 3 * PART + 1, false, Err(PinError::Unmapped(base + 2 * PART))),
            (1..100, false, Err(PinError::Unmapped(1))),
        ] {
            assert_eq!(maps.check(range.clone(), write), expected);
            assert_eq!(check_without_query(range, write).map(drop), expected);
        }
    }
}
