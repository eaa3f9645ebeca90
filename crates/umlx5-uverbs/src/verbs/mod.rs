//! The commands, by subject.
//!
//! Most arrive as the classic structures, tunnelled through one method. The library first tries newer
//! methods for some of them, and falls back for good when those are not known.

mod cq;
mod device;
mod device_memory;
pub(crate) mod devx;
mod import;
mod inherited;
mod memory;
mod qp;
mod srq;
mod target;

use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;

use crate::abi::mlx5;
use crate::abi::uverbs::{EXTENDED, attribute, command, extended, method, object};
use crate::call::Call;
use crate::context::Context;
use crate::errno::Failure;
use crate::process::{self, Open};
pub(crate) use memory::flags_of;
pub(crate) use target::UserTarget;

type Outcome = Result<(), Failure>;

#[inline]
pub(crate) fn dispatch(fabric: &Path, call: &mut Call<'_>) -> Outcome {
    let tunnelled = match (call.object, call.method) {
        (object::DEVICE, method::INVOKE_WRITE) => Some(call.input::<u32>(attribute::WRITE_CMD)?),
        _ => None,
    };
    match (process::find(call.fd), tunnelled) {
        (Some(Open::Device(context)), Some(command)) => classic(&context, command, call),
        (Some(Open::Device(context)), None) => native(&context, call),
        _ if !call.is_on_device()? => Err(Errno::NOTTY.into()),
        (found, _) if inherited::can_answer(call, tunnelled) => {
            let context = inherited::context(fabric, call.fd, found)?;
            match tunnelled {
                Some(command) => classic(&context, command, call),
                None => native(&context, call),
            }
        }
        (_, Some(command::GET_CONTEXT)) => device::get_context(fabric, call),
        (_, Some(_)) => {
            Err(Failure::Invalid("a command on a device that this process has not opened"))
        }
        (_, None) if (call.object, call.method) == (object::DEVICE, method::QUERY_CONTEXT) => {
            let context = process::import(call.fd)
                .ok_or(Failure::Unsupported("importing a device from another process"))?;
            native(&context, call)
        }
        (_, None) => Err(Failure::UnknownMethod),
    }
}

#[inline]
fn classic(context: &Context, number: u32, call: &mut Call<'_>) -> Outcome {
    let extended = number & EXTENDED != 0;
    match (number & !EXTENDED, extended) {
        (command::REG_MR, false) => memory::register(context, call),
        (command::DEREG_MR, false) => memory::deregister(context, call),
        (command::REREG_MR, false) => memory::reregister(context, call),
        (command::ALLOC_MW, false) => memory::allocate_window(context, call),
        (command::DEALLOC_MW, false) => {
            memory::destroy_indirect_key(context, call.input(attribute::CORE_IN)?)
        }
        (command::GET_CONTEXT, false) => {
            Err(Failure::Invalid("a second context on one descriptor"))
        }
        (command::QUERY_DEVICE, _) => device::query_device(context, call),
        (command::QUERY_PORT, false) => device::query_port(context, call),
        (command::ALLOC_PD, false) => device::allocate_pd(context, call),
        (command::DEALLOC_PD, false) => device::deallocate_pd(context, call),
        (command::CREATE_AH, false) => device::create_address(context, call),
        (command::DESTROY_AH, false) => device::destroy_address(context, call),
        (command::CREATE_COMP_CHANNEL, false) => cq::create_channel(call),
        (command::DESTROY_CQ, false) => cq::destroy(context, call),
        (command::CREATE_QP, _) => qp::create(context, call, extended),
        (command::QUERY_QP, false) => qp::query(context, call),
        (command::MODIFY_QP, _) => qp::modify(context, call, extended),
        (command::DESTROY_QP, false) => qp::destroy(context, call),
        (command::OPEN_QP, false) => qp::open(context, call),
        (command::ATTACH_MCAST, false) => qp::attach(context, call),
        (command::DETACH_MCAST, false) => qp::detach(context, call),
        (command::RESIZE_CQ, false) => cq::resize(context, call),
        (extended::MODIFY_CQ, true) => cq::moderate(context, call),
        (command::CREATE_SRQ, false) => srq::create(context, call, false),
        (command::CREATE_XSRQ, false) => srq::create(context, call, true),
        (command::MODIFY_SRQ, false) => srq::modify(context, call),
        (command::QUERY_SRQ, false) => srq::query(context, call),
        (command::DESTROY_SRQ, false) => srq::destroy(context, call),
        (command::OPEN_XRCD, false) => srq::open_domain(context, call),
        (command::CLOSE_XRCD, false) => srq::close_domain(context, call),
        _ => Err(Failure::Unsupported("this command")),
    }
}

fn native(context: &Context, call: &mut Call<'_>) -> Outcome {
    match (call.object, call.method) {
        (object::MR, method::ADVISE_MR) => memory::advise(context, call),
        (mlx5::object::UAR, mlx5::method::UAR_OBJ_ALLOC) => device::allocate_page(context, call),
        (mlx5::object::UAR, mlx5::method::UAR_OBJ_DESTROY) => device::destroy_page(context, call),
        (object::DM, method::DM_ALLOC) => device_memory::allocate(context, call),
        (object::DM, method::DM_FREE) => device_memory::free(context, call),
        (object::DM, mlx5::method::DM_QUERY) => device_memory::query(context, call),
        (object::MR, method::DM_MR_REG) => device_memory::register(context, call),
        (object::DEVICE, method::QUERY_CONTEXT) => import::query_context(context, call),
        (object::ASYNC_EVENT, method::ASYNC_EVENT_ALLOC) => import::allocate_alarms(call),
        (object::PD, mlx5::method::PD_QUERY) => import::query_pd(context, call),
        (object::MR, method::QUERY_MR) => import::query_region(context, call),
        (object::CQ, method::CQ_CREATE) => cq::create(context, call),
        (object::QP, method::QP_CREATE) => import::create_qp(context, call),
        (object::SRQ, method::SRQ_CREATE) => import::create_srq(context, call),
        (mlx5::object::DEVX.., _) => devx::dispatch(context, call),
        // These have no classic form to fall back to.
        (object::MR, method::REG_DMABUF_MR)
        | (object::FLOW_ACTION | object::DM | object::COUNTERS, _) => {
            Err(Failure::Unsupported("this method"))
        }
        _ => Err(Failure::UnknownMethod),
    }
}

/// Fails if anything was made on `object`, which holds it. The other two references are the table's
/// and this one.
fn unused<T>(object: Arc<T>, what: &'static str) -> Outcome {
    if Arc::strong_count(&object) > 2 { Err(Failure::Busy(what)) } else { Ok(()) }
}
