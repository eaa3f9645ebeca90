//! A lossless, ordered link from one member, the requester, to another, the responder.
//!
//! A packet is one cell of a ring, with a payload inside the cell or in a bulk area. The responder
//! answers in the packet's own cell and then counts it as consumed; a plain acknowledgement is that
//! count alone. So an answer always has room, and survives the responder's death.
//!
//! All queue pairs between two members share one link each way, so the cost of polling does not grow
//! with them. A link that stays idle is no longer watched, and its requester calls instead.

mod bulk;
mod fill;
mod inbound;
mod outbound;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering};

use zerocopy::FromBytes;

pub use fill::Room;
pub use inbound::{Arrival, Inbound};
pub use outbound::{Outbound, Seizure};

use crate::mapping::{Apart, Shared};
use crate::{Fabric, MemberId, lease};

/// The most bytes in one packet or one reply.
pub const MAX_PAYLOAD: usize = 64 << 10;

const CELLS: u32 = 512;
/// A cell's `length` needs this many bits, and lends the rest to `acknowledged`.
const LENGTH_BITS: u32 = MAX_PAYLOAD.ilog2() + 1;
const INLINE: usize = 16;
const REQUEST_BULK: usize = size_of::<Ring>().next_multiple_of(4096);
const REPLY_BULK: usize = REQUEST_BULK + bulk::CAPACITY;
const FILE_SIZE: usize = REPLY_BULK + bulk::CAPACITY;

/// What a packet says, which is the transport's business.
pub type Header = ([u64; 4], u32);

/// Bytes in a link. They stay in place until the packet is finished or released.
#[derive(Clone, Copy, Debug)]
pub struct Payload {
    /// Where they are in this process.
    pub address: usize,
    /// How many there are.
    pub length: usize,
}

#[derive(FromBytes)]
#[repr(C, align(64))]
struct Cell {
    /// One more than the packet's number, written last.
    stamp: AtomicU32,
    /// The low bits of how many packets the requester had consumed from the link that runs the other way.
    acknowledged: AtomicU16,
    verdict: AtomicU16,
    length: AtomicU32,
    header_tail: AtomicU32,
    header: [AtomicU64; 4],
    /// The payload, or its offset in the bulk area.
    inline: [AtomicU64; INLINE / 8],
}

#[derive(FromBytes)]
#[repr(C)]
struct Ring {
    requester: AtomicU64,
    /// Odd while the requester has seized the link.
    epoch: AtomicU32,
    /// Nonzero while the responder looks at the ring unasked.
    watched: AtomicU32,
    /// The responder's thread that last took a packet.
    thread: AtomicU32,
    /// The count of packets as of the last one with a verdict. The cells of the others need not be
    /// read, which would mean fetching each line back.
    judged: AtomicU32,
    consumed: Apart<AtomicU32>,
    /// How many replies the requester is done with.
    released: Apart<AtomicU32>,
    cells: [Cell; CELLS as usize],
}

impl Shared for Ring {}

impl Ring {
    #[inline]
    fn cell(&self, number: u32) -> &Cell {
        &self.cells[(number % CELLS) as usize]
    }
}

impl Cell {
    /// Adds the count to a cell that has its length. It keeps 31 bits, since a packet can be put off while
    /// far more than 2^16 go the other way.
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "the rest goes beside the length")]
    fn set_acknowledged(&self, count: u32) {
        self.acknowledged.store(count as u16, Ordering::Relaxed);
        let length = self.length.load(Ordering::Relaxed);
        self.length.store(length | count >> u16::BITS << LENGTH_BITS, Ordering::Relaxed);
    }

    #[inline(always)]
    fn acknowledged(&self) -> u32 {
        let high = self.length.load(Ordering::Relaxed) >> LENGTH_BITS;
        high << u16::BITS | u32::from(self.acknowledged.load(Ordering::Relaxed))
    }

    /// Finds the payload in the bulk area at `area`. Nonsense in the cell makes it empty.
    #[inline]
    fn payload(&self, area: usize) -> Payload {
        let length = (self.length.load(Ordering::Relaxed) % (1 << LENGTH_BITS)) as usize;
        let inline = self.inline.as_ptr().expose_provenance();
        if length <= INLINE {
            return Payload { address: inline, length };
        }
        match usize::try_from(self.inline[0].load(Ordering::Relaxed)) {
            Ok(offset) if length <= MAX_PAYLOAD && offset <= bulk::CAPACITY - length => {
                Payload { address: area + offset, length }
            }
            _ => Payload { address: inline, length: 0 },
        }
    }
}

fn path(fabric: &Fabric, responder: MemberId, requester_slot: usize) -> PathBuf {
    lease::path(fabric, format_args!("link-{:x}-{requester_slot}", responder.0))
}

/// Whether the count `later` has reached `earlier`, on counts that wrap.
#[inline]
fn reached(later: u32, earlier: u32) -> bool {
    later.wrapping_sub(earlier).cast_signed() >= 0
}
