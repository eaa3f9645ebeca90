//! What a finished request reports.

use std::fmt;
use std::num::NonZeroU64;
use std::time::Duration;

pub use umlx5_hw::Cause;
use umlx5_hw::cq::Syndrome;

use super::{Epoch, Identity};
use crate::{Address, Memory, Result};

/// The end of a request, with the memory that it was given.
#[derive(Debug)]
#[must_use]
pub struct Completion {
    /// What the request was posted under.
    pub id: u64,
    /// The [number](crate::QueuePair::number) of its queue pair.
    pub queue_pair: u32,
    /// What it was.
    pub operation: Operation,
    /// Whether it worked. After a failure, all else on its queue pair is flushed.
    pub status: Result<(), Failure>,
    /// The bytes that it moved.
    pub length: usize,
    /// The immediate data that came with a received message.
    pub immediate: Option<u32>,
    /// What it was given, whether it worked or not.
    pub memory: Memory,
    pub(super) note: Note,
    /// In nanoseconds.
    pub(super) time: Option<NonZeroU64>,
}

/// What else the card says of a received message.
#[derive(Clone, Copy, Debug)]
pub(super) enum Note {
    None,
    Invalidation(Invalidation),
    Sender(Address),
}

/// The card's word that a peer invalidated a key. Safe code cannot make one up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Invalidation {
    pub(crate) key: u32,
    pub(crate) queue_pair: Identity,
    /// When the receive that reported it was posted.
    pub(crate) posted: Epoch,
}

impl Completion {
    /// The key that the peer invalidated with a received message.
    #[inline]
    pub fn invalidated_key(&self) -> Option<u32> {
        self.invalidation().map(|invalidation| invalidation.key)
    }

    #[inline]
    pub(crate) fn invalidation(&self) -> Option<Invalidation> {
        if let Note::Invalidation(proof) = self.note { Some(proof) } else { None }
    }

    /// Where a received datagram came from, which serves to [answer](crate::Domain::address_handle).
    #[inline]
    pub fn sender(&self) -> Option<Address> {
        if let Note::Sender(address) = self.note { Some(address) } else { None }
    }

    /// When the card wrote it, if it worked and its queue is
    /// [timed](crate::Device::timed_completion_queue). The software card reads `CLOCK_MONOTONIC`.
    #[inline]
    pub fn timestamp(&self) -> Option<Duration> {
        self.time.map(|nanoseconds| Duration::from_nanos(nanoseconds.get()))
    }

    /// Its memory if it worked, and else its failure.
    #[inline(always)]
    pub fn into_result(self) -> Result<Memory> {
        self.status?;
        Ok(self.memory)
    }
}

/// The kinds of request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A send of any kind.
    Send,
    /// A write, with or without immediate data.
    Write,
    /// A read.
    Read,
    /// An atomic operation.
    Atomic,
    /// A receive, which a send filled.
    Receive,
    /// A receive that a write with immediate data used up. The bytes went where the write said.
    ReceiveWrite,
    /// The binding of a window.
    Bind,
    /// The invalidation of a mapping, or the unbinding of a window.
    Invalidate,
}

/// Why a request failed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// What the card's completion says, as verbs would report it.
    pub status: Status,
    /// The rule whose breaking stopped the queue pair, if the card says. The software card always does,
    /// with a [`Fault`](crate::soft::Fault). For a request that the peer refused, the peer's
    /// [`QueuePair::failure`](crate::QueuePair::failure) says why.
    pub cause: Option<Cause>,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.status)?;
        self.cause.iter().try_for_each(|cause| write!(f, ": {cause}"))
    }
}

impl std::error::Error for Failure {}

/// How a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Status {
    #[error("the request was flushed, as its queue pair has stopped")]
    Flushed,
    #[error("the message is too long")]
    LocalLength,
    #[error("the card cannot carry out the request")]
    LocalOperation,
    #[error("the request's own memory cannot be used")]
    LocalProtection,
    #[error("a key cannot be changed")]
    Bind,
    #[error("the peer found the request invalid")]
    RemoteInvalidRequest,
    #[error("the peer denied access")]
    RemoteAccess,
    #[error("the peer could not carry out the request")]
    RemoteOperation,
    #[error("the peer does not answer")]
    RetryExceeded,
    #[error("the peer posted no receive in time")]
    ReceiverNotReady,
    #[error("the card reports syndrome {0:#x}")]
    Other(u8),
}

impl Status {
    pub(super) fn of(syndrome: Syndrome) -> Self {
        match syndrome {
            Syndrome::FLUSHED => Self::Flushed,
            Syndrome::LOCAL_LENGTH => Self::LocalLength,
            Syndrome::LOCAL_OPERATION => Self::LocalOperation,
            Syndrome::LOCAL_PROTECTION => Self::LocalProtection,
            Syndrome::BIND => Self::Bind,
            Syndrome::REMOTE_INVALID_REQUEST => Self::RemoteInvalidRequest,
            Syndrome::REMOTE_ACCESS => Self::RemoteAccess,
            Syndrome::REMOTE_OPERATION => Self::RemoteOperation,
            Syndrome::RETRY_EXCEEDED => Self::RetryExceeded,
            Syndrome::RNR_RETRY_EXCEEDED => Self::ReceiverNotReady,
            Syndrome(other) => Self::Other(other),
        }
    }
}
