//! The one place where the driver's reasons become the errnos that Linux gives.

use rustix::io::Errno;
use umlx5_driver::Error;
use umlx5_hw::PinError;
use umlx5_hw::command::Status;

/// Why a command fails.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error(transparent)]
    Driver(#[from] Error),
    #[error(transparent)]
    System(#[from] Errno),
    #[error("the command is too short for its structure")]
    Short,
    #[error("{0} is not valid")]
    Invalid(&'static str),
    #[error("there is no {0} with handle {1}")]
    Handle(&'static str, u32),
    #[error("the {0} is still in use")]
    Busy(&'static str),
    #[error("{0} is not supported")]
    Unsupported(&'static str),
    #[error("the method is not known, and the library may have an older way")]
    UnknownMethod,
    #[error("no region has the key")]
    UnknownKey,
    #[error("the region belongs to another protection domain")]
    ForeignKey,
    /// The program gets the status in the answer to its own mailbox.
    #[error(transparent)]
    Firmware(umlx5_hw::CommandError),
}

impl Failure {
    pub(crate) fn errno(&self) -> Errno {
        match self {
            Self::Driver(error) => of_driver(error),
            Self::System(errno) => *errno,
            Self::Short => Errno::NOSPC,
            Self::Invalid(_) | Self::Handle(..) => Errno::INVAL,
            Self::Busy(_) => Errno::BUSY,
            Self::Unsupported(_) => Errno::OPNOTSUPP,
            Self::UnknownMethod => Errno::PROTONOSUPPORT,
            Self::UnknownKey => Errno::NOENT,
            Self::ForeignKey => Errno::PERM,
            Self::Firmware(_) => Errno::REMOTEIO,
        }
    }
}

fn of_driver(error: &Error) -> Errno {
    match error {
        Error::Command(error) => match error.status {
            Status::RESOURCE_BUSY => Errno::BUSY,
            Status::LIMIT_EXCEEDED => Errno::NOMEM,
            Status::BAD_OPCODE
            | Status::BAD_PARAMETER
            | Status::BAD_RESOURCE
            | Status::BAD_QP_STATE => Errno::INVAL,
            _ => Errno::IO,
        },
        Error::Pin(PinError::Limit { .. }) | Error::Injected => Errno::NOMEM,
        Error::Pin(_) | Error::Umr { .. } | Error::Outside { .. } => Errno::FAULT,
        Error::CardDead | Error::Lost(_) => Errno::IO,
        Error::UmrTimeout(_) => Errno::TIMEDOUT,
        Error::Thread(_) => Errno::AGAIN,
        Error::Unsupported(_) => Errno::OPNOTSUPP,
        Error::ForbiddenMask(_) | Error::ReadOnly(_) => Errno::PERM,
        _ => Errno::INVAL,
    }
}

pub(crate) fn of_connection(error: umlx5_cm::Error) -> Errno {
    use umlx5_cm::Error;
    match error {
        Error::PrivateData { .. } | Error::State(_) => Errno::INVAL,
        Error::Established => Errno::ISCONN,
        // Linux's answer where either address is a wildcard is not the one that a socket gives.
        Error::InUse { wanted, held }
            if !wanted.address.is_wildcard() && !held.address.is_wildcard() =>
        {
            Errno::ADDRINUSE
        }
        Error::InUse { .. } | Error::NotLocal(_) | Error::Exhausted(_) => Errno::ADDRNOTAVAIL,
        Error::NoRoute(_) => Errno::NODEV,
        Error::Privileged(_) => Errno::ACCESS,
        Error::Host(_) => Errno::NOMEM,
        Error::Driver(error) => of_driver(&error),
    }
}

pub(crate) fn valid(holds: bool, what: &'static str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Invalid(what)) }
}

pub(crate) fn unless(asked: bool, feature: &'static str) -> Result<(), Failure> {
    if asked { Err(Failure::Unsupported(feature)) } else { Ok(()) }
}
