//! DC targets. To the library one is a queue pair, which exists on the card from when it can receive.

use std::sync::Arc;

use umlx5_driver::{Cq, Dct, Mask, Pd, Srq};
use umlx5_hw::dc::DctContext;
use umlx5_hw::qp::SCATTER_64;

use super::Outcome;
use super::memory::{flags_of, rights_of};
use crate::abi::uverbs::attribute::{CORE_OUT, UHW_OUT};
use crate::abi::uverbs::{port, qp};
use crate::abi::{mlx5, uverbs};
use crate::call::Call;
use crate::context::{Context, Objects, word};
use crate::errno::{Failure, unless, valid};

/// Sets their handles apart from those of other queue pairs.
pub(super) const HANDLE_BASE: u32 = 0xff << 24;

pub(crate) struct UserTarget {
    dct: Option<Dct>,
    /// Its port is zero until it has been initialised.
    settings: DctContext,
    parents: (Arc<Pd>, Arc<Srq>, Arc<Cq>),
}

impl Objects {
    fn target(&mut self, handle: u32) -> Result<&mut UserTarget, Failure> {
        self.targets
            .get_mut((handle - HANDLE_BASE) as usize)
            .ok_or(Failure::Handle("DC target", handle))
    }
}

pub(super) fn create(
    context: &Context,
    request: &uverbs::CreateQp,
    layout: &mlx5::CreateQp,
) -> Result<uverbs::CreateQpResponse, Failure> {
    unless(!context.device.caps().dct(), "dynamically connected transport")?;
    unless(layout.flags & !mlx5::qp::SCATTER_CQE != mlx5::qp::TYPE_DCT, "this mlx5 option")?;
    valid(request.is_srq != 0, "a DC target with no shared receive queue")?;
    let mut objects = context.objects();
    let parents = (
        objects.pd(request.pd_handle)?,
        objects.srq(request.srq_handle)?,
        objects.cq(request.recv_cq_handle)?,
    );
    let scatters =
        layout.flags & mlx5::qp::SCATTER_CQE != 0 && objects.cqs[&request.recv_cq_handle].wide;
    let settings = DctContext::new()
        .with_user_index(layout.uidx)
        .with_access_key(layout.access_key)
        .with_scatter_receives(if scatters { SCATTER_64 } else { 0 });
    let place = objects.targets.insert(UserTarget { dct: None, settings, parents });
    Ok(uverbs::CreateQpResponse { qp_handle: HANDLE_BASE + word(place), ..Default::default() })
}

/// As in Linux there are two changes, each with just these attributes.
pub(super) fn modify(
    context: &Context,
    call: &mut Call<'_>,
    request: &uverbs::ModifyQp,
) -> Outcome {
    const INITIAL: Mask = Mask::ACCESS_FLAGS.union(Mask::PKEY_INDEX).union(Mask::PORT);
    const RECEIVING: Mask = Mask::MIN_RNR_TIMER.union(Mask::AV).union(Mask::PATH_MTU);
    let (mask, mut objects) = (Mask::from_bits_retain(request.attr_mask), context.objects());
    let UserTarget { dct, settings, parents: (pd, srq, cq) } = objects.target(request.qp_handle)?;
    if settings.port() == 0 && request.qp_state == qp::QPS_INIT {
        valid(mask == Mask::STATE | INITIAL, "these attributes for a DC target")?;
        valid((1..=context.device.caps().num_ports()).contains(&request.port_num), "the port")?;
        valid(request.pkey_index == 0, "the partition key index")?;
        *settings = settings
            .with_port(request.port_num)
            .with_remote_rights(rights_of(request.qp_access_flags));
        call.output(UHW_OUT, &());
        return Ok(());
    }
    let is_next = settings.port() != 0 && dct.is_none() && request.qp_state == qp::QPS_RTR;
    valid(is_next, "this change of a DC target's state")?;
    valid(mask == Mask::STATE | RECEIVING, "these attributes for a DC target")?;
    valid((1..=port::MTU_4096).contains(&request.path_mtu), "the path MTU")?;
    call.expect_output::<mlx5::ModifyQpResponse>(UHW_OUT)?;
    let path = request.dest;
    let settings = settings
        .with_min_rnr_timer(request.min_rnr_timer)
        .with_mtu(request.path_mtu)
        .with_traffic_class(path.traffic_class)
        .with_flow_label(path.flow_label)
        .with_hop_limit(path.hop_limit)
        .with_source_gid_index(path.sgid_index);
    let dctn = dct.insert(Dct::new(pd, srq, cq, settings)?).number().0;
    let response_length = word(size_of::<mlx5::ModifyQpResponse>());
    call.output(UHW_OUT, &mlx5::ModifyQpResponse { response_length, dctn });
    Ok(())
}

pub(super) fn query(context: &Context, call: &mut Call<'_>, handle: u32) -> Outcome {
    call.expect_output::<uverbs::QueryQpResponse>(CORE_OUT)?;
    let mut objects = context.objects();
    let dct = objects.target(handle)?.dct.as_ref();
    let found =
        dct.ok_or(Failure::Invalid("querying a DC target that cannot receive yet"))?.query()?;
    let dest = uverbs::Destination {
        traffic_class: found.traffic_class(),
        flow_label: found.flow_label(),
        hop_limit: found.hop_limit(),
        sgid_index: found.source_gid_index(),
        ..Default::default()
    };
    let response = uverbs::QueryQpResponse {
        dest,
        qp_state: qp::QPS_RTR,
        cur_qp_state: qp::QPS_RTR,
        qp_access_flags: flags_of(found.remote_rights()),
        port_num: found.port(),
        min_rnr_timer: found.min_rnr_timer(),
        path_mtu: found.mtu(),
        pkey_index: found.pkey_index(),
        ..Default::default()
    };
    call.output(CORE_OUT, &response);
    Ok(())
}

pub(super) fn destroy(context: &Context, call: &mut Call<'_>, handle: u32) -> Outcome {
    let target = context.objects().targets.try_remove((handle - HANDLE_BASE) as usize);
    drop(target.ok_or(Failure::Handle("DC target", handle))?);
    // It has raised no events.
    call.output(CORE_OUT, &0_u32);
    Ok(())
}
