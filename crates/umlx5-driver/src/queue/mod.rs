//! Completion queues and queue pairs, and the rings of those that the driver fills itself.

mod attributes;
mod cq;
mod memory;
mod qp;
mod ring;

pub use attributes::{Attributes, Mask};
pub use cq::{Cq, CqConfig};
pub use memory::QueueMemory;
pub use qp::{Qp, QpConfig};
pub use ring::{CqRing, ReceiveRing, SendRing};
