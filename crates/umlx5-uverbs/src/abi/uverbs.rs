//! From `rdma/ib_user_verbs.h`, `rdma/ib_user_ioctl_cmds.h` and their neighbours.

/// Marks the number of an extended command.
pub const EXTENDED: u32 = 1 << 31;

constants! {
    object: u16 = "UVERBS_OBJECT_" {
        DEVICE = 0, PD = 1, CQ = 3, QP = 4, SRQ = 5, MR = 7, FLOW_ACTION = 13, DM = 14, COUNTERS = 15, ASYNC_EVENT = 16,
    }
    method: u16 = "UVERBS_METHOD_" {
        INVOKE_WRITE = 0, QUERY_CONTEXT = 4, DM_MR_REG = 0, ADVISE_MR = 2, QUERY_MR = 3, REG_DMABUF_MR = 4,
        CQ_CREATE = 0, QP_CREATE = 0, SRQ_CREATE = 0, DM_ALLOC = 0, DM_FREE = 1, ASYNC_EVENT_ALLOC = 0,
    }
    attribute: u16 = "UVERBS_ATTR_" {
        CORE_IN = 0, CORE_OUT = 1, WRITE_CMD = 2, UHW_IN = 0x1000, UHW_OUT = 0x1001,
        ADVISE_MR_PD_HANDLE = 0, ADVISE_MR_ADVICE = 1, ADVISE_MR_FLAGS = 2, ADVISE_MR_SGE_LIST = 3,
        QUERY_CONTEXT_NUM_COMP_VECTORS = 0, QUERY_CONTEXT_CORE_SUPPORT = 1, ASYNC_EVENT_ALLOC_FD_HANDLE = 0,
        QUERY_MR_HANDLE = 0, QUERY_MR_RESP_LKEY = 1, QUERY_MR_RESP_RKEY = 2, QUERY_MR_RESP_LENGTH = 3,
        QUERY_MR_RESP_IOVA = 4,
        CREATE_CQ_HANDLE = 0, CREATE_CQ_CQE = 1, CREATE_CQ_USER_HANDLE = 2, CREATE_CQ_COMP_CHANNEL = 3,
        CREATE_CQ_COMP_VECTOR = 4, CREATE_CQ_FLAGS = 5, CREATE_CQ_RESP_CQE = 6, CREATE_CQ_EVENT_FD = 7,
        CREATE_QP_HANDLE = 0, CREATE_QP_XRCD_HANDLE = 1, CREATE_QP_PD_HANDLE = 2, CREATE_QP_SRQ_HANDLE = 3,
        CREATE_QP_SEND_CQ_HANDLE = 4, CREATE_QP_RECV_CQ_HANDLE = 5, CREATE_QP_IND_TABLE_HANDLE = 6,
        CREATE_QP_USER_HANDLE = 7, CREATE_QP_CAP = 8, CREATE_QP_TYPE = 9, CREATE_QP_FLAGS = 10,
        CREATE_QP_SOURCE_QPN = 11, CREATE_QP_EVENT_FD = 12, CREATE_QP_RESP_CAP = 13, CREATE_QP_RESP_QP_NUM = 14,
        CREATE_SRQ_HANDLE = 0, CREATE_SRQ_PD_HANDLE = 1, CREATE_SRQ_XRCD_HANDLE = 2, CREATE_SRQ_CQ_HANDLE = 3,
        CREATE_SRQ_USER_HANDLE = 4, CREATE_SRQ_MAX_WR = 5, CREATE_SRQ_MAX_SGE = 6, CREATE_SRQ_TYPE = 9,
        CREATE_SRQ_EVENT_FD = 10, CREATE_SRQ_RESP_MAX_WR = 11, CREATE_SRQ_RESP_MAX_SGE = 12,
        CREATE_SRQ_RESP_SRQ_NUM = 13,
        ALLOC_DM_HANDLE = 0, ALLOC_DM_LENGTH = 1, ALLOC_DM_ALIGNMENT = 2, FREE_DM_HANDLE = 0,
        REG_DM_MR_HANDLE = 0, REG_DM_MR_OFFSET = 1, REG_DM_MR_LENGTH = 2, REG_DM_MR_PD_HANDLE = 3,
        REG_DM_MR_ACCESS_FLAGS = 4, REG_DM_MR_DM_HANDLE = 5, REG_DM_MR_RESP_LKEY = 6, REG_DM_MR_RESP_RKEY = 7,
        F_MANDATORY = 1, F_VALID_OUTPUT = 2,
    }
    command: u32 = "IB_USER_VERBS_CMD_" {
        GET_CONTEXT = 0, QUERY_DEVICE = 1, QUERY_PORT = 2, ALLOC_PD = 3, DEALLOC_PD = 4, CREATE_AH = 5,
        DESTROY_AH = 8, REG_MR = 9,
        REREG_MR = 11, DEREG_MR = 13, ALLOC_MW = 14, DEALLOC_MW = 16, CREATE_COMP_CHANNEL = 17,
        RESIZE_CQ = 19, DESTROY_CQ = 20, CREATE_QP = 24, QUERY_QP = 25, MODIFY_QP = 26, DESTROY_QP = 27,
        ATTACH_MCAST = 30, DETACH_MCAST = 31, CREATE_SRQ = 32, MODIFY_SRQ = 33, QUERY_SRQ = 34, DESTROY_SRQ = 35,
        OPEN_XRCD = 37, CLOSE_XRCD = 38, CREATE_XSRQ = 39, OPEN_QP = 40,
    }
    extended: u32 = "IB_USER_VERBS_EX_CMD_" { MODIFY_CQ = 57 }
    access: u32 = "IB_UVERBS_ACCESS_" {
        LOCAL_WRITE = 1, REMOTE_WRITE = 2, REMOTE_READ = 4, REMOTE_ATOMIC = 8, MW_BIND = 16, ZERO_BASED = 32,
        ON_DEMAND = 64, HUGETLB = 128, OPTIONAL_RANGE = 0x3ff0_0000,
    }
    reregister: u32 = "IBV_REREG_MR_CHANGE_" { TRANSLATION = 1, PD = 2, ACCESS = 4 }
    advice: u64 = "IB_UVERBS_ADVISE_MR_" {
        ADVICE_PREFETCH = 0, ADVICE_PREFETCH_WRITE = 1, ADVICE_PREFETCH_NO_FAULT = 2, FLAG_FLUSH = 1,
    }
    window: u8 = "IBV_MW_" { TYPE_1 = 1, TYPE_2 = 2 }
    device: u32 = "IBV_DEVICE_" {
        CURR_QP_STATE_MOD = 1 << 7, SYS_IMAGE_GUID = 1 << 11, RC_RNR_NAK_GEN = 1 << 12, MEM_WINDOW = 1 << 17,
        XRC = 1 << 20, MEM_MGT_EXTENSIONS = 1 << 21, MEM_WINDOW_TYPE_2B = 1 << 24,
    }
    paging: u32 = "IBV_ODP_" {
        SUPPORT = 1, SUPPORT_IMPLICIT = 2, SUPPORT_SEND = 1, SUPPORT_RECV = 2, SUPPORT_WRITE = 4,
        SUPPORT_READ = 8, SUPPORT_ATOMIC = 16, SUPPORT_SRQ_RECV = 32,
    }
    port: u8 = "IBV_" { MTU_4096 = 5, LINK_LAYER_INFINIBAND = 1, LINK_LAYER_ETHERNET = 2, QPF_GRH_REQUIRED = 1 }
    cq: u32 = "IB_UVERBS_CQ_FLAGS_" { TIMESTAMP_COMPLETION = 1, IGNORE_OVERRUN = 2 }
    moderation: u32 = "IBV_CQ_ATTR_" { MODERATE = 1 }
    srq: u32 = "IBV_" { SRQT_XRC = 1, SRQ_LIMIT = 2 }
    create: u32 = "IB_UVERBS_QP_CREATE_" { BLOCK_MULTICAST_LOOPBACK = 2, SQ_SIG_ALL = 1 << 12 }
    qp: u8 = "IBV_" {
        QPT_RC = 2, QPT_UC = 3, QPT_UD = 4, QPT_XRC_SEND = 9, QPT_XRC_RECV = 10, QPT_DRIVER = 0xff,
        QPS_RESET = 0, QPS_INIT = 1, QPS_RTR = 2, QPS_RTS = 3, QPS_SQD = 4, QPS_SQE = 5, QPS_ERR = 6, MIG_MIGRATED = 0,
    }
    event: u32 = "IBV_EVENT_" {
        CQ_ERR = 0, QP_FATAL = 1, QP_REQ_ERR = 2, QP_ACCESS_ERR = 3, COMM_EST = 4, SQ_DRAINED = 5, SRQ_ERR = 14,
        SRQ_LIMIT_REACHED = 15, QP_LAST_WQE_REACHED = 16, DEVICE_FATAL = 8, PORT_ACTIVE = 9, PORT_ERR = 10,
    }
}

structures! {
    Header = "ib_uverbs_ioctl_hdr" { length: u16, object_id: u16, method_id: u16, num_attrs: u16, _rest: [u64; 2] }
    Attribute = "ib_uverbs_attr" { attr_id: u16, len: u16, flags: u16, _kind: u16, data: usize }
    AsyncEvent = "ib_uverbs_async_event_desc" { element: usize, event_type: u32, _reserved: u32 }

    GetContextResponse = "ib_uverbs_get_context_resp" { async_fd: i32, num_comp_vectors: u32 }
    DeviceAttributes = "ib_uverbs_query_device_resp" {
        fw_ver: u64, node_guid: u64, sys_image_guid: u64, max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, _hw_ver: u32, max_qp: u32, max_qp_wr: u32, device_cap_flags: u32,
        max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32, max_mr: u32, max_pd: u32,
        max_qp_rd_atom: u32, _max_ee_rd_atom: u32, max_res_rd_atom: u32, max_qp_init_rd_atom: u32,
        _max_ee_init_rd_atom: u32, atomic_cap: u32, _ee: [u32; 2], max_mw: u32, _raw: [u32; 2],
        max_mcast_grp: u32, max_mcast_qp_attach: u32, max_total_mcast_qp_attach: u32, max_ah: u32, _fmr: [u32; 2],
        max_srq: u32, max_srq_wr: u32, max_srq_sge: u32,
        max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8, _reserved: u32,
    }
    PagingAttributes = "ib_uverbs_odp_caps" { general_caps: u64, per_transport_caps: [u32; 3], _reserved: u32 }
    DeviceAttributesEx = "ib_uverbs_ex_query_device_resp" {
        base: DeviceAttributes, _comp_mask: u32, response_length: u32, odp_caps: PagingAttributes,
        timestamp_mask: u64, hca_core_clock: u64, device_cap_flags_ex: u64, _offloads: [u32; 12],
        cq_moderation_caps: [u16; 4], max_dm_size: usize, xrc_odp_caps: u32, _reserved: u32,
    }
    QueryPort = "ib_uverbs_query_port" { _response: u64, port_num: u8, _reserved: [u8; 7] }
    PortAttributes = "ib_uverbs_query_port_resp" {
        port_cap_flags: u32, max_msg_sz: u32, _violations: [u32; 2], gid_tbl_len: u32, pkey_tbl_len: u16,
        lid: u16, sm_lid: u16, state: u8, max_mtu: u8, active_mtu: u8, _lmc: u8, max_vl_num: u8, _sm_sl: u8,
        subnet_timeout: u8, _init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8,
        link_layer: u8, flags: u8, _reserved: u8,
    }
    CreateAh = "ib_uverbs_create_ah" { _handles: [u64; 2], pd_handle: u32, _reserved: u32 }

    RegisterRegion = "ib_uverbs_reg_mr" {
        _response: u64, start: usize, length: usize, hca_va: usize, pd_handle: u32, access_flags: u32,
    }
    RegisterRegionResponse = "ib_uverbs_reg_mr_resp" { mr_handle: u32, lkey: u32, rkey: u32 }
    ReregisterRegion = "ib_uverbs_rereg_mr" {
        _response: u64, mr_handle: u32, flags: u32, start: usize, length: usize, hca_va: usize,
        pd_handle: u32, access_flags: u32,
    }
    ReregisterRegionResponse = "ib_uverbs_rereg_mr_resp" { lkey: u32, rkey: u32 }
    AllocateWindow = "ib_uverbs_alloc_mw" { _response: u64, pd_handle: u32, mw_type: u8, _reserved: [u8; 3] }
    AllocateWindowResponse = "ib_uverbs_alloc_mw_resp" { mw_handle: u32, rkey: u32 }
    Sge = "ib_uverbs_sge" { addr: usize, length: u32, lkey: u32 }

    Destroy = "ib_uverbs_destroy_cq" { _response: u64, cq_handle: u32, _reserved: u32 }
    DestroyCqResponse = "ib_uverbs_destroy_cq_resp" { comp_events_reported: u32, async_events_reported: u32 }
    ResizeCq = "ib_uverbs_resize_cq" { _response: u64, cq_handle: u32, cqe: u32 }
    ModifyCq = "ib_uverbs_ex_modify_cq" { cq_handle: u32, attr_mask: u32, attr: [u16; 2], _reserved: u32 }

    CreateSrq = "ib_uverbs_create_srq" {
        _response: u64, user_handle: usize, pd_handle: u32, max_wr: u32, max_sge: u32, _srq_limit: u32,
    }
    CreateXsrq = "ib_uverbs_create_xsrq" {
        _response: u64, user_handle: usize, srq_type: u32, pd_handle: u32, max_wr: u32, max_sge: u32,
        _unused: [u32; 2], xrcd_handle: u32, cq_handle: u32,
    }
    CreateSrqResponse = "ib_uverbs_create_srq_resp" { srq_handle: u32, max_wr: u32, max_sge: u32, srqn: u32 }
    ModifySrq = "ib_uverbs_modify_srq" { srq_handle: u32, attr_mask: u32, _max_wr: u32, srq_limit: u32 }
    QuerySrqResponse = "ib_uverbs_query_srq_resp" { max_wr: u32, max_sge: u32, srq_limit: u32 }
    OpenXrcd = "ib_uverbs_open_xrcd" { _response: u64, fd: i32, oflags: u32 }

    OpenQp = "ib_uverbs_open_qp" { _response: u64, user_handle: usize, pd_handle: u32, qpn: u32, qp_type: u8, _reserved: [u8; 7] }
    Attach = "ib_uverbs_attach_mcast" { gid: [u8; 16], qp_handle: u32, mlid: u16, _reserved: u16 }
    CreateQp = "ib_uverbs_ex_create_qp" {
        user_handle: usize, pd_handle: u32, send_cq_handle: u32, recv_cq_handle: u32, srq_handle: u32,
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32,
        sq_sig_all: u8, qp_type: u8, is_srq: u8, _reserved: u8, comp_mask: u32, create_flags: u32, _rest: [u32; 2],
    }
    CreateQpResponse = "ib_uverbs_create_qp_resp" {
        qp_handle: u32, qpn: u32, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32, _reserved: u32,
    }
    Destination = "ib_uverbs_qp_dest" {
        dgid: [u8; 16], flow_label: u32, dlid: u16, _reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, src_path_bits: u8, _static_rate: u8, is_global: u8, port_num: u8,
    }
    QueryQp = "ib_uverbs_query_qp" { _response: u64, qp_handle: u32, _attr_mask: u32 }
    QueryQpResponse = "ib_uverbs_query_qp_resp" {
        dest: Destination, _alt_dest: Destination, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32,
        max_recv_sge: u32, max_inline_data: u32, qkey: u32, rq_psn: u32, sq_psn: u32, dest_qp_num: u32,
        qp_access_flags: u32, pkey_index: u16, _alt_pkey_index: u16, qp_state: u8, cur_qp_state: u8, path_mtu: u8,
        _path_mig_state: u8, sq_draining: u8, max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8,
        port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8, _alternate: [u8; 2], sq_sig_all: u8, _reserved: [u8; 5],
    }
    ModifyQp = "ib_uverbs_modify_qp" {
        dest: Destination, _alt_dest: Destination, qp_handle: u32, attr_mask: u32, qkey: u32, rq_psn: u32,
        sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16, _alt_pkey_index: u16, qp_state: u8,
        cur_qp_state: u8, path_mtu: u8, path_mig_state: u8, en_sqd_async_notify: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        _alternate: [u8; 4],
    }
}
