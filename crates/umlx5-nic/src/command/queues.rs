//! The commands that make and end completion queues and queue pairs.

#![allow(unsafe_code)]

use umlx5_fabric::Roster;
use umlx5_hw::command::{CreateCqIn, ModifyCqIn, QpIn, QueryQpOut};
use umlx5_hw::cq::{CqContext, Cqe};
use umlx5_hw::qp::{QpState, RECORD_SIZE, ReceiveKind, Service};
use umlx5_hw::user::SpotField;
use umlx5_hw::{Cqn, Dma, PAGE_SHIFT, Qpn};
use zerocopy::IntoBytes;

use super::user::{Tenant, UserMemory};
use super::{Refusal, at_most, is_from_user, one_more, parse, room, unless};
use crate::cq::CqSlot;
use crate::engine::Engine;
use crate::qp::Qp;

/// The most that five bits can say. Only a shared receive queue's field has a sixth.
const LOG_MAX_RING_PAGE: u8 = 31;

/// Finds a ring of `length` bytes in the pages that follow a mailbox.
pub(super) fn ring(
    pages: &[u8],
    log_page_size: u8,
    page_offset: usize,
    length: usize,
) -> Result<Dma, Refusal> {
    at_most("log_page_size", log_page_size, LOG_MAX_RING_PAGE)?;
    let page_size = 1_usize << (PAGE_SHIFT + log_page_size);
    let offset = page_offset * (page_size / 64);
    let count = if length == 0 { 0 } else { (offset + length).div_ceil(page_size) };
    let (found, needed) = (pages.len(), count * size_of::<usize>());
    let entries = pages.get(..needed).ok_or(Refusal::ShortInput { found, needed })?;
    let pages = || entries.as_chunks().0.iter().map(|entry| usize::from_be_bytes(*entry));
    let first = pages().next().unwrap_or(page_size);
    let in_place =
        |(index, page): (usize, usize)| first.checked_add(index * page_size) == Some(page);
    if first == 0 || !first.is_multiple_of(page_size) || !pages().enumerate().all(in_place) {
        return Err(Refusal::Placement("the ring"));
    }
    // SAFETY: whoever runs a command vouches for its addresses until the object is destroyed.
    Ok(unsafe { Dma::new(first + offset, length) })
}

pub(super) fn record(address: usize) -> Result<Dma, Refusal> {
    if address == 0 || !address.is_multiple_of(RECORD_SIZE) {
        return Err(Refusal::Placement("the doorbell record"));
    }
    // SAFETY: as for a ring.
    Ok(unsafe { Dma::new(address, RECORD_SIZE) })
}

impl Engine {
    pub(super) fn create_cq(&mut self, input: &[u8]) -> Result<Cqn, Refusal> {
        let (context, caps) = (parse::<CreateCqIn>(input)?.0.context(), self.core.caps.general);
        unless(context.collapsed(), "collapsed completion queues")?;
        if context.event_queue() != 0 {
            return Err(Refusal::Unknown("event queue", context.event_queue()));
        }
        unless(context.compression(), "compressed completions")?;
        self.doorbell_pages.check("doorbell page", context.uar_page())?;
        one_more("completion queues", self.core.reports.count(), caps.log_max_cq())?;
        let ring = self.cq_ring(&context, input)?;
        let record =
            self.user.record(SpotField::CQ_RECORD.read(input), context.record_address())?;
        if !is_from_user(input) {
            return Ok(self.core.reports.create(&context, ring, record));
        }
        let memory = UserMemory::spans(&ring, &record);
        // A process has no way to ask for what a real card always gives.
        let number = self.core.reports.create(&context.with_timestamps(true), ring, record);
        self.core.reports.watch(self.find_cq(number)?);
        self.user.settle(Tenant::Cq(number.0), memory);
        Ok(number)
    }

    fn cq_ring(&self, context: &CqContext, input: &[u8]) -> Result<Dma, Refusal> {
        at_most("log_cq_size", context.log_size(), self.core.caps.general.log_max_cq_sz())?;
        at_most("cqe_sz", context.entry_size(), 1_u8)?;
        let length = size_of::<Cqe>() << (context.entry_size() + context.log_size());
        let pages = parse::<CreateCqIn>(input)?.1;
        match SpotField::CQ_RING.read(input) {
            Some(spot) => self.user.ring(spot, length, true),
            None => ring(pages, context.log_page_size(), context.page_offset(), length),
        }
    }

    pub(super) fn query_cq(&self, number: u32, output: &mut [u8]) -> Result<(), Refusal> {
        self.user.check_mapped(Tenant::Cq(number))?;
        let context = self.core.reports.context(self.find_cq(Cqn(number))?);
        let answer = CreateCqIn::new().with_context(context.with_timestamps(false));
        room(output, size_of_val(&answer))?.copy_from_slice(answer.as_bytes());
        Ok(())
    }

    pub(super) fn modify_cq(&mut self, input: &[u8]) -> Result<(), Refusal> {
        let (request, _) = parse::<ModifyCqIn>(input)?;
        let (slot, context) = (self.find_cq(request.cqn())?, request.context());
        let all_fields = if request.resize() { ModifyCqIn::RING } else { ModifyCqIn::MODERATION };
        unless(request.fields() != all_fields, "changing just these fields")?;
        if !request.resize() {
            self.core.reports.moderate(slot, &context);
            return Ok(());
        }
        let tenant = Tenant::Cq(request.cqn().0);
        self.user.check_mapped(tenant)?;
        let (ring, limit) = (self.cq_ring(&context, input)?, (1 << context.log_size()) - 1);
        let span = ring.address()..ring.address() + ring.length();
        self.core.reports.resize(slot, &context, ring).map_err(|held| Refusal::Limit {
            field: "the number of completions that wait",
            value: held as usize,
            limit,
        })?;
        self.user.move_ring(tenant, span);
        Ok(())
    }

    pub(super) fn find_cq(&self, number: Cqn) -> Result<CqSlot, Refusal> {
        self.core.reports.find(number).ok_or(Refusal::Unknown("completion queue", number.0))
    }

    pub(super) fn destroy_cq(&mut self, number: u32) -> Result<(), Refusal> {
        let slot = self.find_cq(Cqn(number))?;
        if *self.core.reports.users(slot) != 0 {
            return Err(Refusal::Busy("completion queue", number));
        }
        self.core.reports.destroy(slot);
        self.user.leave(Tenant::Cq(number));
        Ok(())
    }

    pub(super) fn create_qp(&mut self, input: &[u8]) -> Result<Qpn, Refusal> {
        let (request, pages) = parse::<QpIn>(input)?;
        let (context, caps) =
            (request.context().with_state(QpState::RESET), self.core.caps.general);
        let known =
            [Service::RC, Service::UC, Service::UD, Service::XRC, Service::QP1, Service::REG_UMR];
        let initiates = context.service() == Service::DCI && caps.dct();
        unless(!known.contains(&context.service()) && !initiates, "this transport")?;
        let is_kernels = [Service::QP1, Service::REG_UMR].contains(&context.service());
        if is_from_user(input) && (is_kernels || context.fast_registration()) {
            return Err(Refusal::Privileged("a queue pair of the kernel's kinds"));
        }
        unless(context.reserved_key(), "the reserved local key")?;
        let srq = match context.receive_kind() {
            ReceiveKind::NONE => None,
            _ if context.service() == Service::XRC => {
                return Err(Refusal::Unsupported("a receive queue on an XRC queue pair"));
            }
            ReceiveKind::OWN => None,
            ReceiveKind::SHARED => {
                unless(self.find_srq(context.srq())?.cq.is_some(), "sharing an XRC receive queue")?;
                Some(context.srq())
            }
            _ => return Err(Refusal::Unsupported("this kind of receive queue")),
        };
        unless(context.xrcd() != 0 && context.service() != Service::XRC, "an XRC domain here")?;
        unless(context.wqe_signature(), "WQE signatures")?;
        at_most("log_sq_size", context.log_send_size(), caps.log_max_qp_sz())?;
        at_most("log_rq_size", context.log_receive_size(), caps.log_max_qp_sz())?;
        at_most("the size of a receive WQE", context.receive_stride(), caps.max_wqe_sz_rq())?;
        self.check_domain(context.pd())?;
        self.doorbell_pages.check("doorbell page", context.uar_page())?;
        let cqs = [self.find_cq(context.send_cq())?, self.find_cq(context.receive_cq())?];
        one_more("queue pairs", self.qps.count(), caps.log_max_qp())?;

        let length = context.receive_ring_bytes() + context.send_ring_bytes();
        let rings = match SpotField::QP_RING.read(input) {
            Some(spot) => self.user.ring(spot, length, false)?,
            None => ring(pages, context.log_page_size(), context.page_offset(), length)?,
        };
        let record =
            self.user.record(SpotField::QP_RECORD.read(input), context.record_address())?;
        let memory = UserMemory::spans(&rings, &record);
        let qp = |number| Box::new(Qp::new(Qpn(number), context, &rings, record, cqs));
        let qpn = Qpn(self.qps.insert(qp)?);
        if is_from_user(input) {
            self.user.settle(Tenant::Qp(qpn.0), memory);
        }
        cqs.into_iter().for_each(|cq| *self.core.reports.users(cq) += 1);
        if let Some(srq) = srq {
            self.find_srq(srq)?.users += 1;
        }
        if context.service() == Service::QP1 {
            self.set_management(Some(qpn));
        }
        // The driver always says when it has posted.
        if context.service() != Service::REG_UMR {
            self.watch.add(qpn);
        }
        Ok(qpn)
    }

    fn set_management(&mut self, share: Option<Qpn>) {
        self.management = share;
        self.core.member.commons().enrol(Roster::Management, share.is_some());
    }

    pub(super) fn find_qp(&mut self, number: u32) -> Result<&mut Qp, Refusal> {
        self.qps
            .get_mut(number)
            .map(|qp| &mut **qp)
            .filter(|qp| qp.target.is_none())
            .ok_or(Refusal::Unknown("queue pair", number))
    }

    pub(crate) fn destroy_qp(&mut self, number: u32) -> Result<(), Refusal> {
        let qp = self.find_qp(number)?;
        let (cqs, srq) = ([qp.send.cq, qp.receive.cq], qp.receive.srq);
        if qp.context.service() == Service::UD {
            self.leave_groups(Qpn(number), |_| true);
        }
        if let Some(srq) = srq {
            self.find_srq(srq)?.users -= 1;
        }
        self.halt(Qpn(number), QpState::RESET);
        self.set_management(self.management.filter(|share| share.0 != number));
        self.watch.remove(Qpn(number));
        self.qps.remove(number);
        self.user.leave(Tenant::Qp(number));
        cqs.into_iter().for_each(|cq| *self.core.reports.users(cq) -= 1);
        Ok(())
    }

    pub(super) fn query_qp(&mut self, number: u32, output: &mut [u8]) -> Result<(), Refusal> {
        let answer = room(output, size_of::<QueryQpOut>())?;
        let qp = self.find_qp(number)?;
        let context = qp.context.with_send_psn(qp.send.state.next.sequence);
        let context = context.with_receive_psn(qp.receive.state.sequence);
        let context = context.with_send_counter(qp.send.state.next.wqe);
        answer.copy_from_slice(QueryQpOut::new().with_context(context).as_bytes());
        Ok(())
    }
}
