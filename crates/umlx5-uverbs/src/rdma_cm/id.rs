//! An ID, and the commands that give it its options, its addresses and its route.

use std::os::fd::RawFd;

use rustix::io::Errno;
use umlx5_cm::{Bound, Connection, Endpoint, Manager, Route, Sharing, Transport};
use umlx5_wire::PathRecord;
use umlx5_wire::ip::PortSpace;
use zerocopy::FromBytes;

use super::address::Named;
use super::query::PRIMARY_PATH;
use super::table::Table;
use super::{Call, Outcome, events, valid};
use crate::abi::rdma_cm::{
    Bind, BindIp, Create, PathData, Resolve, ResolveIp, ResolveRoute, SetOption, option,
};
use crate::abi::rdma_cma::{event, key};
use crate::abi::uverbs::qp;
use crate::errno::of_connection;

const MAX_OPTION: u32 = 4096;
/// That of IP over InfiniBand's broadcast group, as subnet managers set it.
const IPOIB_QKEY: u32 = 0xb1b;
/// Queue pair numbers and sequence numbers have 24 bits.
pub(super) const NUMBER_MASK: u32 = 0xff_ffff;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Idle,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    Connecting,
}

pub(super) struct Id {
    /// The library's object. Zero until a new connection is accepted.
    pub(super) uid: u64,
    /// Tells it from an earlier ID with the same handle.
    pub(super) serial: u32,
    pub(super) channel: RawFd,
    pub(super) space: PortSpace,
    /// Zero for a listener that takes any.
    pub(super) qp_type: u8,
    pub(super) stage: Stage,
    pub(super) port: Option<Bound>,
    /// There is one once it has a device. Until an address is resolved, it leads to its own.
    pub(super) route: Option<Route>,
    pub(super) connection: Option<Connection>,
    pub(super) scope: u32,
    pub(super) psn: u32,
    pub(super) qkey: Option<u32>,
    pub(super) ack_timeout: Option<u8>,
    /// How many more requests may wait.
    pub(super) backlog: u32,
    /// How many events the program has got.
    pub(super) reported: u32,
    reuse: bool,
    one_family: Option<bool>,
    traffic_class: u8,
}

/// The transport of a queue pair type, which a datagram one lacks.
pub(super) fn transport_of(qp_type: u8) -> Outcome<Option<Transport>> {
    match qp_type {
        qp::QPT_RC => Ok(Some(Transport::Rc)),
        qp::QPT_UC => Ok(Some(Transport::Uc)),
        qp::QPT_XRC_SEND | qp::QPT_XRC_RECV => Ok(Some(Transport::Xrc)),
        qp::QPT_UD => Ok(None),
        _ => Err(Errno::INVAL),
    }
}

impl Id {
    pub(super) fn new(channel: RawFd, request: &Create) -> Outcome<Self> {
        let space = PortSpace(request.ps);
        let qp_type = match space {
            PortSpace::TCP => qp::QPT_RC,
            PortSpace::UDP | PortSpace::IPOIB => qp::QPT_UD,
            PortSpace::IB => request.qp_type,
            _ => return Err(Errno::INVAL),
        };
        Ok(Self { uid: request.uid, ..Self::unnamed(channel, space, qp_type) })
    }

    pub(super) fn unnamed(channel: RawFd, space: PortSpace, qp_type: u8) -> Self {
        let serial = umlx5_cm::random();
        Self {
            uid: 0,
            serial,
            channel,
            space,
            qp_type,
            stage: Stage::Idle,
            port: None,
            route: None,
            connection: None,
            scope: 0,
            psn: serial & NUMBER_MASK,
            qkey: None,
            ack_timeout: None,
            backlog: 0,
            reported: 0,
            reuse: false,
            one_family: None,
            traffic_class: 0,
        }
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.qp_type == qp::QPT_UD
    }

    /// Its queue key, which is settled from now on.
    pub(super) fn qkey(&mut self) -> u32 {
        *self.qkey.get_or_insert(if self.space == PortSpace::IPOIB {
            IPOIB_QKEY
        } else {
            key::UDP_QKEY
        })
    }

    pub(super) fn source(&self) -> Option<Endpoint> {
        self.route
            .map(|route| route.source)
            .or(self.port.as_ref().map(|port| port.binding().endpoint))
    }

    /// The port space of an address. Only an ID of `RDMA_PS_IB` can choose.
    fn space_of(&self, named: &Named) -> Outcome<PortSpace> {
        match named.space.unwrap_or(self.space) {
            space if space == self.space => Ok(space),
            space @ (PortSpace::TCP | PortSpace::UDP) if self.space == PortSpace::IB => Ok(space),
            _ => Err(Errno::PROTONOSUPPORT),
        }
    }

    pub(super) fn bind(&mut self, manager: &Manager, named: Named) -> Outcome {
        valid(self.stage == Stage::Idle)?;
        let (space, endpoint) = (self.space_of(&named)?, named.endpoint);
        let is_ipv4 = endpoint.to_socket_address().is_some_and(|socket| socket.is_ipv4());
        let sharing = Sharing { reuse: self.reuse, one_family: self.one_family.unwrap_or(is_ipv4) };
        let port = manager.bind(space, endpoint, sharing).map_err(of_connection)?;
        if !endpoint.address.is_wildcard() {
            let route =
                manager.route(space, Endpoint { port: 0, ..endpoint }).map_err(of_connection)?;
            let destination = Endpoint { address: endpoint.address.wildcard(), port: 0 };
            self.route = Some(Route { source: port.binding().endpoint, destination, ..route });
        }
        (self.stage, self.port, self.scope) = (Stage::Bound, Some(port), named.scope);
        Ok(())
    }

    fn reshare(&mut self) {
        if let Some(port) = &mut self.port {
            let one_family = self.one_family.unwrap_or(port.binding().sharing.one_family);
            port.share(Sharing { reuse: self.reuse, one_family });
        }
    }
}

impl Table {
    fn bind(&mut self, call: &Call<'_>, handle: u32, named: Named) -> Outcome {
        let manager = self.manager(call)?;
        self.id(call.fd, handle)?.bind(&manager, named)
    }

    pub(super) fn bind_ip(&mut self, call: &Call<'_>) -> Outcome {
        let request: BindIp = call.input()?;
        self.bind(call, request.id, Named::require(&request.addr, None)?)
    }

    pub(super) fn bind_any(&mut self, call: &Call<'_>) -> Outcome {
        let request: Bind = call.input()?;
        valid(request.reserved == 0)?;
        self.bind(call, request.id, Named::require(&request.addr, Some(request.addr_size))?)
    }

    fn resolve(&mut self, call: &Call<'_>, handle: u32, from: Option<Named>, to: Named) -> Outcome {
        let manager = self.manager(call)?;
        let id = self.id(call.fd, handle)?;
        if id.stage != Stage::Bound {
            id.bind(&manager, from.unwrap_or(Named::of(to.endpoint.address.wildcard(), 0)))?;
        }
        let source =
            id.source().filter(|it| it.address.is_like(to.endpoint.address)).ok_or(Errno::INVAL)?;
        let event = match manager.route(id.space_of(&to)?, to.endpoint) {
            Ok(route) => {
                let address =
                    if source.address.is_wildcard() { route.source } else { source }.address;
                id.route = Some(Route { source: Endpoint { address, ..source }, ..route });
                (id.stage, id.scope) = (Stage::AddressResolved, to.scope);
                events::plain(event::ADDR_RESOLVED)
            }
            Err(error) => events::failure(event::ADDR_ERROR, of_connection(error)),
        };
        self.report(handle, event);
        Ok(())
    }

    pub(super) fn resolve_ip(&mut self, call: &Call<'_>) -> Outcome {
        let ResolveIp { src_addr, dst_addr, id, .. } = call.input()?;
        self.resolve(call, id, Named::parse(&src_addr, None)?, Named::require(&dst_addr, None)?)
    }

    pub(super) fn resolve_any(&mut self, call: &Call<'_>) -> Outcome {
        let Resolve { id, src_size, dst_size, reserved, src_addr, dst_addr, .. } = call.input()?;
        valid(reserved == 0)?;
        let from = Named::parse(&src_addr, (src_size != 0).then_some(src_size))?;
        self.resolve(call, id, from, Named::require(&dst_addr, Some(dst_size))?)
    }

    /// Ends the resolving of a route, with the path that `choose` makes of the one that was found.
    fn set_path(
        &mut self,
        fd: RawFd,
        handle: u32,
        choose: impl FnOnce(PathRecord) -> PathRecord,
    ) -> Outcome {
        let id = self.id(fd, handle)?;
        let route =
            id.route.as_mut().filter(|_| id.stage == Stage::AddressResolved).ok_or(Errno::INVAL)?;
        route.path = choose(route.path.with_traffic_class(id.traffic_class));
        id.stage = Stage::RouteResolved;
        self.report(handle, events::plain(event::ROUTE_RESOLVED));
        Ok(())
    }

    pub(super) fn resolve_route(&mut self, call: &Call<'_>) -> Outcome {
        let request: ResolveRoute = call.input()?;
        valid(request.timeout_ms != 0)?;
        self.set_path(call.fd, request.id, |found| found)
    }

    pub(super) fn set_option(&mut self, call: &Call<'_>) -> Outcome {
        let request: SetOption = call.input()?;
        valid(request.optlen <= MAX_OPTION)?;
        let (value, id) =
            (call.buffer(request.optval, request.optlen)?, self.id(call.fd, request.id)?);
        let byte = u8::read_from_bytes(value).map_err(|_| Errno::INVAL);
        let flag = i32::read_from_bytes(value).map(|it| it != 0).map_err(|_| Errno::INVAL);
        match (request.level, request.optname) {
            (option::ID, option::ID_TOS) => id.traffic_class = byte?,
            (option::ID, option::ID_REUSEADDR) => {
                valid(flag? && id.stage != Stage::Listening || id.stage == Stage::Idle)?;
                id.reuse = flag?;
                id.reshare();
            }
            (option::ID, option::ID_AFONLY) => {
                valid(matches!(id.stage, Stage::Idle | Stage::Bound))?;
                id.one_family = Some(flag?);
                id.reshare();
            }
            (option::ID, option::ID_ACK_TIMEOUT) => {
                valid(matches!(id.qp_type, qp::QPT_RC | qp::QPT_XRC_SEND))?;
                id.ack_timeout = Some(byte?);
            }
            (option::IB, option::IB_PATH) => {
                valid(value.len().is_multiple_of(size_of::<PathData>()))?;
                let mut paths =
                    value.chunks(size_of::<PathData>()).flat_map(PathData::read_from_bytes);
                let chosen = paths.find(|path| path.flags == PRIMARY_PATH).ok_or(Errno::INVAL)?;
                self.set_path(call.fd, request.id, |_| zerocopy::transmute!(chosen.path_rec))?;
            }
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }
}
