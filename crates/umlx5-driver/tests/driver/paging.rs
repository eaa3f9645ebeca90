//! Regions that are paged on demand.

use std::sync::Barrier;
use std::thread;

use umlx5_driver::{Error, Registration};
use umlx5_hw::command::Command;
use umlx5_hw::mkey::Rights;

use crate::probe::{Pace, Step};
use crate::rig::*;

const IMPLICIT: Registration =
    Registration { address: 0, length: usize::MAX, iova: 0, rights: READ_WRITE, on_demand: true };

fn paged(memory: &Memory) -> Registration {
    Registration { on_demand: true, ..memory.all() }
}

fn faults(rig: &Rig, work: impl FnOnce()) -> usize {
    count(&rig.probe.watch(work).1, |step| *step == Step::Command(Command::PAGE_FAULT_RESUME))
}

#[test]
fn an_io_address_that_differs_from_the_virtual_address_resolves() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(3000 * PAGE));
    let mut link = rig.link();
    for (iova, on_demand) in [(0x123, true), (0x7654_3123, true), (0x7654_3123, false)] {
        let (address, length) = (memory.address + 0x123, memory.length - PAGE);
        let region =
            rig.register(Registration { address, length, iova, rights: READ_WRITE, on_demand });
        link.assert_covers(&region, &memory);
        for offset in (1..2999).step_by(97).map(|page| page * PAGE - 0x127) {
            link.assert_reaches(region.key(), iova + offset, &memory, 0x123 + offset);
        }
    }
}

#[test]
fn pages_fault_once_and_not_at_all_after_a_prefetch() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(16 << 20));
    let mut link = rig.link();
    // The second explicit region has the first one's key, and must not find its pages there.
    for registration in [paged(&memory), paged(&memory), IMPLICIT] {
        let region = rig.register(registration);
        let mut touch =
            |offset| link.assert_reaches(region.key(), memory.address + offset, &memory, offset);
        assert_eq!([faults(&rig, || touch(0)), faults(&rig, || touch(8))], [1, 0]);
        region.prefetch(memory.address + (8 << 20), 4 << 20, true).unwrap();
        assert_eq!(faults(&rig, || touch((12 << 20) - 8)), 0);
        assert_eq!(rig.device.registered_pages(), 0);
    }
}

#[test]
fn an_implicit_region_covers_memory_that_is_mapped_later() {
    let rig = Rig::new(&[]);
    let (region, mut link) = (rig.register_all(&[IMPLICIT]).unwrap().remove(0), rig.link());
    let memory = Memory::new(2 * GIB);
    let seam = memory.address.next_multiple_of(GIB) + GIB / 2 - memory.address;
    for offset in [0, seam - 4, memory.length - 8] {
        link.assert_reaches(region.key(), memory.address + offset, &memory, offset);
    }
    let source = umlx5_driver::Stripe { key: region.key(), address: memory.address, length: 8 };
    link.copy(source, region.key(), memory.address + GIB).unwrap();
    assert_eq!(memory.word(GIB), memory.word(0));
    drop(region);
    assert_eq!(rig.bucket(17).cur, rig.bucket(17).size);
}

#[test]
fn pages_that_are_not_there_fail_the_access() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    let (used, unused, mut link) =
        (rig.register(paged(&memory)), rig.register(paged(&memory)), rig.link());
    link.assert_covers(&used, &memory);
    memory.make_inaccessible();
    for key in [used.key(), unused.key(), rig.register(IMPLICIT).key()] {
        assert_eq!(link.write(key, memory.address), REFUSED);
    }
    assert!(matches!(unused.prefetch(memory.address, 8, false), Err(Error::Pin(_))));
}

#[test]
fn a_prefetch_obeys_the_region() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    let region = rig.register(Registration { rights: Rights::REMOTE_READ, ..paged(&memory) });
    assert!(matches!(region.prefetch(memory.address, 8, true), Err(Error::ReadOnly(_))));
    assert!(matches!(region.prefetch(memory.address, PAGE + 1, false), Err(Error::Outside { .. })));
    assert!(matches!(region.prefetch(memory.address - 1, 8, false), Err(Error::Outside { .. })));
    let pinned = rig.register(memory.all()).prefetch(memory.address, 8, false);
    assert!(matches!(pinned, Err(Error::NotPageable(_))));
}

#[test]
fn deregistration_waits_for_a_fault_that_is_being_served() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    let (region, mut link) = (rig.register(paged(&memory)), rig.link());
    let key = region.key();
    rig.probe.set_pace(Pace::Held);
    thread::scope(|scope| {
        scope.spawn(|| link.write(key, memory.address));
        eventually(|| rig.probe.held() == 1);
        let leaving = scope.spawn(|| region.deregister());
        // Too short a wait can only let a wrong driver pass.
        thread::sleep(std::time::Duration::from_millis(20));
        let held = rig.probe.held();
        rig.probe.set_pace(Pace::AtOnce);
        leaving.join().unwrap().unwrap();
        assert_eq!(held, 1, "the key was revoked under a load");
    });
}

#[test]
fn a_fault_that_races_deregistration_never_loads_the_next_owner() {
    let (rig, memory, next) = (Rig::new(&[]), Memory::new(PAGE), Memory::new(PAGE));
    let (mut link, start) = (rig.link(), Barrier::new(2));
    for round in 0..200 {
        let region = rig.register(if round % 8 == 0 { IMPLICIT } else { paged(&memory) });
        let key = region.key();
        let successor = thread::scope(|scope| {
            scope.spawn(|| (start.wait(), link.write(key, memory.address)));
            start.wait();
            (0..round % 7).for_each(|_| thread::yield_now());
            region.deregister().unwrap();
            rig.register(paged(&next))
        });
        link.assert_covers(&successor, &next);
    }
}
