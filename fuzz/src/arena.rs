//! The memory that inputs may name. It has a fixed address, so that an input means the same in every run.

#![allow(unsafe_code)]

use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, MsyncFlags, ProtFlags};
use umlx5_hw::{Dma, PAGE_SIZE};

/// The card's largest page.
const HUGE_PAGE: usize = 2 << 20;
/// An odd multiple of that page, so that no larger one starts here.
pub(crate) const START: usize = (1 << 45) + HUGE_PAGE;
/// From here on lies what no confined address reaches, whatever the size of its page.
pub(crate) const APART: usize = START + HUGE_PAGE;
const LENGTH: usize = 2 * HUGE_PAGE;
/// Confined addresses, and lengths that go with them, are below this.
pub(crate) const WINDOW: usize = HUGE_PAGE / 2;

/// Moves any address but null into the arena, and keeps its low bits.
pub(crate) fn confine(address: usize) -> usize {
    if address == 0 { 0 } else { START + address % WINDOW }
}

/// Confines a table of big-endian addresses.
pub(crate) fn confine_table(table: &mut [u8]) {
    for entry in table.as_chunks_mut().0 {
        *entry = confine(usize::from_be_bytes(*entry)).to_be_bytes();
    }
}

/// Whether this process has memory at `address`.
pub(crate) fn is_mapped(address: usize) -> bool {
    let page = ptr::without_provenance_mut(address - address % PAGE_SIZE);
    // SAFETY: it only asks.
    (PAGE_SIZE..1 << 47).contains(&address)
        && unsafe { mm::msync(page, 1, MsyncFlags::ASYNC) }.is_ok()
}

pub(crate) struct Arena(Dma);

impl Arena {
    pub(crate) fn map() -> io::Result<Self> {
        let (rights, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE);
        // SAFETY: the mapping replaces none, and lasts as long as the view.
        unsafe {
            let start =
                mm::mmap_anonymous(ptr::without_provenance_mut(START), LENGTH, rights, flags)?;
            mm::madvise(start, LENGTH, Advice::LinuxNoHugepage).ok();
            Ok(Self(Dma::new(start.expose_provenance(), LENGTH)))
        }
    }

    /// Fills it with zeros.
    pub(crate) fn clear(&self) {
        let start = ptr::with_exposed_provenance_mut(START);
        // SAFETY: nothing holds a reference into it.
        unsafe { mm::madvise(start, LENGTH, Advice::LinuxDontNeed) }.expect("it is mapped");
    }

    /// What lies from `address` on.
    pub(crate) fn at(&self, address: usize) -> Dma {
        self.0.part(address - START, START + LENGTH - address)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: the cards that used it have been closed.
        unsafe { mm::munmap(ptr::with_exposed_provenance_mut(START), LENGTH) }
            .expect("it is mapped");
    }
}
