//! Shared receive queues, and the XRC domains that gather them.

use std::sync::Arc;

use umlx5_hw::command::{ArmSrqIn, Command, ObjectIn, ObjectOut, SrqBox};
use umlx5_hw::srq::SrqContext;
use zerocopy::IntoBytes;

use super::qp::log2;
use super::{Cq, QueueMemory, SharedRing};
use crate::error::{at_most, needs};
use crate::events::{Subject, Subscription};
use crate::firmware::Object;
use crate::{Device, DoorbellPage, Error, Listener, Pd};

/// An XRC domain. A target queue pair in it delivers to any of its shared receive queues.
pub struct Xrcd {
    _object: Option<Object>,
    number: u32,
    /// A target queue pair has no use for these, but its context must name some.
    pub(super) filler: (Arc<Pd>, Arc<Cq>, Arc<DoorbellPage>),
}

impl Xrcd {
    /// Allocates a domain for this open device alone.
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>, Error> {
        needs(device.caps().xrc(), "XRC")?;
        let object = device.firmware.allocate(Command::ALLOC_XRCD, Command::DEALLOC_XRCD)?;
        Self::around(device, object.number, Some(object))
    }

    /// The domain that every user of the card gets who gives the same low 23 bits of `name`.
    pub fn named(device: &Arc<Device>, name: u32) -> Result<Arc<Self>, Error> {
        const NAMED: u32 = 1 << 23;
        needs(device.caps().xrc(), "XRC")?;
        Self::around(device, NAMED | (name % NAMED), None)
    }

    fn around(
        device: &Arc<Device>,
        number: u32,
        object: Option<Object>,
    ) -> Result<Arc<Self>, Error> {
        let (pd, page) = (Pd::new(device)?, DoorbellPage::new(device)?);
        let (cq, _) = Cq::driver_owned(&device.firmware, pd.number(), &page, 1, None)?;
        Ok(Arc::new(Self { _object: object, number, filler: (pd, cq, page) }))
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        self.number
    }
}

/// The shape of a shared receive queue.
pub struct SrqConfig<'a> {
    /// At least this many WQEs. The ring has the next power of two, of which one stays unused.
    pub entries: usize,
    /// At least this many pieces in each.
    pub pieces: usize,
    /// Its XRC domain, the CQ that it completes on, and the index that comes back in each completion.
    pub xrc: Option<(&'a Arc<Xrcd>, &'a Arc<Cq>, u32)>,
    /// Receives its events.
    pub listener: Listener,
}

/// A shared receive queue.
pub struct Srq {
    _subscription: Subscription,
    object: Object,
    context: SrqContext,
}

impl SrqConfig<'_> {
    fn context(&self, pd: &Pd) -> Result<SrqContext, Error> {
        let caps = pd.device.caps();
        let (largest, widest) = (
            1 << caps.log_max_srq_sz(),
            usize::from(caps.max_wqe_sz_rq()) / umlx5_hw::wqe::SEGMENT,
        );
        at_most("the size of a shared receive queue", self.entries, largest - 1)?;
        at_most("the pieces of a shared receive WQE", self.pieces, widest - 1)?;
        let log = |count: usize| log2("a size", (count + 1).next_power_of_two(), largest);
        let context = SrqContext::new().with_pd(pd.number());
        let context =
            context.with_log_size(log(self.entries)?).with_log_stride(log(self.pieces.max(1))?);
        Ok(self.xrc.map_or(context, |(xrcd, cq, user_index)| {
            context.with_xrcd(xrcd.number).with_cq(cq.number()).with_user_index(user_index)
        }))
    }
}

impl Srq {
    /// Makes a queue whose ring a library fills.
    pub fn new(
        pd: &Arc<Pd>,
        config: SrqConfig<'_>,
        memory: QueueMemory,
    ) -> Result<Arc<Self>, Error> {
        let (firmware, context) = (&pd.device.firmware, config.context(pd)?);
        let placement = memory.place(firmware, pd.number(), context.ring_bytes())?;
        let context =
            context.with_page_offset(placement.page_offset).with_record_address(placement.record);
        let (create, destroy) = match config.xrc {
            Some(_) => (Command::CREATE_XRC_SRQ, Command::DESTROY_XRC_SRQ),
            None => (Command::CREATE_SRQ, Command::DESTROY_SRQ),
        };
        let request = SrqBox::new().with_command(create).with_context(context);
        let keep = (
            placement.keep,
            pd.clone(),
            config.xrc.map(|(xrcd, cq, _)| (xrcd.clone(), cq.clone())),
        );
        let object = firmware.create(
            &[request.as_bytes(), &placement.pages].concat(),
            destroy,
            Some(Box::new(keep)),
        )?;
        let subscription = firmware.events.subscribe(Subject::Srq(object.number), config.listener);
        Ok(Arc::new(Self { _subscription: subscription, object, context }))
    }

    /// Makes a queue in memory of the driver's, with the ring to fill it through.
    pub fn with_ring(
        pd: &Arc<Pd>,
        config: SrqConfig<'_>,
    ) -> Result<(Arc<Self>, SharedRing), Error> {
        let context = config.context(pd)?;
        let (memory, view) = QueueMemory::allocate(context.ring_bytes());
        Ok((
            Self::new(pd, config, memory)?,
            SharedRing::new(view, context.stride(), 1 << context.log_size()),
        ))
    }

    /// Its number, by which XRC requests name it.
    pub fn number(&self) -> u32 {
        self.object.number
    }

    /// How many WQEs it holds.
    pub fn entries(&self) -> usize {
        (1 << self.context.log_size()) - 1
    }

    /// How many pieces each holds.
    pub fn pieces(&self) -> usize {
        (1 << self.context.log_stride()) - 1
    }

    pub(super) fn is_xrc(&self) -> bool {
        self.context.xrcd() != 0
    }

    /// Asks for one event, once a message leaves it with fewer than `limit` WQEs.
    pub fn arm(&self, limit: usize) -> Result<(), Error> {
        at_most("the limit of a shared receive queue", limit, self.entries())?;
        let command = if self.is_xrc() { Command::ARM_XRC_SRQ } else { Command::ARM_RQ };
        let request =
            ArmSrqIn::new().with_command(command).with_op_mod(1).with_number(self.number());
        self.object
            .firmware
            .call::<ObjectOut>(&request.with_limit(limit.try_into().unwrap_or(0)))
            .map(drop)
    }

    /// Destroys it. After an error the card may still use the memory that was posted to it.
    pub fn destroy(self) -> Result<(), Error> {
        let Self { _subscription: subscription, mut object, .. } = self;
        drop(subscription);
        object.destroy()
    }

    /// The limit that it is armed with, or zero.
    pub fn limit(&self) -> Result<usize, Error> {
        let command = if self.is_xrc() { Command::QUERY_XRC_SRQ } else { Command::QUERY_SRQ };
        let query = ObjectIn::new().with_command(command).with_number(self.number());
        Ok(self.object.firmware.call::<SrqBox>(&query)?.context().limit().into())
    }
}
