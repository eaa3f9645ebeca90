//! Completion queues.

use std::sync::Arc;

use umlx5_hw::command::{Command, CreateCqIn};
use umlx5_hw::cq::{CqContext, Cqe};
use umlx5_hw::{Cqn, Pdn};
use zerocopy::IntoBytes;

use super::{CqRing, QueueMemory};
use crate::error::{at_most, needs};
use crate::events::{Subject, Subscription};
use crate::firmware::{Firmware, Object};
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
}

/// A completion queue.
pub struct Cq {
    _subscription: Option<Subscription>,
    object: Object,
    entries: usize,
}

impl CqConfig {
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

    pub(crate) fn driver_owned(
        firmware: &Arc<Firmware>,
        pd: Pdn,
        page: &Arc<DoorbellPage>,
        entries: usize,
        listener: Option<Listener>,
    ) -> Result<(Arc<Self>, CqRing), Error> {
        let config = CqConfig { entries, entry_size: size_of::<Cqe>(), ignore_overrun: false };
        let log_entries = config.log_entries(firmware)?;
        let (memory, view) = QueueMemory::allocate(config.entry_size << log_entries);
        let ring = CqRing::new(view, log_entries);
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
        let log_entries = config.log_entries(firmware)?;
        needs(!config.ignore_overrun || firmware.caps.cq_oi(), "ignoring overruns")?;
        let wide = match config.entry_size {
            64 => false,
            128 => true,
            value => return Err(Error::Invalid { what: "the size of a completion", value }),
        };
        let placement = memory.place(firmware, pd, config.entry_size << log_entries)?;
        let context = CqContext::new()
            .with_log_size(log_entries)
            .with_entry_size(wide.into())
            .with_ignore_overrun(config.ignore_overrun)
            .with_uar_page(page.number())
            .with_page_offset(placement.page_offset)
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
        Ok(Arc::new(Self { _subscription: subscription, object, entries: 1 << log_entries }))
    }

    /// Its number.
    #[inline]
    pub fn number(&self) -> Cqn {
        Cqn(self.object.number)
    }

    /// The size of its ring.
    pub fn entries(&self) -> usize {
        self.entries
    }
}
