//! A send queue, and all that its requests hold.
//!
//! The ring has room for the largest request in every slot, so only slots are counted. A completion
//! ends its own request and the unsignalled ones before it.

#![allow(unsafe_code)]

use std::num::NonZeroU64;
use std::sync::Arc;

use umlx5_driver::{Pd, SendRing, Umr};
use umlx5_hw::wqe::{Opcode, SendFlags};

use super::completion::Note;
use super::link::{Fate, Identity};
use super::options::INLINE_TABLE;
use super::slots::{Report, Slots};
use crate::error::{or_reject, require};
use crate::pool::{FastPool, Load};
use crate::{
    Access, Completion, Error, Failure, Layout, Memory, Op, Operation, QueuePairOptions, Rejected,
    Result, Window,
};

pub(super) struct SendQueue {
    pub(super) identity: Identity,
    pub(super) fate: Arc<Fate>,
    pub(super) connected: bool,
    pub(super) pool: FastPool,
    writer: Writer,
    pub(super) capacity: usize,
    /// A slot is set aside for each key of each mapping, so that invalidating is never refused.
    promised: usize,
}

/// The ring, and a slot for each request in it.
struct Writer {
    ring: SendRing,
    slots: Slots,
    /// How many of the last requests are unsignalled, and how many may be. Without a limit, they
    /// could fill the queue with nothing to say that they are done.
    unsignalled: usize,
    max_unsignalled: usize,
    /// The next transfer may use a key that a UMR has just changed.
    fence: SendFlags,
}

impl Writer {
    /// The flag that asks for a completion of the WQE that is written next, if it needs one.
    #[inline(always)]
    fn signal(&mut self, is_awaited: bool) -> SendFlags {
        self.unsignalled += 1;
        if !is_awaited && self.unsignalled < self.max_unsignalled {
            return SendFlags::empty();
        }
        self.unsignalled = 0;
        SendFlags::SIGNALLED
    }

    /// Writes a UMR that a later request answers for.
    #[inline(always)]
    fn step(&mut self, request: &Umr<'_>) {
        self.slots.push(0, self.ring.head(), Operation::Bind, Report::Never);
        let flags = self.signal(false);
        self.umr(Some(request), flags);
    }

    /// With no request, writes one that only completes.
    #[inline(always)]
    fn umr(&mut self, request: Option<&Umr<'_>>, flags: SendFlags) {
        match request {
            Some(request) => self.ring.push_umr(request, flags, INLINE_TABLE),
            None => self.ring.push_transfer(Opcode::NOP, flags, 0, &[]),
        }
        self.fence = SendFlags::SMALL_FENCE;
    }
}

impl SendQueue {
    pub(super) fn new(
        ring: SendRing,
        identity: Identity,
        fate: Arc<Fate>,
        pool: FastPool,
        options: &QueuePairOptions,
    ) -> Self {
        let writer = Writer {
            ring,
            slots: Slots::new(options.send_slots()),
            unsignalled: 0,
            max_unsignalled: options.sends / 2,
            fence: SendFlags::empty(),
        };
        let capacity = options.send_slots();
        Self { identity, fate, connected: false, pool, writer, capacity, promised: 0 }
    }

    #[inline]
    fn admit(&self, requests: usize) -> Result<()> {
        require(self.connected, || Error::NotConnected)?;
        let taken = self.writer.slots.len() + self.promised;
        require(taken + requests <= self.capacity, || Error::QueueFull)
    }

    /// Posts `op`, whose WQE has `parts` after its control segment.
    #[inline(always)]
    pub(super) fn transfer(
        &mut self,
        id: u64,
        op: Op<'_>,
        length: usize,
        parts: &[&[u8]],
    ) -> Result<(), Rejected<Memory>> {
        or_reject!(self.admit(1), op.memory);
        let is_signalled = op.flags.contains(SendFlags::SIGNALLED);
        let report = if is_signalled { Report::Always } else { Report::OnFailure };
        let writer = &mut self.writer;
        let slot = writer.slots.push(id, writer.ring.head(), op.operation(), report);
        slot.length = length;
        slot.hold(op.memory);
        let signal = writer.signal(is_signalled);
        // The two fences are values of one field, in which the full one includes the small.
        let fence = std::mem::take(&mut writer.fence);
        let fence = if op.flags.contains(SendFlags::FENCE) { SendFlags::empty() } else { fence };
        writer.ring.push_transfer(op.opcode, op.flags | signal | fence, op.immediate, parts);
        writer.ring.publish();
        Ok(())
    }

    #[inline]
    pub(super) fn map(
        &mut self,
        memory: Memory,
        access: Access,
        pd: &Arc<Pd>,
    ) -> Result<Box<Load>, Rejected<Memory>> {
        let rights = or_reject!(access.rights(pd), memory);
        let mut load = or_reject!(self.pool.take(&memory, pd), memory);
        load.memory = memory;
        or_reject!(self.admit(2 * load.keys()), self.pool.put_back(load));
        self.promised += load.keys();
        // SAFETY: a load with a live key ends only behind a later request's completion, on a peer's
        // invalidation of keys that must have been mapped for that, or once the queue pair is gone.
        let mapped = unsafe { load.map(rights, |request| self.writer.step(request)) };
        self.writer.ring.publish();
        or_reject!(mapped, self.undo_map(load));
        Ok(load)
    }

    #[cold]
    fn undo_map(&mut self, load: Box<Load>) -> Memory {
        if load.live_keys().next().is_none() {
            return self.release(load);
        }
        self.invalidate(0, load, Report::Never);
        Memory::None
    }

    /// Ends a mapping with no live key.
    #[inline]
    pub(super) fn release(&mut self, load: Box<Load>) -> Memory {
        self.promised -= load.keys();
        self.pool.put_back(load)
    }

    #[inline]
    pub(super) fn invalidate(&mut self, id: u64, load: Box<Load>, report: Report) {
        self.promised -= load.keys();
        let mut last = None;
        for key in load.live_keys() {
            if let Some(earlier) = last.replace(key) {
                self.writer.step(&Umr::invalidate(earlier));
            }
        }
        let wqe = self.writer.ring.head();
        self.writer.slots.push(id, wqe, Operation::Invalidate, report).load = Some(load);
        let flags = self.writer.signal(true);
        self.writer.umr(last.map(Umr::invalidate).as_ref(), flags);
        self.writer.ring.publish();
    }

    pub(super) fn bind(
        &mut self,
        id: u64,
        mut window: Window,
        (layout, access): (Layout, Access),
        pd: &Arc<Pd>,
    ) -> Result<(), Rejected<Window>> {
        or_reject!(self.admit(2), window);
        // SAFETY: they are posted here, and the slot of the last keeps the window.
        let requests = unsafe { window.binding(layout, access, pd, self.identity) };
        let (unbind, bind) = or_reject!(requests, window);
        unbind.iter().for_each(|request| self.writer.step(request));
        let wqe = self.writer.ring.head();
        self.writer.umr(Some(&bind), SendFlags::SIGNALLED | SendFlags::SMALL_FENCE);
        self.hold(id, wqe, Operation::Bind, window);
        Ok(())
    }

    pub(super) fn unbind(
        &mut self,
        id: u64,
        window: Window,
        pd: &Arc<Pd>,
    ) -> Result<(), Rejected<Window>> {
        let request = self.admit(1).and_then(|()| window.unbinding(pd, self.identity));
        let (request, wqe) = (or_reject!(request, window), self.writer.ring.head());
        self.writer.umr(request.as_ref(), SendFlags::SIGNALLED);
        self.hold(id, wqe, Operation::Invalidate, window);
        Ok(())
    }

    /// Adds the slot of a signalled WQE that was written while it borrowed `window`.
    fn hold(&mut self, id: u64, wqe: u16, operation: Operation, window: Window) {
        self.writer.slots.push(id, wqe, operation, Report::Always).hold(window.into());
        self.writer.unsignalled = 0;
        self.writer.ring.publish();
    }

    /// The index of the oldest WQE that has not completed.
    pub(super) fn oldest(&self) -> Option<u16> {
        self.writer.slots.oldest().map(|slot| slot.wqe)
    }

    /// Ends the request at `wqe`. Those before it worked, or they would have had completions.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        wqe: u16,
        status: Result<(), Failure>,
        time: Option<NonZeroU64>,
    ) -> Option<Completion> {
        let (slot, succeeded) = (self.writer.slots.pop_through(wqe)?, status.is_ok());
        let (id, operation, report, length) = (slot.id, slot.operation, slot.report, slot.length);
        if let (Memory::Window(window), Operation::Bind | Operation::Invalidate) =
            (&mut slot.memory, operation)
        {
            window.settle(succeeded);
        }
        let memory = match slot.load.take() {
            Some(mut load) => {
                if succeeded {
                    load.invalidated();
                }
                self.pool.put_back(load)
            }
            None => std::mem::take(&mut slot.memory),
        };
        let is_wanted = report == Report::Always || report == Report::OnFailure && !succeeded;
        is_wanted.then(|| Completion {
            id,
            queue_pair: self.identity.number.0,
            operation,
            status,
            length: if succeeded { length } else { 0 },
            immediate: None,
            memory,
            note: Note::None,
            time,
        })
    }
}
