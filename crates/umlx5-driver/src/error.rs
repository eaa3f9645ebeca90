//! Why the driver refuses or fails. Errnos are the business of whoever stands in for the kernel.

use umlx5_hw::cq::Syndrome;
use umlx5_hw::qp::QpState;
use umlx5_hw::wqe::UmrMask;
use umlx5_hw::{Cause, CommandError, Mkey, PinError};

use crate::Mask;

/// Why the driver refuses or fails.
#[derive(Clone, Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error(transparent)]
    Command(#[from] CommandError),
    #[error(transparent)]
    Pin(#[from] PinError),
    #[error("the card is in internal error")]
    CardDead,
    #[error("the fault fail-registration was injected")]
    Injected,
    #[error("cannot start a thread: {0}")]
    Thread(std::io::ErrorKind),
    #[error("this card does not support {0}")]
    Unsupported(&'static str),
    #[error("{what} is {value}, and the limit is {limit}")]
    Limit { what: &'static str, value: usize, limit: usize },
    #[error("{what} cannot be {value}")]
    Invalid { what: &'static str, value: usize },

    #[error("a region cannot be empty")]
    Empty,
    #[error("{length} bytes at {address:#x} run past the end of the address space")]
    Wraps { address: usize, length: usize },
    #[error(
        "address {address:#x} and I/O address {iova:#x} lie at different places in their pages"
    )]
    Skewed { address: usize, iova: usize },
    #[error("remote writes and atomic operations need the right to write locally too")]
    RemoteWithoutLocal,
    #[error("this card cannot page this region on demand: {0}")]
    NotPageable(&'static str),
    #[error("piece {0} leaves a gap: only the first may start, and the last end, inside a page")]
    Gap(usize),
    #[error("{length} bytes at {address:#x} are outside the region")]
    Outside { address: usize, length: usize },
    #[error("region {0} does not allow writing")]
    ReadOnly(Mkey),
    #[error("key {0} was lost in an earlier failure")]
    Lost(Mkey),

    #[error("this card cannot change {0:?} by UMR")]
    ForbiddenMask(UmrMask),
    #[error("the UMR on key {key} failed with {syndrome:?}{}", because(cause.as_ref()))]
    Umr { key: Mkey, syndrome: Syndrome, cause: Option<Cause> },
    #[error("the UMR on key {0} did not complete in time")]
    UmrTimeout(Mkey),

    #[error("the cache has buckets of order {first} to {last}, not {order}")]
    NoBucket { order: u8, first: u8, last: u8 },
    #[error("a bucket's size, {size}, cannot be below its limit, {limit}")]
    SizeBelowLimit { size: usize, limit: usize },
    #[error("a bucket's size, {size}, cannot be below the {in_use} keys that are in use")]
    SizeBelowUse { size: usize, in_use: usize },

    #[error("a queue pair cannot go from {from} to {to}")]
    Transition { from: QpState, to: QpState },
    #[error("going from {from} to {to} needs {} too", named(*missing))]
    MissingAttributes { from: QpState, to: QpState, missing: Mask },
    #[error("going from {from} to {to} does not take {}", named(*extra))]
    ExtraAttributes { from: QpState, to: QpState, extra: Mask },
}

/// The attributes of `mask`, as verbs names them.
fn named(mask: Mask) -> String {
    let name = |one: Mask| match one.iter_names().next() {
        Some((name, _)) => format!("IBV_QP_{name}"),
        None => format!("{:#x}", one.bits()),
    };
    mask.iter().map(name).collect::<Vec<_>>().join(" | ")
}

fn because(cause: Option<&Cause>) -> String {
    cause.map(|cause| format!(": {cause}")).unwrap_or_default()
}

pub(crate) fn at_most(
    what: &'static str,
    value: impl Into<usize>,
    limit: usize,
) -> Result<(), Error> {
    let value = value.into();
    if value <= limit { Ok(()) } else { Err(Error::Limit { what, value, limit }) }
}

pub(crate) fn needs(supported: bool, feature: &'static str) -> Result<(), Error> {
    if supported { Ok(()) } else { Err(Error::Unsupported(feature)) }
}
