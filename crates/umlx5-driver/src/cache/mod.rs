//! The cache of free keys, which spares a registration the firmware command that makes one.
//!
//! It follows Linux's "mlx5: Add driver for Mellanox Connect-IB adapters", with what was learnt since.
//! A key in the cache is free on the card and belongs to the driver's own domain. No firmware command
//! runs under the cache's lock.

mod buckets;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Instant;

use umlx5_hw::Pdn;
use umlx5_hw::caps::HcaCaps;
use umlx5_hw::command::Status;
use umlx5_hw::mkey::{AccessMode, MkeyContext, Rights};

pub(crate) use buckets::BucketId;

use crate::Error;
use crate::error::at_most;
use crate::firmware::Firmware;
use crate::key::{self, Key};
use crate::sync::{Condvar, Mutex, MutexGuard, lock};
use buckets::{Buckets, FIRST_ORDER, Job};

/// What a UMR cannot change about a key, and so sets buckets apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Kind {
    /// Its table holds pieces of other keys (KLMs), not pages (MTTs).
    pub indirect: bool,
    /// It has the atomic right for good, on a card where a UMR cannot set that.
    pub atomic: bool,
}

impl Kind {
    const ALL: [Self; 4] = [
        Self { indirect: false, atomic: false },
        Self { indirect: false, atomic: true },
        Self { indirect: true, atomic: false },
        Self { indirect: true, atomic: true },
    ];

    /// The kind of key that can be given `rights` by UMR.
    pub(crate) fn for_rights(indirect: bool, rights: Rights, caps: &HcaCaps) -> Self {
        Self {
            indirect,
            atomic: caps.umr_modify_atomic_disabled() && rights.contains(Rights::ATOMIC),
        }
    }

    fn index(self) -> usize {
        2 * usize::from(self.indirect) + usize::from(self.atomic)
    }

    pub(crate) fn mode(self) -> AccessMode {
        if self.indirect { AccessMode::KLM } else { AccessMode::MTT }
    }

    /// The context of a free key of this kind.
    pub(crate) fn blank(self, pd: Pdn, entries: usize) -> Result<MkeyContext, Error> {
        let atomic = if self.atomic { Rights::ATOMIC } else { Rights::empty() };
        Ok(key::blank(pd, self.mode(), entries)?.with_rights(Rights::LOCAL_READ | atomic))
    }
}

/// The limits that the buckets start with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Profile {
    /// A hundred keys in all, which costs a process nothing to speak of.
    #[default]
    Small,
    /// What Linux keeps for a whole machine.
    Linux,
    /// No key is made ahead. Keys that come back are still reused.
    Empty,
}

impl Profile {
    /// Each profile, with its name.
    pub const NAMED: [(&str, Self); 3] =
        [("small", Self::Small), ("linux", Self::Linux), ("empty", Self::Empty)];

    fn limit(self, order: u8) -> usize {
        match (self, order) {
            (Self::Empty, _) => 0,
            (Self::Small, ..=4) => 8,
            (Self::Small, _) => 2,
            (Self::Linux, ..=13) => 250,
            (Self::Linux, _) => 32 >> (order - 14),
        }
    }
}

/// One bucket at one moment, in Linux's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BucketReport {
    /// The kind of its keys.
    pub kind: Kind,
    /// Log2 of the table entries that each holds.
    pub order: u8,
    /// The keys that it owns, free or in use.
    pub size: usize,
    /// The keys that are free.
    pub cur: usize,
    /// Below this many free keys it refills, to twice as many.
    pub limit: usize,
    /// The requests that found no key.
    pub miss: u64,
}

/// A change to the buckets of one order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// Make or destroy free keys until the bucket owns this many.
    pub size: Option<usize>,
    /// Its new limit.
    pub limit: Option<usize>,
    /// Count misses from zero.
    pub reset_misses: bool,
}

/// The order of the smallest key that holds `entries`.
pub(crate) fn order_of(entries: usize) -> u8 {
    let bits = usize::BITS - entries.saturating_sub(1).leading_zeros();
    FIRST_ORDER.max(bits.to_le_bytes()[0])
}

/// The order of the largest cached key. Without the extended offset, a table must fit one UMR.
pub(crate) fn last_order(caps: &HcaCaps, indirect: bool) -> u8 {
    let last = if caps.umr_extended_translation_offset() { 17 } else { 16 };
    if indirect { caps.log_max_klm_list_size().min(last) } else { last }
}

struct State {
    buckets: Buckets<Key>,
    stopped: bool,
}

/// The cache of one device.
pub struct KeyCache {
    state: Mutex<State>,
    work: Condvar,
    firmware: Arc<Firmware>,
    /// Where free keys live.
    pd: Pdn,
    usual: Kind,
}

impl KeyCache {
    pub(crate) fn new(firmware: &Arc<Firmware>, pd: Pdn, usual: Kind, profile: Profile) -> Self {
        // Keys that no UMR can load would never be asked for.
        let profile = if crate::region::umr_can_load(&firmware.caps, usual.indirect) {
            profile
        } else {
            Profile::Empty
        };
        let last = last_order(&firmware.caps, usual.indirect);
        let buckets = Buckets::new(last, usual, profile, Instant::now());
        let state = Mutex::new(State { buckets, stopped: false });
        Self { state, work: Condvar::new(), firmware: firmware.clone(), pd, usual }
    }

    #[inline(always)]
    fn with_buckets<T>(&self, change: impl FnOnce(&mut Buckets<Key>) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state.buckets);
        let wake = state.buckets.take_wake();
        drop(state);
        if wake {
            self.work.notify_one();
        }
        result
    }

    fn create(&self, id: BucketId) -> Result<Key, Error> {
        Key::create(&self.firmware, id.kind.blank(self.pd, 1 << id.order)?, &[])
    }

    /// Lends a free key with room for `entries`, which must fit the last order. On a miss it makes one.
    /// [`Self::end_loan`] must follow.
    #[inline(always)]
    pub(crate) fn lend(&self, kind: Kind, entries: usize) -> Result<(BucketId, Key), Error> {
        match self.with_buckets(|buckets| buckets.lend(kind, entries)) {
            Ok(lent) => Ok(lent),
            Err(id) => self.make_for_loan(id).map(|key| (id, key)),
        }
    }

    #[cold]
    fn make_for_loan(&self, id: BucketId) -> Result<Key, Error> {
        let key = self.making_room(|| self.create(id))?;
        self.with_buckets(|buckets| buckets.adopt(id, Instant::now()));
        Ok(key)
    }

    /// Takes back a key that has been revoked, or notes that it has been destroyed.
    #[inline(always)]
    pub(crate) fn end_loan(&self, id: BucketId, key: Option<Key>) {
        self.with_buckets(|buckets| buckets.end_loan(id, key));
    }

    /// Makes a key through `create`. While the card is full, free keys make way for it.
    pub(crate) fn making_room<T>(
        &self,
        mut create: impl FnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        loop {
            let created = create();
            let full = matches!(&created, Err(Error::Command(error)) if error.status == Status::LIMIT_EXCEEDED);
            if !full || self.with_buckets(|buckets| buckets.evict(Instant::now())).is_none() {
                return created;
            }
        }
    }

    /// Every bucket of the usual kind, and those of other kinds that have been asked for keys.
    pub fn report(&self) -> Vec<BucketReport> {
        let shown = |bucket: &BucketReport| {
            bucket.kind == self.usual || bucket.size != 0 || bucket.miss != 0
        };
        lock(&self.state).buckets.reports().filter(shown).collect()
    }

    /// Says whether [`Self::tune`] would refuse, as things stand.
    pub fn check(&self, order: u8, tuning: Tuning) -> Result<(), Error> {
        self.keys_lacking(order, tuning).map(drop)
    }

    fn keys_lacking(&self, order: u8, Tuning { size, limit, .. }: Tuning) -> Result<usize, Error> {
        let most = 1 << self.firmware.caps.log_max_mkey();
        let buckets = &lock(&self.state).buckets;
        let lacking = buckets.check_tuning(BucketId { kind: self.usual, order }, size, limit)?;
        let total =
            buckets.reports().map(|bucket| bucket.size).fold(lacking, usize::saturating_add);
        at_most("the number of keys that the cache would own", total, most).map(|()| lacking)
    }

    /// Changes the usual kind's bucket of `order`, wholly or not at all.
    pub fn tune(&self, order: u8, tuning: Tuning) -> Result<(), Error> {
        let (id, Tuning { size, limit, reset_misses }) =
            (BucketId { kind: self.usual, order }, tuning);
        let keys = (0..self.keys_lacking(order, tuning)?)
            .map(|_| self.create(id))
            .collect::<Result<_, _>>()?;
        let _destroyed_outside_the_lock = self.with_buckets(|buckets| {
            if reset_misses {
                buckets.reset_misses(order);
            }
            buckets.tune(id, size, limit, keys, Instant::now())
        });
        Ok(())
    }

    /// Refills and shrinks the buckets until [`Self::stop`].
    pub(crate) fn work(&self) {
        let mut state = lock(&self.state);
        while !state.stopped {
            state = match state.buckets.next_job(Instant::now()) {
                Job::Create(id) => {
                    drop(state);
                    let key = self.create(id).ok();
                    let mut state = lock(&self.state);
                    state.buckets.refilled(id, key, Instant::now());
                    state
                }
                Job::Destroy(key) => {
                    drop((state, key));
                    lock(&self.state)
                }
                Job::Sleep(until) => self.sleep(state, until),
            };
        }
    }

    fn sleep<'a>(
        &self,
        state: MutexGuard<'a, State>,
        until: Option<Instant>,
    ) -> MutexGuard<'a, State> {
        let wait = until.map_or(std::time::Duration::MAX, |until| {
            until.saturating_duration_since(Instant::now())
        });
        self.work.wait_timeout(state, wait).unwrap_or_else(std::sync::PoisonError::into_inner).0
    }

    pub(crate) fn stop(&self) {
        lock(&self.state).stopped = true;
        self.work.notify_one();
    }
}
