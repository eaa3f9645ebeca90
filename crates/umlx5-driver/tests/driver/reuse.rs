//! Keys that are used again, and regions that change.

use std::collections::HashSet;

use umlx5_driver::cache::Profile;
use umlx5_driver::{Error, Path, Pd, Pin, Region, Registration, Source, Umr};
use umlx5_hw::command::Command;
use umlx5_hw::mkey::Rights;
use umlx5_hw::wqe::UmrMask;

use crate::probe::{Probe, Step};
use crate::rig::*;

#[test]
fn an_old_key_is_refused_after_its_index_is_reused() {
    for rig in Rig::both(&[]) {
        let (memory, mut link) = (Memory::new(PAGE), rig.link());
        let old = rig.register(memory.all()).key();
        assert_eq!(link.write(old, memory.address), REFUSED);
        let region = rig.register(memory.all());
        assert_eq!(region.key().index(), old.index());
        assert_eq!(link.write(old, memory.address), REFUSED);
        link.assert_covers(&region, &memory);
    }
}

#[test]
fn reuse_is_spread_over_every_key_and_tag() {
    let (rig, memory) = (Rig::on(Probe::new(&[], false), Profile::Small), Memory::new(PAGE));
    let uses = rig.bucket(2).cur * 256;
    let keys: HashSet<_> = (0..uses).map(|_| rig.register(memory.all()).key()).collect();
    assert_eq!(keys.len(), uses);
}

#[test]
fn a_revoked_key_leaves_its_domain_before_its_memory_is_released() {
    for rig in Rig::both(&[]) {
        let memory = Memory::new(3 * PAGE);
        let region = rig.register(Registration {
            address: memory.address + 1,
            iova: 1,
            ..memory.first(PAGE)
        });
        assert_eq!(rig.device.registered_pages(), 2);
        let (_, steps) = rig.probe.watch(|| region.deregister().unwrap());
        let [Step::Doorbell, Step::Umr { control, context, .. }, Step::Unpin] = &steps[..] else {
            panic!("{steps:?}")
        };
        assert_eq!(control.mask(), UmrMask::FREE | UmrMask::PD);
        assert!(context.free() && context.pd() != rig.pd.number());
        assert_eq!(rig.device.registered_pages(), 0);
    }
}

#[test]
fn a_created_key_is_destroyed_before_its_memory_is_released() {
    let (rig, memory) = (Rig::new(&[("umr_modify_entity_size_disabled", 1)]), Memory::new(PAGE));
    let region = rig.register(memory.all());
    let (_, steps) = rig.probe.watch(|| region.deregister().unwrap());
    assert_eq!(steps, [Step::Command(Command::DESTROY_MKEY), Step::Unpin]);
}

#[test]
fn revoking_a_free_key_succeeds() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    let (region, mut link) = (rig.register(memory.all()), rig.link());
    link.post(Umr::invalidate(region.key())).unwrap();
    assert_eq!(link.write(region.key(), memory.address), REFUSED);
    region.deregister().unwrap();
    assert_eq!(rig.counters(2), (1, 1, 1));
}

#[test]
fn reregistration_keeps_the_key() {
    for rig in Rig::both(&[SMALL_PAGES]) {
        let (first, second, mut link) = (Memory::new(PAGE), Memory::new(4 * PAGE), rig.link());
        let mut region = rig.register(first.all());
        let key = region.key();
        unsafe { region.reregister(&rig.pd, second.all()) }.unwrap();
        link.assert_covers(&region, &second);
        assert_eq!(link.write(key, first.address), REFUSED);
        assert_eq!(rig.device.registered_pages(), 4);

        unsafe { region.regrant(&rig.pd, Rights::REMOTE_READ) }.unwrap();
        assert_eq!(link.write(key, second.address), REFUSED);
        assert_eq!(link.read(key, second.address), Ok(second.word(0)));

        let other = Pd::new(&rig.device).unwrap();
        unsafe { region.regrant(&other, READ_WRITE) }.unwrap();
        assert_eq!(link.write(key, second.address), REFUSED);
        Link::new(&other).assert_covers(&region, &second);
        assert_eq!(region.key(), key);
    }
}

#[test]
fn a_change_of_rights_never_frees_the_key() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    let pin = Pin::new(&rig.pd, memory.address, PAGE, true).unwrap();
    let lent = |rights| Source::pinned(pin.whole(), 0, rights);
    let mut owner = rig.register(memory.all());
    let mut borrower = unsafe { Region::register(&rig.pd, lent(Rights::empty())) }.unwrap();
    let ((), steps) = rig.probe.watch(|| unsafe {
        owner.regrant(&rig.pd, Rights::all()).unwrap();
        borrower.regrant(&rig.pd, Rights::REMOTE_READ).unwrap();
        borrower.reregister(&rig.pd, lent(READ_WRITE)).unwrap();
    });
    let keeps = |step: &Step| matches!(step, Step::Umr { control, .. } if !control.mask().contains(UmrMask::FREE));
    assert_eq!((count(&steps, is_umr), count(&steps, keeps)), (3, 3));
    rig.link().assert_reaches(borrower.key(), 8, &memory, 8);
}

#[test]
fn a_change_that_no_umr_can_make_takes_a_new_key() {
    let rig = Rig::new(&[SMALL_PAGES, ("umr_modify_atomic_disabled", 1)]);
    let (memory, mut link) = (Memory::new(5 * PAGE), rig.link());
    let mut region = rig.register(memory.first(PAGE));
    let atomic = Registration { rights: Rights::all(), ..memory.all() };
    for next in
        [memory.all(), atomic, memory.all(), Registration { on_demand: true, ..memory.all() }]
    {
        let old = region.key();
        unsafe { region.reregister(&rig.pd, next) }.unwrap();
        assert_eq!(region.path(), Path::Cached(3));
        assert_eq!(link.write(old, memory.address), REFUSED);
        link.assert_covers(&region, &memory);
        assert_eq!(
            link.add_one(region.key(), memory.address).is_ok(),
            next.rights == Rights::all()
        );
    }
}

#[test]
fn a_region_can_move_to_another_card() {
    let (here, there, memory) = (Rig::new(&[]), Rig::new(&[]), Memory::new(PAGE));
    let mut region = here.register(memory.all());
    let old = region.key();
    unsafe { region.regrant(&there.pd, READ_WRITE) }.unwrap();
    there.link().assert_covers(&region, &memory);
    assert_eq!(here.link().write(old, memory.address), REFUSED);
}

#[test]
fn a_refused_reregistration_changes_nothing() {
    let (rig, memory, closed) = (Rig::new(&[]), Memory::new(PAGE), Memory::new(PAGE));
    closed.make_inaccessible();
    let mut region = rig.register(memory.all());
    assert!(matches!(unsafe { region.reregister(&rig.pd, closed.all()) }, Err(Error::Pin(_))));
    assert!(matches!(unsafe { region.reregister(&rig.pd, memory.first(0)) }, Err(Error::Empty)));
    let refused = unsafe { region.regrant(&rig.pd, Rights::REMOTE_WRITE) };
    assert!(matches!(refused, Err(Error::RemoteWithoutLocal)));
    rig.link().assert_covers(&region, &memory);
}
