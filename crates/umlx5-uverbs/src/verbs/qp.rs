//! Queue pairs.

#![allow(unsafe_code)]

use std::mem::offset_of;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;
use umlx5_driver::{Attributes, Listener, Mask, Qp, QpConfig, QueueMemory, Scatter, Transport};
use umlx5_hw::qp::{AddressPath, QpState, SCATTER_32, SCATTER_64};
use umlx5_hw::wqe::SEGMENT;
use umlx5_hw::{Event, QpAlarm, Qpn};
use zerocopy::IntoBytes;

use super::memory::{flags_of, rights_of};
use super::{Outcome, cq, target};
use crate::abi::uverbs::attribute::{CORE_IN, CORE_OUT, UHW_IN, UHW_OUT};
use crate::abi::uverbs::{event, qp};
use crate::abi::{mlx5, uverbs};
use crate::call::Call;
use crate::context::{Audience, Context, Objects, UserQp, word};
use crate::doorbell;
use crate::errno::{Failure, unless, valid};
use crate::event_file::EventFile;

const STATES: [(u8, QpState); 7] = [
    (qp::QPS_RESET, QpState::RESET),
    (qp::QPS_INIT, QpState::INIT),
    (qp::QPS_RTR, QpState::READY_TO_RECEIVE),
    (qp::QPS_RTS, QpState::READY_TO_SEND),
    (qp::QPS_SQD, QpState::DRAINED),
    (qp::QPS_SQE, QpState::SEND_ERROR),
    (qp::QPS_ERR, QpState::ERROR),
];
const MULTICAST_LIDS: Range<u16> = 0xc000..0xffff;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn listener(audience: Audience) -> Listener {
    Arc::new(move |happened| {
        let event_type = match happened {
            Event::Established(_) => event::COMM_EST,
            Event::Drained(_) => event::SQ_DRAINED,
            Event::LastReceive(_) => event::QP_LAST_WQE_REACHED,
            Event::QpFailed { alarm: Some(QpAlarm::Access), .. } => event::QP_ACCESS_ERR,
            Event::QpFailed { alarm: Some(QpAlarm::InvalidRequest), .. } => event::QP_REQ_ERR,
            Event::QpFailed { alarm: Some(QpAlarm::Fatal), .. } | Event::InternalError => {
                event::QP_FATAL
            }
            _ => return,
        };
        lock(&audience).iter().for_each(|(object, alarms)| cq::raise(alarms, *object, event_type));
    })
}

pub(super) fn create(context: &Context, call: &mut Call<'_>, extended: bool) -> Outcome {
    let mut request = uverbs::CreateQp::default();
    // The classic command starts with the address of its response, and stops short of the other.
    let (skipped, length) = match extended {
        true => (0, size_of_val(&request)),
        false => (size_of::<u64>(), offset_of!(uverbs::CreateQp, comp_mask)),
    };
    let bytes = call.bytes(CORE_IN).get(skipped..skipped + length).ok_or(Failure::Short)?;
    request.as_mut_bytes()[..length].copy_from_slice(bytes);
    call.expect_output::<uverbs::CreateQpResponse>(CORE_OUT)?;
    let response = make(context, call, request, &context.alarms)?;
    call.output(CORE_OUT, &response);
    Ok(())
}

pub(super) fn make(
    context: &Context,
    call: &mut Call<'_>,
    mut request: uverbs::CreateQp,
    alarms: &Arc<EventFile>,
) -> Result<uverbs::CreateQpResponse, Failure> {
    let unknown_flags = request.create_flags & !uverbs::create::BLOCK_MULTICAST_LOOPBACK;
    unless(request.comp_mask != 0 || unknown_flags != 0, "this kind of queue pair")?;
    if request.qp_type == qp::QPT_DRIVER {
        let layout: mlx5::CreateQp = call.input(UHW_IN)?;
        if layout.flags & mlx5::qp::TYPE_DCT != 0 {
            call.output(UHW_OUT, &());
            return target::create(context, &request, &layout);
        }
    }
    let audience = Audience::default();
    let listener = listener(audience.clone());
    let qp = if request.qp_type == qp::QPT_XRC_RECV {
        let xrcd = context.objects().xrcd(request.pd_handle)?;
        Qp::xrc_target(&xrcd, listener)?
    } else {
        with_rings(context, &call.input(UHW_IN)?, &mut request, listener)?
    };
    call.output(UHW_OUT, &());
    doorbell::hook_qp(context, request.user_handle);
    Ok(admit(
        context,
        UserQp { qp: Arc::new(qp), request, audience, groups: Mutex::default() },
        alarms,
    ))
}

/// Notes in `request` how large the receive ring turned out.
fn with_rings(
    context: &Context,
    layout: &mlx5::CreateQp,
    request: &mut uverbs::CreateQp,
    listener: Listener,
) -> Result<Qp, Failure> {
    let transport = match request.qp_type {
        qp::QPT_RC => Transport::Rc,
        qp::QPT_UC => Transport::Uc,
        qp::QPT_UD => Transport::Ud,
        qp::QPT_XRC_SEND => Transport::XrcInitiator,
        qp::QPT_DRIVER => Transport::DcInitiator,
        _ => return Err(Failure::Unsupported("this transport")),
    };
    let offers = mlx5::qp::SCATTER_CQE | mlx5::qp::ALLOW_SCATTER_CQE;
    let kind = if transport == Transport::DcInitiator { mlx5::qp::TYPE_DCI } else { 0 };
    unless(layout.flags & !offers != mlx5::qp::UAR_PAGE_INDEX | kind, "this mlx5 option")?;

    let receives = !matches!(transport, Transport::XrcInitiator | Transport::DcInitiator);
    let objects = context.objects();
    let (pd, page) = (objects.pd(request.pd_handle)?, objects.page(layout.bfreg_index)?);
    let send_cq = objects.cq(request.send_cq_handle)?;
    let receive_cq = if receives { objects.cq(request.recv_cq_handle)? } else { send_cq.clone() };
    let srq =
        (receives && request.is_srq != 0).then(|| objects.srq(request.srq_handle)).transpose()?;
    let scatter = scatter(&objects, layout.flags, request);
    drop(objects);
    let receive_stride =
        1_usize.checked_shl(layout.rq_wqe_shift).ok_or(Failure::Invalid("the receive stride"))?;
    let config = QpConfig {
        transport,
        srq: srq.as_ref(),
        blocks_own_multicast: request.create_flags != 0,
        scatter,
        send_cq: &send_cq,
        receive_cq: &receive_cq,
        page: &page,
        send_blocks: layout.sq_wqe_count as usize,
        receive_entries: layout.rq_wqe_count as usize,
        receive_stride,
        user_index: layout.uidx,
        listener,
    };
    (request.max_recv_wr, request.max_recv_sge) = match layout.rq_wqe_count {
        0 => (0, 0),
        count => (count, word(receive_stride / SEGMENT)),
    };
    // SAFETY: the library frees the rings and the record only once the queue pair is destroyed.
    Ok(Qp::new(&pd, config, unsafe { QueueMemory::foreign(layout.buf_addr, layout.db_addr) })?)
}

/// The library offers to take data from completions unless it is told not to. Here that saves nothing,
/// so the offer is taken up only where the program itself has asked for it, or for wide entries.
fn scatter(objects: &Objects, flags: u32, request: &uverbs::CreateQp) -> Scatter {
    let asked = flags & mlx5::qp::ALLOW_SCATTER_CQE != 0;
    let mode = |applies: bool, cq| match objects.cqs.get(&cq) {
        _ if !applies || flags & mlx5::qp::SCATTER_CQE == 0 => 0,
        Some(cq) if cq.wide => SCATTER_64,
        _ if asked => SCATTER_32,
        _ => 0,
    };
    let is_rc = request.qp_type == qp::QPT_RC;
    let replies = mode(is_rc && asked, request.send_cq_handle);
    Scatter {
        receives: mode(is_rc || request.qp_type == qp::QPT_UC, request.recv_cq_handle),
        // rdma-core 44 looks for them in the wrong place in a wide entry.
        replies: if replies == SCATTER_64 { 0 } else { replies },
    }
}

/// Gives a queue pair a handle: its number, and above that a count of the handles that it has already.
fn admit(context: &Context, user: UserQp, alarms: &Arc<EventFile>) -> uverbs::CreateQpResponse {
    let uverbs::CreateQp {
        max_send_wr,
        max_recv_wr,
        max_send_sge,
        max_recv_sge,
        max_inline_data,
        user_handle,
        ..
    } = user.request;
    alarms.admit(user_handle);
    lock(&user.audience).push((user_handle, alarms.clone()));
    let (qpn, mut objects) = (user.qp.number().0, context.objects());
    let qp_handle = handles(qpn).find(|handle| !objects.qps.contains_key(handle)).unwrap_or(qpn);
    objects.qps.insert(qp_handle, Arc::new(user));
    uverbs::CreateQpResponse {
        qp_handle,
        qpn,
        max_send_wr,
        max_recv_wr,
        max_send_sge,
        max_recv_sge,
        max_inline_data,
        _reserved: 0,
    }
}

fn handles(qpn: u32) -> impl ExactSizeIterator<Item = u32> {
    (0..target::HANDLE_BASE >> 24).map(move |count| count << 24 | qpn)
}

/// Makes another handle on an XRC target of this open device.
pub(super) fn open(context: &Context, call: &mut Call<'_>) -> Outcome {
    let request: uverbs::OpenQp = call.input(CORE_IN)?;
    call.expect_output::<uverbs::CreateQpResponse>(CORE_OUT)?;
    valid(request.qp_type == qp::QPT_XRC_RECV, "opening this kind of queue pair")?;
    let objects = context.objects();
    let found = handles(request.qpn).find_map(|handle| objects.qps.get(&handle));
    let found = found.ok_or(Failure::Unsupported("opening another device's queue pair"))?;
    valid(found.qp.transport() == Transport::XrcTarget, "the queue pair's number")?;
    valid(
        objects.xrcd(found.request.pd_handle)?.number()
            == objects.xrcd(request.pd_handle)?.number(),
        "the XRC domain",
    )?;
    if Arc::strong_count(&found.qp) >= handles(0).len() {
        return Err(Errno::NOMEM.into());
    }
    let request = uverbs::CreateQp {
        user_handle: request.user_handle,
        pd_handle: request.pd_handle,
        ..found.request
    };
    let user = UserQp {
        qp: found.qp.clone(),
        request,
        audience: found.audience.clone(),
        groups: Mutex::default(),
    };
    drop(objects);
    call.output(CORE_OUT, &admit(context, user, &context.alarms));
    Ok(())
}

pub(super) fn attach(context: &Context, call: &mut Call<'_>) -> Outcome {
    let uverbs::Attach { gid, qp_handle, mlid, .. } = call.input(CORE_IN)?;
    let user = context.objects().qp(qp_handle)?;
    valid(MULTICAST_LIDS.contains(&mlid) || context.device.caps().ethernet(), "the multicast LID")?;
    let mut groups = lock(&user.groups);
    if !groups.contains(&(gid, mlid)) {
        user.qp.attach(gid)?;
        groups.push((gid, mlid));
    }
    Ok(())
}

pub(super) fn detach(context: &Context, call: &mut Call<'_>) -> Outcome {
    let uverbs::Attach { gid, qp_handle, mlid, .. } = call.input(CORE_IN)?;
    let user = context.objects().qp(qp_handle)?;
    let mut groups = lock(&user.groups);
    valid(groups.contains(&(gid, mlid)), "leaving a group that it is not in")?;
    groups.retain(|group| *group != (gid, mlid));
    if groups.iter().all(|(other, _)| *other != gid) {
        user.qp.detach(gid)?;
    }
    Ok(())
}

fn state(number: u8, is_set: bool) -> Result<QpState, Failure> {
    let found = STATES.iter().find(|(known, _)| *known == number || !is_set);
    found.map(|(_, state)| *state).ok_or(Failure::Invalid("the state"))
}

pub(super) fn modify(context: &Context, call: &mut Call<'_>, extended: bool) -> Outcome {
    let request: uverbs::ModifyQp = call.input(CORE_IN)?;
    if request.qp_handle >= target::HANDLE_BASE {
        return target::modify(context, call, &request);
    }
    unless(extended, "the attributes of the extended command")?;
    let user = context.objects().qp(request.qp_handle)?;
    // As in Linux, either end of XRC may be given what only the other has a use for.
    let spare = match user.qp.transport() {
        Transport::XrcInitiator => Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER,
        Transport::XrcTarget => Mask::MAX_QP_RD_ATOMIC | Mask::RETRY_CNT | Mask::RNR_RETRY,
        // Each request has a path of its own.
        Transport::DcInitiator => Mask::AV | Mask::MIN_RNR_TIMER,
        _ => Mask::empty(),
    };
    let (mask, destination) =
        (Mask::from_bits_retain(request.attr_mask).difference(spare), request.dest);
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
        qkey: request.qkey,
        reports_drain: request.en_sqd_async_notify != 0,
        draining: false,
        migration_armed: request.path_mig_state != qp::MIG_MIGRATED,
    })?)
}

pub(super) fn query(context: &Context, call: &mut Call<'_>) -> Outcome {
    let handle = call.input::<uverbs::QueryQp>(CORE_IN)?.qp_handle;
    if handle >= target::HANDLE_BASE {
        return target::query(context, call, handle);
    }
    let user = context.objects().qp(handle)?;
    call.expect_output::<uverbs::QueryQpResponse>(CORE_OUT)?;
    let (found, made) = (user.qp.query()?, &user.request);
    let state = STATES
        .iter()
        .find(|(_, state)| *state == found.state)
        .map_or(qp::QPS_ERR, |(number, _)| *number);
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
        qp_state: state,
        cur_qp_state: state,
        sq_draining: found.draining.into(),
        qkey: found.qkey,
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
    if handle >= target::HANDLE_BASE {
        return target::destroy(context, call, handle);
    }
    let mut objects = context.objects();
    // The library frees the rings next, so no other thread's command may keep the queue pair alive.
    super::unused(objects.qp(handle)?, "queue pair")?;
    if !lock(&objects.qp(handle)?.groups).is_empty() {
        return Err(Failure::Busy("queue pair"));
    }
    let Some(user) = objects.qps.remove(&handle) else { return Ok(()) };
    let (user_handle, audience) = (user.request.user_handle, user.audience.clone());
    drop((objects, user));
    let left = lock(&audience).extract_if(.., |(object, _)| *object == user_handle).next();
    call.output(CORE_OUT, &left.map_or(0, |(_, alarms)| alarms.retire(user_handle)));
    Ok(())
}
