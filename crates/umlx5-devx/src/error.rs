//! Why a card cannot be opened, or a command cannot be carried out.

use std::io;

use umlx5_hw::command::Status;

/// Why a card cannot be opened, or a command cannot be carried out.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error("real cards need rdma-core 33 or later: {0}")]
    Library(String),
    #[error("rdma-core has no mlx5 device {name:?}; it has {}", if found.is_empty() { "none".into() } else { found.join(", ") })]
    NoDevice { name: String, found: Vec<String> },
    #[error("the port has no RoCEv2 address: give its network interface an IP address")]
    NoAddress,
    #[error("{0} failed: {1}")]
    Call(&'static str, io::Error),
    #[error("the firmware refused it with syndrome {syndrome:#x}")]
    Firmware { status: Status, syndrome: u32 },
    #[error("a user process cannot have {0} on a real card")]
    Privileged(&'static str),
    #[error("there is no such object")]
    Unknown,
    #[error("the mailbox or its answer is too short")]
    Short,
}

impl Error {
    /// `call` has failed and set `errno`.
    pub(crate) fn last(call: &'static str) -> Self {
        Self::Call(call, io::Error::last_os_error())
    }

    /// The outcome of a `call` that returns zero or an errno.
    pub(crate) fn check(call: &'static str, result: i32) -> Result<(), Self> {
        match result {
            0 => Ok(()),
            ..0 => Err(Self::last(call)),
            errno => Err(Self::Call(call, io::Error::from_raw_os_error(errno))),
        }
    }

    pub(crate) fn status(&self) -> Status {
        match self {
            Self::Firmware { status, .. } => *status,
            Self::Privileged(_) => Status::BAD_OPCODE,
            Self::Unknown => Status::BAD_RESOURCE,
            Self::Short => Status::BAD_INPUT_LENGTH,
            Self::Call(_, cause) => match cause.kind() {
                io::ErrorKind::OutOfMemory => Status::LIMIT_EXCEEDED,
                io::ErrorKind::ResourceBusy => Status::RESOURCE_BUSY,
                _ => Status::BAD_PARAMETER,
            },
            _ => Status::INTERNAL_ERROR,
        }
    }
}
