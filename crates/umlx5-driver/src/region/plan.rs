//! Which way a registration takes, decided from the card's capabilities and the request alone.
//!
//! Linux's "IB/mlx5: Fix MR registration flow to use UMR properly" gave up on UMR for a whole card
//! that cannot change the atomic right. Here, as in later Linux, such a card has keys of two kinds.

use std::ops::Range;

use umlx5_hw::caps::{HcaCaps, HostCaps};
use umlx5_hw::mkey::{Klm, MAX_KLM_BYTES, Rights};
use umlx5_hw::{PAGE_SHIFT, PAGE_SIZE, Pinned};

use crate::cache::{self, Kind};
use crate::error::at_most;
use crate::umr::{Mapping, Table};
use crate::{Error, Extent, key, pin};

/// What to register.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    /// Where the memory starts in this process.
    pub address: usize,
    /// Its size.
    pub length: usize,
    /// The I/O address of its first byte, which work requests use.
    pub iova: usize,
    /// What the key allows, beside reading locally.
    pub rights: Rights,
    /// Pin nothing, and find pages as they are used. From address zero for `usize::MAX` bytes, that
    /// covers the whole process.
    pub on_demand: bool,
}

/// A registration, whose memory may be pinned already.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub(super) registration: Registration,
    pub(super) pinned: Option<Pinned>,
}

impl Source {
    /// Registers `extent` from I/O address `iova`, without pinning it again.
    #[inline]
    pub fn pinned(extent: Extent, iova: usize, rights: Rights) -> Self {
        let Extent { pinned, address, length } = extent;
        let registration = Registration { address, length, iova, rights, on_demand: false };
        Self { registration, pinned: Some(pinned) }
    }
}

impl From<Registration> for Source {
    #[inline]
    fn from(registration: Registration) -> Self {
        Self { registration, pinned: None }
    }
}

/// How a region got its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// From the cache's bucket of this order, loaded by UMR.
    Cached(u8),
    /// Made empty because the cache could supply none, and loaded by UMR.
    Fresh,
    /// Made empty because it is too large for the cache, and loaded by UMR in chunks.
    Chunked,
    /// Made with its table in the command.
    Command,
}

/// How many keys have been made for regions by each path but [`Path::Cached`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Uncached {
    /// By [`Path::Fresh`].
    pub fresh: u64,
    /// By [`Path::Chunked`].
    pub chunked: u64,
    /// By [`Path::Command`].
    pub command: u64,
}

impl Uncached {
    pub(super) fn count(&mut self, path: Path) {
        match path {
            Path::Cached(_) => {}
            Path::Fresh => self.fresh += 1,
            Path::Chunked => self.chunked += 1,
            Path::Command => self.command += 1,
        }
    }
}

/// Whether a UMR can load keys of this kind at all.
pub(crate) fn umr_can_load(caps: &HcaCaps, indirect: bool) -> bool {
    !if indirect {
        caps.umr_indirect_mkey_disabled()
    } else {
        caps.umr_modify_entity_size_disabled()
    }
}

/// The largest page for contiguous memory: a byte must lie at the same place in it by either address.
#[inline]
pub(super) fn page_shift(first: usize, iova: usize, largest: u8) -> u8 {
    largest.min((first ^ iova).trailing_zeros().to_le_bytes()[0])
}

/// Checks a set of rights, and drops the atomic one on a card without atomic operations, as Linux does.
pub(super) fn effective_rights(mut rights: Rights, caps: &HcaCaps) -> Result<Rights, Error> {
    if rights.writes() && !rights.contains(Rights::LOCAL_WRITE) {
        return Err(Error::RemoteWithoutLocal);
    }
    rights.set(Rights::ATOMIC, caps.atomic() && rights.contains(Rights::ATOMIC));
    Ok(rights | Rights::LOCAL_READ)
}

impl Registration {
    pub(super) fn is_implicit(&self) -> bool {
        self.on_demand && self.address == 0 && self.length == usize::MAX
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let Self { address, length, iova, .. } = *self;
        if length == 0 {
            Err(Error::Empty)
        } else if address % PAGE_SIZE != iova % PAGE_SIZE {
            Err(Error::Skewed { address, iova })
        } else {
            pin::range_of(address, length).and(pin::range_of(iova, length)).map(drop)
        }
    }
}

/// A checked registration, as its key will have it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub(super) path: Path,
    pub(super) kind: Kind,
    pub(super) entries: usize,
    pub(super) mapping: Mapping,
    pub(super) rights: Rights,
    address: usize,
    /// `None` for on-demand paging, whose table starts empty.
    pinned: Option<Pinned>,
}

impl Plan {
    #[inline(always)]
    pub(super) fn new(
        registration: &Registration,
        pinned: Option<Pinned>,
        caps: &HcaCaps,
        host: &HostCaps,
    ) -> Result<Self, Error> {
        let Registration { address, length, iova, rights, .. } = *registration;
        let page_shift = match pinned {
            Some(Pinned::Address(first)) => Some(page_shift(first, iova, host.log_max_page_size())),
            Some(Pinned::Handle(_)) => None,
            None => Some(PAGE_SHIFT),
        };
        let entries = match page_shift {
            Some(shift) => ((iova + (length - 1)) >> shift) - (iova >> shift) + 1,
            None => length.div_ceil(MAX_KLM_BYTES),
        };
        let rights = effective_rights(rights, caps)?;
        let kind = Kind::for_rights(page_shift.is_none(), rights, caps);
        if kind.indirect {
            at_most("a region's pieces of 2 GiB", entries, 1 << caps.log_max_klm_list_size())?;
        }
        let path = match cache::order_of(entries) {
            _ if !umr_can_load(caps, kind.indirect) => Path::Command,
            order if order <= cache::last_order(caps, kind.indirect) => Path::Cached(order),
            _ if caps.umr_extended_translation_offset() => Path::Chunked,
            _ => Path::Command,
        };
        if pinned.is_none() && path == Path::Command {
            return Err(Error::NotPageable("no UMR can load a table of its size"));
        }
        Ok(Self {
            path,
            kind,
            entries,
            mapping: Mapping { iova, length, page_shift },
            rights,
            address,
            pinned,
        })
    }

    pub(super) fn entry_size(&self) -> usize {
        key::entry_size(self.kind.mode())
    }

    pub(super) fn is_on_demand(&self) -> bool {
        self.pinned.is_none()
    }

    /// Sets `table` to these entries of the key's.
    #[inline(always)]
    pub(super) fn fill(&self, table: &mut Table, entries: Range<usize>) {
        table.clear();
        let shift = self.mapping.page_shift.unwrap_or(PAGE_SHIFT);
        match self.pinned {
            Some(Pinned::Address(first)) => {
                table.push_pages(((first >> shift) + entries.start) << shift, shift, entries.len())
            }
            Some(Pinned::Handle(handle)) => {
                for offset in entries.map(|entry| entry * MAX_KLM_BYTES) {
                    let length = MAX_KLM_BYTES.min(self.mapping.length - offset);
                    table.push(
                        &Klm::new()
                            .with_key(handle)
                            .with_address(self.address + offset)
                            .with_length(length),
                    );
                }
            }
            None => _ = table.grow(entries.len() * self.entry_size()),
        }
    }
}
