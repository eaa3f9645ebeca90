//! Why a call or a request failed.

use std::io;
use std::path::PathBuf;

use crate::iu::{LogoutReason, RejectReason};
use crate::scsi::{Sense, Status};

/// The result of a call of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or a request failed. Each message is one line that names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error("cannot use '{}': {cause}", path.display())]
    Path { path: PathBuf, cause: io::Error },
    #[error("{0}")]
    Invalid(&'static str),
    #[error("{what} is {value}, and the limit is {limit}")]
    Limit { what: &'static str, value: u64, limit: u64 },
    #[error("{length} bytes at {offset} are not whole blocks of {block_size}")]
    Unaligned { offset: u64, length: u64, block_size: usize },
    #[error("the disk does not support {0}")]
    Unsupported(&'static str),
    #[error("the target rejected the login: {reason}{}", hint(*.reason))]
    LoginRejected { reason: RejectReason },
    #[error("the target logged out: {0}")]
    LoggedOut(LogoutReason),
    #[error("the target has no disk with LUN {0}")]
    NoSuchDisk(u16),
    #[error("the target now serves a different disk, or a smaller one")]
    DifferentDisk,
    #[error("the target broke the protocol: {0}")]
    Protocol(&'static str),
    #[error("{0}")]
    Sense(Sense),
    #[error("the command ended with the status '{0}'")]
    Status(Status),
    #[error("the target did not answer in time")]
    TimedOut,
    #[error("gave up on the request: {0}")]
    GaveUp(std::sync::Arc<Self>),
    #[error(transparent)]
    Rdma(#[from] umlx5::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn hint(reason: RejectReason) -> &'static str {
    match reason {
        RejectReason::WRONG_TARGET_PORT => " (it needs its own GUID)",
        // Ours gives the first to a stranger, and Linux's the second.
        RejectReason::UNSPECIFIED | RejectReason::TOO_MANY_CHANNELS => {
            " (it may not admit this address)"
        }
        _ => "",
    }
}

impl<T> From<umlx5::Rejected<T>> for Error {
    fn from(rejected: umlx5::Rejected<T>) -> Self {
        Self::Rdma(rejected.error)
    }
}

impl From<umlx5::Failure> for Error {
    fn from(failure: umlx5::Failure) -> Self {
        Self::Rdma(failure.into())
    }
}

pub(crate) fn at_most(what: &'static str, value: u64, limit: u64) -> Result<()> {
    if value <= limit { Ok(()) } else { Err(Error::Limit { what, value, limit }) }
}
