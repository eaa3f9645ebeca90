//! The manager's events, as Linux reports them.

use rustix::io::Errno;
use umlx5_cm::Offer;
use umlx5_hw::qp::AddressPath;
use umlx5_wire::cm::{Answer, LookupStatus};
use zerocopy::IntoBytes;

use super::id::Id;
use super::widen;
use crate::abi::rdma_cm::{DatagramParameters, Ece, Event, GlobalRoute, Parameters, Way};
use crate::abi::rdma_cma::event;

pub(super) fn plain(event: u32) -> Event {
    Event { event, ..Event::default() }
}

pub(super) fn failure(event: u32, errno: Errno) -> Event {
    Event { status: -errno.raw_os_error(), ..plain(event) }
}

fn length(private_data: &[u8]) -> u8 {
    private_data.len().try_into().unwrap_or(u8::MAX)
}

/// An event with the peer's offer, whose counts of reads are given from this end's side.
pub(super) fn connected(event: u32, offer: &Offer) -> Event {
    let parameters = Parameters {
        qp_num: offer.qpn.0,
        private_data: widen(&offer.private_data),
        private_data_len: length(&offer.private_data),
        srq: offer.shared_receives.into(),
        responder_resources: offer.reads_sent,
        initiator_depth: offer.reads_answered,
        flow_control: offer.flow_control.into(),
        retry_count: offer.retry_count,
        rnr_retry_count: offer.rnr_retry,
        ..Parameters::default()
    };
    let ece = Ece { vendor_id: offer.vendor, attr_mod: offer.vendor_options };
    Event { param: widen(parameters.as_bytes()), ece, ..plain(event) }
}

/// An event that says where to send datagrams.
pub(super) fn datagram(event: u32, (qp_num, qkey, ah_attr): (u32, u32, Way), data: &[u8]) -> Event {
    let (private_data, private_data_len) = (widen(data), length(data));
    let parameters = DatagramParameters {
        qp_num,
        qkey,
        ah_attr,
        private_data,
        private_data_len,
        _reserved: [0; _],
    };
    Event { param: zerocopy::transmute!(parameters), ..plain(event) }
}

pub(super) fn way(path: AddressPath) -> Way {
    let grh = GlobalRoute {
        dgid: path.remote_gid(),
        flow_label: path.flow_label(),
        sgid_index: path.source_gid_index(),
        hop_limit: path.hop_limit(),
        traffic_class: path.traffic_class(),
        ..GlobalRoute::default()
    };
    let (dlid, sl, is_global) = (path.remote_lid(), path.service_level(), path.global().into());
    Way { grh, dlid, sl, is_global, port_num: path.port(), ..Way::default() }
}

fn of_answer(id: &mut Id, answer: &Answer) -> Event {
    let data = answer.private_data();
    if answer.status() != LookupStatus::SUCCESS {
        let status = answer.status().0.into();
        return Event { status, ..datagram(event::UNREACHABLE, Default::default(), &data) };
    } else if answer.qkey() == 0 || *id.qkey.get_or_insert(answer.qkey()) != answer.qkey() {
        return failure(event::ADDR_ERROR, Errno::INVAL);
    }
    let path = id.route.map(|route| umlx5_cm::address_path(&route.path)).unwrap_or_default();
    datagram(event::ESTABLISHED, (answer.qpn().0, answer.qkey(), way(path)), &data)
}

pub(super) fn translate(id: &mut Id, happened: umlx5_cm::Event) -> Event {
    use umlx5_cm::Event as Happened;
    match happened {
        Happened::Accepted(offer) => connected(event::CONNECT_RESPONSE, &offer),
        Happened::Established => plain(event::ESTABLISHED),
        Happened::Rejected(reject) => {
            let offer = Offer { private_data: reject.private_data().into(), ..Offer::default() };
            Event { status: reject.reason().0.into(), ..connected(event::REJECTED, &offer) }
        }
        Happened::Unreachable => failure(event::UNREACHABLE, Errno::TIMEDOUT),
        Happened::Disconnected => plain(event::DISCONNECTED),
        Happened::DisconnectUnanswered => failure(event::DISCONNECTED, Errno::TIMEDOUT),
        Happened::TimeWaitOver => plain(event::TIMEWAIT_EXIT),
        Happened::Answered(answer) => of_answer(id, &answer),
    }
}
