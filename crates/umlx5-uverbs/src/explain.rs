//! Telling the user what an errno cannot: why a command was refused, and what was never destroyed.

use umlx5_hw::Qpn;
use umlx5_hw::command::Command;
use umlx5_nic::{Remark, Topic};

use crate::abi::mlx5;
use crate::abi::uverbs::attribute::{CORE_IN, WRITE_CMD};
use crate::abi::uverbs::{self, EXTENDED, command, extended, method, object};
use crate::call::Call;
use crate::context::{Context, Objects};
use crate::errno::Failure;
use crate::process::{self, Open};

/// Libraries make other calls just to find out what the card has. These are made in earnest.
const NEVER_PROBES: [&str; 5] =
    ["ibv_create_qp", "ibv_modify_qp", "ibv_create_cq", "ibv_create_srq", "ibv_reg_mr"];

/// The library call that sends a classic command.
fn classic_name(number: u32) -> &'static str {
    match number & !EXTENDED {
        command::QUERY_DEVICE => "ibv_query_device",
        command::QUERY_PORT => "ibv_query_port",
        command::ALLOC_PD => "ibv_alloc_pd",
        command::DEALLOC_PD => "ibv_dealloc_pd",
        command::CREATE_AH => "ibv_create_ah",
        command::DESTROY_AH => "ibv_destroy_ah",
        command::REG_MR => "ibv_reg_mr",
        command::REREG_MR => "ibv_rereg_mr",
        command::DEREG_MR => "ibv_dereg_mr",
        command::ALLOC_MW => "ibv_alloc_mw",
        command::DEALLOC_MW => "ibv_dealloc_mw",
        command::CREATE_COMP_CHANNEL => "ibv_create_comp_channel",
        command::RESIZE_CQ => "ibv_resize_cq",
        extended::MODIFY_CQ => "ibv_modify_cq",
        command::DESTROY_CQ => "ibv_destroy_cq",
        command::CREATE_QP => "ibv_create_qp",
        command::OPEN_QP => "ibv_open_qp",
        command::QUERY_QP => "ibv_query_qp",
        command::MODIFY_QP => "ibv_modify_qp",
        command::DESTROY_QP => "ibv_destroy_qp",
        command::ATTACH_MCAST => "ibv_attach_mcast",
        command::DETACH_MCAST => "ibv_detach_mcast",
        command::CREATE_SRQ | command::CREATE_XSRQ => "ibv_create_srq",
        command::MODIFY_SRQ => "ibv_modify_srq",
        command::QUERY_SRQ => "ibv_query_srq",
        command::DESTROY_SRQ => "ibv_destroy_srq",
        command::OPEN_XRCD => "ibv_open_xrcd",
        command::CLOSE_XRCD => "ibv_close_xrcd",
        _ => "a verbs command",
    }
}

/// The library call that sends a method.
fn native_name(call: &Call<'_>) -> &'static str {
    match (call.object, call.method) {
        (object::CQ, method::CQ_CREATE) => "ibv_create_cq",
        (object::QP, method::QP_CREATE) => "ibv_create_qp",
        (object::SRQ, method::SRQ_CREATE) => "ibv_create_srq",
        (object::MR, method::ADVISE_MR) => "ibv_advise_mr",
        (object::MR, method::DM_MR_REG) => "ibv_reg_dm_mr",
        (object::MR, method::REG_DMABUF_MR) => "ibv_reg_dmabuf_mr",
        (object::MR, method::QUERY_MR) => "ibv_import_mr",
        (object::DM, method::DM_ALLOC) => "ibv_alloc_dm",
        (object::DM, method::DM_FREE) => "ibv_free_dm",
        (mlx5::object::DEVX_UMEM, mlx5::method::DEVX_UMEM_REG) => "mlx5dv_devx_umem_reg",
        (mlx5::object::DEVX_UMEM, _) => "mlx5dv_devx_umem_dereg",
        (mlx5::object::DEVX_OBJ, mlx5::method::DEVX_OBJ_DESTROY) => "mlx5dv_devx_obj_destroy",
        (mlx5::object::DEVX, mlx5::method::DEVX_SUBSCRIBE_EVENT) => {
            "mlx5dv_devx_subscribe_devx_event"
        }
        (mlx5::object::DEVX.., _) => "an mlx5dv call",
        _ => "a verbs method",
    }
}

fn devx_command(call: &Call<'_>) -> Option<Command> {
    use mlx5::{attribute, method, object};
    let mailbox = match (call.object, call.method) {
        (object::DEVX, method::DEVX_OTHER) => attribute::DEVX_OTHER_CMD_IN,
        (object::DEVX_OBJ, method::DEVX_OBJ_CREATE) => attribute::DEVX_OBJ_CREATE_CMD_IN,
        (object::DEVX_OBJ, method::DEVX_OBJ_MODIFY) => attribute::DEVX_OBJ_MODIFY_CMD_IN,
        (object::DEVX_OBJ, method::DEVX_OBJ_QUERY) => attribute::DEVX_OBJ_QUERY_CMD_IN,
        _ => return None,
    };
    call.bytes(mailbox).first_chunk().map(|code| Command(u16::from_be_bytes(*code)))
}

/// What `call` asked for.
fn request(call: &Call<'_>) -> String {
    let tunnelled = (call.object, call.method) == (object::DEVICE, method::INVOKE_WRITE);
    let Some(number) = call.input::<u32>(WRITE_CMD).ok().filter(|_| tunnelled) else {
        return devx_command(call).map_or_else(
            || native_name(call).to_owned(),
            |name| format!("the DEVX command {name:?}"),
        );
    };
    let arguments = match number {
        command::REG_MR => call.input(CORE_IN).map(|region: uverbs::RegisterRegion| {
            format!(" of {} bytes at {:#x}", { region.length }, { region.start })
        }),
        command::MODIFY_QP => call
            .input(CORE_IN)
            .map(|change: uverbs::ModifyQp| format!(" on queue pair {}", Qpn(change.qp_handle))),
        _ => Ok(String::new()),
    };
    format!("{}{}", classic_name(number), arguments.unwrap_or_default())
}

#[cold]
pub(crate) fn refusal(call: &Call<'_>, failure: &Failure) {
    use rustix::io::Errno;
    let Some(Open::Device(context)) = process::find(call.fd) else { return };
    let request = request(call);
    let topic = match failure.errno() {
        // The library asks again in an older way.
        Errno::PROTONOSUPPORT => return,
        Errno::OPNOTSUPP if !NEVER_PROBES.iter().any(|name| request.starts_with(name)) => {
            Topic::Unsupported
        }
        _ => Topic::Refusal,
    };
    let error = std::io::Error::from(failure.errno()).to_string();
    let error = error.split(" (os error").next().unwrap_or_default();
    let text = format!("{request} failed with \"{error}\": {failure}");
    context.card.remark(&Remark::new(topic, text));
}

/// Reports what the program has left on `context`, `when` it is done with it.
///
/// A domain alone is let pass, since librdmacm keeps one for as long as it is loaded.
pub(crate) fn leaks(context: &Context, objects: &Objects, when: &str) {
    let counts = [
        (objects.qps.len(), "queue pair"),
        (objects.srqs.len(), "shared receive queue"),
        (objects.cqs.len(), "completion queue"),
        (objects.regions.len(), "memory region"),
        (objects.indirect_keys.len(), "window or indirect key"),
        (objects.device_memory.len(), "device memory block"),
        (objects.devx.len(), "DEVX object"),
    ];
    let left = counts.into_iter().filter(|(count, _)| *count != 0);
    let left: Vec<_> = left
        .map(|(count, noun)| format!("{count} {noun}{}", if count == 1 { "" } else { "s" }))
        .collect();
    if !left.is_empty() {
        let key = objects.regions.iter().next().map(|(_, region)| region.key());
        let text = format!("left {when}: {}", left.join(", "));
        context.card.remark(&Remark { key, ..Remark::new(Topic::Leak, text) });
    }
}

/// Must be called last of all when the process exits with success.
pub fn exiting() {
    let mut seen = Vec::new();
    for fd in 0..=process::highest_descriptor().cast_signed() {
        if let Some(Open::Device(context)) = process::find(fd)
            && !seen.contains(&context.card.member().id())
            // Another thread may be in the middle of a command.
            && let Some(objects) = context.try_objects()
        {
            seen.push(context.card.member().id());
            leaks(&context, &objects, "at exit");
        }
    }
}
