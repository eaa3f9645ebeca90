//! The commands that read an ID's addresses, its path, and the settings for its queue pair.

use rustix::io::Errno;
use umlx5_cm::{Address, Endpoint};
use umlx5_driver::{Attributes, Mask};
use umlx5_hw::qp::QpState;
use umlx5_wire::PathRecord;
use zerocopy::IntoBytes;

use super::address::{PKEY, encode};
use super::id::{Id, Stage};
use super::table::Table;
use super::{Call, Outcome, events, valid, widen};
use crate::abi::rdma_cm::{
    Addresses, InitQp, PathData, Paths, QpAttributes, Query, RouteResponse, UserPath, interface,
    path,
};
use crate::abi::uverbs::qp;
use crate::verbs::flags_of;

pub(super) const PRIMARY_PATH: u32 = path::GMP | path::PRIMARY | path::BIDIRECTIONAL;
pub(super) const PORT: u8 = 1;
/// In a path record: the value is the path's own, not a bound.
const EXACTLY: u8 = 2;

impl Id {
    fn path(&self) -> Option<PathRecord> {
        let is_resolved = matches!(self.stage, Stage::RouteResolved | Stage::Connecting);
        self.route.filter(|_| is_resolved).map(|route| route.path)
    }

    /// Its source and its destination, which are empty until it is bound.
    fn socket_addresses(&self, as_gids: bool) -> [Vec<u8>; 2] {
        let source = self.source();
        let unset = source.map(|source| Endpoint { address: source.address.wildcard(), port: 0 });
        let destination = self.route.map(|route| route.destination).or(unset);
        let path = self.route.map(|route| route.path).unwrap_or_default();
        let space = self.route.map_or(self.space, |route| route.space);
        [(source, path.local_gid()), (destination, path.remote_gid())].map(|(endpoint, gid)| {
            let by_gid = Endpoint {
                address: Address::Gid(gid.into()),
                port: endpoint.map_or(0, |it| it.port),
            };
            let shown = if as_gids { Some(by_gid) } else { endpoint };
            shown.map(|endpoint| encode(endpoint, space, self.scope)).unwrap_or_default()
        })
    }

    /// The change that takes its queue pair to `state`. With no connection it can only be opened.
    fn attributes(&mut self, state: QpState) -> Outcome<Attributes> {
        let mask = Mask::STATE | Mask::PKEY_INDEX | Mask::PORT;
        let opening = Attributes { state, port: PORT, ..Attributes::default() };
        let Some(connection) = self.connection.as_ref().filter(|_| !self.is_datagram()) else {
            return Ok(match self.is_datagram() {
                true => Attributes { mask: mask | Mask::QKEY, qkey: self.qkey(), ..opening },
                false => Attributes { mask: mask | Mask::ACCESS_FLAGS, ..opening },
            });
        };
        let agreed =
            connection.terms().and_then(|terms| terms.attributes(state)).ok_or(Errno::INVAL)?;
        let timeout = self.ack_timeout.unwrap_or(agreed.timeout);
        Ok(Attributes { receive_psn: self.psn, timeout, ..agreed })
    }
}

fn user_path(path: &PathRecord) -> UserPath {
    UserPath {
        dgid: path.remote_gid(),
        sgid: path.local_gid(),
        dlid: path.remote_lid().to_be(),
        slid: path.local_lid().to_be(),
        flow_label: path.flow_label().to_be(),
        reversible: path.reversible().into(),
        mtu: path.mtu().into(),
        pkey: path.pkey().to_be(),
        hop_limit: path.hop_limit(),
        traffic_class: path.traffic_class(),
        numb_path: 1,
        sl: path.service_level(),
        mtu_selector: EXACTLY,
        rate_selector: EXACTLY,
        rate: path.rate(),
        packet_life_time_selector: EXACTLY,
        packet_life_time: path.packet_life(),
        ..UserPath::default()
    }
}

impl Table {
    /// The node GUID and the port of an ID's device, or zeros. The device's index is never given, so
    /// the library goes by the GUID.
    fn device_of(&mut self, call: &Call<'_>, handle: u32) -> Outcome<(u64, u8)> {
        match self.id(call.fd, handle)?.route {
            Some(_) => Ok((self.manager(call)?.guid().to_be(), PORT)),
            None => Ok((0, 0)),
        }
    }

    pub(super) fn query(&mut self, call: &Call<'_>) -> Outcome {
        let request: Query = call.input()?;
        let (node_guid, port_num) = self.device_of(call, request.id)?;
        let id = self.id(call.fd, request.id)?;
        match request.option {
            interface::QUERY_ADDR | interface::QUERY_GID => {
                let [source, destination] =
                    id.socket_addresses(request.option == interface::QUERY_GID);
                let size = |address: &[u8]| address.len().try_into().unwrap_or_default();
                call.response(request.response, size_of::<Addresses>())?.give(&Addresses {
                    node_guid,
                    port_num,
                    pkey: PKEY * u16::from(port_num),
                    src_size: size(&source),
                    dst_size: size(&destination),
                    src_addr: widen(&source),
                    dst_addr: widen(&destination),
                    _reserved: 0,
                });
            }
            interface::QUERY_PATH => {
                let path_rec = zerocopy::transmute!(id.path().unwrap_or_default());
                let data = PathData { flags: PRIMARY_PATH, _reserved: 0, path_rec };
                let head = Paths { num_paths: id.path().is_some().into(), _reserved: 0 };
                let response = call.response(request.response, size_of::<Paths>())?;
                response.give(&[head.as_bytes(), data.as_bytes()].concat()[..]);
            }
            _ => return Err(Errno::NOSYS),
        }
        Ok(())
    }

    pub(super) fn query_route(&mut self, call: &Call<'_>) -> Outcome {
        let request: Query = call.input()?;
        let (node_guid, port_num) = self.device_of(call, request.id)?;
        let id = self.id(call.fd, request.id)?;
        let [src_addr, dst_addr] = id.socket_addresses(false).map(|address| widen(&address));
        let primary = id.route.map(|route| user_path(&route.path)).unwrap_or_default();
        call.response(request.response, size_of::<RouteResponse>())?.give(&RouteResponse {
            node_guid,
            ib_route: [primary, UserPath::default()],
            src_addr,
            dst_addr,
            num_paths: id.path().is_some().into(),
            port_num,
            _reserved: [0; _],
        });
        Ok(())
    }

    pub(super) fn qp_attributes(&mut self, call: &Call<'_>) -> Outcome {
        let request: InitQp = call.input()?;
        let response = call.response(request.response, size_of::<QpAttributes>())?;
        let id = self.id(call.fd, request.id)?;
        let state = u8::try_from(request.qp_state).map_err(|_| Errno::INVAL)?;
        valid(id.route.is_some() && state <= qp::QPS_ERR)?;
        let change = id.attributes(QpState(state))?;
        response.give(&QpAttributes {
            qp_attr_mask: change.mask.bits(),
            qp_state: request.qp_state,
            path_mtu: change.mtu.into(),
            qkey: change.qkey,
            rq_psn: change.receive_psn,
            sq_psn: change.send_psn,
            dest_qp_num: change.remote_qpn.0,
            qp_access_flags: flags_of(change.rights),
            ah_attr: events::way(change.path),
            pkey_index: change.pkey_index,
            max_rd_atomic: change.reads_sent,
            max_dest_rd_atomic: change.reads_answered,
            min_rnr_timer: change.min_rnr_timer,
            port_num: change.port,
            timeout: change.timeout,
            retry_cnt: change.retry_count,
            rnr_retry: change.rnr_retry,
            ..QpAttributes::default()
        });
        Ok(())
    }
}
