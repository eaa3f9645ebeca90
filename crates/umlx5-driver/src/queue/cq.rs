//! Completion queues.

use std::sync::{Arc, Mutex, PoisonError};

use umlx5_hw::command::{Command, CreateCqIn, ModifyCqIn, ObjectOut};
use umlx5_hw::cq::{CqContext, Cqe};
use umlx5_hw::{Cqn, Pdn};
use zerocopy::IntoBytes;

use super::memory::Placement;
use super::{CqRing, QueueMemory};
use crate::error::{at_most, needs};
use crate::events::{Subject, Subscription};
use crate::firmware::{Firmware, Keep, Object};
use crate::{Device, DoorbellPage, Error, Listener};

/// The shape of a CQ.
#[derive(Clone, Copy, Debug)]
pub struct CqConfig {
    /// At least this many entries. The ring has the next power of two.
    pub entries: usize,
    /// 64 or 128.
    pub entry_size: usize,
    /// A full queue is written over instead of failing.
    pub ignore_overrun: bool,
    /// Completions must say when they were written.
    pub timestamps: bool,
}

/// A completion queue.
pub struct Cq {
    _subscription: Option<Subscription>,
    object: Object,
    /// The size of its ring, and what keeps a ring that it was resized to.
    ring: Mutex<(usize, Keep)>,
    pd: Pdn,
}

impl CqConfig {
    fn plain(entries: usize) -> Self {
        Self { entries, entry_size: size_of::<Cqe>(), ignore_overrun: false, timestamps: false }
    }

    fn allocate(&self, firmware: &Firmware) -> Result<(QueueMemory, CqRing), Error> {
        let log_entries = self.log_entries(firmware)?;
        let (memory, view) = QueueMemory::allocate(self.entry_size << log_entries);
        Ok((memory, CqRing::new(view, log_entries)))
    }

    /// The part of a context that describes the ring, which is then pinned.
    fn place(
        &self,
        firmware: &Firmware,
        pd: Pdn,
        memory: QueueMemory,
    ) -> Result<(CqContext, Placement), Error> {
        let log_entries = self.log_entries(firmware)?;
        let wide = match self.entry_size {
            64 => false,
            128 => true,
            value => return Err(Error::Invalid { what: "the size of a completion", value }),
        };
        let placement = memory.place(firmware, pd, self.entry_size << log_entries)?;
        let context = CqContext::new().with_log_size(log_entries).with_entry_size(wide.into());
        Ok((context.with_page_offset(placement.page_offset), placement))
    }

    fn log_entries(&self, firmware: &Firmware) -> Result<u8, Error> {
        at_most(
            "the size of a completion queue",
            self.entries,
            1 << firmware.caps.log_max_cq_sz(),
        )?;
        Ok(self.entries.next_power_of_two().ilog2().to_le_bytes()[0])
    }
}

impl Cq {
    /// The longest period of moderation, in microseconds.
    pub const MAX_PERIOD: u16 = 0xfff;

    /// Makes a CQ in `memory`, whose entries software has marked invalid.
    pub fn new(
        device: &Device,
        config: CqConfig,
        memory: QueueMemory,
        page: &Arc<DoorbellPage>,
        listener: Listener,
    ) -> Result<Arc<Self>, Error> {
        Self::create(&device.firmware, device.umr.pd(), config, memory, page, Some(listener))
    }

    /// Makes a CQ in memory of the driver's, with the ring to read it through.
    pub fn with_ring(
        device: &Device,
        entries: usize,
        page: &Arc<DoorbellPage>,
        listener: Listener,
    ) -> Result<(Arc<Self>, CqRing), Error> {
        Self::driver_owned(&device.firmware, device.umr.pd(), page, entries, Some(listener))
    }

    /// As [`Self::with_ring`], for completions that say when they were written.
    pub fn with_timed_ring(
        device: &Device,
        entries: usize,
        page: &Arc<DoorbellPage>,
        listener: Listener,
    ) -> Result<(Arc<Self>, CqRing), Error> {
        let config = CqConfig { timestamps: true, ..CqConfig::plain(entries) };
        let (memory, ring) = config.allocate(&device.firmware)?;
        Ok((Self::new(device, config, memory, page, listener)?, ring))
    }

    pub(crate) fn driver_owned(
        firmware: &Arc<Firmware>,
        pd: Pdn,
        page: &Arc<DoorbellPage>,
        entries: usize,
        listener: Option<Listener>,
    ) -> Result<(Arc<Self>, CqRing), Error> {
        let config = CqConfig::plain(entries);
        let (memory, ring) = config.allocate(firmware)?;
        Ok((Self::create(firmware, pd, config, memory, page, listener)?, ring))
    }

    fn create(
        firmware: &Arc<Firmware>,
        pd: Pdn,
        config: CqConfig,
        memory: QueueMemory,
        page: &Arc<DoorbellPage>,
        listener: Option<Listener>,
    ) -> Result<Arc<Self>, Error> {
        needs(!config.ignore_overrun || firmware.caps.cq_oi(), "ignoring overruns")?;
        let (context, placement) = config.place(firmware, pd, memory)?;
        let context = context
            .with_ignore_overrun(config.ignore_overrun)
            .with_timestamps(config.timestamps && firmware.host.timestamps_on_request())
            .with_uar_page(page.number())
            .with_record_address(placement.record);
        let request = CreateCqIn::new().with_command(Command::CREATE_CQ).with_context(context);
        let mailbox = [request.as_bytes(), &placement.pages].concat();
        let object = firmware.create(
            &mailbox,
            Command::DESTROY_CQ,
            Some(Box::new((placement.keep, page.clone()))),
        )?;
        let subject = Subject::Cq(Cqn(object.number));
        let subscription = listener.map(|listener| firmware.events.subscribe(subject, listener));
        let ring = Mutex::new((1 << context.log_size(), None));
        Ok(Arc::new(Self { _subscription: subscription, object, ring, pd }))
    }

    /// Moves the CQ to the ring in `memory`, whose record stays the one that it has. The card ends the
    /// old ring with an entry that says so, and software copies over those that it has not read.
    pub fn resize(&self, config: CqConfig, memory: QueueMemory) -> Result<(), Error> {
        let (firmware, mut ring) =
            (&self.object.firmware, self.ring.lock().unwrap_or_else(PoisonError::into_inner));
        needs(firmware.caps.cq_resize(), "resizing completion queues")?;
        let (context, placement) = config.place(firmware, self.pd, memory)?;
        let request = self.modification(ModifyCqIn::RING, context).with_resize(true);
        firmware.adopt(&[request.as_bytes(), &placement.pages].concat())?;
        *ring = (1 << context.log_size(), Some(Box::new(placement.keep)));
        Ok(())
    }

    /// Resizes a CQ that was made with `ring`, keeping its unread entries. While this runs, one entry
    /// of each ring is not available to completions.
    pub fn resize_ring(&self, ring: &mut CqRing, entries: usize) -> Result<(), Error> {
        let config = CqConfig::plain(entries);
        let (memory, next) = config.allocate(&self.object.firmware)?;
        self.resize(config, memory).map(|()| ring.move_to(next))
    }

    /// Holds each event back for `period` microseconds or `count` completions. Zero switches that off.
    pub fn moderate(&self, count: u16, period: u16) -> Result<(), Error> {
        needs(self.object.firmware.caps.cq_moderation(), "moderating events")?;
        at_most("the period of moderation", period, Self::MAX_PERIOD.into())?;
        let context = CqContext::new().with_period(period).with_max_count(count);
        self.object
            .firmware
            .call::<ObjectOut>(&self.modification(ModifyCqIn::MODERATION, context))
            .map(drop)
    }

    fn modification(&self, fields: u32, context: CqContext) -> ModifyCqIn {
        let request = ModifyCqIn::new().with_command(Command::MODIFY_CQ).with_cqn(self.number());
        request.with_fields(fields).with_context(context)
    }

    /// Its number.
    #[inline]
    pub fn number(&self) -> Cqn {
        Cqn(self.object.number)
    }

    /// The size of its ring.
    pub fn entries(&self) -> usize {
        self.ring.lock().unwrap_or_else(PoisonError::into_inner).0
    }
}
