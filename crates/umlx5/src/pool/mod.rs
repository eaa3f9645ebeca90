//! Pools of keys that are mapped anew for each request.

mod fast;
mod fmr;
mod mapping;
mod runs;

pub(crate) use fast::{FastPool, Load};
pub use fmr::{FmrMapping, FmrPool, FmrPoolOptions};
pub use mapping::Mapping;
