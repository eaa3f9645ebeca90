//! Reliable connected queue pairs.

use std::fmt;
use std::sync::Arc;

use umlx5_driver::{Attributes, Mask, Pd, Qp, QpConfig};
use umlx5_hw::Event;
use umlx5_hw::qp::QpState;
use umlx5_hw::wqe::SEGMENT;

use super::batch::List;
use super::link::{Fate, Identity, Link};
use super::options::{MAX_NUMBER, PORT};
use super::receive::ReceiveQueue;
use super::send::SendQueue;
use crate::error::{or_reject, require};
use crate::pool::FastPool;
use crate::{
    Access, Address, Batch, Capabilities, Cause, CompletionQueue, Domain, Error, Layout, Mapping,
    Memory, Op, QueuePairOptions, Rejected, Result, Window,
};

/// One end of a reliable connection.
///
/// Each request is posted under an ID of your choosing, which comes back in its
/// [`Completion`](crate::Completion). Requests other than receives run and complete in order.
///
/// Dropping it stops it and frees what its requests hold; none of them completes after that. To get
/// their memory back instead, [disconnect](Self::disconnect) it and take their completions first.
pub struct QueuePair {
    qp: Qp,
    pub(super) link: Arc<Link>,
    receive_cq: CompletionQueue,
    fate: Arc<Fate>,
    address: Address,
    pub(super) options: QueuePairOptions,
    pub(super) capabilities: Capabilities,
    pub(super) pd: Arc<Pd>,
}

impl Domain {
    /// Makes a queue pair that completes on `cq`. It takes receives at once, and all else once it is
    /// connected.
    pub fn queue_pair(
        &self,
        cq: &CompletionQueue,
        options: &QueuePairOptions,
    ) -> Result<QueuePair> {
        let (device, caps) = (self.device(), self.device().driver.caps());
        options.check(caps)?;
        let (port, fate) = (device.driver.query_port(PORT)?, Arc::<Fate>::default());
        let (receive_cq, told) = (options.receive_cq.as_ref().unwrap_or(cq), fate.clone());
        let config = QpConfig {
            transport: umlx5_driver::Transport::Rc,
            srq: None,
            blocks_own_multicast: false,
            send_cq: cq.on(device)?,
            receive_cq: receive_cq.on(device)?,
            page: &device.page,
            send_blocks: (options.send_slots() * options.blocks_per_slot()).next_power_of_two(),
            receive_entries: options.receives.next_power_of_two(),
            receive_stride: options.pieces.next_power_of_two() * SEGMENT,
            user_index: 0,
            listener: Arc::new(move |event| match event {
                Event::QpFailed { cause, .. } => _ = told.cause.set(cause),
                Event::InternalError => _ = told.cause.set(Arc::new(crate::DriverError::CardDead)),
                _ => {}
            }),
        };
        let pool = FastPool::new(&self.pd, options.pool_keys, options.pool_pages)?;
        let (qp, send_ring, receive_ring) = Qp::with_rings(&self.pd, config)?;
        qp.modify(&QueuePairOptions::opening(caps))?;

        let (number, identity) = (qp.number(), Identity::new(qp.number()));
        let sequence = fastrand::u32(..=MAX_NUMBER);
        // Stock programs take a GID as a request for global routing, which they need an option for.
        let gid = if port.lid() == 0 { port.gid() } else { [0; 16] };
        // Made first, so that its drop undoes whatever part of the rest is done.
        let pair = QueuePair {
            qp,
            link: Arc::new(Link { identity, cq: cq.clone() }),
            receive_cq: receive_cq.clone(),
            fate: fate.clone(),
            address: Address { lid: port.lid(), queue_pair: number.0, sequence, gid },
            options: options.clone(),
            capabilities: device.capabilities(),
            pd: self.pd.clone(),
        };
        let sends = SendQueue::new(send_ring, identity, fate.clone(), pool, options);
        cq.queues().add_send(number, sends)?;
        let receives = ReceiveQueue::new(receive_ring, identity, fate, options.receives);
        receive_cq.queues().add_receive(number, receives)?;
        Ok(pair)
    }
}

impl QueuePair {
    /// Its number, which tells its completions from those of others on the same queue.
    pub fn number(&self) -> u32 {
        self.address.queue_pair
    }

    /// What its peer must connect to.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Connects it to `peer`, once in its life. The peer must do likewise before the first request
    /// runs out of [retries](QueuePairOptions::timeout).
    pub fn connect(&self, peer: Address) -> Result<()> {
        self.enter_connected(self.options.connecting(
            self.address,
            peer,
            self.pd.device().caps(),
        )?)
    }

    pub(super) fn check_unconnected(&self) -> Result<()> {
        require(self.with_send_queue(|queue| !queue.connected), || {
            Error::Invalid("a queue pair connects only once")
        })
    }

    pub(super) fn enter_connected(&self, changes: [Attributes; 2]) -> Result<()> {
        self.check_unconnected()?;
        for change in changes {
            self.qp.modify(&change)?;
        }
        self.with_send_queue(|queue| queue.connected = true);
        Ok(())
    }

    /// Stops it for good. Every request that is outstanding, or is posted later, completes as
    /// [flushed](crate::Status::Flushed). The peer is not told.
    pub fn disconnect(&self) -> Result<()> {
        self.stop(Error::Invalid("this end was disconnected"))
    }

    pub(crate) fn stop(&self, cause: Error) -> Result<()> {
        let _ = self.fate.cause.set(Arc::new(cause));
        self.enter(QpState::ERROR)?;
        self.with_send_queue(|queue| queue.connected = true);
        Ok(())
    }

    /// Why it has stopped, if it has. This is also how the target of a bad request learns which rule
    /// that broke.
    pub fn failure(&self) -> Option<Cause> {
        self.fate.cause.get().cloned()
    }

    /// Posts a send, write, read or atomic operation.
    #[inline]
    pub fn post(&self, id: u64, op: Op<'_>) -> Result<(), Rejected<Memory>> {
        self.batch().post(id, op)
    }

    /// Posts `memory` for a message to land in. A longer message stops the queue pair.
    #[inline]
    pub fn receive(&self, id: u64, memory: impl Into<Memory>) -> Result<(), Rejected<Memory>> {
        let (memory, mut list) = (memory.into(), List::new());
        let usable = 0..memory.len().min(self.capabilities.max_message);
        let pieces = or_reject!(list.fill(self, &memory, usable), memory);
        let mut queues = self.receive_cq.queues();
        queues.receives.get_mut(&self.qp.number()).expect(PRESENT).post(id, memory, pieces)?;
        drop(queues);
        // Receives have no doorbell, and a stopped queue pair should flush this one promptly.
        if self.fate.cause.get().is_some() {
            self.link.ring_doorbell();
        }
        Ok(())
    }

    /// Opens buffers or slices to peers by fast registration, with keys from the
    /// [pool](QueuePairOptions::fast_pool), each under a new tag. A new key starts wherever the memory
    /// is not page-contiguous or a key is full.
    ///
    /// It does not wait, and has no completion: the keys work for whatever this queue pair sends
    /// next. If it fails, every key stays in the pool.
    #[inline]
    pub fn map(
        &self,
        memory: impl Into<Memory>,
        access: Access,
    ) -> Result<Mapping, Rejected<Memory>> {
        self.batch().map(memory, access)
    }

    /// Invalidates a mapping of this queue pair, for which there is always room. Its memory comes back
    /// with the completion. If that is a failure, the keys have been destroyed instead.
    #[inline]
    pub fn invalidate(&self, id: u64, mapping: Mapping) -> Result<(), Rejected<Mapping>> {
        self.batch().invalidate(id, mapping)
    }

    /// How many keys of its pool are free.
    pub fn free_keys(&self) -> usize {
        self.with_send_queue(|queue| queue.pool.free())
    }

    /// Binds `window` to `layout` under a new key, in place of what it was bound to. The window comes
    /// back with the completion, and is unbound if that is a failure.
    pub fn bind(
        &self,
        id: u64,
        window: Window,
        layout: impl Into<Layout>,
        access: Access,
    ) -> Result<(), Rejected<Window>> {
        let binding = (layout.into(), access);
        self.with_send_queue(|queue| queue.bind(id, window, binding, &self.pd))?;
        self.link.ring_doorbell();
        Ok(())
    }

    /// Invalidates the key of `window`, which comes back with the completion, rid of its slices. A
    /// window of type 2 must be unbound where it was bound.
    pub fn unbind(&self, id: u64, window: Window) -> Result<(), Rejected<Window>> {
        self.with_send_queue(|queue| queue.unbind(id, window, &self.pd))?;
        self.link.ring_doorbell();
        Ok(())
    }

    /// Starts a batch of requests that share one doorbell.
    #[inline]
    pub fn batch(&self) -> Batch<'_> {
        Batch::new(self)
    }

    #[inline]
    pub(super) fn with_send_queue<T>(&self, work: impl FnOnce(&mut SendQueue) -> T) -> T {
        work(self.link.cq.queues().sends.get_mut(&self.qp.number()).expect(PRESENT))
    }

    fn enter(&self, state: QpState) -> Result<()> {
        Ok(self.qp.modify(&Attributes { mask: Mask::STATE, state, ..Attributes::default() })?)
    }
}

const PRESENT: &str = "work queues are removed only when their queue pair is dropped";

impl Drop for QueuePair {
    fn drop(&mut self) {
        // The number stays ours until the work queues that it names are gone.
        let is_stopped =
            self.enter(QpState::RESET).is_ok() || self.pd.device().check_alive().is_err();
        for cq in [&self.link.cq, &self.receive_cq] {
            let held = cq.queues().remove(self.qp.number());
            if !is_stopped {
                std::mem::forget(held);
            }
        }
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QueuePair({})", self.address)
    }
}
