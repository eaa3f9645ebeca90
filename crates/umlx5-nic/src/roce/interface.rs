//! The address that a card has on Ethernet, and the network interface under it.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use umlx5_wire::frame::MAX_HEADERS;
use umlx5_wire::roce::{ICRC, MAX_ENVELOPE, PORT};

use super::socket::mtu_of;

/// Why an address cannot carry RoCEv2.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum AddressError {
    #[error("{0:?} is not an IPv4 or IPv6 address")]
    Syntax(String),
    #[error("{0} is not an address of this machine")]
    NotLocal(IpAddr),
    #[error("UDP port {PORT} of {0} is taken, by another fabric or by the kernel's Soft-RoCE")]
    Taken(IpAddr),
    #[error("the MTU of {0} is too small for RoCEv2")]
    Narrow(String),
    #[error("cannot use {0}: {1}")]
    System(IpAddr, io::Error),
}

/// An address of this machine, and the network interface that has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The address.
    pub address: IpAddr,
    /// The interface's name.
    pub name: String,
    /// Its number.
    pub index: u32,
    /// Log2 of the largest payload that fits its MTU, less 7.
    pub mtu: u8,
}

impl Interface {
    /// Reads an address as a user would type it.
    pub fn parse(text: &str) -> Result<IpAddr, AddressError> {
        let bare = text.trim().trim_start_matches('[').trim_end_matches(']');
        let address = bare.parse::<IpAddr>().map_err(|_| AddressError::Syntax(text.into()))?;
        Ok(address.to_canonical())
    }

    /// Finds the interface that has `address`.
    pub fn find(address: IpAddr) -> Result<Self, AddressError> {
        let system = |cause| AddressError::System(address, cause);
        // All of 127.0.0.0/8 is the loopback interface's.
        let has_it = |found: &if_addrs::Interface| {
            found.ip() == address || found.is_loopback() && address.is_loopback()
        };
        let found = if_addrs::get_if_addrs().map_err(system)?.into_iter().find(has_it);
        let if_addrs::Interface { name, index, .. } =
            found.ok_or(AddressError::NotLocal(address))?;
        let room = mtu_of(&name).map_err(system)?.saturating_sub(MAX_ENVELOPE + MAX_HEADERS + ICRC);
        let mtu =
            (1..=5).rfind(|code| 128 << code <= room).ok_or(AddressError::Narrow(name.clone()))?;
        Ok(Self { address, name, index: index.unwrap_or(0), mtu })
    }

    pub(super) fn with_port(&self, address: IpAddr, port: u16) -> SocketAddr {
        match address {
            IpAddr::V6(address) if address.is_unicast_link_local() => {
                SocketAddrV6::new(address, port, 0, self.index).into()
            }
            _ => SocketAddr::new(address, port),
        }
    }

    pub(super) fn socket(&self) -> io::Result<OwnedFd> {
        let family =
            if self.address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        Ok(net::socket_with(
            family,
            SocketType::DGRAM,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )?)
    }

    pub(super) fn explain(&self, error: io::Error) -> AddressError {
        match Errno::from_io_error(&error) {
            Some(Errno::ADDRINUSE) => AddressError::Taken(self.address),
            Some(Errno::ADDRNOTAVAIL) => AddressError::NotLocal(self.address),
            _ => AddressError::System(self.address, error),
        }
    }

    /// Fails if anybody has the port.
    pub fn check_free(&self) -> Result<(), AddressError> {
        let bind = || Ok(net::bind(self.socket()?, &self.with_port(self.address, PORT))?);
        bind().map_err(|error| self.explain(error))
    }
}
