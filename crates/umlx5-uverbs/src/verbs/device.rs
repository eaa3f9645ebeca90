//! Opening and describing the device, and its domains and doorbell pages.

use std::io::Write;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;
use umlx5_driver::{Cq, Device, DoorbellPage, Pd};
use umlx5_fabric::Fabric;
use umlx5_hw::wqe::SEGMENT;
use umlx5_hw::{Event, PAGE_SHIFT, PAGE_SIZE};
use umlx5_soft::{Reporting, SoftDevice};

use super::{Outcome, cq};
use crate::abi::mlx5;
use crate::abi::uverbs::attribute::{CORE_IN, CORE_OUT, UHW_IN, UHW_OUT};
use crate::abi::uverbs::{self, device, event, paging, port};
use crate::call::Call;
use crate::context::{Context, word};
use crate::errno::{Failure, unless};
use crate::event_file::EventFile;
use crate::process::{self, Open};
use crate::{device_file, sysfs};

/// The card has one thread, so more vectors would be no more parallel.
pub(super) const COMPLETION_VECTORS: u32 = 1;
/// As in Linux: what fits in 512 bytes after the control and remote segments.
const MAX_GATHER: u32 = 30;

pub(super) fn open(fabric: &Path, card: u8) -> Result<SoftDevice, Box<dyn std::error::Error>> {
    Ok(SoftDevice::open(&Fabric::join(fabric)?, card, umlx5_soft::profile_from_environment()?)?)
}

pub(super) fn get_context(fabric: &Path, call: &mut Call<'_>) -> Outcome {
    // A library that is refused tries again with older, shorter requests.
    let request: mlx5::GetContext = call.input(UHW_IN).map_err(|_| Errno::NODEV)?;
    call.expect_output::<uverbs::GetContextResponse>(CORE_OUT)?;
    unless(
        request.comp_mask != 0 || request.flags & !mlx5::context::IB_ALLOC_UCTX_DEVX != 0,
        "this kind of context",
    )?;
    let modern = request.max_cqe_version >= 1
        && request.lib_caps & u64::from(mlx5::context::LIB_CAP_DYN_UAR) != 0;
    unless(!modern, "rdma-core before version 29")?;

    let (alarms, async_fd) = EventFile::new(size_of::<uverbs::AsyncEvent>())?;
    let card = device_file::card_of(call.fd)?;
    let soft = open(fabric, card).map_err(|error| {
        // The library asks twice, the second time without DEVX. No errno could say this much.
        if request.flags != 0 {
            let _ = writeln!(
                std::io::stderr(),
                "umlx5: cannot open {}{card}: {error}",
                sysfs::DEVICE_PREFIX
            );
        }
        Errno::NODEV
    })?;
    Reporting::from_environment(true).start(&soft.card);
    let description = description(&soft.device);
    let context = Context::new(soft, alarms);
    raise_device_events(&context);
    process::install(call.fd, Open::Device(Arc::new(context)))?;

    let response = uverbs::GetContextResponse {
        async_fd: async_fd.as_raw_fd(),
        num_comp_vectors: COMPLETION_VECTORS,
    };
    call.output(CORE_OUT, &response);
    let _the_programs_now = async_fd.into_raw_fd();
    call.output(UHW_OUT, &description);
    Ok(())
}

/// In place of an object, an event of the port carries its number, and one of the card zero.
fn raise_device_events(context: &Context) {
    const CARD: usize = 0;
    const PORT: usize = 1;
    let alarms = context.alarms.clone();
    [CARD, PORT].into_iter().for_each(|element| alarms.admit(element));
    let subscribers = context.objects().devx.port.clone();
    context.device.on_event(Arc::new(move |happened| {
        subscribers.deliver(&happened);
        match happened {
            Event::Port { active: true } => cq::raise(&alarms, PORT, event::PORT_ACTIVE),
            Event::Port { active: false } => cq::raise(&alarms, PORT, event::PORT_ERR),
            Event::InternalError => cq::raise(&alarms, CARD, event::DEVICE_FATAL),
            _ => {}
        }
    }));
}

/// What libmlx5 is told of a device when it opens or imports it.
pub(super) fn description(device: &Device) -> mlx5::GetContextResponse {
    let caps = device.caps();
    mlx5::GetContextResponse {
        max_srq_recv_wr: 1 << caps.log_max_srq_sz(),
        clock_info_versions: 1,
        qp_tab_size: 1 << caps.log_max_qp(),
        cache_line_size: 64,
        max_sq_desc_sz: caps.max_wqe_sz_sq(),
        max_rq_desc_sz: caps.max_wqe_sz_rq(),
        max_send_wqebb: 1 << caps.log_max_qp_sz(),
        max_recv_wr: 1 << caps.log_max_qp_sz(),
        num_ports: caps.num_ports().into(),
        comp_mask: mlx5::context::IB_ALLOC_UCONTEXT_RESP_MASK_MKEY_UPDATE_TAG
            | mlx5::context::IB_ALLOC_UCONTEXT_RESP_MASK_SQD2RTS,
        response_length: word(size_of::<mlx5::GetContextResponse>()),
        cqe_version: caps.cqe_version(),
        cmds_supp_uhw: mlx5::supports::QUERY_DEVICE | mlx5::supports::CREATE_AH,
        log_uar_size: PAGE_SHIFT.into(),
        num_uars_per_page: 1,
        ..Default::default()
    }
}

fn device_attributes(device: &Device) -> Result<uverbs::DeviceAttributes, Failure> {
    let (caps, host, port) = (device.caps(), device.host_caps(), device.query_port(1)?);
    let windows = !caps.umr_indirect_mkey_disabled();
    let window_flags = device::MEM_WINDOW | device::MEM_WINDOW_TYPE_2B | device::MEM_MGT_EXTENSIONS;
    let firmware =
        [host.firmware_major().into(), host.firmware_minor().into(), host.firmware_patch()];
    Ok(uverbs::DeviceAttributes {
        fw_ver: firmware.into_iter().fold(0, |version, part| version << 16 | u64::from(part)),
        node_guid: port.node_guid().to_be(),
        sys_image_guid: port.system_image_guid().to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: (2 << host.log_max_page_size()) - (1 << PAGE_SHIFT),
        vendor_id: sysfs::IEEE_VENDOR,
        vendor_part_id: host.pci_device_id().into(),
        max_qp: 1 << caps.log_max_qp(),
        max_qp_wr: 1 << caps.log_max_qp_sz(),
        device_cap_flags: device::CURR_QP_STATE_MOD
            | device::SYS_IMAGE_GUID
            | device::RC_RNR_NAK_GEN
            | if caps.xrc() { device::XRC } else { 0 }
            | if windows { window_flags } else { 0 },
        max_sge: MAX_GATHER.min(word(usize::from(caps.max_wqe_sz_rq()) / SEGMENT)),
        max_sge_rd: MAX_GATHER,
        max_cq: 1 << caps.log_max_cq(),
        max_cqe: (1 << caps.log_max_cq_sz()) - 1,
        max_mr: 1 << caps.log_max_mkey(),
        max_pd: 1 << caps.log_max_pd(),
        max_qp_rd_atom: 1 << caps.log_max_ra_res_qp(),
        max_res_rd_atom: 1 << (caps.log_max_ra_res_qp() + caps.log_max_qp()),
        max_qp_init_rd_atom: 1 << caps.log_max_ra_req_qp(),
        atomic_cap: caps.atomic().into(),
        max_mw: u32::from(windows) << caps.log_max_mkey(),
        max_mcast_grp: 1 << caps.log_max_mcg(),
        max_mcast_qp_attach: word(caps.max_qp_mcg()),
        max_total_mcast_qp_attach: word(caps.max_qp_mcg() << caps.log_max_mcg()),
        // The library keeps address handles to itself.
        max_ah: i32::MAX.cast_unsigned(),
        max_srq: 1 << caps.log_max_srq(),
        max_srq_wr: (1 << caps.log_max_srq_sz()) - 1,
        max_srq_sge: word(usize::from(caps.max_wqe_sz_rq()) / SEGMENT - 1),
        max_pkeys: 1,
        local_ca_ack_delay: caps.local_ca_ack_delay(),
        phys_port_cnt: caps.num_ports(),
        ..Default::default()
    })
}

fn paging_attributes(device: &Device) -> uverbs::PagingAttributes {
    if !device.pages_on_demand() {
        return uverbs::PagingAttributes::default();
    }
    let general =
        paging::SUPPORT | if device.pages_implicitly() { paging::SUPPORT_IMPLICIT } else { 0 };
    let datagram = paging::SUPPORT_SEND | paging::SUPPORT_RECV | paging::SUPPORT_SRQ_RECV;
    let atomic = if device.caps().atomic() { paging::SUPPORT_ATOMIC } else { 0 };
    let unreliable = datagram | paging::SUPPORT_WRITE;
    uverbs::PagingAttributes {
        general_caps: general.into(),
        per_transport_caps: [unreliable | paging::SUPPORT_READ | atomic, unreliable, datagram],
        _reserved: 0,
    }
}

/// The classic response is the start of the extended one.
pub(super) fn query_device(context: &Context, call: &mut Call<'_>) -> Outcome {
    call.expect_output::<uverbs::DeviceAttributes>(CORE_OUT)?;
    let (base, odp_caps) =
        (device_attributes(&context.device)?, paging_attributes(&context.device));
    let response = uverbs::DeviceAttributesEx {
        base,
        response_length: word(call.room(CORE_OUT).min(size_of::<uverbs::DeviceAttributesEx>())),
        odp_caps,
        xrc_odp_caps: odp_caps.per_transport_caps[0] & !paging::SUPPORT_RECV,
        timestamp_mask: i64::MAX.cast_unsigned(),
        hca_core_clock: context.device.caps().device_frequency_khz().into(),
        cq_moderation_caps: [u16::MAX, Cq::MAX_PERIOD, 0, 0],
        max_dm_size: context.device.host_caps().device_memory(),
        device_cap_flags_ex: base.device_cap_flags.into(),
        ..Default::default()
    };
    call.output(CORE_OUT, &response);
    let response_length = word(call.room(UHW_OUT).min(size_of::<mlx5::QueryDeviceResponse>()));
    let flags = mlx5::device::SCAT2CQE_DCT;
    call.output(
        UHW_OUT,
        &mlx5::QueryDeviceResponse { response_length, flags, ..Default::default() },
    );
    Ok(())
}

pub(super) fn query_port(context: &Context, call: &mut Call<'_>) -> Outcome {
    let found = context.device.query_port(call.input::<uverbs::QueryPort>(CORE_IN)?.port_num)?;
    call.expect_output::<uverbs::PortAttributes>(CORE_OUT)?;
    let response = uverbs::PortAttributes {
        max_msg_sz: 1 << context.device.caps().log_max_msg(),
        port_cap_flags: sysfs::port_capabilities(&found),
        gid_tbl_len: sysfs::GIDS.into(),
        pkey_tbl_len: 1,
        lid: found.lid(),
        sm_lid: found.sm_lid(),
        state: found.state(),
        max_mtu: port::MTU_4096,
        active_mtu: found.mtu(),
        max_vl_num: 1,
        subnet_timeout: found.subnet_timeout(),
        active_width: sysfs::RATE.width,
        active_speed: sysfs::RATE.speed,
        phys_state: found.physical_state(),
        link_layer: if found.is_ethernet() {
            port::LINK_LAYER_ETHERNET
        } else {
            port::LINK_LAYER_INFINIBAND
        },
        flags: if found.is_ethernet() { port::QPF_GRH_REQUIRED } else { 0 },
        ..Default::default()
    };
    call.output(CORE_OUT, &response);
    Ok(())
}

pub(super) fn allocate_pd(context: &Context, call: &mut Call<'_>) -> Outcome {
    call.expect_output::<u32>(CORE_OUT)?;
    let pd = Pd::new(&context.device)?;
    let number = pd.number().0;
    context.objects().pds.insert(number, pd);
    call.output(CORE_OUT, &number);
    call.output(UHW_OUT, &number);
    Ok(())
}

pub(super) fn deallocate_pd(context: &Context, call: &mut Call<'_>) -> Outcome {
    let handle = call.input(CORE_IN)?;
    let mut objects = context.objects();
    super::unused(objects.pd(handle)?, "protection domain")?;
    objects.pds.remove(&handle);
    Ok(())
}

/// The library asks only on Ethernet, for the peer's MAC address. The kernel's UDP finds that here.
pub(super) fn create_address(context: &Context, call: &mut Call<'_>) -> Outcome {
    let request: uverbs::CreateAh = call.input(CORE_IN)?;
    call.expect_output::<u32>(CORE_OUT)?;
    let mut objects = context.objects();
    let pd = objects.pd(request.pd_handle)?;
    call.output(CORE_OUT, &word(objects.addresses.insert(pd)));
    call.output(UHW_OUT, &());
    Ok(())
}

pub(super) fn destroy_address(context: &Context, call: &mut Call<'_>) -> Outcome {
    let handle: u32 = call.input(CORE_IN)?;
    let removed = context.objects().addresses.try_remove(handle as usize);
    removed.map(drop).ok_or(Failure::Handle("address handle", handle))
}

/// The device file maps as ordinary memory, which is all that a page of doorbells needs to be.
pub(super) fn allocate_page(context: &Context, call: &mut Call<'_>) -> Outcome {
    use mlx5::attribute::*;
    call.accept(&[
        UAR_OBJ_ALLOC_HANDLE,
        UAR_OBJ_ALLOC_TYPE,
        UAR_OBJ_ALLOC_MMAP_OFFSET,
        UAR_OBJ_ALLOC_MMAP_LENGTH,
        UAR_OBJ_ALLOC_PAGE_ID,
    ])?;
    let page = DoorbellPage::new(&context.device)?;
    let handle = page.number();
    context.objects().pages.insert(handle, page);
    call.set_handle(UAR_OBJ_ALLOC_HANDLE, handle);
    call.output(UAR_OBJ_ALLOC_MMAP_OFFSET, &0_u64);
    call.output(UAR_OBJ_ALLOC_MMAP_LENGTH, &word(PAGE_SIZE));
    call.output(UAR_OBJ_ALLOC_PAGE_ID, &handle);
    Ok(())
}

pub(super) fn destroy_page(context: &Context, call: &mut Call<'_>) -> Outcome {
    let handle = call.handle(mlx5::attribute::UAR_OBJ_DESTROY_HANDLE)?;
    context
        .objects()
        .pages
        .remove(&handle)
        .map(drop)
        .ok_or(Failure::Handle("doorbell page", handle))
}
