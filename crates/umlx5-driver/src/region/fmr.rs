//! Fast memory regions (FMRs): keys that the driver maps on request, and unmaps in batches.
//!
//! Mapping one again needs no unmapping first, which is their point. The price is that the last
//! mapping stays valid until it is replaced or unmapped.

#![allow(unsafe_code)]

use std::sync::Arc;

use umlx5_hw::Mkey;
use umlx5_hw::mkey::Rights;

use super::fast::Remappable;
use crate::error::needs;
use crate::umr::Umr;
use crate::{Error, Extent, Pd};

/// A fast memory region.
pub struct Fmr {
    inner: Remappable,
    rights: Rights,
    /// How often it has been mapped since it was last unmapped.
    maps: usize,
    /// A UMR on it failed, so its key was destroyed.
    lost: bool,
}

impl Fmr {
    /// How often an FMR can be mapped between unmappings: once under each other tag.
    pub const MAX_MAPS: usize = 255;

    /// Makes an unmapped FMR with room for `pages` of 4 KiB, all of whose mappings have `rights`.
    pub fn new(pd: &Arc<Pd>, pages: usize, rights: Rights) -> Result<Self, Error> {
        needs(pd.device.host_caps().fmr(), "fast memory regions")?;
        Ok(Self { inner: Remappable::new(pd, pages, rights, false)?, rights, maps: 0, lost: false })
    }

    /// Maps `extents`, laid out as for [`super::FastRegion::register`], in place of what it mapped
    /// before. Returns the key, which has a new tag. If the card fails, the FMR is lost.
    ///
    /// # Safety
    /// The card may use the memory as the rights allow until the FMR is mapped again, unmapped or
    /// destroyed, without error.
    pub unsafe fn map(&mut self, extents: &[Extent]) -> Result<Mkey, Error> {
        if self.lost {
            return Err(Error::Lost(self.key()));
        }
        crate::error::at_most(
            "the mappings of an FMR since it was unmapped",
            self.maps + 1,
            Self::MAX_MAPS,
        )?;
        let device = self.inner.pd.device.clone();
        let outcome =
            device.umr.run(self.inner.map(extents, self.rights, device.umr.table_key())?.0);
        self.maps += 1;
        self.note(outcome).map(|()| self.key())
    }

    /// Unmaps FMRs of one device behind one doorbell. Returns the first error, having tried them all.
    pub fn unmap_all(fmrs: &mut [&mut Self]) -> Result<(), Error> {
        let mut mapped: Vec<_> = fmrs.iter_mut().filter(|fmr| fmr.maps != 0 && !fmr.lost).collect();
        let Some(device) = mapped.first().map(|fmr| fmr.inner.pd.device.clone()) else {
            return Ok(());
        };
        needs(
            mapped.iter().all(|fmr| Arc::ptr_eq(&fmr.inner.pd.device, &device)),
            "unmapping another card's FMRs",
        )?;
        let requests: Vec<_> = mapped.iter().map(|fmr| Umr::on(fmr.key()).free()).collect();
        let outcomes = device.umr.run_batch(&requests);
        let noted = mapped
            .iter_mut()
            .zip(outcomes)
            .map(|(fmr, outcome)| fmr.note(outcome).map(|()| fmr.maps = 0));
        noted.fold(Ok(()), Result::and)
    }

    fn note(&mut self, outcome: Result<(), Error>) -> Result<(), Error> {
        if outcome.is_err() {
            self.lost = true;
            // If this fails too, it is tried again when the FMR is destroyed.
            let _ = self.inner.key.destroy();
        }
        outcome
    }

    /// Its key, as last mapped.
    pub fn key(&self) -> Mkey {
        self.inner.key.number()
    }

    /// How often it has been mapped since it was last unmapped.
    pub fn maps(&self) -> usize {
        self.maps
    }

    /// Whether the card failed it, so that it can only be destroyed.
    pub fn is_lost(&self) -> bool {
        self.lost
    }

    /// Destroys the key, whatever it maps. After an error the card may still use that memory.
    pub fn destroy(mut self) -> Result<(), Error> {
        self.inner.key.destroy()
    }
}
