//! The files that belong to no member: traffic counts, and rosters.
//!
//! Whoever comes first creates one, as zeros. A member writes only what is its slot's, and the next
//! holder of the slot goes on from there, so counts outlive those who made them.

use std::fs;
use std::io::ErrorKind;
use std::mem::offset_of;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use zerocopy::FromBytes;

use crate::mapping::{Mapping, Shared};
use crate::member::{SLOTS, SlotSet};
use crate::{Direction, Error, Fabric, Member, MemberId, lease};

/// How many cards a fabric can have.
pub const MAX_DEVICES: u8 = 8;
/// In place of another card: whatever is across the Ethernet.
pub const WIRE: u8 = MAX_DEVICES;
/// In place of another card: packets from there that were of no use.
const DROPPED: u8 = WIRE + 1;
const COLUMNS: usize = DROPPED as usize + 1;

/// What has crossed one card's port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The packets that it sent.
    pub sent_packets: u64,
    /// Their payloads.
    pub sent_bytes: u64,
    /// The packets that it received.
    pub received_packets: u64,
    /// Their payloads.
    pub received_bytes: u64,
    /// The packets from the wire that were damaged or unexpected.
    pub dropped_packets: u64,
}

/// A list that members put themselves on.
#[derive(Clone, Copy)]
pub enum Roster {
    /// They want the packets of every multicast group.
    Multicast,
    /// They have a share of queue pair 1.
    Management,
    /// They have a socket on the RoCEv2 port.
    Bound,
}

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Rosters {
    lists: [SlotSet; 3],
    /// Who holds the [`crate::Duty`], and when that last showed life.
    pub(crate) holder: AtomicU64,
    pub(crate) heartbeat: AtomicU64,
}

/// What one slot has moved: by the other card, then by [`Direction`], packets and bytes. The requester
/// counts for both ends, since the other may have no part in a transfer.
type Tally<Word> = [[[Word; 2]; 2]; COLUMNS];

#[derive(FromBytes)]
#[repr(C)]
struct Traffic {
    slots: [Tally<AtomicU64>; SLOTS],
}

impl Shared for Traffic {}
impl Shared for Rosters {}

/// One member's view of the common files.
pub struct Commons {
    slot: usize,
    traffic: Mapping<Traffic>,
    pub(crate) rosters: Mapping<Rosters>,
}

fn traffic_path(fabric: &Fabric, device: u8) -> PathBuf {
    fabric.path().join(format!("traffic-{device}"))
}

fn open<T: Shared>(path: PathBuf, used: std::ops::Range<usize>) -> Result<Mapping<T>, Error> {
    let open = || -> std::io::Result<_> {
        let file = lease::options().create(true).open(&path)?;
        file.set_len(size_of::<T>() as u64)?;
        let mapping = Mapping::<T>::new(&file, size_of::<T>())?;
        Ok(mapping.back(used).map(|()| mapping)?)
    };
    open().map_err(Error::at(&path))
}

impl Commons {
    pub(crate) fn open(fabric: &Fabric, slot: usize, device: u8) -> Result<Self, Error> {
        let (size, start) = (size_of::<Tally<u64>>(), offset_of!(Traffic, slots));
        let traffic =
            open(traffic_path(fabric, device), start + slot * size..start + (slot + 1) * size)?;
        let rosters = open::<Rosters>(fabric.path().join("rosters"), 0..size_of::<Rosters>())?;
        rosters.lists.iter().for_each(|list| list.remove(slot));
        Ok(Self { slot, traffic, rosters })
    }

    /// Counts what this member has sent to, or fetched from, the card `other`. Calls must not overlap.
    #[inline]
    pub fn count(&self, other: u8, direction: Direction, packets: usize, bytes: usize) {
        let tally = &self.traffic.slots[self.slot % SLOTS][usize::from(other.min(DROPPED))];
        for (word, more) in tally[direction as usize].iter().zip([packets, bytes]) {
            word.store(word.load(Ordering::Relaxed).wrapping_add(more as u64), Ordering::Relaxed);
        }
    }

    /// Counts a packet from the wire that was of no use.
    pub fn count_dropped(&self) {
        self.count(DROPPED, Direction::Read, 1, 0);
    }

    /// Puts this member on a roster, or takes it off.
    pub fn enrol(&self, roster: Roster, enrolled: bool) {
        let list = &self.rosters.lists[roster as usize];
        if enrolled { list.insert(self.slot) } else { list.remove(self.slot) }
    }
}

impl Drop for Commons {
    fn drop(&mut self) {
        self.rosters.lists.iter().for_each(|list| list.remove(self.slot));
    }
}

impl Member {
    /// The living members on a roster. `known` spares looking up one that the caller has in a slot.
    pub fn enrolled(
        &self,
        roster: Roster,
        known: impl Fn(usize) -> Option<MemberId>,
    ) -> Vec<MemberId> {
        let find = |slot| known(slot).or_else(|| Some(self.fabric.peer_in(slot).ok()??.id()));
        self.commons().rosters.lists[roster as usize].iter().filter_map(find).collect()
    }
}

impl Fabric {
    /// What has crossed the port of `device` since the fabric was made.
    pub fn counts(&self, device: u8) -> Result<Counts, Error> {
        let (mut totals, mut dropped_packets) = ([[0_u64; 2]; 2], 0);
        for requester in 0..MAX_DEVICES {
            let path = traffic_path(self, requester);
            // Read and not mapped, which would give memory to every slot.
            let bytes = match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                bytes => bytes.map_err(Error::at(&path))?,
            };
            let tallies =
                bytes.chunks(size_of::<Tally<u64>>()).flat_map(Tally::<u64>::read_from_bytes);
            for (other, [written, read]) in tallies.flat_map(|tally| (0..).zip(tally)) {
                if other == DROPPED {
                    dropped_packets += if requester == device { read[0] } else { 0 };
                    continue;
                }
                for (end, flows) in [(requester, [written, read]), (other, [read, written])] {
                    let sums = totals.as_flattened_mut().iter_mut().zip(flows.as_flattened());
                    sums.filter(|_| end == device)
                        .for_each(|(sum, more)| *sum = sum.wrapping_add(*more));
                }
            }
        }
        let [[sent_packets, sent_bytes], [received_packets, received_bytes]] = totals;
        Ok(Counts { sent_packets, sent_bytes, received_packets, received_bytes, dropped_packets })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn both_ends_are_counted_and_counts_outlive_members() {
        let directory = tempfile::tempdir().unwrap();
        let fabric = Fabric::open(Some(directory.path()), &Settings::default()).unwrap();
        for _ in 0..2 {
            let member = Member::join(&fabric, 1).unwrap();
            member.commons().count(0, Direction::Write, 1, 100);
            member.commons().count(0, Direction::Read, 3, 7);
            member.commons().count_dropped();
        }
        let one = Counts {
            sent_packets: 2,
            sent_bytes: 200,
            received_packets: 6,
            received_bytes: 14,
            dropped_packets: 2,
        };
        let zero = Counts {
            sent_packets: 6,
            sent_bytes: 14,
            received_packets: 2,
            received_bytes: 200,
            dropped_packets: 0,
        };
        assert_eq!(
            [0, 1, 2].map(|device| fabric.counts(device).unwrap()),
            [zero, one, Counts::default()]
        );
    }
}
