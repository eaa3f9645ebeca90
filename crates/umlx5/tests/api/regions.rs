//! Regions of every kind.

#![allow(unsafe_code)]

use std::sync::atomic::Ordering;

use umlx5::soft::KeyFault;
use umlx5::*;

use crate::rig::{End, PAGE, Rig, contents, pattern, real_card};

const BOTH: Access = Access::READ.union(Access::WRITE);

#[test]
fn a_region_grants_its_access_until_it_is_deregistered() {
    let rig = Rig::new();
    for buffer in [rig.filled(3 * PAGE, 1), pattern(3 * PAGE, 1).into()] {
        let region = rig.near.register(buffer, Access::READ).unwrap();
        let first = region.remote();
        assert_eq!(rig.peer_reads(Remote::from_bytes(first.to_bytes())), Ok(pattern(3 * PAGE, 1)));
        denied!(rig.peer_writes(first, b"no"), KeyFault::Right(_));

        let region = rig.near.register(region.deregister().unwrap(), Access::WRITE).unwrap();
        let second = region.remote();
        denied!(rig.peer_writes(first, b"no"), KeyFault::Tag(_));
        rig.peer_writes(second, &pattern(3 * PAGE, 2)).unwrap();
        let buffer = region.deregister().unwrap();
        denied!(rig.peer_writes(second, b"no"), KeyFault::Free);
        assert_eq!(buffer[..], pattern(3 * PAGE, 2));
    }
}

#[test]
fn every_path_to_a_key_carries_data() {
    for (name, value) in [
        ("log_max_page_size", 12),
        ("umr_modify_entity_size_disabled", 1),
        ("umr_modify_atomic_disabled", 1),
    ] {
        let rig = Rig::with(Device::options().capability(name, value));
        let region = rig.near.register(rig.filled(40 * PAGE, 1), Access::all()).unwrap();
        assert_eq!(rig.peer_reads(region.remote()), Ok(pattern(40 * PAGE, 1)), "{name}");
    }
}

#[test]
fn slices_share_a_region_and_keep_it() {
    let rig = Rig::new();
    let region = rig.near.register(vec![0; 64], BOTH).unwrap();
    let slice = region.slice(16..48).slice(8..);
    slice.write(8, b"abcdefgh");
    assert_eq!(region.word(32).load(Ordering::Relaxed).to_ne_bytes(), *b"abcdefgh");
    let mut region = rejected!(region.deregister(), Error::Lent);
    refused!(region.reregister(&rig.near, Access::NONE), Error::Lent);
    drop(region);
    let remote = slice.remote();
    assert_eq!(rig.peer_reads(remote.slice(8..16)).unwrap(), b"abcdefgh");
    drop(slice);
    denied!(rig.peer_reads(remote), KeyFault::Free);
}

#[test]
fn a_slice_cannot_be_overrun() {
    let rig = Rig::new();
    let slice = rig.near.register(rig.filled(64, 1), BOTH).unwrap().slice(8..24);
    let misuses: [fn(&Slice); 6] = [
        |slice| slice.write(9, &[0; 8]),
        |slice| slice.read(usize::MAX, &mut [0; 2]),
        |slice| _ = slice.word(16),
        |slice| _ = slice.word(4),
        |slice| _ = slice.slice(..17),
        |slice| _ = slice.remote().slice(..=16),
    ];
    for misuse in misuses {
        assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| misuse(&slice))).is_err());
    }
    assert_eq!(contents(&slice), pattern(64, 1)[8..24]);
}

#[test]
fn a_batch_registers_all_or_none() {
    let rig = Rig::new();
    let mut buffers: Vec<_> = (0..300).map(|seed| rig.filled(100, seed)).collect();
    buffers.push(Buffer::default());
    let mut buffers = rejected!(rig.near.register_all(buffers, Access::READ), Error::Empty);
    buffers.pop();
    let (regions, (_near, far)) = (rig.near.register_all(buffers, Access::READ), rig.connect());
    let remotes: Vec<_> = regions.as_ref().unwrap().iter().map(|region| region.remote()).collect();
    assert_eq!(far.read(&remotes), Vec::from_iter((0..300).flat_map(|seed| pattern(100, seed))));
}

#[test]
fn a_chosen_address_serves_peers_and_local_requests() {
    let rig = Rig::new();
    let at = |address| RegionOptions::new(BOTH).at(address);
    let skewed = rig.near.register(rig.filled(2 * PAGE, 1), at(1));
    let buffer = rejected!(skewed, Error::Driver(_), "different places");
    let region = rig.near.register(buffer, at(0x7000)).unwrap();
    assert_eq!(region.slice(5..).remote().address, 0x7005);
    let (near, far) = rig.connect();
    far.qp.receive(0, rig.far.allocate(PAGE).unwrap()).unwrap();
    near.run(Op::send(region.slice(PAGE..)));
    assert_eq!(far.done().into_buffer().unwrap()[..], pattern(2 * PAGE, 1)[PAGE..]);
    assert_eq!(rig.peer_reads(region.remote()), Ok(pattern(2 * PAGE, 1)));
}

#[test]
fn reregistration_keeps_the_key() {
    let rig = Rig::new();
    let mut region = rig.near.register(rig.filled(PAGE, 1), Access::WRITE).unwrap();
    let old = region.remote();
    region.reregister(&rig.near, Access::READ).unwrap();
    denied!(rig.peer_writes(old, b"no"), KeyFault::Right(_));
    assert_eq!(rig.peer_reads(old), Ok(pattern(PAGE, 1)));

    rejected!(region.replace(&rig.near, Vec::new(), BOTH), Error::Empty);
    refused!(region.reregister(&rig.far, BOTH), Error::Invalid(_));
    let first = region.replace(&rig.near, pattern(500, 2), BOTH).unwrap();
    assert_eq!((&first[..], region.remote().key), (&pattern(PAGE, 1)[..], old.key));
    denied!(rig.peer_reads(old), KeyFault::Range { .. });
    assert_eq!(rig.peer_reads(region.remote()), Ok(pattern(500, 2)));

    let other = rig.near.device().domain().unwrap();
    region.reregister(&other, BOTH).unwrap();
    denied!(rig.peer_reads(region.remote()), KeyFault::Domain { .. });
    rejected!(rig.connect().0.qp.post(0, Op::send(region.slice(..))), Error::WrongDomain);
    let options = RegionOptions::new(BOTH);
    region
        .reregister(&rig.near, if real_card().is_none() { options.on_demand() } else { options })
        .unwrap();
    assert_eq!(rig.peer_reads(region.remote()), Ok(pattern(500, 2)));
}

#[test]
fn a_sparse_region_is_paged_on_demand() {
    const LENGTH: usize = 64 << 30;
    let rig = Rig::new();
    let options = RegionOptions::new(BOTH).on_demand().at(1 << 40);
    let region = rig.near.register(Buffer::sparse(LENGTH).unwrap(), options).unwrap();
    let (near, far) = rig.connect();
    let (faulted, prefetched) =
        (region.slice(LENGTH - 5000..), region.slice(1 << 30..).slice(..5000));
    far.run(Op::write(Buffer::from(pattern(5000, 1)), faulted.remote()));
    assert_eq!(contents(&faulted), pattern(5000, 1));

    // Resuming after a fault is a command, so none here means no fault.
    prefetched.prefetch().unwrap();
    let commands = rig.near.device().commands();
    far.run(Op::write(Buffer::from(pattern(5000, 2)), prefetched.remote()));
    assert_eq!(rig.near.device().commands(), commands);

    near.qp.receive(0, region.slice(5 << 30..)).unwrap();
    far.run(Op::send(b"local"));
    assert_eq!(contents(&near.done().into_slice().unwrap().slice(..5)), b"local");
    assert_eq!((contents(&prefetched), rig.near.device().pinned_pages()), (pattern(5000, 2), 0));
    let pinned = rig.near.register(vec![0; 8], BOTH).unwrap();
    refused!(pinned.prefetch(), Error::Driver(_), "it is pinned");
}

#[test]
fn a_whole_address_space_reaches_plain_memory() {
    let rig = Rig::new();
    // SAFETY: the peer touches only the slices below.
    let spaces = unsafe { [rig.near.register_dma(BOTH), rig.near.register_implicit(BOTH)] };
    for space in spaces {
        let (mut bytes, (near, far)): (_, (End, End)) = (pattern(9000, 1), rig.connect());
        // SAFETY: `bytes` is not used until the slice is dropped.
        let slice = unsafe { space.unwrap().slice(&raw mut bytes[..]) };
        let remote = slice.remote();
        assert_eq!(far.read(&[remote]), pattern(9000, 1));
        near.qp.receive(0, slice).unwrap();
        far.run(Op::send(Buffer::from(pattern(9000, 2))));
        drop(near.done());
        denied!(rig.peer_reads(remote), KeyFault::Unknown);
        assert_eq!(bytes, pattern(9000, 2));
    }
}
