//! Firmware command mailboxes.
//!
//! Commands that only name an object, or only return one, share [`ObjectIn`] and [`ObjectOut`].
//! Page addresses follow the mailboxes that create a key or a queue, as big-endian 64-bit words.

use crate::cq::CqContext;
use crate::mkey::MkeyContext;
use crate::qp::{Optional, QpContext};
use crate::srq::{PoolContext, SrqContext};
use crate::{Cqn, Qpn};

codes! {
    /// A firmware command.
    Command(u16) = "MLX5_CMD_OP_" {
        QUERY_HCA_CAP = 0x100,
        CREATE_MKEY = 0x200,
        QUERY_MKEY = 0x201,
        DESTROY_MKEY = 0x202,
        PAGE_FAULT_RESUME = 0x204,
        ALLOC_MEMIC = 0x205,
        DEALLOC_MEMIC = 0x206,
        CREATE_CQ = 0x400,
        DESTROY_CQ = 0x401,
        QUERY_CQ = 0x402,
        MODIFY_CQ = 0x403,
        CREATE_QP = 0x500,
        DESTROY_QP = 0x501,
        RST2INIT_QP = 0x502,
        INIT2RTR_QP = 0x503,
        RTR2RTS_QP = 0x504,
        RTS2RTS_QP = 0x505,
        SQERR2RTS_QP = 0x506,
        TO_ERROR_QP = 0x507 in "2ERR_QP",
        TO_RESET_QP = 0x50a in "2RST_QP",
        QUERY_QP = 0x50b,
        SQD2RTS_QP = 0x50c in "SQD_RTS_QP",
        INIT2INIT_QP = 0x50e,
        CREATE_PSV = 0x600,
        DESTROY_PSV = 0x601,
        CREATE_SRQ = 0x700,
        DESTROY_SRQ = 0x701,
        QUERY_SRQ = 0x702,
        ARM_RQ = 0x703,
        CREATE_XRC_SRQ = 0x705,
        DESTROY_XRC_SRQ = 0x706,
        QUERY_XRC_SRQ = 0x707,
        ARM_XRC_SRQ = 0x708,
        CREATE_DCT = 0x710,
        DESTROY_DCT = 0x711,
        DRAIN_DCT = 0x712,
        QUERY_DCT = 0x713,
        ARM_DCT = 0x714 in "ARM_DCT_FOR_KEY_VIOLATION",
        QUERY_HCA_VPORT_CONTEXT = 0x762,
        ALLOC_PD = 0x800,
        DEALLOC_PD = 0x801,
        ALLOC_UAR = 0x802,
        DEALLOC_UAR = 0x803,
        ATTACH_TO_MCG = 0x806,
        DETACH_FROM_MCG = 0x807,
        NOP = 0x80d,
        ALLOC_XRCD = 0x80e,
        DEALLOC_XRCD = 0x80f,
        QUERY_LAG = 0x842,
        CREATE_RMP = 0x90c,
        MODIFY_RMP = 0x90d,
        DESTROY_RMP = 0x90e,
        QUERY_RMP = 0x90f,
        CREATE_UMEM = 0xa08,
        DESTROY_UMEM = 0xa0a,
    }

    /// The firmware's verdict on a command.
    Status(u8) = "MLX5_CMD_STAT_" {
        OK = 0x0,
        INTERNAL_ERROR = 0x1 in "INT_ERR",
        BAD_OPCODE = 0x2 in "BAD_OP_ERR",
        BAD_PARAMETER = 0x3 in "BAD_PARAM_ERR",
        BAD_RESOURCE = 0x5 in "BAD_RES_ERR",
        RESOURCE_BUSY = 0x6 in "RES_BUSY",
        LIMIT_EXCEEDED = 0x8 in "LIM_ERR",
        BAD_QP_STATE = 0x10 in "BAD_QP_STATE_ERR",
        BAD_INPUT_LENGTH = 0x50 in "BAD_INP_LEN_ERR",
        BAD_OUTPUT_LENGTH = 0x51 in "BAD_OUTP_LEN_ERR",
    }
}

/// Linux had these two when mlx5 was new, and has since dropped them from its headers.
impl Command {
    /// Starts to drain a send queue. An `op_mod` of one asks for an event when it has.
    pub const RTS2SQD_QP: Self = Self(0x508);
    /// Changes a queue pair whose send queue is drained.
    pub const SQD2SQD_QP: Self = Self(0x511);
}

layout! {
    /// A command on one object, and the start of every command.
    ObjectIn[16] = "mlx5_ifc_destroy_qp_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        /// Zero for the kernel, which sets another in every mailbox of a user process.
        uid: u16 = 0x10, 16;
        op_mod: u16 = 0x30, 16;
        number: u32 = 0x48, 24 in "qpn";
    }

    /// An answer that names at most one object, and the start of every answer.
    ObjectOut[16] = "mlx5_ifc_create_qp_out_bits" {
        status: Status = 0x0, 8;
        /// Names the check that failed, to the makers of a real card.
        syndrome: u32 = 0x20, 32;
        number: u32 = 0x48, 24 in "qpn";
    }

    /// `QUERY_HCA_VPORT_CONTEXT`. The answer is an [`ObjectOut`] and the port's context.
    QueryPortIn[16] = "mlx5_ifc_query_hca_vport_context_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        port: u8 = 0x4c, 4 in "port_num";
    }

    /// `CREATE_MKEY`, and the start of the answer to `QUERY_MKEY`.
    CreateMkeyIn[272] = "mlx5_ifc_create_mkey_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        /// Its pages come on demand.
        paged: bool = 0x60, 1 in "pg_access";
        /// The table is that of memory pinned by handle.
        umem_valid: bool = 0x61, 1 in "mkey_umem_valid";
        context: MkeyContext = 0x80, 512 in "memory_key_mkey_entry";
        /// The size of the table that follows.
        table_octowords: usize = 0x300, 32 in "translations_octword_actual_size";
    }

    /// `PAGE_FAULT_RESUME`.
    ResumeIn[16] = "mlx5_ifc_page_fault_resume_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        /// The pages could not be found, so the access fails.
        error: bool = 0x40, 1;
        qpn: Qpn = 0x48, 24 in "wq_number";
        token: u32 = 0x68, 24;
    }

    /// `CREATE_CQ`, and the answer to `QUERY_CQ`.
    CreateCqIn[272] = "mlx5_ifc_create_cq_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        context: CqContext = 0x80, 512 in "cq_context";
    }

    /// `MODIFY_CQ`. It takes the context's moderation or its ring, whose pages then follow.
    ModifyCqIn[272] = "mlx5_ifc_modify_cq_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        resize: bool = 0x3f, 1 in "op_mod..op_mod";
        cqn: Cqn = 0x48, 24;
        /// One bit for each field that it sets.
        fields: u32 = 0x60, 32 in "modify_field_select_resize_field_select";
        context: CqContext = 0x80, 512 in "cq_context";
    }

    /// The commands that create a shared receive queue, and the answer to those that query one.
    SrqBox[272] = "mlx5_ifc_create_xrc_srq_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        context: SrqContext = 0x80, 512 in "xrc_srq_context_entry";
    }

    /// `CREATE_RMP`, `MODIFY_RMP`, and the answer to `QUERY_RMP`.
    PoolBox[272] = "mlx5_ifc_modify_rmp_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        /// Only for a change, as are `number` and `fields`.
        current_state: u8 = 0x40, 4 in "rmp_state";
        number: u32 = 0x48, 24 in "rmpn";
        /// One bit for each field that it sets. The lowest is for the limit.
        fields: u64 = 0x80, 64 in "bitmask";
        context: PoolContext = 0x100, 1920 in "ctx";
    }

    /// `ARM_RQ` and `ARM_XRC_SRQ`.
    ArmSrqIn[16] = "mlx5_ifc_arm_rq_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        op_mod: u16 = 0x30, 16;
        number: u32 = 0x48, 24 in "srq_number";
        limit: u16 = 0x70, 16 in "lwm";
    }

    /// `ATTACH_TO_MCG` and `DETACH_FROM_MCG`.
    GroupIn[32] = "mlx5_ifc_attach_to_mcg_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        qpn: Qpn = 0x48, 24;
        gid: [u8; 16] = 0x80, 128 in "multicast_gid";
    }

    /// `ALLOC_MEMIC`.
    AllocateMemoryIn[32] = "mlx5_ifc_alloc_memic_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        /// Log2 of the alignment, less 6.
        log_alignment: u8 = 0x78, 8 in "log_memic_addr_alignment";
        length: usize = 0xe0, 32 in "memic_size";
    }

    /// Its answer.
    AllocateMemoryOut[16] = "mlx5_ifc_alloc_memic_out_bits" {
        address: usize = 0x40, 64 in "memic_start_addr";
    }

    /// `DEALLOC_MEMIC`.
    FreeMemoryIn[32] = "mlx5_ifc_dealloc_memic_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        address: usize = 0x80, 64 in "memic_start_addr";
        length: usize = 0xc0, 32 in "memic_size";
    }

    /// `CREATE_QP`, and every change of state that takes a context.
    QpIn[272] = "mlx5_ifc_rst2init_qp_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        op_mod: u16 = 0x30, 16;
        qpn: Qpn = 0x48, 24;
        optional: Optional = 0x80, 32 in "opt_param_mask";
        context: QpContext = 0xc0, 1856 in "qpc";
    }

    /// An `INIT2INIT_QP` that goes on past [`QpIn`]. Only libmlx5 declares it.
    ExtendedQpIn[464] = "" {
        extended: bool = 0x40, 1;
        /// One bit for each of the fields below that it sets.
        optional: u64 = 0x840, 64;
        /// The queue pair carries out `MMO`.
        copies_memory: bool = 0x882, 1;
    }

    /// The answer to `QUERY_QP`.
    QueryQpOut[272] = "mlx5_ifc_query_qp_out_bits" {
        context: QpContext = 0xc0, 1856 in "qpc";
    }
}

impl ExtendedQpIn {
    /// The `optional` bit of `copies_memory`.
    pub const COPIES_MEMORY: u64 = 1 << 3;
}

impl ModifyCqIn {
    /// The `fields` for the period and the count.
    pub const MODERATION: u32 = 0b11;
    /// The `fields` for the ring's size, page offset and page size.
    pub const RING: u32 = 0b111;
}
