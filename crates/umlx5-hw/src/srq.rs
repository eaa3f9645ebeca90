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

    /// The context of a receive pool (RMP), which is how newer firmware has a shared receive queue.
    PoolContext[240] = "mlx5_ifc_rmpc_bits" {
        state: u8 = 0x8, 4;
        /// The WQEs of a cyclic pool have no [`NextSegment`].
        headless: bool = 0x20, 1 in "basic_cyclic_rcv_wqe";
        /// Zero for a linked list, and one for WQEs that are taken in the order of the ring.
        order: u8 = 0x180, 4 in "wq.wq_type";
        wqe_signature: bool = 0x184, 1 in "wq.wq_signature";
        limit: u16 = 0x1b0, 16 in "wq.lwm";
        pd: Pdn = 0x1c8, 24 in "wq.pd";
        /// Log2 of the bytes in a WQE.
        log_stride: u8 = 0x28c, 4 in "wq.log_wq_stride";
        log_size: u8 = 0x29b, 5 in "wq.log_wq_sz";
    }

    /// The first segment of a WQE. Data segments follow.
    NextSegment[16] = "mlx5_wqe_srq_next_seg" {
        next: u16 = 16, 16 in "next_wqe_index";
    }
}

impl PoolContext {
    /// The `state` of a pool that works.
    pub const READY: u8 = 1;
    /// The `log_stride` of a single segment.
    pub const LOG_SEGMENT: u8 = 4;
}

impl From<SrqContext> for PoolContext {
    fn from(queue: SrqContext) -> Self {
        let pool = Self::new().with_state(Self::READY).with_pd(queue.pd());
        let pool = pool.with_log_stride(queue.log_stride() + Self::LOG_SEGMENT);
        pool.with_log_size(queue.log_size()).with_limit(queue.limit())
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
