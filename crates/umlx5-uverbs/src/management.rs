//! A card's answers to management queries, which in Linux come from firmware through `MAD_IFC`.
//!
//! They are the facts that sysfs shows. The fabric has no subnet manager, so nothing can be set.

use umlx5_fabric::{Counts, Fabric};
use umlx5_hw::caps::Port;
use umlx5_nic::model::Choice;
use umlx5_wire::mad::{self, Header};
use umlx5_wire::port::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::uverbs::port::MTU_4096;
use crate::counters::WORD;
use crate::sysfs;

const CLASS_VERSION: u8 = 1;
const PORT: u8 = 1;

/// Turns the query `mad` into the response of `card`.
pub(crate) fn respond(
    fabric: &Fabric,
    choice: &Choice,
    card: u8,
    mad: &mut [u8; mad::SIZE],
) -> Result<(), umlx5_fabric::Error> {
    let query = Header::read_from_prefix(mad).map(|read| read.0).unwrap_or_default();
    let (class, data) = (Class(query.class()), &mut mad[ATTRIBUTE_OFFSET..]);
    let is_current =
        (query.base_version(), query.class_version()) == (mad::BASE_VERSION, CLASS_VERSION);
    let answer = match (class, Method(query.method())) {
        (Class::SUBN_LID_ROUTED | Class::SUBN_DIRECTED_ROUTE, Method::GET)
            if is_current && !choice.is_ethernet() =>
        {
            subnet(choice, card, Subnet(query.attribute()), query.modifier())
        }
        (Class::PERF_MGMT, Method::GET) if is_current => {
            let asked = PortCounters::read_from_prefix(data).map(|read| read.0).unwrap_or_default();
            performance(fabric.counts(card)?, Performance(query.attribute()), asked.port_select())
        }
        _ if is_current => Err(Status::UNSUPPORTED_METHOD_ATTRIB),
        _ => Err(Status::BAD_VERSION),
    };
    let status = answer.map_or_else(
        |status| status.0,
        |attribute| {
            data[..attribute.len()].copy_from_slice(&attribute);
            0
        },
    );
    let direction = if class == Class::SUBN_DIRECTED_ROUTE { RETURNING } else { 0 };
    let method = if Method(query.method()) == Method::SET { Method::GET.0 } else { query.method() };
    let response = query.with_method(method | RESPONSE).with_status(status | direction);
    mad[..size_of::<Header>()].copy_from_slice(response.as_bytes());
    Ok(())
}

fn subnet(choice: &Choice, card: u8, attribute: Subnet, modifier: u32) -> Result<Vec<u8>, Status> {
    const CHANNEL_ADAPTER: u8 = 1;
    const SIZE: usize = 64;
    let port = choice.capabilities().port(card);
    // The low bits name a block of a table, or a port. A channel adapter ignores the others.
    let mut bytes = match (attribute, modifier & 0xffff) {
        (Subnet::NODE_DESC, _) => sysfs::NODE_DESCRIPTION.into(),
        (Subnet::NODE_INFO, _) => NodeInfo::new()
            .with_base_version(mad::BASE_VERSION)
            .with_class_version(CLASS_VERSION)
            .with_node_type(CHANNEL_ADAPTER)
            .with_num_ports(PORT)
            .with_sys_guid(port.system_image_guid())
            .with_node_guid(port.node_guid())
            .with_port_guid(port.port_guid())
            .with_partition_cap(1)
            .with_device_id(choice.capabilities().host.pci_device_id())
            .with_local_port_num(PORT)
            .with_vendor_id(sysfs::IEEE_VENDOR)
            .as_bytes()
            .to_vec(),
        (Subnet::PORT_INFO, 0 | 1) => port_info(&port).as_bytes().to_vec(),
        (Subnet::GUID_INFO, 0) => port.port_guid().to_be_bytes().into(),
        (Subnet::PKEY_TABLE, 0) => sysfs::PARTITION_KEY.to_be_bytes().into(),
        (Subnet::PORT_INFO | Subnet::GUID_INFO | Subnet::PKEY_TABLE, _) => {
            return Err(Status::INVALID_ATTRIB_VALUE);
        }
        _ => return Err(Status::UNSUPPORTED_METHOD_ATTRIB),
    };
    bytes.resize(SIZE, 0);
    Ok(bytes)
}

fn port_info(port: &Port) -> PortInfo {
    const POLLING: u8 = 2;
    /// Each speed is a bit. A port has all those below its own, and the extended ones come after QDR.
    const QDR: u8 = 4;
    const HDR: u8 = 4;
    const HAS_HDR: u16 = 1 << 5;
    let up_to = |highest: u8| 2 * highest - 1;
    PortInfo::new()
        .with_gid_prefix(u64::from_be_bytes(std::array::from_fn(|at| port.gid()[at])))
        .with_lid(port.lid())
        .with_sm_lid(port.sm_lid())
        .with_cap_mask(sysfs::port_capabilities(port))
        .with_cap_mask2(HAS_HDR)
        .with_local_port_num(PORT)
        .with_state(port.state())
        .with_physical_state(port.physical_state())
        .with_link_down_default_state(POLLING)
        .with_link_width_supported(up_to(sysfs::RATE.width))
        .with_link_width_enabled(up_to(sysfs::RATE.width))
        .with_link_width_active(sysfs::RATE.width)
        .with_link_speed_supported(up_to(QDR))
        .with_link_speed_enabled(up_to(QDR))
        .with_link_speed_active(QDR)
        .with_link_speed_ext_supported(up_to(HDR))
        .with_link_speed_ext_enabled(up_to(HDR))
        .with_link_speed_ext_active(HDR)
        .with_neighbor_mtu(MTU_4096)
        .with_mtu_cap(MTU_4096)
        .with_vl_cap(1)
        .with_operational_vls(1)
        .with_guid_cap(sysfs::GIDS)
        .with_subnet_timeout(port.subnet_timeout())
}

fn performance(counts: Counts, attribute: Performance, port: u8) -> Result<Vec<u8>, Status> {
    /// The wide counters are there, but not those that tell unicast from multicast.
    const EXTENDED_WIDTH_NO_IETF: u16 = 1 << 10;
    let wide = PortCountersExt::new()
        .with_port_select(port)
        .with_port_xmit_data(counts.sent_bytes / WORD)
        .with_port_rcv_data(counts.received_bytes / WORD)
        .with_port_xmit_packets(counts.sent_packets)
        .with_port_rcv_packets(counts.received_packets);
    let narrow = |count: u64| count.try_into().unwrap_or(u32::MAX);
    match (attribute, port) {
        (Performance::CLASS_PORT_INFO, _) => Ok(ClassPortInfo::new()
            .with_base_version(mad::BASE_VERSION)
            .with_class_version(CLASS_VERSION)
            .with_capability_mask(EXTENDED_WIDTH_NO_IETF)
            .as_bytes()
            .to_vec()),
        (Performance::PORT_COUNTERS, 0 | PORT) => Ok(PortCounters::new()
            .with_port_select(port)
            .with_port_xmit_data(narrow(wide.port_xmit_data()))
            .with_port_rcv_data(narrow(wide.port_rcv_data()))
            .with_port_xmit_packets(narrow(wide.port_xmit_packets()))
            .with_port_rcv_packets(narrow(wide.port_rcv_packets()))
            .as_bytes()
            .to_vec()),
        (Performance::PORT_COUNTERS_EXT, 0 | PORT) => Ok(wide.as_bytes().to_vec()),
        (Performance::PORT_COUNTERS | Performance::PORT_COUNTERS_EXT, _) => {
            Err(Status::INVALID_ATTRIB_VALUE)
        }
        _ => Err(Status::UNSUPPORTED_METHOD_ATTRIB),
    }
}
