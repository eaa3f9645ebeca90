//! The allocator for all Rust code in this library. It calls nothing in libc.
//!
//! Unmaps are announced from inside glibc's `malloc`, with an arena locked, and the announcement
//! waits for the card's lock. If the holder of that lock used `malloc` too, both would wait for
//! ever.
//!
//! Small blocks come from one free list for each power of two, and are kept for reuse. Large ones
//! are mappings of their own, committed as they are touched. Blocks carry no header and the lists
//! no totals, so a list caught mid-update by `fork` can simply be forgotten.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;

use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

use crate::PAGE_SIZE;
use crate::lock::Lock;

const SMALLEST_BLOCK: usize = 16;
const CLASS_COUNT: usize = 13;
/// How much a size class maps at a time.
const SLAB_SIZE: usize = 4 * block_size(CLASS_COUNT - 1);

#[global_allocator]
static HEAP: Heap = Heap::new();

/// # Safety
///
/// The caller is the only thread, in the child of a `fork`.
pub(crate) unsafe fn recover_after_fork() {
    for class in &HEAP.classes {
        // SAFETY: the caller's promise.
        unsafe { class.recover(SizeClass::EMPTY) };
    }
}

const fn block_size(class: usize) -> usize {
    SMALLEST_BLOCK << class
}

/// `None` for a block that gets a mapping of its own.
fn class_of(layout: Layout) -> Option<usize> {
    let size = layout.size().max(layout.align()).max(SMALLEST_BLOCK);
    let class = (size.next_power_of_two() / SMALLEST_BLOCK).trailing_zeros() as usize;
    (class < CLASS_COUNT && layout.align() <= PAGE_SIZE).then_some(class)
}

struct SizeClass {
    /// Freed blocks, each holding the address of the next.
    freed: *mut u8,
    /// The part of the newest slab that was never handed out, and so is still zero.
    untouched: *mut u8,
    untouched_len: usize,
}

// SAFETY: the pointers are to memory that the class owns.
unsafe impl Send for SizeClass {}

impl SizeClass {
    const EMPTY: Self =
        Self { freed: ptr::null_mut(), untouched: ptr::null_mut(), untouched_len: 0 };

    /// A block, or null, and whether it has been used before.
    fn take(&mut self, size: usize) -> (*mut u8, bool) {
        if !self.freed.is_null() {
            let block = self.freed;
            // SAFETY: `give_back` stored the link there.
            self.freed = unsafe { block.cast::<*mut u8>().read() };
            return (block, true);
        }
        if self.untouched_len == 0 {
            self.untouched = map(SLAB_SIZE, PAGE_SIZE);
            if self.untouched.is_null() {
                return (ptr::null_mut(), false);
            }
            self.untouched_len = SLAB_SIZE;
        }
        let block = self.untouched;
        self.untouched = block.wrapping_add(size);
        self.untouched_len -= size;
        (block, false)
    }

    /// # Safety
    ///
    /// `block` is of this class's size, and no longer in use.
    unsafe fn give_back(&mut self, block: *mut u8) {
        // SAFETY: the block is ours again, and has the room and alignment for a pointer.
        unsafe { block.cast::<*mut u8>().write(self.freed) };
        self.freed = block;
    }
}

/// Zero pages at a multiple of `align`, or null.
fn map(size: usize, align: usize) -> *mut u8 {
    let size = size.next_multiple_of(PAGE_SIZE);
    let slack = align.saturating_sub(PAGE_SIZE);
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel picks an unused address, and only the slack around the block is unmapped.
    unsafe {
        let Ok(start) =
            mm::mmap_anonymous(ptr::null_mut(), size + slack, access, MapFlags::PRIVATE)
        else {
            return ptr::null_mut();
        };
        let lead = start.addr().next_multiple_of(align) - start.addr();
        let block = start.cast::<u8>().add(lead);
        unmap(start.cast(), lead);
        unmap(block.add(size), slack - lead);
        block
    }
}

/// # Safety
///
/// The pages came from [`map`] and are no longer in use.
unsafe fn unmap(start: *mut u8, len: usize) {
    if len > 0 {
        // SAFETY: the caller's promise. At the limit on mappings it fails, and the pages leak.
        let _ = unsafe { mm::munmap(start.cast(), len) };
    }
}

struct Heap {
    classes: [Lock<SizeClass>; CLASS_COUNT],
}

impl Heap {
    const fn new() -> Self {
        Self { classes: [const { Lock::new(SizeClass::EMPTY) }; CLASS_COUNT] }
    }

    /// A block, or null, and whether it has been used before.
    fn take(&self, layout: Layout) -> (*mut u8, bool) {
        match class_of(layout) {
            Some(class) => self.classes[class].with(|blocks| blocks.take(block_size(class))),
            None => (map(layout.size(), layout.align()), false),
        }
    }
}

// SAFETY: a block is handed out once until it is freed. Slabs start on a page, so a small block is
// aligned to its size or to a page, whichever is less; `class_of` makes that enough.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.take(layout).0
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let (block, used_before) = self.take(layout);
        if used_before {
            // SAFETY: the block is ours and at least this long.
            unsafe { block.write_bytes(0, layout.size()) };
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block was allocated with this layout, so in the same way.
        unsafe {
            match class_of(layout) {
                Some(class) => self.classes[class].with(|blocks| blocks.give_back(block)),
                None => unmap(block, layout.size()),
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, old: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller promises a valid new layout, and a block allocated with the old one.
        unsafe {
            let new = Layout::from_size_align_unchecked(new_size, old.align());
            match (class_of(old), class_of(new)) {
                (Some(from), Some(to)) if from == to => block,
                (None, None) if old.align() <= PAGE_SIZE => {
                    mm::mremap(block.cast(), old.size(), new_size, MremapFlags::MAYMOVE)
                        .map_or(ptr::null_mut(), <*mut _>::cast)
                }
                _ => {
                    let moved = self.alloc(new);
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, old.size().min(new_size));
                        self.dealloc(block, old);
                    }
                    moved
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{slice, thread};

    use super::*;

    #[test]
    fn blocks_are_aligned_and_zeroed_even_when_reused() {
        let heap = Heap::new();
        for size in [1, 16, 17, 4096, 65536, 65537, 1 << 20] {
            for align in [1, 64, 4096, 8192, 1 << 21] {
                let layout = Layout::from_size_align(size, align).unwrap();
                for _ in 0..2 {
                    // SAFETY: the block is used within its layout, then freed.
                    unsafe {
                        let block = heap.alloc_zeroed(layout);
                        assert!(block.addr().is_multiple_of(align), "{layout:?}");
                        assert_eq!(slice::from_raw_parts(block, size), vec![0; size]);
                        block.write_bytes(0xff, size);
                        heap.dealloc(block, layout);
                    }
                }
            }
        }
    }

    #[test]
    fn contents_survive_growing_and_shrinking_across_classes() {
        let mut numbers = Vec::new();
        (0..300_000_u32).for_each(|number| numbers.push(number));
        for len in [300_000, 100_000, 1000, 3] {
            numbers.truncate(len as usize);
            numbers.shrink_to_fit();
            assert!(numbers.iter().copied().eq(0..len));
        }
    }

    #[test]
    fn threads_never_share_a_block() {
        thread::scope(|scope| {
            for id in 0..4_u8 {
                scope.spawn(move || {
                    for _ in 0..50 {
                        let blocks: Vec<_> = (0..1000).map(|_| Box::new([id; 48])).collect();
                        assert!(blocks.iter().all(|block| **block == [id; 48]));
                    }
                });
            }
        });
    }
}
