//! A card that fails UMRs and commands, or dies.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;

use umlx5_driver::cache::Profile;
use umlx5_driver::{Device, Error, Path, Pd, Region, Registration};
use umlx5_hw::command::Command;
use umlx5_hw::cq::Syndrome;

use crate::probe::{Live, Pace, Probe, Step};
use crate::rig::*;

const CREATE: Step = Step::Command(Command::CREATE_MKEY);
const DESTROY: Step = Step::Command(Command::DESTROY_MKEY);
const RESET: Step = Step::Command(Command::TO_RESET_QP);

/// Has a thread register each page of `memory`, and calls `meanwhile` once all their UMRs are held.
fn register_together(
    rig: &Rig,
    memory: &Memory,
    meanwhile: impl FnOnce(),
) -> Vec<Result<Region, Error>> {
    rig.probe.set_pace(Pace::Held);
    thread::scope(|scope| {
        let start = |page: usize| {
            let address = memory.address + page * PAGE;
            let registration = Registration { address, iova: address, ..memory.first(PAGE) };
            let thread = scope.spawn(move || rig.try_register(registration));
            eventually(|| rig.probe.held() == page + 1);
            thread
        };
        let threads: Vec<_> = (0..memory.length / PAGE).map(start).collect();
        meanwhile();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn one_failed_umr_fails_only_its_own_request() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(12 * PAGE));
    rig.probe.fail_nth(3, is_umr);
    let outcomes = register_together(&rig, &memory, || rig.probe.set_pace(Pace::AtOnce));
    let mut link = rig.link();
    for (page, outcome) in outcomes.iter().enumerate() {
        match outcome {
            Ok(region) if page != 3 => link.assert_covers(region, &memory),
            Err(Error::Umr { syndrome: Syndrome::BIND, .. }) if page == 3 => {}
            _ => panic!("request {page} gave {:?}", outcome.as_ref().err()),
        }
    }
}

#[test]
fn a_failed_reset_is_tried_again_by_the_next_request() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    rig.probe.fail(|step| is_umr(step) || *step == RESET);
    assert!(matches!(rig.try_register(memory.all()), Err(Error::Umr { .. })));
    assert!(matches!(rig.try_register(memory.all()), Err(Error::Command(_))));
    rig.probe.fail(|_| false);
    rig.link().assert_covers(&rig.register(memory.all()), &memory);
}

#[test]
fn a_key_whose_load_or_revocation_failed_is_destroyed() {
    for failing in [0, 1] {
        let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
        let before = rig.probe.live();
        rig.probe.fail_nth(failing, is_umr);
        let (outcome, steps) = rig.probe.watch(|| rig.try_register(memory.all())?.deregister());
        // Destroying the key does all that revoking it would have.
        assert_eq!(outcome.is_ok(), failing == 1);
        assert!(steps.ends_with(&[DESTROY, Step::Unpin]), "{steps:?}");
        assert_eq!((rig.counters(2), rig.probe.live()), ((0, 0, 1), before));
    }
}

#[test]
fn memory_stays_pinned_while_a_key_to_it_may_live() {
    let (rig, memory, other) = (Rig::new(&[]), Memory::new(PAGE), Memory::new(2 * PAGE));
    let (region, mut changed) = (rig.register(memory.all()), rig.register(memory.all()));
    rig.probe.fail(|step| is_umr(step) || *step == DESTROY);
    assert!(region.deregister().is_err());
    assert_eq!(rig.device.registered_pages(), 2);
    assert!(unsafe { changed.reregister(&rig.pd, other.all()) }.is_err());
    assert!(matches!(unsafe { changed.regrant(&rig.pd, READ_WRITE) }, Err(Error::Lost(_))));
    drop(changed);
    assert_eq!(rig.device.registered_pages(), 4);
}

#[test]
fn card_death_wakes_every_waiter() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(6 * PAGE));
    let survivor = rig.register(memory.all());
    let outcomes = register_together(&rig, &memory, || rig.probe.kill());
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::CardDead))));
    assert!(matches!(rig.try_register(memory.all()), Err(Error::CardDead)));
    // A dead card touches nothing, so all memory can go.
    survivor.deregister().unwrap();
    assert_eq!((rig.device.registered_pages(), rig.bucket(2).size), (0, 0));
}

/// Fails each step of `work` in turn, but for those that free something. It must leave nothing behind.
fn leaks_nothing(
    caps: &[(&str, u8)],
    by_handle: bool,
    work: impl Fn(Arc<Probe>) -> Result<(), Error>,
) {
    fn can_fail(step: &Step) -> bool {
        use Command as C;
        let frees = [C::DESTROY_MKEY, C::DESTROY_CQ, C::DESTROY_QP, C::DEALLOC_PD, C::DEALLOC_UAR];
        matches!(step, Step::Command(command) if !frees.contains(command))
            || is_umr(step)
            || *step == Step::Pin
    }
    let probe = Probe::new(caps, by_handle);
    let (outcome, steps) = probe.watch(|| work(probe.clone()));
    outcome.unwrap();
    let mut failures = 0;
    for (failing, step) in (0..).zip(steps.iter().filter(|step| can_fail(step))) {
        let probe = Probe::new(caps, by_handle);
        probe.fail_nth(failing, can_fail);
        failures += usize::from(work(probe.clone()).is_err());
        assert_eq!(probe.live(), Live::default(), "after step {failing} failed: {step:.0?}");
    }
    assert!(failures > 10);
}

#[test]
fn a_failure_at_any_step_leaks_nothing() {
    let memory = Memory::new(GIB);
    let paged = Registration { on_demand: true, ..memory.first(PAGE) };
    let implicit = Registration { address: 0, length: usize::MAX, iova: 0, ..paged };
    let by_command = [("umr_modify_entity_size_disabled", 1)];
    for (caps, by_handle) in [(&[SMALL_PAGES], false), (&by_command, false), (&[SMALL_PAGES], true)]
    {
        leaks_nothing(caps, by_handle, |probe| unsafe {
            let pd = Pd::new(&Device::open(probe, Profile::Empty)?)?;
            Region::register(&pd, memory.first(PAGE))?.reregister(&pd, memory.first(2 * PAGE))?;
            Region::register_all(
                &pd,
                &[memory.first(PAGE), memory.first(GIB / 2 + PAGE), memory.first(8)],
            )?;
            if pd.device().pages_implicitly() {
                Region::register(&pd, paged)?.prefetch(memory.address, 8, true)?;
                Region::register(&pd, implicit)?.prefetch(memory.address, 8, true)?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_cache_that_can_supply_no_key_is_bypassed() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    rig.probe.fail_nth(0, |step| *step == CREATE);
    let region = rig.register(memory.all());
    assert_eq!((region.path(), rig.device.uncached().fresh), (Path::Fresh, 1));
    rig.link().assert_covers(&region, &memory);
    drop(region);
    assert_eq!(rig.counters(2), (0, 0, 1));
}

#[test]
fn shutdown_cancels_a_pending_refill() {
    let probe = Probe::new(&[], false);
    let refused = Arc::new(AtomicBool::new(false));
    let noted = refused.clone();
    probe.fail(move |step| {
        let is_refill = *step == CREATE && thread::current().name() == Some("umlx5-cache");
        noted.fetch_or(is_refill, Ordering::SeqCst);
        is_refill
    });
    let device = Device::open(probe.clone(), Profile::Linux).unwrap();
    eventually(|| refused.load(Ordering::SeqCst));
    drop(device);
    assert_eq!((probe.live(), Arc::strong_count(&probe)), (Live::default(), 1));
}

#[test]
fn a_slow_refill_holds_up_no_registration_and_is_not_leaked() {
    let (probe, memory) = (Probe::new(&[], false), Memory::new(PAGE));
    let (gate, first) = (Arc::new(Barrier::new(2)), AtomicBool::new(true));
    let inside = gate.clone();
    probe.fail(move |_| {
        if thread::current().name() == Some("umlx5-cache") && first.swap(false, Ordering::SeqCst) {
            inside.wait();
            inside.wait();
        }
        false
    });
    let pd = Pd::new(&Device::open(probe.clone(), Profile::Small).unwrap()).unwrap();
    gate.wait();
    unsafe { Region::register(&pd, memory.all()) }.unwrap().deregister().unwrap();
    let closing = thread::spawn(move || drop(pd));
    gate.wait();
    closing.join().unwrap();
    assert_eq!(probe.live(), Live::default());
}
