//! Shared receive queues.

use std::fmt;
use std::sync::Arc;

use umlx5_driver::{Srq, SrqConfig};

use super::datagram::Headers;
use super::options::check_receive_pieces;
use super::receive::{Intake, ReceiveQueue, Ring};
use crate::error::{at_most, require};
use crate::{CompletionQueue, Domain, Error, Memory, Rejected, Result, XrcDomain};

/// How to make a [`SharedReceiveQueue`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SharedReceiveOptions {
    receives: usize,
    pieces: usize,
    users: Users,
}

#[derive(Clone, Debug)]
enum Users {
    Connected,
    Datagram,
    Xrc(XrcDomain),
}

impl SharedReceiveOptions {
    /// A queue for connected queue pairs, in which `receives` can be outstanding.
    pub fn new(receives: usize) -> Self {
        Self { receives, pieces: 1, users: Users::Connected }
    }

    /// How long a scatter list can be: 1, and at most 31, or 30 for datagrams.
    pub fn pieces(self, pieces: usize) -> Self {
        Self { pieces, ..self }
    }

    /// Makes it for datagram queue pairs instead.
    pub fn datagrams(self) -> Self {
        Self { users: Users::Datagram, ..self }
    }

    /// Makes it for the targets of `domain` instead. Senders name it by its
    /// [number](SharedReceiveQueue::number), and reach the keys of its protection domain.
    pub fn xrc(self, domain: &XrcDomain) -> Self {
        Self { users: Users::Xrc(domain.clone()), ..self }
    }
}

/// Receives for any number of queue pairs, which complete in any order. Clones are the same queue.
///
/// Its receives outlast the queue pairs: one that stops flushes only the receive that it was filling.
/// Those still posted are freed once the queue and all its queue pairs have been dropped.
#[derive(Clone)]
pub struct SharedReceiveQueue(pub(super) Arc<Shared>);

pub(super) struct Shared {
    /// `None` only while it is dropped.
    srq: Option<Arc<Srq>>,
    /// What its completions carry.
    pub(super) index: u32,
    pub(super) intake: Intake,
    pub(super) is_for_datagrams: bool,
}

impl Domain {
    /// Makes a shared receive queue, whose receives complete on `cq` and each reserve an entry there.
    pub fn shared_receive_queue(
        &self,
        cq: &CompletionQueue,
        options: &SharedReceiveOptions,
    ) -> Result<SharedReceiveQueue> {
        let (device, &SharedReceiveOptions { receives, pieces, ref users }) =
            (self.device(), options);
        let is_for_datagrams = matches!(users, Users::Datagram);
        let hidden = usize::from(is_for_datagrams);
        require(receives != 0, || Error::Invalid("a shared receive queue needs receives"))?;
        at_most("the number of receives", receives, device.capabilities().max_shared_receives)?;
        // A link to the next WQE takes the place of one piece.
        check_receive_pieces(pieces, hidden + 1, device.driver.caps())?;

        let (driver_cq, index) = (cq.on(device)?, cq.queues().fresh_index());
        let xrc = match users {
            Users::Xrc(domain) => Some((domain.on(device)?, driver_cq, index)),
            _ => None,
        };
        let herald = device.herald.clone();
        let listener = Arc::new(move |event| herald.announce(event));
        let config = SrqConfig { entries: receives, pieces: pieces + hidden, xrc, listener };
        let (srq, ring) = Srq::with_ring(&self.pd, config)?;
        let entries = srq.entries() + 1;
        let headers = is_for_datagrams.then(|| Headers::new(self, entries)).transpose()?;
        let queue = ReceiveQueue::new(Ring::Shared(ring), entries, receives, headers);
        cq.queues().add_shared(index, queue)?;
        let intake = Intake { cq: cq.clone(), pd: self.pd.clone(), pieces };
        Ok(SharedReceiveQueue(Arc::new(Shared { srq: Some(srq), index, intake, is_for_datagrams })))
    }
}

impl SharedReceiveQueue {
    pub(super) fn srq(&self) -> &Arc<Srq> {
        self.0.srq.as_ref().expect("it is taken only by the drop")
    }

    /// Its number, by which events and [XRC requests](crate::Op::via) name it.
    pub fn number(&self) -> u32 {
        self.srq().number()
    }

    /// Posts `memory` for a message to land in. A longer message stops the queue pair that it came on.
    #[inline]
    pub fn receive(&self, id: u64, memory: impl Into<Memory>) -> Result<(), Rejected<Memory>> {
        self.0.intake.post(id, memory.into(), |queues| {
            Ok(queues.shared.get_mut(&self.0.index).expect("it is removed only by the drop"))
        })
    }

    /// Asks for one [`Event::LimitReached`](crate::Event::LimitReached), once a message leaves fewer
    /// than `limit` receives posted. Zero withdraws that.
    pub fn set_limit(&self, limit: usize) -> Result<()> {
        Ok(self.srq().arm(limit)?)
    }

    /// The limit, which is zero again once it has been reached.
    pub fn limit(&self) -> Result<usize> {
        Ok(self.srq().limit()?)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A queue pair that the card would not destroy still holds it, and may still fill its receives.
        let srq = self.srq.take().and_then(Arc::into_inner);
        let is_gone = srq.is_some_and(|srq| srq.destroy().is_ok());
        let held = self.intake.cq.queues().remove_shared(self.index);
        if !is_gone {
            std::mem::forget(held);
        }
    }
}

impl fmt::Debug for SharedReceiveQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedReceiveQueue({:#x})", self.number())
    }
}
