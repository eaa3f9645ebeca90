//! Moving bytes of the wire through a signature key.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use umlx5_hw::Mkey;
use umlx5_hw::cq::CqeKind;
use umlx5_hw::signature::SignatureCqe;

use super::domain::{Domain, MAX_BLOCK};
use super::{Format, Signing};
use crate::Inaccessible;
use crate::memory::{Cursor, Pieces};
use crate::transport::halves;

/// Where a bad field is noted until it can be put in a CQ.
pub(crate) type Reporter<'a> = &'a dyn Fn(SignatureCqe);

/// One access through a signature key.
pub(crate) struct Passage {
    key: Mkey,
    format: Arc<Format>,
    errors: Arc<AtomicBool>,
    expected_errors: bool,
    /// The bytes of [`Format::memory_for`] the access.
    pub(crate) memory: Pieces,
    /// Where they start.
    memory_start: usize,
}

impl Passage {
    /// An access whose memory, from `memory_start` on, is yet to be added.
    pub(crate) fn new(
        key: Mkey,
        signing: &Signing,
        format: &Arc<Format>,
        memory_start: usize,
    ) -> Self {
        Self {
            key,
            format: format.clone(),
            errors: signing.errors.clone(),
            expected_errors: signing.expected_errors,
            memory: Pieces::default(),
            memory_start,
        }
    }

    /// Fills `bytes` with those of the wire from `start` on.
    ///
    /// All data moves before any field is worked out, here and in [`Self::write`]. The processor can
    /// then overlap the CRCs of several blocks, and none waits for a copy.
    pub(crate) fn read(
        &self,
        start: usize,
        bytes: &mut [u8],
        report: Reporter<'_>,
    ) -> Result<(), Inaccessible> {
        let (walk, Format { memory, wire, copied, .. }) = (self.walk(report), &*self.format);
        let steps = Steps::new(&self.format, start, bytes.len());
        for step in steps.clone().filter(|step| step.in_field.is_none()) {
            walk.memory.read(walk.place_of(step.data), &mut bytes[step.bytes])?;
        }
        for step in steps {
            if let Some(block) = step.ends_memory_block {
                walk.check(memory, block, walk.stored_field(block)?)?;
            }
            let Some((block, within)) = step.in_field else { continue };
            let incoming = if *copied == 0 { 0 } else { walk.stored_field(block)? };
            let field = walk.outgoing_field(wire, block, incoming)?.to_be_bytes();
            copy_field(&mut bytes[step.bytes.clone()], &field[within..][..step.bytes.len()]);
        }
        Ok(())
    }

    /// Takes `bytes` as those of the wire from `start` on.
    pub(crate) fn write(
        &self,
        start: usize,
        bytes: &[u8],
        report: Reporter<'_>,
    ) -> Result<(), Inaccessible> {
        let (walk, Format { memory, wire, copied, begun, .. }) = (self.walk(report), &*self.format);
        let steps = Steps::new(&self.format, start, bytes.len());
        for step in steps.clone().filter(|step| step.in_field.is_none()) {
            walk.memory.write(walk.place_of(step.data), &bytes[step.bytes])?;
        }
        for step in steps {
            if let Some(block) = step.ends_memory_block.filter(|_| *copied == 0) {
                walk.store_field(block, walk.computed_field(memory, block)?)?;
            }
            let Some((block, within)) = step.in_field else { continue };
            let mut field =
                if within == 0 { 0 } else { begun.load(Ordering::Relaxed) }.to_be_bytes();
            let end = within + step.bytes.len();
            copy_field(&mut field[within..end], &bytes[step.bytes]);
            let field = u64::from_be_bytes(field);
            if end < wire.field {
                begun.store(field, Ordering::Relaxed);
                continue;
            }
            walk.check(wire, block, field)?;
            if *copied != 0 {
                walk.store_field(block, walk.outgoing_field(memory, block, field)?)?;
            }
        }
        Ok(())
    }

    fn walk<'a>(&'a self, report: Reporter<'a>) -> Walk<'a> {
        Walk { passage: self, memory: self.memory.cursor(), report, gathered: Cell::default() }
    }
}

/// A whole field is one store, where `memcpy` would be a call.
#[inline(always)]
fn copy_field(target: &mut [u8], source: &[u8]) {
    match (target.first_chunk_mut::<8>(), source.first_chunk()) {
        (Some(target), Some(source)) => *target = *source,
        _ => target.copy_from_slice(source),
    }
}

/// Bytes of the wire that are all data of one block in either domain, or all part of one field.
struct Step {
    /// How much data comes before.
    data: usize,
    /// Which of the access's bytes they are.
    bytes: Range<usize>,
    /// The block on the wire whose field it is, and how far into that.
    in_field: Option<(usize, usize)>,
    /// The block of memory whose last data this is.
    ends_memory_block: Option<usize>,
}

#[derive(Clone)]
struct Steps<'a> {
    format: &'a Format,
    data: usize,
    /// How far into a field the next byte is.
    in_field: Option<usize>,
    bytes: Range<usize>,
    /// The blocks that the next data lies in.
    wire_block: usize,
    memory_block: usize,
}

impl<'a> Steps<'a> {
    fn new(format: &'a Format, start: usize, length: usize) -> Self {
        let (data, in_field) = format.wire.data_before(start);
        let (wire_block, memory_block) = (data / format.wire.block, data / format.memory.block);
        Self { format, data, in_field, bytes: 0..length, wire_block, memory_block }
    }
}

impl Iterator for Steps<'_> {
    type Item = Step;

    #[inline(always)]
    fn next(&mut self) -> Option<Step> {
        let (Format { memory, wire, .. }, data) = (self.format, self.data);
        let in_field = self.in_field.take().map(|within| (self.wire_block - 1, within));
        let mut ends_memory_block = None;
        let length;
        if let Some((_, within)) = in_field {
            length = self.bytes.len().min(wire.field - within);
        } else {
            let memory_end = (self.memory_block + 1) * memory.block;
            let wire_end = (self.wire_block + 1) * wire.block;
            length = self.bytes.len().min(memory_end.min(wire_end) - data);
            self.data += length;
            if self.data == memory_end {
                ends_memory_block = Some(self.memory_block);
                self.memory_block += 1;
            }
            if self.data == wire_end {
                (self.in_field, self.wire_block) = (Some(0), self.wire_block + 1);
            }
        }
        let bytes = self.bytes.start..self.bytes.start + length;
        self.bytes.start = bytes.end;
        (length != 0).then_some(Step { data, bytes, in_field, ends_memory_block })
    }
}

/// The blocks and fields of a passage's memory.
struct Walk<'a> {
    passage: &'a Passage,
    memory: Cursor<'a>,
    report: Reporter<'a>,
    /// Room for a block that lies in several places.
    gathered: Cell<Vec<u8>>,
}

impl Walk<'_> {
    /// Where in the passage's memory byte `data` of the data lies.
    #[inline]
    fn place_of(&self, data: usize) -> usize {
        self.passage.format.memory.position_of(data) - self.passage.memory_start
    }

    fn place_of_field(&self, block: usize) -> usize {
        let memory = &self.passage.format.memory;
        block * (memory.block + memory.field) + memory.block - self.passage.memory_start
    }

    fn stored_field(&self, block: usize) -> Result<u64, Inaccessible> {
        let (mut field, length) = ([0; 8], self.passage.format.memory.field);
        self.memory.read(self.place_of_field(block), &mut field[..length])?;
        Ok(u64::from_be_bytes(field))
    }

    fn store_field(&self, block: usize, field: u64) -> Result<(), Inaccessible> {
        let length = self.passage.format.memory.field;
        self.memory.write(self.place_of_field(block), &field.to_be_bytes()[..length])
    }

    /// The field that `block` of `domain` should have.
    #[inline(always)]
    fn computed_field(&self, domain: &Domain, block: usize) -> Result<u64, Inaccessible> {
        let first = block * domain.block;
        if self.passage.format.memory.unbroken(first) >= domain.block
            && let Some(bytes) = self.memory.view(self.place_of(first), domain.block)
        {
            return Ok(domain.field_for(block, bytes));
        }
        self.gathered_field(domain, block)
    }

    #[inline(never)]
    fn gathered_field(&self, domain: &Domain, block: usize) -> Result<u64, Inaccessible> {
        let (first, memory) = (block * domain.block, &self.passage.format.memory);
        let (mut gathered, mut done) = (self.gathered.take(), 0);
        gathered.resize(MAX_BLOCK, 0);
        while done < domain.block {
            let length = memory.unbroken(first + done).min(domain.block - done);
            self.memory.read(self.place_of(first + done), &mut gathered[done..][..length])?;
            done += length;
        }
        let field = domain.field_for(block, &gathered[..domain.block]);
        self.gathered.set(gathered);
        Ok(field)
    }

    /// The field for `block` of `domain`, with what is carried over from the `incoming` one.
    #[inline(always)]
    fn outgoing_field(
        &self,
        domain: &Domain,
        block: usize,
        incoming: u64,
    ) -> Result<u64, Inaccessible> {
        let copied = self.passage.format.copied;
        let is_all = copied.leading_ones() as usize >= 8 * domain.field;
        let computed = if is_all { 0 } else { self.computed_field(domain, block)? };
        Ok(incoming & copied | computed & !copied)
    }

    /// Reports the field that was `found` if it is wrong, unless software has yet to hear of another.
    #[inline(always)]
    fn check(&self, domain: &Domain, block: usize, found: u64) -> Result<(), Inaccessible> {
        let Passage { key, format, errors, expected_errors, .. } = self.passage;
        if format.checked == 0 || errors.load(Ordering::Relaxed) != *expected_errors {
            return Ok(());
        }
        let computed = self.computed_field(domain, block)?;
        let Some(report) = domain.judge(found, computed, format.checked) else { return Ok(()) };
        errors.store(!expected_errors, Ordering::Relaxed);
        let ((found_low, found_high), (computed_low, computed_high)) =
            (halves(found), halves(computed));
        (self.report)(
            report
                .with_kind(CqeKind::SIGNATURE_ERROR)
                .with_key(*key)
                .with_in_memory(std::ptr::eq(domain, &format.memory))
                .with_offset(block * (domain.block + domain.field))
                .with_found_high(found_high)
                .with_found_low(found_low)
                .with_computed_high(computed_high)
                .with_computed_low(computed_low),
        );
        Ok(())
    }
}
