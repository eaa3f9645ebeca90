//! Watermarks, ageing and back-off, on a virtual clock.

use std::time::{Duration, Instant};

use super::buckets::{BucketId, Buckets, Job};
use super::{Kind, Profile};

const KIND: Kind = Kind { indirect: false, atomic: false };
const FIRST: BucketId = BucketId { kind: KIND, order: 2 };
const SECOND: Duration = Duration::from_secs(1);

/// Buckets of orders 2 and 3 with a limit of 8, and a worker that runs only when it is due or woken.
struct Simulation {
    buckets: Buckets<()>,
    now: Instant,
    alarm: Option<Instant>,
    firmware_works: bool,
    commands: usize,
}

impl Simulation {
    fn new() -> Self {
        let now = Instant::now();
        let buckets = Buckets::new(3, KIND, Profile::Small, now);
        let mut all = Self { buckets, now, alarm: Some(now), firmware_works: true, commands: 0 };
        assert_eq!(all.pass(Duration::ZERO), 32);
        all
    }

    /// Lets time pass, and returns how many commands the worker issued.
    fn pass(&mut self, time: Duration) -> usize {
        let end = self.now + time;
        if self.buckets.take_wake() {
            self.alarm = Some(self.now);
        }
        while let Some(alarm) = self.alarm.filter(|&alarm| alarm <= end) {
            self.now = alarm;
            match self.buckets.next_job(self.now) {
                Job::Create(id) => {
                    self.buckets.refilled(id, self.firmware_works.then_some(()), alarm)
                }
                Job::Destroy(()) => {}
                Job::Sleep(until) => {
                    self.alarm = until;
                    continue;
                }
            }
            self.commands += 1;
            assert!(self.commands < 1000, "the worker never rests");
        }
        self.now = end;
        std::mem::take(&mut self.commands)
    }

    fn lend(&mut self, count: usize, entries: usize) {
        (0..count).for_each(|_| _ = self.buckets.lend(KIND, entries).unwrap());
    }

    fn give_back(&mut self, count: usize) {
        (0..count).for_each(|_| self.buckets.end_loan(FIRST, Some(())));
    }

    /// The `size` and `cur` of the first bucket.
    fn first(&self) -> (usize, usize) {
        self.buckets.reports().map(|bucket| (bucket.size, bucket.cur)).next().unwrap()
    }

    /// Leaves the first bucket with 25 free keys, having just grown.
    fn with_surplus() -> Self {
        let mut all = Self::new();
        all.lend(9, 1);
        all.pass(Duration::ZERO);
        all.give_back(9);
        all
    }
}

#[test]
fn a_refill_starts_below_the_limit_and_ends_at_twice_it() {
    let mut cache = Simulation::new();
    cache.lend(8, 1);
    assert_eq!((cache.pass(3600 * SECOND), cache.first()), (0, (16, 8)));
    cache.lend(1, 1);
    assert_eq!((cache.pass(Duration::ZERO), cache.first()), (9, (25, 16)));
}

#[test]
fn a_surplus_goes_a_minute_after_the_last_growth_of_any_bucket() {
    let mut cache = Simulation::with_surplus();
    assert_eq!(cache.pass(59 * SECOND), 0);
    cache.lend(9, 8);
    assert_eq!((cache.pass(59 * SECOND), cache.first()), (9, (25, 25)));
    assert_eq!((cache.pass(SECOND), cache.first()), (9, (16, 16)));
    assert_eq!(cache.alarm, None);
}

#[test]
fn a_surplus_wakes_a_worker_that_sleeps_without_an_alarm() {
    let mut cache = Simulation::with_surplus();
    cache.lend(9, 1);
    assert_eq!((cache.pass(3600 * SECOND), cache.alarm), (0, None));
    cache.give_back(9);
    assert_eq!((cache.pass(Duration::ZERO), cache.first()), (9, (16, 16)));
}

#[test]
fn nothing_shrinks_while_a_bucket_is_refilling() {
    let mut cache = Simulation::with_surplus();
    cache.firmware_works = false;
    cache.lend(9, 8);
    cache.pass(600 * SECOND);
    assert_eq!(cache.first(), (25, 25));
}

#[test]
fn a_refill_backs_off_while_the_firmware_fails() {
    let mut cache = Simulation::new();
    for _ in 0..2 {
        cache.firmware_works = false;
        cache.lend(9, 1);
        // At 0, 10, 30, 70, 150, 310 and 630 ms, and in the end every 10 s.
        assert_eq!(cache.pass(SECOND), 7);
        cache.pass(60 * SECOND);
        assert_eq!(cache.pass(100 * SECOND), 10);
        cache.firmware_works = true;
        assert_eq!((cache.pass(10 * SECOND), cache.first().1), (9, 16));
    }
}

#[test]
fn a_steady_load_settles_after_any_change_of_limit() {
    let mut random = fastrand::Rng::with_seed(4);
    let mut cache = Simulation::new();
    for _ in 0..50 {
        let (limit, keys) = (random.usize(1..40), vec![(); 80]);
        cache.buckets.tune(FIRST, Some(random.usize(limit..80)), Some(limit), keys, cache.now);
        let swing = random.usize(..=limit);
        let mut run = |seconds| {
            let second = |_| {
                cache.lend(swing, 1);
                let commands = cache.pass(SECOND / 2);
                cache.give_back(swing);
                commands + cache.pass(SECOND / 2)
            };
            (0..seconds).map(second).sum::<usize>()
        };
        run(130);
        assert_eq!(run(300), 0, "with limit {limit} and {swing} keys in use at a time");
    }
}

#[test]
fn a_request_takes_no_key_of_more_than_twice_its_size() {
    let now = Instant::now();
    let mut buckets = Buckets::new(17, KIND, Profile::Empty, now);
    buckets.tune(BucketId { kind: KIND, order: 5 }, None, None, vec![(); 4], now);
    let mut order =
        |kind, entries| buckets.lend(kind, entries).map(|lent| lent.0.order).map_err(|id| id.order);
    assert_eq!(
        [15, 16, 17, 32, 33].map(|entries| order(KIND, entries)),
        [Err(4), Ok(5), Ok(5), Ok(5), Err(6)]
    );
    assert_eq!(order(Kind { atomic: true, ..KIND }, 32), Err(5));
}
