//! The mlx5 driver: what Linux's `mlx5_ib` does, on any [`umlx5_hw::Hca`].
//!
//! Its heart is memory registration. Making a key is a slow firmware command, so keys are made ahead
//! and kept in a [cache]. A [`Region`] takes one, has a work request on a private queue pair
//! (a UMR) load it with the memory's pages, and has another revoke it before it goes back.
//!
//! Every object keeps its parents alive, and is destroyed on the card before its memory is let go.

pub mod cache;
mod device;
mod error;
mod events;
mod firmware;
mod key;
#[cfg(test)]
mod model_checks;
mod passthrough;
mod pin;
mod queue;
mod region;
mod sync;
mod umr;

pub use device::{Device, DoorbellPage, Pd};
pub use error::Error;
pub use events::{Listener, Subject, Subscription};
pub use pin::{Extent, Pin};
pub use queue::{
    Attributes, Cq, CqConfig, CqRing, Dct, Mask, Qp, QpConfig, QueueMemory, ReceiveRing, Scatter,
    SendRing, SharedRing, Srq, SrqConfig, Transport, Xrcd,
};
pub use region::{
    DeviceMemory, FastRegion, Fmr, IndirectKey, Interleave, Path, Region, Registration, Source,
    Stripe, Uncached,
};
pub use umr::Umr;
