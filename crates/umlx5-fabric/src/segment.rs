//! Memory of a member's that its peers can map, and so reach with a plain copy.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::BuildHasherDefault;
use std::num::NonZeroU32;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::board::Spread;
use crate::lease::{self, Lease};
use crate::mapping::{Mapping, Shared};
use crate::{Error, Fabric, Member, MemberId, Peer};

/// How many segments of one peer stay mapped.
const VISITED: usize = 1024;

impl Shared for AtomicU8 {}

/// Zeroed, page-aligned memory in a file of the fabric.
pub struct Segment {
    lease: Lease<AtomicU8>,
    number: NonZeroU32,
}

/// A byte in one of a member's segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spot {
    /// The [`Segment::number`].
    pub segment: NonZeroU32,
    /// How far into it.
    pub offset: usize,
}

fn path(fabric: &Fabric, owner: MemberId, number: NonZeroU32) -> PathBuf {
    lease::path(fabric, format_args!("segment-{:x}-{number}", owner.0))
}

impl Segment {
    /// Makes a segment of `length` bytes, all of them backed.
    pub fn new(member: &Member, length: usize) -> Result<Self, Error> {
        loop {
            let made = &member.desk.segments;
            let last = made.try_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_add(1));
            let last = last.map_err(|_| Error::Exhausted("numbers for shared memory"))?;
            let number = NonZeroU32::MIN.saturating_add(last);
            let (path, length) = (path(&member.fabric, member.id(), number), length.max(1));
            if let Some(lease) = Lease::take(path, length, length)? {
                return Ok(Self { lease, number });
            }
        }
    }

    /// Names it among its member's. No number is used twice.
    pub fn number(&self) -> NonZeroU32 {
        self.number
    }

    /// Its addresses in this process.
    pub fn range(&self) -> Range<usize> {
        self.lease.address()..self.lease.address() + self.lease.length()
    }
}

impl Drop for Segment {
    /// Peers may keep their mappings for long, and must not keep the pages with them.
    fn drop(&mut self) {
        self.lease.discard();
    }
}

impl Peer {
    /// Whether it has ever made a segment.
    #[inline]
    pub fn shares_memory(&self) -> bool {
        self.desk.segments.load(Ordering::Relaxed) != 0
    }
}

/// The segments of one peer that are mapped here.
#[derive(Default)]
pub(crate) struct Visited {
    all: HashMap<NonZeroU32, Mapping<AtomicU8>, BuildHasherDefault<Spread>>,
    /// The number, address and length of the one that was found last.
    recent: Option<(NonZeroU32, usize, usize)>,
}

impl Visited {
    /// Where `length` bytes from `spot` on are in this process, until the next call.
    #[inline(always)]
    pub(crate) fn find(
        &mut self,
        fabric: &Fabric,
        owner: MemberId,
        spot: Spot,
        length: usize,
    ) -> Option<usize> {
        if self.recent.is_none_or(|(number, ..)| number != spot.segment) {
            self.recent = self.visit(fabric, owner, spot.segment);
        }
        let (_, address, size) = self.recent?;
        (spot.offset.checked_add(length)? <= size).then(|| address + spot.offset)
    }

    #[inline(never)]
    fn visit(
        &mut self,
        fabric: &Fabric,
        owner: MemberId,
        number: NonZeroU32,
    ) -> Option<(NonZeroU32, usize, usize)> {
        if self.all.len() > VISITED {
            self.all.clear();
        }
        let mapping = match self.all.entry(number) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(lease::visit(&path(fabric, owner, number), 1).ok()??),
        };
        Some((number, mapping.address(), mapping.length()))
    }
}
