//! The targets (DCTs) of dynamically connected transport. An initiator (DCI) is a queue pair.

use crate::command::Command;
use crate::mkey::Rights;
use crate::{Cqn, Pdn};

codes! {
    /// A target's state.
    DctState(u8) = "MLX5_DCTC_STATE_" {
        ACTIVE = 0,
        DRAINED = 2,
    }
}

layout! {
    /// A target's context.
    DctContext[64] = "mlx5_ifc_dctc_bits" {
        state: DctState = 0x4, 4;
        user_index: u32 = 0x28, 24;
        cq: Cqn = 0x48, 24 in "cqn";
        remote_read: bool = 0x6c, 1 in "rre";
        remote_write: bool = 0x6d, 1 in "rwe";
        remote_atomic: bool = 0x6e, 1 in "rae";
        /// As in a queue pair, but never 32 bytes: those would cover the sender's address.
        scatter_receives: u8 = 0x88, 8 in "cs_res";
        min_rnr_timer: u8 = 0x93, 5 in "min_rnr_nak";
        srq: u32 = 0xa8, 24 in "srqn_xrqn";
        pd: Pdn = 0xc8, 24;
        traffic_class: u8 = 0xe0, 8 in "tclass";
        flow_label: u32 = 0xec, 20;
        /// What a request must carry to be taken.
        access_key: u64 = 0x100, 64 in "dc_access_key";
        /// Log2 of the path MTU, less 7.
        mtu: u8 = 0x145, 3;
        port: u8 = 0x148, 8;
        pkey_index: u16 = 0x150, 16;
        source_gid_index: u8 = 0x168, 8 in "my_addr_index";
        hop_limit: u8 = 0x178, 8;
        /// How many requests have carried another key.
        violations: u32 = 0x180, 32 in "dc_access_key_violation_count";
    }

    /// `CREATE_DCT`, and the answer to `QUERY_DCT`.
    DctBox[128] = "mlx5_ifc_create_dct_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        context: DctContext = 0x80, 512 in "dct_context_entry";
    }
}

impl DctContext {
    /// What initiators may do.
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
}
