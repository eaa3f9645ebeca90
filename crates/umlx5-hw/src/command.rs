//! Firmware command mailboxes.
//!
//! Commands that only name an object, or only return one, share [`ObjectIn`] and [`ObjectOut`].
//! Page addresses follow the mailboxes that create a key or a queue, as big-endian 64-bit words.

use crate::Qpn;
use crate::cq::CqContext;
use crate::mkey::MkeyContext;
use crate::qp::{Optional, QpContext};

codes! {
    /// A firmware command.
    Command(u16) = "MLX5_CMD_OP_" {
        QUERY_HCA_CAP = 0x100,
        CREATE_MKEY = 0x200,
        DESTROY_MKEY = 0x202,
        PAGE_FAULT_RESUME = 0x204,
        CREATE_CQ = 0x400,
        DESTROY_CQ = 0x401,
        CREATE_QP = 0x500,
        DESTROY_QP = 0x501,
        RST2INIT_QP = 0x502,
        INIT2RTR_QP = 0x503,
        RTR2RTS_QP = 0x504,
        RTS2RTS_QP = 0x505,
        TO_ERROR_QP = 0x507 in "2ERR_QP",
        TO_RESET_QP = 0x50a in "2RST_QP",
        QUERY_QP = 0x50b,
        INIT2INIT_QP = 0x50e,
        QUERY_HCA_VPORT_CONTEXT = 0x762,
        ALLOC_PD = 0x800,
        DEALLOC_PD = 0x801,
        ALLOC_UAR = 0x802,
        DEALLOC_UAR = 0x803,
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

layout! {
    /// A command on one object, and the start of every command.
    ObjectIn[16] = "mlx5_ifc_destroy_qp_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        op_mod: u16 = 0x30, 16;
        number: u32 = 0x48, 24 in "qpn";
    }

    /// An answer that names at most one object, and the start of every answer.
    ObjectOut[16] = "mlx5_ifc_create_qp_out_bits" {
        status: Status = 0x0, 8;
        number: u32 = 0x48, 24 in "qpn";
    }

    /// `QUERY_HCA_VPORT_CONTEXT`. The answer is an [`ObjectOut`] and the port's context.
    QueryPortIn[16] = "mlx5_ifc_query_hca_vport_context_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        port: u8 = 0x4c, 4 in "port_num";
    }

    /// `CREATE_MKEY`.
    CreateMkeyIn[272] = "mlx5_ifc_create_mkey_in_bits" {
        command: Command = 0x0, 16 in "opcode";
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

    /// `CREATE_CQ`.
    CreateCqIn[272] = "mlx5_ifc_create_cq_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        context: CqContext = 0x80, 512 in "cq_context";
    }

    /// `CREATE_QP`, and every change of state that takes a context.
    QpIn[272] = "mlx5_ifc_rst2init_qp_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        qpn: Qpn = 0x48, 24;
        optional: Optional = 0x80, 32 in "opt_param_mask";
        context: QpContext = 0xc0, 1856 in "qpc";
    }

    /// The answer to `QUERY_QP`.
    QueryQpOut[272] = "mlx5_ifc_query_qp_out_bits" {
        context: QpContext = 0xc0, 1856 in "qpc";
    }
}
