//! Socket addresses, as commands carry them.

use std::net::IpAddr;

use rustix::io::Errno;
use umlx5_cm::{Address, Endpoint};
use umlx5_wire::ip::{PortSpace, ServiceId};
use zerocopy::{FromBytes, IntoBytes};

use super::{Outcome, valid};
use crate::abi::rdma_cma::{Ib, Inet, Inet6, family};

/// The one partition.
pub(super) const PKEY: u16 = 0xffff;

/// An endpoint, and what its family says beside.
#[derive(Clone, Copy)]
pub(super) struct Named {
    pub(super) endpoint: Endpoint,
    /// Only `AF_IB` can name one.
    pub(super) space: Option<PortSpace>,
    /// The interface of a link-local IPv6 address.
    pub(super) scope: u32,
    size: usize,
}

impl Named {
    pub(super) fn of(address: Address, port: u16) -> Self {
        Self { endpoint: Endpoint { address, port }, space: None, scope: 0, size: 0 }
    }

    /// Reads an address, or `None` for `AF_UNSPEC`. It has `size` bytes, if the command says.
    pub(super) fn parse(bytes: &[u8], size: Option<u16>) -> Outcome<Option<Self>> {
        fn read<T: FromBytes>(bytes: &[u8]) -> Outcome<T> {
            T::read_from_prefix(bytes).map(|read| read.0).map_err(|_| Errno::INVAL)
        }
        let named = match read(bytes)? {
            family::UNSPEC => return Ok(None),
            family::INET => {
                let Inet { sin_port, sin_addr, .. } = read(bytes)?;
                let named = Self::of(Address::Ip(sin_addr.into()), u16::from_be(sin_port));
                Self { size: size_of::<Inet>(), ..named }
            }
            family::INET6 => {
                let Inet6 { sin6_port, sin6_addr, sin6_scope_id, .. } = read(bytes)?;
                let named = Self::of(Address::Ip(sin6_addr.into()), u16::from_be(sin6_port));
                Self { scope: sin6_scope_id, size: size_of::<Inet6>(), ..named }
            }
            family::IB => {
                let Ib { sib_addr, sib_sid, sib_sid_mask, .. } = read(bytes)?;
                let masked = if sib_sid_mask == 0 { sib_sid } else { sib_sid & sib_sid_mask };
                let (space, port) =
                    ServiceId(u64::from_be(masked)).port().ok_or(Errno::PROTONOSUPPORT)?;
                let space = (space != PortSpace::default()).then_some(space);
                Self {
                    space,
                    size: size_of::<Ib>(),
                    ..Self::of(Address::Gid(sib_addr.into()), port)
                }
            }
            _ => return Err(Errno::INVAL),
        };
        valid(size.is_none_or(|size| usize::from(size) == named.size)).map(|()| Some(named))
    }

    /// As [`Self::parse`], where there must be one.
    pub(super) fn require(bytes: &[u8], size: Option<u16>) -> Outcome<Self> {
        Self::parse(bytes, size)?.ok_or(Errno::INVAL)
    }
}

/// The socket address of `endpoint`.
pub(super) fn encode(
    Endpoint { address, port }: Endpoint,
    space: PortSpace,
    scope: u32,
) -> Vec<u8> {
    match address {
        Address::Ip(IpAddr::V4(address)) => {
            let (sin_family, sin_port, sin_addr) = (family::INET, port.to_be(), address.octets());
            Inet { sin_family, sin_port, sin_addr, ..Inet::default() }.as_bytes().into()
        }
        Address::Ip(IpAddr::V6(address)) => {
            let (sin6_family, sin6_port, sin6_addr) =
                (family::INET6, port.to_be(), address.octets());
            Inet6 { sin6_family, sin6_port, sin6_addr, sin6_scope_id: scope, _flow: 0 }
                .as_bytes()
                .into()
        }
        Address::Gid(gid) => {
            let sib_sid = ServiceId::new(space, port).0.to_be();
            let address = Ib { sib_family: family::IB, sib_pkey: PKEY, sib_sid, ..Ib::default() };
            Ib { sib_addr: gid.octets(), sib_sid_mask: u64::MAX, ..address }.as_bytes().into()
        }
    }
}
