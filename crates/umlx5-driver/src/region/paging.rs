//! On-demand paging: keys that start empty, and are loaded as the card faults on them.
//!
//! A table entry is a process address, so it stays right whatever is mapped there later, and nothing
//! ever has to be invalidated: the card finds out at each access whether the page is there. For the
//! same reason a fault can load the entries around it, mapped or not.
//!
//! An implicit region, which covers the whole process, is a key of equal pieces (KSM). Each piece is
//! an explicit region, made when it is first touched.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Weak, mpsc};

use umlx5_hw::command::{Command, ObjectOut, ResumeIn};
use umlx5_hw::mkey::{AccessMode, Klm, MTT_SIZE, OCTOWORD, Rights, TABLE_ALIGN};
use umlx5_hw::wqe::UmrFlags;
use umlx5_hw::{Event, Mkey, PAGE_SHIFT, PAGE_SIZE};

use super::loaded::Loaded;
use super::{Backing, Region, Registration, plan};
use crate::events::{Subject, Subscription};
use crate::firmware::Firmware;
use crate::key::{self, Key};
use crate::sync::{Mutex, lock};
use crate::umr::{Table, Umr};
use crate::{Device, Error, Pd};

/// A fault loads whole windows of this many pages, so that a stream faults once in 2 MiB.
const WINDOW: usize = 512;
/// What a process can address with four levels of page tables, as in Linux's implicit regions.
const ADDRESS_SPACE: usize = 1 << 47;
/// The size of an implicit region's pieces, whose keys are the largest that the cache has.
const PIECE_SHIFT: u8 = 29;

impl Device {
    /// Whether regions can be paged on demand. That takes UMRs on page addresses.
    pub fn pages_on_demand(&self) -> bool {
        self.caps().pg() && !self.by_handle && plan::umr_can_load(self.caps(), false)
    }

    /// Whether one such region can cover the whole process.
    pub fn pages_implicitly(&self) -> bool {
        self.pages_on_demand()
            && self.caps().umr_extended_translation_offset()
            && plan::umr_can_load(self.caps(), true)
    }
}

pub(super) fn check_supported(device: &Device) -> Result<(), Error> {
    if device.pages_on_demand() {
        Ok(())
    } else {
        Err(Error::NotPageable("it has no paging that UMRs can serve"))
    }
}

pub(super) fn register_implicit(pd: &Arc<Pd>, registration: Registration) -> Result<Region, Error> {
    let device = &pd.device;
    check_supported(device)?;
    crate::error::needs(device.pages_implicitly(), "paging the whole process on demand")?;
    if registration.iova != 0 {
        return Err(Error::Invalid {
            what: "the I/O address of an implicit region",
            value: registration.iova,
        });
    }
    let context = key::blank(pd.number(), AccessMode::KSM, ADDRESS_SPACE >> PIECE_SHIFT)?
        .with_free(false)
        .with_rights(plan::effective_rights(registration.rights, device.caps())?)
        .with_page_shift(PIECE_SHIFT)
        .with_length(ADDRESS_SPACE);
    let key = device.cache.making_room(|| Key::create(&device.firmware, context, &[]))?;
    let paged = Paged::start(
        pd,
        key.number(),
        Registration { length: ADDRESS_SPACE, ..registration },
        true,
    )?;
    Ok(Region::around(pd, Loaded::complete(key), Backing::Paged(paged), registration))
}

/// A live on-demand key.
pub(super) struct Paged {
    key: Mkey,
    registration: Registration,
    implicit: bool,
    /// Held while the key is being loaded. `None` once it must not be any more.
    live: Mutex<Option<Live>>,
}

struct Live {
    pd: Arc<Pd>,
    /// The pieces of an implicit region, by their place in its table.
    pieces: BTreeMap<usize, Region>,
}

impl Paged {
    pub(super) fn start(
        pd: &Arc<Pd>,
        key: Mkey,
        registration: Registration,
        implicit: bool,
    ) -> Result<Arc<Self>, Error> {
        let live = Mutex::new(Some(Live { pd: pd.clone(), pieces: BTreeMap::new() }));
        let paged = Arc::new(Self { key, registration, implicit, live });
        pd.device.pager.add(&pd.device.firmware, &paged)?;
        Ok(paged)
    }

    /// Returns once no load is under way or will be, with the regions that the key points to.
    pub(super) fn stop(&self) -> Vec<Region> {
        let Some(live) = lock(&self.live).take() else { return Vec::new() };
        lock(&live.pd.device.pager.regions).remove(&self.key);
        live.pieces.into_values().collect()
    }

    /// Loads the entries for these I/O addresses, if their memory is mapped for the access.
    pub(super) fn load(&self, range: Range<usize>, write: bool) -> Result<(), Error> {
        let Registration { address, length, iova, .. } = self.registration;
        let offset = range.start.checked_sub(iova).filter(|_| range.end - iova <= length);
        let offset = offset.ok_or(Error::Outside { address: range.start, length: range.len() })?;
        let mut live = lock(&self.live);
        let live = live.as_mut().ok_or(Error::Lost(self.key))?;
        let memory = crate::pin::range_of(address + offset, range.len())?;
        live.pd.device.hca().probe(memory, write, live.pd.number())?;
        match self.implicit {
            true => self.load_pieces(live, range, write),
            false => self.load_pages(&live.pd.device, range),
        }
    }

    fn load_pages(&self, device: &Device, range: Range<usize>) -> Result<(), Error> {
        let Registration { address, length, iova, .. } = self.registration;
        let page = |io_address: usize| (io_address >> PAGE_SHIFT) - (iova >> PAGE_SHIFT);
        let end =
            (page(range.end - 1) + 1).next_multiple_of(WINDOW).min(page(iova + length - 1) + 1);
        let (per_chunk, mut table) = (Umr::MAX_TABLE / MTT_SIZE, Table::default());
        for first in (page(range.start) / WINDOW * WINDOW..end).step_by(per_chunk) {
            table.clear();
            table.push_pages(
                (address / PAGE_SIZE + first) * PAGE_SIZE,
                PAGE_SHIFT,
                per_chunk.min(end - first),
            );
            self.update(device, &table, first * MTT_SIZE)?;
        }
        Ok(())
    }

    fn load_pieces(&self, live: &mut Live, range: Range<usize>, write: bool) -> Result<(), Error> {
        for place in range.start >> PIECE_SHIFT..=(range.end - 1) >> PIECE_SHIFT {
            let (start, length) = (place << PIECE_SHIFT, 1 << PIECE_SHIFT);
            if !live.pieces.contains_key(&place) {
                let rights = self.registration.rights & Rights::LOCAL_WRITE;
                let piece =
                    Registration { address: start, length, iova: start, rights, on_demand: true };
                // SAFETY: it is part of what the implicit region's maker vouched for.
                live.pieces.insert(place, unsafe { Region::register(&live.pd, piece) }?);
            }
            let within = range.start.max(start)..range.end.min(start + length);
            live.pieces[&place].prefetch(within.start, within.len(), write)?;
            self.link(live, place)?;
        }
        Ok(())
    }

    /// Points the table at the piece in `place`. Its neighbours share a block, and are loaded again.
    fn link(&self, live: &Live, place: usize) -> Result<(), Error> {
        const PER_BLOCK: usize = TABLE_ALIGN / OCTOWORD;
        let (first, mut table) = (place / PER_BLOCK * PER_BLOCK, Table::default());
        for place in first..first + PER_BLOCK {
            let entry = |piece: &Region| {
                Klm::new().with_key(piece.key()).with_address(place << PIECE_SHIFT)
            };
            table.push(&live.pieces.get(&place).map_or(Klm::new(), entry));
        }
        self.update(&live.pd.device, &table, first * OCTOWORD)
    }

    fn update(&self, device: &Device, table: &Table, offset: usize) -> Result<(), Error> {
        device.umr.run(Umr::on(self.key).flagged(UmrFlags::EXPECT_LIVE).loading(
            table,
            offset,
            device.umr.table_key(),
        ))
    }
}

type Regions = Mutex<HashMap<Mkey, Arc<Paged>>>;

/// Serves a device's page faults, on a thread that starts with its first on-demand region. Events
/// arrive on threads that may be waiting for a UMR themselves.
#[derive(Default)]
pub(crate) struct Pager {
    regions: Arc<Regions>,
    /// The thread ends with this, and holds nothing while it waits.
    subscription: Mutex<Option<Subscription>>,
}

impl Pager {
    fn add(&self, firmware: &Arc<Firmware>, paged: &Arc<Paged>) -> Result<(), Error> {
        let mut subscription = lock(&self.subscription);
        if subscription.is_none() {
            let (sender, faults) = mpsc::channel();
            let (card, regions) = (Arc::downgrade(firmware), self.regions.clone());
            let serve_all =
                move || faults.into_iter().for_each(|fault| serve(fault, &card, &regions));
            umlx5_hw::spawn_quiet("umlx5-pager", serve_all)
                .map_err(|error| Error::Thread(error.kind()))?;
            let listener = Arc::new(move |fault| drop(sender.send(fault)));
            *subscription = Some(firmware.events.subscribe(Subject::PageFaults, listener));
        }
        lock(&self.regions).insert(paged.key, paged.clone());
        Ok(())
    }
}

fn serve(event: Event, firmware: &Weak<Firmware>, regions: &Regions) {
    let Event::PageFault { qpn, token, key, range, write } = event else { return };
    let paged = lock(regions).get(&key).cloned();
    let loaded = paged.is_some_and(|paged| paged.load(range, write).is_ok());
    let resume =
        ResumeIn::new().with_command(Command::PAGE_FAULT_RESUME).with_qpn(qpn).with_token(token);
    // It is refused if the queue pair has failed or gone in the meantime, which is as good.
    let _ =
        firmware.upgrade().map(|firmware| firmware.call::<ObjectOut>(&resume.with_error(!loaded)));
}
