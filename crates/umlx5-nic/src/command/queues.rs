//! The commands on completion queues and queue pairs.

#![allow(unsafe_code)]

use umlx5_hw::command::{Command, CreateCqIn, QpIn, QueryQpOut};
use umlx5_hw::cq::Cqe;
use umlx5_hw::qp::{Optional, QpContext, QpState, RECORD_SIZE, ReceiveKind, Service};
use umlx5_hw::{Cqn, Dma, PAGE_SHIFT, Qpn};
use zerocopy::IntoBytes;

use super::{Refusal, at_most, one_more, parse, room, unless};
use crate::cq::CqSlot;
use crate::engine::Engine;
use crate::qp::Qp;
use crate::transport::QpNotice;

/// `QpContext::mtu` for 256 and for 4096 bytes.
const MTUS: std::ops::RangeInclusive<u8> = 1..=5;

/// Finds a ring of `length` bytes in the pages that follow a mailbox.
fn ring(
    pages: &[u8],
    log_page_size: u8,
    page_offset: usize,
    length: usize,
) -> Result<Dma, Refusal> {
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

fn record(address: usize) -> Result<Dma, Refusal> {
    if address == 0 || !address.is_multiple_of(RECORD_SIZE) {
        return Err(Refusal::Placement("the doorbell record"));
    }
    // SAFETY: as for a ring.
    Ok(unsafe { Dma::new(address, RECORD_SIZE) })
}

impl Engine {
    pub(super) fn create_cq(&mut self, input: &[u8]) -> Result<Cqn, Refusal> {
        let (request, pages) = parse::<CreateCqIn>(input)?;
        let (context, caps) = (request.context(), self.core.caps.general);
        at_most("log_cq_size", context.log_size(), caps.log_max_cq_sz())?;
        at_most("cqe_sz", context.entry_size(), 1_u8)?;
        unless(context.compression(), "compressed completions")?;
        self.doorbell_pages.check("doorbell page", context.uar_page())?;
        one_more("completion queues", self.core.reports.count(), caps.log_max_cq())?;

        let length = size_of::<Cqe>() << (context.entry_size() + context.log_size());
        let ring = ring(pages, context.log_page_size(), context.page_offset(), length)?;
        Ok(self.core.reports.create(&context, ring, record(context.record_address())?))
    }

    fn find_cq(&self, number: Cqn) -> Result<CqSlot, Refusal> {
        self.core.reports.find(number).ok_or(Refusal::Unknown("completion queue", number.0))
    }

    pub(super) fn destroy_cq(&mut self, number: u32) -> Result<(), Refusal> {
        let slot = self.find_cq(Cqn(number))?;
        if *self.core.reports.users(slot) != 0 {
            return Err(Refusal::Busy("completion queue", number));
        }
        self.core.reports.destroy(slot);
        Ok(())
    }

    pub(super) fn create_qp(&mut self, input: &[u8]) -> Result<Qpn, Refusal> {
        let (request, pages) = parse::<QpIn>(input)?;
        let (context, caps) =
            (request.context().with_state(QpState::RESET), self.core.caps.general);
        unless(!matches!(context.service(), Service::RC | Service::REG_UMR), "this transport")?;
        unless(
            !matches!(context.receive_kind(), ReceiveKind::OWN | ReceiveKind::NONE),
            "shared receive queues",
        )?;
        unless(context.wqe_signature(), "WQE signatures")?;
        at_most("log_sq_size", context.log_send_size(), caps.log_max_qp_sz())?;
        at_most("log_rq_size", context.log_receive_size(), caps.log_max_qp_sz())?;
        at_most("the size of a receive WQE", context.receive_stride(), caps.max_wqe_sz_rq())?;
        self.check_domain(context.pd())?;
        self.doorbell_pages.check("doorbell page", context.uar_page())?;
        let cqs = [self.find_cq(context.send_cq())?, self.find_cq(context.receive_cq())?];
        one_more("queue pairs", self.qps.count(), caps.log_max_qp())?;

        let length = context.receive_ring_bytes() + context.send_ring_bytes();
        let rings = ring(pages, context.log_page_size(), context.page_offset(), length)?;
        let record = record(context.record_address())?;
        let qp = |number| Box::new(Qp::new(Qpn(number), context, &rings, record, cqs));
        let qpn = Qpn(self.qps.insert(qp)?);
        cqs.into_iter().for_each(|cq| *self.core.reports.users(cq) += 1);
        // The driver always says when it has posted.
        if context.service() != Service::REG_UMR {
            self.watch.add(qpn);
        }
        Ok(qpn)
    }

    fn find_qp(&mut self, number: u32) -> Result<&mut Qp, Refusal> {
        self.qps.get_mut(number).map(|qp| &mut **qp).ok_or(Refusal::Unknown("queue pair", number))
    }

    pub(super) fn destroy_qp(&mut self, number: u32) -> Result<(), Refusal> {
        let qp = self.find_qp(number)?;
        let cqs = [qp.send.cq, qp.receive.cq];
        self.halt(Qpn(number), QpState::RESET);
        self.watch.remove(Qpn(number));
        self.qps.remove(number);
        cqs.into_iter().for_each(|cq| *self.core.reports.users(cq) -= 1);
        Ok(())
    }

    pub(super) fn query_qp(&mut self, number: u32, output: &mut [u8]) -> Result<(), Refusal> {
        let answer = room(output, size_of::<QueryQpOut>())?;
        let qp = self.find_qp(number)?;
        let context = qp.context.with_send_psn(qp.send.state.next.sequence);
        let context = context.with_receive_psn(qp.receive.state.sequence);
        answer.copy_from_slice(QueryQpOut::new().with_context(context).as_bytes());
        Ok(())
    }

    pub(super) fn stop_qp(&mut self, number: u32, state: QpState) -> Result<(), Refusal> {
        let current = self.find_qp(number)?.context.state();
        current.command_to(state).ok_or(Refusal::State(current))?;
        // What the peer has already acknowledged completes as a success, not as a flush.
        self.collect_for(Qpn(number));
        self.halt(Qpn(number), state);
        self.run_send_queue(Qpn(number));
        Ok(())
    }

    pub(super) fn modify_qp(&mut self, input: &[u8], state: QpState) -> Result<(), Refusal> {
        let (request, _) = parse::<QpIn>(input)?;
        let qpn = request.qpn();
        let old = self.find_qp(qpn.0)?.context;
        if old.state().command_to(state) != Some(request.command()) {
            return Err(Refusal::State(old.state()));
        }
        unless(!Optional::all().contains(request.optional()), "changing these optional fields")?;
        let context = changed(old, request).with_state(state);
        self.check_settings(&context)?;

        self.hide(qpn);
        let attempt = self.next_attempt();
        let qp = self.find_qp(qpn.0)?;
        qp.context = context;
        match request.command() {
            Command::INIT2RTR_QP => qp.receive.state.sequence = context.receive_psn(),
            Command::RTR2RTS_QP => {
                (qp.send.state.next.sequence, qp.send.state.attempt) =
                    (context.send_psn(), attempt);
            }
            _ => {}
        }
        if state != QpState::INIT && context.service() == Service::RC {
            self.qps.post(qpn.0, QpNotice::of(&context).encode());
        }
        self.run_send_queue(qpn);
        Ok(())
    }

    fn check_settings(&self, context: &QpContext) -> Result<(), Refusal> {
        let (caps, path) = (self.core.caps.general, context.path());
        if !(1..=caps.num_ports()).contains(&path.port()) {
            return Err(Refusal::Unknown("port", path.port().into()));
        }
        at_most("the partition key index", path.pkey_index(), 0_u8)?;
        unless(context.remote_atomic() && !caps.atomic(), "atomic operations")?;
        if context.state() == QpState::INIT || context.service() == Service::REG_UMR {
            return Ok(());
        }
        unless(!MTUS.contains(&context.mtu()), "this path MTU")?;
        at_most(
            "the source GID index",
            if path.global() { path.source_gid_index() } else { 0 },
            0_u8,
        )?;
        at_most("log_msg_max", context.log_max_message(), caps.log_max_msg())?;
        at_most("log_rra_max", context.log_reads_answered(), caps.log_max_ra_res_qp())?;
        at_most("log_sra_max", context.log_reads_sent(), caps.log_max_ra_req_qp())
    }
}

/// Takes from the request the fields that its command sets, and the optional ones that it selects.
fn changed(mut context: QpContext, request: &QpIn) -> QpContext {
    let (new, mut optional) = (request.context(), request.optional());
    match request.command() {
        Command::RST2INIT_QP => {
            optional = Optional::all().difference(Optional::MIN_RNR_TIMER);
        }
        Command::INIT2RTR_QP => {
            optional |= Optional::MIN_RNR_TIMER | Optional::PORT;
            context = context
                .with_path(new.path().with_pkey_index(context.path().pkey_index()))
                .with_mtu(new.mtu())
                .with_log_max_message(new.log_max_message())
                .with_remote_qpn(new.remote_qpn())
                .with_receive_psn(new.receive_psn())
                .with_log_reads_answered(new.log_reads_answered());
        }
        Command::RTR2RTS_QP => {
            context = context
                .with_path(context.path().with_ack_timeout(new.path().ack_timeout()))
                .with_retry_count(new.retry_count())
                .with_rnr_retry(new.rnr_retry())
                .with_send_psn(new.send_psn())
                .with_log_reads_sent(new.log_reads_sent());
        }
        _ => {}
    }
    optional.iter().fold(context, |context, field| match field {
        Optional::REMOTE_READ => context.with_remote_read(new.remote_read()),
        Optional::REMOTE_WRITE => context.with_remote_write(new.remote_write()),
        Optional::REMOTE_ATOMIC => context.with_remote_atomic(new.remote_atomic()),
        Optional::MIN_RNR_TIMER => context.with_min_rnr_timer(new.min_rnr_timer()),
        Optional::PKEY_INDEX => {
            context.with_path(context.path().with_pkey_index(new.path().pkey_index()))
        }
        Optional::PORT => context.with_path(context.path().with_port(new.path().port())),
        _ => context,
    })
}
