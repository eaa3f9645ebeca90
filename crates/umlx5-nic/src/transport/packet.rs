//! What travels on a link.
//!
//! A message is cut into packets of [`MAX_PAYLOAD`] bytes, and a read is asked for in pieces of that
//! size, so that the responder keeps nothing between them. Sequence numbers count these packets, from
//! the PSN that the program chose.

use umlx5_fabric::{Header, MAX_PAYLOAD};
use umlx5_hw::cq::Syndrome;
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::Service;
use umlx5_hw::wqe::Opcode;
use umlx5_hw::{Mkey, PAGE_SIZE, Qpn};

use super::pace::MAX_DIRECT;

/// In place of a transport: the payload is a sender's GID, and its packet from the wire.
pub(super) const RELAYED: Service = Service(0xff);

#[inline]
pub(crate) fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[inline]
#[expect(clippy::cast_possible_truncation, reason = "each half is 32 bits")]
pub(crate) fn halves(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

/// How a packet moves its part of a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Manner {
    /// The bytes travel in it, or in its reply.
    #[default]
    Carrying,
    /// It moves nothing, and its reply says where the send will land.
    Asking,
    /// It names memory of the requester's, for the responder to copy.
    Lending,
}

/// The default is a packet for nobody.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Packet {
    pub(super) opcode: Opcode,
    pub(super) service: Service,
    /// It is the first of its message.
    pub(super) first: bool,
    /// Its sender has no other unanswered, so it cannot be one that follows a gap.
    pub(super) opening: bool,
    pub(super) manner: Manner,
    pub(super) solicited: bool,
    pub(super) to: Qpn,
    pub(super) from: Qpn,
    pub(super) sequence: u32,
    /// The bytes of the message from this packet on. The first packet thus tells them all.
    pub(super) remaining: usize,
    /// Those that this packet moves.
    pub(super) length: usize,
    pub(super) immediate: u32,
    /// For a datagram, its Q_Key.
    pub(super) key: Mkey,
    /// The I/O address of this packet's first byte. A datagram keeps what it has of a path here.
    pub(super) address: usize,
    /// For XRC.
    pub(super) shared_queue: u32,
}

impl Packet {
    /// The packet that moves as much of the rest as a link takes in this manner.
    #[inline]
    pub(super) fn moving(self, manner: Manner) -> Self {
        let length = match manner {
            Manner::Carrying => self.remaining.min(MAX_PAYLOAD),
            Manner::Asking => 0,
            Manner::Lending => (self.remaining / 2).min(MAX_DIRECT) / PAGE_SIZE * PAGE_SIZE,
        };
        Self { manner, length, ..self }
    }

    #[inline]
    pub(super) fn is_last(&self) -> bool {
        self.length == self.remaining && self.manner == Manner::Carrying
    }

    /// Whether its reply carries data for the requester's memory.
    #[inline]
    pub(super) fn brings_data(&self) -> bool {
        self.opcode.fetches() && self.manner == Manner::Carrying
    }

    /// The right that it needs of the requester's own memory.
    #[inline]
    pub(super) fn local_need(&self) -> Rights {
        if self.opcode.fetches() { Rights::LOCAL_WRITE } else { Rights::LOCAL_READ }
    }

    #[inline]
    pub(super) fn encode(&self) -> Header {
        let flags = u32::from(self.opening) << 4
            | u32::from(self.first) << 3
            | (self.manner as u32) << 1
            | u32::from(self.solicited);
        let words = [
            join(self.to.0 << 8 | u32::from(self.opcode.0), self.from.0 << 8 | flags),
            u64::from(self.sequence) | (self.remaining as u64) << 32,
            join(self.immediate, self.key.0),
            self.address as u64,
        ];
        (words, self.shared_queue << 8 | u32::from(self.service.0))
    }

    #[inline]
    pub(super) fn decode((header, tail): Header) -> Self {
        let [(to, from), (sequence, remaining), (immediate, key), _] = header.map(halves);
        Self {
            opcode: Opcode(to.to_le_bytes()[0]),
            service: Service(tail.to_le_bytes()[0]),
            shared_queue: tail >> 8,
            first: from >> 3 & 1 != 0,
            opening: from >> 4 & 1 != 0,
            solicited: from & 1 != 0,
            to: Qpn(to >> 8),
            from: Qpn(from >> 8),
            sequence,
            remaining: remaining as usize,
            immediate,
            key: Mkey(key),
            address: header[3].try_into().unwrap_or(0),
            ..Self::default()
        }
        .moving(match from >> 1 & 3 {
            0 => Manner::Carrying,
            1 => Manner::Asking,
            _ => Manner::Lending,
        })
    }
}

/// What became of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Done,
    /// No queue pair expected it. On a wire the requester would hear nothing.
    Dropped,
    /// No receive WQE was posted. It carries the code of the time to wait.
    NotReady(u8),
    /// The responder has failed, with this to say.
    Refused(Syndrome),
    /// The requester carried it out itself, because the responder was stopped.
    Rescued,
    /// The responder cannot reach the memory that it lends.
    Declined,
}

impl Verdict {
    #[inline]
    pub(super) fn encode(self) -> u16 {
        let (kind, detail) = match self {
            Self::Done => (0, 0),
            Self::Dropped => (1, 0),
            Self::NotReady(timer) => (2, timer),
            Self::Refused(syndrome) => (3, syndrome.0),
            Self::Rescued => (4, 0),
            Self::Declined => (5, 0),
        };
        u16::from_le_bytes([kind, detail])
    }

    #[inline]
    pub(super) fn decode(word: u16) -> Self {
        match word.to_le_bytes() {
            [0, ..] => Self::Done,
            [2, timer] => Self::NotReady(timer),
            [3, syndrome] => Self::Refused(Syndrome(syndrome)),
            [4, ..] => Self::Rescued,
            [5, ..] => Self::Declined,
            _ => Self::Dropped,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_and_verdicts_survive_the_link() {
        let packet = Packet {
            opcode: Opcode::WRITE_IMMEDIATE,
            manner: Manner::Lending,
            service: Service::XRC,
            first: false,
            opening: true,
            shared_queue: 0xab_cdef,
            solicited: true,
            to: Qpn(0xff_fffe),
            from: Qpn(0x80_0001),
            sequence: u32::MAX,
            remaining: 1 << 30,
            length: MAX_DIRECT,
            immediate: 0xdead_beef,
            key: Mkey(0xffff_ff01),
            address: usize::MAX - 1,
        };
        assert_eq!(Packet::decode(packet.encode()), packet);
        let refused = Verdict::Refused(Syndrome::REMOTE_ACCESS);
        for verdict in [
            Verdict::Done,
            Verdict::Dropped,
            Verdict::NotReady(31),
            refused,
            Verdict::Rescued,
            Verdict::Declined,
        ] {
            assert_eq!(Verdict::decode(verdict.encode()), verdict);
        }
    }
}
