//! The writes that tell silicon to look at its queues. The software card finds the records by itself.
//!
//! The order is libmlx5's: the doorbell record, a store fence, one 64-bit store to the doorbell page,
//! and another fence, since the page may be write-combining. On x86-64 ordinary stores need no fence
//! among themselves, and neither does reading a completion.

#![allow(unsafe_code)]

use std::arch::x86_64::_mm_sfence;
use std::ptr;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex};

use umlx5_hw::cq::CONSUMER_RECORD;
use umlx5_hw::qp::SEND_RECORD;
use umlx5_hw::user::{ARM_REGISTER, ArmRecord};
use umlx5_hw::wqe::ControlSegment;
use umlx5_hw::{Cqn, Dma, Qpn};
use zerocopy::IntoBytes;

use crate::library::{self, Uar};
use crate::session::{Owned, Session};
use crate::{Error, lock};

/// The one page that serves every queue.
pub(crate) struct Page(Owned<Uar>);

/// A queue's doorbell record.
pub(crate) struct Record {
    memory: Dma,
    /// How many events a CQ has had. The lock also keeps a queue's doorbells in order.
    events: Mutex<u8>,
}

impl Record {
    pub(crate) fn new(memory: Dma) -> Self {
        Self { memory, events: Mutex::new(0) }
    }

    /// Silicon ignores a request to arm that does not count the last event.
    pub(crate) fn count_event(&self) {
        let mut events = lock(&self.events);
        *events = events.wrapping_add(1);
    }

    /// The start of a control segment, with no more than the queue and how far it is filled. That is
    /// all that UCX gives when a GPU rings.
    fn send_doorbell(&self, qpn: Qpn) -> [u8; 8] {
        let control = ControlSegment::new().with_index(self.memory.counter(SEND_RECORD));
        *control.with_qpn(qpn).as_bytes().first_chunk().expect("a segment has 16 bytes")
    }

    /// Writes the request to the record, and returns its doorbell.
    fn arm(&self, cqn: Cqn, events: u8, solicited_only: bool) -> [u8; 8] {
        let request = ArmRecord::new().with_consumed(self.memory.acquire(CONSUMER_RECORD));
        let request = request.with_sequence(events).with_solicited_only(solicited_only);
        let word = u32::from_be_bytes(zerocopy::transmute!(request));
        self.memory.publish(ArmRecord::OFFSET, word);
        (u64::from(word) << 32 | u64::from(cqn.0)).to_be_bytes()
    }
}

impl Page {
    /// An uncached page is all that doorbells need. Kernels before 5.7 have only the other kind.
    pub(crate) fn new(session: &Arc<Session>) -> Result<Self, Error> {
        let kinds = [library::MLX5DV_UAR_ALLOC_TYPE_NC, library::MLX5DV_UAR_ALLOC_TYPE_BF];
        // SAFETY: the context is open, and the page is freed once.
        let page = unsafe {
            let allocate = |kind| (session.library.mlx5dv_devx_alloc_uar)(session.context, kind);
            let made = kinds.into_iter().find_map(allocate);
            session
                .own("allocating a doorbell page", made, |it, raw| (it.mlx5dv_devx_free_uar)(raw))
        };
        page.map(Self)
    }

    fn fields(&self) -> &Uar {
        // SAFETY: it lives as long as `self`.
        unsafe { self.0.raw.fields() }
    }

    pub(crate) fn number(&self) -> u32 {
        self.fields().page_id
    }

    pub(crate) fn ring(&self, record: &Record, qpn: Qpn) {
        let _in_order = lock(&record.events);
        // SAFETY: it is the page's send register.
        unsafe { write_register(self.fields().reg_addr, record.send_doorbell(qpn)) }
    }

    pub(crate) fn arm(&self, record: &Record, cqn: Cqn, solicited_only: bool) {
        let events = lock(&record.events);
        let doorbell = record.arm(cqn, *events, solicited_only);
        // SAFETY: it is the page's register for arming.
        unsafe { write_register(self.fields().base_addr + ARM_REGISTER, doorbell) }
        // The caller polls next, and must not do so before the card can see the request.
        fence(Ordering::SeqCst);
    }
}

/// # Safety
/// `address` must be that of a 64-bit register in a mapped doorbell page.
unsafe fn write_register(address: usize, bytes: [u8; 8]) {
    // SAFETY: passed on to the caller. Every x86-64 has the fence.
    unsafe {
        _mm_sfence();
        ptr::with_exposed_provenance_mut::<u64>(address).write_volatile(u64::from_ne_bytes(bytes));
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No test on the software card can see these bytes. They are as `mlx5_arm_cq` of libmlx5 and
    /// `mlx5dv_set_ctrl_seg` lay them out.
    #[test]
    fn doorbells_have_the_formats_of_libmlx5() {
        let mut words = [0x0012_3456_u32.to_be(), 0xabcd_u32.to_be()];
        // SAFETY: the words outlive the record, and are not otherwise used.
        let record = Record::new(unsafe { Dma::new(words.as_mut_ptr().expose_provenance(), 8) });
        assert_eq!(record.send_doorbell(Qpn(0x01_0203)), [0, 0xab, 0xcd, 0, 1, 2, 3, 0]);
        assert_eq!(record.arm(Cqn(0x0708), 6, true), [0x21, 0x12, 0x34, 0x56, 0, 0, 7, 8]);
        assert_eq!(record.memory.acquire(ArmRecord::OFFSET), 0x2112_3456);
    }
}
