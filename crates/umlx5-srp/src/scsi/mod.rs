//! The part of SCSI (SPC-4 and SBC-3) that a disk needs, with no I/O.
//!
//! Decoders take any bytes and never panic.

mod cdb;
mod pages;
mod sense;

pub use cdb::{Cdb, Extent, ModeSense};
pub use pages::{DiskInfo, Page, decode_luns, decode_unmap, encode_luns, encode_unmap};
pub use sense::{Sense, SenseKey};

codes! {
    /// How a command ended.
    Status(u8) {
        GOOD = 0x00,
        CHECK_CONDITION = 0x02,
        BUSY = 0x08,
        RESERVATION_CONFLICT = 0x18,
        TASK_SET_FULL = 0x28,
        TASK_ABORTED = 0x40,
    }
}

/// The address of a logical unit, numbered as Linux numbers it.
pub fn lun_address(lun: u16) -> [u8; 8] {
    (u64::from(lun) << 48).to_be_bytes()
}

/// Undoes [`lun_address`]. An address of several levels has no such number.
pub fn lun_number(address: [u8; 8]) -> Option<u16> {
    let [high, low, 0, 0, 0, 0, 0, 0] = address else { return None };
    Some(u16::from_be_bytes([high, low]))
}

/// The big-endian number at `range`. Bytes past the end count as zero, as in a shortened page.
fn get(bytes: &[u8], range: std::ops::Range<usize>) -> u64 {
    range.fold(0, |sum, index| sum << 8 | u64::from(bytes.get(index).copied().unwrap_or(0)))
}

/// As [`get`], for a field of at most four bytes.
fn get_size(bytes: &[u8], range: std::ops::Range<usize>) -> usize {
    usize::try_from(get(bytes, range)).unwrap_or(usize::MAX)
}

/// Stores `value` at `range`, or all ones if it does not fit, which is how SCSI says so.
fn put(bytes: &mut [u8], range: std::ops::Range<usize>, value: u64) {
    let largest = u64::MAX >> (64 - 8 * range.len());
    let skipped = 8 - range.len();
    bytes[range].copy_from_slice(&value.min(largest).to_be_bytes()[skipped..]);
}
