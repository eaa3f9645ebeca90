//! Queue pairs.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use umlx5_hw::command::{Command, GroupIn, ObjectIn, ObjectOut, QpIn, QueryQpOut};
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{AddressPath, MTU, Optional, QpContext, QpState, ReceiveKind, Service};
use umlx5_hw::wqe::SEGMENT;
use umlx5_hw::{Pdn, Qpn};
use zerocopy::IntoBytes;

use super::{Attributes, Cq, Mask, QueueMemory, ReceiveRing, SendRing, Srq, Transport, Xrcd};
use crate::error::{at_most, needs};
use crate::events::{Subject, Subscription};
use crate::firmware::{Firmware, Keep, Object};
use crate::{DoorbellPage, Error, Listener, Pd};

const MIGRATED: u8 = 3;
/// `QpContext::mtu` for 4096 bytes.
const LARGEST_MTU: u8 = 5;

/// How much data may go into completions: zero, `SCATTER_32` or `SCATTER_64`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scatter {
    /// Of received messages.
    pub receives: u8,
    /// Of what reads and atomic operations bring.
    pub replies: u8,
}

/// The shape of a queue pair.
pub struct QpConfig<'a> {
    /// Its kind. An XRC target is made by [`Qp::xrc_target`].
    pub transport: Transport,
    /// Takes the place of its receive ring.
    pub srq: Option<&'a Arc<Srq>>,
    /// It does not receive the multicast datagrams that it sends.
    pub blocks_own_multicast: bool,
    /// Only for rings whose reader looks for data in completions.
    pub scatter: Scatter,
    /// Where its sends complete.
    pub send_cq: &'a Arc<Cq>,
    /// Where its receives complete.
    pub receive_cq: &'a Arc<Cq>,
    /// Where its doorbell is.
    pub page: &'a Arc<DoorbellPage>,
    /// The size of the send ring: a power of two, or zero.
    pub send_blocks: usize,
    /// The size of the receive ring: a power of two, or zero.
    pub receive_entries: usize,
    /// The size of a receive WQE in bytes: a power of two, from 16.
    pub receive_stride: usize,
    /// Comes back in each completion. It has 24 bits.
    pub user_index: u32,
    /// Receives its events.
    pub listener: Listener,
}

/// What the driver remembers between changes.
#[derive(Default)]
struct Remembered {
    /// The card may have failed it since.
    state: QpState,
    rights: Rights,
    reads_answered: u8,
}

/// A queue pair.
pub struct Qp {
    _subscription: Subscription,
    object: Object,
    remembered: Mutex<Remembered>,
    transport: Transport,
    by_handle: bool,
}

pub(super) fn log2(what: &'static str, value: usize, limit: usize) -> Result<u8, Error> {
    at_most(what, value, limit)?;
    match value {
        0 => Ok(0),
        _ if value.is_power_of_two() => Ok(value.ilog2().to_le_bytes()[0]),
        _ => Err(Error::Invalid { what, value }),
    }
}

fn log2_rounded_up(count: u8) -> u8 {
    usize::from(count).next_power_of_two().ilog2().to_le_bytes()[0]
}

impl<'a> QpConfig<'a> {
    /// A reliable connected queue pair with no rings, which completes on `cq`.
    pub fn new(cq: &'a Arc<Cq>, page: &'a Arc<DoorbellPage>, listener: Listener) -> Self {
        Self {
            transport: Transport::Rc,
            srq: None,
            blocks_own_multicast: false,
            scatter: Scatter::default(),
            send_cq: cq,
            receive_cq: cq,
            page,
            send_blocks: 0,
            receive_entries: 0,
            receive_stride: 0,
            user_index: 0,
            listener,
        }
    }

    fn context(&self, firmware: &Firmware, pd: Pdn) -> Result<QpContext, Error> {
        let (caps, receives) = (&firmware.caps, self.receive_entries != 0);
        let service = self.transport.service(caps)?;
        let shared = self.srq.filter(|srq| !srq.is_xrc() && !receives);
        needs(
            shared.is_some() == self.srq.is_some(),
            "this shared receive queue on this queue pair",
        )?;
        needs(!self.blocks_own_multicast || caps.block_lb_mc(), "blocking its own multicast")?;
        let receive_kind = match shared {
            Some(_) => ReceiveKind::SHARED,
            None if receives => ReceiveKind::OWN,
            None => ReceiveKind::NONE,
        };
        let largest = 1 << caps.log_max_qp_sz();
        let stride = if receives { self.receive_stride } else { SEGMENT };
        let what = "the size of a receive WQE";
        let log_stride = log2(what, stride, caps.max_wqe_sz_rq().into())?.checked_sub(4);
        at_most("the user index", self.user_index as usize, 0xff_ffff)?;
        Ok(QpContext::new()
            .with_service(service)
            .with_migration_state(MIGRATED)
            .with_pd(pd)
            .with_send_cq(self.send_cq.number())
            .with_receive_cq(self.receive_cq.number())
            .with_uar_page(self.page.number())
            .with_user_index(self.user_index)
            .with_no_send_queue(self.send_blocks == 0)
            .with_log_send_size(log2("the size of a send ring", self.send_blocks, largest)?)
            .with_receive_kind(receive_kind)
            .with_srq(shared.map_or(0, |srq| srq.number()))
            .with_scatter_receives(self.scatter.receives)
            .with_scatter_replies(self.scatter.replies << 4 | self.scatter.replies)
            .with_blocks_own_multicast(self.blocks_own_multicast)
            .with_log_receive_size(log2(
                "the size of a receive ring",
                self.receive_entries,
                largest,
            )?)
            .with_log_receive_stride(log_stride.ok_or(Error::Invalid { what, value: stride })?))
    }
}

impl Qp {
    /// Makes a queue pair whose rings a library fills. It cannot name pages.
    pub fn new(pd: &Arc<Pd>, config: QpConfig<'_>, memory: QueueMemory) -> Result<Self, Error> {
        let firmware = &pd.device.firmware;
        let context = config.context(firmware, pd.number())?;
        Self::create(firmware, context, config, memory, Some(Box::new(pd.clone())))
    }

    /// Makes a queue pair in memory of the driver's, with the rings to fill it through. It can carry
    /// fast registrations.
    pub fn with_rings(
        pd: &Arc<Pd>,
        config: QpConfig<'_>,
    ) -> Result<(Self, SendRing, ReceiveRing), Error> {
        let firmware = &pd.device.firmware;
        let context = config.context(firmware, pd.number())?;
        Self::driver_owned(firmware, context, config, Some(Box::new(pd.clone())))
    }

    /// Makes the receiving end of an XRC connection, which has no queues of its own.
    pub fn xrc_target(xrcd: &Arc<Xrcd>, listener: Listener) -> Result<Self, Error> {
        let (pd, cq, page) = &xrcd.filler;
        let (firmware, config) = (&pd.device.firmware, QpConfig::new(cq, page, listener));
        let config = QpConfig { transport: Transport::XrcTarget, ..config };
        let context = config.context(firmware, pd.number())?.with_xrcd(xrcd.number());
        Self::create(
            firmware,
            context,
            config,
            QueueMemory::allocate(0).0,
            Some(Box::new(xrcd.clone())),
        )
    }

    pub(crate) fn for_umr(
        firmware: &Arc<Firmware>,
        pd: Pdn,
        page: &Arc<DoorbellPage>,
        cq: &Arc<Cq>,
        log_blocks: u8,
        listener: Listener,
    ) -> Result<(Self, SendRing), Error> {
        let config = QpConfig { send_blocks: 1 << log_blocks, ..QpConfig::new(cq, page, listener) };
        let context = config.context(firmware, pd)?.with_service(Service::REG_UMR);
        Self::driver_owned(firmware, context, config, None).map(|(qp, ring, _)| (qp, ring))
    }

    fn driver_owned(
        firmware: &Arc<Firmware>,
        context: QpContext,
        config: QpConfig<'_>,
        parent: Keep,
    ) -> Result<(Self, SendRing, ReceiveRing), Error> {
        let (receive, send) = (context.receive_ring_bytes(), context.send_ring_bytes());
        let (memory, view) = QueueMemory::allocate(receive + send);
        let qp =
            Self::create(firmware, context.with_fast_registration(true), config, memory, parent)?;
        let send_ring = SendRing::new(view.part(receive, send), qp.number());
        Ok((qp, send_ring, ReceiveRing::new(view.part(0, receive), context.receive_stride())))
    }

    fn create(
        firmware: &Arc<Firmware>,
        context: QpContext,
        config: QpConfig<'_>,
        memory: QueueMemory,
        parent: Keep,
    ) -> Result<Self, Error> {
        let placement = memory.place(
            firmware,
            context.pd(),
            context.receive_ring_bytes() + context.send_ring_bytes(),
        )?;
        let context =
            context.with_page_offset(placement.page_offset).with_record_address(placement.record);
        let request = QpIn::new().with_command(Command::CREATE_QP).with_context(context);
        let keep = (
            placement.keep,
            config.send_cq.clone(),
            config.receive_cq.clone(),
            config.page.clone(),
            config.srq.cloned(),
            parent,
        );
        let mailbox = [request.as_bytes(), &placement.pages].concat();
        let object = firmware.create(&mailbox, Command::DESTROY_QP, Some(Box::new(keep)))?;
        let subscription =
            firmware.events.subscribe(Subject::Qp(Qpn(object.number)), config.listener);
        Ok(Self {
            _subscription: subscription,
            object,
            remembered: Mutex::default(),
            transport: config.transport,
            by_handle: placement.by_handle,
        })
    }

    /// Its number.
    #[inline]
    pub fn number(&self) -> Qpn {
        Qpn(self.object.number)
    }

    /// Its kind.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// Has a datagram queue pair receive what is sent to the multicast group `gid`.
    pub fn attach(&self, gid: [u8; 16]) -> Result<(), Error> {
        self.on_group(Command::ATTACH_TO_MCG, gid)
    }

    /// Undoes [`Self::attach`].
    pub fn detach(&self, gid: [u8; 16]) -> Result<(), Error> {
        self.on_group(Command::DETACH_FROM_MCG, gid)
    }

    fn on_group(&self, command: Command, gid: [u8; 16]) -> Result<(), Error> {
        let request = GroupIn::new().with_command(command).with_qpn(self.number()).with_gid(gid);
        self.object.firmware.call::<ObjectOut>(&request).map(drop)
    }

    pub(crate) fn is_pinned_by_handle(&self) -> bool {
        self.by_handle
    }

    fn remembered(&self) -> MutexGuard<'_, Remembered> {
        self.remembered.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes its state, its settings or both.
    pub fn modify(&self, attributes: &Attributes) -> Result<(), Error> {
        let (caps, mut remembered) = (&self.object.firmware.caps, self.remembered());
        let pick = |mask, new, old| if attributes.has(mask) { new } else { old };
        let from = pick(Mask::CUR_STATE, attributes.current_state, remembered.state);
        let to = pick(Mask::STATE, attributes.state, from);
        let command = from.command_to(to).ok_or(Error::Transition { from, to })?;
        attributes.check(self.transport, from, to, caps)?;
        let is_withheld = to == QpState::DRAINED && self.object.firmware.host.unprivileged();
        needs(!is_withheld, "draining a send queue from a user process")?;

        let mut next = Remembered { state: to, ..*remembered };
        if attributes.has(Mask::ACCESS_FLAGS) {
            next.rights = attributes.rights;
        }
        if attributes.has(Mask::MAX_DEST_RD_ATOMIC) {
            next.reads_answered = attributes.reads_answered;
        }
        let context = context_for(attributes, &next).with_log_max_message(caps.log_max_msg());
        let context = match self.transport {
            Transport::Ud | Transport::Management => {
                context.with_mtu(LARGEST_MTU).with_log_max_message(MTU.ilog2().to_le_bytes()[0])
            }
            _ => context,
        };
        let reports_drain = attributes.has(Mask::EN_SQD_ASYNC_NOTIFY) && attributes.reports_drain;
        let request = QpIn::new()
            .with_op_mod(reports_drain.into())
            .with_optional(optional_fields(attributes));
        self.change(command, request.with_context(context))?;
        *remembered = if to == QpState::RESET { Remembered::default() } else { next };
        Ok(())
    }

    fn change(&self, command: Command, request: QpIn) -> Result<(), Error> {
        self.object
            .firmware
            .call::<ObjectOut>(&request.with_command(command).with_qpn(self.number()))
            .map(drop)
    }

    /// Its state and settings, as the card has them.
    pub fn query(&self) -> Result<Attributes, Error> {
        let mut remembered = self.remembered();
        let query = ObjectIn::new().with_command(Command::QUERY_QP).with_number(self.object.number);
        let context = self.object.firmware.call::<QueryQpOut>(&query)?.context();
        let draining = context.state() == QpState::DRAINING;
        remembered.state = if draining { QpState::DRAINED } else { context.state() };
        let (path, rights) = (context.path(), context.remote_rights());
        Ok(Attributes {
            mask: Mask::all(),
            state: remembered.state,
            current_state: remembered.state,
            draining,
            reports_drain: false,
            qkey: context.qkey(),
            rights,
            pkey_index: path.pkey_index(),
            port: path.port(),
            path,
            mtu: context.mtu(),
            remote_qpn: context.remote_qpn(),
            send_psn: context.send_psn(),
            receive_psn: context.receive_psn(),
            reads_sent: 1 << context.log_reads_sent(),
            reads_answered: 1 << context.log_reads_answered(),
            timeout: path.ack_timeout(),
            retry_count: context.retry_count(),
            rnr_retry: context.rnr_retry(),
            min_rnr_timer: context.min_rnr_timer(),
            migration_armed: false,
        })
    }

    /// On return the UMR queue pair runs none of what it was given.
    pub(crate) fn reset_umr(&self) -> Result<(), Error> {
        self.change(Command::TO_RESET_QP, QpIn::new())
    }

    /// Takes the UMR queue pair from reset to ready. It has no peer, and so no settings.
    pub(crate) fn restart_umr(&self) -> Result<(), Error> {
        let context = QpContext::new().with_path(AddressPath::new().with_port(1));
        let steps = [Command::RST2INIT_QP, Command::INIT2RTR_QP, Command::RTR2RTS_QP];
        steps
            .into_iter()
            .try_for_each(|command| self.change(command, QpIn::new().with_context(context)))
    }
}

/// Holds every attribute. The command and its optional mask say which of them the card takes.
fn context_for(attributes: &Attributes, next: &Remembered) -> QpContext {
    // With no room for reads the card must not accept any.
    let rights =
        if next.reads_answered == 0 { next.rights & Rights::REMOTE_WRITE } else { next.rights };
    let path = if attributes.has(Mask::AV) {
        attributes.path
    } else {
        AddressPath::new().with_port(attributes.port)
    };
    QpContext::new()
        .with_path(path.with_pkey_index(attributes.pkey_index).with_ack_timeout(attributes.timeout))
        .with_remote_rights(rights)
        .with_qkey(attributes.qkey)
        .with_mtu(attributes.mtu)
        .with_remote_qpn(attributes.remote_qpn)
        .with_send_psn(attributes.send_psn)
        .with_receive_psn(attributes.receive_psn)
        .with_log_reads_sent(log2_rounded_up(attributes.reads_sent))
        .with_log_reads_answered(log2_rounded_up(attributes.reads_answered))
        .with_retry_count(attributes.retry_count)
        .with_rnr_retry(attributes.rnr_retry)
        .with_min_rnr_timer(attributes.min_rnr_timer)
}

fn optional_fields(attributes: &Attributes) -> Optional {
    let rights = Optional::REMOTE_READ | Optional::REMOTE_WRITE | Optional::REMOTE_ATOMIC;
    let fields = [
        (Mask::ACCESS_FLAGS | Mask::MAX_DEST_RD_ATOMIC, rights),
        (Mask::PKEY_INDEX, Optional::PKEY_INDEX),
        (Mask::PORT, Optional::PORT),
        (Mask::QKEY, Optional::QKEY),
        (Mask::AV, Optional::PATH),
        (Mask::TIMEOUT, Optional::ACK_TIMEOUT),
        (Mask::RETRY_CNT, Optional::RETRY_COUNT),
        (Mask::RNR_RETRY, Optional::RNR_RETRY),
        (Mask::MAX_QP_RD_ATOMIC, Optional::READS_SENT),
        (Mask::MAX_DEST_RD_ATOMIC, Optional::READS_ANSWERED),
        (Mask::MIN_RNR_TIMER, Optional::MIN_RNR_TIMER),
    ];
    fields.into_iter().filter(|&(mask, _)| attributes.has(mask)).map(|(_, field)| field).collect()
}
