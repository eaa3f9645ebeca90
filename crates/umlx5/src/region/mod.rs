//! Memory with a key of its own, which peers can be given.

#![allow(unsafe_code)]

mod on_card;
mod remote;
mod slice;
mod space;
mod window;

use std::ops::Deref;
use std::sync::Arc;

pub(crate) use remote::iova;
pub use remote::{Access, Remote};
pub use slice::Slice;
pub use space::AddressSpace;
use umlx5_driver::{self as driver, Pd, Registration, Source};
pub use window::{Layout, Stripe, Window, WindowKind};

use crate::error::{or_reject, require};
use crate::{Buffer, Domain, Error, Rejected, Result};
use slice::Exposed;

/// How to register a buffer. An [`Access`] alone converts into the plain kind.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct RegionOptions {
    access: Access,
    address: Option<u64>,
    on_demand: bool,
}

impl RegionOptions {
    /// A pinned region at its process address, where peers have `access`.
    pub fn new(access: Access) -> Self {
        Self { access, ..Self::default() }
    }

    /// Gives its first byte this I/O address, which must lie at the same place in a 4 KiB page.
    pub fn at(self, address: u64) -> Self {
        Self { address: Some(address), ..self }
    }

    /// Pins nothing: the card faults pages in as it needs them, or [`Slice::prefetch`] loads them.
    pub fn on_demand(self) -> Self {
        Self { on_demand: true, ..self }
    }

    #[inline]
    fn source(self, buffer: &Buffer, pd: &Arc<Pd>) -> Result<Source> {
        let (addresses, rights) = (buffer.addresses(), self.access.rights(pd)?);
        let (address, length) = (addresses.start, addresses.len());
        require(length != 0, || Error::Empty)?;
        let iova = self.address.map_or(address, iova);
        Ok(match self.on_demand {
            true => Registration { address, length, iova, rights, on_demand: true }.into(),
            false => Source::pinned(buffer.pinned(pd)?.extent(addresses)?, iova, rights),
        })
    }
}

impl From<Access> for RegionOptions {
    fn from(access: Access) -> Self {
        Self::new(access)
    }
}

/// A buffer under a key that covers exactly its bytes. It dereferences to a [`Slice`] of them all.
///
/// Dropping it deregisters it and frees the buffer, as soon as no slice of it is left.
#[derive(Debug)]
pub struct Region(Slice);

impl Domain {
    /// Registers `buffer`.
    ///
    /// The key comes from the driver's cache, and a buffer is pinned only once in its life, so doing
    /// this again takes neither a firmware command nor a system call.
    #[inline]
    pub fn register(
        &self,
        buffer: impl Into<Buffer>,
        options: impl Into<RegionOptions>,
    ) -> Result<Region, Rejected<Buffer>> {
        let buffer = buffer.into();
        let source = or_reject!(options.into().source(&buffer, &self.pd), buffer);
        let watch = Watch::start(&self.pd);
        // SAFETY: `Exposed` hides the buffer, and keeps it and its pin until the key is revoked.
        match unsafe { driver::Region::register(&self.pd, source) } {
            Ok(key) => Ok(Region::new(key, buffer)),
            Err(error) => Err(Rejected::new(error, watch.out_of_reach(buffer))),
        }
    }

    /// Registers many buffers behind one doorbell: all of them, or none.
    pub fn register_all(
        &self,
        buffers: Vec<Buffer>,
        options: impl Into<RegionOptions>,
    ) -> Result<Vec<Region>, Rejected<Vec<Buffer>>> {
        let options = options.into();
        let sources = buffers.iter().map(|buffer| options.source(buffer, &self.pd));
        let sources = or_reject!(sources.collect::<Result<Vec<_>>>(), buffers);
        let watch = Watch::start(&self.pd);
        // SAFETY: as above.
        let keys = match unsafe { driver::Region::register_all(&self.pd, &sources) } {
            Ok(keys) => keys,
            Err(error) => return Err(Rejected::new(error, watch.out_of_reach(buffers))),
        };
        Ok(keys.into_iter().zip(buffers).map(|(key, buffer)| Region::new(key, buffer)).collect())
    }
}

impl Region {
    #[inline]
    fn new(key: driver::Region, buffer: Buffer) -> Self {
        let addresses = buffer.addresses();
        Self(Slice {
            exposed: Arc::new(Exposed { key: Some(key), buffer: Some(buffer) }),
            addresses,
        })
    }

    #[inline]
    fn exposed(&mut self) -> Result<&mut Exposed> {
        Arc::get_mut(&mut self.0.exposed).map_or_else(|| Err(Error::Lent), Ok)
    }

    /// Revokes the key and gives the buffer back. Nothing more lands in it once this returns.
    ///
    /// It fails with [`Error::Lent`] while a slice of the region exists.
    #[inline]
    pub fn deregister(mut self) -> Result<Buffer, Rejected<Self>> {
        let revoked = self.exposed().and_then(|exposed| {
            exposed.revoke()?;
            exposed.buffer.take().map_or_else(|| Err(Error::Lost), Ok)
        });
        revoked.map_err(|error| Rejected::new(error, self))
    }

    /// Moves the region to `domain`, which must be of the same device, and gives it new options.
    ///
    /// It keeps its key wherever the card can make the change in place, which takes pinned memory that
    /// fits the key's table. A change of access alone disturbs no transfer that both allow. A refusal
    /// changes nothing; if the card fails, the region loses its key and can only be deregistered.
    pub fn reregister(&mut self, domain: &Domain, options: impl Into<RegionOptions>) -> Result<()> {
        self.change(domain, None, options.into())
    }

    /// As [`Self::reregister`], and puts `buffer` in place of the region's own, which it returns.
    pub fn replace(
        &mut self,
        domain: &Domain,
        buffer: impl Into<Buffer>,
        options: impl Into<RegionOptions>,
    ) -> Result<Buffer, Rejected<Buffer>> {
        let mut buffer = buffer.into();
        or_reject!(self.change(domain, Some(&mut buffer), options.into()), buffer);
        Ok(buffer)
    }

    /// On success, the region's buffer has changed places with `other`.
    fn change(
        &mut self,
        domain: &Domain,
        other: Option<&mut Buffer>,
        options: RegionOptions,
    ) -> Result<()> {
        let exposed = self.exposed()?;
        let Exposed { key: Some(key), buffer: Some(buffer) } = exposed else {
            return Err(Error::Lost);
        };
        let same_device = Arc::ptr_eq(key.pd().device(), domain.pd.device());
        require(same_device, || Error::Invalid("a region cannot move to another device"))?;
        let source = options.source(other.as_deref().unwrap_or(buffer), &domain.pd)?;
        let old = *key.registration();
        let is_same_memory = other.is_none()
            && Arc::ptr_eq(key.pd(), &domain.pd)
            && (options.address.map_or(old.address, iova), options.on_demand)
                == (old.iova, old.on_demand);
        let watch = Watch::start(&domain.pd);
        // SAFETY: the key ends up covering the buffer that the region keeps, or both are leaked.
        let changed = unsafe {
            match is_same_memory {
                true => key.regrant(&domain.pd, options.access.rights(&domain.pd)?),
                false => key.reregister(&domain.pd, source),
            }
        };
        if let Err(error) = changed {
            if watch.saw_survivor() {
                std::mem::forget((exposed.buffer.take(), other.map(std::mem::take)));
                exposed.key = None;
            } else if key.is_lost() {
                exposed.key = None;
            }
            return Err(error.into());
        }
        if let Some(other) = other {
            std::mem::swap(buffer, other);
            self.0.addresses = buffer.addresses();
        }
        Ok(())
    }
}

/// Tells whether a call that failed has left a key behind, which may reach anything that it was given.
struct Watch<'a>(&'a driver::Device, u64);

impl<'a> Watch<'a> {
    #[inline]
    fn start(pd: &'a Pd) -> Self {
        Self(pd.device(), pd.device().survivals())
    }

    fn saw_survivor(&self) -> bool {
        self.0.survivals() != self.1
    }

    /// Gives `memory` back if no such key can reach it, and else leaks it.
    #[cold]
    fn out_of_reach<T: Default>(&self, mut memory: T) -> T {
        if self.saw_survivor() {
            std::mem::forget(std::mem::take(&mut memory));
        }
        memory
    }
}

impl Deref for Region {
    type Target = Slice;

    #[inline]
    fn deref(&self) -> &Slice {
        &self.0
    }
}
