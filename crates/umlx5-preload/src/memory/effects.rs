//! Which pages a system call is about to take away.
//!
//! The answer is needed before the call, so a call that the kernel goes on to refuse may be
//! reported all the same. Those with a misaligned or overflowing range are not.

use std::ffi::c_int;
use std::ops::Range;

use umlx5_uverbs::MemoryChange::{self, Protected, Unmapped};

use super::{SystemCall, int, program_break, shared_segment};
use crate::PAGE_SIZE;

/// Linux 6.13 and later.
const MADV_GUARD_INSTALL: c_int = 102;

/// The advice after which a page no longer holds what it held.
const DISCARDING: [c_int; 5] = [
    libc::MADV_DONTNEED,
    libc::MADV_DONTNEED_LOCKED,
    libc::MADV_FREE,
    libc::MADV_REMOVE,
    MADV_GUARD_INSTALL,
];

/// Reports each run of pages that `call` affects. None is empty.
pub(super) fn for_each(call: &SystemCall, mut report: impl FnMut(Range<usize>, MemoryChange)) {
    let mut report = |pages: Option<Range<usize>>, change| {
        if let Some(pages) = pages.filter(|pages| !pages.is_empty()) {
            report(pages, change);
        }
    };
    let has = |register, flags| int(register) & flags == flags;
    match (call.number, call.args) {
        (libc::SYS_munmap, [start, len, ..]) => report(pages(start, len), Unmapped),
        (libc::SYS_mmap, [start, len, _, flags, ..])
            if has(flags, libc::MAP_FIXED) && !has(flags, libc::MAP_FIXED_NOREPLACE) =>
        {
            report(pages(start, len), Unmapped);
        }
        (libc::SYS_mremap, [start, old_len, new_len, flags, target, _]) if new_len > 0 => {
            report(left_by_mremap(start, old_len, new_len, int(flags)), Unmapped);
            if has(flags, libc::MREMAP_FIXED | libc::MREMAP_MAYMOVE) {
                report(pages(target, new_len), Unmapped);
            }
        }
        (libc::SYS_madvise, [start, len, advice, ..]) if DISCARDING.contains(&int(advice)) => {
            report(pages(start, len), Unmapped);
        }
        (libc::SYS_mprotect | libc::SYS_pkey_mprotect, [start, len, access, ..])
            if !has(access, libc::PROT_READ | libc::PROT_WRITE) =>
        {
            report(pages(start, len), Protected);
        }
        // A break of 0 only asks where the break is.
        (libc::SYS_brk, [end, ..]) if end != 0 => {
            report(left_by_brk(program_break(), end), Unmapped)
        }
        (libc::SYS_shmdt, [start, ..]) => {
            shared_segment::for_each_piece(start, |piece| report(Some(piece), Unmapped));
        }
        (libc::SYS_shmat, [id, start, flags, ..]) if has(flags, libc::SHM_REMAP) && start != 0 => {
            let start = if has(flags, libc::SHM_RND) { start - start % PAGE_SIZE } else { start };
            report(shared_segment::size(int(id)).and_then(|len| pages(start, len)), Unmapped);
        }
        _ => {}
    }
}

/// `None` if the kernel will refuse the range.
pub(super) fn pages(start: usize, len: usize) -> Option<Range<usize>> {
    let end = start.checked_add(len)?.checked_next_multiple_of(PAGE_SIZE)?;
    start.is_multiple_of(PAGE_SIZE).then_some(start..end)
}

fn left_by_mremap(
    start: usize,
    old_len: usize,
    new_len: usize,
    flags: c_int,
) -> Option<Range<usize>> {
    let (old, kept) = (pages(start, old_len)?, pages(start, new_len)?);
    let must_move = flags & (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) != 0;
    let moves = flags & libc::MREMAP_MAYMOVE != 0 && (must_move || kept.end > old.end);
    Some(if moves { old } else { kept.end..old.end })
}

fn left_by_brk(old_end: usize, new_end: usize) -> Option<Range<usize>> {
    Some(new_end.checked_next_multiple_of(PAGE_SIZE)?..old_end.next_multiple_of(PAGE_SIZE))
}

#[cfg(test)]
mod tests {
    use std::ffi::c_long;

    use libc::{SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap};

    use super::*;

    /// The start and end of each run.
    fn affected(number: c_long, given: &[usize]) -> Vec<(usize, usize)> {
        let mut call = SystemCall { number, args: [0; 6] };
        call.args[..given.len()].copy_from_slice(given);
        let mut runs = Vec::new();
        for_each(&call, |pages, change| {
            assert_eq!(matches!(change, Protected), number == SYS_mprotect);
            runs.push((pages.start, pages.end));
        });
        runs
    }

    fn arg(value: c_int) -> usize {
        value.try_into().unwrap()
    }

    #[test]
    fn munmap_takes_whole_pages_unless_the_range_is_bad() {
        assert_eq!(affected(SYS_munmap, &[0x1000, 0x1001]), [(0x1000, 0x3000)]);
        assert_eq!(affected(SYS_munmap, &[0x1001, 0x1000]), []);
        assert_eq!(affected(SYS_munmap, &[0x1000, 0]), []);
        assert_eq!(affected(SYS_munmap, &[0x1000, usize::MAX - 0x1000]), []);
    }

    #[test]
    fn mmap_replaces_only_when_fixed() {
        let with = |flags| affected(SYS_mmap, &[0x1000, 0x1000, 0, arg(flags)]);
        assert_eq!(with(libc::MAP_FIXED), [(0x1000, 0x2000)]);
        assert_eq!(with(libc::MAP_PRIVATE), []);
        assert_eq!(with(libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE), []);
    }

    #[test]
    fn mremap_takes_the_tail_or_all_that_moves() {
        let to = |len, flags| affected(SYS_mremap, &[0x1000, 0x3000, len, arg(flags), 0x9000]);
        assert_eq!(to(0x1000, libc::MREMAP_MAYMOVE), [(0x2000, 0x4000)]);
        assert_eq!(to(0x2fff, libc::MREMAP_MAYMOVE), []);
        assert_eq!(to(0x5000, 0), []);
        assert_eq!(to(0x5000, libc::MREMAP_MAYMOVE), [(0x1000, 0x4000)]);
        assert_eq!(to(0x3000, libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP), [(0x1000, 0x4000)]);
        assert_eq!(
            to(0x1000, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED),
            [(0x1000, 0x4000), (0x9000, 0xa000)]
        );
    }

    #[test]
    fn harmless_advice_and_full_access_take_nothing() {
        let call = |number, third| affected(number, &[0x1000, 0x1000, arg(third)]);
        assert_eq!(call(SYS_madvise, libc::MADV_DONTNEED), [(0x1000, 0x2000)]);
        assert_eq!(call(SYS_madvise, libc::MADV_DONTFORK), []);
        assert_eq!(call(SYS_mprotect, libc::PROT_READ), [(0x1000, 0x2000)]);
        assert_eq!(call(SYS_mprotect, libc::PROT_READ | libc::PROT_WRITE), []);
    }

    #[test]
    fn brk_keeps_the_page_that_holds_the_new_break() {
        assert_eq!(left_by_brk(0x5800, 0x2800), Some(0x3000..0x6000));
        assert!(left_by_brk(0x5800, 0x9000).unwrap().is_empty());
    }
}
