//! The cache on a card. Its timing is tested on a virtual clock, beside its source.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use umlx5_driver::cache::{Profile, Tuning};
use umlx5_driver::{Error, FastRegion, Path};
use umlx5_hw::command::Command;

use crate::probe::{Probe, Step};
use crate::rig::*;

fn tuning(size: Option<usize>, limit: Option<usize>) -> Tuning {
    Tuning { size, limit, reset_misses: false }
}

#[test]
fn the_linux_profile_has_the_limits_of_linux() {
    let rig = Rig::on(Probe::new(&[], false), Profile::Linux);
    let limits: Vec<_> = rig.device.cache().report().iter().map(|bucket| bucket.limit).collect();
    assert_eq!(limits, [&[250; 12][..], &[32, 16, 8, 4]].concat());
    assert_eq!(rig.probe.live().keys, 2 * limits.iter().sum::<usize>() + 1);
}

#[test]
fn the_cache_ends_where_the_card_does() {
    for (caps, by_handle, last) in [
        (&[][..], false, 17),
        (&[("umr_extended_translation_offset", 0)], false, 16),
        (&[], true, 16),
        (&[("log_max_klm_list_size", 5)], true, 5),
    ] {
        let rig = Rig::on(Probe::new(caps, by_handle), Profile::Small);
        let orders = rig.device.cache().report().into_iter().map(|bucket| bucket.order);
        assert!(orders.eq(2..=last));
    }
}

#[test]
fn counters_stay_right_through_hits_misses_and_failures() {
    let (rig, memory) = (Rig::new(&[SMALL_PAGES]), Memory::new(8 * PAGE));
    let register = |pages| rig.try_register(memory.first(pages * PAGE));
    let first = register(8).unwrap();
    assert_eq!(rig.counters(3), (1, 0, 1));
    drop(first);
    assert_eq!(rig.counters(3), (1, 1, 1));

    let (too_small, borrower) = (register(3).unwrap(), register(4).unwrap());
    assert_eq!((too_small.path(), borrower.path()), (Path::Cached(2), Path::Cached(3)));
    assert_eq!((rig.counters(2), rig.counters(3)), ((1, 0, 1), (1, 0, 1)));

    rig.probe.fail(|step| *step == Step::Command(Command::CREATE_MKEY));
    assert!(matches!(register(8), Err(Error::Command(_))));
    assert_eq!(rig.counters(3), (1, 0, 2));
    drop((too_small, borrower));
    rig.device.cache().tune(3, Tuning { reset_misses: true, ..Tuning::default() }).unwrap();
    assert_eq!((rig.counters(2), rig.counters(3)), ((1, 1, 1), (1, 1, 0)));
}

#[test]
fn a_bucket_below_its_limit_refills_in_the_background() {
    let (rig, memory) = (Rig::on(Probe::new(&[], false), Profile::Small), Memory::new(PAGE));
    let _regions = rig.register_all(&[memory.all(); 9]).unwrap();
    eventually(|| rig.counters(2) == (25, 16, 0));
}

#[test]
fn an_impossible_setting_changes_nothing() {
    let (rig, memory) = (Rig::new(&[("log_max_mkey", 8)]), Memory::new(PAGE));
    let cache = rig.device.cache();
    cache.tune(2, tuning(Some(10), Some(2))).unwrap();
    cache.tune(3, tuning(Some(100), None)).unwrap();
    let _regions = rig.register_all(&[memory.all(); 4]).unwrap();
    let before = (cache.report(), rig.probe.live());
    rig.probe.fail_nth(5, is_command);
    for (order, size, limit, reason) in [
        (2, Some(1), None, "size, 1, cannot be below its limit, 2"),
        (2, None, Some(11), "size, 10, cannot be below its limit, 11"),
        (2, Some(3), None, "the 4 keys that are in use"),
        (2, Some(157), None, "is 257, and the limit is 256"),
        (2, Some(usize::MAX), None, "the limit is 256"),
        (1, Some(3), None, "order 2 to 17, not 1"),
        (18, Some(3), None, "order 2 to 17, not 18"),
        (2, Some(20), Some(5), "the test says so"),
    ] {
        let refusal = cache.tune(order, Tuning { size, limit, reset_misses: true }).unwrap_err();
        assert!(refusal.to_string().contains(reason), "{refusal}");
        assert_eq!((cache.report(), rig.probe.live()), before);
    }
}

#[test]
fn tuning_under_load_loses_no_key() {
    let (rig, memory, done) = (Rig::new(&[]), Memory::new(PAGE), AtomicBool::new(false));
    let (cache, others) = (rig.device.cache(), rig.probe.live().keys);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let mut link = rig.link();
                while !done.load(Ordering::Relaxed) {
                    let regions = rig.register_all(&[memory.all(); 3]).unwrap();
                    assert_eq!(link.read(regions[2].key(), memory.address), Ok(0));
                }
            });
        }
        let mut random = fastrand::Rng::with_seed(1);
        let mut tune =
            |_| cache.tune(2, tuning(Some(random.usize(6..30)), Some(random.usize(..=6))));
        let outcome = (0..2000).try_for_each(&mut tune);
        done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
    eventually(|| {
        let bucket = rig.bucket(2);
        bucket.cur == bucket.size
            && bucket.cur >= bucket.limit
            && rig.probe.live().keys == others + bucket.size
    });
}

#[test]
fn free_keys_make_way_on_a_full_card() {
    let (rig, memory) = (Rig::new(&[("log_max_mkey", 4)]), Memory::new(PAGE));
    // The UMR queue has the sixteenth. A fast region takes two, since its domain needs one for tables.
    rig.device.cache().tune(9, tuning(Some(15), None)).unwrap();
    let _fast = FastRegion::new(&rig.pd, 1).unwrap();
    let _regions = rig.register_all(&[memory.all(); 13]).unwrap();
    assert!(matches!(rig.try_register(memory.all()), Err(Error::Command(_))));
    assert_eq!((rig.bucket(9).size, rig.bucket(2).size), (0, 13));
}

#[test]
fn a_batch_goes_behind_one_doorbell() {
    for rig in Rig::both(&[]) {
        let (memory, mut link) = (Memory::new(200 * PAGE), rig.link());
        let batch: Vec<_> = (1..=200).map(|pages| memory.first(pages * PAGE)).collect();
        let (regions, steps) = rig.probe.watch(|| rig.register_all(&batch).unwrap());
        assert_eq!(
            (count(&steps, |step| *step == Step::Doorbell), count(&steps, is_umr)),
            (1, 200)
        );
        regions.iter().for_each(|region| link.assert_covers(region, &memory));
    }
}

#[test]
fn a_batch_longer_than_the_queue_waits_for_room() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    let mut link = rig.link();
    rig.probe.set_pace(crate::probe::Pace::OnePerPoll);
    let probe = std::sync::Arc::downgrade(&rig.probe);
    rig.probe.fail(move |step| is_umr(step) && probe.upgrade().unwrap().held() >= 256);
    for region in rig.register_all(&[memory.all(); 700]).unwrap() {
        link.assert_reaches(region.key(), memory.address, &memory, 0);
    }
}

#[test]
fn a_batch_is_registered_whole_or_not_at_all() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    assert!(matches!(rig.register_all(&[memory.all(), memory.first(0)]), Err(Error::Empty)));
    rig.probe.fail_nth(2, is_umr);
    assert!(matches!(rig.register_all(&[memory.all(); 5]), Err(Error::Umr { .. })));
    assert_eq!((rig.counters(2), rig.device.registered_pages()), ((4, 4, 5), 0));
}
