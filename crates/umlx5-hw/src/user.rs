//! What differs when a mailbox comes from a user process (DEVX).
//!
//! A process has no page addresses. It has the kernel pin *user memory* (a umem), and names that by
//! number. Linux's headers leave the fields for those numbers reserved, so their places are those
//! of rdma-core and UCX.

use crate::command::Command;
use crate::layout::Field;

/// The size of the fixed part of every mailbox that creates a key or a queue.
pub const MAILBOX: usize = 272;
/// Where in a doorbell page a CQ is armed.
pub const ARM_REGISTER: usize = 0x20;

codes! {
    /// What an event reports.
    EventType(u8) = "MLX5_EVENT_TYPE_" {
        COMPLETION = 0x0 in "COMP",
        PATH_MIGRATED = 0x1 in "PATH_MIG",
        ESTABLISHED = 0x2 in "COMM_EST",
        DRAINED = 0x3 in "SQ_DRAINED",
        CQ_ERROR = 0x4,
        QUEUE_FATAL = 0x5 in "WQ_CATAS_ERROR",
        MIGRATION_FAILED = 0x7 in "PATH_MIG_FAILED",
        PORT_CHANGE = 0x9,
        INVALID_REQUEST = 0x10 in "WQ_INVAL_REQ_ERROR",
        ACCESS_ERROR = 0x11 in "WQ_ACCESS_ERROR",
        SRQ_FATAL = 0x12 in "SRQ_CATAS_ERROR",
        LAST_RECEIVE = 0x13 in "SRQ_LAST_WQE",
        SRQ_LIMIT = 0x14 in "SRQ_RQ_LIMIT",
        XRQ_ERROR = 0x18,
        DCT_DRAINED = 0x1c,
        DCT_KEY_VIOLATION = 0x1d,
    }
}

layout! {
    /// `CREATE_UMEM`. Page addresses follow, each with its rights.
    CreateUmemIn[48] = "mlx5_ifc_create_umem_in_bits" {
        command: Command = 0x0, 16 in "opcode";
        /// Log2 of the page size, less 12.
        log_page_size: u8 = 0x11b, 5 in "umem.log_page_size";
        /// Where the memory starts in its first page, in bytes.
        page_offset: usize = 0x120, 32 in "umem.page_offset";
        pages: usize = 0x140, 64 in "umem.num_of_mtt";
    }

    /// An event, as an event channel hands it over.
    Eqe[64] = "" {
        kind: EventType = 8, 8;
        /// Only for [`EventType::PORT_CHANGE`], as is `port`.
        sub_type: u8 = 24, 8;
        port: u8 = 320, 4;
        /// Only for [`EventType::CQ_ERROR`], as is `cq_syndrome`.
        failed_cq: u32 = 264, 24;
        cq_syndrome: u8 = 344, 8;
        /// One for a receive queue, and zero for a queue pair.
        queue_type: u8 = 416, 8;
        number: u32 = 456, 24;
    }

    /// The second word of a CQ's doorbell record, which software writes to arm it.
    ArmRecord[4] = "" {
        /// Reserved. The software card, which sees no doorbell, sets it in a request that it has taken.
        taken: bool = 0, 1;
        /// How many events software has had.
        sequence: u8 = 2, 2;
        solicited_only: bool = 7, 1;
        consumed: u32 = 8, 24;
    }
}

impl ArmRecord {
    /// Where it lies in the doorbell record.
    pub const OFFSET: usize = 4;
}

/// A place in user memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spot {
    /// The number of the memory.
    pub umem: u32,
    /// How many bytes into it.
    pub offset: usize,
}

/// The bits at which a mailbox names a [`Spot`].
#[derive(Clone, Copy, Debug)]
pub struct SpotField {
    valid: usize,
    umem: usize,
    offset: usize,
}

const fn field(valid: usize, umem: usize, offset: usize) -> SpotField {
    SpotField { valid, umem, offset }
}

/// Every method takes a mailbox of at least [`MAILBOX`] bytes.
impl SpotField {
    /// The memory of a key that is not indirect.
    pub const KEY: Self = field(0x61, 0x320, 0x340);
    /// A CQ's ring, when it is made and when it is resized.
    pub const CQ_RING: Self = field(0x2e0, 0x2c0, 0x280);
    /// Its doorbell record.
    pub const CQ_RECORD: Self = field(0x80 + 0x6, 0x80 + 0x20, 0x80 + 0x1c0);
    /// A queue pair's rings.
    pub const QP_RING: Self = field(0x860, 0x840, 0x800);
    /// Its doorbell record.
    pub const QP_RECORD: Self = field(0xc0 + 0x683, 0xc0 + 0x720, 0xc0 + 0x500);
    /// A receive pool's ring.
    pub const POOL_RING: Self = field(0x280 + 0x121, 0x280 + 0x160, 0x280 + 0x180);
    /// Its doorbell record.
    pub const POOL_RECORD: Self = field(0x280 + 0x120, 0x280 + 0x140, 0x280 + 0x80);

    /// What it names, unless the mailbox gives addresses instead.
    pub fn read(self, mailbox: &[u8]) -> Option<Spot> {
        bool::read(mailbox, self.valid, 1).then(|| Spot {
            umem: Field::read(mailbox, self.umem, 32),
            offset: Field::read(mailbox, self.offset, 64),
        })
    }

    /// Makes the card take the field as user memory, and never as an address.
    pub fn enforce(self, mailbox: &mut [u8]) {
        true.write(mailbox, self.valid, 1);
    }

    /// Names `spot`.
    pub fn write(self, mailbox: &mut [u8], spot: Spot) {
        self.enforce(mailbox);
        spot.umem.write(mailbox, self.umem, 32);
        spot.offset.write(mailbox, self.offset, 64);
    }
}
