//! What the initiator opens to a target, and for how long.

use umlx5::{Access, Buffer, Device, Op};
use umlx5_srp::*;

use crate::peers::*;
use crate::rig::*;

fn options(kind: Registration) -> InitiatorOptions {
    InitiatorOptions::new().registration(kind)
}

/// Eight pieces, no two of which can share a key.
fn worst_list(disk: &Initiator) -> Vec<Buffer> {
    (0..8).map(|_| disk.domain().allocate(4096).unwrap().split_off(1).split_to(512)).collect()
}

#[test]
fn the_kind_of_registration_follows_the_card() {
    for (missing, kind, other) in [("fmr", KINDS[0], KINDS[1]), ("fast_reg", KINDS[1], KINDS[0])] {
        let rig = Rig::with(Device::options().capability(missing, 0));
        let (target, _) = rig.serve_ram();
        assert_eq!(rig.attach(&target).registration(), kind);
        let refused = options(other).connect(&rig.near, target.address());
        assert!(matches!(refused, Err(Error::Rdma(umlx5::Error::Unsupported(_)))));
    }
    let rig = Rig::new();
    assert_eq!(rig.attach(&rig.serve_ram().0).registration(), Registration::Fast);
}

#[test]
fn a_key_grants_only_the_direction_of_its_command() {
    let rig = Rig::new();
    for kind in KINDS {
        let (mut disk, mut peer) = Stage::new(&rig).connect(&rig, &options(kind));
        disk.submit(0, Request::write(0, buffer(&[7; 512])));
        let pieces = peer.command_from(&mut disk).pieces;
        assert_eq!(peer.fetch(&pieces).unwrap(), [7; 512]);
        is_denied(peer.run(Op::write(b"x", pieces[0])));

        let (mut disk, mut peer) = Stage::new(&rig).connect(&rig, &options(kind));
        disk.submit(0, Request::read(0, buffer(&[7; 512])));
        let pieces = peer.command_from(&mut disk).pieces;
        peer.run(Op::write(b"x", pieces[0])).unwrap();
        is_denied(peer.fetch(&pieces));
    }
}

#[test]
fn no_key_of_a_finished_command_works() {
    let rig = Rig::new();
    // There is room in a command for none of its descriptors, so the table is fetched.
    let stage = Stage { max_request: 68, ..Stage::new(&rig) };
    for (kind, which) in KINDS.into_iter().flat_map(|kind| [0, 7, 8].map(|which| (kind, which))) {
        let (mut disk, mut peer) = stage.connect(&rig, &options(kind));
        disk.submit(0, Request::write(0, worst_list(&disk)));
        let seen = peer.command_from(&mut disk);
        let key = [*seen.pieces.get(which).or(seen.table.as_ref()).unwrap()];
        peer.fetch(&key).unwrap();
        peer.answer(seen.tag);
        let done = disk.wait().unwrap();
        is_denied(peer.fetch(&key));
        done.result.unwrap();
    }
}

#[test]
fn an_old_key_does_not_reach_the_next_command_on_the_same_memory() {
    let rig = Rig::new();
    for kind in KINDS {
        let one_key = options(kind).pieces(1).keys(1);
        let (mut disk, mut peer) = Stage::new(&rig).connect(&rig, &one_key);
        disk.submit(0, Request::read(0, buffer(&[7; 512])));
        let first = peer.command_from(&mut disk);
        peer.answer(first.tag);
        let memory = disk.wait().unwrap().memory;
        disk.submit(0, Request::read(0, memory));
        let second = peer.command_from(&mut disk);
        assert_eq!(first.pieces[0].key >> 8, second.pieces[0].key >> 8);
        is_denied(peer.run(Op::write(b"x", first.pieces[0])));
    }
}

#[test]
fn the_send_queue_and_the_pool_hold_the_worst_list_at_full_depth() {
    let rig = Rig::new();
    for kind in KINDS {
        let (mut disk, mut peer) = Stage::new(&rig).connect(&rig, &options(kind));
        for _ in 0..3 {
            (0..64).for_each(|id| disk.submit(id, Request::write(0, worst_list(&disk))));
            let seen = Vec::from_iter((0..64).map(|_| peer.command_from(&mut disk)));
            assert!(seen.iter().all(|command| command.pieces.len() == 8));
            seen.iter().for_each(|command| peer.answer(command.tag));
            (0..64).for_each(|_| disk.wait().unwrap().result.unwrap());
        }
        assert!(!peer.connection.is_closed());
    }
}

#[test]
fn commands_wait_for_keys_and_for_credits() {
    let rig = Rig::new();
    for (kind, keys, credits) in [(KINDS[0], 18, 128), (KINDS[1], 18, 128), (KINDS[0], 576, 4)] {
        let stage = Stage { credits, ..Stage::new(&rig) };
        let (mut disk, mut peer) = stage.connect(&rig, &options(kind).keys(keys));
        (0..3).for_each(|id| disk.submit(id, Request::write(0, worst_list(&disk))));
        let [first, _] = [(); 2].map(|()| peer.command_from(&mut disk));
        stays_busy(&mut disk);
        assert_eq!(peer.try_receive(), None);
        peer.answer(first.tag);
        disk.wait().unwrap().result.unwrap();
        assert_eq!(peer.command_from(&mut disk).pieces.len(), 8);
    }
}

#[test]
fn a_mapping_failure_returns_its_keys_and_its_memory() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    for kind in KINDS {
        let mut disk =
            options(kind).pieces(2).keys(3).connect(&rig.near, target.address()).unwrap();
        let pinned = disk.domain().register(buffer(&[7; 8192]), Access::NONE).unwrap();
        let unpinned = umlx5::RegionOptions::new(Access::NONE).on_demand();
        let unpinned = disk.domain().register(Buffer::sparse(4096).unwrap(), unpinned).unwrap();
        for id in 0..5 {
            disk.submit(id, Request::write(0, vec![pinned.slice(1..513), unpinned.slice(..512)]));
            let done = disk.wait().unwrap();
            assert!(matches!(done.result, Err(Error::Rdma(_))) && done.memory.len() == 1024);
        }
        disk.run(Request::write(0, vec![pinned.slice(1..513), pinned.slice(5000..5512)])).unwrap();
        assert_eq!(ram.state().bytes[..1024], [7; 1024]);
    }
}

#[test]
fn a_target_may_invalidate_only_the_key_of_the_command_that_it_answers() {
    let rig = Rig::new();
    let stage = Stage::new(&rig);
    let (mut disk, mut peer) = stage.connect(&rig, &options(Registration::Fast));
    (0..3).for_each(|id| disk.submit(id, Request::read(id * 512, buffer(&[7; 512]))));
    let seen = [(); 3].map(|()| peer.command_from(&mut disk));
    let mut answer = |command: &Seen, named: &Seen| {
        let unit = buffer(&unit_of(good(command.tag)));
        drop(peer.run(Op::send_with_invalidate(unit, named.pieces[0].key)));
    };
    answer(&seen[0], &seen[0]);
    assert!(matches!(disk.wait(), Some(Done { id: 0, result: Ok(()), .. })));
    answer(&seen[1], &seen[2]);
    let mut next = stage.reconnect(&mut disk);
    assert_eq!([(); 2].map(|()| next.command_from(&mut disk).cdb), [seen[1].cdb, seen[2].cdb]);
}

#[test]
fn no_old_key_is_invalidated_on_a_new_queue_pair_or_works_there() {
    let rig = Rig::new();
    let stage = Stage::new(&rig);
    for kind in KINDS {
        let (mut disk, mut old) = stage.connect(&rig, &options(kind).depth(4).pieces(1));
        (0..4).for_each(|id| disk.submit(id, Request::write(id * 512, buffer(&pattern(512, id)))));
        let before = [(); 4].map(|()| old.command_from(&mut disk));
        drop(old);
        // Every key of the pool was in use. One that was not finished would be missing now, and an
        // invalidation that came late would fail the queue pair, or hit a key of the same number.
        let mut new = stage.reconnect(&mut disk);
        let after = [(); 4].map(|()| new.command_from(&mut disk));
        stays_busy(&mut disk);
        for (id, (before, after)) in before.iter().zip(&after).enumerate() {
            assert_eq!(before.cdb, after.cdb);
            assert_eq!(new.fetch(&after.pieces).unwrap(), pattern(512, id as u64));
        }
        is_denied(new.fetch(&before[0].pieces));
    }
}
