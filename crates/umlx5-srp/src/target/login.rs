//! Answering a login.

use umlx5::{CompletionQueue, Domain, QueuePair, QueuePairOptions, Request};
use zerocopy::{FromBytes, IntoBytes};

use super::Shared;
use super::channel::{CREDITS, Channel, Wire};
use super::roll::Inbox;
use crate::Result;
use crate::iu::layout::{CommandHeader, LoginRejection, LoginRequest, LoginResponse};
use crate::iu::{Kind, RejectReason, Response, flag, port_id};

/// From the standard's least to twice what Linux asks for.
const REQUEST_SIZES: std::ops::RangeInclusive<usize> = 64..=17 << 10;
/// A credit response and a logout need no credit.
const RECEIVES: usize = CREDITS + 2;
/// Half may have ended unreported. The rest hold each task's transfer, and responses that await
/// their acknowledgement.
const SENDS: usize = 6 * CREDITS;

/// Rejects `request`, or serves its channel to the end.
pub(super) fn answer(target: &Shared, request: Request) {
    let peer = request.peer_address();
    let login = LoginRequest::read_from_prefix(request.private_data()).unwrap_or_default().0;
    let reject = |request: Request, reason: RejectReason, why: &dyn std::fmt::Display| {
        log::warn!("{peer}: login rejected: {why}");
        let rejection = LoginRejection {
            kind: Kind::LOGIN_REJECTION,
            reason: reason.0.into(),
            tag: login.tag,
            formats: flag::DIRECT_AND_INDIRECT.into(),
            ..LoginRejection::default()
        };
        // It fails only for more private data than this.
        let _ = request.reject(rejection.as_bytes());
    };
    match request.network_origin() {
        Ok(Some(origin)) if !target.options.admits(origin) => {
            let why = format!("{origin} is not among the allowed addresses");
            return reject(request, RejectReason::UNSPECIFIED, &why);
        }
        Ok(_) => {}
        Err(error) => return reject(request, RejectReason::NO_RESOURCES, &error),
    }
    if let Err(reason) = check(&login, target.guid) {
        return reject(request, reason, &reason);
    }
    let keeps = login.flags & flag::CHANNEL_ACTION == flag::KEEP_OTHER_CHANNELS;
    let (inbox, messages) = Inbox::of_this_thread();
    let Some(place) = target.roll.enter(login.initiator, keeps, inbox.clone(), target.disks.len())
    else {
        let why = "a later login replaced it, or there is no room for a channel";
        return reject(request, RejectReason::TOO_MANY_CHANNELS, &why);
    };
    let (domain, cq, qp) = match prepare(target, login.max_request.get() as usize) {
        Ok(parts) => parts,
        Err(error) => return reject(request, RejectReason::NO_RESOURCES, &error),
    };
    let offset = usize::from(login.immediate_offset.get());
    let is_wanted = login.flags & flag::IMMEDIATE_DATA != 0;
    let immediate = (is_wanted && offset > size_of::<CommandHeader>()).then_some(offset);
    let others = if keeps { flag::CHANNELS_KEPT } else { flag::CHANNELS_ENDED };
    let response = LoginResponse {
        kind: Kind::LOGIN_RESPONSE,
        credits: crate::narrow(CREDITS).into(),
        tag: login.tag,
        max_request: login.max_request,
        max_response: crate::narrow(Response::MAX_BYTES).into(),
        formats: flag::DIRECT_AND_INDIRECT.into(),
        flags: immediate.map_or(0, |_| flag::IMMEDIATE_DATA)
            | if place.had_others { others } else { 0 },
        ..LoginResponse::default()
    };
    match request.accept(qp, response.as_bytes()) {
        Ok(connection) => {
            log::info!("{peer}: logged in");
            let wire = Wire { connection, cq, domain, immediate };
            Channel::new(wire, &target.disks, &place, inbox).serve(&messages);
        }
        Err(error) => log::warn!("{peer}: login failed: {error}"),
    }
}

/// An initiator that does not know the port's identifier may leave it zero.
fn check(login: &LoginRequest, guid: u64) -> Result<(), RejectReason> {
    let size = login.max_request.get() as usize;
    let is_login = login.kind == Kind::LOGIN_REQUEST && size >= *REQUEST_SIZES.start();
    if !is_login || login.flags & flag::CHANNEL_ACTION > flag::KEEP_OTHER_CHANNELS {
        Err(RejectReason::UNSPECIFIED)
    } else if size > *REQUEST_SIZES.end() {
        Err(RejectReason::REQUESTS_TOO_LONG)
    } else if login.target != port_id(guid) && login.target != port_id(0) {
        Err(RejectReason::WRONG_TARGET_PORT)
    } else if login.formats.get() & !flag::DIRECT_AND_INDIRECT != 0 {
        Err(RejectReason::UNSUPPORTED_FORMAT)
    } else {
        Ok(())
    }
}

/// Each channel has its own domain, so its buffers hold no other's data and are freed with it.
fn prepare(target: &Shared, request_size: usize) -> Result<(Domain, CompletionQueue, QueuePair)> {
    let (domain, cq) = (target.device.domain()?, target.device.completion_queue(SENDS + RECEIVES)?);
    let options = QueuePairOptions::new().sends(SENDS).receives(RECEIVES).pieces(1);
    let qp = domain.queue_pair(&cq, &options.inline(Response::MAX_BYTES))?;
    for _ in 0..RECEIVES {
        qp.receive(0, domain.allocate(request_size)?)?;
    }
    Ok((domain, cq, qp))
}
