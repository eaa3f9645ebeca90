//! A queue that waits for the driver to load pages of an on-demand key.

use umlx5_hw::command::ResumeIn;
use umlx5_hw::{Event, Qpn};

use crate::engine::Engine;
use crate::{Fault, KeyFault, Refusal};

/// The token of a page fault says which queue waits.
#[derive(Clone, Copy)]
pub(super) enum Side {
    Requester = 0,
    Responder = 1,
    /// The number is that of a shared receive queue.
    SharedQueue = 2,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Paging {
    #[default]
    Idle,
    Waiting,
    /// The driver found no pages, so the next fault is an error.
    Failed,
}

impl Paging {
    #[inline]
    pub(crate) fn is_waiting(self) -> bool {
        self == Self::Waiting
    }

    /// Turns a fault that pages can cure into a wait, and passes any other on.
    #[cold]
    pub(super) fn absorb(
        &mut self,
        fault: Fault,
        qpn: Qpn,
        side: Side,
        events: &mut Vec<Event>,
    ) -> Result<(), Fault> {
        let (Fault::LocalKey(_, cause) | Fault::RemoteKey(_, cause)) = &fault else {
            return Err(fault);
        };
        match (cause.clone(), *self) {
            (KeyFault::Absent { key, range, write }, Self::Idle) => {
                events.push(Event::PageFault { qpn, token: side as u32, key, range, write });
                *self = Self::Waiting;
                Ok(())
            }
            _ => Err(fault),
        }
    }
}

impl Engine {
    pub(crate) fn resume(&mut self, request: &ResumeIn) -> Result<(), Refusal> {
        let qpn = request.qpn();
        let (token, qp) = (request.token(), self.qps.get_mut(qpn.0));
        let paging = match token {
            _ if token == Side::Requester as u32 => qp.map(|qp| &mut qp.send.state.paging),
            _ if token == Side::Responder as u32 => qp.map(|qp| &mut qp.receive.state.paging),
            _ => self.core.srqs.get_mut(qpn.0).map(|srq| &mut srq.paging),
        };
        let paging = paging.ok_or(Refusal::Unknown("queue", qpn.0))?;
        if !paging.is_waiting() {
            return Err(Refusal::Unknown("page fault", request.token()));
        }
        *paging = if request.error() { Paging::Failed } else { Paging::Idle };
        self.run_send_queue(qpn);
        self.wants_thread = true;
        Ok(())
    }
}
