//! DMA regions, fast registration, FMRs, windows and indirect keys.

use umlx5_driver::{
    Error, FastRegion, Fmr, IndirectKey, Interleave, Pin, Region, Registration, Stripe, Umr,
};
use umlx5_hw::Qpn;
use umlx5_hw::cq::Syndrome;
use umlx5_hw::mkey::Rights;
use umlx5_hw::wqe::UmrMask;

use crate::probe::Step;
use crate::rig::*;

fn pin(rig: &Rig, memory: &Memory) -> Pin {
    Pin::new(&rig.pd, memory.address, memory.length, true).unwrap()
}

#[test]
fn a_dma_region_covers_the_process_with_its_rights() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    let mut link = rig.link();
    let [open, readable] = [READ_WRITE, Rights::REMOTE_READ]
        .map(|rights| unsafe { Region::dma(&rig.pd, rights) }.unwrap());
    link.assert_reaches(open.key(), memory.address, &memory, 0);
    assert_eq!(link.read(readable.key(), memory.address), Ok(memory.word(0)));
    assert_eq!(link.write(readable.key(), memory.address), REFUSED);
    assert_eq!(link.write(open.key(), PAGE), REFUSED);
}

#[test]
fn a_fast_region_maps_scattered_pages_until_it_is_invalidated() {
    for rig in
        Rig::both(&[("umr_modify_entity_size_disabled", 1), ("umr_modify_atomic_disabled", 1)])
    {
        let (memory, mut link) = (Memory::new(64 * PAGE), rig.link());
        let (pin, mut fast) = (pin(&rig, &memory), FastRegion::new(&rig.pd, 40).unwrap());
        // The second list is too long to go inline.
        for (pages, remotely) in [(1, false), (30, true), (2, false)] {
            let list = [40 * PAGE + 100..41 * PAGE, 0..pages * PAGE, 50 * PAGE..50 * PAGE + 8];
            let (old, iova) = (fast.key(), memory.address + list[0].start);
            let extents = list.map(|offsets| pin.part(offsets).unwrap());
            let ((), steps) = rig.probe.watch(|| {
                link.post(unsafe { fast.register(&extents, READ_WRITE) }.unwrap()).unwrap()
            });
            assert_eq!(steps, []);
            let (key, last) = (fast.key(), iova + (pages + 1) * PAGE - 100);
            link.assert_reaches(key, iova, &memory, 40 * PAGE + 100);
            link.assert_reaches(key, iova + PAGE - 100, &memory, 0);
            link.assert_reaches(key, last, &memory, 50 * PAGE);
            assert_eq!([link.write(key, last + 1), link.write(old, iova)], [REFUSED; 2]);
            if remotely {
                assert_eq!(link.invalidate_remotely(old), Err(Syndrome::REMOTE_ACCESS));
                assert_eq!(link.invalidate_remotely(key), Ok(key));
            } else {
                link.post(Umr::invalidate(key)).unwrap();
            }
            assert_eq!(link.write(key, iova), REFUSED);
        }
    }
}

#[test]
fn a_fast_region_refuses_gaps_a_second_load_and_a_forbidden_right() {
    let (rig, memory) = (Rig::new(&[("umr_modify_atomic_disabled", 1)]), Memory::new(2 * PAGE));
    let (pin, mut fast, mut link) =
        (pin(&rig, &memory), FastRegion::new(&rig.pd, 4).unwrap(), rig.link());
    let key = fast.key();
    let mut refusal =
        |extents: &[_], rights| unsafe { fast.register(extents, rights) }.err().unwrap();
    let (short, late) = (pin.part(0..8).unwrap(), pin.part(8..PAGE).unwrap());
    assert!(matches!(refusal(&[short, pin.whole()], READ_WRITE), Error::Gap(0)));
    assert!(matches!(refusal(&[pin.whole(), late], READ_WRITE), Error::Gap(1)));
    assert!(matches!(refusal(&[], READ_WRITE), Error::Empty));
    assert!(matches!(refusal(&[short], Rights::all()), Error::ForbiddenMask(UmrMask::ATOMIC)));
    assert_eq!(fast.key(), key);
    for outcome in [Ok(()), Err(Syndrome::BIND)] {
        assert_eq!(link.post(unsafe { fast.register(&[short], READ_WRITE) }.unwrap()), outcome);
    }
}

#[test]
fn a_peer_cannot_invalidate_an_ordinary_region() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    let (region, mut link) = (rig.register(memory.all()), rig.link());
    assert_eq!(link.invalidate_remotely(region.key()), Err(Syndrome::REMOTE_ACCESS));
    link.assert_covers(&region, &memory);
}

#[test]
fn fmrs_are_mapped_over_and_unmapped_in_a_batch() {
    for rig in Rig::both(&[]) {
        let (memory, mut link) = (Memory::new(2 * PAGE), rig.link());
        let pin = pin(&rig, &memory);
        let mut fmrs = [(); 3].map(|()| Fmr::new(&rig.pd, 1, READ_WRITE).unwrap());
        for (fmr, page) in [(0, 0), (1, 0), (1, 1)] {
            let (old, offset) = (fmrs[fmr].key(), page * PAGE);
            let key =
                unsafe { fmrs[fmr].map(&[pin.part(offset..offset + PAGE).unwrap()]) }.unwrap();
            link.assert_reaches(key, memory.address + offset, &memory, offset);
            assert_eq!(
                [link.write(old, memory.address), link.write(key, memory.address + PAGE - offset)],
                [REFUSED; 2]
            );
        }
        let (_, steps) = rig.probe.watch(|| Fmr::unmap_all(&mut fmrs.each_mut()).unwrap());
        assert!(matches!(steps[..], [Step::Doorbell, Step::Umr { .. }, Step::Umr { .. }]));
        assert_eq!(link.write(fmrs[0].key(), memory.address), REFUSED);
        assert_eq!(link.write(fmrs[1].key(), memory.address + PAGE), REFUSED);
    }
}

#[test]
fn an_fmr_must_be_unmapped_before_its_tags_run_out_and_is_lost_in_a_failure() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    let (pin, mut fmr) = (pin(&rig, &memory), Fmr::new(&rig.pd, 1, READ_WRITE).unwrap());
    let map = |fmr: &mut Fmr| unsafe { fmr.map(&[pin.whole()]) };
    assert_eq!(std::iter::from_fn(|| map(&mut fmr).ok()).take(300).count(), 255);
    Fmr::unmap_all(&mut [&mut fmr]).unwrap();
    let key = map(&mut fmr).unwrap();
    rig.probe.fail_nth(0, is_umr);
    assert!(matches!(map(&mut fmr), Err(Error::Umr { .. })));
    assert!(matches!(map(&mut fmr), Err(Error::Lost(_))));
    assert_eq!(rig.link().write(key, memory.address), REFUSED);
}

#[test]
fn a_card_refuses_the_kinds_that_it_lacks() {
    let rig = Rig::new(&[("fast_reg", 0), ("fmr", 0), ("umr_indirect_mkey_disabled", 1)]);
    assert!(matches!(FastRegion::new(&rig.pd, 1), Err(Error::Unsupported(_))));
    assert!(matches!(Fmr::new(&rig.pd, 1, READ_WRITE), Err(Error::Unsupported(_))));
    assert!(matches!(IndirectKey::new(&rig.pd, 1, false, None), Err(Error::Unsupported(_))));
}

/// A region that no peer can use by itself.
fn private(rig: &Rig, memory: &Memory) -> Region {
    rig.register(Registration { rights: Rights::LOCAL_WRITE, ..memory.all() })
}

#[test]
fn a_window_opens_part_of_a_region() {
    for rig in Rig::both(&[]) {
        let (memory, mut link, mut stranger) = (Memory::new(PAGE), rig.link(), rig.link());
        let region = private(&rig, &memory);
        let part = [Stripe { key: region.key(), address: memory.address + 64, length: 16 }];
        for qpn in [Qpn::ANY, link.owner.qp.number()] {
            let (mut window, is_type_1) =
                (IndirectKey::new(&rig.pd, 1, true, None).unwrap(), qpn == Qpn::ANY);
            link.post(unsafe { window.bind_list(&part, 0, Rights::REMOTE_WRITE, qpn) }.unwrap())
                .unwrap();
            let key = window.key();
            link.assert_reaches(key, 8, &memory, 72);
            assert_eq!([link.write(key, 9), link.read(key, 0).map(drop)], [REFUSED; 2]);
            assert_eq!(stranger.write(key, 0).is_ok(), is_type_1);
            let rebound = link
                .post(unsafe { window.bind_list(&part, 0, Rights::REMOTE_WRITE, qpn) }.unwrap());
            assert_eq!((rebound.is_ok(), link.write(key, 0).is_err()), (is_type_1, is_type_1));
            assert_eq!(stranger.post(Umr::invalidate(key)).is_ok(), is_type_1);
            link.post(Umr::invalidate(key)).unwrap();
            assert_eq!([link.write(key, 0), link.write(window.key(), 0)], [REFUSED; 2]);
        }
    }
}

#[test]
fn a_list_joins_regions_and_dies_with_each() {
    let (rig, first, second) = (Rig::new(&[]), Memory::new(PAGE), Memory::new(PAGE));
    let (kept, dropped, mut link) = (private(&rig, &first), private(&rig, &second), rig.link());
    let stripes = [
        Stripe { key: kept.key(), address: first.address + 11, length: 13 },
        Stripe { key: dropped.key(), address: second.address, length: 100 },
    ];
    let mut list = IndirectKey::new(&rig.pd, 2, false, None).unwrap();
    link.post(unsafe { list.bind_list(&stripes, 1000, READ_WRITE, Qpn::ANY) }.unwrap()).unwrap();
    link.assert_reaches(list.key(), 1013, &second, 0);
    drop(dropped);
    let _successor = private(&rig, &second);
    assert_eq!(link.write(list.key(), 1013), REFUSED);
    link.assert_reaches(list.key(), 1005, &first, 16);
}

#[test]
fn interleaved_stripes_take_turns() {
    let (rig, data, guards) = (Rig::new(&[]), Memory::new(PAGE), Memory::new(PAGE));
    let (regions, mut link) = ([private(&rig, &data), private(&rig, &guards)], rig.link());
    let pattern = [
        Interleave {
            stripe: Stripe { key: regions[0].key(), address: data.address, length: 24 },
            skip: 40,
        },
        Interleave {
            stripe: Stripe { key: regions[1].key(), address: guards.address, length: 8 },
            skip: 0,
        },
    ];
    let mut key = IndirectKey::new(&rig.pd, 3, false, None).unwrap();
    link.post(unsafe { key.bind_interleaved(&pattern, 10, READ_WRITE) }.unwrap()).unwrap();
    for turn in 0..10 {
        link.assert_reaches(key.key(), turn * 32 + 16, &data, turn * 64 + 16);
        link.assert_reaches(key.key(), turn * 32 + 24, &guards, turn * 8);
    }
    assert_eq!(link.write(key.key(), 313), REFUSED);
}
