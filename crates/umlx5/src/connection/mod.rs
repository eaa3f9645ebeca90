//! Connections by IP address and port, which stock librdmacm programs can be the other end of.

#![expect(clippy::result_large_err, reason = "a refusal hands the queue pair back")]

mod connecting;
mod link;
mod listener;
mod watched;

use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::Deref;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, future};

use umlx5_cm::Manager;

use crate::wake::block_on;
use crate::{Error, QueuePair, Result};
pub use connecting::Connecting;
use link::{Link, State};
pub use listener::{Listener, Request};

/// A [`QueuePair`] that is tied to a peer, and is stopped when that disconnects or dies.
///
/// Its outstanding requests then complete as [flushed](crate::Status::Flushed), with
/// [`Error::Disconnected`] as their cause. So a loop that keeps a receive posted needs to watch
/// nothing but its completion queue. Dropping it disconnects.
pub struct Connection {
    link: Tether,
    qp: Arc<QueuePair>,
    local: SocketAddr,
    private_data: Vec<u8>,
}

/// The program's hold on a [`Link`].
struct Tether {
    shared: Arc<Link>,
    manager: Manager,
    /// The port of an end that asked for the connection.
    _port: Option<umlx5_cm::Bound>,
}

impl Tether {
    fn poll<T>(
        &self,
        context: &Context<'_>,
        look: impl FnOnce(&mut State) -> Option<T>,
    ) -> Poll<T> {
        let found = self.shared.state.poll(context, look);
        if found.is_pending() {
            self.manager.expect_sleep();
        }
        found
    }

    /// Lets go of the connection, and returns its queue pair.
    fn cut(&self) -> Option<Arc<QueuePair>> {
        self.shared.state.with(|state| state.parts.take()).map(|(_, qp)| qp)
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        self.cut();
    }
}

impl Connection {
    /// This end's address.
    pub fn local_address(&self) -> SocketAddr {
        self.local
    }

    /// The other end's.
    pub fn peer_address(&self) -> SocketAddr {
        self.link.shared.peer
    }

    /// What the peer sent with its request or its reply, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Stops the queue pair for good, as [`QueuePair::disconnect`] does, and tells the peer.
    pub fn disconnect(&self) {
        let link = &self.link.shared;
        link.state.change(|state| link.close(state, Error::Invalid("this end was disconnected")));
    }

    /// Whether either end has disconnected, or the peer has died. It costs one load.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.link.shared.is_closed()
    }

    /// Waits until it [is closed](Self::is_closed). It fails only with [`Error::TimedOut`].
    pub fn wait_closed(&self, timeout: Duration) -> Result<()> {
        block_on(timeout, |context| self.poll_closed(context)).ok_or(Error::TimedOut)
    }

    /// Awaits the same, on any runtime.
    pub async fn closed(&self) {
        future::poll_fn(|context| self.poll_closed(context)).await;
    }

    /// Is ready if it is closed, or arranges for the task to be woken when it may be.
    pub fn poll_closed(&self, context: &mut Context<'_>) -> Poll<()> {
        self.link.poll(context, |_| self.is_closed().then_some(()))
    }

    /// Waits until the peer's queue pair is ready too, which it is already at the end that asked.
    ///
    /// An accepting end that speaks first can call this, so that a slow peer uses up no retries.
    pub fn wait_established(&self, timeout: Duration) -> Result<()> {
        let outcome = |state: &mut State| match state.is_established {
            true => Some(Ok(())),
            false => self.is_closed().then_some(Err(Error::Disconnected)),
        };
        block_on(timeout, |context| self.link.poll(context, outcome)).ok_or(Error::TimedOut)?
    }
}

impl Deref for Connection {
    type Target = QueuePair;

    #[inline]
    fn deref(&self) -> &QueuePair {
        &self.qp
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({} to {})", self.local, self.peer_address())
    }
}

/// The first of `addresses` for which `attempt` works, or else the last failure.
fn first_usable<T>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> Result<T>,
) -> Result<T> {
    let mut outcome = Err(Error::Invalid("the name has no address"));
    for address in addresses.to_socket_addrs().map_err(Error::SocketAddress)? {
        outcome = attempt(address);
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

fn socket_address(endpoint: umlx5_cm::Endpoint) -> SocketAddr {
    endpoint.to_socket_address().expect("only IP addresses are bound here")
}
