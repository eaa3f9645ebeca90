//! SRP's information units (T10 SRP, revision 16a, and SRP-2's immediate data), with no I/O.
//!
//! Decoders take any bytes, never panic and allocate nothing.

pub mod layout;
mod request;
mod response;

pub use request::{Command, Data, Request, encode_command};
pub use response::{Reply, Response};

codes! {
    /// The type of an information unit.
    Kind(u8) {
        LOGIN_REQUEST = 0x00,
        MANAGEMENT = 0x01,
        COMMAND = 0x02,
        INITIATOR_LOGOUT = 0x03,
        CREDIT_RESPONSE = 0x41,
        EVENT_RESPONSE = 0x42,
        TARGET_LOGOUT = 0x80,
        CREDIT_REQUEST = 0x81,
        EVENT_REQUEST = 0x82,
        LOGIN_RESPONSE = 0xc0,
        RESPONSE = 0xc1,
        LOGIN_REJECTION = 0xc2,
    }

    /// How a command describes its data.
    Format(u8) {
        NONE = 0,
        DIRECT = 1,
        INDIRECT = 2,
        IMMEDIATE = 3,
    }

    /// When a command may run.
    Attribute(u8) {
        SIMPLE = 0,
        HEAD_OF_QUEUE = 1,
        ORDERED = 2,
    }

    /// A task management function.
    Function(u8) {
        ABORT_TASK = 0x01,
        ABORT_TASK_SET = 0x02,
        CLEAR_TASK_SET = 0x04,
        RESET_UNIT = 0x08,
    }

    /// The answer to such a function.
    ResponseCode(u8) {
        COMPLETE = 0,
        INVALID_FIELD = 2,
        NOT_SUPPORTED = 4,
        FAILED = 5,
    }

    /// Why a login is rejected.
    RejectReason(u32) {
        UNSPECIFIED = 0x1_0000,
        NO_RESOURCES = 0x1_0001,
        REQUESTS_TOO_LONG = 0x1_0002,
        WRONG_TARGET_PORT = 0x1_0003,
        UNSUPPORTED_FORMAT = 0x1_0004,
        ONE_CHANNEL_ONLY = 0x1_0005,
        TOO_MANY_CHANNELS = 0x1_0006,
    }

    /// Why a target ends a channel.
    LogoutReason(u32) {
        UNSPECIFIED = 0,
        INACTIVE = 1,
        INVALID_TYPE = 2,
        UNASKED_RESPONSE = 3,
        REPLACED_BY_LOGIN = 4,
        DATA_OUT_FORMAT = 5,
        DATA_IN_FORMAT = 6,
        INVALID_LENGTH = 8,
    }
}

/// The bits of the layouts' flag and format fields.
#[expect(missing_docs, reason = "each is named after the standard's field")]
pub mod flag {
    pub const DIRECT_AND_INDIRECT: u16 = 1 << 1 | 1 << 2;

    pub const CHANNEL_ACTION: u8 = 3;
    pub const KEEP_OTHER_CHANNELS: u8 = 1;
    pub const CHANNELS_ENDED: u8 = 1;
    pub const CHANNELS_KEPT: u8 = 2;
    pub const IMMEDIATE_DATA: u8 = 0x80;

    pub const RESPONSE_VALID: u8 = 1 << 0;
    pub const SENSE_VALID: u8 = 1 << 1;
    pub const DATA_OUT_OVER: u8 = 1 << 2;
    pub const DATA_OUT_UNDER: u8 = 1 << 3;
    pub const DATA_IN_OVER: u8 = 1 << 4;
    pub const DATA_IN_UNDER: u8 = 1 << 5;
}

/// The identifier of the target port whose `id_ext` and `ioc_guid` are both `guid`.
pub fn port_id(guid: u64) -> [u8; 16] {
    (u128::from(guid) << 64 | u128::from(guid)).to_be_bytes()
}
