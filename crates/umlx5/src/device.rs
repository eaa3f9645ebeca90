//! An open device.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use umlx5_cm::Manager;
use umlx5_driver::{self as driver, DoorbellPage};

use crate::cache::{BucketReport, Tuning};
use crate::events::Herald;
use crate::queue::PORT;
use crate::soft::Sharer;
use crate::{CompletionQueue, DeviceOptions, Domain, Result, lock};

/// An open card and its driver. Clones are the same device.
#[derive(Clone)]
pub struct Device {
    /// Started by the first call that needs it.
    manager: Arc<Mutex<Option<Manager>>>,
    pub(crate) page: Arc<DoorbellPage>,
    pub(crate) driver: Arc<driver::Device>,
    pub(crate) sharer: Sharer,
    pub(crate) herald: Arc<Herald>,
}

/// What a device can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// [`Op::fetch_add`](crate::Op::fetch_add) and [`Op::compare_swap`](crate::Op::compare_swap).
    pub atomics: bool,
    /// [`RegionOptions::on_demand`](crate::RegionOptions::on_demand).
    pub on_demand: bool,
    /// [`Domain::register_implicit`].
    pub implicit_on_demand: bool,
    /// [`QueuePair::map`](crate::QueuePair::map).
    pub fast_registration: bool,
    /// [`Domain::fmr_pool`].
    pub fmr: bool,
    /// [`Domain::window`].
    pub windows: bool,
    /// [`Transport::Unreliable`](crate::Transport::Unreliable).
    pub unreliable: bool,
    /// [`Transport::Datagram`](crate::Transport::Datagram).
    pub datagrams: bool,
    /// [`Transport::Xrc`](crate::Transport::Xrc) and [`Device::xrc_domain`].
    pub xrc: bool,
    /// [`Device::timed_completion_queue`].
    pub timestamps: bool,
    /// The bytes that [`Domain::device_memory`] has to give.
    pub device_memory: usize,
    /// The bytes in the longest message.
    pub max_message: usize,
    /// The entries in the largest completion queue.
    pub max_completions: usize,
    /// The receives in the largest shared receive queue.
    pub max_shared_receives: usize,
    /// How many queue pairs there can be.
    pub max_queue_pairs: usize,
    /// How many keys there can be, of all kinds.
    pub max_keys: usize,
    /// How many multicast groups its queue pairs can be in.
    pub max_groups: usize,
}

/// Which card a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hardware {
    /// The node's globally unique identifier.
    pub guid: u64,
    /// The model, as its PCI device ID.
    pub pci_device: u16,
    /// The firmware's major, minor and patch numbers.
    pub firmware: [u16; 3],
}

/// A device's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Whether it carries traffic.
    pub active: bool,
    /// Its local identifier, or zero on a link that has none.
    pub lid: u16,
    /// Its global identifier.
    pub gid: [u8; 16],
    /// The bytes in the largest packet, and so in the largest datagram.
    pub mtu: usize,
}

/// What has crossed a port, for every process that uses its card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The packets that it has sent.
    pub sent_packets: u64,
    /// The bytes of their payloads.
    pub sent_bytes: u64,
    /// The packets that it has received.
    pub received_packets: u64,
    /// The bytes of their payloads.
    pub received_bytes: u64,
    /// The packets from other hosts that were damaged or unexpected.
    pub dropped_packets: u64,
}

impl Device {
    /// Opens the default device: see [`DeviceOptions`].
    pub fn open() -> Result<Self> {
        Self::options().open()
    }

    /// Starts choosing another.
    pub fn options() -> DeviceOptions {
        DeviceOptions::default()
    }

    pub(crate) fn new(driver: Arc<driver::Device>, sharer: Sharer) -> Result<Self> {
        let herald = Arc::<Herald>::default();
        let listener = herald.clone();
        driver.on_event(Arc::new(move |event| listener.announce(event)));
        Ok(Self {
            manager: Arc::default(),
            page: DoorbellPage::new(&driver)?,
            driver,
            sharer,
            herald,
        })
    }

    pub(crate) fn manager(&self) -> Result<Manager> {
        match &mut *lock(&self.manager) {
            Some(manager) => Ok(manager.clone()),
            none => Ok(none.insert(self.sharer.connection_manager(&self.driver)?).clone()),
        }
    }

    /// What it can do.
    pub fn capabilities(&self) -> Capabilities {
        let (caps, host) = (self.driver.caps(), self.driver.host_caps());
        Capabilities {
            atomics: caps.atomic(),
            on_demand: self.driver.pages_on_demand(),
            implicit_on_demand: self.driver.pages_implicitly(),
            fast_registration: host.fast_reg(),
            fmr: host.fmr(),
            windows: !caps.umr_indirect_mkey_disabled(),
            unreliable: caps.uc(),
            datagrams: caps.ud(),
            xrc: caps.xrc(),
            timestamps: caps.device_frequency_khz() != 0,
            device_memory: host.device_memory(),
            max_message: 1 << caps.log_max_msg(),
            max_completions: 1 << caps.log_max_cq_sz(),
            max_shared_receives: (1 << caps.log_max_srq_sz()) - 1,
            max_queue_pairs: 1 << caps.log_max_qp(),
            max_keys: 1 << caps.log_max_mkey(),
            max_groups: 1 << caps.log_max_mcg(),
        }
    }

    /// Which card it is.
    pub fn hardware(&self) -> Result<Hardware> {
        let host = self.driver.host_caps();
        let (major, minor) = (host.firmware_major(), host.firmware_minor());
        Ok(Hardware {
            guid: self.driver.query_port(PORT)?.node_guid(),
            pci_device: host.pci_device_id(),
            firmware: [major.into(), minor.into(), host.firmware_patch()],
        })
    }

    /// The present state of its port.
    pub fn port(&self) -> Result<Port> {
        const ACTIVE: u8 = 4;
        let port = self.driver.query_port(PORT)?;
        let mtu = 128 << port.mtu();
        Ok(Port { active: port.state() == ACTIVE, lid: port.lid(), gid: port.gid(), mtu })
    }

    /// The counters of its port, which start with the fabric.
    pub fn traffic(&self) -> Result<Traffic> {
        self.sharer.traffic()
    }

    /// The time on the clock of its [timestamps](crate::Completion::timestamp).
    pub fn clock(&self) -> Result<Duration> {
        self.sharer.clock()
    }

    /// Makes a protection domain.
    pub fn domain(&self) -> Result<Domain> {
        Domain::new(self)
    }

    /// Makes a completion queue with at least `entries`.
    ///
    /// Each queue pair reserves an entry for all that it can have outstanding, which is 256 by
    /// default, so the queue can never overflow.
    pub fn completion_queue(&self, entries: usize) -> Result<CompletionQueue> {
        CompletionQueue::new(self, entries, false)
    }

    /// Makes one whose completions have [timestamps](crate::Completion::timestamp).
    pub fn timed_completion_queue(&self, entries: usize) -> Result<CompletionQueue> {
        CompletionQueue::new(self, entries, true)
    }

    /// The buckets of the key cache, as `umlx5 cache` shows them.
    pub fn cache_report(&self) -> Vec<BucketReport> {
        self.driver.cache().report()
    }

    /// Changes the bucket whose keys hold 2^`order` pages, wholly or not at all.
    pub fn tune_cache(&self, order: u8, tuning: Tuning) -> Result<()> {
        Ok(self.driver.cache().tune(order, tuning)?)
    }

    /// How many firmware commands the driver has issued. They are slow on a real card, and the
    /// caches exist to avoid them.
    pub fn commands(&self) -> u64 {
        self.driver.commands()
    }

    /// How many 4 KiB pages are pinned.
    pub fn pinned_pages(&self) -> usize {
        self.driver.registered_pages()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.capabilities()).finish()
    }
}
