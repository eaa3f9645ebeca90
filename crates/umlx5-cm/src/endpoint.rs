//! The addresses between which connections are made.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use umlx5_wire::ip::IpHeader;
use zerocopy::{FromBytes, IntoBytes};

/// Where a port is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    /// At an IP address.
    Ip(IpAddr),
    /// At a GID, as `AF_IB` names it. Requests then carry no IP header.
    Gid(Ipv6Addr),
}

impl Address {
    /// Whether it stands for every address of the machine.
    pub fn is_wildcard(self) -> bool {
        self == self.wildcard()
    }

    /// The wildcard of its family.
    #[must_use]
    pub fn wildcard(self) -> Self {
        match self {
            Self::Ip(IpAddr::V4(_)) => Self::Ip(Ipv4Addr::UNSPECIFIED.into()),
            Self::Ip(IpAddr::V6(_)) => Self::Ip(Ipv6Addr::UNSPECIFIED.into()),
            Self::Gid(_) => Self::Gid(Ipv6Addr::UNSPECIFIED),
        }
    }

    /// Whether both are of one family.
    pub fn is_like(self, other: Self) -> bool {
        self.wildcard() == other.wildcard()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Gid(gid) => write!(f, "GID {gid}"),
        }
    }
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// Its address.
    pub address: Address,
    /// Its port. In a call that binds, zero asks for any.
    pub port: u16,
}

impl Endpoint {
    /// The same as a socket address, if it is at an IP address.
    pub fn to_socket_address(self) -> Option<SocketAddr> {
        match self.address {
            Address::Ip(address) => Some((address, self.port).into()),
            Address::Gid(_) => None,
        }
    }

    /// The private data of a request from here, which ends in `data`.
    pub(crate) fn introduce(self, destination: Address, data: &[u8]) -> Vec<u8> {
        match (self.to_socket_address(), destination) {
            (Some(source), Address::Ip(destination)) => {
                [IpHeader::between(source, destination).as_bytes(), data].concat()
            }
            _ => data.to_vec(),
        }
    }
}

/// The source and the destination that the private data of a request names, if it names any.
pub(crate) fn introduction(data: &[u8]) -> Option<(SocketAddr, IpAddr)> {
    IpHeader::read_from_prefix(data).ok()?.0.addresses()
}

impl From<SocketAddr> for Endpoint {
    fn from(socket: SocketAddr) -> Self {
        Self { address: Address::Ip(socket.ip()), port: socket.port() }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_socket_address() {
            Some(socket) => socket.fmt(f),
            None => write!(f, "port {} of {}", self.port, self.address),
        }
    }
}
