//! Memory keys: their context and the entries of their translation tables.

use crate::{Mkey, Pdn, Qpn};

/// Tables are sized and addressed in units of 16 bytes.
pub const OCTOWORD: usize = 16;
/// The size of one page address (MTT) in a table.
pub const MTT_SIZE: usize = 8;
/// A UMR loads a multiple of this many bytes, from memory aligned likewise.
pub const TABLE_ALIGN: usize = 64;
/// In an MTT: the page may be read. Without it, reading is a page fault.
pub const MTT_READ: u64 = 1;
/// In an MTT: the page may be written. Without it, writing is a page fault.
pub const MTT_WRITE: u64 = 2;
/// The most bytes that one KLM can name.
pub const MAX_KLM_BYTES: usize = 1 << 31;
/// Stands where a KLM has its key, to mark a table as a [`RepeatBlock`].
pub const REPEAT_BLOCK_OP: u32 = 0x400;

bitflags::bitflags! {
    /// What a key lets the card do with its memory.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Rights: u8 {
        /// Gather for a request posted here.
        const LOCAL_READ = 1;
        /// Scatter a received message or a read's response.
        const LOCAL_WRITE = 2;
        /// Answer a peer's read.
        const REMOTE_READ = 4;
        /// Land a peer's write.
        const REMOTE_WRITE = 8;
        /// Carry out a peer's atomic operation.
        const ATOMIC = 16;
    }
}

impl MkeyContext {
    /// Makes the key one of device memory: `start` is an address there, and I/O addresses count from zero.
    #[must_use]
    pub fn in_device_memory(self) -> Self {
        self.with_access_mode_high(1).with_access_mode(AccessMode::MTT)
    }

    /// Whether it is.
    pub fn is_in_device_memory(&self) -> bool {
        *self == self.in_device_memory()
    }
}

impl Rights {
    pub(crate) fn remote(read: bool, write: bool, atomic: bool) -> Self {
        let rights =
            [(read, Self::REMOTE_READ), (write, Self::REMOTE_WRITE), (atomic, Self::ATOMIC)];
        rights.into_iter().filter_map(|(granted, right)| granted.then_some(right)).collect()
    }

    /// Whether any of these rights changes memory.
    pub fn writes(self) -> bool {
        self.intersects(Self::LOCAL_WRITE | Self::REMOTE_WRITE | Self::ATOMIC)
    }
}

field_as!(Rights, u8, Self::from_bits_retain, |rights: Self| rights.bits());

codes! {
    /// What a key's table holds: nothing (`PA`), pages (`MTT`), or pieces of other keys.
    AccessMode(u8) = "MLX5_MKC_ACCESS_MODE_" {
        PA = 0,
        MTT = 1,
        KLM = 2 in "KLMS",
        KSM = 3,
    }
}

layout! {
    /// A key's context, in `CREATE_MKEY` and in a UMR.
    MkeyContext[64] = "mlx5_ifc_mkc_bits" {
        /// A free key grants nothing.
        free: bool = 0x1, 1;
        access_mode_high: u8 = 0x3, 3 in "access_mode_4_2";
        umr_enabled: bool = 0x10, 1 in "umr_en";
        rights: Rights = 0x11, 5 in "a..lr";
        access_mode: AccessMode = 0x16, 2 in "access_mode_1_0";
        /// The only queue pair that may use the key, or [`Qpn::ANY`].
        qpn: Qpn = 0x20, 24;
        tag: u8 = 0x38, 8 in "mkey_7_0";
        /// The key covers the whole address space, whatever `length` says.
        length64: bool = 0x60, 1;
        signature_enabled: bool = 0x61, 1 in "bsf_en";
        /// The lowest bit of one more than the signature errors that software has seen. The key
        /// reports another only while that is right.
        signature_errors: bool = 0x65, 1 in "expected_sigerr_count";
        /// A peer may invalidate the key with a send.
        remote_invalidate: bool = 0x67, 1 in "en_rinval";
        pd: Pdn = 0x68, 24;
        start: usize = 0x80, 64 in "start_addr";
        length: usize = 0xc0, 64 in "len";
        /// The room for a `Bsf`.
        bsf_octowords: usize = 0x100, 32 in "bsf_octword_size";
        /// How large a table the key can hold.
        table_octowords: usize = 0x1a0, 32 in "translations_octword_size";
        /// Linux 6.12 widened this to six bits, which pages of 4 GiB and up need.
        page_shift: u8 = 0x1da, 6 in "relaxed_ordering_read..log_page_size";
    }

    /// A piece of another key, in a KLM or KSM table.
    Klm[16] = "mlx5_wqe_umr_klm_seg" {
        /// A KSM ignores it: every piece has the key's page size.
        length: usize = 0, 32 in "byte_count";
        key: Mkey = 32, 32 in "mkey";
        address: usize = 64, 64;
    }

    /// The head of an interleaved table. Its `entries` take turns, `repeats` times over.
    RepeatBlock[16] = "mlx5_wqe_umr_repeat_block_seg" {
        /// The bytes in one turn of all entries.
        length: usize = 0, 32 in "byte_count";
        op: u32 = 32, 32;
        repeats: usize = 64, 32 in "repeat_count";
        entries: usize = 112, 16 in "num_ent";
    }

    /// One entry of an interleaved table.
    RepeatEntry[16] = "mlx5_wqe_umr_repeat_ent_seg" {
        /// How far `address` advances with each turn.
        stride: usize = 0, 16;
        length: usize = 16, 16 in "byte_count";
        key: Mkey = 32, 32 in "memkey";
        address: usize = 64, 64 in "va";
    }
}
