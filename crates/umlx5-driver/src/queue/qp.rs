//! Queue pairs.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use umlx5_hw::command::{Command, ObjectIn, ObjectOut, QpIn, QueryQpOut};
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{AddressPath, Optional, QpContext, QpState, ReceiveKind, Service};
use umlx5_hw::wqe::SEGMENT;
use umlx5_hw::{Pdn, Qpn};
use zerocopy::IntoBytes;

use super::{Attributes, Cq, Mask, QueueMemory, ReceiveRing, SendRing};
use crate::error::at_most;
use crate::events::{Subject, Subscription};
use crate::firmware::{Firmware, Keep, Object};
use crate::{DoorbellPage, Error, Listener, Pd};

const MIGRATED: u8 = 3;

/// The shape of a reliable connected queue pair.
pub struct QpConfig<'a> {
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
    by_handle: bool,
}

fn log2(what: &'static str, value: usize, limit: usize) -> Result<u8, Error> {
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

impl QpConfig<'_> {
    fn context(&self, firmware: &Firmware, pd: Pdn, service: Service) -> Result<QpContext, Error> {
        let (caps, receives) = (&firmware.caps, self.receive_entries != 0);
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
            .with_receive_kind(if receives { ReceiveKind::OWN } else { ReceiveKind::NONE })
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
        let context = config.context(firmware, pd.number(), Service::RC)?;
        Self::create(firmware, context, config, memory, Some(Box::new(pd.clone())))
    }

    /// Makes a queue pair in memory of the driver's, with the rings to fill it through. It can carry
    /// fast registrations.
    pub fn with_rings(
        pd: &Arc<Pd>,
        config: QpConfig<'_>,
    ) -> Result<(Self, SendRing, ReceiveRing), Error> {
        let firmware = &pd.device.firmware;
        let context = config.context(firmware, pd.number(), Service::RC)?;
        Self::driver_owned(firmware, context, config, Some(Box::new(pd.clone())))
    }

    pub(crate) fn for_umr(
        firmware: &Arc<Firmware>,
        pd: Pdn,
        page: &Arc<DoorbellPage>,
        cq: &Arc<Cq>,
        log_blocks: u8,
        listener: Listener,
    ) -> Result<(Self, SendRing), Error> {
        let config = QpConfig {
            send_cq: cq,
            receive_cq: cq,
            page,
            send_blocks: 1 << log_blocks,
            receive_entries: 0,
            receive_stride: 0,
            user_index: 0,
            listener,
        };
        let context = config.context(firmware, pd, Service::REG_UMR)?;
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
            by_handle: placement.by_handle,
        })
    }

    /// Its number.
    #[inline]
    pub fn number(&self) -> Qpn {
        Qpn(self.object.number)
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
        attributes.check(from, to, caps)?;

        let mut next = Remembered { state: to, ..*remembered };
        if attributes.has(Mask::ACCESS_FLAGS) {
            next.rights = attributes.rights;
        }
        if attributes.has(Mask::MAX_DEST_RD_ATOMIC) {
            next.reads_answered = attributes.reads_answered;
        }
        let context = context_for(attributes, &next).with_log_max_message(caps.log_max_msg());
        self.change(command, optional_fields(attributes), context)?;
        *remembered = if to == QpState::RESET { Remembered::default() } else { next };
        Ok(())
    }

    fn change(
        &self,
        command: Command,
        optional: Optional,
        context: QpContext,
    ) -> Result<(), Error> {
        let request = QpIn::new().with_command(command).with_qpn(self.number());
        self.object
            .firmware
            .call::<ObjectOut>(&request.with_optional(optional).with_context(context))
            .map(drop)
    }

    /// Its state and settings, as the card has them.
    pub fn query(&self) -> Result<Attributes, Error> {
        let mut remembered = self.remembered();
        let query = ObjectIn::new().with_command(Command::QUERY_QP).with_number(self.object.number);
        let context = self.object.firmware.call::<QueryQpOut>(&query)?.context();
        remembered.state = context.state();
        let mut rights = Rights::empty();
        rights.set(Rights::REMOTE_READ, context.remote_read());
        rights.set(Rights::REMOTE_WRITE, context.remote_write());
        rights.set(Rights::ATOMIC, context.remote_atomic());
        let path = context.path();
        Ok(Attributes {
            mask: Mask::all(),
            state: context.state(),
            current_state: context.state(),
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
        self.change(Command::TO_RESET_QP, Optional::empty(), QpContext::new())
    }

    /// Takes the UMR queue pair from reset to ready. It has no peer, and so no settings.
    pub(crate) fn restart_umr(&self) -> Result<(), Error> {
        let context = QpContext::new().with_path(AddressPath::new().with_port(1));
        let steps = [Command::RST2INIT_QP, Command::INIT2RTR_QP, Command::RTR2RTS_QP];
        steps.into_iter().try_for_each(|command| self.change(command, Optional::empty(), context))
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
        .with_remote_read(rights.contains(Rights::REMOTE_READ))
        .with_remote_write(rights.contains(Rights::REMOTE_WRITE))
        .with_remote_atomic(rights.contains(Rights::ATOMIC))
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
        (Mask::MIN_RNR_TIMER, Optional::MIN_RNR_TIMER),
    ];
    fields.into_iter().filter(|&(mask, _)| attributes.has(mask)).map(|(_, field)| field).collect()
}
