//! What InfiniBand puts on the wire, with no I/O.
//!
//! Chapters and tables are those of the InfiniBand Architecture Specification, volume 1.

pub mod cm;
pub mod frame;
pub mod ip;
pub mod mad;
mod path;
pub mod port;
pub mod roce;

pub use path::PathRecord;
