//! Logging in.

use umlx5::{CompletionQueue, Connection, QueuePairOptions};
use zerocopy::{FromBytes, IntoBytes};

use super::Route;
use crate::iu::layout::{
    CommandHeader, Descriptor, Indirect, LoginRejection, LoginRequest, LoginResponse,
    ResponseHeader,
};
use crate::iu::{Kind, RejectReason, flag, port_id};
use crate::{Error, Result};

/// A command with one descriptor.
pub(super) const SHORT_UNIT: usize = 64;
/// Linux's target cuts its responses to the size of our requests, and this leaves room for sense data.
const SMALLEST_ASKED: usize = 160;
const LARGEST_RESPONSE: usize = 64 << 10;
/// For task management, the target's requests and its logout.
const SPARE: usize = 8;

/// A connection on which the target has accepted a login.
pub(super) struct Session {
    pub(super) connection: Connection,
    pub(super) cq: CompletionQueue,
    pub(super) credits: usize,
    pub(super) max_request: usize,
}

pub(super) fn log_in(route: &Route) -> Result<Session> {
    let Route { domain, pools, options, .. } = route;
    // Half of the sends may have ended unreported, and a response can overtake an acknowledgement.
    // The pool adds room to map and to invalidate each of its keys.
    let (sends, receives) = (4 * (options.depth + SPARE), options.depth + SPARE);
    let cq = domain.device().completion_queue(sends + 2 * pools.fast_keys() + receives)?;
    let shape = QueuePairOptions::new().sends(sends).receives(receives).pieces(1);
    let qp = domain.queue_pair(&cq, &pools.equip(shape.inline(SHORT_UNIT)))?;

    let fixed = size_of::<CommandHeader>() + size_of::<Indirect>();
    let asked = SMALLEST_ASKED.max(fixed + options.pieces * size_of::<Descriptor>());
    let request = LoginRequest {
        kind: Kind::LOGIN_REQUEST,
        formats: flag::DIRECT_AND_INDIRECT.into(),
        max_request: crate::narrow(asked).into(),
        initiator: route.id,
        target: port_id(options.guid),
        ..LoginRequest::default()
    };
    let connecting = domain.device().connect(qp, route.address, request.as_bytes());
    let connection = connecting.wait(options.timeouts.login).map_err(|it| refusal(it.error))?;

    let response = LoginResponse::read_from_prefix(connection.private_data()).unwrap_or_default().0;
    let [credits, max_request, max_response] =
        [response.credits, response.max_request, response.max_response].map(|it| it.get() as usize);
    let sizes = size_of::<ResponseHeader>()..=LARGEST_RESPONSE;
    let is_usable = credits != 0 && max_request >= fixed && sizes.contains(&max_response);
    if response.kind != Kind::LOGIN_RESPONSE || !is_usable {
        return Err(Error::Protocol("its answer to the login is not that of a usable SRP target"));
    }
    // Only now is their size known. A target that speaks first is asked to wait.
    for _ in 0..receives {
        connection.receive(0, domain.allocate(max_response)?)?;
    }
    Ok(Session { connection, cq, credits, max_request: max_request.min(asked) })
}

fn refusal(error: umlx5::Error) -> Error {
    if let umlx5::Error::Refused { private_data, .. } = &error
        && let Ok((rejection, _)) = LoginRejection::ref_from_prefix(private_data)
        && rejection.kind == Kind::LOGIN_REJECTION
    {
        return Error::LoginRejected { reason: RejectReason(rejection.reason.get()) };
    }
    if matches!(error, umlx5::Error::TimedOut) { Error::TimedOut } else { error.into() }
}
