//! Changing a live region.
//!
//! It keeps its key, tag included, whenever UMRs can make the change. They cannot if the new table
//! outgrows the key, if the key is paged on demand or was made with its table, or if the change is to
//! an atomic right that the card has fixed. Then a new region is made first, and takes its place.

#![allow(unsafe_code)]

use std::sync::Arc;

use umlx5_hw::Pinned;
use umlx5_hw::mkey::Rights;
use umlx5_hw::wqe::UmrFlags;

use super::loaded::Loaded;
use super::{Backing, Region, Registration, Source, prepare};
use crate::umr::Umr;
use crate::{Error, Pd};

/// Which pages a changed region has.
#[derive(PartialEq, Eq)]
enum Pages {
    /// Those that it was loaded with, even if they have been unmapped since.
    Kept,
    /// Those that are mapped now, even if the addresses are the same.
    Reloaded,
}

impl Region {
    /// Makes this a region of other memory, in `pd`. It keeps its key if UMRs can make the change.
    ///
    /// A request that is refused changes nothing. If a UMR fails, the region is left with no key.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn reregister(
        &mut self,
        pd: &Arc<Pd>,
        source: impl Into<Source>,
    ) -> Result<(), Error> {
        let source = source.into();
        let place = |of: Registration| (of.address, of.length, of.iova);
        let same_pin = source.pinned.is_some() && source.pinned == self.lent();
        let unmoved = same_pin && place(source.registration) == place(self.registration);
        // SAFETY: passed on to the caller.
        unsafe { self.change(pd, source, if unmoved { Pages::Kept } else { Pages::Reloaded }) }
    }

    /// As [`Self::reregister`], for the domain and the rights alone. A key of page addresses changes
    /// in one step, so transfers that both sets of rights allow are not disturbed.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub unsafe fn regrant(&mut self, pd: &Arc<Pd>, rights: Rights) -> Result<(), Error> {
        let source = Source {
            registration: Registration { rights, ..self.registration },
            pinned: self.lent(),
        };
        // SAFETY: passed on to the caller.
        unsafe { self.change(pd, source, Pages::Kept) }
    }

    fn lent(&self) -> Option<Pinned> {
        if let Backing::Lent(pinned) = self.backing { Some(pinned) } else { None }
    }

    unsafe fn change(&mut self, pd: &Arc<Pd>, source: Source, pages: Pages) -> Result<(), Error> {
        let (loaded, device, registration) = (self.loaded()?, &pd.device, source.registration);
        let reusable = Arc::ptr_eq(device, &self.pd.device)
            && !self.registration.on_demand
            && !registration.on_demand;
        let prepared = reusable.then(|| prepare(pd, &source)).transpose()?;
        let Some((plan, backing)) = prepared.filter(|(plan, _)| loaded.can_hold(plan)) else {
            // SAFETY: passed on to the caller.
            let replacement = unsafe { Self::register(pd, source) }?;
            return std::mem::replace(self, replacement).deregister();
        };
        // A table of handles names the old pin, which may be about to go.
        let outcome = if pages == Pages::Kept && !plan.kind.indirect {
            let update = Umr::on(self.number).flagged(UmrFlags::EXPECT_LIVE);
            device.umr.run(update.in_domain(pd.number()).granting(plan.rights, device.caps()))
        } else {
            let revoked = device.umr.run(loaded.revocation(device));
            revoked.and_then(|()| loaded.load(device, pd.number(), &plan))
        };
        if outcome.is_ok() {
            (self.backing, self.registration, self.pd) = (backing, registration, pd.clone());
        } else if self.give_up(Loaded::discard).is_err() {
            // The key lives on, and may hold either memory.
            std::mem::forget(backing);
        }
        outcome
    }
}
