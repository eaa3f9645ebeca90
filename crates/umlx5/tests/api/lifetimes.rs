//! Forgetting, dropping and panicking while the card is at work. Pinned pages show what is still held.

use std::mem::forget;
use std::panic::{AssertUnwindSafe, catch_unwind};

use umlx5::soft::KeyFault;
use umlx5::*;

use crate::rig::{End, Rig, contents, pattern, real_card};

fn byte(value: u8) -> Buffer {
    vec![value].into()
}

#[test]
fn what_is_forgotten_stays_alive_for_the_card() {
    let rig = Rig::new();
    let (near, far) = rig.connect_with(&QueuePairOptions::new().fast_pool(1, 1));
    let region = rig.near.register(byte(1), Access::READ).unwrap();
    let mapping = near.map(byte(2), Access::READ);
    let fmr_pool = || rig.near.fmr_pool(FmrPoolOptions::new(1, 1, Access::READ)).unwrap();
    let pool = real_card().is_none().then(fmr_pool);
    let fmr = pool.as_ref().map(|pool| pool.map(byte(3)).unwrap());
    let mut remotes = vec![region.remote(), mapping.remotes()[0]];
    remotes.extend(fmr.as_ref().map(|fmr| fmr.remotes()[0]));
    near.qp.receive(0, byte(4)).unwrap();
    let End { qp, cq } = near;
    forget((region, mapping, fmr, qp));
    drop(pool);

    let _reusers_of_freed_memory = [0; 16].map(byte);
    assert_eq!(far.read(&remotes), [1, 2, 3][..remotes.len()]);
    assert_eq!(rig.near.device().pinned_pages(), remotes.len() + 1);
    far.run(Op::send(b"x"));
    assert_eq!(&cq.wait(crate::rig::PATIENCE).unwrap().memory.into_buffer().unwrap()[..], b"x");
}

#[test]
fn a_forgotten_or_unwound_batch_loses_no_request() {
    let rig = Rig::new();
    let (near, _far) = rig.connect();
    let target = rig.far.register(vec![0; 2], Access::WRITE).unwrap();
    let mut batch = near.qp.batch();
    batch.post(0, Op::write(byte(1), target.remote())).unwrap();
    forget(batch);
    let unwound = catch_unwind(AssertUnwindSafe(|| {
        let mut batch = near.qp.batch();
        batch.post(1, Op::write(byte(2), target.remote().slice(1..))).unwrap();
        batch.post(2, Op::write(byte(3), target.remote().slice(3..)))
    }));
    assert!(unwound.is_err());
    assert_eq!(([near.next().id, near.next().id], contents(&target)), ([0, 1], vec![1, 2]));
}

#[test]
fn disconnecting_gives_everything_back() {
    let rig = Rig::new();
    let (near, _far) = rig.connect();
    near.qp.post(1, Op::send(byte(1)).unsignalled()).unwrap();
    near.qp.receive(2, byte(2)).unwrap();
    near.qp.disconnect().unwrap();
    near.qp.post(3, Op::send(byte(3))).unwrap();
    near.qp.receive(4, byte(4)).unwrap();
    let mut ids = [(); 4].map(|()| {
        let done = near.next();
        let failure = done.status.unwrap_err();
        assert!(failure.status == Status::Flushed && failure.to_string().contains("disconnected"));
        assert_eq!(u64::from(done.memory.into_buffer().unwrap()[0]), done.id);
        done.id
    });
    ids.sort_unstable();
    assert_eq!(ids, [1, 2, 3, 4]);
}

#[test]
fn dropping_a_queue_pair_frees_its_requests_and_spares_its_neighbours() {
    let rig = Rig::new();
    let options = QueuePairOptions::new().sends(8).receives(8).fast_pool(1, 1);
    let (near, _far) = rig.connect_with(&options);
    let neighbour = rig.near.queue_pair(&near.cq, &options).unwrap();
    neighbour.disconnect().unwrap();
    let region = rig.near.register(byte(0), Access::NONE).unwrap();
    let window = rig.near.window(WindowKind::Type1).unwrap();
    near.qp.bind(1, window, region.slice(..), Access::READ).unwrap();
    neighbour.post(2, Op::send(b"")).unwrap();
    let mapping = near.qp.map(byte(0), Access::READ).unwrap();
    let remote = mapping.remotes()[0];
    // The peer has no receive, so all behind this send is stuck.
    near.qp.post(3, Op::send(region.slice(..))).unwrap();
    near.qp.invalidate(4, mapping).unwrap();
    near.qp.receive(5, byte(0)).unwrap();
    assert_eq!(rig.near.device().pinned_pages(), 3);

    let End { qp, cq } = near;
    drop(qp);
    drop(region.deregister().unwrap());
    denied!(rig.peer_reads(remote), KeyFault::Unknown);
    assert_eq!(rig.near.device().pinned_pages(), 0);
    assert_eq!(cq.wait(crate::rig::PATIENCE).unwrap().id, 2);
    assert!(cq.poll().is_none());
}

#[test]
fn nothing_lands_once_a_region_is_deregistered() {
    let rig = Rig::new();
    for buffer in [rig.near.allocate(1 << 16).unwrap(), vec![0; 1 << 16].into()] {
        let (_near, far) = rig.connect();
        let region = rig.near.register(buffer, Access::WRITE).unwrap();
        let (remote, source) = (region.remote(), rig.far.register(vec![1; 1 << 16], Access::NONE));
        let write = || {
            far.qp.post(0, Op::write(source.as_ref().unwrap().slice(..), remote)).unwrap();
            far.next().status
        };
        write().unwrap();
        let buffer = std::thread::scope(|scope| {
            scope.spawn(|| crate::rig::eventually(|| write().err()));
            let mut buffer = region.deregister().unwrap();
            buffer.fill(0);
            buffer
        });
        assert!(buffer[..] == [0; 1 << 16]);
    }
}

#[test]
fn children_keep_their_parents_alive() {
    let fabric = tempfile::tempdir().unwrap();
    let domain = Device::options().fabric(fabric.path()).open().unwrap().domain().unwrap();
    let end = End::new(&domain, &QueuePairOptions::new());
    let region = domain.register(pattern(64, 1), Access::READ).unwrap();
    let buffer = domain.allocate(64).unwrap();
    drop(domain);
    end.qp.connect(end.qp.address()).unwrap();
    let memory = end.run(Op::read(buffer, region.remote()));
    drop((end, region));
    assert_eq!(memory.into_buffer().unwrap()[..], pattern(64, 1));
}
