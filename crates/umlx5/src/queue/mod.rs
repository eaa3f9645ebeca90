//! Queue pairs and completion queues.
//!
//! A work queue lives inside the completion queue that it reports to, under that queue's one lock. So
//! posting and polling each take one lock, and neither holds it while the card works. Whatever a
//! request uses is owned by its slot in the work queue, which is emptied only by a completion or once
//! the card has stopped the queue pair.

mod address;
mod batch;
mod completion;
mod cq;
mod link;
mod managed;
mod op;
mod options;
mod pair;
mod queues;
mod receive;
mod send;

pub use address::Address;
pub use batch::Batch;
pub use completion::{Cause, Completion, Failure, Operation, Status};
pub use cq::CompletionQueue;
pub(crate) use cq::block_on;
pub(crate) use link::{Epoch, Identity, Link};
pub use op::{Data, Op};
pub use options::QueuePairOptions;
pub use pair::QueuePair;
