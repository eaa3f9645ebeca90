//! Numbers that are unique across the fabric, each with a notice that peers can read.
//!
//! A member leases numbers by the block, at random, so a number that a dead member used is unlikely
//! to come back soon. A notice is a few words under a sequence count. A reader never waits for a
//! writer: a notice that is being changed reads as absent.

use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, Hasher, RandomState};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use zerocopy::FromBytes;

use crate::lease::{self, Lease};
use crate::mapping::{Mapping, Shared};
use crate::{Error, Fabric, Member, MemberId, member};

const BLOCK: u32 = 1024;
/// Numbers have 24 bits. The first and last block hold those with special meanings.
const BLOCKS: u32 = (1 << 24) / BLOCK;
const WORDS: usize = 7;
/// How many blocks of other members stay mapped.
const VISITED: usize = 4096;

/// What a member says about one of its numbers.
pub type Notice = [u64; WORDS];

/// A set of numbers.
#[derive(Clone, Copy, Debug)]
pub enum Space {
    /// Queue pair numbers.
    QueuePairs,
    /// The indices of memory keys.
    Keys,
    /// The numbers of shared receive queues.
    SharedQueues,
}

impl Space {
    fn path(self, fabric: &Fabric, block: u32) -> PathBuf {
        let space = match self {
            Self::QueuePairs => "queues",
            Self::Keys => "keys",
            Self::SharedQueues => "shared-queues",
        };
        lease::path(fabric, format_args!("{space}-{block}"))
    }
}

#[derive(FromBytes)]
#[repr(C, align(64))]
struct Record {
    /// Odd while the notice stands.
    version: AtomicU64,
    words: [AtomicU64; WORDS],
}

#[derive(FromBytes)]
#[repr(C)]
struct Block {
    owner: AtomicU64,
    records: [Record; BLOCK as usize],
}

impl Shared for Block {}

/// Hashes numbers that no outsider chooses.
#[derive(Default)]
pub(crate) struct Spread(u64);

impl Hasher for Spread {
    fn write(&mut self, _: &[u8]) {
        unreachable!("only 32-bit numbers are hashed");
    }

    fn write_u32(&mut self, number: u32) {
        self.0 = u64::from(number).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// One member's numbers in a [`Space`], each with a `T`.
pub struct Board<T> {
    fabric: Fabric,
    owner: MemberId,
    space: Space,
    /// For each block number, one more than its place in `leased`, or zero.
    places: Vec<u16>,
    leased: Vec<Leased<T>>,
    /// Oldest first, which spreads reuse.
    free: VecDeque<u32>,
    scattered: bool,
}

struct Leased<T> {
    block: Lease<Block>,
    values: Vec<Option<T>>,
}

impl<T> Board<T> {
    /// An empty board for `member`.
    pub fn new(member: &Member, space: Space) -> Self {
        Self {
            fabric: member.fabric.clone(),
            owner: member.id(),
            space,
            places: vec![0; BLOCKS as usize],
            leased: Vec::new(),
            free: VecDeque::new(),
            scattered: false,
        }
    }

    /// From now on, one number says little about the next. That costs a whole block's memory at once.
    pub fn scatter(&mut self) {
        self.scattered = true;
    }

    /// Takes a number for the value that `make` builds around it.
    pub fn insert(&mut self, make: impl FnOnce(u32) -> T) -> Result<u32, Error> {
        let number = loop {
            match self.free.pop_front() {
                Some(number) => break number,
                None => self.lease_block()?,
            }
        };
        let (place, index) = self.locate(number);
        let values = &mut self.leased[place].values;
        if values.len() <= index {
            values.resize_with(index + 1, || None);
        }
        values[index] = Some(make(number));
        Ok(number)
    }

    fn lease_block(&mut self) -> Result<(), Error> {
        let first = u32::try_from(member::random(&self.fabric)? >> 40).unwrap_or_default();
        for number in (first..first + BLOCKS).map(|step| step % (BLOCKS - 2) + 1) {
            let (path, length) = (self.space.path(&self.fabric, number), size_of::<Block>());
            if let Some(block) = Lease::<Block>::take(path, length, length)? {
                block.owner.store(self.owner.0, Ordering::Release);
                self.leased.push(Leased { block, values: Vec::new() });
                self.places[number as usize] = self.leased.len().try_into().unwrap_or_default();
                self.free.extend(number * BLOCK..(number + 1) * BLOCK);
                if self.scattered {
                    let (secret, hasher) = (member::random(&self.fabric)?, RandomState::new());
                    let numbers = self.free.make_contiguous();
                    numbers.sort_by_cached_key(|number| hasher.hash_one((secret, number)));
                }
                return Ok(());
            }
        }
        Err(Error::Exhausted("numbers for keys or queue pairs"))
    }

    /// The place is out of range for a number that is not this member's.
    #[inline]
    fn locate(&self, number: u32) -> (usize, usize) {
        let place = self.places.get((number / BLOCK) as usize).copied().unwrap_or(0);
        (usize::from(place).wrapping_sub(1), (number % BLOCK) as usize)
    }

    /// The value of one of this member's numbers.
    #[inline(always)]
    pub fn get(&self, number: u32) -> Option<&T> {
        let (place, index) = self.locate(number);
        self.leased.get(place)?.values.get(index)?.as_ref()
    }

    /// The value of one of this member's numbers.
    #[inline(always)]
    pub fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        let (place, index) = self.locate(number);
        self.leased.get_mut(place)?.values.get_mut(index)?.as_mut()
    }

    /// All values of this member.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.leased.iter().flat_map(|leased| leased.values.iter().flatten())
    }

    /// How many numbers are taken.
    pub fn count(&self) -> usize {
        self.leased.len() * BLOCK as usize - self.free.len()
    }

    /// Gives a number back. Its notice must have been withdrawn.
    pub fn remove(&mut self, number: u32) -> Option<T> {
        let (place, index) = self.locate(number);
        let value = self.leased.get_mut(place)?.values.get_mut(index)?.take()?;
        self.free.push_back(number);
        Some(value)
    }

    /// The value of one of this member's numbers, and the place of its notice.
    #[inline(always)]
    pub fn entry(&mut self, number: u32) -> Option<(&mut T, Place<'_>)> {
        let (place, index) = self.locate(number);
        let Leased { block, values } = self.leased.get_mut(place)?;
        Some((values.get_mut(index)?.as_mut()?, Place(&block.records[index])))
    }

    #[inline]
    fn place(&self, number: u32) -> Place<'_> {
        let (place, index) = self.locate(number);
        Place(&self.leased[place].block.records[index])
    }

    /// As [`Place::post`], under one of this member's numbers.
    #[inline]
    pub fn post(&self, number: u32, notice: Notice) {
        self.place(number).post(notice);
    }

    /// Whether a notice stands under one of this member's numbers.
    #[inline]
    pub fn is_posted(&self, number: u32) -> bool {
        self.place(number).is_posted()
    }

    /// As [`Place::withdraw`], under one of this member's numbers.
    #[inline]
    pub fn withdraw(&self, number: u32) -> bool {
        self.place(number).withdraw()
    }
}

/// Where the notice under one of this member's numbers goes.
#[derive(Clone, Copy)]
pub struct Place<'a>(&'a Record);

impl Place<'_> {
    /// Shows `notice`, where there is none.
    #[inline(always)]
    pub fn post(self, notice: Notice) {
        for (word, value) in self.0.words.iter().zip(notice) {
            word.store(value, Ordering::Release);
        }
        self.0.version.store(self.0.version.load(Ordering::Relaxed) | 1, Ordering::Release);
    }

    #[inline]
    fn is_posted(self) -> bool {
        self.0.version.load(Ordering::Relaxed) % 2 == 1
    }

    /// Takes down the notice, and returns whether there was one. A peer that has read it may still act
    /// on it until [`Member::shut_out`] returns.
    #[inline]
    pub fn withdraw(self) -> bool {
        let posted = self.is_posted();
        if posted {
            self.0.version.fetch_add(1, Ordering::SeqCst);
        }
        posted
    }
}

/// A view of the notices of every member in a [`Space`].
pub struct Lookout {
    fabric: Fabric,
    space: Space,
    visited: HashMap<u32, Arc<Mapping<Block>>, BuildHasherDefault<Spread>>,
    /// The block that was read last, which is usually read next.
    recent: Option<(u32, Arc<Mapping<Block>>)>,
}

impl Lookout {
    /// A view from `member`.
    pub fn new(member: &Member, space: Space) -> Self {
        Self { fabric: member.fabric.clone(), space, visited: HashMap::default(), recent: None }
    }

    /// Finds out which living member has `number` now.
    #[inline(never)]
    pub fn owner_of(&mut self, number: u32) -> Result<Option<MemberId>, Error> {
        self.recent = None;
        self.visited.remove(&(number / BLOCK));
        let owner = self.visit(number / BLOCK)?.map(|block| block.owner.load(Ordering::Acquire));
        Ok(owner.filter(|&owner| owner != 0).map(MemberId))
    }

    /// Who had `number` when that was last found out. That member may be gone.
    #[inline]
    pub fn last_owner_of(&self, number: u32) -> Option<MemberId> {
        Some(MemberId(self.visited.get(&(number / BLOCK))?.owner.load(Ordering::Acquire)))
    }

    fn visit(&mut self, block: u32) -> Result<Option<&Arc<Mapping<Block>>>, Error> {
        if self.visited.len() >= VISITED {
            self.visited.clear();
        }
        let path = self.space.path(&self.fabric, block);
        Ok(match self.visited.entry(block) {
            Entry::Occupied(known) => Some(known.into_mut()),
            Entry::Vacant(new) => {
                lease::visit(&path, size_of::<Block>())?.map(|block| &*new.insert(Arc::new(block)))
            }
        })
    }

    /// Reads the notice that `owner` shows under `number`.
    #[inline(always)]
    pub fn read(&mut self, owner: MemberId, number: u32) -> Option<Posting<'_>> {
        let is_recent = self.recent.as_ref().is_some_and(|(recent, block)| {
            *recent == number / BLOCK && block.owner.load(Ordering::Acquire) == owner.0
        });
        if !is_recent {
            self.recall(owner, number)?;
        }
        let record = &self.recent.as_ref()?.1.records[(number % BLOCK) as usize];
        let version = record.version.load(Ordering::Acquire);
        let notice = std::array::from_fn(|word| record.words[word].load(Ordering::Relaxed));
        fence(Ordering::Acquire);
        let posting = Posting { record, version, notice };
        (version % 2 == 1 && posting.still_stands()).then_some(posting)
    }

    /// Makes the block of `number` the recent one, if it is `owner`'s.
    #[inline(never)]
    fn recall(&mut self, owner: MemberId, number: u32) -> Option<()> {
        if self.last_owner_of(number) != Some(owner) {
            (self.owner_of(number).ok()? == Some(owner)).then_some(())?;
        }
        self.recent = Some((number / BLOCK, self.visited.get(&(number / BLOCK))?.clone()));
        Some(())
    }

    /// Unmaps the blocks of a member that is gone, so that their memory is freed.
    pub fn forget(&mut self, owner: MemberId) {
        self.recent = None;
        self.visited.retain(|_, block| block.owner.load(Ordering::Relaxed) != owner.0);
    }
}

/// A notice as it was read.
pub struct Posting<'a> {
    record: &'a Record,
    version: u64,
    /// What it said.
    pub notice: Notice,
}

impl Posting<'_> {
    /// Whether it has not been withdrawn since.
    #[inline]
    pub fn still_stands(&self) -> bool {
        self.record.version.load(Ordering::SeqCst) == self.version
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn peers_see_a_notice_only_while_it_stands() {
        let directory = tempfile::tempdir().unwrap();
        let fabric = Fabric::open(Some(directory.path()), &Settings::default()).unwrap();
        let (owner, reader) =
            (Member::join(&fabric, 0).unwrap(), Member::join(&fabric, 0).unwrap());
        let mut owners = Board::new(&owner, Space::Keys);
        let mut readers = Lookout::new(&reader, Space::Keys);

        let number = owners.insert(|number| number).unwrap();
        assert_eq!(readers.owner_of(number).unwrap(), Some(owner.id()));
        assert!(readers.read(owner.id(), number).is_none());

        owners.post(number, [7; WORDS]);
        assert!(readers.read(reader.id(), number).is_none());
        let posting = readers.read(owner.id(), number).unwrap();
        assert_eq!(posting.notice, [7; WORDS]);
        assert!(owners.withdraw(number));
        owners.post(number, [7; WORDS]);
        assert!(!posting.still_stands());

        drop(owners);
        assert_eq!(readers.owner_of(number).unwrap(), None);
    }
}
