//! Which manager of a host a datagram is for.

use std::collections::VecDeque;
use std::sync::Mutex;

use umlx5_wire::cm::{CommId, Datagram, Message};

use crate::endpoint::introduction;
use crate::machine::guid_of;
use crate::{Host, Seat, lock, ports};

/// How many requests are remembered. One that is forgotten and then given up costs its listener
/// a time-out.
const REMEMBERED: usize = 4096;

/// Steers the datagrams that pass one point: those that a card sends within its host, or those that
/// come to a UDP port.
#[derive(Default)]
pub struct Steering {
    /// Where requests went, by their sender's GUID and ID. A sender that gives up before the reply
    /// can name nothing else.
    requests: Mutex<VecDeque<((u64, CommId), Seat)>>,
}

impl Steering {
    /// The seat that `mad` is for. If there is none or it is empty, any manager may be given the
    /// datagram, and answers it for the host.
    pub fn seat(&self, host: &dyn Host, mad: &[u8]) -> Option<Seat> {
        let listener = |service, data: &[u8]| {
            let destination = introduction(data).map(|(_, destination)| destination);
            ports::listener(host, service, destination).map(|holder| holder.seat)
        };
        let message = Datagram::parse(mad).ok()?.message;
        match message {
            Message::Request(request) => {
                let seat = listener(request.service_id(), &request.private_data())?;
                let mut requests = lock(&self.requests);
                requests.truncate(REMEMBERED - 1);
                requests.push_front(((request.guid(), request.local_id()), seat));
                Some(seat)
            }
            Message::Lookup(lookup) => listener(lookup.service_id(), &lookup.private_data()),
            Message::Reject(reject) if reject.remote_id() == CommId::default() => {
                let sender = (guid_of(&reject)?, reject.local_id());
                lock(&self.requests).iter().find(|went| went.0 == sender).map(|went| went.1)
            }
            _ => message.addressee().map(Seat::of),
        }
    }
}
