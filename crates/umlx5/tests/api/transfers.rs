//! Every operation, and each way in which one is refused or fails.

use std::sync::atomic::Ordering;
use std::time::Duration;

use umlx5::soft::Fault;
use umlx5::*;

use crate::rig::{End, PATIENCE, Rig, contents, eventually, pattern, real_card};

#[test]
fn messages_of_every_size_arrive_whole() {
    let rig = Rig::new();
    let (near, far) = rig.connect();
    for (id, length) in (0..).zip([0, 1, 61, 4096, 70_000, (1 << 20) + 3]) {
        far.qp.receive(id, rig.far.allocate(length + 5).unwrap()).unwrap();
        near.qp.post(id + 100, Op::send(Buffer::from(pattern(length, id)))).unwrap();
        let (sent, got) = (near.next(), far.next());
        assert_eq!((sent.id, sent.operation, sent.length), (id + 100, Operation::Send, length));
        assert_eq!((got.id, got.operation, got.length), (id, Operation::Receive, length));
        assert_eq!((got.immediate, got.queue_pair), (None, far.qp.number()));
        let buffer = got.into_result().unwrap().into_buffer().unwrap();
        assert_eq!(buffer[..], [pattern(length, id), vec![0; 5]].concat());
    }
}

#[test]
fn inline_data_of_every_size_goes_round_the_ring() {
    let rig = Rig::new();
    let (near, _far) = rig.connect_with(&QueuePairOptions::new().sends(3).inline(972));
    let target = rig.far.register(vec![0; 972], Access::WRITE).unwrap();
    for length in (0..=972).step_by(9) {
        let bytes = pattern(length, length as u64);
        near.run(Op::write(&bytes[..], target.remote()));
        assert_eq!(contents(&target.slice(..length)), bytes);
    }
}

#[test]
fn immediate_data_reaches_the_completion() {
    let rig = Rig::new();
    let (near, far) = rig.connect();
    let target = rig.far.register(vec![0; 4], Access::WRITE).unwrap();
    far.qp.receive(0, Buffer::from(vec![0; 2])).unwrap();
    far.qp.receive(1, Memory::None).unwrap();
    near.run(Op::send_with_immediate(b"abc", 0xdead_beef).range(1..).solicited());
    near.run(Op::write_with_immediate(b"data", target.remote(), 7));
    let (first, second) = (far.next(), far.next());
    assert_eq!(first.immediate, Some(0xdead_beef));
    assert_eq!(&first.memory.into_buffer().unwrap()[..], b"bc");
    assert_eq!(
        (second.operation, second.immediate, second.length),
        (Operation::ReceiveWrite, Some(7), 4)
    );
    assert_eq!(contents(&target), b"data");
}

#[test]
fn lists_gather_and_scatter() {
    let rig = Rig::new();
    let (near, far) = rig.connect_with(&QueuePairOptions::new().pieces(32));
    let landing = rig.far.register(vec![0; 400], Access::READ).unwrap();
    far.qp
        .receive(0, vec![landing.slice(300..), landing.slice(..0), landing.slice(..300)])
        .unwrap();
    let mut pieces: Vec<_> = (0..32).map(|seed| rig.filled(10, seed)).collect();
    pieces.insert(5, Buffer::default());
    let all: Vec<u8> = pieces.iter().flat_map(|piece| piece.to_vec()).collect();
    let pieces = near.run(Op::send(pieces).range(3..315));
    assert_eq!(far.next().length, 312);
    assert_eq!(contents(&landing), [&all[103..315], &[0; 88], &all[3..103]].concat());

    let pieces = near.run(Op::read(pieces, landing.remote())).into_buffers().unwrap();
    assert_eq!(Vec::from_iter(pieces.iter().flat_map(|it| it.to_vec())), contents(&landing)[..320]);
}

#[test]
fn atomic_operations_return_the_old_value() {
    let rig = Rig::new();
    let (near, _far) = rig.connect();
    let target = rig.far.register(rig.far.allocate(16).unwrap(), Access::ATOMIC).unwrap();
    let word = target.remote().slice(8..);
    target.word(8).store(40, Ordering::Release);
    for (op, old, new) in [
        (Op::fetch_add(rig.filled(8, 0), word, 2), 40_u64, 42),
        (Op::compare_swap(rig.filled(8, 0), word, 41, 7), 42, 42),
        (Op::compare_swap(rig.filled(8, 0), word, 42, 7), 42, 7),
    ] {
        assert_eq!(near.run(op).into_buffer().unwrap()[..], old.to_ne_bytes());
        assert_eq!(target.word(8).load(Ordering::Acquire), new);
    }
}

#[test]
fn a_fenced_write_sees_the_read_before_it() {
    let rig = Rig::new();
    let (near, far) = rig.connect();
    let remote = rig.far.register([pattern(64, 1), vec![0; 64]].concat(), Access::all()).unwrap();
    let relay = rig.near.register(vec![0; 64], Access::NONE).unwrap();
    // Behind a message that waits for its receive, the read cannot be over when the write is posted.
    let mut batch = near.qp.batch();
    batch.post(0, Op::send(b"").unsignalled()).unwrap();
    batch.post(1, Op::read(relay.slice(..), remote.remote()).unsignalled()).unwrap();
    batch.post(2, Op::write(relay.slice(..), remote.remote().slice(64..)).fenced()).unwrap();
    far.qp.receive(0, Memory::None).unwrap();
    drop(batch);
    assert_eq!(near.next().id, 2);
    assert_eq!(contents(&remote), pattern(64, 1).repeat(2));
}

#[test]
fn unsignalled_requests_never_jam_the_queue() {
    let rig = Rig::new();
    let (near, _far) = rig.connect_with(&QueuePairOptions::new().sends(8));
    let target = rig.far.register(vec![0; 1000], Access::WRITE).unwrap();
    let source = rig.near.register(pattern(1000, 1), Access::NONE).unwrap();
    for at in 0..1000 {
        let op = || Op::write(source.slice(at..=at), target.remote().slice(at..)).unsignalled();
        eventually(|| {
            near.qp.post(0, op()).inspect_err(|_| assert!(near.cq.poll().is_none())).ok()
        });
    }
    eventually(|| {
        near.qp.post(1, Op::write(b"", target.remote())).inspect_err(|_| drop(near.cq.poll())).ok()
    });
    assert_eq!(near.next().id, 1);
    assert_eq!(contents(&target), source.deregister().unwrap()[..]);
}

#[test]
fn a_bad_request_is_refused_and_harms_nothing() {
    let rig = Rig::with(Device::options().capability("log_max_msg", 10));
    let lone = End::new(&rig.near, &QueuePairOptions::new());
    rejected!(lone.qp.post(0, Op::send(b"early")), Error::NotConnected);

    let (near, _far) = rig.connect_with(&QueuePairOptions::new().inline(8).pieces(2).receives(1));
    let target = rig.far.register(rig.far.allocate(2048).unwrap(), Access::all()).unwrap();
    let (remote, post) = (target.remote(), |op| near.qp.post(0, op));
    let memory = rejected!(post(Op::send(rig.filled(1025, 1))), Error::Limit { limit: 1024, .. });
    let memory =
        rejected!(post(Op::write(memory, remote.slice(..9)).range(..10)), Error::Range { .. });
    let memory = rejected!(post(Op::read(memory, remote).range(1000..1026)), Error::Range { .. });
    let memory = rejected!(post(Op::fetch_add(memory, remote, 1).range(..4)), Error::Invalid(_));
    let memory =
        rejected!(post(Op::fetch_add(memory, remote.slice(4..), 1).range(..8)), Error::Invalid(_));
    rejected!(post(Op::send(&[0; 9])), Error::Limit { value: 9, limit: 8, .. });
    let three = Vec::from([1, 2, 3].map(|seed| rig.filled(1, seed)));
    let three = rejected!(post(Op::send(three)), Error::Limit { value: 3, limit: 2, .. });
    let three = rejected!(near.qp.receive(0, three), Error::Limit { value: 3, limit: 2, .. });
    refused!(three.into_buffer(), Error::Invalid(_));
    near.qp.receive(0, Memory::None).unwrap();
    let memory = rejected!(near.qp.receive(0, memory), Error::QueueFull);

    near.run(Op::write(memory, remote).range(..1024));
    assert_eq!(contents(&target.slice(..1024)), pattern(1025, 1)[..1024]);
}

#[test]
fn a_full_queue_has_room_again_once_it_is_polled() {
    let rig = Rig::new();
    let (near, far) = rig.connect_with(&QueuePairOptions::new().sends(3));
    (0..3).for_each(|id| near.qp.post(id, Op::send(b"")).unwrap());
    let memory = rejected!(near.qp.post(3, Op::send(rig.filled(4, 1))), Error::QueueFull);
    (0..4).for_each(|id| far.qp.receive(id, rig.far.allocate(4).unwrap()).unwrap());
    assert_eq!(near.next().id, 0);
    near.qp.post(3, Op::send(memory)).unwrap();
    let last = (0..4).map(|_| far.done()).last().unwrap();
    assert_eq!(last.into_buffer().unwrap()[..], pattern(4, 1));
}

#[test]
fn a_failure_names_its_cause_and_flushes_the_rest() {
    let rig = Rig::new();
    let (near, far) = rig.connect();
    far.qp.receive(0, rig.far.allocate(8).unwrap()).unwrap();
    far.qp.receive(1, rig.far.allocate(8).unwrap()).unwrap();
    let mut batch = near.qp.batch();
    for (id, length) in [(0, 8), (1, 9), (2, 10)] {
        batch.post(id, Op::send(rig.filled(length, id)).unsignalled()).unwrap();
    }
    drop(batch);
    for (id, length, status) in [(1, 9, Status::RemoteInvalidRequest), (2, 10, Status::Flushed)] {
        let done = near.next();
        assert_eq!((done.id, done.status.unwrap_err().status), (id, status));
        assert_eq!(done.memory.into_buffer().unwrap()[..], pattern(length, id));
    }
    far.done();
    let Err(Error::Failed(failure)) = far.next().into_result() else { panic!("it should fail") };
    assert_eq!(failure.status, Status::LocalLength);
    if real_card().is_none() {
        assert!(failure.to_string().contains("9 bytes does not fit the 8"), "{failure}");
        let cause = failure.cause.unwrap();
        assert!(matches!(cause.downcast_ref(), Some(Fault::ShortReceive { length: 9, room: 8 })));
    }
}

#[test]
fn retries_run_out() {
    let rig = Rig::new();
    let options = QueuePairOptions::new().timeout(Duration::from_millis(1), 1).receiver_retries(1);
    let ((unheard, _far), (unanswered, gone)) =
        (rig.connect_with(&options), rig.connect_with(&options));
    drop(gone);
    for (end, status) in [(unheard, Status::ReceiverNotReady), (unanswered, Status::RetryExceeded)]
    {
        end.qp.post(0, Op::send(b"anybody?")).unwrap();
        assert_eq!(end.next().status.unwrap_err().status, status);
    }
}

#[test]
fn receives_can_complete_on_a_queue_of_their_own() {
    let rig = Rig::new();
    let receives = rig.near.device().completion_queue(128).unwrap();
    let end = End::new(&rig.near, &QueuePairOptions::new().receive_completions(&receives));
    end.qp.connect(end.qp.address()).unwrap();
    end.qp.receive(1, rig.filled(2, 0)).unwrap();
    end.run(Op::send(b"hi"));
    assert_eq!(&receives.wait(PATIENCE).unwrap().memory.into_buffer().unwrap()[..], b"hi");
    assert!(end.cq.poll().is_none());
}
