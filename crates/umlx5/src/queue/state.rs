//! Pausing a queue pair's sends, and starting them again.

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

impl QueuePair {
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
