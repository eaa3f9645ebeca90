//! Queue pairs: their context, their states and their doorbell record.

use crate::command::Command;
use crate::mkey::Rights;
use crate::wqe::{BLOCK, SEGMENT};
use crate::{Cqn, Pdn, Qpn};

/// In a queue pair's doorbell record: the 16-bit count of receive WQEs posted.
pub const RECEIVE_RECORD: usize = 0;
/// In a queue pair's doorbell record: the 16-bit count of send blocks posted.
pub const SEND_RECORD: usize = 4;
/// The size of a doorbell record, for queue pairs and CQs alike.
pub const RECORD_SIZE: usize = 8;
/// The most bytes in one packet on the wire, and so in a datagram.
pub const MTU: usize = 4096;
/// The `rnr_retry` that never gives up.
pub const RNR_RETRY_FOREVER: u8 = 7;

/// In `scatter_receives`, and in both halves of `scatter_replies`: up to 32 bytes go into the CQE.
pub const SCATTER_32: u8 = 1;
/// The same for up to 64 bytes, which needs entries of 128.
pub const SCATTER_64: u8 = 2;

codes! {
    /// A queue pair's state.
    QpState(u8) = "MLX5_QP_STATE_" {
        RESET = 0 in "RST",
        INIT = 1,
        READY_TO_RECEIVE = 2 in "RTR",
        READY_TO_SEND = 3 in "RTS",
        SEND_ERROR = 4 in "SQER",
        DRAINED = 5 in "SQD",
        ERROR = 6 in "ERR",
        DRAINING = 7 in "SQ_DRAINING",
    }

    /// A queue pair's transport. One of `REG_UMR` has none: it rewrites the keys of any domain.
    Service(u8) = "MLX5_QP_ST_" {
        RC = 0,
        UC = 1,
        UD = 2,
        XRC = 3,
        DCI = 5,
        DCT = 6,
        QP1 = 8,
        REG_UMR = 0xc,
    }

    /// Where a queue pair's receive WQEs come from.
    ReceiveKind(u8) = "MLX5_" {
        OWN = 0 in "NON_ZERO_RQ",
        SHARED = 1 in "SRQ_RQ",
        NONE = 3 in "ZERO_LEN_RQ",
    }
}

flags! {
    /// The optional fields that a state change sets.
    Optional(u32) = "MLX5_QP_OPTPAR_" {
        REMOTE_READ = 1 in "RRE",
        REMOTE_ATOMIC = 2 in "RAE",
        REMOTE_WRITE = 3 in "RWE",
        PKEY_INDEX = 4,
        QKEY = 5 in "Q_KEY",
        MIN_RNR_TIMER = 6 in "RNR_TIMEOUT",
        PATH = 7 in "PRIMARY_ADDR_PATH",
        READS_SENT = 8 in "SRA_MAX",
        READS_ANSWERED = 9 in "RRA_MAX",
        DRAINS_ON_BAD_SIGNATURE = 11 in "DRAIN_SIGERR",
        RETRY_COUNT = 12,
        RNR_RETRY = 13,
        ACK_TIMEOUT = 14,
        PORT = 16 in "PRI_PORT",
    }
}

impl Service {
    /// Whether each request says where it goes.
    pub fn is_addressed_by_request(self) -> bool {
        self.is_datagram() || self == Self::DCI
    }

    /// Whether its messages are single packets that nobody answers.
    #[inline]
    pub fn is_datagram(self) -> bool {
        matches!(self, Self::UD | Self::QP1)
    }

    /// Whether requests are acknowledged, and sent again if need be.
    #[inline]
    pub fn is_reliable(self) -> bool {
        !self.is_datagram() && self != Self::UC
    }
}

impl QpState {
    /// The command that takes a queue pair from this state to `next`, if one does.
    pub fn command_to(self, next: Self) -> Option<Command> {
        Some(match (self, next) {
            (_, Self::RESET) => Command::TO_RESET_QP,
            (Self::RESET, Self::INIT) => Command::RST2INIT_QP,
            (Self::RESET, _) => return None,
            (_, Self::ERROR) => Command::TO_ERROR_QP,
            (Self::INIT, Self::INIT) => Command::INIT2INIT_QP,
            (Self::INIT, Self::READY_TO_RECEIVE) => Command::INIT2RTR_QP,
            (Self::READY_TO_RECEIVE, Self::READY_TO_SEND) => Command::RTR2RTS_QP,
            (Self::READY_TO_SEND, Self::READY_TO_SEND) => Command::RTS2RTS_QP,
            (Self::READY_TO_SEND, Self::DRAINED) => Command::RTS2SQD_QP,
            (Self::DRAINED, Self::DRAINED) => Command::SQD2SQD_QP,
            (Self::DRAINED, Self::READY_TO_SEND) => Command::SQD2RTS_QP,
            (Self::SEND_ERROR, Self::READY_TO_SEND) => Command::SQERR2RTS_QP,
            _ => return None,
        })
    }
}

layout! {
    /// The way to a peer.
    AddressPath[44] = "mlx5_ifc_ads_bits" {
        pkey_index: u16 = 0x10, 16;
        /// Packets carry a global route header, to `remote_gid`.
        global: bool = 0x28, 1 in "grh";
        source_path_bits: u8 = 0x29, 7 in "mlid";
        remote_lid: u16 = 0x30, 16 in "rlid";
        /// A packet is lost after 4.096 µs × 2^this. Zero waits for ever.
        ack_timeout: u8 = 0x40, 5;
        source_gid_index: u8 = 0x48, 8 in "src_addr_index";
        hop_limit: u8 = 0x58, 8;
        traffic_class: u8 = 0x64, 8 in "tclass";
        flow_label: u32 = 0x6c, 20;
        remote_gid: [u8; 16] = 0x80, 128 in "rgid_rip";
        /// Only on Ethernet, as is `remote_mac`.
        udp_source_port: u16 = 0x110, 16 in "udp_sport";
        service_level: u8 = 0x124, 4 in "sl";
        port: u8 = 0x128, 8 in "vhca_port_num";
        remote_mac: [u8; 6] = 0x130, 48 in "rmac_47_32..rmac_31_0";
    }

    /// A queue pair's context.
    QpContext[232] = "mlx5_ifc_qpc_bits" {
        state: QpState = 0x0, 4;
        service: Service = 0x8, 8 in "st";
        /// Path migration state; 3 is "migrated".
        migration_state: u8 = 0x13, 2 in "pm_state";
        wqe_signature: bool = 0x20, 1 in "wq_signature";
        /// It does not receive the multicast datagrams that it sends.
        blocks_own_multicast: bool = 0x21, 1 in "block_lb_mc";
        /// A bad signature in one of its requests starts to drain the send queue.
        drains_on_bad_signature: bool = 0x25, 1 in "drain_sigerr";
        pd: Pdn = 0x28, 24;
        /// Log2 of the path MTU, less 7.
        mtu: u8 = 0x40, 3;
        log_max_message: u8 = 0x43, 5 in "log_msg_max";
        log_receive_size: u8 = 0x49, 4 in "log_rq_size";
        /// Log2 of the segments in a receive WQE.
        log_receive_stride: u8 = 0x4d, 3 in "log_rq_stride";
        no_send_queue: bool = 0x50, 1 in "no_sq";
        log_send_size: u8 = 0x51, 4 in "log_sq_size";
        /// One leaves the choice of clock to the card.
        timestamp_format: u8 = 0x58, 2 in "ts_format";
        /// Its requests may use the key that stands for all physical memory.
        reserved_key: bool = 0x5b, 1 in "rlky";
        uar_page: u32 = 0x68, 24;
        user_index: u32 = 0x88, 24;
        /// Log2 of the page size, less 12.
        log_page_size: u8 = 0xa3, 5;
        remote_qpn: Qpn = 0xa8, 24;
        path: AddressPath = 0xc0, 352 in "primary_address_path";
        log_ack_request_period: u8 = 0x380, 4 in "log_ack_req_freq";
        log_reads_sent: u8 = 0x388, 3 in "log_sra_max";
        retry_count: u8 = 0x38d, 3;
        rnr_retry: u8 = 0x390, 3;
        /// The queue pair may load page addresses into keys. Only the driver's own ever may.
        fast_registration: bool = 0x394, 1 in "fre";
        send_psn: u32 = 0x3c8, 24 in "next_send_psn";
        send_cq: Cqn = 0x3e8, 24 in "cqn_snd";
        log_reads_answered: u8 = 0x488, 3 in "log_rra_max";
        /// One for the atomic operations of the InfiniBand specification.
        atomic_mode: u8 = 0x48c, 4;
        remote_read: bool = 0x490, 1 in "rre";
        remote_write: bool = 0x491, 1 in "rwe";
        remote_atomic: bool = 0x492, 1 in "rae";
        /// Where the rings start in their first page, in 64ths of the page.
        page_offset: usize = 0x494, 6;
        min_rnr_timer: u8 = 0x4a3, 5 in "min_rnr_nak";
        receive_psn: u32 = 0x4a8, 24 in "next_rcv_psn";
        /// Only for the receiving end of an XRC connection.
        xrcd: u32 = 0x4c8, 24;
        receive_cq: Cqn = 0x4e8, 24 in "cqn_rcv";
        record_address: usize = 0x500, 64 in "dbr_addr";
        qkey: u32 = 0x540, 32 in "q_key";
        receive_kind: ReceiveKind = 0x565, 3 in "rq_type";
        srq: u32 = 0x568, 24 in "srqn_rmpn_xrqn";
        /// In the answer to a query: the next send block that the card will read.
        send_counter: u16 = 0x5a0, 16 in "hw_sq_wqebb_counter";
        /// Whether what a read or an atomic operation brings may go into its CQE.
        scatter_replies: u8 = 0x630, 8 in "cs_req";
        /// Whether a received message may.
        scatter_receives: u8 = 0x638, 8 in "cs_res";
        /// For dynamically connected transport.
        access_key: u64 = 0x640, 64 in "dc_access_key";
    }
}

impl QpContext {
    /// What the peer may do.
    pub fn remote_rights(&self) -> Rights {
        Rights::remote(self.remote_read(), self.remote_write(), self.remote_atomic())
    }

    /// Replaces [`Self::remote_rights`].
    #[must_use]
    pub fn with_remote_rights(self, rights: Rights) -> Self {
        self.with_remote_read(rights.contains(Rights::REMOTE_READ))
            .with_remote_write(rights.contains(Rights::REMOTE_WRITE))
            .with_remote_atomic(rights.contains(Rights::ATOMIC))
    }

    /// The size of one receive WQE.
    pub fn receive_stride(&self) -> usize {
        SEGMENT << self.log_receive_stride()
    }

    /// The size of the receive ring, which comes first in the queue pair's buffer.
    pub fn receive_ring_bytes(&self) -> usize {
        match self.receive_kind() {
            ReceiveKind::OWN => self.receive_stride() << self.log_receive_size(),
            _ => 0,
        }
    }

    /// The size of the send ring, which follows the receive ring.
    pub fn send_ring_bytes(&self) -> usize {
        if self.no_send_queue() { 0 } else { BLOCK << self.log_send_size() }
    }
}

/// The name that verbs has for it.
impl std::fmt::Display for QpState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::READY_TO_RECEIVE => f.write_str("RTR"),
            Self::READY_TO_SEND => f.write_str("RTS"),
            Self::SEND_ERROR => f.write_str("SQE"),
            Self::DRAINED | Self::DRAINING => f.write_str("SQD"),
            Self::ERROR => f.write_str("ERR"),
            other => write!(f, "{other:?}"),
        }
    }
}
