//! Valid calls, in the order in which libibverbs would make them.

use std::mem::offset_of;

use umlx5_hw::command::Command;
use umlx5_uverbs::abi::mlx5::{self, attribute::*};
use umlx5_uverbs::abi::uverbs::{attribute::*, command::*, *};
use zerocopy::IntoBytes;

use crate::card::{OPEN, REGION, on_object, record, ring};
use crate::mailboxes::in_user_memory;
use crate::script::{bytes, handle, number, step};

// The handles that `opening` returns, and those of the calls that follow it.
const PD: u32 = handle(2);
const PAGE: u32 = handle(4);
const CHANNEL: u32 = handle(6);
const CQ: u32 = handle(8);
const FIRST: u32 = handle(10);
const SECOND: u32 = handle(12);

macro_rules! call {
    ($object:expr, $method:expr $(, $id:expr => $value:expr)* $(,)?) => {{
        let attributes: &[Vec<u8>] = &[$(step(1, &bytes![$id, $value][..])),*];
        step(0, &bytes![[$object, $method], attributes.concat()][..])
    }};
}

macro_rules! classic {
    ($command:expr, $request:expr $(, $driver:expr)?) => {
        call!(
            object::DEVICE, method::INVOKE_WRITE, WRITE_CMD => $command, CORE_IN => $request,
            CORE_OUT => [0_u8; 176], $(UHW_IN => $driver,)? UHW_OUT => [0_u8; 16]
        )
    };
}

/// A structure, with zeros in the members that are not named.
macro_rules! with {
    ($type:path { $($members:tt)* }) => {{
        use $type as Structure;
        Structure { $($members)*, ..Default::default() }
    }};
}

fn opening() -> Vec<u8> {
    let context = with!(mlx5::GetContext { max_cqe_version: 1, lib_caps: 2 });
    let mut cq = with!(mlx5::CreateCq { buf_addr: ring(0), db_addr: record(0), cqe_size: 64 });
    cq.flags = mlx5::cq::UAR_PAGE_INDEX;
    // The index has 16 bits, so its mark runs on into the reserved ones.
    cq.as_mut_bytes()[offset_of!(mlx5::CreateCq, uar_page_index)..][..4]
        .copy_from_slice(PAGE.as_bytes());
    [
        classic!(GET_CONTEXT, 0_u64, context),
        classic!(ALLOC_PD, 0_u64),
        call!(mlx5::object::UAR, mlx5::method::UAR_OBJ_ALLOC, UAR_OBJ_ALLOC_HANDLE => 0_u64),
        classic!(CREATE_COMP_CHANNEL, 0_u64),
        call!(
            object::CQ, method::CQ_CREATE, CREATE_CQ_HANDLE => 0_u64, CREATE_CQ_CQE => 63_u32,
            CREATE_CQ_USER_HANDLE => 1_u64, CREATE_CQ_COMP_VECTOR => 0_u32,
            CREATE_CQ_COMP_CHANNEL => CHANNEL, UHW_IN => cq,
        ),
    ]
    .concat()
}

fn destroy(command: u32, cq_handle: u32) -> Vec<u8> {
    classic!(command, with!(Destroy { cq_handle }))
}

fn queries() -> Vec<Vec<u8>> {
    let resized = with!(mlx5::ResizeCq { buf_addr: ring(1), cqe_size: 64 });
    vec![
        classic!(QUERY_DEVICE, 0_u64),
        classic!(QUERY_PORT, with!(QueryPort { port_num: 1 })),
        classic!(RESIZE_CQ, with!(ResizeCq { cq_handle: CQ, cqe: 127 }), resized),
        classic!((EXTENDED | extended::MODIFY_CQ), with!(ModifyCq { cq_handle: CQ, attr_mask: 1 })),
        call!(object::DEVICE, method::QUERY_CONTEXT, QUERY_CONTEXT_RESP_UCTX => [0_u8; 72]),
        call!(object::PD, mlx5::method::PD_QUERY, QUERY_PD_HANDLE => PD, QUERY_PD_RESP_PDN => 0_u32),
        destroy(DESTROY_CQ, CQ),
        call!(mlx5::object::UAR, mlx5::method::UAR_OBJ_DESTROY, UAR_OBJ_DESTROY_HANDLE => PAGE),
        classic!(DEALLOC_PD, PD),
    ]
}

fn regions(access_flags: u32) -> Vec<Vec<u8>> {
    let (start, length, hca_va, pd_handle) = (OPEN, REGION, OPEN, PD);
    let changed = with!(ReregisterRegion {
        mr_handle: FIRST,
        flags: 7,
        start,
        length,
        hca_va,
        pd_handle,
        access_flags
    });
    vec![
        classic!(REG_MR, with!(RegisterRegion { start, length, hca_va, pd_handle, access_flags })),
        classic!(ALLOC_MW, with!(AllocateWindow { pd_handle, mw_type: window::TYPE_2 })),
        call!(object::MR, method::QUERY_MR, QUERY_MR_HANDLE => FIRST, QUERY_MR_RESP_LKEY => 0_u32),
        classic!(REREG_MR, changed),
        classic!(DEALLOC_MW, SECOND),
        classic!(DEREG_MR, FIRST),
    ]
}

fn device_memory() -> Vec<Vec<u8>> {
    vec![
        call!(object::DM, method::DM_ALLOC, ALLOC_DM_HANDLE => 0_u64, ALLOC_DM_LENGTH => 256_u64, ALLOC_DM_ALIGNMENT => 0_u32),
        call!(
            object::MR, method::DM_MR_REG, REG_DM_MR_HANDLE => 0_u64, REG_DM_MR_OFFSET => 64_u64,
            REG_DM_MR_LENGTH => 64_u64, REG_DM_MR_PD_HANDLE => PD, REG_DM_MR_DM_HANDLE => FIRST,
            REG_DM_MR_ACCESS_FLAGS => access::ZERO_BASED,
        ),
        call!(object::DM, mlx5::method::DM_QUERY, QUERY_DM_REQ_HANDLE => FIRST),
        classic!(DEREG_MR, SECOND),
        call!(object::DM, method::DM_FREE, FREE_DM_HANDLE => FIRST),
    ]
}

/// `masks` are those of the changes to INIT, RTR and RTS.
fn queue_pair(qp_type: u8, masks: [u32; 3]) -> Vec<Vec<u8>> {
    let request =
        with!(CreateQp { pd_handle: PD, send_cq_handle: CQ, recv_cq_handle: CQ, qp_type });
    let layout = with!(mlx5::CreateQp {
        buf_addr: ring(1),
        db_addr: record(1),
        sq_wqe_count: 16,
        rq_wqe_count: 16,
        rq_wqe_shift: 4,
        flags: mlx5::qp::UAR_PAGE_INDEX,
        bfreg_index: PAGE
    });
    let dest = with!(Destination { dlid: 1, port_num: 1 });
    let modify = |(qp_state, attr_mask)| {
        classic!(
            MODIFY_QP,
            with!(ModifyQp {
                qp_handle: FIRST,
                attr_mask,
                qp_state,
                dest,
                port_num: 1,
                path_mtu: 3
            })
        )
    };
    let group = with!(Attach { gid: [0xff; 16], qp_handle: FIRST, mlid: 0xc001 });
    let mut calls = vec![classic!((EXTENDED | CREATE_QP), request, layout)];
    calls.extend((qp::QPS_INIT..).zip(masks).map(modify));
    if qp_type == qp::QPT_UD {
        calls.extend([ATTACH_MCAST, DETACH_MCAST].map(|command| classic!(command, group)));
    }
    calls.extend([destroy(QUERY_QP, FIRST), destroy(DESTROY_QP, FIRST)]);
    calls
}

fn shared_queue() -> Vec<Vec<u8>> {
    let layout = with!(mlx5::CreateSrq { buf_addr: ring(1), db_addr: record(1) });
    let request = with!(CreateXsrq {
        srq_type: srq::SRQT_XRC,
        pd_handle: PD,
        max_wr: 15,
        max_sge: 1,
        xrcd_handle: FIRST,
        cq_handle: CQ
    });
    vec![
        classic!(OPEN_XRCD, with!(OpenXrcd { fd: -1, oflags: 0o100 })),
        classic!(CREATE_XSRQ, request, layout),
        classic!(
            (EXTENDED | CREATE_QP),
            with!(CreateQp { pd_handle: FIRST, qp_type: qp::QPT_XRC_RECV })
        ),
        classic!(
            OPEN_QP,
            with!(OpenQp { pd_handle: FIRST, qpn: handle(14), qp_type: qp::QPT_XRC_RECV })
        ),
        classic!(
            MODIFY_SRQ,
            with!(ModifySrq { srq_handle: SECOND, attr_mask: srq::SRQ_LIMIT, srq_limit: 2 })
        ),
        destroy(QUERY_SRQ, SECOND),
        destroy(DESTROY_SRQ, SECOND),
    ]
}

fn devx() -> Vec<Vec<u8>> {
    use mlx5::{method::*, object::*};
    let create = |mailbox: Vec<u8>| {
        call!(
            DEVX_OBJ, DEVX_OBJ_CREATE, DEVX_OBJ_CREATE_HANDLE => 0_u64,
            DEVX_OBJ_CREATE_CMD_IN => mailbox, DEVX_OBJ_CREATE_CMD_OUT => [0_u8; 16],
        )
    };
    let mut calls = vec![call!(
        DEVX_UMEM, DEVX_UMEM_REG, DEVX_UMEM_REG_HANDLE => 0_u64, DEVX_UMEM_REG_ADDR => OPEN,
        DEVX_UMEM_REG_LEN => REGION, DEVX_UMEM_REG_ACCESS => access::LOCAL_WRITE,
        DEVX_UMEM_REG_OUT_ID => 0_u32,
    )];
    calls.extend(in_user_memory(number(11), number(2), number(4)).map(create));
    calls.extend([
        call!(DEVX_ASYNC_EVENT_FD, DEVX_ASYNC_EVENT_FD_ALLOC, DEVX_ASYNC_EVENT_FD_ALLOC_HANDLE => 0_u64, DEVX_ASYNC_EVENT_FD_ALLOC_FLAGS => 0_u32),
        call!(
            DEVX, DEVX_SUBSCRIBE_EVENT, DEVX_SUBSCRIBE_EVENT_FD_HANDLE => handle(18),
            DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE => handle(14), DEVX_SUBSCRIBE_EVENT_TYPE_NUM_LIST => 0_u16,
            DEVX_SUBSCRIBE_EVENT_COOKIE => 1_u64,
        ),
        call!(
            DEVX_OBJ, DEVX_OBJ_QUERY, DEVX_OBJ_QUERY_HANDLE => SECOND,
            DEVX_OBJ_QUERY_CMD_IN => on_object(Command::QUERY_MKEY, 13), DEVX_OBJ_QUERY_CMD_OUT => [0_u8; 272],
        ),
        call!(DEVX, DEVX_OTHER, DEVX_OTHER_CMD_IN => on_object(Command::QUERY_HCA_CAP, 0), DEVX_OTHER_CMD_OUT => [0_u8; 64]),
        call!(DEVX_OBJ, DEVX_OBJ_DESTROY, DEVX_OBJ_DESTROY_HANDLE => SECOND),
    ]);
    calls
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let scripts = [
        queries(),
        regions(access::LOCAL_WRITE | access::REMOTE_READ),
        regions(access::ON_DEMAND),
        device_memory(),
        queue_pair(qp::QPT_RC, [0x39, 0x12_9181, 0x1_2e01]),
        queue_pair(qp::QPT_UD, [0x71, 0x1, 0x1_0001]),
        shared_queue(),
        devx(),
    ];
    scripts.map(|calls| [opening(), calls.concat()].concat()).into()
}
