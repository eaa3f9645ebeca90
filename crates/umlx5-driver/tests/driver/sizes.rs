//! Tables, pages and lists at the edges of what their fields hold.

use umlx5_driver::{Error, FastRegion, IndirectKey, Path, Pin, Registration, Stripe};
use umlx5_hw::Qpn;
use umlx5_hw::mkey::{MTT_SIZE, OCTOWORD};
use umlx5_hw::wqe::UmrMask;

use crate::probe::Step;
use crate::rig::*;

/// For each UMR: the byte of the key's table where it starts, its bytes, and whether it enables the key.
fn chunks(steps: &[Step]) -> Vec<(usize, usize, bool)> {
    let chunk = |step: &Step| match step {
        Step::Umr { control, table, .. } => {
            Some((control.offset() * OCTOWORD, table.len(), control.mask().contains(UmrMask::FREE)))
        }
        _ => None,
    };
    steps.iter().filter_map(chunk).collect()
}

#[test]
fn large_tables_go_in_chunks_and_only_the_last_enables_the_key() {
    const CHUNK: usize = 512 << 10;
    let (rig, memory) = (Rig::new(&[SMALL_PAGES]), Memory::new(GIB));
    let mut link = rig.link();
    let whole = |index: usize, last| (index * CHUNK, CHUNK, last);
    for (pages, path, expected) in [
        (1 << 16, Path::Cached(16), vec![whole(0, true)]),
        (1 << 17, Path::Cached(17), vec![whole(0, false), whole(1, true)]),
        (
            (1 << 17) + 1,
            Path::Chunked,
            vec![whole(0, false), whole(1, false), (2 * CHUNK, 64, true)],
        ),
    ] {
        let (region, steps) = rig.probe.watch(|| rig.register(memory.first(pages * PAGE)));
        assert_eq!((region.path(), chunks(&steps)), (path, expected));
        link.assert_covers(&region, &memory);
        let seam = pages / 2 * PAGE - 4;
        link.assert_reaches(region.key(), memory.address + seam, &memory, seam);
    }
}

#[test]
fn tables_are_padded_with_zeros() {
    let (rig, memory) = (Rig::new(&[SMALL_PAGES]), Memory::new(GIB));
    // The last leaves one entry in a buffer that has just held a whole chunk.
    for pages in (1..=17).chain([(1 << 16) + 1]) {
        let (_region, steps) = rig.probe.watch(|| rig.register(memory.first(pages * PAGE)));
        let Some(Step::Umr { table, .. }) = steps.last() else { panic!() };
        let (entries, padding) = table.split_at(pages % (1 << 16) * MTT_SIZE);
        assert!(entries.chunks(MTT_SIZE).all(|entry| entry != [0; MTT_SIZE]));
        assert!(
            table.len() % 64 == 0 && padding.len() < 64 && padding.iter().all(|&byte| byte == 0)
        );
    }
}

#[test]
fn the_page_size_is_the_largest_that_the_card_and_the_io_address_allow() {
    let (rig, memory) = (Rig::new(&[("log_max_page_size", 34)]), Memory::new(9 * GIB));
    let mut link = rig.link();
    for (skew, page_shift) in [(0, 34), (1 << 40, 34), (1 << 33, 33), (4 * GIB, 32), (3 << 20, 20)]
    {
        let registration = Registration { iova: memory.address + skew, ..memory.all() };
        let (region, steps) = rig.probe.watch(|| rig.register(registration));
        let Some(Step::Umr { context, .. }) = steps.last() else { panic!() };
        assert_eq!(context.page_shift(), page_shift);
        link.assert_covers(&region, &memory);
        link.assert_reaches(region.key(), registration.iova + 5 * GIB, &memory, 5 * GIB);
    }
}

#[test]
fn an_impossible_range_is_refused_before_the_card_hears_of_it() {
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    let ((), steps) = rig.probe.watch(|| {
        assert!(matches!(rig.try_register(memory.first(0)), Err(Error::Empty)));
        let skewed = rig.try_register(Registration { iova: 1, ..memory.all() });
        assert!(matches!(skewed, Err(Error::Skewed { .. })));
        let wrapping =
            rig.try_register(Registration { iova: 0_usize.wrapping_sub(PAGE), ..memory.all() });
        assert!(matches!(wrapping, Err(Error::Wraps { .. })));
    });
    assert_eq!(steps, []);
}

#[test]
fn a_list_longer_than_its_key_is_refused_when_it_is_bound() {
    for rig in Rig::both(&[]) {
        let memory = Memory::new(5 * PAGE);
        let pin = Pin::new(&rig.pd, memory.address, memory.length, true).unwrap();
        let mut fast = FastRegion::new(&rig.pd, 4).unwrap();
        let unaligned = pin.part(1..4 * PAGE + 1).unwrap();
        let refused = unsafe { fast.register(&[unaligned], READ_WRITE) }.err();
        assert!(matches!(refused, Some(Error::Limit { value: 5, limit: 4, .. })));

        let mut key = IndirectKey::new(&rig.pd, 4, false, None).unwrap();
        let stripes = [Stripe { key: fast.key(), address: 0, length: 1 }; 5];
        let refused = unsafe { key.bind_list(&stripes, 0, READ_WRITE, Qpn::ANY) }.err();
        assert!(matches!(refused, Some(Error::Limit { value: 5, limit: 4, .. })));
    }
}

#[test]
fn pieces_of_more_than_2_gib_are_split() {
    for rig in Rig::both(&[]) {
        let (memory, mut link) = (Memory::new(5 * GIB), rig.link());
        let region = rig.register(memory.all());
        let stripe = Stripe { key: region.key(), address: memory.address, length: memory.length };
        let mut key = IndirectKey::new(&rig.pd, 2, false, None).unwrap();
        let refused = unsafe { key.bind_list(&[stripe], 0, READ_WRITE, Qpn::ANY) }.err();
        assert!(matches!(refused, Some(Error::Limit { value: 3, limit: 2, .. })));

        let mut key = IndirectKey::new(&rig.pd, 3, false, None).unwrap();
        link.post(unsafe { key.bind_list(&[stripe], 0, READ_WRITE, Qpn::ANY) }.unwrap()).unwrap();
        for offset in [0, 2 * GIB - 4, 4 * GIB - 4, 5 * GIB - 8] {
            link.assert_reaches(key.key(), offset, &memory, offset);
        }
    }
}
