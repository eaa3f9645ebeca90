//! Joining multicast groups.
//!
//! A subnet manager would record the member and give out the group's LID. The software card delivers
//! by GID to whoever has attached, so joining only has to name the group.

use std::net::IpAddr;

use rustix::io::Errno;
use umlx5_cm::Address;
use umlx5_hw::Qpn;
use umlx5_hw::qp::AddressPath;
use umlx5_wire::ip::PortSpace;
use umlx5_wire::roce;

use super::address::{Named, PKEY};
use super::id::Stage;
use super::query::PORT;
use super::table::Table;
use super::{Call, Outcome, events, valid};
use crate::abi::rdma_cm::{Destroy, Event, Join, JoinIp, join};
use crate::abi::rdma_cma::event;

const FIRST_LID: u16 = 0xc000;
const LIDS: u16 = 0x3fff;
/// How the GIDs of groups start: those of IPv4, of IPv6 (RFC 4391), and those that a subnet manager names.
const IPV4: u128 = 0xff12_401b << 96;
const IPV6: u128 = 0xff12_601b << 96;
const ASSIGNED: u128 = 0xff12_a01b << 96;

/// One ID's membership of a group.
pub(super) struct Group {
    pub(super) id: u32,
    /// How many of its events the program has got.
    pub(super) reported: u32,
}

/// The GID that Linux gives the group at `address`. A wildcard asks for a new group.
fn gid_of(address: Address, space: PortSpace) -> u128 {
    // Groups of this port space are kept apart from those of IP over InfiniBand.
    let signature = if space == PortSpace::UDP { 0x1a << 96 } else { 0 };
    let mapped = |start: u128, rest: u128| (start ^ signature) | u128::from(PKEY) << 80 | rest;
    match address {
        _ if address.is_wildcard() => ASSIGNED | 0xfe80 << 80 | u128::from(umlx5_cm::random()),
        Address::Gid(gid) => gid.to_bits(),
        Address::Ip(IpAddr::V6(gid)) if gid.to_bits() >> 96 & 0xfff0_ffff == 0xff10_a01b => {
            gid.to_bits()
        }
        Address::Ip(IpAddr::V6(group)) => mapped(IPV6, group.to_bits() % (1 << 80)),
        Address::Ip(IpAddr::V4(group)) => mapped(IPV4, (group.to_bits() % (1 << 28)).into()),
    }
}

impl Table {
    fn join(&mut self, call: &Call<'_>, request: &Join, named: Named) -> Outcome {
        let (response, handle) =
            (call.response(request.response, size_of::<u32>())?, self.new_handle()?);
        let id = self.id(call.fd, request.id)?;
        let is_ready = matches!(id.stage, Stage::Bound | Stage::AddressResolved);
        valid(is_ready && id.is_datagram() && id.route.is_some())?;
        let gid @ [first, .., high, low] = match named.endpoint.address {
            Address::Ip(group) if id.route.is_some_and(|route| route.path.is_ethernet()) => {
                roce::gid_of(group)
            }
            address => gid_of(address, id.space).to_be_bytes(),
        };
        valid(first == 0xff || roce::address_of(gid).is_multicast())?;
        let path = AddressPath::new().with_port(PORT).with_global(true).with_remote_gid(gid);
        let way =
            events::way(path.with_remote_lid(FIRST_LID + u16::from_be_bytes([high, low]) % LIDS));
        let event = events::datagram(event::MULTICAST_JOIN, (Qpn::ANY.0, id.qkey(), way), &[]);
        self.groups.insert(handle, Group { id: request.id, reported: 0 });
        self.push(request.id, Event { uid: request.uid, id: handle, ..event });
        response.give(&handle);
        Ok(())
    }

    pub(super) fn join_ip(&mut self, call: &Call<'_>) -> Outcome {
        let JoinIp { response, uid, addr, id } = call.input()?;
        self.join(
            call,
            &Join { response, uid, id, ..Join::default() },
            Named::require(&addr, None)?,
        )
    }

    /// A member that only sends differs in that the library does not attach its queue pair.
    pub(super) fn join_any(&mut self, call: &Call<'_>) -> Outcome {
        let request: Join = call.input()?;
        valid(matches!(request.join_flags, join::FULLMEMBER | join::SENDONLY_FULLMEMBER))?;
        self.join(call, &request, Named::require(&request.addr, Some(request.addr_size))?)
    }

    pub(super) fn leave(&mut self, call: &Call<'_>) -> Outcome {
        let request: Destroy = call.input()?;
        let response = call.response(request.response, size_of::<u32>())?;
        let &Group { id, reported } = self.groups.get(&request.id).ok_or(Errno::NOENT)?;
        self.id(call.fd, id)?;
        self.groups.remove(&request.id);
        self.retract(call.fd, |queued| queued.event.id == request.id);
        response.give(&reported);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_have_the_gids_of_rfc_4391() {
        let gid = |address: &str, space| gid_of(Address::Ip(address.parse().unwrap()), space);
        assert_eq!(gid("224.0.0.2", PortSpace::IPOIB), 0xff12_401b_ffff_0000_0000_0000_0000_0002);
        assert_eq!(gid("ff02::2", PortSpace::IPOIB), 0xff12_601b_ffff_0000_0000_0000_0000_0002);
        assert_eq!(gid("239.1.2.3", PortSpace::UDP), 0xff12_4001_ffff_0000_0000_0000_0f01_0203);
    }
}
