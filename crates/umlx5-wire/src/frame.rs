//! A transport packet, from its base header to the end of its padding (chapter 9).

use umlx5_hw::qp::Service;
use umlx5_hw::wqe::Opcode;
use umlx5_hw::{Mkey, Qpn};
use zerocopy::{FromBytes, IntoBytes};

/// The most that the headers of one packet take.
pub const MAX_HEADERS: usize = size_of::<Base>() + size_of::<Atomic>();
const PSN_MASK: u32 = 0xff_ffff;
/// A partition key, less the bit that says whether its member is a full one.
const DEFAULT_PARTITION: u16 = 0x7fff;

umlx5_hw::layout! {
    /// The base transport header (9.2).
    Base[12] = "" {
        transport: u8 = 0, 3;
        operation: u8 = 3, 5;
        solicited: bool = 8, 1;
        migrated: bool = 9, 1;
        padding: usize = 10, 2;
        version: u8 = 12, 4;
        full_member: bool = 16, 1;
        partition: u16 = 17, 15;
        to: Qpn = 40, 24;
        ack_request: bool = 64, 1;
        psn: u32 = 72, 24;
    }

    /// The datagram header (9.3.2).
    Datagram[8] = "" {
        qkey: u32 = 0, 32;
        from: Qpn = 40, 24;
    }

    /// The RDMA header (9.3.3).
    Remote[16] = "" {
        address: usize = 0, 64;
        key: Mkey = 64, 32;
        length: usize = 96, 32;
    }

    /// The atomic header (9.3.4).
    Atomic[28] = "" {
        address: usize = 0, 64;
        key: Mkey = 64, 32;
        swap_or_add: u64 = 96, 64;
        compare: u64 = 160, 64;
    }

    /// The acknowledgement header (9.3.5).
    Acknowledgement[4] = "" {
        kind: u8 = 1, 2;
        detail: u8 = 3, 5;
        /// How many messages the responder has completed.
        msn: u32 = 8, 24;
    }
}

impl Acknowledgement {
    /// The `kind` of a plain acknowledgement.
    pub const ACK: u8 = 0;
    /// The `kind` that asks for a wait, whose code is the `detail`.
    pub const NOT_READY: u8 = 1;
    /// The `kind` of a refusal.
    pub const NAK: u8 = 3;
    /// The `detail` of an acknowledgement that says nothing of receive buffers.
    pub const NO_CREDITS: u8 = 31;
    /// The `detail` of a refusal after a gap.
    pub const SEQUENCE: u8 = 0;
    /// The `detail` of a refusal of what makes no sense.
    pub const INVALID_REQUEST: u8 = 1;
    /// The `detail` of a refusal of an access.
    pub const ACCESS: u8 = 2;
    /// The `detail` of any other refusal.
    pub const OPERATION: u8 = 3;
}

/// What a packet is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Operation {
    /// Part of a request. Only the last packet says whether it has immediate data or invalidates.
    Request(Opcode),
    /// Part of what a read asked for.
    ReadResponse,
    /// An acknowledgement, or a refusal.
    #[default]
    Acknowledge,
    /// The answer to an atomic operation.
    AtomicAcknowledge,
}

/// By operation code: what it is, and whether it is the first and the last packet of its message.
const OPERATIONS: [Option<(Operation, bool, bool)>; 24] = {
    use Operation::{Acknowledge, AtomicAcknowledge, ReadResponse, Request};
    [
        Some((Request(Opcode::SEND), true, false)),
        Some((Request(Opcode::SEND), false, false)),
        Some((Request(Opcode::SEND), false, true)),
        Some((Request(Opcode::SEND_IMMEDIATE), false, true)),
        Some((Request(Opcode::SEND), true, true)),
        Some((Request(Opcode::SEND_IMMEDIATE), true, true)),
        Some((Request(Opcode::WRITE), true, false)),
        Some((Request(Opcode::WRITE), false, false)),
        Some((Request(Opcode::WRITE), false, true)),
        Some((Request(Opcode::WRITE_IMMEDIATE), false, true)),
        Some((Request(Opcode::WRITE), true, true)),
        Some((Request(Opcode::WRITE_IMMEDIATE), true, true)),
        Some((Request(Opcode::READ), true, true)),
        Some((ReadResponse, true, false)),
        Some((ReadResponse, false, false)),
        Some((ReadResponse, false, true)),
        Some((ReadResponse, true, true)),
        Some((Acknowledge, true, true)),
        Some((AtomicAcknowledge, true, true)),
        Some((Request(Opcode::COMPARE_SWAP), true, true)),
        Some((Request(Opcode::FETCH_ADD), true, true)),
        None,
        Some((Request(Opcode::SEND_INVALIDATE), false, true)),
        Some((Request(Opcode::SEND_INVALIDATE), true, true)),
    ]
};

/// Each transport, its code, and the operation codes that it has.
const TRANSPORTS: [(Service, u8, std::ops::Range<u8>); 3] =
    [(Service::RC, 0, 0..24), (Service::UC, 1, 0..12), (Service::UD, 3, 4..6)];

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Malformed {
    #[error("it ends inside its headers, or its payload does not belong")]
    Length,
    #[error("transport {0} has no operation {1}")]
    Opcode(u8, u8),
    #[error("it has another version, or is for another partition")]
    Foreign,
}

/// The headers of one packet. Those that its operation does not have are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are the specification's")]
pub struct Frame {
    pub service: Service,
    pub operation: Operation,
    pub first: bool,
    pub last: bool,
    pub solicited: bool,
    pub ack_request: bool,
    pub to: Qpn,
    pub psn: u32,
    pub datagram: Datagram,
    pub remote: Remote,
    pub atomic: Atomic,
    pub acknowledgement: Acknowledgement,
    /// What an atomic operation found, in big-endian order.
    pub original: [u8; 8],
    /// Immediate data or the key to invalidate, in big-endian order.
    pub immediate: [u8; 4],
}

/// How far `psn` is ahead of `other`, on sequence numbers that wrap.
#[inline]
pub fn distance(psn: u32, other: u32) -> i32 {
    (psn.wrapping_sub(other) << 8).cast_signed() >> 8
}

/// How many packets, and so sequence numbers, `length` bytes take.
#[inline]
pub fn packets(length: usize, mtu: usize) -> u32 {
    length.div_ceil(mtu).max(1).try_into().unwrap_or(u32::MAX)
}

impl Frame {
    /// The headers that follow the base one, in order.
    #[inline]
    fn extensions(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let opcode =
            if let Operation::Request(opcode) = self.operation { opcode } else { Opcode::NOP };
        let answers = match self.operation {
            Operation::ReadResponse => self.first || self.last,
            _ => opcode == Opcode::NOP,
        };
        let marked = [Opcode::SEND_IMMEDIATE, Opcode::WRITE_IMMEDIATE, Opcode::SEND_INVALIDATE];
        let all = [
            (self.service == Service::UD, self.datagram.as_mut_bytes()),
            (
                self.first && opcode.has_remote_segment() && !opcode.is_atomic(),
                self.remote.as_mut_bytes(),
            ),
            (opcode.is_atomic(), self.atomic.as_mut_bytes()),
            (answers, self.acknowledgement.as_mut_bytes()),
            (self.operation == Operation::AtomicAcknowledge, &mut self.original[..]),
            (marked.contains(&opcode), &mut self.immediate[..]),
        ];
        all.into_iter().filter_map(|(present, bytes)| present.then_some(bytes))
    }

    /// Reads a packet without its invariant CRC, and returns its payload too.
    #[inline]
    pub fn parse(packet: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let (base, mut rest) = Base::ref_from_prefix(packet).map_err(|_| Malformed::Length)?;
        let (transport, code) = (base.transport(), base.operation());
        let service = TRANSPORTS
            .iter()
            .find(|(_, known, codes)| *known == transport && codes.contains(&code));
        let known = service.zip(OPERATIONS.get(usize::from(code)).copied().flatten());
        let (&(service, ..), (operation, first, last)) =
            known.ok_or(Malformed::Opcode(transport, code))?;
        if base.version() != 0 || base.partition() != DEFAULT_PARTITION {
            return Err(Malformed::Foreign);
        }
        let (solicited, ack_request, to, psn) =
            (base.solicited(), base.ack_request(), base.to(), base.psn());
        let mut frame = Self {
            service,
            operation,
            first,
            last,
            solicited,
            ack_request,
            to,
            psn,
            ..Self::default()
        };
        for header in frame.extensions() {
            header.copy_from_slice(rest.split_off(..header.len()).ok_or(Malformed::Length)?);
        }
        let carries = match operation {
            Operation::Request(opcode) => !opcode.fetches(),
            operation => operation == Operation::ReadResponse,
        };
        let length =
            rest.len().checked_sub(base.padding()).filter(|&length| carries || length == 0);
        Ok((frame, &rest[..length.filter(|_| rest.len() % 4 == 0).ok_or(Malformed::Length)?]))
    }

    /// The headers for a payload of `length` bytes, and how many of those bytes they take.
    ///
    /// # Panics
    /// If the transport has no such packet.
    #[inline]
    pub fn headers(mut self, length: usize) -> ([u8; MAX_HEADERS], usize) {
        self.operation = match self.operation {
            Operation::Request(Opcode::WRITE_IMMEDIATE) if !self.last => {
                Operation::Request(Opcode::WRITE)
            }
            Operation::Request(Opcode::SEND_IMMEDIATE | Opcode::SEND_INVALIDATE) if !self.last => {
                Operation::Request(Opcode::SEND)
            }
            operation => operation,
        };
        let shape = Some((self.operation, self.first, self.last));
        let code =
            (0..).zip(OPERATIONS).find(|(_, known)| *known == shape).expect("a known operation").0;
        let transport =
            TRANSPORTS.iter().find(|known| known.0 == self.service).expect("a known transport").1;
        let base = Base::new()
            .with_transport(transport)
            .with_operation(code)
            .with_solicited(self.solicited && self.last)
            .with_migrated(true)
            .with_padding(length.wrapping_neg() % 4)
            .with_full_member(true)
            .with_partition(DEFAULT_PARTITION)
            .with_to(self.to)
            .with_ack_request(self.ack_request)
            .with_psn(self.psn);
        let (mut bytes, mut used) = ([0; MAX_HEADERS], size_of::<Base>());
        bytes[..used].copy_from_slice(base.as_bytes());
        for header in self.extensions() {
            bytes[used..][..header.len()].copy_from_slice(header);
            used += header.len();
        }
        (bytes, used)
    }

    /// Cuts `length` bytes that this frame would carry into packets, each with its range of them.
    #[inline]
    pub fn cut(
        self,
        length: usize,
        mtu: usize,
    ) -> impl Iterator<Item = (Self, std::ops::Range<usize>)> {
        (0..packets(length, mtu)).map(move |index| {
            let start = index as usize * mtu;
            let (end, psn) = (length.min(start + mtu), self.psn.wrapping_add(index) & PSN_MASK);
            let (first, last) = (self.first && index == 0, self.last && end == length);
            (
                Self { first, last, psn, ack_request: self.ack_request && end == length, ..self },
                start..end,
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_packet_that_is_read_is_written_back_the_same() {
        let (mut random, mut read) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..50_000 {
            let mut packet: Vec<u8> = (0..random.usize(..60)).map(|_| random.u8(..)).collect();
            if let [code, flags, high, low, reserved, _, _, _, ack, ..] = &mut packet[..] {
                (*code, *flags, *high, *low) = (*code & 0x7f, *flags & 0x30 | 0x40, 0xff, 0xff);
                (*reserved, *ack) = (0, *ack & 0x80);
            }
            let Ok((frame, payload)) = Frame::parse(&packet) else { continue };
            let (headers, length) = frame.headers(payload.len());
            assert_eq!([&headers[..length], payload].concat(), packet[..length + payload.len()]);
            read += 1;
        }
        assert!(read > 500, "{read}");
    }

    #[test]
    fn only_the_ends_of_a_message_are_marked() {
        let operation = Operation::Request(Opcode::WRITE_IMMEDIATE);
        let whole = Frame { operation, first: true, last: true, psn: PSN_MASK, ..Frame::default() };
        let shape = |(frame, range): (Frame, std::ops::Range<usize>)| {
            let (headers, length) = frame.headers(range.len());
            (headers[0], length, frame.psn, range.len())
        };
        let shapes: Vec<_> = whole.cut(2049, 1024).map(shape).collect();
        assert_eq!(shapes, [(6, 28, PSN_MASK, 1024), (7, 12, 0, 1024), (9, 16, 1, 1)]);
        assert_eq!((distance(1, PSN_MASK), distance(PSN_MASK, 1)), (2, -2));
    }
}
