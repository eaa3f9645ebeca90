//! What the kernel knows of the card and its port, and the firmware would not tell a process.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::net::Ipv6Addr;
use std::ptr;

use umlx5_hw::PAGE_SHIFT;
use umlx5_hw::caps::{GENERAL_PAGE, HcaCaps, HostCaps, PortContext};
use umlx5_hw::command::{Command, ObjectIn, ObjectOut};
use umlx5_hw::wqe::AddressVector;
use zerocopy::{FromBytes, IntoBytes};

use crate::Error;
use crate::library::{
    self, AhAttributes, AhVector, DeviceAttributes, GidEntry, PortAttributes, Raw, Request, Route,
};
use crate::session::Session;

/// Each port of a ConnectX-4 or later is a device of its own.
pub(crate) const PORT: u8 = 1;

fn byte(value: u32) -> u8 {
    value.try_into().unwrap_or(u8::MAX)
}

/// What is settled when a card is opened.
pub(crate) struct Identity {
    pub(crate) caps: HcaCaps,
    pub(crate) host: HostCaps,
    pub(crate) gid: GidEntry,
    device: DeviceAttributes,
}

impl Session {
    pub(crate) fn identify(&self) -> Result<Identity, Error> {
        let query = ObjectIn::new().with_command(Command::QUERY_HCA_CAP);
        let mut answer = vec![0; size_of::<ObjectOut>() + umlx5_hw::caps::PAGE_BYTES];
        self.general(query.with_op_mod(GENERAL_PAGE | 1).as_bytes(), &mut answer)?;
        let (caps, _) = HcaCaps::read_from_prefix(&answer[size_of::<ObjectOut>()..])
            .map_err(|_| Error::Short)?;
        // No published header says where an XRC receive queue names its user memory. And Linux serves
        // the page faults only of queue pairs that it has made itself.
        let caps = caps.with_xrc(false).with_pg(false);

        let mut device = DeviceAttributes::default();
        // SAFETY: the context is open.
        let result = unsafe { (self.library.ibv_query_device)(self.context, &mut device) };
        Error::check("querying the device", result)?;
        let version = CStr::from_bytes_until_nul(device.fw_ver.as_flattened()).unwrap_or_default();
        let version = version.to_string_lossy();
        let mut parts = version.split('.').map(|part| part.parse::<u16>().unwrap_or(0));
        let [major, minor, patch] = [(); 3].map(|()| parts.next().unwrap_or(0));

        let port = self.port()?;
        let gid = if caps.ethernet() { self.roce_gid(port.gid_tbl_len)? } else { self.gid(0)? };
        let host = HostCaps::new()
            .with_unprivileged(true)
            .with_fast_reg(true)
            .with_log_max_page_size(PAGE_SHIFT)
            .with_pci_device_id(device.vendor_part_id.try_into().unwrap_or(0))
            .with_firmware_major(byte(major.into()))
            .with_firmware_minor(byte(minor.into()))
            .with_firmware_patch(patch)
            .with_roce_mtu(byte(port.active_mtu))
            .with_roce_gid(gid.gid);
        Ok(Identity { caps, host, gid, device })
    }

    fn port(&self) -> Result<PortAttributes, Error> {
        let mut port = PortAttributes::default();
        // SAFETY: the context is open.
        let result = unsafe { (self.library.ibv_query_port)(self.context, PORT, &mut port) };
        Error::check("querying the port", result).map(|()| port)
    }

    fn gid(&self, index: u32) -> Result<GidEntry, Error> {
        let (query, mut entry) = (self.library._ibv_query_gid_ex, GidEntry::default());
        // SAFETY: the context is open, and the entry has that size.
        let result = unsafe {
            query(self.context, PORT.into(), index, &mut entry, 0, size_of::<GidEntry>())
        };
        Error::check("querying a GID", result).map(|()| entry)
    }

    /// The first IPv4 address, or else the first IPv6 one that can be routed, or else any.
    fn roce_gid(&self, entries: u32) -> Result<GidEntry, Error> {
        let all = (0..entries).filter_map(|index| self.gid(index).ok());
        let rank = |entry: &GidEntry| {
            let address = Ipv6Addr::from(entry.gid);
            (address.to_ipv4_mapped().is_none(), address.is_unicast_link_local())
        };
        let usable = all.filter(|entry| entry.gid_type == library::IBV_GID_TYPE_ROCE_V2);
        usable.min_by_key(rank).ok_or(Error::NoAddress)
    }

    pub(crate) fn port_context(&self, identity: &Identity) -> Result<PortContext, Error> {
        let port = self.port()?;
        let [.., a, b, c, d, e, f, g, h] = identity.gid.gid;
        Ok(PortContext::new()
            .with_state(byte(port.state))
            .with_physical_state(port.phys_state)
            .with_lid(port.lid)
            .with_sm_lid(port.sm_lid)
            .with_subnet_timeout(port.subnet_timeout)
            .with_port_guid(u64::from_be_bytes([a, b, c, d, e, f, g, h]))
            .with_node_guid(u64::from_be(identity.device.node_guid))
            .with_system_image_guid(u64::from_be(identity.device.sys_image_guid)))
    }

    /// Has the kernel find the MAC address of `to`, and libmlx5 pick a UDP port, as UCX does. The
    /// port stands where the LID would.
    ///
    /// # Safety
    /// `pd` must be live.
    pub(crate) unsafe fn resolve(
        &self,
        pd: Raw,
        source: &GidEntry,
        to: AddressVector,
    ) -> Result<AddressVector, Error> {
        let grh = Route {
            dgid: to.remote_gid(),
            flow_label: to.flow_label(),
            sgid_index: byte(source.gid_index),
            hop_limit: to.hop_limit(),
            traffic_class: to.traffic_class(),
            _aligned: [],
        };
        let mut attributes = AhAttributes { grh, is_global: 1, port_num: PORT, _local: [0; 5] };
        let mut found = AhVector::default();
        // SAFETY: the vector is part of the handle, and is copied before that is destroyed.
        let vector = unsafe {
            let handle = (self.library.ibv_create_ah)(pd, &mut attributes);
            let handle = handle.ok_or_else(|| Error::last("finding the way to the peer"))?;
            let pair = [handle.address(), ptr::from_mut(&mut found).expose_provenance()];
            let mut request = Request { ah: pair, ..Request::default() };
            (self.library.mlx5dv_init_obj)(&mut request, library::MLX5DV_OBJ_AH);
            let vector = found.av.map(|vector| *vector.fields());
            (self.library.ibv_destroy_ah)(handle);
            vector.ok_or(Error::Unknown)?
        };
        Ok(vector.with_extended(true).with_qpn(to.qpn()).with_qkey(to.qkey()))
    }
}
