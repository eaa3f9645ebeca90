//! The commands that change a queue pair's state and settings.

use umlx5_hw::Qpn;
use umlx5_hw::caps::Port;
use umlx5_hw::command::{Command, ExtendedQpIn, QpIn};
use umlx5_hw::qp::{Optional, QpContext, QpState, Service};
use zerocopy::FromBytes;

use super::{Refusal, at_most, parse, unless};
use crate::engine::Engine;
use crate::transport::Remote;

impl Engine {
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
        self.check_queues_mapped(qpn)?;
        if old.state().command_to(state) != Some(request.command()) {
            return Err(Refusal::State(old.state()));
        }
        unless(!Optional::all().contains(request.optional()), "changing these optional fields")?;
        let owners =
            |context: QpContext| [context.pd().0, context.send_cq().0, context.receive_cq().0];
        let mut owners = owners(request.context()).into_iter().zip(owners(old));
        unless(owners.any(|(new, old)| new != 0 && new != old), "changing the domain or a CQ")?;
        let draining = request.command() == Command::RTS2SQD_QP;
        let context =
            changed(old, request).with_state(if draining { QpState::DRAINING } else { state });
        // On Ethernet a GID is the only address, and silicon needs no flag to say so.
        let routed = self.core.caps.general.ethernet() && context.path().remote_gid() != [0; 16];
        let context =
            context.with_path(context.path().with_global(routed || context.path().global()));
        self.check_settings(&context)?;
        let far = self.leads_far(&context);
        let moves =
            old.state() != QpState::INIT && old.path().remote_gid() != context.path().remote_gid();
        unless(moves && (far || self.leads_far(&old)), "moving a connection to another host")?;

        let copies_memory = self.asks_to_copy(input, &context)?;

        self.hide(qpn);
        let attempt = self.next_attempt();
        let qp = self.find_qp(qpn.0)?;
        qp.context = context;
        qp.copies_memory = copies_memory.unwrap_or(qp.copies_memory);
        if far && request.command() == Command::INIT2RTR_QP {
            qp.remote = Some(Box::new(Remote::new(&context)));
        }
        match request.command() {
            Command::INIT2RTR_QP => qp.receive.state.sequence = context.receive_psn(),
            Command::RTR2RTS_QP => {
                (qp.send.state.next.sequence, qp.send.state.attempt) =
                    (context.send_psn(), attempt);
            }
            Command::SQERR2RTS_QP => qp.send.state.attempt = attempt,
            Command::RTS2SQD_QP => qp.send.state.reports_drain = request.op_mod() != 0,
            Command::SQD2SQD_QP => qp.send.state.route = None,
            _ => {}
        }
        self.show(qpn);
        self.run_send_queue(qpn);
        Ok(())
    }

    /// What the mailbox's extension says of copying memory, if anything.
    fn asks_to_copy(&self, input: &[u8], context: &QpContext) -> Result<Option<bool>, Refusal> {
        let extension = ExtendedQpIn::ref_from_prefix(input).ok().map(|(request, _)| request);
        let Some(request) =
            extension.filter(|request| request.extended() && request.optional() != 0)
        else {
            return Ok(None);
        };
        unless(
            request.optional() != ExtendedQpIn::COPIES_MEMORY,
            "changing these optional fields",
        )?;
        let can_copy = matches!(context.service(), Service::RC | Service::DCI)
            && self.core.caps.general.dma_mmo_qp();
        unless(request.copies_memory() && !can_copy, "copying memory on this queue pair")?;
        Ok(Some(request.copies_memory()))
    }

    /// Whether a queue pair is connected to one across the wire.
    fn leads_far(&self, context: &QpContext) -> bool {
        let connected = matches!(context.service(), Service::RC | Service::UC | Service::XRC);
        connected
            && context.state() != QpState::INIT
            && self.core.is_far(context.path().remote_gid())
    }

    pub(super) fn check_settings(&self, context: &QpContext) -> Result<(), Refusal> {
        let (caps, path) = (self.core.caps.general, context.path());
        if !(1..=caps.num_ports()).contains(&path.port()) {
            return Err(Refusal::Unknown("port", path.port().into()));
        }
        at_most("the partition key index", path.pkey_index(), 0_u8)?;
        unless(context.remote_atomic() && !caps.atomic(), "atomic operations")?;
        unless(context.drains_on_bad_signature() && !caps.drain_sigerr(), "signature pipelining")?;
        if context.state() == QpState::INIT || context.service() == Service::REG_UMR {
            return Ok(());
        }
        at_most("log_msg_max", context.log_max_message(), caps.log_max_msg())?;
        unless(!(1..=Port::MAX_MTU).contains(&context.mtu()), "this path MTU")?;
        if caps.ethernet() && !context.service().is_addressed_by_request() {
            unless(!path.global(), "a path with no GID on Ethernet")?;
        }
        if self.leads_far(context) {
            unless(context.service() == Service::XRC, "XRC between hosts")?;
            at_most("the code of the path MTU", context.mtu(), self.core.port.mtu())?;
        }
        at_most(
            "the source GID index",
            if path.global() { path.source_gid_index() } else { 0 },
            0_u8,
        )?;
        at_most("log_rra_max", context.log_reads_answered(), caps.log_max_ra_res_qp())?;
        at_most("log_sra_max", context.log_reads_sent(), caps.log_max_ra_req_qp())
    }
}

/// Takes from the request the fields that its command sets, and the optional ones that it selects.
fn changed(mut context: QpContext, request: &QpIn) -> QpContext {
    let (new, mut optional) = (request.context(), request.optional());
    match request.command() {
        Command::RST2INIT_QP => {
            let rights = Optional::REMOTE_READ | Optional::REMOTE_WRITE | Optional::REMOTE_ATOMIC;
            optional = rights | Optional::PKEY_INDEX | Optional::PORT | Optional::QKEY;
        }
        Command::INIT2RTR_QP => {
            optional |= Optional::MIN_RNR_TIMER | Optional::READS_ANSWERED;
            optional.set(Optional::PATH, !context.service().is_addressed_by_request());
            context = context
                .with_mtu(new.mtu())
                .with_log_max_message(new.log_max_message())
                .with_remote_qpn(new.remote_qpn())
                .with_receive_psn(new.receive_psn());
        }
        Command::RTR2RTS_QP => {
            optional |= Optional::ACK_TIMEOUT
                | Optional::RETRY_COUNT
                | Optional::RNR_RETRY
                | Optional::READS_SENT;
            context = context.with_send_psn(new.send_psn());
        }
        _ => {}
    }
    optional.iter().fold(context, |context, field| match field {
        Optional::REMOTE_READ => context.with_remote_read(new.remote_read()),
        Optional::REMOTE_WRITE => context.with_remote_write(new.remote_write()),
        Optional::REMOTE_ATOMIC => context.with_remote_atomic(new.remote_atomic()),
        Optional::MIN_RNR_TIMER => context.with_min_rnr_timer(new.min_rnr_timer()),
        Optional::QKEY => context.with_qkey(new.qkey()),
        Optional::READS_SENT => context.with_log_reads_sent(new.log_reads_sent()),
        Optional::READS_ANSWERED => context.with_log_reads_answered(new.log_reads_answered()),
        Optional::RETRY_COUNT => context.with_retry_count(new.retry_count()),
        Optional::DRAINS_ON_BAD_SIGNATURE => {
            context.with_drains_on_bad_signature(new.drains_on_bad_signature())
        }
        Optional::RNR_RETRY => context.with_rnr_retry(new.rnr_retry()),
        Optional::ACK_TIMEOUT => {
            context.with_path(context.path().with_ack_timeout(new.path().ack_timeout()))
        }
        Optional::PATH => {
            let old = context.path();
            context.with_path(
                new.path().with_pkey_index(old.pkey_index()).with_ack_timeout(old.ack_timeout()),
            )
        }
        Optional::PKEY_INDEX => {
            context.with_path(context.path().with_pkey_index(new.path().pkey_index()))
        }
        Optional::PORT => context.with_path(context.path().with_port(new.path().port())),
        _ => context,
    })
}
