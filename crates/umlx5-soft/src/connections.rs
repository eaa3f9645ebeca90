//! Connection management on a fabric, which stands for one host.
//!
//! On InfiniBand every address of this machine belongs to it, and no other can be reached. On Ethernet
//! it has its RoCEv2 address and loopback, and all others are across the wire.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use umlx5_cm::{
    Address, Binding, Endpoint, Error, Holder, Host, Mailbox, Manager, Seat, Sharing, Stage,
    Steering, Ticket, Watch,
};
use umlx5_fabric::{Names, Note};
use umlx5_hw::Qpn;
use umlx5_hw::caps::{Port, PortContext};
use umlx5_wire::PathRecord;
use umlx5_wire::ip::{PortSpace, ServiceId};
use umlx5_wire::roce;

use crate::SoftDevice;

const HOP_LIMIT: u8 = 64;
const RATE_200_GBPS: u8 = 17;
/// 17 ms, which with the card's delay has a queue pair wait about half a second for an answer.
const PACKET_LIFE: u8 = 12;

struct FabricHost {
    names: Names,
    port: Port,
}

impl SoftDevice {
    /// Starts a connection manager. A device takes only one.
    pub fn connection_manager(&self) -> Result<Manager, Error> {
        let (mailbox, port) = (Mailbox::open(&self.device)?, self.device.query_port(1)?);
        let note = [mailbox.number().0.into(), port.lid().into(), port.port_guid()];
        let names = Names::open(self.card.member(), Seat::COUNT, note).map_err(of_fabric)?;
        let host = Arc::new(FabricHost { names, port });
        let (steered, steering) = (Arc::downgrade(&host), Steering::default());
        self.card.steer_management(Box::new(move |_, mad| {
            let host = steered.upgrade()?;
            host.whereabouts(steering.seat(&*host, mad)?).map(|(qpn, _)| qpn)
        }));
        Manager::start(mailbox, host)
    }
}

fn of_fabric(error: umlx5_fabric::Error) -> Error {
    Error::Host(error.into())
}

impl FabricHost {
    /// The source address for `destination`, and the GID that leads there.
    fn ethernet_route(&self, own: IpAddr, destination: Address) -> Option<(Address, [u8; 16])> {
        let address = match destination {
            Address::Ip(address) => address.to_canonical(),
            Address::Gid(gid) => roce::address_of(gid.octets()),
        };
        let source = match destination {
            Address::Ip(_) => Address::Ip(own),
            Address::Gid(_) => Address::Gid(self.port.gid().into()),
        };
        if address.is_multicast() || address.is_unspecified() {
            Some((source, self.port.gid()))
        } else if self.owns(destination) {
            Some((destination, self.port.gid()))
        } else {
            (address.is_ipv4() == own.is_ipv4()).then(|| (source, roce::gid_of(address)))
        }
    }

    fn roce_address(&self) -> Option<IpAddr> {
        self.port.is_ethernet().then(|| roce::address_of(self.port.gid()))
    }

    /// The share of queue pair 1 of the manager in `seat`, and its port.
    fn whereabouts(&self, seat: Seat) -> Option<(Qpn, PortContext)> {
        let [qpn, lid, guid] = self.names.occupant(seat.0).ok()??.note();
        let port = PortContext::new().with_lid(lid.try_into().ok()?).with_port_guid(guid);
        Some((Qpn(qpn.try_into().ok()?), port))
    }
}

/// All that can change is in the first word.
fn encode(Binding { endpoint, sharing, stage, .. }: &Binding) -> Note {
    let (family, address) = match endpoint.address {
        Address::Ip(IpAddr::V4(address)) => (4, address.to_ipv6_mapped()),
        Address::Ip(IpAddr::V6(address)) => (6, address),
        Address::Gid(gid) => (0, gid),
    };
    let flags = [family, *stage as u8, sharing.reuse.into(), sharing.one_family.into(), 0, 0, 0, 0];
    let [high, low]: [u64; 2] = zerocopy::transmute!(address.octets());
    [u64::from_ne_bytes(flags), high, low]
}

fn decode((space, port): (PortSpace, u16), [flags, high, low]: Note) -> Binding {
    let [family, stage, reuse, one_family, ..] = flags.to_ne_bytes();
    let octets @ [.., a, b, c, d]: [u8; 16] = zerocopy::transmute!([high, low]);
    let address = match family {
        4 => Address::Ip(Ipv4Addr::new(a, b, c, d).into()),
        6 => Address::Ip(Ipv6Addr::from(octets).into()),
        _ => Address::Gid(octets.into()),
    };
    let known = [Stage::Claimed, Stage::Listening].into_iter().find(|&it| it as u8 == stage);
    let sharing = Sharing { reuse: reuse != 0, one_family: one_family != 0 };
    Binding {
        space,
        endpoint: Endpoint { address, port },
        sharing,
        stage: known.unwrap_or(Stage::Bound),
    }
}

/// Zero, which names nothing, for a service that is not a port.
fn name(service: ServiceId) -> u32 {
    service.0.try_into().unwrap_or(0)
}

fn is_local(address: IpAddr) -> bool {
    let is_assigned =
        || if_addrs::get_if_addrs().is_ok_and(|all| all.iter().any(|it| it.ip() == address));
    address.is_loopback() || is_assigned()
}

impl Host for FabricHost {
    fn seat(&self) -> Seat {
        Seat(self.names.seat())
    }

    fn post(&self, binding: &Binding) -> Result<Ticket, Error> {
        self.names.post(name(binding.service()), encode(binding)).map(Ticket).map_err(of_fabric)
    }

    fn amend(&self, ticket: Ticket, binding: &Binding) {
        self.names.amend(ticket.0, encode(binding));
    }

    fn withdraw(&self, ticket: Ticket) {
        self.names.withdraw(ticket.0);
    }

    fn holders(&self, service: ServiceId) -> Result<Vec<Holder>, Error> {
        let Some(port) = service.port().filter(|_| name(service) != 0) else {
            return Ok(Vec::new());
        };
        let holder = |(seat, place, note)| Holder {
            seat: Seat(seat),
            ticket: Ticket(place),
            binding: decode(port, note),
        };
        Ok(self.names.find(name(service)).map_err(of_fabric)?.into_iter().map(holder).collect())
    }

    fn owns(&self, address: Address) -> bool {
        match address {
            Address::Ip(address) => match (address.to_canonical(), self.roce_address()) {
                // Other fabrics may have the rest of loopback.
                (address, Some(own)) => {
                    address == own || address.is_loopback() && !own.is_loopback()
                }
                (address, None) => is_local(address),
            },
            Address::Gid(gid) => gid.is_loopback() || gid.octets() == self.port.gid(),
        }
    }

    fn route(&self, destination: Address, listener: Option<Seat>) -> Option<(Address, PathRecord)> {
        let path = PathRecord::new()
            .with_local_lid(self.port.lid())
            .with_local_gid(self.port.gid())
            .with_reversible(true)
            .with_pkey(u16::MAX)
            .with_mtu(self.port.mtu())
            .with_rate(RATE_200_GBPS)
            .with_packet_life(PACKET_LIFE);
        if let Some(own) = self.roce_address() {
            let (source, gid) = self.ethernet_route(own, destination)?;
            return Some((source, path.with_remote_gid(gid).with_hop_limit(HOP_LIMIT)));
        }
        let source = match destination {
            Address::Ip(group) if group.is_multicast() || group.is_unspecified() => {
                Address::Ip(if group.is_ipv4() {
                    Ipv4Addr::LOCALHOST.into()
                } else {
                    Ipv6Addr::LOCALHOST.into()
                })
            }
            Address::Gid(gid) if gid.is_multicast() || gid.is_unspecified() => {
                Address::Gid(self.port.gid().into())
            }
            _ => self.owns(destination).then_some(destination)?,
        };
        let far = listener.and_then(|seat| self.whereabouts(seat));
        let far = far.map_or(*self.port, |(_, port)| port);
        Some((source, path.with_remote_lid(far.lid()).with_remote_gid(far.link_local_gid())))
    }

    fn watch(&self, path: &PathRecord, seat: Seat) -> Option<Watch> {
        (!path.is_ethernet() || path.remote_gid() == self.port.gid()).then_some(())?;
        let occupant = self.names.occupant(seat.0).ok()?;
        Some(Box::new(move || occupant.as_ref().is_none_or(|occupant| occupant.is_gone())))
    }
}
