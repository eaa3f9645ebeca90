//! Windows and indirect keys.

use umlx5::soft::KeyFault;
use umlx5::*;

use crate::rig::{End, Rig, contents, eventually, key_fault, pattern};

fn bound(end: &End, window: Window, layout: impl Into<Layout>, access: Access) -> (Window, Remote) {
    end.qp.bind(9, window, layout, access).unwrap();
    let done = end.next();
    assert_eq!((done.id, done.operation), (9, Operation::Bind));
    let window = done.into_result().unwrap().into_window().unwrap();
    let remote = window.remote().unwrap();
    (window, remote)
}

#[test]
fn a_window_opens_part_of_a_closed_region() {
    let rig = Rig::new();
    let ((near, _far), region) = (rig.connect(), rig.near.register(pattern(100, 1), Access::NONE));
    let (region, window) = (region.unwrap(), rig.near.window(WindowKind::Type1).unwrap());
    let (window, first) = bound(&near, window, region.slice(10..20), Access::READ);
    assert_eq!(rig.peer_reads(first).unwrap(), pattern(100, 1)[10..20]);
    denied!(rig.peer_reads(Remote { length: 11, ..first }), KeyFault::Range { .. });
    denied!(rig.peer_writes(first, b"no"), KeyFault::Right(_));

    let (window, second) = bound(&near, window, region.slice(50..53), Access::WRITE);
    denied!(rig.peer_reads(first), KeyFault::Tag(_));
    rig.peer_writes(second, b"yes").unwrap();
    let region = rejected!(region.deregister(), Error::Lent);
    near.qp.unbind(0, window).unwrap();
    let window = near.done().into_window().unwrap();
    denied!(rig.peer_writes(second, b"no"), KeyFault::Free);
    assert_eq!(window.remote(), None);
    assert_eq!(&region.deregister().unwrap()[50..53], b"yes");
    rejected!(near.qp.post(0, Op::send(window).range(..1)), Error::Range { .. });
}

#[test]
fn a_window_of_type_2_serves_one_peer_who_can_close_it() {
    let rig = Rig::new();
    let ((near, far), (other, other_far)) = (rig.connect(), rig.connect());
    let region = rig.near.register(pattern(100, 1), Access::NONE).unwrap();
    let window = rig.near.window(WindowKind::Type2).unwrap();
    let (window, _) = bound(&near, window, region.slice(..5), Access::READ);
    let (window, remote) = bound(&near, window, region.slice(..), Access::READ);
    assert_eq!(far.read(&[remote]), pattern(100, 1));
    denied!(rig.peer_reads(remote), KeyFault::Bound(_));
    let window = rejected!(other.qp.unbind(0, window), Error::WrongQueuePair);

    near.qp.receive(0, Memory::None).unwrap();
    far.run(Op::send_with_invalidate(Memory::None, remote.key));
    assert_eq!(near.next().invalidated_key(), Some(remote.key));
    denied!(rig.peer_reads(remote), KeyFault::Free);
    near.qp.unbind(0, window).unwrap();
    let window = near.done().into_window().unwrap();
    let (_window, remote) = bound(&other, window, region.slice(90..), Access::READ);
    assert_eq!(other_far.read(&[remote]), pattern(100, 1)[90..]);
}

#[test]
fn a_peer_cannot_close_a_window_of_type_1() {
    let rig = Rig::new();
    let ((near, far), region) = (rig.connect(), rig.near.register(vec![1; 4], Access::NONE));
    let window = rig.near.window(WindowKind::Type1).unwrap();
    let (_window, remote) = bound(&near, window, region.unwrap().slice(..), Access::READ);
    near.qp.receive(0, Memory::None).unwrap();
    far.qp.post(0, Op::send_with_invalidate(Memory::None, remote.key)).unwrap();
    let cause = eventually(|| near.qp.failure());
    denied!(Err::<(), _>(key_fault(&cause)), KeyFault::NoRemoteInvalidation);
    assert_eq!(rig.peer_reads(remote).unwrap(), [1; 4]);
}

#[test]
fn an_indirect_key_joins_a_list() {
    let rig = Rig::new();
    let ((near, far), region) = (rig.connect(), rig.near.register(pattern(400, 1), Access::NONE));
    let (region, window) = (region.unwrap(), rig.near.window(WindowKind::Indirect { pieces: 40 }));
    let backwards: Vec<_> = (0..40).rev().map(|n| region.slice(10 * n..10 * n + 7)).collect();
    let expected: Vec<_> = backwards.iter().flat_map(contents).collect();
    let (window, remote) = bound(&near, window.unwrap(), backwards, Access::READ);
    assert_eq!(far.read(&[remote]), expected);

    far.qp.receive(0, rig.far.allocate(280).unwrap()).unwrap();
    drop(near.run(Op::send(window)));
    assert_eq!(far.done().into_buffer().unwrap()[..], expected);
    denied!(rig.peer_reads(remote), KeyFault::Unknown);
    region.deregister().unwrap();
}

#[test]
fn an_indirect_key_interleaves_stripes() {
    let rig = Rig::new();
    let (near, _far) = rig.connect();
    let [data, marks] =
        [8, 3].map(|size| rig.near.register(vec![b'.'; size], Access::NONE).unwrap());
    let layout = |repeats| {
        let stripe =
            |region: &Region, length, skip| Stripe { slice: region.slice(..), length, skip };
        Layout::Interleaved { stripes: vec![stripe(&data, 2, 1), stripe(&marks, 1, 0)], repeats }
    };
    let window = rig.near.window(WindowKind::Indirect { pieces: 3 }).unwrap();
    let window = rejected!(near.qp.bind(0, window, layout(4), Access::WRITE), Error::Range { .. });
    let (_window, remote) = bound(&near, window, layout(3), Access::WRITE);
    assert_eq!(remote.length, 9);
    rig.peer_writes(remote, b"ab1cd2ef3").unwrap();
    assert_eq!((contents(&data), contents(&marks)), (b"ab.cd.ef".to_vec(), b"123".to_vec()));
}

#[test]
fn a_piece_of_more_than_2_gib_is_split() {
    let rig = Rig::new();
    let (near, far) = rig.connect();
    let options = RegionOptions::default().on_demand();
    let region = rig.near.register(Buffer::sparse(5 << 30).unwrap(), options).unwrap();
    let across = (4 << 30) - 2..(4 << 30) + 2;
    region.write(across.start, b"seam");
    let window = rig.near.window(WindowKind::Indirect { pieces: 2 }).unwrap();
    let refused = near.qp.bind(0, window, region.slice(..), Access::READ);
    rejected!(refused, Error::Limit { value: 3, limit: 2, .. });
    let window = rig.near.window(WindowKind::Type1).unwrap();
    let (_window, remote) = bound(&near, window, region.slice(..), Access::READ);
    assert_eq!(far.read(&[remote.slice(across)]), b"seam");
}

#[test]
fn a_refused_binding_leaves_the_last_one() {
    let rig = Rig::new();
    let (near, far) = rig.connect();
    let [own, foreign] =
        [&rig.near, &rig.far].map(|it| it.register(vec![7; 4], Access::NONE).unwrap());
    let window = rig.near.window(WindowKind::Type1).unwrap();
    let (window, remote) = bound(&near, window, own.slice(..), Access::READ);
    let bind = |window, layout: Layout| near.qp.bind(0, window, layout, Access::READ);
    let window = rejected!(bind(window, foreign.slice(..).into()), Error::WrongDomain);
    let window = rejected!(bind(window, own.slice(..0).into()), Error::Empty);
    let window = rejected!(bind(window, vec![own.slice(..)].into()), Error::Invalid(_));
    let window = rejected!(far.qp.unbind(0, window), Error::WrongDomain);
    assert_eq!((window.remote(), far.read(&[remote])), (Some(remote), vec![7; 4]));
    refused!(rig.near.window(WindowKind::Indirect { pieces: 1 << 17 }), Error::Limit { .. });
}

#[test]
fn a_flushed_binding_destroys_the_key_and_the_window_recovers() {
    let rig = Rig::new();
    let ((near, _far), region) =
        (rig.connect(), rig.near.register(vec![7; 4], Access::NONE).unwrap());
    let window = rig.near.window(WindowKind::Type1).unwrap();
    let (window, old) = bound(&near, window, region.slice(..), Access::READ);
    near.qp.disconnect().unwrap();
    near.qp.bind(0, window, region.slice(..), Access::READ).unwrap();
    let done = near.next();
    assert_eq!(done.status.unwrap_err().status, Status::Flushed);
    denied!(rig.peer_reads(old), KeyFault::Unknown);
    let window = done.memory.into_window().unwrap();
    let (_window, new) = bound(&rig.connect().0, window, region.slice(..), Access::READ);
    assert_eq!(rig.peer_reads(new).unwrap(), [7; 4]);
}
