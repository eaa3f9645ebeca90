//! One allocation, and the registration cache that lives and dies with it.
//!
//! The cache is not a table of addresses. An allocation owns its pins and keys, so they cover exactly
//! its bytes and are gone before those are freed. The keys have no remote rights: only this crate's
//! work requests can use them, and each of those owns the bytes that it names.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;
use std::sync::{Arc, OnceLock};

use rustix::mm::{self, MapFlags, ProtFlags};
use umlx5_driver::{Extent, Pd, Pin, Region, Source};
use umlx5_hw::Mkey;
use umlx5_hw::mkey::Rights;

use crate::soft::Segment;
use crate::{Error, Result};

/// Initialised bytes that stay where they are.
pub(super) struct Arena {
    /// Before `storage`, so that it is dropped first.
    cache: OnceLock<Box<Pinned>>,
    pub(super) addresses: Range<usize>,
    storage: Storage,
}

#[expect(dead_code, reason = "mappings are held, not read")]
enum Storage {
    Vec(Vec<u8>),
    Shared(Segment),
    Private(Pages),
}

/// An anonymous mapping.
struct Pages(Range<usize>);

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: it is this value's own mapping, and every buffer in it held the arena.
        let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.0.start), self.0.len()) };
    }
}

/// An arena as one domain knows it.
pub(crate) struct Pinned {
    local: OnceLock<Region>,
    pin: Pin,
    address: usize,
    pd: Arc<Pd>,
    next: OnceLock<Box<Pinned>>,
}

impl Arena {
    fn new(address: usize, length: usize, storage: Storage) -> Self {
        Self { cache: OnceLock::new(), addresses: address..address + length, storage }
    }

    pub(super) fn of_vec(mut bytes: Vec<u8>) -> Self {
        Self::new(bytes.as_mut_ptr().expose_provenance(), bytes.len(), Storage::Vec(bytes))
    }

    pub(super) fn shared(segment: Segment) -> Self {
        Self::new(segment.address(), segment.length(), Storage::Shared(segment))
    }

    /// Zeroed pages that take up no memory until they are touched.
    pub(super) fn private(length: usize) -> Result<Self> {
        let (rights, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel picks an unused address.
        let address = unsafe { mm::mmap_anonymous(ptr::null_mut(), length, rights, flags) }
            .map_err(|errno| Error::Allocation { length, cause: errno.into() })?
            .expose_provenance();
        Ok(Self::new(address, length, Storage::Private(Pages(address..address + length))))
    }

    /// Empties the cache, and takes out the vector that the arena was made of.
    pub(super) fn take_vec(&mut self) -> Option<Vec<u8>> {
        let Storage::Vec(bytes) = &mut self.storage else { return None };
        self.cache.take();
        Some(std::mem::take(bytes))
    }

    /// Looks in the cache, with no lock, and pins the arena if `pd` is new to it.
    #[inline]
    pub(super) fn pinned(&self, pd: &Arc<Pd>) -> Result<&Pinned> {
        let mut link = &self.cache;
        loop {
            match link.get() {
                Some(pinned) if Arc::ptr_eq(&pinned.pd, pd) => return Ok(pinned),
                Some(other) => link = &other.next,
                None => self.pin(pd, link)?,
            }
        }
    }

    #[cold]
    fn pin(&self, pd: &Arc<Pd>, link: &OnceLock<Box<Pinned>>) -> Result<()> {
        let address = self.addresses.start;
        let pin = Pin::new(pd, address, self.addresses.len(), true)?;
        let (local, next) = (OnceLock::new(), OnceLock::new());
        // The loser of a race drops its pin.
        let _ = link.set(Box::new(Pinned { local, pin, address, pd: pd.clone(), next }));
        Ok(())
    }
}

impl Pinned {
    /// The part of the arena at these process addresses.
    #[inline]
    pub(crate) fn extent(&self, addresses: Range<usize>) -> Result<Extent> {
        Ok(self.pin.part(self.offsets(addresses))?)
    }

    /// Adds that to `list`. It is narrowed in place, since a fresh value is slow to copy.
    #[inline(always)]
    pub(crate) fn push_extent(
        &self,
        addresses: Range<usize>,
        list: &mut Vec<Extent>,
    ) -> Result<()> {
        let last = list.len();
        list.push(self.pin.whole());
        Ok(list[last].narrow(self.offsets(addresses))?)
    }

    #[inline(always)]
    fn offsets(&self, addresses: Range<usize>) -> Range<usize> {
        addresses.start.wrapping_sub(self.address)..addresses.end.wrapping_sub(self.address)
    }

    /// The key under which local work requests name the arena, by its process addresses.
    #[inline]
    pub(crate) fn local_key(&self) -> Result<Mkey> {
        self.local.get().map_or_else(|| self.register(), |region| Ok(region.key()))
    }

    #[cold]
    fn register(&self) -> Result<Mkey> {
        let source = Source::pinned(self.pin.whole(), self.address, Rights::LOCAL_WRITE);
        // SAFETY: the pin and the memory outlive the region, and see the top of this file.
        let region = unsafe { Region::register(&self.pd, source) }?;
        Ok(self.local.get_or_init(|| region).key())
    }
}
