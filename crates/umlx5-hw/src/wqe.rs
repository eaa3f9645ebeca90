//! Work queue entries (WQEs).
//!
//! A send WQE is a control segment and further 16-byte segments, in whole 64-byte blocks that may
//! wrap around the ring. A receive WQE is a list of data segments.

use crate::caps::HcaCaps;
use crate::mkey::Rights;
use crate::{Mkey, Qpn};

/// The unit of a send queue and of its counters.
pub const BLOCK: usize = 64;
/// The unit of a WQE's size.
pub const SEGMENT: usize = 16;
/// The largest size that a control segment can state.
pub const MAX_SEGMENTS: usize = 63;
/// The size of the word before inline data.
pub const INLINE_HEADER: usize = 4;

/// The `op_mod` of the `MMO` that copies memory. Its segments name a status buffer, the source and the
/// target.
pub const MMO_COPY: u8 = 1;

codes! {
    /// What a send WQE asks for.
    Opcode(u8) = "MLX5_OPCODE_" {
        NOP = 0x00,
        SEND_INVALIDATE = 0x01 in "SEND_INVAL",
        WRITE = 0x08 in "RDMA_WRITE",
        WRITE_IMMEDIATE = 0x09 in "RDMA_WRITE_IMM",
        SEND = 0x0a,
        SEND_IMMEDIATE = 0x0b in "SEND_IMM",
        READ = 0x10 in "RDMA_READ",
        COMPARE_SWAP = 0x11 in "ATOMIC_CS",
        FETCH_ADD = 0x12 in "ATOMIC_FA",
        SET_PSV = 0x20,
        UMR = 0x25,
        MMO = 0x2f,
    }
}

impl Opcode {
    /// Whether a [`RemoteSegment`] follows the control segment.
    pub fn has_remote_segment(self) -> bool {
        matches!(self, Self::WRITE | Self::WRITE_IMMEDIATE) || self.fetches()
    }

    /// Whether an [`AtomicSegment`] follows the remote segment.
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::COMPARE_SWAP | Self::FETCH_ADD)
    }

    /// Whether data comes back, to land where the data segments say.
    pub fn fetches(self) -> bool {
        self == Self::READ || self.is_atomic()
    }

    /// Whether the request is a copy and nothing more.
    pub fn is_plain_copy(self) -> bool {
        matches!(self, Self::WRITE | Self::READ)
    }
}

flags! {
    /// Ordering and notification of a send WQE.
    SendFlags(u8) = "MLX5_WQE_CTRL_" {
        SOLICITED = 1,
        SIGNALLED = 3 in "CQ_UPDATE",
        /// Waits for earlier UMRs.
        SMALL_FENCE = 5 in "INITIATOR_SMALL_FENCE",
        /// Waits for earlier reads.
        FENCE = 7,
    }

    /// How a UMR carries its table, and what it expects of the key.
    UmrFlags(u8) = "MLX5_UMR_" {
        OFFSET = 4 in "TRANSLATION_OFFSET_EN",
        /// Fails unless the key is free.
        EXPECT_FREE = 5 in "CHECK_NOT_FREE",
        /// Fails if the key is free.
        EXPECT_LIVE = 6 in "CHECK_FREE",
        INLINE = 7,
        /// Fails if the key is bound to another queue pair. Only rdma-core has a name for it.
        CHECK_QPN = 3,
    }

    /// The fields of a key's context that a UMR replaces.
    UmrMask(u64) = "MLX5_MKEY_MASK_" {
        LENGTH = 0 in "LEN",
        PAGE_SIZE = 1,
        START = 6 in "START_ADDR",
        PD = 7,
        REMOTE_INVALIDATE = 8 in "EN_RINVAL",
        SIGNATURE_ERRORS = 9 in "EN_SIGERR",
        SIGNATURE = 12 in "BSF_EN",
        TAG = 13 in "KEY",
        QPN = 14,
        LOCAL_READ = 17 in "LR",
        LOCAL_WRITE = 18 in "LW",
        REMOTE_READ = 19 in "RR",
        REMOTE_WRITE = 20 in "RW",
        ATOMIC = 21 in "A",
        SMALL_FENCE = 23,
        FREE = 29,
    }
}

impl UmrMask {
    const RIGHTS_SHIFT: u32 = Self::LOCAL_READ.bits().trailing_zeros();

    /// The bits that select `rights`.
    pub fn of_rights(rights: Rights) -> Self {
        Self::from_bits_retain(u64::from(rights.bits()) << Self::RIGHTS_SHIFT)
    }

    /// The rights that this mask selects.
    pub fn rights(self) -> Rights {
        Rights::from_bits_truncate((self.bits() >> Self::RIGHTS_SHIFT).to_le_bytes()[0])
    }

    /// The bits of this mask that a card with `caps` refuses.
    pub fn forbidden_by(self, caps: &HcaCaps) -> Self {
        let mut allowed = Self::all();
        allowed.set(Self::PAGE_SIZE, !caps.umr_modify_entity_size_disabled());
        allowed.set(Self::ATOMIC, !caps.umr_modify_atomic_disabled());
        self.difference(allowed)
    }
}

layout! {
    /// The first segment of every send WQE.
    ControlSegment[16] = "mlx5_wqe_ctrl_seg" {
        /// Which operation an `MMO` is.
        op_mod: u8 = 0, 8 in "opmod_idx_opcode";
        /// The send queue's block counter at this WQE.
        index: u16 = 8, 16 in "opmod_idx_opcode";
        opcode: Opcode = 24, 8 in "opmod_idx_opcode";
        qpn: Qpn = 32, 24 in "qpn_ds";
        /// The size of the WQE, this segment included.
        segments: usize = 58, 6 in "qpn_ds";
        flags: SendFlags = 88, 8 in "fm_ce_se";
        /// Immediate data, or the key that the WQE invalidates or rewrites.
        immediate: u32 = 96, 32 in "imm";
    }

    /// Follows the control segment of a datagram, and says where it goes.
    AddressVector[48] = "mlx5_wqe_av" {
        qkey: u32 = 0, 32 in "key";
        /// For dynamically connected transport, in place of the Q_Key.
        access_key: u64 = 0, 64 in "key";
        /// Without this, only the first 16 bytes are there.
        extended: bool = 64, 1 in "dqp_dct";
        qpn: Qpn = 72, 24 in "dqp_dct";
        service_level: u8 = 100, 4 in "stat_rate_sl";
        remote_lid: u16 = 112, 16 in "rlid";
        remote_mac: [u8; 6] = 160, 48 in "rmac";
        traffic_class: u8 = 208, 8 in "tclass";
        hop_limit: u8 = 216, 8;
        /// The packet carries a [`Grh`], to `remote_gid`.
        global: bool = 225, 1 in "grh_gid_fl";
        source_gid_index: u8 = 228, 8 in "grh_gid_fl";
        flow_label: u32 = 236, 20 in "grh_gid_fl";
        remote_gid: [u8; 16] = 256, 128 in "rgid";
    }

    /// Follows the control segment of an XRC request.
    XrcSegment[16] = "" {
        /// The shared receive queue that it is for.
        srq: u32 = 8, 24;
    }

    /// A global route header. A datagram's receive buffer starts with room for one.
    Grh[40] = "ibv_grh" {
        version: u8 = 0, 4 in "version_tclass_flow";
        traffic_class: u8 = 4, 8 in "version_tclass_flow";
        flow_label: u32 = 12, 20 in "version_tclass_flow";
        /// The bytes of the packet that follow, up to the invariant CRC.
        payload_length: usize = 32, 16 in "paylen";
        next_header: u8 = 48, 8 in "next_hdr";
        hop_limit: u8 = 56, 8;
        source: [u8; 16] = 64, 128 in "sgid";
        destination: [u8; 16] = 192, 128 in "dgid";
    }

    /// Where a write or read goes.
    RemoteSegment[16] = "mlx5_wqe_raddr_seg" {
        address: usize = 0, 64 in "raddr";
        key: Mkey = 64, 32 in "rkey";
    }

    /// The operands of an atomic operation.
    AtomicSegment[16] = "mlx5_wqe_atomic_seg" {
        swap_or_add: u64 = 0, 64 in "swap_add";
        compare: u64 = 64, 64;
    }

    /// A piece of local memory, or the start of inline data.
    DataSegment[16] = "mlx5_wqe_data_seg" {
        /// `length` bytes of data take the place of `key` and what follows.
        inline: bool = 0, 1 in "byte_count";
        length: usize = 1, 31 in "byte_count";
        key: Mkey = 32, 32 in "lkey";
        address: usize = 64, 64 in "addr";
    }

    /// Follows the control segment of a UMR. A key context comes next, then the table or a
    /// [`DataSegment`] that points to it.
    UmrSegment[48] = "mlx5_wqe_umr_ctrl_seg" {
        flags: UmrFlags = 0, 8;
        table_octowords: usize = 32, 16 in "klm_octowords";
        offset_low: usize = 48, 16 in "translation_offset";
        /// The size of the `Bsf` that follows the table, unless an offset is given.
        bsf_octowords: usize = 48, 16 in "bsf_octowords";
        mask: UmrMask = 64, 64 in "mkey_mask";
        /// Needs `umr_extended_translation_offset`.
        offset_high: usize = 128, 32 in "rsvd1";
    }
}

impl Grh {
    /// The header of a datagram of `length` bytes (InfiniBand specification, 8.3).
    pub fn for_datagram(
        to: &AddressVector,
        source: [u8; 16],
        opcode: Opcode,
        length: usize,
    ) -> Self {
        const BASE_TRANSPORT_HEADER: u8 = 0x1b;
        // The base and datagram headers, any immediate data, and the CRC.
        let overhead = 12 + 8 + if opcode == Opcode::SEND_IMMEDIATE { 4 } else { 0 } + 4;
        Self::new()
            .with_version(6)
            .with_traffic_class(to.traffic_class())
            .with_flow_label(to.flow_label())
            .with_payload_length(overhead + length.next_multiple_of(4))
            .with_next_header(BASE_TRANSPORT_HEADER)
            .with_hop_limit(to.hop_limit())
            .with_source(source)
            .with_destination(to.remote_gid())
    }
}

impl UmrSegment {
    /// The octoword of the key's table at which loading starts.
    pub fn offset(&self) -> usize {
        match self.flags().contains(UmrFlags::OFFSET) {
            true => self.offset_high() << 16 | self.offset_low(),
            false => 0,
        }
    }

    /// Starts loading at octoword `offset` of the key's table.
    #[must_use]
    pub fn with_offset(self, offset: usize) -> Self {
        self.with_flags(self.flags() | UmrFlags::OFFSET)
            .with_offset_low(offset)
            .with_offset_high(offset >> 16)
    }
}

/// The blocks that a WQE of `segments` takes. Even a malformed one takes a block.
pub fn blocks(segments: usize) -> u16 {
    u16::try_from(segments.div_ceil(BLOCK / SEGMENT).max(1)).unwrap_or(u16::MAX)
}
