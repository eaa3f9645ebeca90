//! From `rdma/mlx5-abi.h` and `rdma/mlx5_user_ioctl_cmds.h`.

constants! {
    object: u16 = "MLX5_IB_OBJECT_" { DEVX = 0x1000, DEVX_OBJ = 0x1001, DEVX_UMEM = 0x1002, DEVX_ASYNC_EVENT_FD = 0x1005, UAR = 0x1008 }
    method: u16 = "MLX5_IB_METHOD_" {
        DEVX_OTHER = 0x1000, DEVX_OBJ_CREATE = 0x1000, DEVX_OBJ_DESTROY = 0x1001,
        DEVX_OBJ_MODIFY = 0x1002, DEVX_OBJ_QUERY = 0x1003, DEVX_QUERY_EQN = 0x1002, DEVX_SUBSCRIBE_EVENT = 0x1003,
        DEVX_UMEM_REG = 0x1000, DEVX_UMEM_DEREG = 0x1001, DEVX_ASYNC_EVENT_FD_ALLOC = 0x1000,
        UAR_OBJ_ALLOC = 0x1000, UAR_OBJ_DESTROY = 0x1001, PD_QUERY = 0x1000, DM_QUERY = 0x1001,
    }
    attribute: u16 = "MLX5_IB_ATTR_" {
        DEVX_OTHER_CMD_IN = 0x1000, DEVX_OTHER_CMD_OUT = 0x1001,
        DEVX_OBJ_CREATE_HANDLE = 0x1000, DEVX_OBJ_CREATE_CMD_IN = 0x1001, DEVX_OBJ_CREATE_CMD_OUT = 0x1002,
        DEVX_OBJ_DESTROY_HANDLE = 0x1000,
        DEVX_OBJ_MODIFY_HANDLE = 0x1000, DEVX_OBJ_MODIFY_CMD_IN = 0x1001, DEVX_OBJ_MODIFY_CMD_OUT = 0x1002,
        DEVX_OBJ_QUERY_HANDLE = 0x1000, DEVX_OBJ_QUERY_CMD_IN = 0x1001, DEVX_OBJ_QUERY_CMD_OUT = 0x1002,
        DEVX_QUERY_EQN_USER_VEC = 0x1000, DEVX_QUERY_EQN_DEV_EQN = 0x1001,
        DEVX_UMEM_REG_HANDLE = 0x1000, DEVX_UMEM_REG_ADDR = 0x1001, DEVX_UMEM_REG_LEN = 0x1002,
        DEVX_UMEM_REG_ACCESS = 0x1003, DEVX_UMEM_REG_OUT_ID = 0x1004, DEVX_UMEM_REG_PGSZ_BITMAP = 0x1005,
        DEVX_UMEM_DEREG_HANDLE = 0x1000,
        DEVX_ASYNC_EVENT_FD_ALLOC_HANDLE = 0x1000, DEVX_ASYNC_EVENT_FD_ALLOC_FLAGS = 0x1001,
        DEVX_SUBSCRIBE_EVENT_FD_HANDLE = 0x1000, DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE = 0x1001,
        DEVX_SUBSCRIBE_EVENT_TYPE_NUM_LIST = 0x1002, DEVX_SUBSCRIBE_EVENT_FD_NUM = 0x1003,
        DEVX_SUBSCRIBE_EVENT_COOKIE = 0x1004,
        UAR_OBJ_ALLOC_HANDLE = 0x1000, UAR_OBJ_ALLOC_TYPE = 0x1001, UAR_OBJ_ALLOC_MMAP_OFFSET = 0x1002,
        UAR_OBJ_ALLOC_MMAP_LENGTH = 0x1003, UAR_OBJ_ALLOC_PAGE_ID = 0x1004, UAR_OBJ_DESTROY_HANDLE = 0x1000,
        QUERY_CONTEXT_RESP_UCTX = 0x1000, QUERY_PD_HANDLE = 0x1000, QUERY_PD_RESP_PDN = 0x1001,
        ALLOC_DM_RESP_START_OFFSET = 0x1000, ALLOC_DM_RESP_PAGE_INDEX = 0x1001, ALLOC_DM_REQ_TYPE = 0x1002,
        QUERY_DM_REQ_HANDLE = 0x1000, QUERY_DM_RESP_START_OFFSET = 0x1001, QUERY_DM_RESP_PAGE_INDEX = 0x1002,
        QUERY_DM_RESP_LENGTH = 0x1003,
    }
    context: u32 = "MLX5_" {
        LIB_CAP_DYN_UAR = 2, IB_ALLOC_UCTX_DEVX = 1, IB_ALLOC_UCONTEXT_RESP_MASK_MKEY_UPDATE_TAG = 1 << 5,
        IB_ALLOC_UCONTEXT_RESP_MASK_SQD2RTS = 1 << 3,
    }
    channel: u32 = "MLX5_IB_UAPI_DEVX_CR_EV_CH_FLAGS_" { OMIT_DATA = 1 }
    mapping: u8 = "MLX5_IB_MMAP_" { CLOCK_INFO = 7, DEVICE_MEM = 8 }
    supports: u8 = "MLX5_USER_CMDS_SUPP_UHW_" { QUERY_DEVICE = 1, CREATE_AH = 2 }
    cq: u16 = "MLX5_IB_CREATE_CQ_FLAGS_" { UAR_PAGE_INDEX = 2 }
    qp: u32 = "MLX5_QP_FLAG_" {
        SCATTER_CQE = 1 << 1, TYPE_DCT = 1 << 4, TYPE_DCI = 1 << 5, ALLOW_SCATTER_CQE = 1 << 8, UAR_PAGE_INDEX = 1 << 10,
    }
    device: u32 = "MLX5_IB_QUERY_DEV_RESP_FLAGS_" { SCAT2CQE_DCT = 1 << 3 }
}

structures! {
    GetContext = "mlx5_ib_alloc_ucontext_req_v2" {
        _registers: [u32; 2], flags: u32, comp_mask: u32, max_cqe_version: u8, _reserved: [u8; 7], lib_caps: u64,
    }
    GetContextResponse = "mlx5_ib_alloc_ucontext_resp" {
        qp_tab_size: u32, _registers: [u32; 2], cache_line_size: u32, max_sq_desc_sz: u16, max_rq_desc_sz: u16,
        max_send_wqebb: u32, max_recv_wr: u32, max_srq_recv_wr: u32, num_ports: u16, _flow_action_flags: u16,
        comp_mask: u32, response_length: u32, cqe_version: u8, cmds_supp_uhw: u8, _eth_min_inline: u8,
        clock_info_versions: u8, _hca_core_clock_offset: u64,
        log_uar_size: u32, num_uars_per_page: u32,
    }
    CreateCq = "mlx5_ib_create_cq" {
        buf_addr: usize, db_addr: usize, cqe_size: u32, cqe_comp_en: u8, _cqe_comp_res_format: u8, flags: u16,
        uar_page_index: u16, _reserved: [u16; 3],
    }
    ResizeCq = "mlx5_ib_resize_cq" { buf_addr: usize, cqe_size: u16, _reserved: [u16; 3] }
    CreateSrq = "mlx5_ib_create_srq" { buf_addr: usize, db_addr: usize, flags: u32, _reserved: u32, uidx: u32, _rest: u32 }
    ClockInfo = "mlx5_ib_clock_info" {
        _updating: [u32; 2], nsec: u64, cycles: u64, _frac: u64, mult: u32, _shift: u32, mask: u64,
    }
    CreateQp = "mlx5_ib_create_qp" {
        buf_addr: usize, db_addr: usize, sq_wqe_count: u32, rq_wqe_count: u32, rq_wqe_shift: u32, flags: u32,
        uidx: u32, bfreg_index: u32, access_key: u64,
    }
    ModifyQpResponse = "mlx5_ib_modify_qp_resp" { response_length: u32, dctn: u32 }
    QueryDeviceResponse = "mlx5_ib_query_device_resp" { _mask: u32, response_length: u32, _offloads: [u32; 13], flags: u32 }
}
