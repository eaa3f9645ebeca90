//! The library's object behind each number of the card.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rustc_hash::FxHashMap;
use umlx5_hw::qp::Service;

use crate::Error;
use crate::doorbell::Record;
use crate::library::{Raw, Umem};
use crate::session::Owned;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Class {
    Pd,
    Key,
    Cq,
    Qp,
    Pool,
}

pub(crate) type Name = (Class, u32);

pub(crate) struct Object {
    pub(crate) raw: Raw,
    /// Tells it from others that have had its number.
    pub(crate) serial: u32,
    pub(crate) record: Option<Record>,
    /// A queue's record, and then its ring.
    pub(crate) memory: Mutex<Vec<Owned<Umem>>>,
    /// What the driver asked for, if it is a queue pair.
    pub(crate) service: Service,
    /// Each multicast group that it is in, and the library's object for that.
    pub(crate) groups: Mutex<FxHashMap<[u8; 16], Raw>>,
}

impl Object {
    pub(crate) fn new(raw: Raw) -> Self {
        static SERIALS: AtomicU32 = AtomicU32::new(0);
        let (record, memory, service, groups) = Default::default();
        let serial = SERIALS.fetch_add(1, Ordering::Relaxed);
        Self { raw, serial, record, memory, service, groups }
    }
}

#[derive(Default)]
pub(crate) struct Objects(RwLock<FxHashMap<Name, Arc<Object>>>);

impl Objects {
    /// Runs `work` unless the object is gone, which it cannot be meanwhile.
    #[inline]
    pub(crate) fn with<T>(&self, name: Name, work: impl FnOnce(&Arc<Object>) -> T) -> Option<T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).get(&name).map(work)
    }

    pub(crate) fn get(&self, name: Name) -> Result<Arc<Object>, Error> {
        self.with(name, Arc::clone).ok_or(Error::Unknown)
    }

    pub(crate) fn insert(&self, name: Name, object: impl Into<Arc<Object>>) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).insert(name, object.into());
    }

    /// Forgets an object if `destroy` succeeds. That is the only time at which its number is free.
    pub(crate) fn remove(
        &self,
        name: Name,
        destroy: impl FnOnce(&Object) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let object = self.0.write().unwrap_or_else(PoisonError::into_inner).remove(&name);
        let object = object.ok_or(Error::Unknown)?;
        destroy(&object).inspect_err(|_| self.insert(name, object.clone()))?;
        // The caller frees the memory next, and the thread for events may still hold the object.
        crate::lock(&object.memory).clear();
        Ok(())
    }
}
