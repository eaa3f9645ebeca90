//! Asking the card about a queue pair, pausing its sends, and starting them again.

use umlx5_driver::{Attributes, Mask};
use umlx5_hw::qp::QpState;

use crate::error::require;
use crate::{Error, QueuePair, Result};

/// What a queue pair does at present.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum State {
    /// It takes receives, and nothing else yet.
    Unconnected,
    /// It sends and receives.
    Ready,
    /// It receives, and finishes the requests that it had begun.
    Draining,
    /// It receives. Other requests wait for [`QueuePair::resume`].
    Drained,
    /// An unreliable one has failed a request. It receives, and flushes other requests until
    /// [`QueuePair::resume`].
    SendsFailed,
    /// It flushes every request, for good.
    Stopped,
}

/// The other end of a connection, and the terms on which it is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// The number of its queue pair.
    pub queue_pair: u32,
    /// Its port's local identifier, or zero on a link that has none.
    pub lid: u16,
    /// Its port's global identifier, if the path is global.
    pub gid: Option<[u8; 16]>,
    /// The bytes in a packet.
    pub mtu: usize,
}

impl QueuePair {
    /// Asks the card whom it is connected to. A datagram queue pair never is.
    pub fn peer(&self) -> Result<Option<Peer>> {
        let Attributes { remote_qpn, path, mtu, .. } = self.qp.query()?;
        // A card has no MTU for a queue pair that has never been connected.
        Ok((mtu != 0 && !self.options.is_datagram()).then(|| Peer {
            queue_pair: remote_qpn.0,
            lid: path.remote_lid(),
            gid: path.global().then(|| path.remote_gid()),
            mtu: 128 << mtu,
        }))
    }

    /// Asks the card for its state.
    pub fn state(&self) -> Result<State> {
        let Attributes { state, draining, .. } = self.qp.query()?;
        Ok(match state {
            QpState::READY_TO_SEND => State::Ready,
            QpState::DRAINED if draining => State::Draining,
            QpState::DRAINED => State::Drained,
            QpState::SEND_ERROR => State::SendsFailed,
            QpState::ERROR => State::Stopped,
            _ => State::Unconnected,
        })
    }

    /// Starts no more requests, other than receives, until [`Self::resume`]. Once those under way have
    /// completed, there is an [`Event::Drained`](crate::Event::Drained).
    pub fn drain(&self) -> Result<()> {
        require(self.state()? == State::Ready, || {
            Error::Invalid("only a queue pair that is ready can drain")
        })?;
        let (mask, state) = (Mask::STATE | Mask::EN_SQD_ASYNC_NOTIFY, QpState::DRAINED);
        Ok(self.qp.modify(&Attributes {
            mask,
            state,
            reports_drain: true,
            ..Default::default()
        })?)
    }

    /// Makes it ready again, from [`State::Drained`] or [`State::SendsFailed`].
    pub fn resume(&self) -> Result<()> {
        match self.state()? {
            State::Drained => {}
            State::SendsFailed => {
                // What has been flushed so far gets its cause before that is forgotten.
                self.link.cq.queues().drain();
                self.fate.clear();
            }
            _ => return Err(Error::Invalid("only drained or failed sends can resume")),
        }
        self.enter(QpState::READY_TO_SEND)
    }
}
