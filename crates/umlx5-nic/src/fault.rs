//! Why a work request fails. These become syndromes only when a completion or a NAK is written.

#![expect(missing_docs, reason = "the messages are the documentation")]

use std::fmt;
use std::ops::Range;

use umlx5_hw::cq::Syndrome;
use umlx5_hw::mkey::Rights;
use umlx5_hw::wqe::{Opcode, UmrMask};
use umlx5_hw::{Cqn, Mkey, Pdn, Qpn};

/// Why a queue pair entered the error state.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    #[error("malformed work request: {0}")]
    Wqe(#[from] WqeFault),
    #[error("a message of {length} bytes is longer than the limit of {limit}")]
    TooLong { length: usize, limit: usize },
    #[error("a message of {length} bytes does not fit the {room} bytes of its receive buffer")]
    ShortReceive { length: usize, room: usize },
    #[error("local key {0}: {1}")]
    LocalKey(Mkey, KeyFault),
    #[error("remote key {0}: {1}")]
    RemoteKey(Mkey, KeyFault),
    #[error("a request's own buffer cannot be used: {0}")]
    LocalMemory(Inaccessible),
    #[error("a peer's request cannot be carried out: {0}")]
    RemoteMemory(Inaccessible),
    #[error("cannot rewrite key {0}: {1}")]
    Umr(Mkey, UmrFault),
    #[error("cannot set a PSV: {0}")]
    Psv(#[from] SignatureFault),
    #[error("dynamically connected transport does not reach another host")]
    DynamicAcrossHosts,
    #[error("the request carried the wrong DC access key")]
    AccessKey,
    #[error("the queue pair's access flags do not let its peer {0:?}")]
    NotEnabled(Opcode),
    #[error("an atomic operation needs 8 aligned bytes, not those at {0:#x}")]
    Misaligned(usize),
    #[error("shared receive queue {0:#x} does not exist, or is in another XRC domain")]
    NoSharedQueue(u32),
    #[error("a packet from the peer makes no sense")]
    BadPacket,
    #[error("the peer refused it: {}", suspects(*.0))]
    Refused(Syndrome),
    #[error("queue pair {0} does not answer: it is gone, not ready, or connected differently")]
    Unanswered(Qpn),
    #[error("queue pair {0} has no receive buffer posted")]
    NotReady(Qpn),
    #[error("completion queue {0} overflowed")]
    CqOverrun(Cqn),
    #[error("the fault fail-{} was injected", if *.0 == Opcode::UMR { "umr" } else { "request" })]
    Injected(Opcode),
    #[error(transparent)]
    Fabric(#[from] umlx5_fabric::Error),
}

impl Fault {
    /// What the completion of the failed request says here.
    pub(crate) fn syndrome(&self) -> Syndrome {
        match self {
            Self::TooLong { .. } | Self::ShortReceive { .. } => Syndrome::LOCAL_LENGTH,
            Self::LocalKey(..) | Self::LocalMemory(_) => Syndrome::LOCAL_PROTECTION,
            Self::Umr(..) | Self::Injected(Opcode::UMR) => Syndrome::BIND,
            Self::Refused(syndrome) => *syndrome,
            Self::Unanswered(_) => Syndrome::RETRY_EXCEEDED,
            Self::NotReady(_) => Syndrome::RNR_RETRY_EXCEEDED,
            _ => Syndrome::LOCAL_OPERATION,
        }
    }

    /// What a responder tells the requester, which is all that a NAK could say.
    pub(crate) fn nak(&self) -> Syndrome {
        match self {
            Self::RemoteKey(..) | Self::RemoteMemory(_) => Syndrome::REMOTE_ACCESS,
            Self::ShortReceive { .. }
            | Self::NotEnabled(_)
            | Self::Misaligned(_)
            | Self::NoSharedQueue(_)
            | Self::BadPacket => Syndrome::REMOTE_INVALID_REQUEST,
            _ => Syndrome::REMOTE_OPERATION,
        }
    }
}

/// All that a requester can tell from a NAK.
fn suspects(nak: Syndrome) -> &'static str {
    match nak {
        Syndrome::REMOTE_ACCESS => "the key is not valid there for this range and this right",
        Syndrome::REMOTE_INVALID_REQUEST => {
            "its receive buffer is too short, or its queue pair does not take such a request"
        }
        _ => "it could not use its own receive buffer or queues",
    }
}

/// How an access misses what a key covers.
fn outside(address: usize, length: usize, start: usize, covered: usize) -> String {
    let access = format!("an access of {} at {address:#x}", Bytes(length));
    let Some(offset) = address.checked_sub(start) else {
        return format!("{access} starts {} before the key", Bytes(start - address));
    };
    match offset.checked_add(length) {
        Some(end) => format!("{access} ends {} past the key", Bytes(end.saturating_sub(covered))),
        None => format!("{access} wraps round the address space past the key"),
    }
}

/// A number of bytes, with its unit.
pub(crate) struct Bytes(pub(crate) usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} byte{}", self.0, if self.0 == 1 { "" } else { "s" })
    }
}

/// Memory that a key permits but that is not pinned turned out not to be there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the memory at {0:#x} is not mapped, or not for this access")]
pub struct Inaccessible(pub usize);

/// What is wrong with a WQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum WqeFault {
    #[error("it names queue pair {qpn} and index {index}, but stands at {expected}")]
    Misplaced { qpn: Qpn, index: u16, expected: u16 },
    #[error("it has {0} segments, which is none, too many, or more than were posted")]
    Size(usize),
    #[error("it ends inside a segment that it needs")]
    Truncated,
    #[error("this queue pair does not carry out {0:?}")]
    Opcode(Opcode),
    #[error("data that comes back cannot land inline")]
    InlineTarget,
}

/// Why a key does not permit an access.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyFault {
    #[error("it has been destroyed, or was never this device's")]
    Unknown,
    #[error("it is out of date, and has been replaced by {0}")]
    Tag(Mkey),
    #[error("it has been deregistered or invalidated")]
    Free,
    #[error("it belongs to protection domain {key}, and the queue pair to {queue_pair}")]
    Domain { key: Pdn, queue_pair: Pdn },
    #[error("it is bound to queue pair {0}")]
    Bound(Qpn),
    #[error("it lacks the right {}", .0.iter_names().map(|(name, _)| name).collect::<Vec<_>>().join(" | "))]
    Right(Rights),
    #[error("{}, which covers {} at {start:#x}", outside(*address, *length, *start, *covered), Bytes(*covered))]
    Range { address: usize, length: usize, start: usize, covered: usize },
    #[error("its table has no entry for {0:#x}")]
    Untranslated(usize),
    #[error("its piece with key {0} fails: {1}")]
    Piece(Mkey, Box<KeyFault>),
    #[error("indirect keys nest deeper than {0}")]
    TooDeep(u8),
    #[error("its memory at {0:#x} was unmapped or replaced after it was registered")]
    Unmapped(usize),
    #[error("on-demand key {key} has no pages for {range:#x?}")]
    Absent { key: Mkey, range: Range<usize>, write: bool },
    #[error("it cannot be invalidated by a peer")]
    NoRemoteInvalidation,
    #[error("it is a signature key over another, or one of too many in a message")]
    SignedTwice,
}

/// Why a UMR is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum UmrFault {
    #[error(transparent)]
    Key(#[from] KeyFault),
    #[error("it was not made for UMR")]
    Fixed,
    #[error("only the driver may rewrite a key of pages, or change a key's domain")]
    Privilege,
    #[error("this card cannot change {0:?} by UMR")]
    Mask(UmrMask),
    #[error("this card cannot load an indirect key by UMR")]
    Indirect,
    #[error("it is in use, and must be invalidated first")]
    Live,
    #[error("this card cannot load a table from octoword {0} on")]
    Offset(usize),
    #[error("it holds {capacity} octowords of table, not {needed}")]
    Overflow { needed: usize, capacity: usize },
    #[error("the table is not whole, aligned blocks of 64 bytes in the stated place")]
    Table,
    #[error("pages of 2^{0} bytes are not supported")]
    PageSize(u8),
    #[error("its range runs past the end of the address space")]
    Wraps,
    #[error(transparent)]
    Signature(#[from] SignatureFault),
}

/// Why signatures cannot be set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SignatureFault {
    #[error("it was not made for signatures")]
    PlainKey,
    #[error("there is no PSV {0:#x} in this protection domain")]
    Psv(u32),
    #[error("the card does not support {0}")]
    Unsupported(&'static str),
}
