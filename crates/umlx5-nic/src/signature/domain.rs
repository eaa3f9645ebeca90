//! The blocks of memory or of the wire, and the field that follows each.
//!
//! A field is handled as a number whose highest byte is its first.

use std::sync::atomic::Ordering;

use crc_fast::{CrcAlgorithm, Digest};
use umlx5_hw::signature::{BlockFormat, Dif, SignatureCqe, block_size};

use super::Psv;
use crate::SignatureFault;

/// The most data in a block.
pub(super) const MAX_BLOCK: usize = 4160;
/// `BlockFormat::coverage` where every block has a CRC of its own.
const EVERY_BLOCK: u8 = 1;

const GUARD: u64 = 0xffff << 48;
const APPLICATION_TAG: u64 = 0xffff << 32;
const REFERENCE_TAG: u64 = 0xffff_ffff;

#[derive(Clone, Copy)]
enum Guard {
    Crc(CrcAlgorithm),
    IpChecksum,
}

struct Protection {
    guard: Guard,
    /// Set where the field has tags.
    dif: Option<Dif>,
    /// What `psv` is for every block but the first.
    refresh: u64,
    psv: Psv,
}

pub(super) struct Domain {
    /// The bytes of data in a block. With no fields, all data is one block that never ends.
    pub(super) block: usize,
    /// The bytes of a field.
    pub(super) field: usize,
    protection: Option<Protection>,
}

impl Domain {
    pub(super) fn parse(
        size: u8,
        format: BlockFormat,
        dif: Dif,
        psv: impl FnOnce(u32) -> Result<Psv, SignatureFault>,
    ) -> Result<Self, SignatureFault> {
        if size == 0 {
            return Ok(Self { block: usize::MAX, field: 0, protection: None });
        }
        let block = block_size(size).ok_or(SignatureFault::Unsupported("this block size"))?;
        let dif = Some(dif).filter(Dif::valid);
        let (guard, field) = match (dif, format.crc(), format.coverage()) {
            (Some(dif), ..) if dif.repeats() && dif.guard() == 1 => {
                (Guard::Crc(CrcAlgorithm::Crc16T10Dif), 8)
            }
            (Some(dif), ..) if dif.repeats() && dif.guard() == 2 => (Guard::IpChecksum, 8),
            // Fibre Channel's, which is Ethernet's with the bits in the other order.
            (None, 2, EVERY_BLOCK) => (Guard::Crc(CrcAlgorithm::Crc32Bzip2), 4),
            (None, 4, EVERY_BLOCK) => (Guard::Crc(CrcAlgorithm::Crc32Iscsi), 4),
            // XP10's, which NVMe took over.
            (None, 5, EVERY_BLOCK) => (Guard::Crc(CrcAlgorithm::Crc64Nvme), 8),
            _ => return Err(SignatureFault::Unsupported("this kind of field")),
        };
        let refresh = match dif {
            Some(dif) => {
                let tags = u64::from(dif.application_tag()) << 32 | u64::from(dif.reference_tag());
                if dif.ones_seed() { GUARD | tags } else { tags }
            }
            None if format.zero_seed() => 0,
            None => u64::MAX,
        };
        let protection = Protection { guard, dif, refresh, psv: psv(format.psv())? };
        Ok(Self { block, field, protection: Some(protection) })
    }

    /// How much data comes before `position`, and how far into a field that is.
    pub(super) fn data_before(&self, position: usize) -> (usize, Option<usize>) {
        let stride = self.block + self.field;
        let (blocks, within) = (position / stride, position % stride);
        (blocks * self.block + within.min(self.block), within.checked_sub(self.block))
    }

    /// Where byte `data` of the data lies.
    #[inline]
    pub(super) fn position_of(&self, data: usize) -> usize {
        if self.field == 0 { data } else { data.saturating_add(data / self.block * self.field) }
    }

    /// How much data from byte `data` on comes before a field.
    #[inline]
    pub(super) fn unbroken(&self, data: usize) -> usize {
        if self.field == 0 { usize::MAX } else { self.block - data % self.block }
    }

    /// The first byte of data in the block of byte `data`. With no fields, none before it matters.
    pub(super) fn block_start(&self, data: usize) -> usize {
        if self.field == 0 { data } else { data - data % self.block }
    }

    /// The field of block `index`, whose data is `bytes`.
    #[inline(always)]
    pub(super) fn field_for(&self, index: usize, bytes: &[u8]) -> u64 {
        let Some(Protection { guard, dif, refresh, psv }) = &self.protection else { return 0 };
        let first = psv.load(Ordering::Relaxed);
        let start = if index == 0 { first } else { *refresh };
        let crc = |algorithm, usual_seed, seed| match seed == usual_seed {
            // Making a digest takes as long as a small block does.
            true => crc_fast::checksum(algorithm, bytes),
            false => {
                let mut digest = Digest::new_with_init_state(algorithm, seed);
                digest.update(bytes);
                digest.finalize()
            }
        };
        let ones = u64::from(u32::MAX);
        let guard = match *guard {
            Guard::IpChecksum => ip_checksum(start >> 48, bytes) << 48,
            Guard::Crc(kind @ CrcAlgorithm::Crc16T10Dif) => crc(kind, 0, start >> 48) << 48,
            Guard::Crc(kind @ CrcAlgorithm::Crc32Bzip2) => crc(kind, ones, start >> 32) << 32,
            // The reflected ones have their lowest byte first.
            Guard::Crc(kind @ CrcAlgorithm::Crc32Iscsi) => {
                crc(kind, ones, start >> 32).swap_bytes()
            }
            Guard::Crc(kind) => crc(kind, u64::MAX, start).swap_bytes(),
        };
        dif.map_or(guard, |dif| {
            let reference = if dif.counts() { first.wrapping_add(index as u64) } else { start };
            guard | start & APPLICATION_TAG | reference & REFERENCE_TAG
        })
    }

    /// The report on a field that was `found`, if its `checked` bits are not those `computed`.
    #[inline]
    pub(super) fn judge(&self, found: u64, computed: u64, checked: u64) -> Option<SignatureCqe> {
        let (wrong, report) = ((found ^ computed) & checked, SignatureCqe::new());
        let Some(dif) = self.protection.as_ref().filter(|_| wrong != 0)?.dif else {
            return Some(report.with_bad_guard(true));
        };
        let all_ones = |tags| found & tags == tags;
        if dif.application_tag_escapes() && all_ones(APPLICATION_TAG)
            || dif.both_tags_escape() && all_ones(APPLICATION_TAG | REFERENCE_TAG)
        {
            None
        } else if wrong & GUARD != 0 {
            Some(report.with_bad_guard(true))
        } else if wrong & u64::from(dif.application_mask()) << 32 != 0 {
            Some(report.with_bad_application_tag(true))
        } else {
            (wrong & REFERENCE_TAG != 0).then(|| report.with_bad_reference_tag(true))
        }
    }
}

/// RFC 1071, on a whole number of 32-bit words.
fn ip_checksum(seed: u64, bytes: &[u8]) -> u64 {
    let words = bytes.as_chunks().0.iter().map(|word| u64::from(u32::from_be_bytes(*word)));
    let mut sum = seed + words.sum::<u64>();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum ^ 0xffff
}
