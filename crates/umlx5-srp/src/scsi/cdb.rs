//! Command descriptor blocks.

use super::{Page, Sense, get, get_size, put};

const TEST_UNIT_READY: u8 = 0x00;
const REQUEST_SENSE: u8 = 0x03;
const READ_6: u8 = 0x08;
const WRITE_6: u8 = 0x0a;
const INQUIRY: u8 = 0x12;
const MODE_SENSE_6: u8 = 0x1a;
const READ_CAPACITY_10: u8 = 0x25;
const READ_10: u8 = 0x28;
const WRITE_10: u8 = 0x2a;
const SYNCHRONIZE_CACHE_10: u8 = 0x35;
const WRITE_SAME_10: u8 = 0x41;
const UNMAP: u8 = 0x42;
const MODE_SENSE_10: u8 = 0x5a;
const READ_16: u8 = 0x88;
const WRITE_16: u8 = 0x8a;
const SYNCHRONIZE_CACHE_16: u8 = 0x91;
const WRITE_SAME_16: u8 = 0x93;
const SERVICE_ACTION_IN_16: u8 = 0x9e;
const REPORT_LUNS: u8 = 0xa0;
const READ_12: u8 = 0xa8;
const WRITE_12: u8 = 0xaa;

/// A service action.
const READ_CAPACITY_16: u8 = 0x10;

/// In the second byte.
const FUA: u8 = 0x08;
const UNMAP_BIT: u8 = 0x08;
const PROTECTION: u8 = 0xe0;
const NO_BLOCK_DESCRIPTOR: u8 = 0x08;
const LONG_ADDRESSES: u8 = 0x10;
/// In the control byte: auto contingent allegiance and linked commands.
const NACA_OR_LINK: u8 = 0x05;

/// A run of logical blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// The address of the first.
    pub start: u64,
    /// How many there are.
    pub blocks: u64,
}

/// What a MODE SENSE asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ModeSense {
    /// It is the command of ten bytes.
    pub long: bool,
    /// The size of the block descriptor that it wants: 0, 8 or 16.
    pub descriptor: usize,
    /// The current, changeable, default or saved values: 0 to 3.
    pub control: u8,
    /// The page, or 0x3f for all.
    pub page: u8,
    /// The subpage, or 0xff for all.
    pub subpage: u8,
}

/// A command. `room` is its allocation length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are the standards'")]
pub enum Cdb {
    TestUnitReady,
    RequestSense { descriptor_format: bool, room: usize },
    Inquiry { page: Option<Page>, room: usize },
    ModeSense { asked: ModeSense, room: usize },
    ReadCapacity10,
    ReadCapacity16 { room: usize },
    ReportLuns { select: u8, room: usize },
    Read { extent: Extent, fua: bool },
    Write { extent: Extent, fua: bool },
    WriteSame { extent: Extent, unmap: bool },
    Unmap { length: usize },
    SynchronizeCache(Extent),
}

/// Where the address, the count and the control byte are, by the size that an operation's group has.
fn places(operation: u8) -> (std::ops::Range<usize>, std::ops::Range<usize>, usize) {
    match operation >> 5 {
        0 => (1..4, 4..5, 5),
        1 | 2 => (2..6, 7..9, 9),
        5 => (2..6, 6..10, 11),
        _ => (2..10, 10..14, 15),
    }
}

impl Cdb {
    /// Decodes `cdb`, or says what is wrong with it. An option that is not carried out is wrong.
    pub fn decode(cdb: &[u8; 16]) -> Result<Self, Sense> {
        let [operation, flags, page, subpage, ..] = *cdb;
        let (address, count, control) = places(operation);
        let extent = Extent { start: get(cdb, address), blocks: get(cdb, count.clone()) };
        let (room, fua) = (get_size(cdb, count), flags & FUA != 0);
        let (command, forbidden) = match operation {
            TEST_UNIT_READY => (Self::TestUnitReady, 0),
            REQUEST_SENSE => (Self::RequestSense { descriptor_format: flags & 1 != 0, room }, 0),
            INQUIRY if flags & 1 == 0 && page != 0 => return Err(Sense::INVALID_FIELD),
            INQUIRY => {
                let (page, room) = ((flags & 1 != 0).then_some(Page(page)), get_size(cdb, 3..5));
                (Self::Inquiry { page, room }, 0x02)
            }
            MODE_SENSE_6 | MODE_SENSE_10 => {
                let long = operation == MODE_SENSE_10;
                let size = if long && flags & LONG_ADDRESSES != 0 { 16 } else { 8 };
                let descriptor = if flags & NO_BLOCK_DESCRIPTOR == 0 { size } else { 0 };
                let (control, page) = (page >> 6, page & 0x3f);
                let asked = ModeSense { long, descriptor, control, page, subpage };
                (Self::ModeSense { asked, room }, 0)
            }
            READ_CAPACITY_10 => (Self::ReadCapacity10, 0),
            SERVICE_ACTION_IN_16 => match flags & 0x1f {
                READ_CAPACITY_16 => (Self::ReadCapacity16 { room }, 0),
                _ => return Err(Sense::INVALID_FIELD),
            },
            REPORT_LUNS => (Self::ReportLuns { select: page, room }, 0),
            READ_6 | WRITE_6 => {
                let blocks = if extent.blocks == 0 { 256 } else { extent.blocks };
                let extent = Extent { start: extent.start & 0x1f_ffff, blocks };
                match operation {
                    READ_6 => (Self::Read { extent, fua: false }, 0),
                    _ => (Self::Write { extent, fua: false }, 0),
                }
            }
            READ_10 | READ_12 | READ_16 => (Self::Read { extent, fua }, PROTECTION),
            WRITE_10 | WRITE_12 | WRITE_16 => (Self::Write { extent, fua }, PROTECTION),
            WRITE_SAME_10 | WRITE_SAME_16 => {
                (Self::WriteSame { extent, unmap: flags & UNMAP_BIT != 0 }, !UNMAP_BIT)
            }
            UNMAP => (Self::Unmap { length: room }, 0x01),
            // The immediate bit would have the answer come before the data is safe.
            SYNCHRONIZE_CACHE_10 | SYNCHRONIZE_CACHE_16 => (Self::SynchronizeCache(extent), 0x02),
            _ => return Err(Sense::INVALID_OPERATION),
        };
        let is_plain = flags & forbidden == 0 && cdb[control] & NACA_OR_LINK == 0;
        if is_plain { Ok(command) } else { Err(Sense::INVALID_FIELD) }
    }

    /// Its bytes. Reads and writes take the form that has room for any address.
    pub fn encode(self) -> [u8; 16] {
        let when = |holds: bool, flag: u8| if holds { flag } else { 0 };
        let sized = |room: usize| Extent { start: 0, blocks: room as u64 };
        let (operation, flags, extent) = match self {
            Self::TestUnitReady => (TEST_UNIT_READY, 0, sized(0)),
            Self::RequestSense { descriptor_format, room } => {
                (REQUEST_SENSE, descriptor_format.into(), sized(room))
            }
            Self::Inquiry { page, .. } => (INQUIRY, page.is_some().into(), sized(0)),
            Self::ModeSense { asked: ModeSense { long, descriptor, .. }, room } => (
                if long { MODE_SENSE_10 } else { MODE_SENSE_6 },
                when(descriptor == 0, NO_BLOCK_DESCRIPTOR) | when(descriptor == 16, LONG_ADDRESSES),
                sized(room),
            ),
            Self::ReadCapacity10 => (READ_CAPACITY_10, 0, sized(0)),
            Self::ReadCapacity16 { room } => (SERVICE_ACTION_IN_16, READ_CAPACITY_16, sized(room)),
            Self::ReportLuns { room, .. } => (REPORT_LUNS, 0, sized(room)),
            Self::Read { extent, fua } => (READ_16, when(fua, FUA), extent),
            Self::Write { extent, fua } => (WRITE_16, when(fua, FUA), extent),
            Self::WriteSame { extent, unmap } => (WRITE_SAME_16, when(unmap, UNMAP_BIT), extent),
            Self::Unmap { length } => (UNMAP, 0, sized(length)),
            Self::SynchronizeCache(extent) if extent == sized(0) => {
                (SYNCHRONIZE_CACHE_10, 0, extent)
            }
            Self::SynchronizeCache(extent) => (SYNCHRONIZE_CACHE_16, 0, extent),
        };
        let (mut cdb, (address, count, _)) = ([0; 16], places(operation));
        put(&mut cdb, address, extent.start);
        put(&mut cdb, count, extent.blocks);
        (cdb[0], cdb[1]) = (operation, flags);
        match self {
            Self::Inquiry { page, room } => {
                cdb[2] = page.unwrap_or_default().0;
                put(&mut cdb, 3..5, room as u64);
            }
            Self::ModeSense { asked, .. } => {
                (cdb[2], cdb[3]) = (asked.control << 6 | asked.page, asked.subpage);
            }
            Self::ReportLuns { select, .. } => cdb[2] = select,
            _ => {}
        }
        cdb
    }

    /// Whether its data goes from the initiator to the target.
    pub fn sends_data(self) -> bool {
        matches!(self, Self::Write { .. } | Self::WriteSame { .. } | Self::Unmap { .. })
    }
}
