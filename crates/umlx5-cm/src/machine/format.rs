//! Offers and paths, into messages and out of them.

use std::time::Duration;

use umlx5_wire::PathRecord;
use umlx5_wire::cm::{Reason, Reject, Reply, Request};

use crate::{Error, Offer, Transport};

/// In place of a LID, on a path that leaves the subnet.
const PERMISSIVE_LID: u16 = 0xffff;
pub(super) const MOST_RETRIES: u8 = 7;
const LONGEST_TIME: u8 = 31;
/// Each with its transport service type and its extended one.
const TRANSPORTS: [(Transport, u8, u8); 3] =
    [(Transport::Rc, 0, 0), (Transport::Uc, 1, 0), (Transport::Xrc, 3, 1)];

/// The time that an exponent stands for.
pub(super) fn time(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent.min(LONGEST_TIME))
}

/// The exponent for a round trip and the responder's delay: the greater, doubled if they are close.
pub(super) fn ack_timeout(path: &PathRecord, ack_delay: u8) -> u8 {
    let round_trip = path.packet_life() + 1;
    (round_trip.max(ack_delay) + u8::from(round_trip.abs_diff(ack_delay) <= 1)).min(LONGEST_TIME)
}

pub(super) fn padded<const N: usize>(data: &[u8]) -> Result<[u8; N], Error> {
    let mut field = [0; N];
    let room = field.get_mut(..data.len());
    room.ok_or(Error::PrivateData { length: data.len(), limit: N })?.copy_from_slice(data);
    Ok(field)
}

/// The rejection with which a requester gives up. It may not know its peer's ID, so it says who it is.
pub(super) fn withdrawal(guid: u64) -> Reject {
    let mut detail = [0; _];
    detail[..size_of::<u64>()].copy_from_slice(&guid.to_be_bytes());
    Reject::new()
        .with_reason(Reason::TIMEOUT)
        .with_detail(detail)
        .with_detail_length(size_of::<u64>())
}

/// The sender of a [`withdrawal`].
pub(crate) fn guid_of(reject: &Reject) -> Option<u64> {
    let guid = u64::from_be_bytes(*reject.detail().first_chunk()?);
    (reject.reason() == Reason::TIMEOUT).then_some(guid)
}

pub(super) fn request(
    path: &PathRecord,
    transport: Transport,
    offer: &Offer,
) -> Result<Request, Error> {
    let subnet_local = path.hop_limit() <= 1;
    let lid = |lid| if subnet_local { lid } else { PERMISSIVE_LID };
    let (_, basic, extended) =
        TRANSPORTS.into_iter().find(|known| known.0 == transport).unwrap_or_default();
    let request = Request::new()
        .with_transport(basic)
        .with_extended_transport(extended)
        .with_qpn(offer.qpn)
        .with_starting_psn(offer.psn)
        .with_initiator_depth(offer.reads_sent)
        .with_flow_control(offer.flow_control)
        .with_vendor_id(offer.vendor)
        .with_private_data(padded(&offer.private_data)?)
        .with_pkey(path.pkey())
        .with_mtu(path.mtu())
        .with_local_lid(lid(path.local_lid()))
        .with_remote_lid(lid(path.remote_lid()))
        .with_local_gid(path.local_gid())
        .with_remote_gid(path.remote_gid())
        .with_flow_label(path.flow_label())
        .with_rate(path.rate())
        .with_traffic_class(path.traffic_class())
        .with_hop_limit(path.hop_limit())
        .with_service_level(path.service_level())
        .with_subnet_local(subnet_local);
    Ok(match transport {
        Transport::Xrc => request,
        _ => request
            .with_responder_resources(offer.reads_answered)
            .with_retry_count(offer.retry_count.min(MOST_RETRIES))
            .with_rnr_retry_count(offer.rnr_retry.min(MOST_RETRIES))
            .with_srq(offer.shared_receives),
    })
}

pub(super) fn transport_of(request: &Request) -> Option<Transport> {
    let matches = |&(transport, basic, extended): &(Transport, u8, u8)| {
        basic == request.transport()
            && (transport != Transport::Xrc || extended == request.extended_transport())
    };
    TRANSPORTS.into_iter().find(matches).map(|known| known.0)
}

/// The way back to the sender of `request`, which came by the reverse of `back`.
pub(super) fn path_of(request: &Request, back: &PathRecord) -> PathRecord {
    let lid =
        |named, seen| if named == PERMISSIVE_LID || back.is_ethernet() { seen } else { named };
    PathRecord::new()
        .with_remote_lid(lid(request.local_lid(), back.remote_lid()))
        .with_local_lid(lid(request.remote_lid(), back.local_lid()))
        .with_remote_gid(request.local_gid())
        .with_local_gid(request.remote_gid())
        .with_flow_label(request.flow_label())
        .with_hop_limit(request.hop_limit().max(back.is_ethernet().into()))
        .with_traffic_class(request.traffic_class())
        .with_reversible(true)
        .with_pkey(request.pkey())
        .with_service_level(request.service_level())
        .with_mtu(request.mtu())
        .with_rate(request.rate())
        .with_packet_life(request.ack_timeout().saturating_sub(1))
}

pub(super) fn offer_of_request(request: &Request, vendor_options: u32) -> Offer {
    Offer {
        qpn: request.qpn(),
        psn: request.starting_psn(),
        reads_answered: request.responder_resources(),
        reads_sent: request.initiator_depth(),
        flow_control: request.flow_control(),
        retry_count: request.retry_count(),
        rnr_retry: request.rnr_retry_count(),
        shared_receives: request.srq(),
        vendor: request.vendor_id(),
        vendor_options,
        private_data: request.private_data().into(),
    }
}

pub(super) fn reply(transport: Transport, offer: &Offer) -> Result<Reply, Error> {
    let [_, high, middle, low] = offer.vendor.to_be_bytes();
    let reply = Reply::new()
        .with_starting_psn(offer.psn)
        .with_responder_resources(offer.reads_answered)
        .with_rnr_retry_count(offer.rnr_retry.min(MOST_RETRIES))
        .with_vendor_high(high)
        .with_vendor_middle(middle)
        .with_vendor_low(low)
        .with_private_data(padded(&offer.private_data)?);
    Ok(match transport {
        Transport::Xrc => reply.with_xrc_qpn(offer.qpn).with_srq(true),
        _ => reply
            .with_qpn(offer.qpn)
            .with_initiator_depth(offer.reads_sent)
            .with_flow_control(offer.flow_control)
            .with_srq(offer.shared_receives),
    })
}

pub(super) fn offer_of_reply(reply: &Reply, transport: Transport, vendor_options: u32) -> Offer {
    let vendor = [0, reply.vendor_high(), reply.vendor_middle(), reply.vendor_low()];
    Offer {
        qpn: if transport == Transport::Xrc { reply.xrc_qpn() } else { reply.qpn() },
        psn: reply.starting_psn(),
        reads_answered: reply.responder_resources(),
        reads_sent: reply.initiator_depth(),
        flow_control: reply.flow_control(),
        retry_count: 0,
        rnr_retry: reply.rnr_retry_count(),
        shared_receives: reply.srq(),
        vendor: u32::from_be_bytes(vendor),
        vendor_options,
        private_data: reply.private_data().into(),
    }
}
