//! Fast registration.

use std::collections::HashSet;

use umlx5::soft::KeyFault;
use umlx5::*;

use crate::rig::{End, PAGE, Rig, eventually, pattern};

fn pooled(rig: &Rig, keys: usize, pages: usize) -> (End, End) {
    rig.connect_with(&QueuePairOptions::new().fast_pool(keys, pages))
}

/// Has the peer invalidate `key`, and returns the near end's completion.
fn peer_invalidates(near: &End, far: &End, key: u32) -> Completion {
    near.qp.receive(0, Memory::None).unwrap();
    far.run(Op::send_with_invalidate(b"", key));
    near.next()
}

#[test]
fn each_use_has_a_new_key_that_grants_one_direction() {
    let rig = Rig::new();
    let (near, far) = pooled(&rig, 2, 16);
    let (mut memory, mut keys) = (Memory::from(rig.filled(16 * PAGE, 0)), HashSet::new());
    let mut commands = None;
    for round in 0..500_u64 {
        let mapping = near.map(memory, Access::WRITE);
        let &[remote] = mapping.remotes() else { panic!("{mapping:?}") };
        assert!(keys.insert(remote.key) && near.qp.free_keys() == 1);
        far.run(Op::write(&round.to_ne_bytes(), remote.slice(15 * PAGE..)));
        near.qp.invalidate(round, mapping).unwrap();
        let done = near.next();
        assert_eq!(
            (done.id, done.operation, near.qp.free_keys()),
            (round, Operation::Invalidate, 2)
        );
        let buffer = done.into_result().unwrap().into_buffer().unwrap();
        assert_eq!(buffer[15 * PAGE..][..8], round.to_ne_bytes());
        memory = buffer.into();
        assert_eq!(
            *commands.get_or_insert(rig.near.device().commands()),
            rig.near.device().commands()
        );
    }
    let mapping = near.map(memory, Access::READ);
    let remote = mapping.remotes()[0];
    denied!(rig.peer_writes(remote, b"no"), KeyFault::Right(_));
    near.qp.invalidate(0, mapping).unwrap();
    let _memory = near.done();
    denied!(rig.peer_reads(remote), KeyFault::Free);
}

#[test]
fn a_list_starts_a_new_key_at_each_gap() {
    let rig = Rig::new();
    let (near, far) = pooled(&rig, 8, 4);
    let region = rig.near.register(rig.filled(16 * PAGE, 1), Access::NONE).unwrap();
    let cases: [(&[_], &[usize]); 5] = [
        (&[(100, PAGE), (3 * PAGE, 4 * PAGE), (PAGE, PAGE + 7)], &[2 * PAGE - 93]),
        (&[(0, 100), (PAGE, 2 * PAGE)], &[100, PAGE]),
        (&[(0, PAGE), (PAGE + 1, 2 * PAGE)], &[PAGE, PAGE - 1]),
        (&[(5, 100), (100, 100), (100, 300)], &[295]),
        (&[(1, 9 * PAGE), (12 * PAGE, 16 * PAGE)], &[4 * PAGE - 1, 4 * PAGE, 4 * PAGE, PAGE]),
    ];
    for (ranges, lengths) in cases {
        let slices: Vec<_> = ranges.iter().map(|&(start, end)| region.slice(start..end)).collect();
        let expected: Vec<_> = slices.iter().flat_map(crate::rig::contents).collect();
        let mapping = near.map(slices, Access::READ);
        assert_eq!(Vec::from_iter(mapping.remotes().iter().map(|it| it.length)), lengths);
        assert_eq!(far.read(mapping.remotes()), expected);
        near.qp.invalidate(0, mapping).unwrap();
        assert_eq!((near.done().len(), near.qp.free_keys()), (expected.len(), 8));
    }
}

#[test]
fn random_lists_map_to_their_bytes() {
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(7));
    // Keys of more than 16 pages have their tables outside the request.
    let (near, far) = pooled(&rig, 32, 20);
    for seed in 0..40 {
        let piece = |_| {
            let mut edge = |pages| random.usize(pages) * PAGE;
            let (start, length) = (edge(0..2), edge(1..24));
            let mut buffer = rig.filled(start + length, seed).split_off(start);
            drop(buffer.split_to(random.choice([0, 0, 0, 1, 512]).unwrap()));
            drop(buffer.split_off(buffer.len() - random.choice([0, 0, 0, 1, 512]).unwrap()));
            buffer
        };
        let buffers: Vec<_> = (0..=seed % 6).map(piece).collect();
        let expected: Vec<_> = buffers.iter().flat_map(|buffer| buffer.to_vec()).collect();
        let mapping = near.map(buffers, Access::READ);
        assert!(far.read(mapping.remotes()) == expected, "seed {seed}");
        let remotes = mapping.remotes().to_vec();
        near.qp.invalidate(0, mapping).unwrap();
        let _memory = near.done();
        remotes.iter().for_each(|it| denied!(rig.peer_reads(it.slice(..1)), KeyFault::Free));
    }
}

#[test]
fn a_failed_mapping_returns_its_descriptors_and_its_memory() {
    let rig = Rig::with(Device::options().capability("umr_modify_atomic_disabled", 1));
    let (near, far) = pooled(&rig, 3, 1);
    let map = |memory: Memory| near.qp.map(memory, Access::READ);
    rejected!(map(rig.filled(4 * PAGE, 1).into()), Error::Limit { value: 4, limit: 3, .. });
    rejected!(map(Memory::None), Error::Empty);
    let paged = rig.near.register(vec![0; 8], RegionOptions::default().on_demand()).unwrap();
    rejected!(map(paged.slice(..).into()), Error::Invalid(_));
    let atomic = near.qp.map(rig.filled(2 * PAGE, 1), Access::ATOMIC);
    let memory = rejected!(atomic, Error::Driver(_), "ATOMIC");
    let memory = rejected!(far.qp.map(memory, Access::READ), Error::Invalid(_));
    let lone = End::new(&rig.near, &QueuePairOptions::new().fast_pool(2, 1));
    let memory = rejected!(lone.qp.map(memory, Access::READ), Error::NotConnected);
    assert_eq!((near.qp.free_keys(), lone.qp.free_keys()), (3, 2));

    let first = map(rig.filled(2 * PAGE, 2).into()).unwrap();
    let memory = rejected!(map(memory), Error::PoolEmpty { needed: 2, free: 1 });
    near.qp.invalidate(0, first).unwrap();
    near.done();
    assert_eq!(far.read(map(memory).unwrap().remotes()), pattern(2 * PAGE, 1));
}

#[test]
fn a_peers_invalidation_must_name_the_expected_key() {
    let rig = Rig::new();
    let ((near, far), (other, other_far)) = (pooled(&rig, 4, 1), pooled(&rig, 1, 1));
    let [mut one, mut two] =
        [1, 2].map(|pages| near.map(rig.filled(pages * PAGE, 1), Access::READ));
    let (key, remotes) = (one.remotes()[0].key, two.remotes().to_vec());
    let notice = peer_invalidates(&near, &far, key);
    refused!(two.note_invalidation(&notice), Error::WrongKey(_));
    let mut two = two.into_memory().unwrap_err();
    one.note_invalidation(&notice).unwrap();
    assert_eq!(one.into_memory().unwrap().into_buffer().unwrap()[..], pattern(PAGE, 1));
    assert_eq!(near.qp.free_keys(), 2);

    // One of two keys is not enough, nor is word from another connection.
    two.note_invalidation(&peer_invalidates(&near, &far, remotes[0].key)).unwrap();
    let mut two = two.into_memory().unwrap_err();
    assert!(rig.peer_reads(remotes[0]).is_err() && rig.peer_reads(remotes[1]).is_ok());
    let elsewhere = peer_invalidates(&other, &other_far, remotes[1].key);
    refused!(two.note_invalidation(&elsewhere), Error::WrongQueuePair);
    near.qp.invalidate(0, two.into_memory().unwrap_err()).unwrap();
    assert_eq!((near.done().len(), near.qp.free_keys()), (2 * PAGE, 4));
}

#[test]
fn remote_invalidation_keeps_working_as_tags_wrap_but_cannot_be_replayed() {
    let rig = Rig::new();
    let (near, far) = pooled(&rig, 1, 1);
    let (mut memory, mut notices) = (Memory::from(rig.filled(8, 1)), Vec::new());
    for round in 0..600_usize {
        let mut mapping = eventually(|| {
            let attempt = near.qp.map(std::mem::take(&mut memory), Access::WRITE);
            attempt.map_err(|full| (memory = full.value, drop(near.cq.poll()))).ok()
        });
        near.settle();
        if let Some(stale) = round.checked_sub(256) {
            mapping.note_invalidation(&notices[stale]).unwrap();
            mapping = mapping.into_memory().expect_err("the key is valid again");
        }
        notices.push(peer_invalidates(&near, &far, mapping.remotes()[0].key));
        mapping.note_invalidation(&notices[round]).unwrap();
        memory = mapping.into_memory().unwrap();
    }
}

#[test]
fn there_is_always_room_to_invalidate() {
    let rig = Rig::new();
    let (near, far) = rig.connect_with(&QueuePairOptions::new().sends(2).fast_pool(3, 1));
    let mapping = near.qp.map(rig.filled(3 * PAGE, 1), Access::READ).unwrap();
    let sends = (0..).take_while(|&id| near.qp.post(id, Op::send(b"")).is_ok()).count();
    assert_eq!(sends, 2);
    near.qp.invalidate(9, mapping).unwrap();
    (0..2).for_each(|id| far.qp.receive(id, Memory::None).unwrap());
    assert_eq!([(); 3].map(|()| near.next().id), [0, 1, 9]);
}

#[test]
fn an_old_key_is_never_invalidated_on_a_new_queue_pair() {
    let rig = Rig::new();
    let ((old, _peer), (new, _far)) = (pooled(&rig, 2, 1), pooled(&rig, 2, 1));
    let [first, second] = [1, 2].map(|seed| old.map(rig.filled(8, seed), Access::READ));
    let remotes = [first.remotes()[0], second.remotes()[0]];
    let first = rejected!(new.qp.invalidate(0, first), Error::WrongQueuePair);

    // On a stopped queue pair the invalidation is flushed, so the key is destroyed instead.
    old.qp.disconnect().unwrap();
    old.qp.invalidate(0, first).unwrap();
    let done = old.next();
    assert_eq!((done.status.unwrap_err().status, done.memory.len()), (Status::Flushed, 8));
    denied!(rig.peer_reads(remotes[0]), KeyFault::Unknown);
    assert_eq!(old.qp.free_keys(), 1);

    drop(old);
    assert_eq!(rig.peer_reads(remotes[1]), Ok(pattern(8, 2)));
    assert_eq!(second.into_memory().unwrap().into_buffer().unwrap()[..], pattern(8, 2));
    denied!(rig.peer_reads(remotes[1]), KeyFault::Unknown);
}

#[test]
fn a_dropped_mapping_is_invalidated_before_it_is_freed() {
    let rig = Rig::new();
    let (near, _far) = pooled(&rig, 1, 1);
    let mapping = near.map(Buffer::from(vec![1]), Access::READ);
    let remote = mapping.remotes()[0];
    drop(mapping);
    denied!(rig.peer_reads(remote), KeyFault::Free);
    assert_eq!(rig.near.device().pinned_pages(), 1);
    assert!(near.cq.poll().is_none());
    assert_eq!((near.qp.free_keys(), rig.near.device().pinned_pages()), (1, 0));
}
