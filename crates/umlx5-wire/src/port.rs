//! What management asks of a node and its port: subnet attributes (14.2.5) and counters (16.1).

/// Where the attribute lies in a MAD of any of these classes.
pub const ATTRIBUTE_OFFSET: usize = 64;
/// Where a directed route says how many links it crosses.
pub const HOP_COUNT_OFFSET: usize = 7;
/// The bit of the status that turns a directed route round.
pub const RETURNING: u16 = 0x8000;
/// The bit of the method that marks a response.
pub const RESPONSE: u8 = 0x80;
/// The LID that any port answers to.
pub const PERMISSIVE_LID: u16 = 0xffff;

umlx5_hw::codes! {
    /// A management class.
    Class(u8) = "IB_MGMT_CLASS_" {
        SUBN_LID_ROUTED = 0x01,
        PERF_MGMT = 0x04,
        SUBN_DIRECTED_ROUTE = 0x81,
    }

    /// What a MAD asks.
    Method(u8) = "IB_MGMT_METHOD_" {
        GET = 0x01,
        SET = 0x02,
    }

    /// Why a MAD is refused.
    Status(u16) = "IB_MGMT_MAD_STATUS_" {
        BAD_VERSION = 0x0004,
        UNSUPPORTED_METHOD_ATTRIB = 0x000c,
        INVALID_ATTRIB_VALUE = 0x001c,
    }

    /// An attribute of the subnet classes.
    Subnet(u16) = "IB_SMP_ATTR_" {
        NODE_DESC = 0x0010,
        NODE_INFO = 0x0011,
        GUID_INFO = 0x0014,
        PORT_INFO = 0x0015,
        PKEY_TABLE = 0x0016,
    }

    /// An attribute of the performance class.
    Performance(u16) = "IB_PMA_" {
        CLASS_PORT_INFO = 0x0001,
        PORT_COUNTERS = 0x0012,
        PORT_COUNTERS_EXT = 0x001d,
    }
}

umlx5_hw::layout! {
    /// A node, as seen through one of its ports.
    NodeInfo[40] = "ib_node_info" {
        base_version: u8 = 0, 8;
        class_version: u8 = 8, 8;
        node_type: u8 = 16, 8;
        num_ports: u8 = 24, 8;
        sys_guid: u64 = 32, 64;
        node_guid: u64 = 96, 64;
        port_guid: u64 = 160, 64;
        partition_cap: u16 = 224, 16;
        device_id: u16 = 240, 16;
        local_port_num: u8 = 288, 8;
        vendor_id: u32 = 296, 24;
    }

    /// A port and its link.
    PortInfo[64] = "ib_port_info" {
        gid_prefix: u64 = 64, 64;
        lid: u16 = 128, 16;
        sm_lid: u16 = 144, 16;
        cap_mask: u32 = 160, 32;
        local_port_num: u8 = 224, 8;
        link_width_enabled: u8 = 232, 8;
        link_width_supported: u8 = 240, 8;
        link_width_active: u8 = 248, 8;
        link_speed_supported: u8 = 256, 4;
        state: u8 = 260, 4;
        physical_state: u8 = 264, 4;
        link_down_default_state: u8 = 268, 4;
        link_speed_active: u8 = 280, 4;
        link_speed_enabled: u8 = 284, 4;
        neighbor_mtu: u8 = 288, 4;
        vl_cap: u8 = 296, 4;
        mtu_cap: u8 = 332, 4;
        operational_vls: u8 = 344, 4;
        guid_cap: u8 = 400, 8;
        subnet_timeout: u8 = 411, 5;
        cap_mask2: u16 = 480, 16;
        link_speed_ext_active: u8 = 496, 4;
        link_speed_ext_supported: u8 = 500, 4;
        link_speed_ext_enabled: u8 = 507, 5;
    }

    /// What a class's agent can do.
    ClassPortInfo[72] = "ib_class_port_info" {
        base_version: u8 = 0, 8;
        class_version: u8 = 8, 8;
        capability_mask: u16 = 16, 16;
    }

    /// Counters that stop at their largest value. Data is in words of four bytes.
    PortCounters[44] = "ib_pma_portcounters" {
        port_select: u8 = 8, 8;
        port_xmit_data: u32 = 192, 32;
        port_rcv_data: u32 = 224, 32;
        port_xmit_packets: u32 = 256, 32;
        port_rcv_packets: u32 = 288, 32;
    }

    /// The same, in 64 bits.
    PortCountersExt[72] = "ib_pma_portcounters_ext" {
        port_select: u8 = 8, 8;
        port_xmit_data: u64 = 64, 64;
        port_rcv_data: u64 = 128, 64;
        port_xmit_packets: u64 = 192, 64;
        port_rcv_packets: u64 = 256, 64;
    }
}
