//! Connecting by IP address and port (annex A11).
//!
//! The destination port goes in the service ID. The rest goes at the start of a request's private
//! data.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use umlx5_hw::{codes, field_as, layout};

codes! {
    /// A set of 65,536 ports.
    PortSpace(u16) = "RDMA_PS_" {
        IPOIB = 0x0002,
        TCP = 0x0106,
        UDP = 0x0111,
        IB = 0x013f,
    }
}

/// What a request asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ServiceId(pub u64);

field_as!(ServiceId, u64, Self, |id: Self| id.0);

impl ServiceId {
    /// The service at `port` of `space`.
    pub fn new(space: PortSpace, port: u16) -> Self {
        Self(u64::from(space.0) << 16 | u64::from(port))
    }

    /// Its port space and port, unless it is some other kind of service.
    pub fn port(self) -> Option<(PortSpace, u16)> {
        let [a, b, c, d] = u32::try_from(self.0).ok()?.to_be_bytes();
        Some((PortSpace(u16::from_be_bytes([a, b])), u16::from_be_bytes([c, d])))
    }
}

layout! {
    /// The start of a request's private data. An IPv4 address takes the last 4 bytes of its field.
    IpHeader[36] = "" {
        version: u8 = 0, 8;
        ip_version: u8 = 8, 4;
        source_port: u16 = 16, 16;
        source: [u8; 16] = 32, 128;
        destination: [u8; 16] = 160, 128;
    }
}

impl IpHeader {
    /// The header of a request between two addresses of one family.
    pub fn between(source: SocketAddr, destination: IpAddr) -> Self {
        let field = |address| match address {
            IpAddr::V4(address) => address.to_ipv6_compatible().octets(),
            IpAddr::V6(address) => address.octets(),
        };
        Self::new()
            .with_ip_version(if destination.is_ipv4() { 4 } else { 6 })
            .with_source_port(source.port())
            .with_source(field(source.ip()))
            .with_destination(field(destination))
    }

    /// The source and the destination, if the versions are known.
    pub fn addresses(&self) -> Option<(SocketAddr, IpAddr)> {
        let address = |field @ [.., a, b, c, d]: [u8; 16]| match self.ip_version() {
            _ if self.version() != 0 => None,
            4 => Some(IpAddr::from(Ipv4Addr::new(a, b, c, d))),
            6 => Some(IpAddr::from(Ipv6Addr::from(field))),
            _ => None,
        };
        Some(((address(self.source())?, self.source_port()).into(), address(self.destination())?))
    }
}
