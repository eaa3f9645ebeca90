//! Why a call is refused.

use crate::{Address, Endpoint};

/// Why a call is refused. What goes wrong later is an [`Event`](crate::Event).
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error("the private data is {length} bytes, and the limit is {limit}")]
    PrivateData { length: usize, limit: usize },
    #[error("the connection is in no state to {0}")]
    State(&'static str),
    #[error("the connection is established already")]
    Established,
    #[error("{0} is not an address of this machine")]
    NotLocal(Address),
    #[error("the device has no route to {0}")]
    NoRoute(Address),
    #[error("{wanted} is in use, by whoever has bound {held}")]
    InUse { wanted: Endpoint, held: Endpoint },
    #[error("only root may bind port {0}, which is below 1024")]
    Privileged(u16),
    #[error("there is no free {0}")]
    Exhausted(&'static str),
    #[error("{0}")]
    Host(Box<dyn std::error::Error + Send + Sync>),
    #[error(transparent)]
    Driver(#[from] umlx5_driver::Error),
}
