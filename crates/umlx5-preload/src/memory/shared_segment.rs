//! The extent of System V shared memory, which `shmat` and `shmdt` do not state.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ops::Range;

/// `None` if there is no such segment to attach.
pub(super) fn size(id: c_int) -> Option<usize> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: `IPC_STAT` fills in the structure when it succeeds.
    unsafe {
        (libc::shmctl(id, libc::IPC_STAT, status.as_mut_ptr()) == 0)
            .then(|| status.assume_init().shm_segsz)
    }
}

/// Visits what is still mapped of the segment that was attached at `base`.
pub(super) fn for_each_piece(base: usize, visit: impl FnMut(Range<usize>)) {
    // Not `self`, whose list is empty once the main thread has exited.
    if let Ok(maps) = std::fs::read("/proc/thread-self/maps") {
        String::from_utf8_lossy(&maps).lines().filter_map(|line| piece(line, base)).for_each(visit);
    }
}

/// The kernel detaches the mappings of a segment that lie at their own offset from `base`.
fn piece(line: &str, base: usize) -> Option<Range<usize>> {
    let hex = |digits| usize::from_str_radix(digits, 16).ok();
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let (start, end, offset) = (hex(start)?, hex(end)?, hex(fields.nth(1)?)?);
    let is_segment = fields.nth(2)?.starts_with("/SYSV");
    (is_segment && start.checked_sub(offset) == Some(base)).then_some(start..end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_found_by_their_offset() {
        let maps = [
            "7000-8000 rw-s 00000000 00:01 5     /SYSV00000000 (deleted)",
            "8000-9000 rw-p 00000000 00:00 0",
            "9000-b000 r--s 00002000 00:01 5     /SYSV00000000 (deleted)",
            "b000-c000 rw-s 00000000 00:01 6     /SYSV00000000 (deleted)",
            "c000-d000 r--p 00005000 fe:00 91    /usr/bin/true",
        ];
        let pieces: Vec<_> = maps.iter().filter_map(|line| piece(line, 0x7000)).collect();
        assert_eq!(pieces, [0x7000..0x8000, 0x9000..0xb000]);
    }
}
