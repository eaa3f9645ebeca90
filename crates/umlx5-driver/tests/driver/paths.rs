//! Every card, against every kind of request: the path that it takes, and what its key then does.

use umlx5_driver::cache::Profile;
use umlx5_driver::{Error, Path, Registration};
use umlx5_hw::command::Command;
use umlx5_hw::mkey::Rights;

use crate::probe::{Probe, Step};
use crate::rig::*;

const CAPS: [&str; 6] = [
    "umr_extended_translation_offset",
    "umr_modify_entity_size_disabled",
    "umr_indirect_mkey_disabled",
    "umr_modify_atomic_disabled",
    "atomic",
    "pg",
];
/// Small, the largest cached on every card, the largest cached on some, and too large for any.
const PAGES: [usize; 4] = [3, 1 << 16, (1 << 16) + 1, (1 << 17) + 1];

/// `None` if the request must be refused.
fn expected(card: [bool; 6], by_handle: bool, pages: usize, on_demand: bool) -> Option<Path> {
    let [extended, fixed_page_size, no_indirect, _, _, paging] = card;
    let path = match (by_handle, pages) {
        (true, _) if no_indirect => Path::Command,
        (true, _) => Path::Cached(2),
        _ if fixed_page_size => Path::Command,
        (_, 3) => Path::Cached(2),
        (_, 0x1_0000) => Path::Cached(16),
        _ if !extended => Path::Command,
        (_, 0x1_0001) => Path::Cached(17),
        _ => Path::Chunked,
    };
    (!on_demand || paging && !by_handle && path != Path::Command).then_some(path)
}

fn walk(by_handle: bool) {
    let memory = Memory::new(GIB);
    for bits in 0..1 << CAPS.len() {
        let card: [bool; 6] = std::array::from_fn(|index| bits >> index & 1 == 1);
        let [extended, _, no_indirect, _, has_atomics, _] = card;
        let caps: Vec<_> = CAPS.into_iter().zip(card.map(u8::from)).chain([SMALL_PAGES]).collect();
        let rig = Rig::on(Probe::new(&caps, by_handle), Profile::Empty);
        let mut link = rig.link();
        let pageable = expected(card, by_handle, 3, true).is_some();
        assert_eq!(rig.device.pages_on_demand(), pageable, "{caps:?}");
        assert_eq!(rig.device.pages_implicitly(), pageable && extended && !no_indirect, "{caps:?}");

        // The rights alternate, so that a key is reused by a request for the others where it can be.
        for (pages, on_demand) in
            PAGES.into_iter().flat_map(|pages| [(pages, false), (pages, true)])
        {
            for rights in [Rights::all(), READ_WRITE] {
                let request = Registration { rights, on_demand, ..memory.first(pages * PAGE) };
                let (outcome, steps) = rig.probe.watch(|| rig.try_register(request));
                let region = match (outcome, expected(card, by_handle, pages, on_demand)) {
                    (Err(Error::NotPageable(_)), None) => continue,
                    (Ok(region), Some(path)) if region.path() == path => region,
                    (got, path) => {
                        panic!("{:?}, not {path:?}: {request:?} {caps:?}", got.map(|r| r.path()))
                    }
                };
                assert_eq!(steps.iter().any(is_umr), region.path() != Path::Command);
                assert!(count(&steps, |step| *step == Step::Command(Command::CREATE_MKEY)) <= 1);
                link.assert_covers(&region, &memory);
                let (before, atomic) = (memory.word(0), has_atomics && rights == Rights::all());
                assert_eq!(
                    link.add_one(region.key(), memory.address).is_ok(),
                    atomic,
                    "{request:?} {caps:?}"
                );
                assert_eq!(memory.word(0), before.wrapping_add(atomic.into()));
                let key = region.key();
                region.deregister().unwrap();
                assert_eq!(link.write(key, memory.address), REFUSED);
            }
        }
    }
}

#[test]
fn every_card_that_pins_by_address() {
    walk(false);
}

#[test]
fn every_card_that_pins_by_handle() {
    walk(true);
}
