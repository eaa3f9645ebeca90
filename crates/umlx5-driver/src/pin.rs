//! Pinned memory.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use umlx5_hw::{Hca, PAGE_SIZE, Pdn, Pinned};

use crate::{Error, Pd};

/// Memory that the card can reach. Pinning alone lets it touch nothing.
pub struct Pin {
    hca: Arc<dyn Hca>,
    whole: Extent,
    /// The count of registered pages that this is part of.
    account: Option<Arc<AtomicUsize>>,
}

/// Part of a [`Pin`].
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// With an address, it is that of this part's first byte.
    pub(crate) pinned: Pinned,
    pub(crate) address: usize,
    pub(crate) length: usize,
}

/// The bytes from `address` on, if they and the rest of their last page have addresses.
pub(crate) fn range_of(address: usize, length: usize) -> Result<Range<usize>, Error> {
    match address
        .checked_add(length)
        .filter(|end| end.checked_next_multiple_of(PAGE_SIZE).is_some())
    {
        Some(end) => Ok(address..end),
        None => Err(Error::Wraps { address, length }),
    }
}

impl Pin {
    /// Pins `length` bytes at `address` for the regions of `pd`.
    pub fn new(pd: &Pd, address: usize, length: usize, writable: bool) -> Result<Self, Error> {
        let mut pin =
            Self::unaccounted(&pd.device.firmware.hca, pd.number(), address, length, writable)?;
        pd.device.registered_pages.fetch_add(pin.pages(), Ordering::Relaxed);
        pin.account = Some(pd.device.registered_pages.clone());
        Ok(pin)
    }

    pub(crate) fn unaccounted(
        hca: &Arc<dyn Hca>,
        pd: Pdn,
        address: usize,
        length: usize,
        writable: bool,
    ) -> Result<Self, Error> {
        let pinned = hca.pin(range_of(address, length)?, writable, pd)?;
        Ok(Self { hca: hca.clone(), whole: Extent { pinned, address, length }, account: None })
    }

    fn pages(&self) -> usize {
        (self.whole.address % PAGE_SIZE + self.whole.length).div_ceil(PAGE_SIZE)
    }

    /// All of it.
    #[inline]
    pub fn whole(&self) -> Extent {
        self.whole
    }

    /// The bytes at these offsets into it.
    #[inline]
    pub fn part(&self, offsets: Range<usize>) -> Result<Extent, Error> {
        let mut part = self.whole;
        part.narrow(offsets).map(|()| part)
    }
}

impl Extent {
    /// Keeps only the bytes at these offsets into it. An error changes nothing.
    #[inline(always)]
    pub fn narrow(&mut self, offsets: Range<usize>) -> Result<(), Error> {
        let (address, length) = (self.address.wrapping_add(offsets.start), offsets.len());
        if offsets.start > offsets.end || offsets.end > self.length {
            return Err(Error::Outside { address, length });
        }
        if let Pinned::Address(first) = &mut self.pinned {
            *first += offsets.start;
        }
        (self.address, self.length) = (address, length);
        Ok(())
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.hca.unpin(self.whole.pinned, self.whole.length);
        if let Some(account) = &self.account {
            account.fetch_sub(self.pages(), Ordering::Relaxed);
        }
    }
}
