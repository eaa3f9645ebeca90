//! Queue pairs.

#![allow(unsafe_code)]

use std::mem::offset_of;
use std::sync::Arc;

use umlx5_driver::{Attributes, Listener, Mask, Qp, QpConfig, QueueMemory};
use umlx5_hw::qp::{AddressPath, QpState};
use umlx5_hw::wqe::SEGMENT;
use umlx5_hw::{Event, QpAlarm, Qpn};

use super::memory::{flags_of, rights_of};
use super::{Outcome, cq};
use crate::abi::uverbs::attribute::{CORE_IN, CORE_OUT, UHW_IN, UHW_OUT};
use crate::abi::uverbs::{event, qp};
use crate::abi::{mlx5, uverbs};
use crate::call::Call;
use crate::context::{Context, UserQp, word};
use crate::doorbell;
use crate::errno::{Failure, unless, valid};

/// The numbers of these states are the card's too.
const STATES: [u8; 5] = [qp::QPS_RESET, qp::QPS_INIT, qp::QPS_RTR, qp::QPS_RTS, qp::QPS_ERR];

fn listener(context: &Context, user_handle: usize) -> Listener {
    let alarms = context.alarms.clone();
    Arc::new(move |happened| {
        let event_type = match happened {
            Event::Established(_) => event::COMM_EST,
            Event::QpFailed { alarm: Some(QpAlarm::Access), .. } => event::QP_ACCESS_ERR,
            Event::QpFailed { alarm: Some(QpAlarm::InvalidRequest), .. } => event::QP_REQ_ERR,
            Event::QpFailed { alarm: Some(QpAlarm::Fatal), .. } | Event::InternalError => {
                event::QP_FATAL
            }
            _ => return,
        };
        cq::raise(&alarms, user_handle, event_type);
    })
}

pub(super) fn create(context: &Context, call: &mut Call<'_>, extended: bool) -> Outcome {
    let mut request: uverbs::CreateQp =
        super::creation(call, extended, offset_of!(uverbs::CreateQp, comp_mask))?;
    unless(request.qp_type != qp::QPT_RC, "any transport but reliable connected")?;
    unless(
        request.is_srq != 0 || request.comp_mask != 0 || request.create_flags != 0,
        "this kind of queue pair",
    )?;
    let layout: mlx5::CreateQp = call.input(UHW_IN)?;
    call.expect_output::<uverbs::CreateQpResponse>(CORE_OUT)?;
    // Scattering into completions is an offer that a card may decline, and this one does.
    let offers = mlx5::qp::SCATTER_CQE | mlx5::qp::ALLOW_SCATTER_CQE;
    unless(layout.flags & !offers != mlx5::qp::UAR_PAGE_INDEX, "this mlx5 option")?;

    let objects = context.objects();
    let (pd, page) = (objects.pd(request.pd_handle)?, objects.page(layout.bfreg_index)?);
    let (send_cq, receive_cq) =
        (objects.cq(request.send_cq_handle)?, objects.cq(request.recv_cq_handle)?);
    drop(objects);
    let receive_stride =
        1_usize.checked_shl(layout.rq_wqe_shift).ok_or(Failure::Invalid("the receive stride"))?;
    let config = QpConfig {
        send_cq: &send_cq,
        receive_cq: &receive_cq,
        page: &page,
        send_blocks: layout.sq_wqe_count as usize,
        receive_entries: layout.rq_wqe_count as usize,
        receive_stride,
        user_index: layout.uidx,
        listener: listener(context, request.user_handle),
    };
    // SAFETY: the library frees the rings and the record only once the queue pair is destroyed.
    let qp =
        Qp::new(&pd, config, unsafe { QueueMemory::foreign(layout.buf_addr, layout.db_addr) })?;

    context.alarms.admit(request.user_handle);
    doorbell::hook_qp(context, request.user_handle);
    (request.max_recv_wr, request.max_recv_sge) =
        (layout.rq_wqe_count, word(receive_stride / SEGMENT));
    let uverbs::CreateQp {
        max_send_wr,
        max_recv_wr,
        max_send_sge,
        max_recv_sge,
        max_inline_data,
        ..
    } = request;
    let qpn = qp.number().0;
    context.objects().qps.insert(qpn, Arc::new(UserQp { qp, request }));
    let response = uverbs::CreateQpResponse {
        qp_handle: qpn,
        qpn,
        max_send_wr,
        max_recv_wr,
        max_send_sge,
        max_recv_sge,
        max_inline_data,
        _reserved: 0,
    };
    call.output(CORE_OUT, &response);
    call.output(UHW_OUT, &());
    Ok(())
}

fn state(number: u8, is_set: bool) -> Result<QpState, Failure> {
    unless(is_set && number == qp::QPS_SQD, "draining a send queue")?;
    valid(!is_set || STATES.contains(&number), "the state").map(|()| QpState(number))
}

pub(super) fn modify(context: &Context, call: &mut Call<'_>) -> Outcome {
    let request: uverbs::ModifyQp = call.input(CORE_IN)?;
    let user = context.objects().qp(request.qp_handle)?;
    let (mask, destination) = (Mask::from_bits_retain(request.attr_mask), request.dest);
    valid(
        !mask.contains(Mask::DEST_QPN) || request.dest_qp_num <= Qpn::ANY.0,
        "the peer's number",
    )?;
    let path = AddressPath::new()
        .with_remote_lid(destination.dlid)
        .with_service_level(destination.sl)
        .with_source_path_bits(destination.src_path_bits)
        .with_port(destination.port_num)
        .with_global(destination.is_global != 0)
        .with_remote_gid(destination.dgid)
        .with_source_gid_index(destination.sgid_index)
        .with_flow_label(destination.flow_label)
        .with_hop_limit(destination.hop_limit)
        .with_traffic_class(destination.traffic_class);
    Ok(user.qp.modify(&Attributes {
        mask,
        state: state(request.qp_state, mask.contains(Mask::STATE))?,
        current_state: state(request.cur_qp_state, mask.contains(Mask::CUR_STATE))?,
        rights: rights_of(request.qp_access_flags),
        pkey_index: request.pkey_index,
        port: request.port_num,
        path,
        mtu: request.path_mtu,
        remote_qpn: Qpn(request.dest_qp_num),
        send_psn: request.sq_psn,
        receive_psn: request.rq_psn,
        reads_sent: request.max_rd_atomic,
        reads_answered: request.max_dest_rd_atomic,
        timeout: request.timeout,
        retry_count: request.retry_cnt,
        rnr_retry: request.rnr_retry,
        min_rnr_timer: request.min_rnr_timer,
        migration_armed: request.path_mig_state != qp::MIG_MIGRATED,
    })?)
}

pub(super) fn query(context: &Context, call: &mut Call<'_>) -> Outcome {
    let user = context.objects().qp(call.input::<uverbs::QueryQp>(CORE_IN)?.qp_handle)?;
    call.expect_output::<uverbs::QueryQpResponse>(CORE_OUT)?;
    let (found, made) = (user.qp.query()?, &user.request);
    let dest = uverbs::Destination {
        dlid: found.path.remote_lid(),
        sl: found.path.service_level(),
        src_path_bits: found.path.source_path_bits(),
        port_num: found.path.port(),
        is_global: found.path.global().into(),
        dgid: found.path.remote_gid(),
        sgid_index: found.path.source_gid_index(),
        flow_label: found.path.flow_label(),
        hop_limit: found.path.hop_limit(),
        traffic_class: found.path.traffic_class(),
        ..Default::default()
    };
    let response = uverbs::QueryQpResponse {
        dest,
        max_send_wr: made.max_send_wr,
        max_recv_wr: made.max_recv_wr,
        max_send_sge: made.max_send_sge,
        max_recv_sge: made.max_recv_sge,
        max_inline_data: made.max_inline_data,
        sq_sig_all: made.sq_sig_all,
        rq_psn: found.receive_psn,
        sq_psn: found.send_psn,
        dest_qp_num: found.remote_qpn.0,
        qp_access_flags: flags_of(found.rights),
        pkey_index: found.pkey_index,
        qp_state: found.state.0,
        cur_qp_state: found.state.0,
        path_mtu: found.mtu,
        max_rd_atomic: found.reads_sent,
        max_dest_rd_atomic: found.reads_answered,
        min_rnr_timer: found.min_rnr_timer,
        port_num: found.port,
        timeout: found.timeout,
        retry_cnt: found.retry_count,
        rnr_retry: found.rnr_retry,
        ..Default::default()
    };
    call.output(CORE_OUT, &response);
    Ok(())
}

pub(super) fn destroy(context: &Context, call: &mut Call<'_>) -> Outcome {
    // The command has the layout of the one that destroys a CQ.
    let handle = call.input::<uverbs::Destroy>(CORE_IN)?.cq_handle;
    call.expect_output::<u32>(CORE_OUT)?;
    let mut objects = context.objects();
    // The library frees the rings next, so no other thread's command may keep the queue pair alive.
    if Arc::strong_count(&objects.qp(handle)?) > 2 {
        return Err(Failure::Busy("queue pair"));
    }
    let Some(user) = objects.qps.remove(&handle) else { return Ok(()) };
    let user_handle = user.request.user_handle;
    drop((objects, user));
    call.output(CORE_OUT, &context.alarms.retire(user_handle));
    Ok(())
}
