//! Why something failed.

use std::io;
use std::path::PathBuf;

use crate::iu::{LogoutReason, RejectReason, ResponseCode};
use crate::scsi::{Sense, Status};

/// The result of most calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or a command failed. Each message is one line that names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error(transparent)]
    Rdma(#[from] umlx5::Error),
    #[error(transparent)]
    System(#[from] io::Error),
    #[error("{0}")]
    Invalid(&'static str),
    #[error("{what} is {value}, and must be from {least} to {most}")]
    Limit { what: &'static str, value: usize, least: usize, most: usize },
    #[error("cannot serve '{}': {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot listen at '{}': {cause}", path.display())]
    Socket { path: PathBuf, cause: io::Error },

    #[error("the target rejected the login: {0}")]
    Rejected(RejectReason),
    #[error("the target ended the connection: {0}")]
    LoggedOut(LogoutReason),
    #[error("the peer broke the protocol: {0}")]
    Protocol(&'static str),
    #[error("the target cannot be reached: {0}")]
    Unreachable(String),
    #[error("the target did not answer in time")]
    TimedOut,

    #[error("the target has no disk at LUN {0}")]
    NoSuchDisk(u16),
    #[error("the target now serves another disk at LUN {0}")]
    Replaced(u16),
    #[error("the disk is read-only")]
    ReadOnly,
    #[error("the disk does not support {0}")]
    Unsupported(&'static str),
    #[error("{length} bytes at offset {offset} are not whole blocks of {block_size}")]
    Unaligned { offset: u64, length: u64, block_size: usize },
    #[error("{length} bytes at offset {offset} are not all on a disk of {size}")]
    OutOfRange { offset: u64, length: u64, size: u64 },
    #[error("the disk reports {0}")]
    Sense(Sense),
    #[error("the command ended with the status {0}")]
    Status(Status),
    #[error("the target did not take the command: {0}")]
    NotTaken(ResponseCode),
    #[error("the target moved another number of bytes than was asked for")]
    WrongLength,
}

impl<T> From<umlx5::Rejected<T>> for Error {
    fn from(rejected: umlx5::Rejected<T>) -> Self {
        rejected.error.into()
    }
}

impl From<umlx5::Failure> for Error {
    fn from(failure: umlx5::Failure) -> Self {
        Self::Rdma(failure.into())
    }
}

pub(crate) fn within(what: &'static str, value: usize, least: usize, most: usize) -> Result<()> {
    let fits = (least..=most).contains(&value);
    if fits { Ok(()) } else { Err(Error::Limit { what, value, least, most }) }
}
