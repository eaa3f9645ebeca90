//! The cache's bookkeeping, with no card, lock or clock: which key to hand out, and what the
//! background worker should do next.
//!
//! A bucket owns its free keys and those that are lent out. Below its limit it refills to twice the
//! limit. Above twice the limit it shrinks back to that, but only once no bucket is refilling and
//! none has grown for a minute. The gap between the marks is what keeps it from oscillating.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::{BucketReport, Kind, Profile};
use crate::Error;

pub(super) const FIRST_ORDER: u8 = 2;
const AGE: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

/// Names a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BucketId {
    pub(crate) kind: Kind,
    /// Log2 of the entries that its keys hold.
    pub(crate) order: u8,
}

struct Bucket<K> {
    id: BucketId,
    /// Taken from the front and returned to the back, which spreads reuse over all of them.
    free: VecDeque<K>,
    lent: usize,
    limit: usize,
    misses: u64,
    refilling: bool,
}

impl<K> Bucket<K> {
    fn size(&self) -> usize {
        self.free.len() + self.lent
    }

    fn has_surplus(&self) -> bool {
        self.free.len() > 2 * self.limit
    }

    /// Must follow every change. Returns whether a refill has just become due.
    fn settle(&mut self) -> bool {
        let was_refilling = self.refilling;
        self.refilling = self.free.len() < if was_refilling { 2 * self.limit } else { self.limit };
        self.refilling && !was_refilling
    }
}

/// What the worker should do.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Job<K> {
    /// Make a key, and report to [`Buckets::refilled`].
    Create(BucketId),
    Destroy(K),
    /// Sleep until then, or until woken.
    Sleep(Option<Instant>),
}

pub(super) struct Buckets<K> {
    /// By kind, then by order.
    all: Vec<Bucket<K>>,
    last_order: u8,
    grown: Instant,
    /// While the firmware fails: how long the present pause is, and when it ends.
    backoff: Option<(Duration, Instant)>,
    /// The worker sleeps with no deadline, so a surplus must wake it.
    dormant: bool,
    wake: bool,
}

impl<K> Buckets<K> {
    /// The profile's limits go to the buckets of the `usual` kind. The others fill by their misses.
    pub(super) fn new(last_order: u8, usual: Kind, profile: Profile, now: Instant) -> Self {
        let ids = Kind::ALL
            .into_iter()
            .flat_map(|kind| (FIRST_ORDER..=last_order).map(move |order| BucketId { kind, order }));
        let bucket = |id: BucketId| {
            let limit = if id.kind == usual { profile.limit(id.order) } else { 0 };
            Bucket { id, free: VecDeque::new(), lent: 0, limit, misses: 0, refilling: limit != 0 }
        };
        Self {
            all: ids.map(bucket).collect(),
            last_order,
            grown: now,
            backoff: None,
            dormant: false,
            wake: false,
        }
    }

    fn orders(&self) -> RangeInclusive<u8> {
        FIRST_ORDER..=self.last_order
    }

    fn place(&self, id: BucketId) -> usize {
        id.kind.index() * self.orders().len() + usize::from(id.order - FIRST_ORDER)
    }

    fn change<T>(&mut self, id: BucketId, change: impl FnOnce(&mut Bucket<K>) -> T) -> T {
        let place = self.place(id);
        let bucket = &mut self.all[place];
        let result = change(bucket);
        self.wake |= bucket.settle() || self.dormant && bucket.has_surplus();
        result
    }

    /// Whether the worker has something new to do.
    pub(super) fn take_wake(&mut self) -> bool {
        self.dormant &= !self.wake;
        std::mem::take(&mut self.wake)
    }

    /// Lends the smallest free key that holds `entries` and is no more than twice too large. If there
    /// is none, counts a miss in the bucket that should have had one, and returns that.
    #[inline(always)]
    pub(super) fn lend(&mut self, kind: Kind, entries: usize) -> Result<(BucketId, K), BucketId> {
        let own = BucketId { kind, order: super::order_of(entries) };
        let fitting = (own.order..=self.last_order)
            .take_while(|&order| order == own.order || 1 << order <= 2 * entries);
        for id in fitting.map(|order| BucketId { kind, order }) {
            let taken =
                self.change(id, |bucket| bucket.free.pop_front().inspect(|_| bucket.lent += 1));
            if let Some(key) = taken {
                return Ok((id, key));
            }
        }
        self.change(own, |bucket| bucket.misses += 1);
        Err(own)
    }

    /// Counts a key that was made after a miss, and is lent at once.
    pub(super) fn adopt(&mut self, id: BucketId, now: Instant) {
        self.grown = now;
        self.change(id, |bucket| bucket.lent += 1);
    }

    /// Ends a loan. A key that does not come back has been destroyed.
    #[inline(always)]
    pub(super) fn end_loan(&mut self, id: BucketId, key: Option<K>) {
        self.change(id, |bucket| {
            bucket.lent -= 1;
            bucket.free.extend(key);
        });
    }

    /// Gives up a free key, from the bucket that has most, for a card that has run out of them.
    pub(super) fn evict(&mut self, now: Instant) -> Option<K> {
        let id = self.all.iter().max_by_key(|bucket| bucket.free.len())?.id;
        // A refill would only race the caller for the room.
        self.backoff = Some((LONGEST_BACKOFF, now + LONGEST_BACKOFF));
        self.change(id, |bucket| bucket.free.pop_back())
    }

    pub(super) fn next_job(&mut self, now: Instant) -> Job<K> {
        self.dormant = false;
        if let Some(emptiest) =
            self.all.iter().filter(|bucket| bucket.refilling).min_by_key(|bucket| bucket.free.len())
        {
            return match self.backoff {
                Some((_, until)) if now < until => Job::Sleep(Some(until)),
                _ => Job::Create(emptiest.id),
            };
        }
        let surplus = self.all.iter_mut().find(|bucket| bucket.has_surplus());
        self.dormant = surplus.is_none();
        match surplus {
            Some(_) if now < self.grown + AGE => Job::Sleep(Some(self.grown + AGE)),
            surplus => surplus
                .and_then(|bucket| bucket.free.pop_back())
                .map_or(Job::Sleep(None), Job::Destroy),
        }
    }

    /// Takes the outcome of a [`Job::Create`].
    pub(super) fn refilled(&mut self, id: BucketId, key: Option<K>, now: Instant) {
        let pause = self.backoff.map_or(FIRST_BACKOFF, |(pause, _)| LONGEST_BACKOFF.min(2 * pause));
        self.backoff = key.is_none().then_some((pause, now + pause));
        if key.is_some() {
            self.grown = now;
        }
        self.change(id, |bucket| bucket.free.extend(key));
    }

    /// Checks a new size and limit, and returns how many keys the bucket lacks for them.
    pub(super) fn check_tuning(
        &self,
        id: BucketId,
        size: Option<usize>,
        limit: Option<usize>,
    ) -> Result<usize, Error> {
        if !self.orders().contains(&id.order) {
            return Err(Error::NoBucket {
                order: id.order,
                first: FIRST_ORDER,
                last: self.last_order,
            });
        }
        let bucket = &self.all[self.place(id)];
        let changed = size.is_some() || limit.is_some();
        let (size, limit) = (size.unwrap_or(bucket.size()), limit.unwrap_or(bucket.limit));
        if changed && size < limit {
            Err(Error::SizeBelowLimit { size, limit })
        } else if size < bucket.lent {
            Err(Error::SizeBelowUse { size, in_use: bucket.lent })
        } else {
            Ok(size.saturating_sub(bucket.size()))
        }
    }

    /// Applies what was checked, with the keys that were lacking. Returns those that are not needed.
    pub(super) fn tune(
        &mut self,
        id: BucketId,
        size: Option<usize>,
        limit: Option<usize>,
        keys: Vec<K>,
        now: Instant,
    ) -> Vec<K> {
        if !keys.is_empty() {
            self.grown = now;
        }
        self.change(id, |bucket| {
            bucket.free.extend(keys);
            bucket.limit = limit.unwrap_or(bucket.limit);
            // A refill that was aiming at the old marks ends here.
            bucket.refilling = false;
            let kept = size.map_or(usize::MAX, |size| size.saturating_sub(bucket.lent));
            bucket.free.drain(kept.min(bucket.free.len())..).collect()
        })
    }

    pub(super) fn reset_misses(&mut self, order: u8) {
        self.all
            .iter_mut()
            .filter(|bucket| bucket.id.order == order)
            .for_each(|bucket| bucket.misses = 0);
    }

    pub(super) fn reports(&self) -> impl Iterator<Item = BucketReport> {
        self.all.iter().map(|bucket| BucketReport {
            kind: bucket.id.kind,
            order: bucket.id.order,
            size: bucket.size(),
            cur: bucket.free.len(),
            limit: bucket.limit,
            miss: bucket.misses,
        })
    }
}
