//! The memory of a queue: its ring, and its doorbell record.

#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::sync::Arc;

use umlx5_hw::qp::RECORD_SIZE;
use umlx5_hw::{Dma, PAGE_SHIFT, PAGE_SIZE, Pdn, Pinned};

use crate::firmware::Firmware;
use crate::{Error, Pin};

/// A ring starts at a multiple of this, which is a 64th of a page.
const RING_ALIGN: usize = PAGE_SIZE / 64;

/// Zeroed memory that Rust reaches only through [`Dma`].
pub(super) struct Allocation {
    address: usize,
    layout: Layout,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout, and every view of it held it alive.
        unsafe { alloc::dealloc(std::ptr::with_exposed_provenance_mut(self.address), self.layout) }
    }
}

/// Where a queue lives.
pub struct QueueMemory {
    ring: usize,
    record: usize,
    allocation: Option<Arc<Allocation>>,
}

/// The driver's own view of a queue's memory, which it keeps alive.
pub(super) struct View {
    pub(super) ring: Dma,
    pub(super) record: Dma,
    _allocation: Arc<Allocation>,
}

impl View {
    pub(super) fn part(&self, offset: usize, length: usize) -> Self {
        let (ring, record) = (self.ring.part(offset, length), self.record.part(0, RECORD_SIZE));
        Self { ring, record, _allocation: self._allocation.clone() }
    }
}

/// Queue memory as a mailbox describes it.
pub(super) struct Placement {
    pub(super) page_offset: usize,
    pub(super) record: usize,
    pub(super) pages: Vec<u8>,
    pub(super) by_handle: bool,
    /// What the queue must keep until it is destroyed.
    pub(super) keep: (Vec<Pin>, Option<Arc<Allocation>>),
}

impl QueueMemory {
    /// Memory that a library has laid out.
    ///
    /// # Safety
    /// If the queue is made, the ring and the record must be its alone until it is dropped.
    pub unsafe fn foreign(ring: usize, record: usize) -> Self {
        Self { ring, record, allocation: None }
    }

    /// Allocates a ring of `length` bytes from the start of a page, as a real card wants it from a
    /// process, and a record on a cache line of its own.
    pub(super) fn allocate(length: usize) -> (Self, View) {
        let length = length.next_multiple_of(RING_ALIGN);
        let layout =
            Layout::from_size_align(length + RING_ALIGN, PAGE_SIZE).expect("rings are small");
        // SAFETY: the size is not zero.
        let address = unsafe { alloc::alloc_zeroed(layout) }.expose_provenance();
        if address == 0 {
            alloc::handle_alloc_error(layout);
        }
        let allocation = Arc::new(Allocation { address, layout });
        // SAFETY: both lie in the allocation, which the view keeps.
        let (ring, record) =
            unsafe { (Dma::new(address, length), Dma::new(address + length, RECORD_SIZE)) };
        let memory =
            Self { ring: address, record: address + length, allocation: Some(allocation.clone()) };
        (memory, View { ring, record, _allocation: allocation })
    }

    /// Pins a ring of `length` bytes and the record.
    pub(super) fn place(
        self,
        firmware: &Firmware,
        pd: Pdn,
        length: usize,
    ) -> Result<Placement, Error> {
        if length != 0 && !self.ring.is_multiple_of(RING_ALIGN) {
            return Err(Error::Invalid { what: "the address of a ring", value: self.ring });
        }
        let pin = |(address, length)| Pin::unaccounted(&firmware.hca, pd, address, length, true);
        let parts = [(self.ring, length), (self.record, RECORD_SIZE)].into_iter();
        let pins: Vec<Pin> =
            parts.filter(|_| !firmware.host.unprivileged()).map(pin).collect::<Result<_, _>>()?;
        let pages = (self.ring >> PAGE_SHIFT)..(self.ring + length).div_ceil(PAGE_SIZE);
        Ok(Placement {
            page_offset: self.ring % PAGE_SIZE / RING_ALIGN,
            record: self.record,
            pages: pages.flat_map(|page| (page << PAGE_SHIFT).to_be_bytes()).collect(),
            by_handle: pins.iter().all(|pin| matches!(pin.whole().pinned, Pinned::Handle(_))),
            keep: (pins, self.allocation),
        })
    }
}
