//! Fast registration: a key that its user loads and invalidates on their own queue pair, in order with
//! the transfers that use it, and with no waiting.

#![allow(unsafe_code)]

use std::sync::Arc;

use umlx5_hw::mkey::{Klm, MAX_KLM_BYTES, Rights};
use umlx5_hw::wqe::UmrFlags;
use umlx5_hw::{Mkey, PAGE_SHIFT, PAGE_SIZE, Pinned};

use super::plan;
use crate::cache::Kind;
use crate::error::{at_most, needs};
use crate::key::{self, Key};
use crate::umr::{Mapping, Table, Umr};
use crate::{Error, Extent, Pd, Pin};

/// A key that is loaded again and again with lists of pinned pages.
pub(super) struct Remappable {
    pub(super) key: Key,
    kind: Kind,
    capacity: usize,
    table: Table,
    pub(super) pd: Arc<Pd>,
}

impl Remappable {
    /// Where a UMR cannot change the atomic right, the key has it exactly if `rights` do.
    pub(super) fn new(
        pd: &Arc<Pd>,
        capacity: usize,
        rights: Rights,
        remote_invalidate: bool,
    ) -> Result<Self, Error> {
        let (device, caps) = (&pd.device, pd.device.caps());
        let kind = Kind::for_rights(device.by_handle, plan::effective_rights(rights, caps)?, caps);
        needs(!kind.indirect || plan::umr_can_load(caps, true), "loading indirect keys by UMR")?;
        if capacity == 0 {
            return Err(Error::Empty);
        }
        at_most("the pages of one key", capacity, Umr::MAX_TABLE / key::entry_size(kind.mode()))?;
        let context = kind.blank(pd.number(), capacity)?.with_remote_invalidate(remote_invalidate);
        let key = device.cache.making_room(|| Key::create(&device.firmware, context, &[]))?;
        Ok(Self { key, kind, capacity, table: Table::default(), pd: pd.clone() })
    }

    /// Builds the request that maps `extents` under a new tag. An error leaves the tag as it was.
    #[inline(always)]
    pub(super) fn map(
        &mut self,
        extents: &[Extent],
        rights: Rights,
        table_key: Mkey,
    ) -> Result<(Umr<'_>, Mapping), Error> {
        let caps = self.pd.device.caps();
        let rights = plan::effective_rights(rights, caps)?;
        if Kind::for_rights(self.kind.indirect, rights, caps) != self.kind {
            return Err(Error::ForbiddenMask(umlx5_hw::wqe::UmrMask::ATOMIC));
        }
        // Where a UMR cannot set the page size, the key keeps the 4 KiB that it was made with.
        let largest = (!self.kind.indirect && !caps.umr_modify_entity_size_disabled())
            .then(|| self.pd.device.host_caps().log_max_page_size());
        let mapping = list(extents, self.capacity, largest, &mut self.table)?;
        self.key.retag();
        let request = Umr::on(self.key.number()).loading(&self.table, 0, table_key);
        Ok((request.granting(rights, caps).enabling(mapping), mapping))
    }
}

/// Sets `table` to the pages of `extents`, whose bytes then follow each other from the first's address.
/// A lone extent is contiguous, so its pages can be as large as the `largest` shift allows.
#[inline]
fn list(
    extents: &[Extent],
    capacity: usize,
    largest: Option<u8>,
    table: &mut Table,
) -> Result<Mapping, Error> {
    let pages = |extent: &Extent, shift: u8| {
        (extent.address % (1 << shift) + extent.length).div_ceil(1 << shift)
    };
    let small_pages = extents.iter().map(|extent| pages(extent, PAGE_SHIFT)).sum::<usize>();
    at_most("the number of pages", small_pages, capacity)?;
    let page_shift = largest.map(|largest| match extents {
        &[Extent { pinned: Pinned::Address(first), address, .. }] => {
            plan::page_shift(first, address, largest)
        }
        _ => PAGE_SHIFT,
    });
    let shift = page_shift.unwrap_or(PAGE_SHIFT);
    table.clear();
    let mut length = 0;
    for (index, extent) in extents.iter().enumerate() {
        let starts_inside = index != 0 && !extent.address.is_multiple_of(PAGE_SIZE);
        let ends_inside = index + 1 != extents.len()
            && !(extent.address + extent.length).is_multiple_of(PAGE_SIZE);
        if extent.length == 0 {
            return Err(Error::Empty);
        } else if starts_inside || ends_inside {
            return Err(Error::Gap(index));
        }
        match extent.pinned {
            Pinned::Address(first) => {
                table.push_pages(first >> shift << shift, shift, pages(extent, shift))
            }
            Pinned::Handle(handle) => {
                // A key's pages add up to far less than one piece can hold.
                debug_assert!(extent.length <= MAX_KLM_BYTES);
                table.push(
                    &Klm::new()
                        .with_key(handle)
                        .with_address(extent.address)
                        .with_length(extent.length),
                );
            }
        }
        length += extent.length;
    }
    Ok(Mapping { iova: extents.first().ok_or(Error::Empty)?.address, length, page_shift })
}

/// A key for fast registration. A peer can invalidate it with a send.
pub struct FastRegion {
    _table_pin: Option<Pin>,
    inner: Remappable,
    table_key: Mkey,
}

impl FastRegion {
    /// Makes a free key with room for `pages` of 4 KiB. On a card where a UMR cannot change the atomic
    /// right, it never has that right.
    pub fn new(pd: &Arc<Pd>, pages: usize) -> Result<Self, Error> {
        needs(pd.device.host_caps().fast_reg(), "fast registration")?;
        let mut inner = Remappable::new(pd, pages, Rights::empty(), true)?;
        let pin = pd.pin_table(&mut inner.table, pages * key::entry_size(inner.kind.mode()))?;
        Ok(Self { table_key: pd.table_key(pin.as_ref())?, _table_pin: pin, inner })
    }

    /// The request that maps `extents`, which fails unless the key is free when it runs. Only the first
    /// extent may start, and only the last end, inside a page. Their bytes get consecutive I/O
    /// addresses from the first one's process address, and the key gets a new tag.
    ///
    /// # Safety
    /// Once the request is posted, this region must be neither used nor dropped before it completes,
    /// and the card may use the memory as `rights` allow until the key is invalidated or destroyed.
    #[inline(always)]
    pub unsafe fn register(
        &mut self,
        extents: &[Extent],
        rights: Rights,
    ) -> Result<Umr<'_>, Error> {
        Ok(self.inner.map(extents, rights, self.table_key)?.0.flagged(UmrFlags::EXPECT_FREE))
    }

    /// Its key, as last registered.
    #[inline]
    pub fn key(&self) -> Mkey {
        self.inner.key.number()
    }

    /// How many pages it can map.
    pub fn pages(&self) -> usize {
        self.inner.capacity
    }

    /// Destroys the key, whatever it maps. After an error the card may still use that memory.
    pub fn destroy(mut self) -> Result<(), Error> {
        self.inner.key.destroy()
    }
}
