//! Asking for a connection.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use umlx5_cm::{Route, Sharing, Transport};
use umlx5_wire::ip::PortSpace;

use super::link::{Link, State};
use super::{Connection, Tether, first_usable, socket_address};
use crate::wake::block_on;
use crate::{Device, Error, QueuePair, Rejected, Result};

type Outcome = Result<Connection, Rejected<QueuePair>>;

/// A request that is on its way. Await it on any runtime, or [wait](Self::wait) for it. Dropping it
/// takes the request back.
///
/// A failure hands the queue pair back, with its receives. Unless the peer had accepted, it can be
/// used for another try.
#[must_use]
pub struct Connecting(Option<Attempt>);

enum Attempt {
    Sent(Tether, SocketAddr),
    Failed(Error, Arc<QueuePair>),
}

impl Device {
    /// Asks whoever listens at `address` to connect to `qp`, with up to 56 bytes of private data.
    /// Post receives first, since the peer may speak at once.
    pub fn connect(
        &self,
        qp: QueuePair,
        address: impl ToSocketAddrs,
        private_data: &[u8],
    ) -> Connecting {
        let qp = Arc::new(qp);
        let sent = first_usable(address, |peer| self.request(&qp, peer, private_data));
        Connecting(Some(sent.unwrap_or_else(|error| Attempt::Failed(error, qp))))
    }

    fn request(&self, qp: &Arc<QueuePair>, peer: SocketAddr, data: &[u8]) -> Result<Attempt> {
        let ((offer, mtu), manager, space) =
            (qp.offer(self, data)?, self.manager()?, PortSpace::TCP);
        let route = manager.route(space, peer.into())?;
        let port = manager.bind(space, route.source, Sharing { reuse: false, one_family: true })?;
        let (source, path) =
            (port.binding().endpoint, route.path.with_mtu(route.path.mtu().min(mtu)));
        let (route, shared) = (Route { source, path, ..route }, Link::new(peer));
        // The lock holds back the first event until there is something for it to act on.
        shared.state.with(|state| {
            let end = manager.connect(&route, Some(Transport::Rc), &offer, shared.handler());
            end.map(|end| state.parts = Some((end, qp.clone())))
        })?;
        Ok(Attempt::Sent(Tether { shared, manager, _port: Some(port) }, socket_address(source)))
    }
}

fn rejected(error: Error, qp: Option<Arc<QueuePair>>) -> Rejected<QueuePair> {
    Rejected::new(
        error,
        qp.and_then(Arc::into_inner).expect("only an attempt holds its queue pair"),
    )
}

impl Connecting {
    /// Waits for the answer. `Duration::MAX` leaves giving up to the protocol, which takes 69 seconds
    /// over a peer that is stopped, and far longer over one that lives but does not accept.
    pub fn wait(mut self, timeout: Duration) -> Outcome {
        let outcome = block_on(timeout, |context| Pin::new(&mut self).poll(context));
        outcome.unwrap_or_else(|| Err(self.fail(Error::TimedOut)))
    }

    fn fail(&mut self, error: Error) -> Rejected<QueuePair> {
        match self.0.take().expect("a future is not polled once it is ready") {
            Attempt::Sent(link, _) => rejected(error, link.cut()),
            Attempt::Failed(first, qp) => rejected(first, Some(qp)),
        }
    }
}

impl Future for Connecting {
    type Output = Outcome;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome> {
        let Some(Attempt::Sent(link, _)) = &self.0 else {
            return Poll::Ready(Err(self.fail(Error::NotConnected)));
        };
        let answer = ready!(link.poll(context, |state: &mut State| {
            match &state.parts {
                Some((_, qp)) if state.is_established => {
                    Some(Ok((qp.clone(), std::mem::take(&mut state.reply))))
                }
                _ => link
                    .shared
                    .is_closed()
                    .then(|| Err(state.failure.take().unwrap_or(Error::Disconnected))),
            }
        }));
        Poll::Ready(match answer {
            Err(error) => Err(self.fail(error)),
            Ok((qp, private_data)) => match self.0.take() {
                Some(Attempt::Sent(link, local)) => {
                    Ok(Connection { link, qp, local, private_data })
                }
                _ => unreachable!("it has just been seen to be sent"),
            },
        })
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").finish_non_exhaustive()
    }
}
