//! Taking connections.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, future};

use umlx5_cm::{Bound, Incoming, Manager, Offer, Sharing, Transport};
use umlx5_wire::cm::Reason;
use umlx5_wire::ip::PortSpace;

use super::link::Link;
use super::watched::Watched;
use super::{Connection, Tether, first_usable, socket_address};
use crate::error::{at_most, or_reject};
use crate::wake::block_on;
use crate::{Device, Error, Port, QueuePair, Rejected, Result};

/// Requests beyond these wait at their senders, who ask again.
const BACKLOG: usize = 1024;
const REPLY_DATA: usize = 196;
const REJECT_DATA: usize = 148;

type Backlog = VecDeque<(Incoming, Arc<Link>)>;

/// A port that takes connections. Dropping it frees the port and rejects the requests that wait.
pub struct Listener {
    port: Bound,
    waiting: Arc<Watched<Backlog>>,
    manager: Manager,
    device: Device,
}

/// A peer's request for a connection. Dropping it rejects it.
pub struct Request {
    incoming: Incoming,
    link: Arc<Link>,
    manager: Manager,
    device: Device,
}

impl Device {
    /// Listens at a port of an address of this machine, or of a wildcard. Port zero picks a free one.
    /// The wildcard `[::]` takes IPv4 connections too.
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        let manager = self.manager()?;
        let mut port = first_usable(address, |address| {
            let sharing = Sharing { reuse: false, one_family: address.is_ipv4() };
            Ok(manager.bind(PortSpace::TCP, address.into(), sharing)?)
        })?;
        let waiting = Arc::<Watched<Backlog>>::default();
        let queue = waiting.clone();
        port.listen(move |incoming| {
            if queue.with(|queue| queue.len()) >= BACKLOG {
                incoming.ignore();
            } else if incoming.transport == Some(Transport::Rc) {
                let link = Link::new(socket_address(incoming.route.destination));
                incoming.connection.on_event(link.handler());
                queue.change(|queue| queue.push_back((incoming, link)));
            }
        })?;
        Ok(Listener { port, waiting, manager, device: self.clone() })
    }
}

impl Listener {
    /// Where it listens.
    pub fn local_address(&self) -> SocketAddr {
        socket_address(self.port.binding().endpoint)
    }

    fn request(&self, (incoming, link): (Incoming, Arc<Link>)) -> Request {
        Request { incoming, link, manager: self.manager.clone(), device: self.device.clone() }
    }

    /// Takes the next request, if there is one.
    pub fn poll(&self) -> Option<Request> {
        self.waiting.with(VecDeque::pop_front).map(|next| self.request(next))
    }

    /// Waits for the next request. It fails only with [`Error::TimedOut`].
    pub fn wait(&self, timeout: Duration) -> Result<Request> {
        block_on(timeout, |context| self.poll_next(context)).ok_or(Error::TimedOut)
    }

    /// Awaits the next request, on any runtime. Dropping the future loses nothing.
    pub async fn next(&self) -> Request {
        future::poll_fn(|context| self.poll_next(context)).await
    }

    /// Takes the next request, or arranges for the task to be woken when there may be one.
    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Request> {
        let next = self.waiting.poll(context, VecDeque::pop_front);
        if next.is_pending() {
            self.manager.expect_sleep();
        }
        next.map(|next| self.request(next))
    }
}

impl Request {
    /// The address that the peer asked for.
    pub fn local_address(&self) -> SocketAddr {
        socket_address(self.incoming.route.source)
    }

    /// The address that the peer says it has.
    pub fn peer_address(&self) -> SocketAddr {
        self.link.peer
    }

    /// The network address that the connection would be tied to, or `None` for a peer on this
    /// device's own fabric. A peer that lies about this hears nothing, so it serves to admit peers.
    pub fn network_origin(&self) -> Result<Option<IpAddr>> {
        Ok(origin(self.device.port()?, self.incoming.route.path.remote_gid()))
    }

    /// What the peer sent along, padded with zeros to 56 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.incoming.offer.private_data
    }

    /// Connects `qp` to the peer and replies, with up to 196 bytes of private data. Post receives
    /// first. It does not wait for the peer, and the connection can be used at once.
    ///
    /// If it fails the request is rejected. [`Error::Disconnected`] means that the peer has given up.
    pub fn accept(
        self,
        qp: QueuePair,
        private_data: &[u8],
    ) -> Result<Connection, Rejected<QueuePair>> {
        let (local, shared) = (self.local_address(), self.link.clone());
        // The lock holds back events until there is something for them to act on.
        shared.state.with(|state| {
            or_reject!(self.reply(&qp, private_data), qp);
            let (Self { incoming, link, manager, .. }, qp) = (self, Arc::new(qp));
            (state.parts, state.is_tied) = (Some((incoming.connection, qp.clone())), true);
            let link = Tether { shared: link, manager, _port: None };
            Ok(Connection { link, qp, local, private_data: incoming.offer.private_data })
        })
    }

    fn reply(&self, qp: &QueuePair, private_data: &[u8]) -> Result<()> {
        let Incoming { connection, offer: asked, .. } = &self.incoming;
        at_most("the size of the private data", private_data.len(), REPLY_DATA)?;
        let (own, _) = qp.offer(&self.device, private_data)?;
        qp.connect_on(&connection.terms().ok_or(Error::Disconnected)?)?;
        let reads_sent = own.reads_sent.min(asked.reads_answered);
        let reads_answered = own.reads_answered.min(asked.reads_sent);
        connection
            .accept(&Offer { reads_sent, reads_answered, ..own })
            .map_err(|_| Error::Disconnected)
    }

    /// Refuses, with up to 148 bytes of private data. With more it refuses without any, and fails.
    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        at_most("the size of the private data", private_data.len(), REJECT_DATA)?;
        // A peer that has given up needs no answer.
        let _ = self.incoming.connection.reject(Reason::CONSUMER_DEFINED, private_data);
        Ok(())
    }
}

/// Only an Ethernet link, which has no LIDs, leads out of the fabric.
fn origin(own: Port, gid: [u8; 16]) -> Option<IpAddr> {
    (own.lid == 0 && gid != own.gid).then(|| Ipv6Addr::from(gid).to_canonical())
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.local_address())
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({} to {})", self.peer_address(), self.local_address())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_gid_on_ethernet_has_a_network_origin() {
        let gid = |text: &str| text.parse::<Ipv6Addr>().unwrap().octets();
        let ethernet = Port { active: true, lid: 0, gid: gid("::ffff:192.0.2.1"), mtu: 1024 };
        assert_eq!(origin(ethernet, gid("::ffff:192.0.2.2")), "192.0.2.2".parse().ok());
        assert_eq!(origin(ethernet, gid("2001:db8::2")), "2001:db8::2".parse().ok());
        assert_eq!(origin(ethernet, ethernet.gid), None);
        assert_eq!(origin(Port { lid: 1, ..ethernet }, gid("fe80::2")), None);
    }
}
