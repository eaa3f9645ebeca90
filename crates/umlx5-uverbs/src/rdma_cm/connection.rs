//! The commands that make and end connections.

use std::net::Ipv4Addr;

use rustix::io::Errno;
use umlx5_cm::{Address, Connection, Incoming, Offer, Transport};
use umlx5_hw::Qpn;
use umlx5_wire::cm::Reason;

use super::address::Named;
use super::id::{Id, NUMBER_MASK, Stage, transport_of};
use super::table::{Connections, Table};
use super::{Call, Outcome, events, valid};
use crate::abi::rdma_cm::{Accept, Connect, Ece, Event, Listen, Notify, Parameters, Reject};
use crate::abi::rdma_cma::event;
use crate::abi::uverbs::{self, qp};
use crate::errno::of_connection;

/// Linux's default `net.rdma_ucm.max_backlog`.
const MAX_BACKLOG: u32 = 1024;

/// Names an ID to the manager's thread, which may report on it just after it is destroyed.
#[derive(Clone, Copy)]
struct Addressee {
    connections: &'static Connections,
    handle: u32,
    serial: u32,
}

impl Addressee {
    fn find(self, table: &mut Table) -> Option<&mut Id> {
        table.ids.get_mut(&self.handle).filter(|id| id.serial == self.serial)
    }

    fn hear(self, happened: umlx5_cm::Event) {
        let mut table = self.connections.table();
        if let Some(event) = self.find(&mut table).map(|id| events::translate(id, happened)) {
            table.report(self.handle, event);
        }
    }

    /// Gives a request a new ID and queues it. Dropping it instead rejects it.
    fn greet(self, incoming: Incoming) {
        let mut table = self.connections.table();
        let handle = table.new_handle();
        let Some(listener) = self.find(&mut table) else { return };
        let qp_type = match incoming.transport {
            Some(Transport::Rc) => qp::QPT_RC,
            Some(Transport::Uc) => qp::QPT_UC,
            Some(Transport::Xrc) => qp::QPT_XRC_RECV,
            None => qp::QPT_UD,
        };
        if listener.qp_type != 0 && listener.qp_type != qp_type {
            return;
        }
        let (Ok(handle), 1..) = (handle, listener.backlog) else { return incoming.ignore() };
        listener.backlog -= 1;

        let Incoming { connection, route, offer, .. } = incoming;
        let mut id = Id::unnamed(listener.channel, listener.space, qp_type);
        let newcomer = Self { handle, serial: id.serial, ..self };
        connection.on_event(move |happened| newcomer.hear(happened));
        (id.stage, id.scope) = (Stage::Connecting, listener.scope);
        (id.route, id.connection) = (Some(route), Some(connection));
        let event = match listener.is_datagram() {
            true => {
                events::datagram(event::CONNECT_REQUEST, Default::default(), &offer.private_data)
            }
            false => events::connected(event::CONNECT_REQUEST, &offer),
        };
        let uid = listener.uid;
        table.ids.insert(handle, id);
        table.push(self.handle, Event { uid, id: handle, ..event });
    }
}

fn offer(id: &Id, parameters: &Parameters, ece: Ece) -> Offer {
    Offer {
        qpn: Qpn(parameters.qp_num & NUMBER_MASK),
        psn: id.psn,
        reads_answered: parameters.responder_resources,
        reads_sent: parameters.initiator_depth,
        flow_control: parameters.flow_control != 0,
        retry_count: parameters.retry_count,
        rnr_retry: parameters.rnr_retry_count,
        shared_receives: parameters.srq != 0,
        vendor: ece.vendor_id,
        vendor_options: ece.attr_mod,
        private_data: parameters.private_data[..parameters.private_data_len.into()].into(),
    }
}

impl Table {
    fn connection(&mut self, call: &Call<'_>, handle: u32) -> Outcome<&Connection> {
        self.id(call.fd, handle)?.connection.as_ref().ok_or(Errno::INVAL)
    }

    pub(super) fn listen(&mut self, call: &Call<'_>) -> Outcome {
        let (request, manager) = (call.input::<Listen>()?, self.manager(call)?);
        let id = self.id(call.fd, request.id)?;
        if id.stage != Stage::Bound {
            id.bind(&manager, Named::of(Address::Ip(Ipv4Addr::UNSPECIFIED.into()), 0))?;
        }
        let listener =
            Addressee { connections: call.connections, handle: request.id, serial: id.serial };
        let port = id.port.as_mut().ok_or(Errno::INVAL)?;
        port.listen(move |incoming| listener.greet(incoming)).map_err(of_connection)?;
        let asked = Some(request.backlog).filter(|backlog| (1..MAX_BACKLOG).contains(backlog));
        (id.stage, id.backlog) = (Stage::Listening, asked.unwrap_or(MAX_BACKLOG));
        Ok(())
    }

    pub(super) fn connect(&mut self, call: &Call<'_>) -> Outcome {
        let (request, manager) =
            (call.growing_input::<Connect>(size_of::<Ece>())?, self.manager(call)?);
        let id = self.id(call.fd, request.id)?;
        valid(request.conn_param.valid != 0 && id.stage == Stage::RouteResolved)?;
        let (route, transport) = (id.route.ok_or(Errno::INVAL)?, transport_of(id.qp_type)?);
        let own =
            Addressee { connections: call.connections, handle: request.id, serial: id.serial };
        let offer = offer(id, &request.conn_param, request.ece);
        let connection =
            manager.connect(&route, transport, &offer, move |happened| own.hear(happened));
        (id.connection, id.stage) = (Some(connection.map_err(of_connection)?), Stage::Connecting);
        Ok(())
    }

    /// Answers a request or a look-up. With no parameters it confirms a reply.
    pub(super) fn accept(&mut self, call: &Call<'_>) -> Outcome {
        let Accept { uid, conn_param, id, ece, .. } = call.growing_input(size_of::<Ece>())?;
        let id = self.id(call.fd, id)?;
        let by_gid = id.source().is_some_and(|source| matches!(source.address, Address::Gid(_)));
        if by_gid && conn_param.qkey != 0 {
            valid(*id.qkey.get_or_insert(conn_param.qkey) == conn_param.qkey)?;
        }
        let (offer, qkey) = (offer(id, &conn_param, ece), id.is_datagram().then(|| id.qkey()));
        let connection = id.connection.as_ref().ok_or(Errno::INVAL)?;
        let accepted = match (qkey, conn_param.valid) {
            (Some(qkey), _) => connection.answer(offer.qpn, qkey, &offer.private_data),
            (None, 0) => connection.confirm(),
            (None, _) => connection.accept(&offer),
        };
        if let Err(error) = accepted {
            // It may be in no state for this either.
            let _ = connection.reject(Reason::CONSUMER_DEFINED, &[]);
            return Err(of_connection(error));
        } else if conn_param.valid != 0 {
            id.uid = uid;
        }
        Ok(())
    }

    pub(super) fn reject(&mut self, call: &Call<'_>) -> Outcome {
        let request: Reject = call.input()?;
        let reason = match Reason(request.reason.into()) {
            Reason(0) => Reason::CONSUMER_DEFINED,
            reason @ (Reason::CONSUMER_DEFINED | Reason::VENDOR_OPTION_NOT_SUPPORTED) => reason,
            _ => return Err(Errno::INVAL),
        };
        let private_data = &request.private_data[..request.private_data_len.into()];
        self.connection(call, request.id)?.reject(reason, private_data).map_err(of_connection)
    }

    pub(super) fn disconnect(&mut self, call: &Call<'_>) -> Outcome {
        self.connection(call, call.input()?).map(Connection::disconnect)
    }

    pub(super) fn notify(&mut self, call: &Call<'_>) -> Outcome {
        let request: Notify = call.input()?;
        valid(request.event == uverbs::event::COMM_EST)?;
        self.connection(call, request.id)?.establish().map_err(of_connection)
    }
}
