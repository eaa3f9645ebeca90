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
mod datagram;
mod link;
mod managed;
mod op;
mod options;
mod pair;
mod queues;
mod receive;
mod send;
mod shared;
mod slots;
mod state;
mod xrc;

pub use address::Address;
pub use batch::Batch;
pub use completion::{Cause, Completion, Failure, Operation, Status};
pub use cq::CompletionQueue;
pub use datagram::{AddressHandle, Group};
pub(crate) use link::{Epoch, Identity, Link};
pub use op::{Data, Op};
pub(crate) use options::PORT;
pub use options::{QueuePairOptions, Transport};
pub use pair::QueuePair;
pub use shared::{SharedReceiveOptions, SharedReceiveQueue};
pub use state::{Peer, State};
pub use xrc::{XrcDomain, XrcTarget};
