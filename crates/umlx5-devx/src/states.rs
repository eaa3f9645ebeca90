//! A queue pair's mailboxes as silicon wants them. The software card does without most of this.

use umlx5_hw::command::{Command, QpIn};
use umlx5_hw::qp::{Optional, QpContext, Service};
use umlx5_hw::wqe::AddressVector;

use crate::port::PORT;
use crate::{Card, Error};

/// These four are what Linux's `mlx5_ib` and UCX set.
const MIGRATED: u8 = 3;
const CARDS_CHOICE_OF_CLOCK: u8 = 1;
const STANDARD_ATOMICS: u8 = 1;
const LOG_ACK_REQUEST_PERIOD: u8 = 8;
/// The `mtu` of 256 bytes, which every port has.
const SMALLEST_MTU: u8 = 1;

/// The context to create a queue pair with. A process has no queue pair for UMRs alone, so that one
/// is a reliable one which is connected to itself, as in UCX.
pub(crate) fn for_creation(context: QpContext) -> QpContext {
    let service =
        if context.service() == Service::REG_UMR { Service::RC } else { context.service() };
    context
        .with_service(service)
        .with_fast_registration(false)
        .with_timestamp_format(CARDS_CHOICE_OF_CLOCK)
}

/// The optional fields that firmware takes with `command`, after `opt_mask` in Linux.
fn allowed(service: Service, command: Command) -> Optional {
    let (rights, timer) = match service {
        Service::UD => (Optional::QKEY, Optional::empty()),
        Service::UC => (Optional::REMOTE_WRITE, Optional::empty()),
        _ => (
            Optional::REMOTE_READ | Optional::REMOTE_WRITE | Optional::REMOTE_ATOMIC,
            Optional::MIN_RNR_TIMER,
        ),
    };
    match command {
        Command::RST2INIT_QP => Optional::empty(),
        Command::INIT2INIT_QP => rights | Optional::PKEY_INDEX | Optional::PORT,
        Command::INIT2RTR_QP => rights | Optional::PKEY_INDEX,
        _ => rights | timer,
    }
}

impl Card {
    pub(crate) fn for_change(&self, request: QpIn, service: Service) -> Result<QpIn, Error> {
        let (command, mut context) = (request.command(), request.context());
        if command == Command::INIT2RTR_QP && service == Service::REG_UMR {
            let lid = self.session.port_context(&self.identity)?.lid();
            let path = context.path().with_remote_lid(lid).with_remote_gid(self.identity.gid.gid);
            context = context
                .with_path(path.with_global(true).with_hop_limit(1))
                .with_remote_qpn(request.qpn())
                .with_mtu(SMALLEST_MTU)
                .with_log_max_message(self.identity.caps.log_max_msg());
        }
        let mut path = context.path().with_port(PORT);
        if command == Command::INIT2RTR_QP
            && service != Service::UD
            && self.identity.caps.ethernet()
        {
            let to = AddressVector::new().with_remote_gid(path.remote_gid());
            let found = self.resolve(to.with_hop_limit(path.hop_limit()))?;
            path = path
                .with_global(false)
                .with_remote_lid(0)
                .with_remote_mac(found.remote_mac())
                .with_udp_source_port(found.remote_lid())
                .with_source_gid_index(found.source_gid_index());
        }
        let context = context
            .with_path(path)
            .with_migration_state(MIGRATED)
            .with_log_ack_request_period(LOG_ACK_REQUEST_PERIOD)
            .with_atomic_mode(if context.remote_atomic() { STANDARD_ATOMICS } else { 0 });
        Ok(request
            .with_context(context)
            .with_optional(request.optional() & allowed(service, command)))
    }
}
