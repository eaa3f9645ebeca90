//! Signature keys: T10-DIF and CRC fields that are added, checked or stripped as data moves.
//!
//! Such a key is addressed in the bytes of the wire. A packet may start and end anywhere in a block, so
//! a field is always worked out from the block as it lies in memory. A bad field stops nothing: the
//! transfer goes on, and an entry in the CQ tells of it.

mod domain;
mod transfer;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use umlx5_hw::Pdn;
use umlx5_hw::signature::{Bsf, PsvSegment};

use crate::SignatureFault;
use domain::Domain;
pub(crate) use transfer::Passage;

/// `Bsf::size` for a format with its T10-DIF settings inline.
const WITH_INLINE: u8 = 2;

/// What the first block of a domain starts from: a field, with the seed in the guard's place.
type Psv = Arc<AtomicU64>;

/// The PSVs of one open device.
#[derive(Default)]
pub(crate) struct Psvs {
    all: HashMap<u32, (Pdn, Psv)>,
    last: u32,
}

impl Psvs {
    pub(crate) fn count(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn create(&mut self, pd: Pdn) -> u32 {
        let number = crate::command::next_free(&mut self.last, |psv| self.all.contains_key(&psv));
        self.all.insert(number, (pd, Psv::default()));
        number
    }

    /// Returns whether there was one. A key that uses it keeps its last value.
    pub(crate) fn destroy(&mut self, number: u32) -> bool {
        self.all.remove(&number).is_some()
    }

    pub(crate) fn set(&self, request: &PsvSegment, pd: Pdn) -> Result<(), SignatureFault> {
        self.find(request.psv(), pd).map(|psv| psv.store(request.value(), Ordering::Relaxed))
    }

    fn find(&self, number: u32, pd: Pdn) -> Result<&Psv, SignatureFault> {
        let found = self.all.get(&number).filter(|(owner, _)| *owner == pd);
        found.map(|(_, psv)| psv).ok_or(SignatureFault::Psv(number))
    }
}

/// What a key that was made for signatures has besides.
#[derive(Clone)]
pub(crate) struct Signing {
    format: Option<Arc<Format>>,
    pub(crate) enabled: bool,
    /// The key's length as software set it, in the bytes of memory.
    pub(crate) memory_length: usize,
    /// The lowest bit of one more than the errors that it has reported.
    errors: Arc<AtomicBool>,
    /// What software takes that to be. While they differ, it has yet to hear of the last one.
    pub(crate) expected_errors: bool,
}

impl Signing {
    pub(crate) fn new(enabled: bool, expected_errors: bool, memory_length: usize) -> Self {
        let errors = Arc::new(AtomicBool::new(true));
        Self { format: None, enabled, memory_length, errors, expected_errors }
    }

    pub(crate) fn load(&mut self, bsf: &Bsf, psvs: &Psvs, pd: Pdn) -> Result<(), SignatureFault> {
        Format::parse(bsf, psvs, pd).map(|format| self.format = Some(Arc::new(format)))
    }

    /// The format that applies now.
    pub(crate) fn format(&self) -> Option<&Arc<Format>> {
        self.format.as_ref().filter(|_| self.enabled)
    }

    /// How many bytes the key covers.
    pub(crate) fn wire_length(&self) -> usize {
        self.format().map_or(self.memory_length, |format| {
            // A block that has no room for its field stays unfinished.
            let (data, in_field) = format.memory.data_before(self.memory_length);
            format.wire.position_of(data - usize::from(in_field.is_some()))
        })
    }
}

/// How a key's data is laid out in memory and on the wire.
pub(crate) struct Format {
    memory: Domain,
    wire: Domain,
    /// The bits of an incoming field that are checked.
    checked: u64,
    /// Those that are carried over to the outgoing field.
    copied: u64,
    /// The start of a field on the wire that a packet has ended in.
    begun: AtomicU64,
}

impl Format {
    fn parse(bsf: &Bsf, psvs: &Psvs, pd: Pdn) -> Result<Self, SignatureFault> {
        if bsf.size() != WITH_INLINE || bsf.covered() != u32::MAX || bsf.extension() != [0; 16] {
            return Err(SignatureFault::Unsupported(
                "anything but block signatures on a whole key",
            ));
        }
        let (wire_size, copied) =
            if bsf.same_structure() { (bsf.memory(), bsf.wire()) } else { (bsf.wire(), 0) };
        let psv = |number| psvs.find(number, pd).cloned();
        let memory = Domain::parse(bsf.memory(), bsf.memory_format(), bsf.memory_dif(), psv)?;
        let wire = Domain::parse(wire_size, bsf.wire_format(), bsf.wire_dif(), psv)?;
        if bsf.same_structure() && memory.field != wire.field {
            return Err(SignatureFault::Unsupported("copying between different kinds of field"));
        }
        let (checked, copied) = (bytes_of(bsf.check_mask()), bytes_of(copied));
        Ok(Self { memory, wire, checked, copied, begun: AtomicU64::new(0) })
    }

    /// The bytes of memory that these bytes of the wire depend on.
    pub(crate) fn memory_for(&self, wire: &Range<usize>) -> Range<usize> {
        let [first, end] = [wire.start, wire.end].map(|offset| self.wire.data_before(offset).0);
        // The start may lie in a field, which belongs to the data before it.
        let first = first.saturating_sub(1);
        let first = self.wire.block_start(first).min(self.memory.block_start(first));
        self.memory.position_of(first)..self.memory.position_of(end)
    }
}

/// Widens each bit of `mask` to a byte.
fn bytes_of(mask: u8) -> u64 {
    (0..8).filter(|bit| mask >> bit & 1 != 0).map(|bit| 0xff << (8 * bit)).sum()
}
