//! Why a call is refused, and how it gives back what it was given.

use std::fmt;
use std::net::SocketAddr;
use std::ops::{Bound, Range, RangeBounds};

pub use umlx5_cm::Error as ConnectionError;
use umlx5_driver as driver;

use crate::Failure;

/// The result of a call that takes nothing by value.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each message is one line that names the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error("{0}")]
    Open(Box<dyn std::error::Error + Send + Sync>),
    #[error("cannot read the port's counters: {0}")]
    Counters(Box<dyn std::error::Error + Send + Sync>),
    #[error("this card does not support {0}")]
    Unsupported(&'static str),
    #[error("{what} is {value}, and the limit is {limit}")]
    Limit { what: &'static str, value: usize, limit: usize },
    #[error("{0}")]
    Invalid(&'static str),
    #[error("the range {}..{} does not lie within {length} bytes", range.start, range.end)]
    Range { range: Range<usize>, length: usize },
    #[error("cannot allocate {length} bytes: {cause}")]
    Allocation { length: usize, cause: std::io::Error },
    #[error("there are no bytes to register")]
    Empty,
    #[error("the region is still lent to a slice, a window or an operation")]
    Lent,
    #[error("the region lost its key in an earlier failure")]
    Lost,
    #[error("the memory is registered in another domain")]
    WrongDomain,
    #[error("the key is tied to another queue pair")]
    WrongQueuePair,
    #[error("the peer invalidated key {0:#x}, which is not one of this mapping's")]
    WrongKey(u32),
    #[error("the queue pair is not connected yet")]
    NotConnected,
    #[error("the work queue is full until more of its completions are polled")]
    QueueFull,
    #[error("the memory needs {needed} keys, and the pool has {free} free")]
    PoolEmpty { needed: usize, free: usize },
    #[error("nothing came in time")]
    TimedOut,
    #[error(
        "{0:?} is not an address, which is LID:QPN:PSN:GID in 4, 6, 6 and 32 hexadecimal digits"
    )]
    Address(String),
    #[error("not an IP address and port: {0}")]
    SocketAddress(std::io::Error),
    #[error("nobody listens at {0}")]
    NoListener(SocketAddr),
    /// `reason` is that of the InfiniBand specification: 28 if the peer's program refused, or died.
    /// The private data is padded with zeros.
    #[error("the peer refused the connection, for reason {reason}")]
    Refused { reason: u16, private_data: Vec<u8> },
    #[error("{0}")]
    NoRoute(crate::Cause),
    #[error("the peer does not answer")]
    Unreachable,
    #[error("the peer has disconnected or died")]
    Disconnected,
    #[error(transparent)]
    Connection(#[from] ConnectionError),
    #[error("the card is in internal error")]
    DeviceFailed,
    #[error(transparent)]
    Failed(#[from] Failure),
    #[error(transparent)]
    Driver(DriverError),
}

/// A refusal by the driver or the firmware. Its message names the cause.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct DriverError(Box<driver::Error>);

#[doc(hidden)]
impl From<driver::Error> for Error {
    #[cold]
    fn from(error: driver::Error) -> Self {
        match error {
            driver::Error::Unsupported(feature) => Self::Unsupported(feature),
            driver::Error::Limit { what, value, limit } => Self::Limit { what, value, limit },
            driver::Error::Empty => Self::Empty,
            driver::Error::Lost(_) => Self::Lost,
            driver::Error::CardDead => Self::DeviceFailed,
            error => Self::Driver(DriverError(error.into())),
        }
    }
}

/// An error, with what the call was given by value. `?` turns it into the [`Error`] alone.
pub struct Rejected<T> {
    /// Why the call failed.
    pub error: Error,
    /// What it was given. Memory that a failing card might still reach has been taken out of it.
    pub value: T,
}

impl<T> Rejected<T> {
    #[cold]
    pub(crate) fn new(error: impl Into<Error>, value: T) -> Self {
        Self { error: error.into(), value }
    }
}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejected").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> std::error::Error for Rejected<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

/// As `?`, for a call that must give `$value` back.
macro_rules! or_reject {
    ($result:expr, $value:expr) => {
        match $result {
            Ok(answer) => answer,
            Err(error) => return Err($crate::Rejected::new(error, $value)),
        }
    };
}
pub(crate) use or_reject;

#[inline]
pub(crate) fn at_most(what: &'static str, value: usize, limit: usize) -> Result<()> {
    if value <= limit { Ok(()) } else { Err(Error::Limit { what, value, limit }) }
}

#[inline]
pub(crate) fn require(condition: bool, otherwise: impl FnOnce() -> Error) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise()) }
}

/// The offsets that `range` picks among `length` bytes.
#[inline]
pub(crate) fn within(range: impl RangeBounds<usize>, length: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => length,
    };
    require(start <= end && end <= length, || Error::Range { range: start..end, length })?;
    Ok(start..end)
}

/// As [`within`], where a wrong range is a bug in the caller, as it is in indexing.
#[inline]
#[track_caller]
pub(crate) fn index(range: impl RangeBounds<usize>, length: usize) -> Range<usize> {
    match within(range, length) {
        Ok(range) => range,
        Err(error) => panic!("{error}"),
    }
}
