//! The fixed parts of the information units. A test holds them to Linux's `scsi/srp.h`.

#![expect(missing_docs, reason = "the fields are the standard's")]

use umlx5::Remote;
use zerocopy::big_endian::{U16, U32, U64};

use super::{Attribute, Function, Kind};

layouts! {
    /// A login as the RDMA connection manager carries it, without the standard's reserved bytes.
    LoginRequest {
        tag: U64,
        formats: U16,
        flags: u8,
        kind: Kind,
        max_request: U32,
        initiator: [u8; 16],
        target: [u8; 16],
        immediate_offset: U16,
        reserved: [u8; 6],
    }

    LoginResponse {
        kind: Kind,
        reserved: [u8; 3],
        credits: U32,
        tag: U64,
        max_request: U32,
        max_response: U32,
        formats: U16,
        flags: u8,
        reserved_end: [u8; 25],
    }

    LoginRejection {
        kind: Kind,
        reserved: [u8; 3],
        reason: U32,
        tag: U64,
        reserved_middle: [u8; 8],
        formats: U16,
        reserved_end: [u8; 6],
    }

    /// A logout from either end, a credit request, or the response to a request of the target's.
    Notice {
        kind: Kind,
        reserved: [u8; 3],
        /// A target's reason for a logout, or the credits that it gives.
        value: U32,
        tag: U64,
    }

    Management {
        kind: Kind,
        reserved: [u8; 7],
        tag: U64,
        reserved_middle: [u8; 4],
        lun: [u8; 8],
        reserved_late: [u8; 2],
        function: Function,
        reserved_byte: u8,
        task: U64,
        reserved_end: [u8; 8],
    }

    CommandHeader {
        kind: Kind,
        reserved: [u8; 4],
        /// That of the data-out buffer in the high half, and of the data-in buffer in the low.
        formats: u8,
        out_count: u8,
        in_count: u8,
        tag: U64,
        reserved_middle: [u8; 4],
        lun: [u8; 8],
        reserved_byte: u8,
        attribute: Attribute,
        reserved_end: u8,
        extra_cdb: u8,
        cdb: [u8; 16],
    }

    /// A piece of the initiator's memory.
    Descriptor {
        address: U64,
        key: U32,
        length: U32,
    }

    /// Where a table of descriptors is. Some or all of them follow it.
    Indirect {
        table: Descriptor,
        length: U32,
    }

    ResponseHeader {
        kind: Kind,
        reserved: [u8; 3],
        credits: U32,
        tag: U64,
        reserved_middle: [u8; 2],
        flags: u8,
        status: u8,
        out_residual: U32,
        in_residual: U32,
        sense_length: U32,
        response_length: U32,
    }
}

impl Descriptor {
    /// The bytes in `list`, which cannot overflow for a list that fits in memory.
    pub fn total(list: &[Self]) -> usize {
        list.iter().map(|descriptor| descriptor.length.get() as usize).sum()
    }
}

impl From<Descriptor> for Remote {
    fn from(Descriptor { address, key, length }: Descriptor) -> Self {
        Self { address: address.get(), key: key.get(), length: length.get() as usize }
    }
}

impl From<Remote> for Descriptor {
    fn from(Remote { address, key, length }: Remote) -> Self {
        Self { address: address.into(), key: key.into(), length: crate::narrow(length).into() }
    }
}
