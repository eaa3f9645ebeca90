//! Shared receive queues (SRQs). Their WQEs form a linked list, so that they can complete out of order.

use crate::wqe::SEGMENT;
use crate::{Cqn, Pdn};

layout! {
    /// A shared receive queue's context. One outside an XRC domain has no `xrcd`, `cq` or `user_index`.
    SrqContext[64] = "mlx5_ifc_xrc_srqc_bits" {
        log_size: u8 = 0x4, 4 in "log_xrc_srq_size";
        wqe_signature: bool = 0x20, 1 in "wq_signature";
        /// Log2 of the segments in a WQE, its [`NextSegment`] included.
        log_stride: u8 = 0x25, 3 in "log_rq_stride";
        xrcd: u32 = 0x28, 24;
        /// Where the ring starts in its first page, in 64ths of the page.
        page_offset: usize = 0x40, 6;
        cq: Cqn = 0x48, 24 in "cqn";
        /// Log2 of the page size, less 12.
        log_page_size: u8 = 0x82, 6;
        user_index: u32 = 0x88, 24;
        pd: Pdn = 0xc8, 24;
        /// An event is due once fewer WQEs than this are left. Zero asks for none.
        limit: u16 = 0xe0, 16 in "lwm";
        /// The doorbell record starts with the 16-bit count of WQEs posted.
        record_address: usize = 0x140, 64 in "db_record_addr_h..reserved_at_17e";
    }

    /// The first segment of a WQE. Data segments follow.
    NextSegment[16] = "mlx5_wqe_srq_next_seg" {
        next: u16 = 16, 16 in "next_wqe_index";
    }
}

impl SrqContext {
    /// The size of one WQE.
    pub fn stride(&self) -> usize {
        SEGMENT << self.log_stride()
    }

    /// The size of the ring.
    pub fn ring_bytes(&self) -> usize {
        self.stride() << self.log_size()
    }
}
