//! What a connection shares with the manager's thread, which acts on its events for it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use umlx5_cm::Event;
use umlx5_wire::cm::Reason;

use super::watched::Watched;
use crate::{Error, QueuePair, Result};

pub(super) struct Link {
    pub(super) peer: SocketAddr,
    pub(super) is_closed: AtomicBool,
    pub(super) state: Watched<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// Taken out by whoever drops the connection, so that neither outlives it.
    pub(super) parts: Option<(umlx5_cm::Connection, Arc<QueuePair>)>,
    /// The queue pair has been connected, and must be stopped when the peer goes.
    pub(super) is_tied: bool,
    /// Both queue pairs are, or were, ready.
    pub(super) is_established: bool,
    pub(super) reply: Vec<u8>,
    /// Why it closed, if the queue pair does not say.
    pub(super) failure: Option<Error>,
}

impl Link {
    pub(super) fn new(peer: SocketAddr) -> Arc<Self> {
        Arc::new(Self { peer, is_closed: AtomicBool::new(false), state: Watched::default() })
    }

    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Acquire)
    }

    pub(super) fn handler(self: &Arc<Self>) -> impl Fn(Event) + Send + Sync + 'static {
        let link = self.clone();
        move |event| {
            link.state.change(|state| {
                if let Err(cause) = link.act(state, event) {
                    link.close(state, cause);
                }
            });
        }
    }

    fn act(&self, state: &mut State, event: Event) -> Result<()> {
        let Some((end, qp)) = &state.parts else { return Ok(()) };
        match event {
            // With no terms it has been rejected since, and the next event says so.
            Event::Accepted(offer) => {
                let Some(terms) = end.terms() else { return Ok(()) };
                qp.connect_on(&terms)?;
                (state.is_tied, state.reply) = (true, offer.private_data);
                state.is_established = end.confirm().is_ok();
            }
            Event::Established => state.is_established = true,
            Event::Rejected(reject) if reject.reason() == Reason::INVALID_SERVICE_ID => {
                return Err(Error::NoListener(self.peer));
            }
            Event::Rejected(reject) => {
                let private_data = reject.private_data().into();
                return Err(Error::Refused { reason: reject.reason().0, private_data });
            }
            Event::Unreachable => return Err(Error::Unreachable),
            Event::Disconnected | Event::DisconnectUnanswered => return Err(Error::Disconnected),
            Event::TimeWaitOver | Event::Answered(_) => {}
        }
        Ok(())
    }

    /// Stops the queue pair before it tells the peer, who may then reuse its memory.
    pub(super) fn close(&self, state: &mut State, cause: Error) {
        let Some((end, qp)) = &state.parts else { return };
        if !self.is_closed.swap(true, Ordering::AcqRel) {
            match state.is_tied {
                // It fails only on a dead card, which has stopped everything.
                true => drop(qp.stop(cause)),
                false => state.failure = Some(cause),
            }
        }
        if end.reject(Reason::CONSUMER_DEFINED, &[]).is_err() {
            end.disconnect();
        }
    }
}
