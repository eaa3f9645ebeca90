//! From `rdma/rdma_user_cm.h` and `rdma/ib_user_sa.h`.

pub const PRIVATE_DATA: usize = 256;

constants! {
    interface: u32 = "RDMA_USER_CM_" { ABI_VERSION = 4, QUERY_ADDR = 0, QUERY_PATH = 1, QUERY_GID = 2 }
    command: u32 = "RDMA_USER_CM_CMD_" {
        CREATE_ID = 0, DESTROY_ID = 1, BIND_IP = 2, RESOLVE_IP = 3, RESOLVE_ROUTE = 4, QUERY_ROUTE = 5,
        CONNECT = 6, LISTEN = 7, ACCEPT = 8, REJECT = 9, DISCONNECT = 10, INIT_QP_ATTR = 11, GET_EVENT = 12,
        GET_OPTION = 13, SET_OPTION = 14, NOTIFY = 15, JOIN_IP_MCAST = 16, LEAVE_MCAST = 17, MIGRATE_ID = 18,
        QUERY = 19, BIND = 20, RESOLVE_ADDR = 21, JOIN_MCAST = 22,
    }
    option: u32 = "RDMA_OPTION_" {
        ID = 0, IB = 1, ID_TOS = 0, ID_REUSEADDR = 1, ID_AFONLY = 2, ID_ACK_TIMEOUT = 3, IB_PATH = 1,
    }
    join: u16 = "RDMA_MC_JOIN_FLAG_" { FULLMEMBER = 0, SENDONLY_FULLMEMBER = 1 }
    path: u32 = "IB_PATH_" { GMP = 1, PRIMARY = 2, BIDIRECTIONAL = 40 }
}

structures! {
    Header = "rdma_ucm_cmd_hdr" { cmd: u32, r#in: u16, out: u16 }
    Create = "rdma_ucm_create_id" { uid: u64, response: usize, ps: u16, qp_type: u8, _reserved: [u8; 5] }
    Destroy = "rdma_ucm_destroy_id" { response: usize, id: u32, _reserved: u32 }
    Migrate = "rdma_ucm_migrate_id" { response: usize, id: u32, fd: i32 }
    SetOption = "rdma_ucm_set_option" { optval: usize, id: u32, level: u32, optname: u32, optlen: u32 }
    BindIp = "rdma_ucm_bind_ip" { _response: u64, addr: [u8; 28], id: u32 }
    Bind = "rdma_ucm_bind" { id: u32, addr_size: u16, reserved: u16, addr: [u8; 128] }
    ResolveIp = "rdma_ucm_resolve_ip" { src_addr: [u8; 28], dst_addr: [u8; 28], id: u32, _timeout: u32 }
    Resolve = "rdma_ucm_resolve_addr" {
        id: u32, _timeout: u32, src_size: u16, dst_size: u16, reserved: u32, src_addr: [u8; 128], dst_addr: [u8; 128],
    }
    ResolveRoute = "rdma_ucm_resolve_route" { id: u32, timeout_ms: u32 }
    Listen = "rdma_ucm_listen" { id: u32, backlog: u32 }
    Notify = "rdma_ucm_notify" { id: u32, event: u32 }
    JoinIp = "rdma_ucm_join_ip_mcast" { response: usize, uid: u64, addr: [u8; 28], id: u32 }
    Join = "rdma_ucm_join_mcast" { response: usize, uid: u64, id: u32, addr_size: u16, join_flags: u16, addr: [u8; 128] }

    Query = "rdma_ucm_query" { response: usize, id: u32, option: u32 }
    Addresses = "rdma_ucm_query_addr_resp" {
        node_guid: u64, port_num: u8, _reserved: u8, pkey: u16, src_size: u16, dst_size: u16,
        src_addr: [u8; 128], dst_addr: [u8; 128],
    }
    PathData = "ib_path_rec_data" { flags: u32, _reserved: u32, path_rec: [u8; 64] }
    Paths = "rdma_ucm_query_path_resp" { num_paths: u32, _reserved: u32 }
    UserPath = "ib_user_path_rec" {
        dgid: [u8; 16], sgid: [u8; 16], dlid: u16, slid: u16, _raw_traffic: u32, flow_label: u32, reversible: u32,
        mtu: u32, pkey: u16, hop_limit: u8, traffic_class: u8, numb_path: u8, sl: u8, mtu_selector: u8,
        rate_selector: u8, rate: u8, packet_life_time_selector: u8, packet_life_time: u8, _preference: u8,
    }
    RouteResponse = "rdma_ucm_query_route_resp" {
        node_guid: u64, ib_route: [UserPath; 2], src_addr: [u8; 28], dst_addr: [u8; 28], num_paths: u32,
        port_num: u8, _reserved: [u8; 3],
    }

    Ece = "rdma_ucm_ece" { vendor_id: u32, attr_mod: u32 }
    Parameters = "rdma_ucm_conn_param" {
        qp_num: u32, qkey: u32, private_data: [u8; PRIVATE_DATA], private_data_len: u8, srq: u8,
        responder_resources: u8, initiator_depth: u8, flow_control: u8, retry_count: u8, rnr_retry_count: u8, valid: u8,
    }
    Connect = "rdma_ucm_connect" { conn_param: Parameters, id: u32, _reserved: u32, ece: Ece }
    Accept = "rdma_ucm_accept" { uid: u64, conn_param: Parameters, id: u32, _reserved: u32, ece: Ece }
    Reject = "rdma_ucm_reject" {
        id: u32, private_data_len: u8, reason: u8, _reserved: [u8; 2], private_data: [u8; PRIVATE_DATA],
    }

    GlobalRoute = "ib_uverbs_global_route" {
        dgid: [u8; 16], flow_label: u32, sgid_index: u8, hop_limit: u8, traffic_class: u8, _reserved: u8,
    }
    Way = "ib_uverbs_ah_attr" {
        grh: GlobalRoute, dlid: u16, sl: u8, _src_path_bits: u8, _static_rate: u8, is_global: u8, port_num: u8, _reserved: u8,
    }
    InitQp = "rdma_ucm_init_qp_attr" { response: usize, id: u32, qp_state: u32 }
    QpAttributes = "ib_uverbs_qp_attr" {
        qp_attr_mask: u32, qp_state: u32, _cur_qp_state: u32, path_mtu: u32, _path_mig_state: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, ah_attr: Way, _alt_ah_attr: Way,
        _capacity: [u32; 5], pkey_index: u16, _unused: [u8; 4], max_rd_atomic: u8, max_dest_rd_atomic: u8,
        min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8, _rest: [u8; 7],
    }

    DatagramParameters = "rdma_ucm_ud_param" {
        qp_num: u32, qkey: u32, ah_attr: Way, private_data: [u8; PRIVATE_DATA], private_data_len: u8, _reserved: [u8; 7],
    }
    Event = "rdma_ucm_event_resp" {
        uid: u64, id: u32, event: u32, status: i32, param: [u8; size_of::<DatagramParameters>()], _reserved: u32, ece: Ece,
    }
}
