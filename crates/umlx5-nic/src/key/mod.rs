//! Memory keys: what each permits, and where its bytes are.
//!
//! A live key of contiguous, pinned pages has a notice on the fabric if it has remote rights or is
//! large enough to lend, so that peers can use it unaided. Every change to a key takes that notice down first, and waits until no
//! peer still acts on it.

mod grant;
mod listing;
mod query;
mod signed;
mod table;
mod translate;
mod umr;
mod unmap;

use std::ops::Range;
use std::sync::Arc;

use umlx5_fabric::{Board, Member, Place, Space};
use umlx5_hw::mkey::{AccessMode, MTT_SIZE, MkeyContext, OCTOWORD, Rights, TABLE_ALIGN};
use umlx5_hw::{Mkey, PAGE_SHIFT};

pub(crate) use grant::{Access, Grant, KeyNotice};
pub(crate) use umr::Umr;
pub use unmap::MemoryChange;

use crate::model::Capabilities;
use crate::segment::Segments;
use crate::signature::{Psvs, Signing};
use crate::transport::MIN_SPLIT;
use crate::{KeyFault, Refusal, UmrFault};
use table::Table;
use unmap::{Damage, Spans};

struct Key {
    grant: Grant,
    free: bool,
    mode: AccessMode,
    umr_enabled: bool,
    remote_invalidate: bool,
    /// It was enabled with an empty table, so its pages are not pinned and come by page faults.
    on_demand: bool,
    page_shift: u8,
    /// For a key of device memory: where its bytes start.
    device_address: Option<usize>,
    /// The octowords of table that it can hold.
    capacity: usize,
    table: Table,
    /// For a live key of pinned pages: the least range of process addresses that holds them all.
    span: Range<usize>,
    /// The span is the key's bytes, in order.
    flat: bool,
    damage: Option<Box<Damage>>,
    /// For a key that was made for signatures. Its grant then counts the bytes of the wire.
    signing: Option<Box<Signing>>,
}

/// The keys of one open device.
pub(crate) struct Keys {
    member: Arc<Member>,
    caps: Capabilities,
    board: Board<Key>,
    /// Built when the first change of memory is reported, which for some users is never.
    spans: Option<Spans>,
    pub(crate) segments: Segments,
    pub(crate) changes: listing::Changes,
    pub(crate) psvs: Psvs,
}

impl Keys {
    pub(crate) fn new(member: &Arc<Member>, caps: Capabilities) -> Self {
        Self {
            member: member.clone(),
            caps,
            board: Board::new(member, Space::Keys),
            spans: None,
            segments: Segments::default(),
            changes: listing::Changes::default(),
            psvs: Psvs::default(),
        }
    }

    pub(crate) fn scatter(&mut self) {
        self.board.scatter();
    }

    pub(crate) fn count(&self) -> usize {
        self.board.count()
    }

    /// Makes a key, with the start of its table, and returns its index.
    pub(crate) fn create(&mut self, context: &MkeyContext, table: &[u8]) -> Result<u32, Refusal> {
        let device_address = context.is_in_device_memory().then(|| context.start());
        let mode = if device_address.is_some() { AccessMode::PA } else { context.access_mode() };
        let capacity = context.table_octowords().next_multiple_of(TABLE_ALIGN / OCTOWORD);
        let length = if context.length64() { usize::MAX } else { context.length() };
        let mut key = Key {
            grant: Grant {
                key: Mkey::new(0, context.tag()),
                pd: context.pd(),
                qpn: context.qpn(),
                rights: context.rights(),
                start: if device_address.is_some() { 0 } else { context.start() },
                length,
            },
            free: context.free(),
            mode,
            umr_enabled: context.umr_enabled(),
            remote_invalidate: context.remote_invalidate(),
            on_demand: false,
            page_shift: context.page_shift(),
            device_address,
            capacity,
            table: Table::default(),
            span: 0..0,
            flat: false,
            damage: None,
            signing: (context.bsf_octowords() != 0).then(|| {
                Box::new(Signing::new(
                    context.signature_enabled(),
                    context.signature_errors(),
                    length,
                ))
            }),
        };
        if table.len() > capacity * OCTOWORD {
            return Err(UmrFault::Overflow { needed: table.len() / OCTOWORD, capacity }.into());
        }
        if !key.free {
            key.check_geometry(&key.grant, key.page_shift, &self.caps)?;
        }
        key.table.load(0, table);
        let index = self.board.insert(|index| {
            key.grant.key = Mkey::new(index, context.tag());
            key
        })?;
        self.change(index, |_| {});
        if self.changes.are_wanted {
            self.changes.record(None, self.live_key(index));
        }
        Ok(index)
    }

    /// Destroys a key, and returns whether there was one.
    pub(crate) fn destroy(&mut self, index: u32) -> bool {
        self.change(index, Key::set_free);
        self.board.remove(index).is_some()
    }

    pub(crate) fn destroy_all(&mut self) {
        let indices: Vec<u32> = self.board.values().map(|key| key.grant.key.index()).collect();
        indices.into_iter().for_each(|index| _ = self.destroy(index));
    }

    /// Whether peers can use `key` unaided.
    pub(crate) fn is_shown(&self, key: Mkey) -> bool {
        self.board.get(key.index()).is_some() && self.board.is_posted(key.index())
    }

    /// Checks that a peer may invalidate `key`, which [`Self::invalidate`] then does.
    pub(crate) fn check_invalidation(&self, key: Mkey, access: Access) -> Result<(), KeyFault> {
        let found = self.board.get(key.index()).ok_or(KeyFault::Unknown)?;
        found.grant.check_holder(key, access)?;
        if found.remote_invalidate { Ok(()) } else { Err(KeyFault::NoRemoteInvalidation) }
    }

    pub(crate) fn invalidate(&mut self, key: Mkey) {
        self.change(key.index(), Key::set_free);
    }

    /// Ends all use of a key as it is, lets `edit` change it, and puts it to use unless it is free.
    #[inline(always)]
    fn change(&mut self, index: u32, edit: impl FnOnce(&mut Key)) {
        let Some((key, place)) = self.board.entry(index) else { return };
        hide(&self.member, place, index);
        if let Some(spans) = &mut self.spans {
            spans.remove(&key.span, index);
        }
        (key.span, key.flat) = (0..0, false);
        let before = key.if_live();
        edit(key);
        if self.changes.are_wanted {
            self.changes.record(before, key.if_live());
        }
        if key.free {
            return;
        }
        key.survey(self.caps.general.pg());
        if let Some(spans) = &mut self.spans {
            spans.insert(&key.span, index);
        }
        let remote = key.grant.rights.intersects(Rights::REMOTE_READ | Rights::REMOTE_WRITE);
        if key.flat && (remote || key.grant.length >= MIN_SPLIT) && key.damage.is_none() {
            let shared = self.segments.find(&key.span);
            place.post(KeyNotice { grant: key.grant, address: key.span.start, shared }.encode());
        }
    }
}

/// Returns once no peer acts on the notice of the key with `index`.
#[inline(always)]
fn hide(member: &Member, place: Place<'_>, index: u32) {
    if place.withdraw() {
        member.shut_out(|claim| claim.key == index);
    }
}

impl Key {
    /// Checks that the table can hold what `grant` covers, so that a misfit shows when it is bound.
    fn check_geometry(
        &self,
        grant: &Grant,
        page_shift: u8,
        caps: &Capabilities,
    ) -> Result<(), UmrFault> {
        grant.start.checked_add(grant.length.saturating_sub(1)).ok_or(UmrFault::Wraps)?;
        let (largest_page, entry_size) = match self.mode {
            AccessMode::MTT => (caps.host.log_max_page_size(), MTT_SIZE),
            AccessMode::KSM => (umlx5_hw::mkey::MAX_KLM_BYTES.ilog2().to_le_bytes()[0], OCTOWORD),
            _ => return Ok(()),
        };
        if !(PAGE_SHIFT..=largest_page).contains(&page_shift) {
            return Err(UmrFault::PageSize(page_shift));
        }
        let needed = (grant.pages(page_shift) * entry_size).div_ceil(OCTOWORD);
        let capacity = self.capacity;
        if needed > capacity { Err(UmrFault::Overflow { needed, capacity }) } else { Ok(()) }
    }

    /// Works out what makes translation quick.
    #[inline(always)]
    fn survey(&mut self, can_page: bool) {
        match self.mode {
            _ if self.on_demand => {}
            AccessMode::PA => {
                if let Some(first) = self.device_address {
                    (self.span, self.flat) = (first..first + self.grant.length, true);
                }
            }
            AccessMode::MTT | AccessMode::KSM if can_page && self.table.page(0) == 0 => {
                self.on_demand = true;
                self.table.make_sparse();
            }
            AccessMode::MTT if self.grant.length != 0 => {
                let page_size = 1 << self.page_shift;
                let (span, contiguous) =
                    self.table.survey_pages(self.grant.pages(self.page_shift), page_size);
                let first = span.start + (self.grant.start & (page_size - 1));
                self.span = if contiguous { first..first + self.grant.length } else { span };
                self.flat = contiguous;
            }
            AccessMode::KLM => self.table.index_pieces(),
            _ => {}
        }
    }

    #[inline(always)]
    fn set_free(&mut self) {
        (self.free, self.on_demand, self.damage) = (true, false, None);
        // Its pages are about to be unpinned. A list of pieces stays, as on a card.
        if self.mode != AccessMode::KLM {
            self.table.clear();
        }
    }
}
