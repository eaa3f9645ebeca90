//! What the kernel shares with librdmacm but has no header for: from `rdma/rdma_cma.h` and
//! `infiniband/ib.h`. Socket addresses are in network order, but for their family.

constants! {
    event: u32 = "RDMA_CM_EVENT_" {
        ADDR_RESOLVED = 0, ADDR_ERROR = 1, ROUTE_RESOLVED = 2, CONNECT_REQUEST = 4, CONNECT_RESPONSE = 5,
        UNREACHABLE = 7, REJECTED = 8, ESTABLISHED = 9, DISCONNECTED = 10, DEVICE_REMOVAL = 11,
        MULTICAST_JOIN = 12, TIMEWAIT_EXIT = 15,
    }
    family: u16 = "AF_" { UNSPEC = 0, INET = 2, INET6 = 10, IB = 27 }
    key: u32 = "RDMA_" { UDP_QKEY = 0x0123_4567 }
}

structures! {
    Inet = "sockaddr_in" { sin_family: u16, sin_port: u16, sin_addr: [u8; 4], _zero: [u8; 8] }
    Inet6 = "sockaddr_in6" { sin6_family: u16, sin6_port: u16, _flow: u32, sin6_addr: [u8; 16], sin6_scope_id: u32 }
    Ib = "sockaddr_ib" {
        sib_family: u16, sib_pkey: u16, _flow: u32, sib_addr: [u8; 16], sib_sid: u64, sib_sid_mask: u64, _scope: u64,
    }
}
