//! The objects that a context has made through DEVX, and what each keeps alive.

#![allow(unsafe_code)]

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;
use slab::Slab;
use umlx5_driver::{Device, Error, Subscription};
use umlx5_hw::command::ObjectOut;
use zerocopy::IntoBytes;

use super::events::Subscribers;
use super::kinds::{Class, Name};
use crate::context::{Objects, word};
use crate::errno::Failure;

/// Sets these handles apart from those of verbs' queues, which are their numbers.
const HANDLE_BASE: u32 = 1 << 24;

/// Keeps an object from being destroyed.
pub(super) type Hold = Arc<dyn Any + Send + Sync>;

pub(super) struct Object {
    pub(super) name: Name,
    pub(super) subscribers: Arc<Subscribers>,
    pub(super) subscription: Option<Subscription>,
    /// The mailboxes that end it, of which those that have been run are gone.
    undoing: Vec<Vec<u8>>,
    /// The user memory of a queue's ring comes first.
    parents: Mutex<Vec<Hold>>,
    device: Arc<Device>,
}

impl Object {
    pub(super) fn new(
        device: &Arc<Device>,
        name: Name,
        undoing: Vec<Vec<u8>>,
        parents: Vec<Hold>,
    ) -> Self {
        let (subscribers, subscription, parents) = (Arc::default(), None, Mutex::new(parents));
        Self { name, subscribers, subscription, undoing, parents, device: device.clone() }
    }

    pub(super) fn adopt_ring(&self, ring: Hold) {
        self.parents.lock().unwrap_or_else(PoisonError::into_inner)[0] = ring;
    }

    fn destroy(&mut self) -> Result<(), Error> {
        self.subscription = None;
        while let Some(mailbox) = self.undoing.first() {
            // SAFETY: it names this object, and no memory.
            unsafe { self.device.pass(mailbox, ObjectOut::new().as_mut_bytes()) }?;
            self.undoing.remove(0);
        }
        Ok(())
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if self.destroy().is_err() && self.device.check_alive().is_ok() {
            std::mem::forget(std::mem::take(&mut self.parents));
        }
    }
}

#[derive(Default)]
pub(crate) struct Table {
    objects: Slab<Arc<Object>>,
    places: FxHashMap<Name, usize>,
    pub(crate) port: Arc<Subscribers>,
}

impl Table {
    pub(crate) fn len(&self) -> usize {
        self.objects.len()
    }

    /// Returns its handle.
    pub(super) fn insert(&mut self, object: Object) -> u32 {
        self.places.insert(object.name, self.objects.vacant_key());
        HANDLE_BASE + word(self.objects.insert(Arc::new(object)))
    }

    pub(super) fn get(&self, handle: u32) -> Option<&Arc<Object>> {
        self.objects.get(handle.checked_sub(HANDLE_BASE)? as usize)
    }

    /// User memory has methods of its own, so the caller says whether it means that.
    pub(super) fn destroy(&mut self, handle: u32, is_memory: bool) -> Result<(), Failure> {
        let place = handle.wrapping_sub(HANDLE_BASE) as usize;
        let found =
            self.objects.get_mut(place).filter(|it| (it.name.0 == Class::Umem) == is_memory);
        let object = found.ok_or(Failure::Handle("DEVX object", handle))?;
        let object = Arc::get_mut(object).ok_or(Failure::Busy("DEVX object"))?;
        object.destroy()?;
        self.places.remove(&object.name);
        self.objects.remove(place);
        Ok(())
    }
}

impl Objects {
    /// The object called `name`, if it is this context's. The driver's own are not.
    pub(super) fn hold(&self, name: Name) -> Option<Hold> {
        if let Some(&place) = self.devx.places.get(&name) {
            return Some(self.devx.objects[place].clone());
        }
        let (class, number) = name;
        Some(match class {
            Class::Pd => self.pd(number).ok()?,
            Class::Page => self.page(number).ok()?,
            Class::Cq => self.cq(number).ok()?,
            Class::Qp => self.qp(number).ok()?,
            Class::Pool => self.srq(number).ok()?,
            Class::Xrcd => self.xrcds.iter().find(|(_, it)| it.0.number() == number)?.1.0.clone(),
            _ => return None,
        })
    }
}
