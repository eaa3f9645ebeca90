//! UMRs: the work requests that rewrite keys, and the private queue that carries the driver's own.

mod queue;
mod request;
mod table;

pub(crate) use queue::UmrQueue;
pub(crate) use request::Mapping;
pub use request::Umr;
pub(crate) use table::Table;
