//! Queue pairs.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use umlx5_driver::{Attributes, Mask, Pd, Qp, QpConfig};
use umlx5_hw::qp::QpState;
use umlx5_hw::wqe::{BLOCK, SEGMENT};

use super::datagram::Headers;
use super::link::{Fate, Identity, Link};
use super::options::NO_RECEIVES;
use super::queues::{Receiver, UNSHARED};
use super::receive::{Intake, ReceiveQueue, Ring};
use super::send::SendQueue;
use crate::error::{or_reject, require};
use crate::pool::FastPool;
use crate::{
    Access, Address, Batch, Cause, CompletionQueue, Domain, Error, Layout, Mapping, Memory, Op,
    QueuePairOptions, Rejected, Result, Transport, Window,
};

/// A send queue and a receive queue: by default, one end of a reliable connection.
///
/// Each request is posted under an ID of your choosing, which comes back in its
/// [`Completion`](crate::Completion). Requests other than receives run and complete in order.
///
/// Dropping it stops it and frees what its requests hold; none of them completes after that. To get
/// their memory back instead, [disconnect](Self::disconnect) it and take their completions first.
pub struct QueuePair {
    pub(super) qp: Qp,
    pub(super) link: Arc<Link>,
    intake: Intake,
    pub(super) fate: Arc<Fate>,
    address: Address,
    pub(super) options: QueuePairOptions,
    pub(super) max_message: usize,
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
        let (port, fate) = (device.port()?, Arc::<Fate>::default());
        let (transport, shared) = (options.transport.to_driver(), options.shared.as_ref());
        let receive_cq = shared.map(|queue| &queue.0.intake.cq).or(options.receive_cq.as_ref());
        let receive_cq = receive_cq.unwrap_or(cq);
        let has_receives = shared.is_none() && options.transport != Transport::Xrc;
        let entries = if has_receives { options.receives.next_power_of_two() } else { 0 };
        let pieces = options.pieces + usize::from(options.is_datagram());
        let config = QpConfig {
            transport,
            srq: shared.map(|queue| queue.srq()),
            receive_cq: receive_cq.on(device)?,
            send_blocks: (options.send_slots() * options.blocks_per_slot()).next_power_of_two(),
            receive_entries: entries,
            // The send ring follows, and silicon wants that at a whole block.
            receive_stride: (pieces.next_power_of_two() * SEGMENT).max(BLOCK / entries.max(1)),
            user_index: shared.map_or(UNSHARED, |queue| queue.0.index),
            ..QpConfig::new(cq.on(device)?, &device.page, fate.listener(device))
        };
        let pool = FastPool::new(&self.pd, options.pool_keys, options.pool_pages)?;
        let has_headers = has_receives && options.is_datagram();
        let headers = has_headers.then(|| Headers::new(self, entries)).transpose()?;
        let (qp, send_ring, receive_ring) = Qp::with_rings(&self.pd, config)?;
        qp.modify(&options.opening(transport, caps))?;

        let (identity, address) = (Identity::new(qp.number()), Address::fresh(port, qp.number()));
        let (longest, mtu) = (device.capabilities().max_message, options.mtu.unwrap_or(port.mtu));
        // Made first, so that its drop undoes whatever part of the rest is done.
        let pair = QueuePair {
            qp,
            link: Arc::new(Link { identity, cq: cq.clone(), runs_on: false.into() }),
            intake: Intake { cq: receive_cq.clone(), pd: self.pd.clone(), pieces: options.pieces },
            fate: fate.clone(),
            address,
            options: options.clone().mtu(mtu),
            max_message: if options.is_datagram() { mtu.min(port.mtu) } else { longest },
            pd: self.pd.clone(),
        };
        let sends = SendQueue::new(send_ring, identity, fate.clone(), pool, options);
        cq.queues().add_send(identity.number, sends)?;
        let own = has_receives.then(|| {
            ReceiveQueue::new(Ring::Own(receive_ring), entries, options.receives, headers)
        });
        receive_cq.queues().add_receiver(Receiver { identity, fate, own })?;
        if options.is_datagram() {
            pair.enter_connected(options.connecting_as(transport, address, address, caps)?)?;
        }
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
        self.fate.seal(Arc::new(cause));
        self.enter(QpState::ERROR)?;
        self.with_send_queue(|queue| queue.connected = true);
        Ok(())
    }

    /// Why it has stopped, if it has. This is also how the target of a bad request learns which rule
    /// that broke.
    pub fn failure(&self) -> Option<Cause> {
        self.fate.cause()
    }

    /// Posts a send, write, read or atomic operation.
    #[inline(always)]
    pub fn post(&self, id: u64, op: Op<'_>) -> Result<(), Rejected<Memory>> {
        self.batch().post(id, op)
    }

    /// Posts `memory` for a message to land in. A longer message stops the queue pair.
    #[inline]
    pub fn receive(&self, id: u64, memory: impl Into<Memory>) -> Result<(), Rejected<Memory>> {
        self.intake.post(id, memory.into(), |queues| {
            let own = queues.receivers.get_mut(&self.qp.number()).expect(PRESENT).own.as_mut();
            own.ok_or_else(|| match self.options.shared {
                Some(_) => Error::Invalid("its receives are posted to its shared receive queue"),
                None => Error::Invalid(NO_RECEIVES),
            })
        })?;
        // Receives have no doorbell, and a stopped queue pair should flush this one promptly.
        if self.fate.is_known() {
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
        or_reject!(self.options.check_changes_keys(), window);
        let binding = (layout.into(), access);
        self.with_send_queue(|queue| queue.bind(id, window, binding, &self.pd))?;
        self.link.ring_doorbell();
        Ok(())
    }

    /// Invalidates the key of `window`, which comes back with the completion, rid of its slices. A
    /// window of type 2 must be unbound where it was bound.
    pub fn unbind(&self, id: u64, window: Window) -> Result<(), Rejected<Window>> {
        or_reject!(self.options.check_changes_keys(), window);
        self.with_send_queue(|queue| queue.unbind(id, window, &self.pd))?;
        self.link.ring_doorbell();
        Ok(())
    }

    /// Starts a batch of requests that share one doorbell.
    #[inline]
    pub fn batch(&self) -> Batch<'_> {
        Batch::new(self)
    }

    #[inline(always)]
    pub(super) fn with_send_queue<T>(&self, work: impl FnOnce(&mut SendQueue) -> T) -> T {
        work(self.link.cq.queues().sends.get_mut(&self.qp.number()).expect(PRESENT))
    }

    pub(super) fn enter(&self, state: QpState) -> Result<()> {
        Ok(self.qp.modify(&Attributes { mask: Mask::STATE, state, ..Attributes::default() })?)
    }
}

const PRESENT: &str = "work queues are removed only when their queue pair is dropped";

impl Drop for QueuePair {
    fn drop(&mut self) {
        if self.options.shared.is_some() {
            // A reset alone would not give back the shared receive that it is filling.
            let _ = self.enter(QpState::ERROR);
        }
        // The number stays ours until the work queues that it names are gone.
        let is_stopped =
            self.enter(QpState::RESET).is_ok() || self.pd.device().check_alive().is_err();
        // The lock below orders this before any mapping finds the send queue gone.
        self.link.runs_on.store(!is_stopped, Ordering::Relaxed);
        for cq in [&self.link.cq, &self.intake.cq] {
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
