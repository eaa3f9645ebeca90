//! One open device, and the objects that a program has made on it.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use slab::Slab;
use umlx5_driver::{
    Cq, Device, DeviceMemory, DoorbellPage, IndirectKey, Pd, Qp, Region, Srq, Xrcd,
};
use umlx5_fabric::Stake;
use umlx5_hw::Mkey;
use umlx5_nic::Card;

use crate::abi::uverbs::CreateQp;
use crate::errno::Failure;
use crate::event_file::EventFile;

pub(crate) struct Context {
    objects: Mutex<Objects>,
    /// How many descriptors stand for it. There are more than one once it has been imported.
    pub(crate) descriptors: AtomicUsize,
    pub(crate) alarms: Arc<EventFile>,
    pub(crate) device: Arc<Device>,
    pub(crate) card: Arc<Card>,
}

/// Domains and queues go by their numbers on the card, so the data path needs no look-up.
#[derive(Default)]
pub(crate) struct Objects {
    pub(crate) devx: crate::verbs::devx::Table,
    pub(crate) qps: FxHashMap<u32, Arc<UserQp>>,
    pub(crate) targets: Slab<crate::verbs::UserTarget>,
    pub(crate) srqs: FxHashMap<u32, UserSrq>,
    pub(crate) xrcds: Slab<(Arc<Xrcd>, Option<Stake>)>,
    /// Memory windows.
    pub(crate) indirect_keys: Slab<IndirectKey>,
    pub(crate) regions: Slab<Region>,
    /// The handles of the regions that are paged on demand.
    pub(crate) paged: FxHashMap<Mkey, usize>,
    pub(crate) device_memory: Slab<Arc<DeviceMemory>>,
    pub(crate) cqs: FxHashMap<u32, UserCq>,
    /// Address handles. All that is kept of one is its domain.
    pub(crate) addresses: Slab<Arc<Pd>>,
    pub(crate) pds: FxHashMap<u32, Arc<Pd>>,
    pub(crate) pages: FxHashMap<u32, Arc<DoorbellPage>>,
}

pub(crate) struct UserCq {
    pub(crate) cq: Arc<Cq>,
    /// The address of the library's object, which its events carry.
    pub(crate) user_handle: usize,
    /// The address of its doorbell record.
    pub(crate) record: usize,
    /// Its entries have 128 bytes.
    pub(crate) wide: bool,
    pub(crate) channel: Option<Arc<EventFile>>,
    pub(crate) alarms: Arc<EventFile>,
}

pub(crate) struct UserSrq {
    pub(crate) srq: Arc<Srq>,
    pub(crate) user_handle: usize,
    pub(crate) alarms: Arc<EventFile>,
}

/// The library's objects that hear of a queue pair's events, each with its event file.
pub(crate) type Audience = Arc<Mutex<Vec<(usize, Arc<EventFile>)>>>;

/// One handle on a queue pair. An XRC target can have several.
pub(crate) struct UserQp {
    pub(crate) qp: Arc<Qp>,
    /// What it was made with, for queries.
    pub(crate) request: CreateQp,
    pub(crate) audience: Audience,
    /// The GID and LID of each multicast group that it is in.
    pub(crate) groups: Mutex<Vec<([u8; 16], u16)>>,
}

impl Context {
    pub(crate) fn new(soft: umlx5_soft::SoftDevice, alarms: EventFile) -> Self {
        Self {
            objects: Mutex::default(),
            descriptors: AtomicUsize::new(0),
            alarms: Arc::new(alarms),
            device: soft.device,
            card: soft.card,
        }
    }

    #[inline]
    pub(crate) fn objects(&self) -> MutexGuard<'_, Objects> {
        self.objects.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn try_objects(&self) -> Option<MutexGuard<'_, Objects>> {
        self.objects.try_lock().ok()
    }

    /// Destroys what the program left, queue pairs first.
    pub(crate) fn close(&self) {
        let objects = std::mem::take(&mut *self.objects());
        crate::explain::leaks(self, &objects, "when the device was closed");
        drop(objects);
    }
}

impl Objects {
    #[inline]
    pub(crate) fn pd(&self, handle: u32) -> Result<Arc<Pd>, Failure> {
        self.pds.get(&handle).cloned().ok_or(Failure::Handle("protection domain", handle))
    }

    pub(crate) fn cq(&self, handle: u32) -> Result<Arc<Cq>, Failure> {
        self.cqs
            .get(&handle)
            .map(|user| user.cq.clone())
            .ok_or(Failure::Handle("completion queue", handle))
    }

    pub(crate) fn qp(&self, handle: u32) -> Result<Arc<UserQp>, Failure> {
        self.qps.get(&handle).cloned().ok_or(Failure::Handle("queue pair", handle))
    }

    pub(crate) fn srq(&self, handle: u32) -> Result<Arc<Srq>, Failure> {
        self.srqs
            .get(&handle)
            .map(|user| user.srq.clone())
            .ok_or(Failure::Handle("shared receive queue", handle))
    }

    pub(crate) fn xrcd(&self, handle: u32) -> Result<Arc<Xrcd>, Failure> {
        self.xrcds
            .get(handle as usize)
            .map(|(xrcd, _)| xrcd.clone())
            .ok_or(Failure::Handle("XRC domain", handle))
    }

    /// The page index under which the device memory `handle` is kept and mapped.
    pub(crate) fn memory_index(&self, handle: u32) -> Result<usize, Failure> {
        let index = handle as usize % MEMORY_INDICES;
        let is_known = memory_handle(index) == handle && self.device_memory.contains(index);
        is_known.then_some(index).ok_or(Failure::Handle("device memory", handle))
    }

    pub(crate) fn memory(&self, handle: u32) -> Result<Arc<DeviceMemory>, Failure> {
        Ok(self.device_memory[self.memory_index(handle)?].clone())
    }

    pub(crate) fn page(&self, handle: u32) -> Result<Arc<DoorbellPage>, Failure> {
        self.pages.get(&handle).cloned().ok_or(Failure::Handle("doorbell page", handle))
    }
}

/// The library maps device memory by an index of 16 bits.
const MEMORY_INDICES: usize = 1 << 16;

/// The handle of the device memory at `index`. It differs from any that was inherited.
pub(crate) fn memory_handle(index: usize) -> u32 {
    crate::process::generation().wrapping_mul(word(MEMORY_INDICES)) | word(index)
}

/// A count or an index that the card's limits keep far below 2^32.
#[inline]
pub(crate) fn word(value: usize) -> u32 {
    u32::try_from(value).unwrap_or(u32::MAX)
}
