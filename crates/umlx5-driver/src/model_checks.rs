//! The cache and the UMR queue on the software card, under the thread schedules that shuttle picks.
//!
//! A failure prints the schedule that led to it. The card runs one UMR for each poll, so that several
//! are in flight at once.

#[path = "../tests/driver/probe.rs"]
mod probe;

use std::sync::Arc;
use std::time::Duration;

use shuttle::rand::Rng;
use shuttle::scheduler::RandomScheduler;
use shuttle::thread;
use umlx5_hw::command::Command;
use umlx5_hw::mkey::Rights;
use umlx5_hw::wqe::{UmrFlags, UmrMask};
use umlx5_hw::{Mkey, PAGE_SIZE};

use crate::Error;
use crate::cache::{KeyCache, Kind, Profile, Tuning};
use crate::firmware::Firmware;
use crate::key::Key;
use crate::umr::{Mapping, Umr, UmrQueue};
use probe::{Live, Pace, Probe, Step};

const KIND: Kind = Kind { indirect: false, atomic: false };
const SCHEDULES: usize = 300;

/// Runs `scenario` under each schedule. It must leave nothing on the card, unless it kills that.
fn check(caps: &'static [(&str, u8)], scenario: fn(&Arc<Probe>, &Arc<Firmware>)) {
    let mut config = shuttle::Config::new();
    config.stack_size = 1 << 20;
    shuttle::Runner::new(RandomScheduler::new_from_seed(1, SCHEDULES), config).run(move || {
        let probe = Probe::new(caps, false);
        probe.set_pace(Pace::OnePerPoll);
        let firmware = Firmware::open(probe.clone()).unwrap();
        scenario(&probe, &firmware);
        assert!(firmware.check_alive().is_err() || probe.live() == Live::default());
    });
}

fn below(bound: u64) -> u64 {
    shuttle::rand::thread_rng().gen_range(0..bound)
}

/// Requests on one key that succeed only if each runs once, and in order.
fn enable_and_free(key: Mkey) -> [Umr<'static>; 2] {
    let mapping = Mapping { iova: 0, length: PAGE_SIZE, page_shift: None };
    [
        Umr::on(key).flagged(UmrFlags::EXPECT_FREE).enabling(mapping),
        Umr::on(key).flagged(UmrFlags::EXPECT_LIVE).free(),
    ]
}

fn new_key(firmware: &Arc<Firmware>, queue: &UmrQueue) -> Key {
    Key::create(firmware, KIND.blank(queue.pd(), 4).unwrap(), &[]).unwrap()
}

/// Has three threads each call `work` with a key of their own.
fn on_three_threads(
    firmware: &Arc<Firmware>,
    queue: &UmrQueue,
    work: impl Fn(Mkey) + Sync,
    meanwhile: impl FnOnce(),
) {
    let keys = [(); 3].map(|()| new_key(firmware, queue));
    thread::scope(|scope| {
        for key in &keys {
            scope.spawn(|| work(key.number()));
        }
        meanwhile();
    });
}

#[test]
fn a_failure_reaches_only_its_owner_and_the_rest_run_once_in_order() {
    check(&[], |_, firmware| {
        let queue = UmrQueue::new(firmware).unwrap();
        let work = |key| {
            let [enable, free] = enable_and_free(key);
            // The card refuses to free a key twice, and fails the queue pair.
            let doubled = below(2) == 0;
            let requests =
                if doubled { &[enable, free, free, enable][..] } else { &[enable, free, enable] };
            for (index, outcome) in queue.run_batch(requests).into_iter().enumerate() {
                match outcome {
                    Err(Error::Umr { key: named, .. }) => {
                        assert!(named == key && doubled && index == 2)
                    }
                    outcome => assert!(outcome.is_ok() && !(doubled && index == 2), "{outcome:?}"),
                }
            }
            queue.run(free).unwrap();
        };
        on_three_threads(firmware, &queue, work, || ());
    });
}

#[test]
fn death_during_recovery_wakes_every_waiter() {
    check(&[], |probe, firmware| {
        let queue = UmrQueue::new(firmware).unwrap();
        let work = |key| {
            let [enable, free] = enable_and_free(key);
            while !matches!(queue.run_batch(&[free, enable, free])[2], Err(Error::CardDead)) {}
        };
        on_three_threads(firmware, &queue, work, || {
            (0..below(30)).for_each(|_| thread::yield_now());
            probe.kill();
        });
    });
}

#[test]
fn a_waiter_that_gives_up_leaves_nothing_on_the_card() {
    check(&[], |probe, firmware| {
        let queue = UmrQueue::new(firmware).unwrap().with_timeout(Duration::ZERO);
        probe.set_pace(Pace::Held);
        probe.fail_nth(below(4), |step| *step == Step::Command(Command::TO_RESET_QP));
        let work =
            |key| {
                let outcomes = queue.run_batch(&enable_and_free(key));
                assert!(outcomes.iter().all(|outcome| matches!(
                    outcome,
                    Err(Error::UmrTimeout(_) | Error::Command(_))
                )));
            };
        on_three_threads(firmware, &queue, work, || ());
        assert_eq!(probe.held(), 0);

        probe.set_pace(Pace::AtOnce);
        probe.fail(|_| false);
        let queue = queue.with_timeout(Duration::MAX);
        let key = new_key(firmware, &queue);
        let (outcome, steps) = probe.watch(|| queue.run(enable_and_free(key.number())[0]));
        outcome.unwrap();
        assert_eq!(steps.iter().filter(|step| matches!(step, Step::Umr { .. })).count(), 1);
    });
}

#[test]
fn a_forbidden_mask_is_refused_before_it_is_posted() {
    let caps = &[("umr_modify_entity_size_disabled", 1), ("umr_modify_atomic_disabled", 1)];
    check(caps, |probe, firmware| {
        let (queue, request) = (UmrQueue::new(firmware).unwrap(), Umr::on(Mkey(0x1234)));
        let lax = firmware.caps.with_umr_modify_atomic_disabled(false);
        let sized = Mapping { iova: 0, length: 1, page_shift: Some(12) };
        let requests = [request.granting(Rights::all(), &lax), request.enabling(sized)];
        let (outcomes, steps) = probe.watch(|| queue.run_batch(&requests));
        assert!(steps.is_empty());
        assert!(matches!(outcomes[0], Err(Error::ForbiddenMask(UmrMask::ATOMIC))));
        assert!(matches!(outcomes[1], Err(Error::ForbiddenMask(UmrMask::PAGE_SIZE))));
    });
}

#[test]
fn the_cache_lends_each_key_once_and_its_worker_misses_no_wake_up() {
    check(&[], |probe, firmware| {
        let pd = firmware.allocate(Command::ALLOC_PD, Command::DEALLOC_PD).unwrap();
        let cache = KeyCache::new(firmware, umlx5_hw::Pdn(pd.number), KIND, Profile::Empty);
        let lent = std::sync::Mutex::new(std::collections::HashSet::new());
        let borrow = || {
            for _ in 0..3 {
                let (bucket, key) = cache.lend(KIND, 1).unwrap();
                assert!(lent.lock().unwrap().insert(key.number().index()));
                thread::yield_now();
                lent.lock().unwrap().remove(&key.number().index());
                cache.end_loan(bucket, Some(key).filter(|_| below(2) == 0));
            }
        };
        let tune = |size, limit| {
            cache.tune(2, Tuning { size: Some(size), limit: Some(limit), reset_misses: false })
        };
        thread::scope(|scope| {
            scope.spawn(|| cache.work());
            let borrowers = [scope.spawn(borrow), scope.spawn(borrow)];
            [(4, 1), (2, 2)].into_iter().for_each(|(size, limit)| tune(size, limit).unwrap());
            borrowers.into_iter().for_each(|borrower| borrower.join().unwrap());
            // Shuttle's timers never fire, so this runs out of steps unless the worker was woken.
            while cache.report()[0].cur < 2 {
                thread::yield_now();
            }
            cache.stop();
        });
        let bucket = cache.report()[0];
        assert_eq!((bucket.size, bucket.cur), (probe.live().keys, probe.live().keys));
    });
}
