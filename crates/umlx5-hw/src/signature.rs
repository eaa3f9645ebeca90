//! Signature keys, which add, check or strip a field after each block of their data.
//!
//! Memory and the wire are two domains, each with its own block size and kind of field. A [`Bsf`]
//! describes both, and a PSV for each holds what its first block starts from. No public header
//! declares these layouts, so it is the stock library that checks them.

use crate::command::Command;
use crate::cq::CqeKind;
use crate::{Mkey, Pdn};

/// The most PSVs that one command makes.
pub const MAX_PSVS: usize = 4;

layout! {
    /// A key's byte stream format. It follows the table in a UMR.
    Bsf[64] = "" {
        /// Two for this layout.
        size: u8 = 0, 2;
        /// The wire has the block size of memory, and `wire` is a mask of the bytes to copy.
        same_structure: bool = 3, 1;
        /// One bit for each byte of a field that is checked, the first byte's highest.
        check_mask: u8 = 8, 8;
        /// The code of the wire's block size, or zero if it has no fields.
        wire: u8 = 16, 8;
        /// The same for memory.
        memory: u8 = 24, 8;
        /// The bytes that it applies to. All ones stands for the whole key.
        covered: u32 = 32, 32;
        wire_format: BlockFormat = 64, 32;
        memory_format: BlockFormat = 96, 32;
        /// For signatures over a whole transfer.
        extension: [u8; 16] = 128, 128;
        wire_dif: Dif = 256, 128;
        memory_dif: Dif = 384, 128;
    }

    /// Which CRC a domain has, unless its [`Dif`] is valid.
    BlockFormat[4] = "" {
        /// 2 for CRC-32, 4 for CRC-32C, 5 for CRC-64.
        crc: u8 = 0, 4;
        /// One where every block has a CRC of its own data.
        coverage: u8 = 4, 3;
        /// The CRC starts from zero, not from all ones.
        zero_seed: bool = 7, 1;
        psv: u32 = 8, 24;
    }

    /// A domain's T10-DIF settings.
    Dif[16] = "" {
        valid: bool = 0, 1;
        application_tag: u16 = 16, 16;
        reference_tag: u32 = 32, 32;
        /// 1 for a CRC, 2 for an IP checksum.
        guard: u8 = 64, 8;
        /// Every block has a field.
        repeats: bool = 72, 1;
        /// The guard starts from all ones, not from zero.
        ones_seed: bool = 76, 1;
        /// The reference tag counts blocks.
        counts: bool = 105, 1;
        /// A block whose two tags are all ones is not checked.
        both_tags_escape: bool = 110, 1;
        /// Nor is one whose application tag is.
        application_tag_escapes: bool = 111, 1;
        /// The bits of the application tag that are checked.
        application_mask: u16 = 112, 16;
    }

    /// Follows the control segment of `SET_PSV`.
    PsvSegment[16] = "" {
        psv: u32 = 8, 24;
        /// A field, from the highest byte down, with the seed in the guard's place.
        value: u64 = 64, 64;
    }

    /// `CREATE_PSV`. The numbers follow an `ObjectOut`, as big-endian 32-bit words.
    CreatePsvIn[16] = "mlx5_ifc_create_psv_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        count: usize = 0x40, 4 in "num_psv";
        pd: Pdn = 0x48, 24;
    }

    /// Stands in a CQ before the completion of a request that met a bad field.
    SignatureCqe[64] = "" {
        /// The first four bytes of the field as it was found.
        found_high: u32 = 128, 32;
        /// The same of what it should have been.
        computed_high: u32 = 160, 32;
        found_low: u32 = 192, 32;
        computed_low: u32 = 224, 32;
        bad_guard: bool = 258, 1;
        bad_application_tag: bool = 259, 1;
        bad_reference_tag: bool = 260, 1;
        /// The field was in memory, not on the wire.
        in_memory: bool = 287, 1;
        key: Mkey = 288, 32;
        /// Where its block starts, in the bytes of that domain.
        offset: usize = 320, 64;
        kind: CqeKind = 504, 4;
    }
}

/// The bytes of data in a block with this code.
pub fn block_size(code: u8) -> Option<usize> {
    match code {
        1 => Some(512),
        2 => Some(520),
        3 => Some(4096),
        4 => Some(4160),
        6 => Some(4048),
        _ => None,
    }
}
