//! Using an open device and its objects through a second descriptor of the same process.
//!
//! Such a context has an event file of its own. Only the newer methods can name that, so the library
//! insists on them here, and they are turned into the classic requests. Any other context is sent
//! back to those.

use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::Arc;

use super::{Outcome, device, qp, srq};
use crate::abi::uverbs::attribute::*;
use crate::abi::{mlx5, uverbs};
use crate::call::Call;
use crate::context::Context;
use crate::errno::{Failure, unless};
use crate::event_file::EventFile;
use crate::process::{self, Open};

pub(super) fn query_context(context: &Context, call: &mut Call<'_>) -> Outcome {
    use mlx5::attribute::QUERY_CONTEXT_RESP_UCTX;
    call.accept(&[
        QUERY_CONTEXT_NUM_COMP_VECTORS,
        QUERY_CONTEXT_CORE_SUPPORT,
        QUERY_CONTEXT_RESP_UCTX,
    ])?;
    call.output(QUERY_CONTEXT_NUM_COMP_VECTORS, &device::COMPLETION_VECTORS);
    call.output(QUERY_CONTEXT_CORE_SUPPORT, &0_u64);
    call.output(QUERY_CONTEXT_RESP_UCTX, &device::description(&context.device));
    Ok(())
}

pub(super) fn allocate_alarms(call: &mut Call<'_>) -> Outcome {
    call.accept(&[ASYNC_EVENT_ALLOC_FD_HANDLE])?;
    let (file, fd) = EventFile::new(size_of::<uverbs::AsyncEvent>())?;
    process::install(fd.as_raw_fd(), Open::Channel(Arc::new(file)))?;
    call.set_handle(ASYNC_EVENT_ALLOC_FD_HANDLE, fd.into_raw_fd().cast_unsigned());
    Ok(())
}

pub(super) fn query_pd(context: &Context, call: &mut Call<'_>) -> Outcome {
    use mlx5::attribute::{QUERY_PD_HANDLE, QUERY_PD_RESP_PDN};
    call.accept(&[QUERY_PD_HANDLE, QUERY_PD_RESP_PDN])?;
    let pd = context.objects().pd(call.handle(QUERY_PD_HANDLE)?)?;
    call.output(QUERY_PD_RESP_PDN, &pd.number().0);
    Ok(())
}

pub(super) fn query_region(context: &Context, call: &mut Call<'_>) -> Outcome {
    let outputs =
        [QUERY_MR_RESP_LKEY, QUERY_MR_RESP_RKEY, QUERY_MR_RESP_LENGTH, QUERY_MR_RESP_IOVA];
    call.accept(&[&outputs[..], &[QUERY_MR_HANDLE]].concat())?;
    let (handle, objects) = (call.handle(QUERY_MR_HANDLE)?, context.objects());
    let region = objects.regions.get(handle as usize).ok_or(Failure::Handle("region", handle))?;
    call.output(QUERY_MR_RESP_LKEY, &region.key().0);
    call.output(QUERY_MR_RESP_RKEY, &region.key().0);
    call.output(QUERY_MR_RESP_LENGTH, &region.registration().length);
    call.output(QUERY_MR_RESP_IOVA, &region.registration().iova);
    Ok(())
}

/// The event file that attribute `id` names, if it is an imported context's.
pub(super) fn own_alarms(call: &Call<'_>, id: u16) -> Option<Arc<EventFile>> {
    match process::find(call.handle(id).ok()?.cast_signed())? {
        Open::Channel(file) => Some(file),
        _ => None,
    }
}

pub(super) fn create_qp(context: &Context, call: &mut Call<'_>) -> Outcome {
    let alarms = own_alarms(call, CREATE_QP_EVENT_FD).ok_or(Failure::UnknownMethod)?;
    call.accept_up_to(CREATE_QP_RESP_QP_NUM)?;
    unless(
        call.handle(CREATE_QP_IND_TABLE_HANDLE).is_ok() || call.room(CREATE_QP_SOURCE_QPN) != 0,
        "this kind of queue pair",
    )?;
    let [max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data] =
        call.input(CREATE_QP_CAP)?;
    let flags: u32 = call.input(CREATE_QP_FLAGS).unwrap_or(0);
    let request = uverbs::CreateQp {
        user_handle: call.input(CREATE_QP_USER_HANDLE)?,
        pd_handle: call.handle(CREATE_QP_PD_HANDLE).or(call.handle(CREATE_QP_XRCD_HANDLE))?,
        send_cq_handle: call.handle(CREATE_QP_SEND_CQ_HANDLE).unwrap_or(0),
        recv_cq_handle: call.handle(CREATE_QP_RECV_CQ_HANDLE).unwrap_or(0),
        srq_handle: call.handle(CREATE_QP_SRQ_HANDLE).unwrap_or(0),
        is_srq: call.handle(CREATE_QP_SRQ_HANDLE).is_ok().into(),
        qp_type: call.input(CREATE_QP_TYPE)?,
        sq_sig_all: (flags & uverbs::create::SQ_SIG_ALL != 0).into(),
        create_flags: flags & !uverbs::create::SQ_SIG_ALL,
        max_send_wr,
        max_recv_wr,
        max_send_sge,
        max_recv_sge,
        max_inline_data,
        ..Default::default()
    };
    let made = qp::make(context, call, request, &alarms)?;
    call.set_handle(CREATE_QP_HANDLE, made.qp_handle);
    call.output(CREATE_QP_RESP_QP_NUM, &made.qpn);
    call.output(
        CREATE_QP_RESP_CAP,
        &[max_send_wr, made.max_recv_wr, max_send_sge, made.max_recv_sge, max_inline_data],
    );
    Ok(())
}

pub(super) fn create_srq(context: &Context, call: &mut Call<'_>) -> Outcome {
    let alarms = own_alarms(call, CREATE_SRQ_EVENT_FD).ok_or(Failure::UnknownMethod)?;
    call.accept_up_to(CREATE_SRQ_RESP_SRQ_NUM)?;
    let request = uverbs::CreateXsrq {
        user_handle: call.input(CREATE_SRQ_USER_HANDLE)?,
        srq_type: call.input(CREATE_SRQ_TYPE)?,
        pd_handle: call.handle(CREATE_SRQ_PD_HANDLE)?,
        max_wr: call.input(CREATE_SRQ_MAX_WR)?,
        max_sge: call.input(CREATE_SRQ_MAX_SGE)?,
        xrcd_handle: call.handle(CREATE_SRQ_XRCD_HANDLE).unwrap_or(0),
        cq_handle: call.handle(CREATE_SRQ_CQ_HANDLE).unwrap_or(0),
        ..Default::default()
    };
    let made = srq::make(context, call, &request, &alarms)?;
    call.set_handle(CREATE_SRQ_HANDLE, made.srq_handle);
    call.output(CREATE_SRQ_RESP_MAX_WR, &made.max_wr);
    call.output(CREATE_SRQ_RESP_MAX_SGE, &made.max_sge);
    call.output(CREATE_SRQ_RESP_SRQ_NUM, &made.srqn);
    Ok(())
}
