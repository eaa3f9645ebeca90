//! Memory regions. This file has the ordinary kind; its neighbours have the others.
//!
//! Registering pins the memory, gets a key and loads it. Deregistering revokes the key, and only then
//! unpins. If a key can be neither revoked nor destroyed, its memory stays pinned for good.

#![allow(unsafe_code)]

mod device_memory;
mod fast;
mod fmr;
mod indirect;
mod loaded;
mod paging;
mod plan;
mod reregister;

use std::sync::Arc;

use umlx5_hw::mkey::Rights;
use umlx5_hw::{Mkey, PAGE_SIZE, Pinned};

pub use device_memory::DeviceMemory;
pub use fast::FastRegion;
pub use fmr::Fmr;
pub use indirect::{IndirectKey, Interleave, Stripe};
pub(crate) use paging::Pager;
pub(crate) use plan::umr_can_load;
pub use plan::{Path, Registration, Source, Uncached};

use crate::error::needs;
use crate::key::Key;
use crate::umr::Table;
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
    /// Part of a pin that is the caller's.
    Lent(Pinned),
    Paged(Arc<Paged>),
    OnCard(#[expect(dead_code, reason = "it is held, not read")] Arc<DeviceMemory>),
}

/// Checks a registration, pins its memory unless that is pinned or paged, and plans its key.
#[inline(always)]
fn prepare(pd: &Pd, source: &Source) -> Result<(Plan, Backing), Error> {
    let (device, registration) = (&pd.device, &source.registration);
    let Registration { address, length, rights, on_demand, .. } = *registration;
    registration.check()?;
    plan::effective_rights(rights, device.caps())?;
    let (pinned, backing) = match source.pinned {
        Some(pinned) => (Some(pinned), Backing::Lent(pinned)),
        None if on_demand => paging::check_supported(device).map(|()| (None, Backing::Nothing))?,
        None => {
            let pin = Pin::new(pd, address, length, rights.writes())?;
            (Some(pin.whole().pinned), Backing::Pinned(pin))
        }
    };
    let mut plan = Plan::new(registration, pinned, device.caps(), device.host_caps())?;
    if !pd.is_served_by_umr(plan.entries * plan.entry_size()) {
        plan.path = Path::Command;
    }
    Ok((plan, backing))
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
        let (mut region, plan) = Self::begin(pd, source.into())?;
        if let Some(plan) = plan {
            let outcome = region.loaded()?.load(&pd.device, pd.number(), &plan);
            region.finish(outcome)?;
        }
        Ok(region)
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
        let (mut regions, plans): (Vec<Self>, Vec<_>) = begun.collect::<Result<_, _>>()?;
        let mut tables: Vec<Table> = plans.iter().map(|_| Table::default()).collect();
        let (mut requests, mut owners) = (Vec::new(), Vec::new());
        for ((region, plan), table) in regions.iter_mut().zip(&plans).zip(&mut tables) {
            let Some(plan) = plan else { continue };
            match region.loaded()?.stage(&pd.device, pd.number(), plan, table) {
                Ok(request) => requests.push(request),
                Err(error) => region.finish(Err(error))?,
            }
            owners.push(region);
        }
        let outcomes = pd.device.umr.run_batch(&requests);
        // Every failed key is discarded before the first error is returned.
        let finished =
            owners.into_iter().zip(outcomes).map(|(owner, outcome)| owner.finish(outcome));
        finished.fold(Ok(()), Result::and).map(|()| regions)
    }

    /// Makes a region of the whole address space, in which an I/O address is a process address.
    ///
    /// # Safety
    /// Whoever has its key can do what `rights` allow to any memory of the process, and a local work
    /// request must name only memory that stays mapped.
    pub unsafe fn dma(pd: &Arc<Pd>, rights: Rights) -> Result<Self, Error> {
        let device = &pd.device;
        needs(!device.host_caps().unprivileged(), "DMA regions in a user process")?;
        let effective = plan::effective_rights(rights, device.caps())?;
        let key =
            device.cache.making_room(|| Key::physical(&device.firmware, pd.number(), effective))?;
        let registration =
            Registration { address: 0, length: usize::MAX, iova: 0, rights, on_demand: false };
        Ok(Self::around(pd, Loaded::complete(key), Backing::Nothing, registration))
    }

    #[inline(always)]
    fn around(pd: &Arc<Pd>, loaded: Loaded, backing: Backing, registration: Registration) -> Self {
        let (number, path) = (loaded.number(), loaded.path);
        Self { loaded: Some(loaded), number, path, backing, registration, pd: pd.clone() }
    }

    /// A region with its key, and the plan to load that by unless it was made ready for use.
    #[inline(always)]
    fn begin(pd: &Arc<Pd>, source: Source) -> Result<(Self, Option<Plan>), Error> {
        let registration = source.registration;
        pd.device.admit_registration()?;
        if registration.is_implicit() {
            return Ok((paging::register_implicit(pd, registration)?, None));
        }
        let (plan, backing) = prepare(pd, &source)?;
        let loaded = Loaded::obtain(&pd.device, pd.number(), &plan)?;
        let region = Self::around(pd, loaded, backing, registration);
        Ok((region, (plan.path != Path::Command).then_some(plan)))
    }

    #[inline]
    fn loaded(&self) -> Result<&Loaded, Error> {
        self.loaded.as_ref().ok_or(Error::Lost(self.number))
    }

    /// Acts on how the UMRs on its key went.
    #[inline(always)]
    fn finish(&mut self, outcome: Result<(), Error>) -> Result<(), Error> {
        if outcome.is_err() {
            let _ = self.give_up(Loaded::discard);
        } else if self.registration.on_demand && matches!(self.backing, Backing::Nothing) {
            self.backing =
                Backing::Paged(Paged::start(&self.pd, self.number, self.registration, false)?);
        }
        outcome
    }

    #[inline(always)]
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

    /// Whether a failure has cost it its key.
    pub fn is_lost(&self) -> bool {
        self.loaded.is_none()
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
