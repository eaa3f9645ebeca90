//! Shared receive queues, and where a queue pair's next receive WQE comes from.
//!
//! A message claims a shared WQE with its first packet, since those of other queue pairs may come
//! between that and its last.

use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::RECEIVE_RECORD;
use umlx5_hw::srq::{NextSegment, SrqContext};
use umlx5_hw::wqe::SEGMENT;
use umlx5_hw::{Dma, Event};

use crate::cq::CqSlot;
use crate::engine::Core;
use crate::key::Access;
use crate::qp::Qp;
use crate::transport::Paging;

pub(crate) struct Srq {
    pub(crate) context: SrqContext,
    pub(crate) ring: Dma,
    pub(crate) record: Dma,
    /// For one in an XRC domain.
    pub(crate) cq: Option<CqSlot>,
    /// The queue pairs that were made on it.
    pub(crate) users: usize,
    /// Its senders that have no queue pair here wait for pages together.
    pub(crate) paging: Paging,
    /// Its WQEs are taken in the order of the ring, whatever they link to.
    pub(crate) cyclic: bool,
    next: u16,
    claimed: u16,
}

impl Srq {
    pub(crate) fn new(context: SrqContext, ring: Dma, record: Dma, cq: Option<CqSlot>) -> Self {
        Self {
            context,
            ring,
            record,
            cq,
            users: 0,
            paging: Paging::Idle,
            cyclic: false,
            next: 0,
            claimed: 0,
        }
    }

    fn wqe(&self, index: u16) -> Dma {
        self.ring.part(usize::from(index) * self.context.stride(), self.context.stride())
    }

    /// Takes the next WQE off the list, and returns its index.
    fn claim(&mut self, number: u32, events: &mut Vec<Event>) -> Option<u16> {
        let left = self.record.counter(RECEIVE_RECORD).wrapping_sub(self.claimed).checked_sub(1)?;
        let (index, link) = (self.next, self.wqe(self.next).read::<NextSegment>(0));
        let next = if self.cyclic { index.wrapping_add(1) } else { link.next() };
        self.next = next & !(u16::MAX << self.context.log_size());
        self.claimed = self.claimed.wrapping_add(1);
        if left < self.context.limit() {
            self.context = self.context.with_limit(0);
            events.push(Event::SrqLimit(number));
        }
        Some(index)
    }
}

impl Qp {
    /// The data segments of the WQE that the present message lands in, and how their keys are used.
    #[inline(always)]
    pub(crate) fn claim_receive(&mut self, core: &mut Core) -> Option<(Dma, Access)> {
        let (access, state) = (self.access(Rights::LOCAL_WRITE), &self.receive.state);
        let Some(number) = self.receive.srq else {
            let (ring, stride) = (&self.receive.ring, self.context.receive_stride());
            let wqe =
                || ring.part((usize::from(state.next) * stride) & (ring.length() - 1), stride);
            return self.has_receive().then(|| (wqe(), access));
        };
        let srq = core.srqs.get_mut(number)?;
        let index = state.claimed.or_else(|| srq.claim(number, &mut core.reports.events))?;
        self.receive.state.claimed = Some(index);
        let segments = srq.wqe(index).part(SEGMENT, srq.context.stride() - SEGMENT);
        Some((segments, Access { pd: srq.context.pd(), ..access }))
    }

    /// Is done with that WQE, and returns what its completion calls it.
    #[inline]
    pub(crate) fn consume_receive(&mut self) -> u16 {
        let state = &mut self.receive.state;
        state.claimed.take().unwrap_or_else(|| {
            state.next = state.next.wrapping_add(1);
            state.next.wrapping_sub(1)
        })
    }
}
