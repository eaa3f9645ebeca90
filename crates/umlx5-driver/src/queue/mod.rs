//! Completion queues and queue pairs, and the rings of those that the driver fills itself.

mod attributes;
mod cq;
mod memory;
mod qp;
mod ring;
mod srq;
mod target;

pub use attributes::{Attributes, Mask, Transport};
pub use cq::{Cq, CqConfig};
pub use memory::QueueMemory;
pub use qp::{Qp, QpConfig, Scatter};
pub use ring::{CqRing, ReceiveRing, SendRing, SharedRing};
pub use srq::{Srq, SrqConfig, Xrcd};
pub use target::Dct;
