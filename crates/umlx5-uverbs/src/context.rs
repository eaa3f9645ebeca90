//! One open device, and the objects that a program has made on it.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use slab::Slab;
use umlx5_driver::{Cq, Device, DoorbellPage, IndirectKey, Pd, Qp, Region};
use umlx5_hw::Mkey;
use umlx5_nic::Card;

use crate::abi::uverbs::CreateQp;
use crate::errno::Failure;
use crate::event_file::EventFile;

pub(crate) struct Context {
    objects: Mutex<Objects>,
    pub(crate) fd: RawFd,
    pub(crate) alarms: Arc<EventFile>,
    pub(crate) device: Arc<Device>,
    pub(crate) card: Arc<Card>,
}

/// Domains and queues go by their numbers on the card, so the data path needs no look-up.
#[derive(Default)]
pub(crate) struct Objects {
    pub(crate) qps: HashMap<u32, Arc<UserQp>>,
    /// Memory windows, and the keys of `mlx5dv_create_mkey`.
    pub(crate) indirect_keys: Slab<IndirectKey>,
    pub(crate) regions: Slab<Region>,
    /// The handles of the regions that are paged on demand.
    pub(crate) paged: HashMap<Mkey, usize>,
    pub(crate) cqs: HashMap<u32, UserCq>,
    pub(crate) pds: HashMap<u32, Arc<Pd>>,
    pub(crate) pages: Slab<Arc<DoorbellPage>>,
}

pub(crate) struct UserCq {
    pub(crate) cq: Arc<Cq>,
    /// The address of the library's object, which its events carry.
    pub(crate) user_handle: usize,
    pub(crate) channel: Option<Arc<EventFile>>,
}

pub(crate) struct UserQp {
    pub(crate) qp: Qp,
    /// What it was made with, for queries.
    pub(crate) request: CreateQp,
}

impl Context {
    pub(crate) fn new(fd: RawFd, soft: umlx5_soft::SoftDevice, alarms: EventFile) -> Self {
        Self {
            objects: Mutex::default(),
            fd,
            alarms: Arc::new(alarms),
            device: soft.device,
            card: soft.card,
        }
    }

    #[inline]
    pub(crate) fn objects(&self) -> MutexGuard<'_, Objects> {
        self.objects.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Destroys what the program left, queue pairs first.
    pub(crate) fn close(&self) {
        let objects = std::mem::take(&mut *self.objects());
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

    pub(crate) fn page(&self, handle: u32) -> Result<Arc<DoorbellPage>, Failure> {
        self.pages.get(handle as usize).cloned().ok_or(Failure::Handle("doorbell page", handle))
    }
}

/// A count or an index that the card's limits keep far below 2^32.
#[inline]
pub(crate) fn word(value: usize) -> u32 {
    u32::try_from(value).unwrap_or(u32::MAX)
}
