//! Completion queues: their context, their entries (CQEs) and their doorbell record.

use crate::Qpn;
use crate::wqe::Opcode;

/// In a CQ's doorbell record: where software keeps its 24-bit consumer counter.
pub const CONSUMER_RECORD: usize = 0;
/// The bits that the consumer counter keeps.
pub const COUNTER_MASK: u32 = 0xff_ffff;

codes! {
    /// What a CQE reports.
    CqeKind(u8) = "MLX5_CQE_" {
        REQUEST = 0 in "REQ",
        WRITE_IMMEDIATE = 1 in "RESP_WR_IMM",
        SEND = 2 in "RESP_SEND",
        SEND_IMMEDIATE = 3 in "RESP_SEND_IMM",
        SEND_INVALIDATE = 4 in "RESP_SEND_INV",
        RESIZE = 5 in "RESIZE_CQ",
        SIGNATURE_ERROR = 12 in "SIG_ERR",
        REQUEST_ERROR = 13 in "REQ_ERR",
        RECEIVE_ERROR = 14 in "RESP_ERR",
        INVALID = 15,
    }

    /// Why a work request failed.
    Syndrome(u8) = "MLX5_CQE_SYNDROME_" {
        LOCAL_LENGTH = 0x01 in "LOCAL_LENGTH_ERR",
        LOCAL_OPERATION = 0x02 in "LOCAL_QP_OP_ERR",
        LOCAL_PROTECTION = 0x04 in "LOCAL_PROT_ERR",
        FLUSHED = 0x05 in "WR_FLUSH_ERR",
        BIND = 0x06 in "MW_BIND_ERR",
        REMOTE_INVALID_REQUEST = 0x12 in "REMOTE_INVAL_REQ_ERR",
        REMOTE_ACCESS = 0x13 in "REMOTE_ACCESS_ERR",
        REMOTE_OPERATION = 0x14 in "REMOTE_OP_ERR",
        RETRY_EXCEEDED = 0x15 in "TRANSPORT_RETRY_EXC_ERR",
        RNR_RETRY_EXCEEDED = 0x16 in "RNR_RETRY_EXC_ERR",
    }
}

layout! {
    /// A completion queue's context.
    CqContext[64] = "mlx5_ifc_cqc_bits" {
        /// A reserved bit on a real card, which timestamps every completion.
        timestamps: bool = 0x5, 1 in "reserved_at_4..reserved_at_4";
        /// Log2 of the entry size, less 6.
        entry_size: u8 = 0x8, 3 in "cqe_sz";
        /// Every completion is written over the first entry.
        collapsed: bool = 0xb, 1 in "cc";
        ignore_overrun: bool = 0xe, 1 in "oi";
        compression: bool = 0x11, 1 in "cqe_comp_en";
        /// Where the ring starts in its first page, in 64ths of the page.
        page_offset: usize = 0x54, 6;
        log_size: u8 = 0x63, 5 in "log_cq_size";
        uar_page: u32 = 0x68, 24;
        /// An event waits for this many microseconds, or for `max_count` completions.
        period: u16 = 0x84, 12 in "cq_period";
        max_count: u16 = 0x90, 16 in "cq_max_count";
        event_queue: u32 = 0xa0, 32 in "c_eqn_or_apu_element";
        /// Log2 of the page size, less 12.
        log_page_size: u8 = 0xc3, 5;
        consumed: u32 = 0x148, 24 in "consumer_counter";
        produced: u32 = 0x168, 24 in "producer_counter";
        record_address: usize = 0x1c0, 64 in "dbr_addr";
    }

    /// A completion.
    Cqe[64] = "mlx5_cqe64" {
        source_lid: u16 = 176, 16 in "slid";
        /// A global route header lies at the start of the buffer.
        global: bool = 194, 1 in "flags_rqpn";
        service_level: u8 = 196, 4 in "flags_rqpn";
        /// Only on Ethernet: one if that header is of IPv6, and two if it is of IPv4.
        ip_kind: u8 = 198, 2 in "flags_rqpn";
        source_qpn: Qpn = 200, 24 in "flags_rqpn";
        /// What the queue pair's context says, so that software finds its object.
        user_index: u32 = 264, 24 in "srqn_uidx";
        /// Immediate data, or the key that was invalidated.
        immediate: u32 = 288, 32 in "imm_inval_pkey";
        length: usize = 352, 32 in "byte_cnt";
        /// In cycles of the card's clock. An error has none.
        timestamp: u64 = 384, 64;
        /// Only in an error.
        syndrome: Syndrome = 440, 8 in "mlx5_err_cqe.syndrome";
        /// Only for a send WQE.
        opcode: Opcode = 448, 8 in "sop_drop_qpn";
        qpn: Qpn = 456, 24 in "sop_drop_qpn";
        wqe_counter: u16 = 480, 16;
        kind: CqeKind = 504, 4 in "op_own";
        /// [`SCATTER_32`](crate::qp::SCATTER_32) if the data takes the place of the first 32 bytes, or
        /// [`SCATTER_64`](crate::qp::SCATTER_64) if it lies in the 64 bytes before.
        scattered: u8 = 508, 2 in "op_own";
        /// Flips with each lap of the ring.
        owner: bool = 511, 1 in "op_own";
    }
}
