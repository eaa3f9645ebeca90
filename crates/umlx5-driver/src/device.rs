//! An open device, and its protection domains.

#![allow(unsafe_code)]

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use umlx5_hw::caps::{HcaCaps, HostCaps, Port, PortContext};
use umlx5_hw::command::{Command, ObjectIn, QueryPortIn};
use umlx5_hw::mkey::TABLE_ALIGN;
use umlx5_hw::{Hca, Mkey, Pdn, Pinned};
use zerocopy::IntoBytes;

use crate::cache::{KeyCache, Kind, Profile};
use crate::events::{Listener, Subject, Subscription};
use crate::firmware::{Answer, Firmware, Object};
use crate::key::Key;
use crate::region::{Pager, Uncached};
use crate::sync::{Mutex, lock};
use crate::umr::{Table, UmrQueue};
use crate::{Error, Pin};

/// The driver of one card. Dropping it, after everything made from it, leaves nothing on the card.
pub struct Device {
    pub(crate) pager: Pager,
    pub(crate) cache: Arc<KeyCache>,
    refiller: Option<JoinHandle<()>>,
    pub(crate) umr: UmrQueue,
    /// The card names pinned memory by handle, so regions are indirect keys.
    pub(crate) by_handle: bool,
    /// A [`Pd`] stands for the UMR queue's domain.
    is_home_lent: AtomicBool,
    pub(crate) registered_pages: Arc<AtomicUsize>,
    pub(crate) uncached: Mutex<Uncached>,
    /// How many more registrations it takes to reach the one that is to fail, or zero.
    doomed: AtomicU64,
    subscription: OnceLock<Subscription>,
    pub(crate) firmware: Arc<Firmware>,
}

impl Device {
    /// Starts the driver on `hca`. The cache fills to `profile` in the background.
    pub fn open(hca: Arc<dyn Hca>, profile: Profile) -> Result<Arc<Self>, Error> {
        let firmware = Firmware::open(hca)?;
        let umr = UmrQueue::new(&firmware)?;
        let by_handle = umr.pins_by_handle();
        let usual = Kind { indirect: by_handle, atomic: false };
        let cache = Arc::new(KeyCache::new(&firmware, umr.pd(), usual, profile));
        let worker = cache.clone();
        let refiller = umlx5_hw::spawn_quiet("umlx5-cache", move || worker.work());
        let refiller = Some(refiller.map_err(|error| Error::Thread(error.kind()))?);
        let (pager, registered_pages, uncached, doomed, subscription) = Default::default();
        Ok(Arc::new(Self {
            pager,
            cache,
            refiller,
            umr,
            by_handle,
            is_home_lent: AtomicBool::new(false),
            registered_pages,
            uncached,
            doomed,
            subscription,
            firmware,
        }))
    }

    /// The card, for ringing doorbells, arming and making progress.
    #[inline]
    pub fn hca(&self) -> &dyn Hca {
        &*self.firmware.hca
    }

    /// What the card can do.
    pub fn caps(&self) -> &HcaCaps {
        &self.firmware.caps
    }

    /// What else it can do.
    pub fn host_caps(&self) -> &HostCaps {
        &self.firmware.host
    }

    /// Copies page `op_mod` of the capabilities to `answer`, as the firmware gives it.
    pub fn query_capabilities(&self, op_mod: u16, answer: &mut [u8]) -> Result<(), Error> {
        let query = ObjectIn::new().with_command(Command::QUERY_HCA_CAP).with_op_mod(op_mod);
        // SAFETY: the command names no memory.
        unsafe { self.firmware.execute(query.as_bytes(), answer) }
    }

    /// The state of a port, counted from one.
    pub fn query_port(&self, port: u8) -> Result<Port, Error> {
        if !(1..=self.caps().num_ports()).contains(&port) {
            return Err(Error::Invalid { what: "the port", value: port.into() });
        }
        let query =
            QueryPortIn::new().with_command(Command::QUERY_HCA_VPORT_CONTEXT).with_port(port);
        let answer: Answer<PortContext> = self.firmware.call(&query)?;
        Ok(Port::new(answer.1, self.caps(), self.host_caps()))
    }

    /// The cache of keys.
    pub fn cache(&self) -> &KeyCache {
        &self.cache
    }

    /// How many firmware commands the driver has issued. The cache exists to keep this low.
    pub fn commands(&self) -> u64 {
        self.firmware.commands()
    }

    /// How often the card has refused to destroy an object. If this is the same after a call that
    /// failed as before it, no key that the call gave up can still reach memory.
    #[inline]
    pub fn survivals(&self) -> u64 {
        self.firmware.survivals.load(Ordering::Relaxed)
    }

    /// How many 4 KiB pages are pinned for regions, counting a page once for each.
    pub fn registered_pages(&self) -> usize {
        self.registered_pages.load(Ordering::Relaxed)
    }

    /// How many regions have had keys that were not the cache's.
    pub fn uncached(&self) -> Uncached {
        *lock(&self.uncached)
    }

    /// Sets who hears of the port, and of the card's death. Only the first call counts.
    pub fn on_event(&self, listener: Listener) {
        self.subscription.get_or_init(|| self.firmware.events.subscribe(Subject::Device, listener));
    }

    /// Makes the `nth` registration from now fail, or none, to test those who register.
    pub fn fail_registration(&self, nth: Option<NonZeroU64>) {
        self.doomed.store(nth.map_or(0, NonZeroU64::get), Ordering::Relaxed);
    }

    /// Counts a registration for [`Self::fail_registration`].
    #[inline]
    pub(crate) fn admit_registration(&self) -> Result<(), Error> {
        let count = |left: u64| left.checked_sub(1);
        match self.doomed.try_update(Ordering::Relaxed, Ordering::Relaxed, count) {
            Ok(1) => Err(Error::Injected),
            _ => Ok(()),
        }
    }

    /// Fails once the card is in internal error.
    pub fn check_alive(&self) -> Result<(), Error> {
        self.firmware.check_alive()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.cache.stop();
        if let Some(refiller) = self.refiller.take() {
            let _ = refiller.join();
        }
    }
}

/// A protection domain. Keys and queue pairs work together only within one.
///
/// On an unprivileged card no key can leave the domain of the cache and the UMR queue. So that one is
/// lent out whenever it is free, and the regions of any other have keys that are made by command.
pub struct Pd {
    table_key: OnceLock<Key>,
    number: Pdn,
    /// `None` if it is the one that is lent.
    object: Option<Object>,
    pub(crate) device: Arc<Device>,
}

impl Pd {
    /// Allocates a domain.
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>, Error> {
        let borrows =
            device.host_caps().unprivileged() && !device.is_home_lent.swap(true, Ordering::AcqRel);
        let allocate = || device.firmware.allocate(Command::ALLOC_PD, Command::DEALLOC_PD);
        let object = (!borrows).then(allocate).transpose()?;
        let number = object.as_ref().map_or(device.umr.pd(), |object| Pdn(object.number));
        Ok(Arc::new(Self { table_key: OnceLock::new(), number, object, device: device.clone() }))
    }

    /// Its number.
    #[inline]
    pub fn number(&self) -> Pdn {
        self.number
    }

    /// Its device.
    #[inline]
    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    /// Whether the UMR queue can load a table of `bytes` into a key of this domain.
    #[inline]
    pub(crate) fn is_served_by_umr(&self, bytes: usize) -> bool {
        !self.device.host_caps().unprivileged() || self.object.is_none() && bytes <= TABLE_ALIGN
    }

    /// On an unprivileged card, fixes `table` in place with room for `bytes`, and pins it.
    pub(crate) fn pin_table(&self, table: &mut Table, bytes: usize) -> Result<Option<Pin>, Error> {
        let pin = || {
            let (address, length) = table.fix(bytes);
            Pin::unaccounted(&self.device.firmware.hca, self.number, address, length, false)
        };
        self.device.host_caps().unprivileged().then(pin).transpose()
    }

    /// The key through which this domain's UMRs fetch a table, given what [`Self::pin_table`] gave.
    pub(crate) fn table_key(&self, pin: Option<&Pin>) -> Result<Mkey, Error> {
        if let Some(Pinned::Handle(key)) = pin.map(|pin| pin.whole().pinned) {
            return Ok(key);
        } else if let Some(key) = self.table_key.get() {
            return Ok(key.number());
        }
        let Device { cache, firmware, .. } = &*self.device;
        let key = cache.making_room(|| Key::for_tables(firmware, self.number()))?;
        Ok(self.table_key.get_or_init(|| key).number())
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        if self.object.is_none() {
            self.device.is_home_lent.store(false, Ordering::Release);
        }
    }
}

/// A page of doorbell registers (UAR), which every queue names.
pub struct DoorbellPage(Object);

impl DoorbellPage {
    /// Allocates a page.
    pub fn new(device: &Device) -> Result<Arc<Self>, Error> {
        Self::on(&device.firmware)
    }

    pub(crate) fn on(firmware: &Arc<Firmware>) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self(firmware.allocate(Command::ALLOC_UAR, Command::DEALLOC_UAR)?)))
    }

    /// Its number.
    pub fn number(&self) -> u32 {
        self.0.number
    }
}
