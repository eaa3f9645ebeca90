//! The messages of connection management (12.6, and 12.11 for datagram services).
//!
//! "Local" is always the sender's. Times are exponents: 4.096 µs × 2^value. Each message records
//! the names that Linux's `ibta_vol1_c12.h` gives its fields.

use umlx5_hw::{Qpn, codes, field_as, layout};
use zerocopy::{FromBytes, IntoBytes};

use crate::ip::ServiceId;
use crate::mad::{self, Header};

const CLASS: u8 = 7;
const CLASS_VERSION: u8 = 2;

/// One end's name for a connection. Zero names none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommId(pub u32);

field_as!(CommId, u32, Self, |id: Self| id.0);

codes! {
    /// Why a connection is refused (12.6.7.2).
    Reason(u16) = "IB_CM_REJ_" {
        NO_RESOURCES = 3,
        TIMEOUT = 4,
        INVALID_SERVICE_ID = 8,
        INVALID_TRANSPORT_TYPE = 9,
        STALE_CONNECTION = 10 in "STALE_CONN",
        INVALID_MTU = 26,
        CONSUMER_DEFINED = 28,
        VENDOR_OPTION_NOT_SUPPORTED = 35,
    }

    /// How a look-up of a datagram service went.
    LookupStatus(u8) = "IB_SIDR_" {
        SUCCESS = 0,
        UNSUPPORTED = 1,
        REJECT = 2,
    }

    /// Which message a [`Reject`] or a [`Receipt`] is about.
    Subject(u8) = "CM_MSG_RESPONSE_" {
        REQUEST = 0 in "REQ",
        REPLY = 1 in "REP",
        OTHER = 2,
    }
}

layout! {
    /// REQ: asks for a connection. Its alternate path is left empty.
    Request[232] = "CM_REQ" {
        local_id: CommId = 0, 32 in "local_comm_id";
        vendor_id: u32 = 40, 24;
        service_id: ServiceId = 64, 64;
        guid: u64 = 128, 64 in "local_ca_guid";
        qpn: Qpn = 256, 24 in "local_qpn";
        responder_resources: u8 = 280, 8;
        initiator_depth: u8 = 312, 8;
        /// How long the receiver may take to answer.
        remote_response_time: u8 = 344, 5 in "remote_cm_response_timeout";
        transport: u8 = 349, 2 in "transport_service_type";
        flow_control: bool = 351, 1 in "end_to_end_flow_control";
        /// The first sequence number that the sender expects.
        starting_psn: u32 = 352, 24;
        /// How long the sender may take to answer.
        local_response_time: u8 = 376, 5 in "local_cm_response_timeout";
        retry_count: u8 = 381, 3;
        pkey: u16 = 384, 16 in "partition_key";
        mtu: u8 = 400, 4 in "path_packet_payload_mtu";
        rnr_retry_count: u8 = 405, 3;
        max_cm_retries: u8 = 408, 4;
        srq: bool = 412, 1;
        extended_transport: u8 = 413, 3 in "extended_transport_type";
        local_lid: u16 = 416, 16 in "primary_local_port_lid";
        remote_lid: u16 = 432, 16 in "primary_remote_port_lid";
        local_gid: [u8; 16] = 448, 128 in "primary_local_port_gid";
        remote_gid: [u8; 16] = 576, 128 in "primary_remote_port_gid";
        flow_label: u32 = 704, 20 in "primary_flow_label";
        rate: u8 = 730, 6 in "primary_packet_rate";
        traffic_class: u8 = 736, 8 in "primary_traffic_class";
        hop_limit: u8 = 744, 8 in "primary_hop_limit";
        service_level: u8 = 752, 4 in "primary_sl";
        subnet_local: bool = 756, 1 in "primary_subnet_local";
        ack_timeout: u8 = 760, 5 in "primary_local_ack_timeout";
        private_data: [u8; 92] = 1120, 736;
    }

    /// MRA: says that a message has come, and that its answer will take longer.
    Receipt[232] = "CM_MRA" {
        local_id: CommId = 0, 32 in "local_comm_id";
        remote_id: CommId = 32, 32 in "remote_comm_id";
        subject: Subject = 64, 2 in "message_mraed";
        service_time: u8 = 72, 5 in "service_timeout";
    }

    /// REJ: refuses a connection, or gives one up.
    Reject[232] = "CM_REJ" {
        local_id: CommId = 0, 32 in "local_comm_id";
        remote_id: CommId = 32, 32 in "remote_comm_id";
        subject: Subject = 64, 2 in "message_rejected";
        detail_length: usize = 72, 7 in "rejected_info_length";
        reason: Reason = 80, 16;
        /// For [`Reason::TIMEOUT`] it starts with the sender's GUID.
        detail: [u8; 72] = 96, 576 in "ari";
        private_data: [u8; 148] = 672, 1184;
    }

    /// REP: accepts a request.
    Reply[232] = "CM_REP" {
        local_id: CommId = 0, 32 in "local_comm_id";
        remote_id: CommId = 32, 32 in "remote_comm_id";
        qpn: Qpn = 96, 24 in "local_qpn";
        vendor_high: u8 = 120, 8 in "vendor_id_h";
        /// Takes the place of `qpn` in an XRC connection.
        xrc_qpn: Qpn = 128, 24 in "local_ee_context_number";
        vendor_middle: u8 = 152, 8 in "vendor_id_m";
        /// The first sequence number that the sender expects.
        starting_psn: u32 = 160, 24;
        vendor_low: u8 = 184, 8 in "vendor_id_l";
        responder_resources: u8 = 192, 8;
        initiator_depth: u8 = 200, 8;
        ack_delay: u8 = 208, 5 in "target_ack_delay";
        flow_control: bool = 215, 1 in "end_to_end_flow_control";
        rnr_retry_count: u8 = 216, 3;
        srq: bool = 219, 1;
        guid: u64 = 224, 64 in "local_ca_guid";
        private_data: [u8; 196] = 288, 1568;
    }

    /// RTU: confirms a reply.
    Ready[232] = "CM_RTU" {
        local_id: CommId = 0, 32 in "local_comm_id";
        remote_id: CommId = 32, 32 in "remote_comm_id";
    }

    /// DREQ: ends a connection.
    Disconnect[232] = "CM_DREQ" {
        local_id: CommId = 0, 32 in "local_comm_id";
        remote_id: CommId = 32, 32 in "remote_comm_id";
        remote_qpn: Qpn = 64, 24 in "remote_qpn_eecn";
    }

    /// DREP: confirms the end.
    Disconnected[232] = "CM_DREP" {
        local_id: CommId = 0, 32 in "local_comm_id";
        remote_id: CommId = 32, 32 in "remote_comm_id";
    }

    /// SIDR_REQ: asks which datagram queue pair gives a service.
    Lookup[232] = "CM_SIDR_REQ" {
        request_id: CommId = 0, 32 in "requestid";
        pkey: u16 = 32, 16 in "partition_key";
        service_id: ServiceId = 64, 64 in "serviceid";
        private_data: [u8; 216] = 128, 1728;
    }

    /// SIDR_REP: answers a look-up.
    Answer[232] = "CM_SIDR_REP" {
        request_id: CommId = 0, 32 in "requestid";
        status: LookupStatus = 32, 8;
        qpn: Qpn = 64, 24;
        service_id: ServiceId = 96, 64 in "serviceid";
        qkey: u32 = 160, 32 in "q_key";
        private_data: [u8; 136] = 768, 1088;
    }
}

/// Why bytes are not a message of connection management.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Malformed {
    #[error("a management datagram has 256 bytes, not {0}")]
    Length(usize),
    #[error("{0:?} is not the header of connection management, version 2")]
    Header(Header),
    #[error("message {0:#x} of connection management is not supported")]
    Attribute(u16),
}

macro_rules! messages {
    ($($name:ident = $attribute:literal,)*) => {
        /// Any message.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[expect(missing_docs, reason = "each is described with its layout")]
        pub enum Message {
            $($name($name),)*
        }

        $(impl From<$name> for Message {
            fn from(message: $name) -> Self {
                Self::$name(message)
            }
        })*

        impl Message {
            fn from_parts(attribute: u16, data: [u8; mad::DATA_SIZE]) -> Result<Self, Malformed> {
                match attribute {
                    $($attribute => Ok(Self::$name($name(data))),)*
                    other => Err(Malformed::Attribute(other)),
                }
            }

            fn to_parts(self) -> (u16, [u8; mad::DATA_SIZE]) {
                match self {
                    $(Self::$name(message) => ($attribute, message.0),)*
                }
            }
        }
    };
}

messages! {
    Request = 0x10,
    Receipt = 0x11,
    Reject = 0x12,
    Reply = 0x13,
    Ready = 0x14,
    Disconnect = 0x15,
    Disconnected = 0x16,
    Lookup = 0x17,
    Answer = 0x18,
}

/// A message, with what its header adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Datagram {
    /// An answer repeats that of the message that began the exchange.
    pub transaction: u64,
    /// In a request or a reply, options whose meaning is the vendor's.
    pub vendor_options: u32,
    /// The message.
    pub message: Message,
}

impl Message {
    /// The ID of the end that it is for, unless it asks for a new one.
    pub fn addressee(&self) -> Option<CommId> {
        Some(match self {
            Self::Request(_) | Self::Lookup(_) => return None,
            Self::Reject(reject) => reject.remote_id(),
            Self::Receipt(receipt) => receipt.remote_id(),
            Self::Reply(reply) => reply.remote_id(),
            Self::Ready(ready) => ready.remote_id(),
            Self::Disconnect(disconnect) => disconnect.remote_id(),
            Self::Disconnected(disconnected) => disconnected.remote_id(),
            Self::Answer(answer) => answer.request_id(),
        })
    }
}

impl Datagram {
    /// One with no vendor's options.
    pub fn new(transaction: u64, message: impl Into<Message>) -> Self {
        Self { transaction, vendor_options: 0, message: message.into() }
    }

    /// Reads a MAD.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let short = Malformed::Length(bytes.len());
        let (header, data) = Header::read_from_prefix(bytes).map_err(|_| short)?;
        let data = data.try_into().map_err(|_| short)?;
        let kind = (header.base_version(), header.class(), header.class_version(), header.method());
        if kind != (mad::BASE_VERSION, CLASS, CLASS_VERSION, mad::SEND) {
            return Err(Malformed::Header(header));
        }
        Ok(Self {
            transaction: header.transaction(),
            vendor_options: header.modifier(),
            message: Message::from_parts(header.attribute(), data)?,
        })
    }

    /// Writes a MAD.
    pub fn to_bytes(&self) -> [u8; mad::SIZE] {
        let (attribute, data) = self.message.to_parts();
        let header = Header::new()
            .with_base_version(mad::BASE_VERSION)
            .with_class(CLASS)
            .with_class_version(CLASS_VERSION)
            .with_method(mad::SEND)
            .with_transaction(self.transaction)
            .with_attribute(attribute)
            .with_modifier(self.vendor_options);
        let mut bytes = [0; mad::SIZE];
        let (front, back) = bytes.split_at_mut(size_of::<Header>());
        front.copy_from_slice(header.as_bytes());
        back.copy_from_slice(&data);
        bytes
    }
}
