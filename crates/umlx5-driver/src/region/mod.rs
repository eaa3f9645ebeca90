//! Memory regions. This file has the ordinary kind; its neighbours have the others.
//!
//! Registering pins the memory, gets a key and loads it. Deregistering revokes the key, and only then
//! unpins. If a key can be neither revoked nor destroyed, its memory stays pinned for good.

#![allow(unsafe_code)]

mod fast;
mod fmr;
mod indirect;
mod loaded;
mod paging;
mod plan;

use std::sync::Arc;

use umlx5_hw::mkey::Rights;
use umlx5_hw::wqe::UmrFlags;
use umlx5_hw::{Mkey, PAGE_SIZE};

pub use fast::FastRegion;
pub use fmr::Fmr;
pub use indirect::{IndirectKey, Interleave, Stripe};
pub(crate) use paging::Pager;
pub(crate) use plan::umr_can_load;
pub use plan::{Path, Registration, Source};

use crate::key::Key;
use crate::umr::{Table, Umr};
use crate::{Error, Pd, Pin};
use loaded::Loaded;
use paging::Paged;
use plan::Plan;

/// Registered memory, and the key to it. Dropping it deregisters it.
pub struct Region {
    /// `None` once it has been given up.
    loaded: Option<Loaded>,
    number: Mkey,
    path: Path,
    backing: Backing,
    registration: Registration,
    pd: Arc<Pd>,
}

/// What stands behind a key.
enum Backing {
    Nothing,
    Pinned(#[expect(dead_code, reason = "it is held, not read")] Pin),
    Paged(Arc<Paged>),
}

/// Checks a registration, pins its memory unless that is pinned or paged, and plans its key.
#[inline]
fn prepare(pd: &Pd, source: &Source) -> Result<(Plan, Backing), Error> {
    let (device, registration) = (&pd.device, &source.registration);
    let Registration { address, length, rights, on_demand, .. } = *registration;
    registration.check()?;
    plan::effective_rights(rights, device.caps())?;
    let pin = match on_demand {
        true => paging::check_supported(device).map(|()| None)?,
        false if source.pinned.is_some() => None,
        false => Some(Pin::new(pd, address, length, rights.writes())?),
    };
    let pinned = source.pinned.or(pin.as_ref().map(|pin| pin.whole().pinned));
    let plan = Plan::new(registration, pinned, device.caps(), device.host_caps())?;
    Ok((plan, pin.map_or(Backing::Nothing, Backing::Pinned)))
}

impl Region {
    /// Registers memory.
    ///
    /// # Safety
    /// Until the region is deregistered without error, the card may use the memory at any time as its
    /// rights allow. Unless it is paged on demand, it must stay mapped, or the card be told otherwise.
    /// A pin that `source` names must be a writable one of `pd`, and last as long.
    #[inline]
    pub unsafe fn register(pd: &Arc<Pd>, source: impl Into<Source>) -> Result<Self, Error> {
        let source = source.into();
        if source.registration.is_implicit() {
            return paging::register_implicit(pd, source.registration);
        }
        let (mut region, plan) = Self::begin(pd, source)?;
        let loaded = region.loaded().and_then(|loaded| loaded.load(&pd.device, pd.number(), &plan));
        region.finish(loaded).map(|()| region)
    }

    /// Registers many buffers behind one doorbell, all of them or none.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn register_all(
        pd: &Arc<Pd>,
        sources: &[impl Into<Source> + Copy],
    ) -> Result<Vec<Self>, Error> {
        let begun = sources.iter().map(|&source| Self::begin(pd, source.into()));
        let (mut regions, plans): (Vec<Self>, Vec<Plan>) = begun.collect::<Result<_, _>>()?;
        let mut tables: Vec<Table> = plans.iter().map(|_| Table::default()).collect();
        let mut outcomes = vec![Ok(()); regions.len()];
        let (mut requests, mut owners) = (Vec::new(), Vec::new());
        for (index, table) in
            tables.iter_mut().enumerate().filter(|(index, _)| plans[*index].path != Path::Command)
        {
            match regions[index].loaded()?.stage(&pd.device, pd.number(), &plans[index], table) {
                Ok(request) => {
                    requests.push(request);
                    owners.push(index);
                }
                Err(error) => outcomes[index] = Err(error),
            }
        }
        pd.device.umr.run_all(&requests, |request, outcome| outcomes[owners[request]] = outcome);
        // Every failed key is discarded before the first error is returned.
        let finished: Vec<_> = regions
            .iter_mut()
            .zip(outcomes)
            .map(|(region, outcome)| region.finish(outcome))
            .collect();
        finished.into_iter().collect::<Result<(), _>>().map(|()| regions)
    }

    /// Makes a region of the whole address space, in which an I/O address is a process address.
    ///
    /// # Safety
    /// Whoever has its key can do what `rights` allow to any memory of the process, and a local work
    /// request must name only memory that stays mapped.
    pub unsafe fn dma(pd: &Arc<Pd>, rights: Rights) -> Result<Self, Error> {
        let device = &pd.device;
        let effective = plan::effective_rights(rights, device.caps())?;
        let key =
            device.cache.making_room(|| Key::physical(&device.firmware, pd.number(), effective))?;
        let registration =
            Registration { address: 0, length: usize::MAX, iova: 0, rights, on_demand: false };
        Ok(Self::around(pd, Loaded::complete(key), Backing::Nothing, registration))
    }

    #[inline]
    fn around(pd: &Arc<Pd>, loaded: Loaded, backing: Backing, registration: Registration) -> Self {
        let (number, path) = (loaded.number(), loaded.path);
        Self { loaded: Some(loaded), number, path, backing, registration, pd: pd.clone() }
    }

    /// A region whose key has yet to be loaded.
    #[inline]
    fn begin(pd: &Arc<Pd>, source: Source) -> Result<(Self, Plan), Error> {
        let (plan, backing) = prepare(pd, &source)?;
        let loaded = Loaded::obtain(&pd.device, pd.number(), &plan)?;
        Ok((Self::around(pd, loaded, backing, source.registration), plan))
    }

    #[inline]
    fn loaded(&self) -> Result<&Loaded, Error> {
        self.loaded.as_ref().ok_or(Error::Lost(self.number))
    }

    /// Acts on how the UMRs on its key went.
    #[inline]
    fn finish(&mut self, outcome: Result<(), Error>) -> Result<(), Error> {
        if outcome.is_err() {
            let _ = self.give_up(Loaded::discard);
        } else if self.registration.on_demand && matches!(self.backing, Backing::Nothing) {
            self.backing =
                Backing::Paged(Paged::start(&self.pd, self.number, self.registration, false)?);
        }
        outcome
    }

    #[inline]
    fn give_up(
        &mut self,
        end: fn(Loaded, &crate::Device) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let backing = std::mem::replace(&mut self.backing, Backing::Nothing);
        // No page fault may load the key once it is somebody else's.
        let _children =
            if let Backing::Paged(paged) = &backing { paged.stop() } else { Vec::new() };
        let ended = self.loaded.take().map_or(Ok(()), |loaded| end(loaded, &self.pd.device));
        if ended.is_err() {
            std::mem::forget(backing);
        }
        ended
    }

    /// Ends all access to the memory. After an error the card may still use it.
    #[inline]
    pub fn deregister(mut self) -> Result<(), Error> {
        self.give_up(Loaded::release)
    }

    /// Changes the region's domain, rights or memory.
    ///
    /// It keeps its key, tag included, whenever UMRs can make the change: that is, unless the new
    /// table outgrows the key or the key was made with its table. A request that is refused changes
    /// nothing. If the card fails instead, the region is left with no key.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn reregister(
        &mut self,
        pd: &Arc<Pd>,
        source: impl Into<Source>,
    ) -> Result<(), Error> {
        let source @ Source { registration, .. } = source.into();
        let prepared = (!registration.is_implicit()).then(|| prepare(pd, &source)).transpose()?;
        let (loaded, old, device) = (self.loaded()?, self.registration, &pd.device);
        let in_place = prepared
            .filter(|(plan, _)| loaded.can_hold(plan) && !old.on_demand && !registration.on_demand);
        let Some((plan, backing)) = in_place else {
            // SAFETY: passed on to the caller.
            let replacement = unsafe { Self::register(pd, source) }?;
            return std::mem::replace(self, replacement).deregister();
        };
        let same_pages = !plan.kind.indirect
            && (old.address, old.length, old.iova)
                == (registration.address, registration.length, registration.iova);
        let outcome = if same_pages {
            // One request, so that transfers in flight never find the key free.
            let update = Umr::on(self.number).flagged(UmrFlags::EXPECT_LIVE);
            device.umr.run(update.in_domain(pd.number()).granting(plan.rights, device.caps()))
        } else {
            device
                .umr
                .run(loaded.revocation(device))
                .and_then(|()| loaded.load(device, pd.number(), &plan))
        };
        self.finish(outcome)?;
        (self.backing, self.registration, self.pd) = (backing, registration, pd.clone());
        Ok(())
    }

    /// Loads the pages of an on-demand region ahead of their use, given by I/O address.
    pub fn prefetch(&self, iova: usize, length: usize, write: bool) -> Result<(), Error> {
        let Backing::Paged(paged) = &self.backing else {
            return Err(Error::NotPageable("it is pinned"));
        };
        if write && !self.registration.rights.writes() {
            return Err(Error::ReadOnly(self.number));
        }
        let range = iova..iova.checked_add(length).ok_or(Error::Wraps { address: iova, length })?;
        // In pieces, so that a deregistration does not wait for all of it.
        const PIECE: usize = PAGE_SIZE << 18;
        range.clone().step_by(PIECE).try_for_each(|start| {
            paged.load(start..range.end.min(start.saturating_add(PIECE)), write)
        })
    }

    /// Its key, for local and remote use alike.
    #[inline]
    pub fn key(&self) -> Mkey {
        self.number
    }

    /// How it got its key.
    pub fn path(&self) -> Path {
        self.path
    }

    /// What was registered.
    #[inline]
    pub fn registration(&self) -> &Registration {
        &self.registration
    }

    /// Its domain.
    pub fn pd(&self) -> &Arc<Pd> {
        &self.pd
    }
}

impl Drop for Region {
    #[inline]
    fn drop(&mut self) {
        let _ = self.give_up(Loaded::release);
    }
}
