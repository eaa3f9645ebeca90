//! Buffers, their allocator, and the registration cache.

use umlx5::soft::KeyFault;
use umlx5::*;

use crate::rig::{PAGE, Rig, contents, pattern};

#[test]
fn allocations_are_zeroed_aligned_and_apart() {
    let (rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(1));
    let mut live: Vec<(u8, Buffer)> = Vec::new();
    for mark in (1..=255).cycle().take(600) {
        let length = random.usize(..=1 << random.clone().u8(..15));
        let mut buffer = rig.near.allocate(length).unwrap();
        assert_eq!(buffer[..], vec![0; length]);
        assert!(buffer.as_ptr().addr().is_multiple_of(length.next_power_of_two().min(PAGE)));
        buffer.fill(mark);
        live.push((mark, buffer));
        if random.bool() {
            let (mark, buffer) = live.swap_remove(random.usize(..live.len()));
            assert_eq!(buffer[..], vec![mark; buffer.len()]);
        }
    }
    assert_eq!(rig.near.allocate((1 << 20) + 1).unwrap().len(), (1 << 20) + 1);
    refused!(Buffer::sparse(usize::MAX), Error::Allocation { .. });
}

#[test]
fn a_block_is_reused_only_when_all_its_parts_are_gone() {
    let rig = Rig::new();
    let mut head = rig.filled(100, 1);
    let (address, tail) = (head.as_ptr(), head.split_off(50));
    drop(head);
    let other = rig.near.allocate(100).unwrap();
    assert!(other.as_ptr() != address && tail[..] == pattern(100, 1)[50..]);
    drop(tail);
    assert_eq!(rig.near.allocate(100).unwrap().as_ptr(), address);
}

#[test]
fn only_neighbours_are_joined() {
    let bytes = pattern(30, 1);
    let (address, mut last) = (bytes.as_ptr(), Buffer::from(bytes));
    let (mut first, middle) = (last.split_to(10), last.split_to(10));
    let last = first.unsplit(last).unwrap_err();
    first.unsplit(Buffer::default()).unwrap_err();
    first.unsplit(middle).unwrap();
    first.unsplit(last).unwrap();
    let bytes = Vec::from(first);
    assert_eq!((bytes.as_ptr(), &bytes), (address, &pattern(30, 1)));

    let mut whole = Buffer::from(bytes.into_boxed_slice());
    assert_eq!(Vec::from(whole.split_off(20)), pattern(30, 1)[20..]);
    assert_eq!(Vec::from(whole), pattern(30, 1)[..20]);
}

#[test]
#[should_panic(expected = "0..4 does not lie within 3 bytes")]
fn splitting_past_the_end_panics() {
    let _ = Buffer::from(vec![0; 3]).split_off(4);
}

#[test]
fn registering_again_takes_no_command_and_no_new_pin() {
    let rig = Rig::new();
    let (device, (near, far)) = (rig.near.device(), rig.connect());
    let target = rig.far.register(vec![0; 3 * PAGE], Access::WRITE).unwrap();
    let mut buffer = Buffer::from(pattern(3 * PAGE, 1));
    let mut costs = Vec::new();
    for _ in 0..300 {
        buffer = near.run(Op::write(buffer, target.remote())).into_buffer().unwrap();
        let region = rig.near.register(buffer, Access::READ).unwrap();
        assert_eq!(far.read(&[region.remote().slice(..8)]), pattern(8, 1));
        costs.push((device.commands(), device.pinned_pages()));
        buffer = region.deregister().unwrap();
    }
    assert!(costs.iter().all(|cost| *cost == costs[0]) && (3..=4).contains(&costs[0].1));
    assert_eq!(contents(&target), pattern(3 * PAGE, 1));
}

#[test]
fn small_buffers_share_one_registration() {
    let rig = Rig::new();
    let buffers: Vec<_> = (0..100).map(|_| rig.near.allocate(200).unwrap()).collect();
    rig.near.prepare(&buffers[0]).unwrap();
    let commands = rig.near.device().commands();
    buffers.iter().for_each(|buffer| rig.near.prepare(buffer).unwrap());
    assert_eq!(rig.near.device().commands(), commands);
}

#[test]
fn a_cached_registration_never_answers_beyond_its_range() {
    let rig = Rig::new();
    let mut buffer = rig.filled(300, 1);
    rig.near.prepare(&buffer).unwrap();
    let (before, after) = (buffer.split_to(100), buffer.split_off(100));
    let region = rig.near.register(buffer, Access::WRITE).unwrap();
    let remote = region.remote();
    for beyond in
        [Remote { address: remote.address - 1, ..remote }, Remote { length: 101, ..remote }]
    {
        let written = rig.peer_writes(beyond, &vec![0; beyond.length]);
        denied!(written, KeyFault::Range { .. });
    }
    assert_eq!([&before[..], &contents(&region), &after[..]].concat(), pattern(300, 1));

    // The same address with more bytes behind it is a new registration.
    let (near, _far) = rig.connect();
    let target = rig.far.register(vec![0; 3 * PAGE], Access::WRITE).unwrap();
    let mut bytes = pattern(3 * PAGE, 2);
    bytes.truncate(10);
    let sent = near.run(Op::write(Buffer::from(bytes), target.remote()));
    let mut bytes = Vec::from(sent.into_buffer().unwrap());
    bytes.extend(&pattern(3 * PAGE, 2)[10..]);
    near.run(Op::write(Buffer::from(bytes), target.remote()));
    assert_eq!(contents(&target), pattern(3 * PAGE, 2));
}

#[test]
fn a_cached_registration_ends_before_its_memory_is_freed() {
    let rig = Rig::new();
    let device = rig.near.device();
    let keys_in_use = || device.cache_report().iter().map(|it| it.size - it.cur).sum::<usize>();
    let ends: [fn(Buffer); 2] = [drop, |buffer| drop(Vec::from(buffer))];
    for end in ends {
        let mut buffer = Buffer::from(vec![0; PAGE]);
        rig.near.prepare(&buffer).unwrap();
        drop(buffer.split_off(PAGE));
        assert!(keys_in_use() == 1 && device.pinned_pages() != 0);
        end(buffer);
        assert_eq!((keys_in_use(), device.pinned_pages()), (0, 0));
    }
}

#[test]
fn a_buffer_serves_several_domains_and_devices() {
    let rig = Rig::new();
    let (near, far) = rig.connect();
    far.qp.receive(0, rig.filled(64, 1)).unwrap();
    let sent = near.run(Op::send(rig.filled(64, 2)));
    near.qp.receive(0, far.done()).unwrap();
    far.run(Op::send(sent).range(32..));
    assert_eq!(near.done().into_buffer().unwrap()[..], pattern(64, 2)[32..].repeat(2));
}
