//! Connections by address: listening, accepting, refusing, and losing the peer.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use umlx5::*;
use xtask::job::Job;

use crate::rig::{End, PATIENCE, Rig, blank, eventually};

fn end(domain: &Domain) -> End {
    End::new(domain, &QueuePairOptions::new())
}

fn ask(domain: &Domain, address: SocketAddr, data: &[u8]) -> (Connecting, CompletionQueue) {
    let End { qp, cq } = end(domain);
    (domain.device().connect(qp, address, data), cq)
}

fn accept(domain: &Domain, listener: &Listener) -> (Connection, CompletionQueue) {
    let End { qp, cq } = end(domain);
    qp.receive(7, Buffer::from(vec![0; 5])).unwrap();
    let request = listener.wait(PATIENCE).unwrap();
    assert_eq!(request.network_origin().unwrap(), None);
    (request.accept(qp, b"welcome").unwrap(), cq)
}

fn padded(data: &[u8], length: usize) -> Vec<u8> {
    [data, &vec![0; length - data.len()]].concat()
}

fn assert_flushed_by_the_peer(cq: &CompletionQueue) {
    let failure = eventually(|| cq.poll()).status.unwrap_err();
    assert_eq!(failure.status, Status::Flushed);
    assert!(matches!(failure.cause.unwrap().downcast_ref(), Some(Error::Disconnected)));
}

#[test]
fn a_connection_carries_private_data_messages_and_reads() {
    let rig = Rig::new();
    for (listen, dial) in [("127.0.0.1:0", "127.0.0.1"), ("[::]:0", "::1"), ("[::]:0", "127.0.0.9")]
    {
        let listener = rig.far.device().listen(listen).unwrap();
        let address = SocketAddr::new(dial.parse().unwrap(), listener.local_address().port());
        let (connecting, cq) = ask(&rig.near, address, &[9; 56]);
        let (server, server_cq) = accept(&rig.far, &listener);
        let client = pollster::block_on(connecting).unwrap();
        server.wait_established(PATIENCE).unwrap();
        assert_eq!(
            (server.private_data(), client.private_data()),
            (&[9; 56][..], &padded(b"welcome", 196)[..])
        );
        assert_eq!(
            (server.local_address(), server.peer_address()),
            (address, client.local_address())
        );

        client.post(0, Op::send(b"hello").unsignalled()).unwrap();
        let received = server_cq.wait(PATIENCE).unwrap().into_result().unwrap().into_buffer();
        let region = rig.far.register(received.unwrap(), Access::READ).unwrap();
        client.post(0, Op::read(Buffer::from(vec![0; 5]), region.remote())).unwrap();
        let read = cq.wait(PATIENCE).unwrap().into_result().unwrap().into_buffer();
        assert_eq!(&read.unwrap()[..], b"hello");
    }
}

#[test]
fn both_ends_take_the_mtu_of_the_request() {
    let rig = Rig::new();
    let listener = rig.far.device().listen("127.0.0.1:0").unwrap();
    let End { qp, cq: _cq } = End::new(&rig.near, &QueuePairOptions::new().mtu(512));
    let connecting = rig.near.device().connect(qp, listener.local_address(), b"");
    let (server, _) = accept(&rig.far, &listener);
    let client = connecting.wait(PATIENCE).unwrap();
    for (own, other) in [(&client, &server), (&server, &client)] {
        let Peer { queue_pair, lid, mtu, .. } = own.peer().unwrap().unwrap();
        assert_eq!((queue_pair, lid, mtu), (other.number(), other.address().lid, 512));
    }
}

/// The completion queues have room for one queue pair, and the cards for a few.
#[test]
fn a_thousand_connections_dropped_under_load_leave_nothing() {
    let rig = Rig::with(Device::options().capability("log_max_qp", 4));
    let (domains, options) = ([&rig.near, &rig.far], QueuePairOptions::new().sends(4).receives(4));
    let cqs = domains.map(|domain| domain.device().completion_queue(8).unwrap());
    // Listening starts each device's connection manager, which pins its mailbox.
    let [_, listener] = domains.map(|domain| domain.device().listen("127.0.0.1:0").unwrap());
    let pinned = || domains.map(|domain| domain.device().pinned_pages());
    let before = pinned();
    for round in 0..1000 {
        let [near, far] =
            [0, 1].map(|side| domains[side].queue_pair(&cqs[side], &options).unwrap());
        let connecting = rig.near.device().connect(near, listener.local_address(), b"");
        let server = listener.wait(PATIENCE).unwrap().accept(far, b"").unwrap();
        let mut ends = [connecting.wait(PATIENCE).unwrap(), server];
        for (id, end) in (0..4).flat_map(|id| ends.each_ref().map(|end| (id, end))) {
            end.post(id, Op::send(blank(5000))).unwrap();
            end.receive(id, blank(5000)).unwrap();
        }
        ends.rotate_left(round % 2);
        drop(ends);
        assert!(cqs.iter().all(|cq| cq.poll().is_none()), "a completion came late");
        assert_eq!(pinned(), before);
    }
}

#[test]
fn either_end_hears_of_a_disconnection() {
    let rig = Rig::new();
    let listener = rig.far.device().listen("127.0.0.1:0").unwrap();
    let connect = || {
        let (connecting, _) = ask(&rig.near, listener.local_address(), b"");
        (accept(&rig.far, &listener), connecting.wait(PATIENCE).unwrap())
    };
    let ((server, cq), client) = connect();
    refused!(server.wait_closed(Duration::ZERO), Error::TimedOut);
    drop(client);
    assert_flushed_by_the_peer(&cq);
    assert!(server.is_closed());

    let ((server, _), client) = connect();
    server.disconnect();
    pollster::block_on(client.closed());
    assert!(server.is_closed() && client.failure().is_some());
}

#[test]
fn a_refusal_says_why_and_returns_a_queue_pair_that_can_try_again() {
    let (rig, wrong) = (Rig::new(), "127.0.0.2:5000");
    let (listener, device) =
        (rig.far.device().listen("127.0.0.1:5000").unwrap(), rig.near.device());
    let (address, End { qp, cq: _cq }) = (listener.local_address(), end(&rig.near));
    let qp = rejected!(device.connect(qp, wrong, b"").wait(PATIENCE), Error::NoListener(_));
    let qp =
        rejected!(device.connect(qp, "127.0.0.1", b"").wait(PATIENCE), Error::SocketAddress(_));
    let qp = rejected!(
        device.connect(qp, "192.0.2.1:5000", b"").wait(PATIENCE),
        Error::Connection(ConnectionError::NoRoute(_))
    );
    let qp = rejected!(
        device.connect(qp, address, &[0; 57]).wait(PATIENCE),
        Error::Connection(ConnectionError::PrivateData { length: 57, limit: 56 })
    );
    let qp =
        rejected!(rig.far.device().connect(qp, address, b"").wait(PATIENCE), Error::Invalid(_));

    let connecting = device.connect(qp, address, b"");
    listener.wait(PATIENCE).unwrap().reject(b"busy").unwrap();
    let Rejected { error, value: qp } = connecting.wait(PATIENCE).unwrap_err();
    assert!(
        matches!(error, Error::Refused { reason: 28, private_data } if private_data == padded(b"busy", 148))
    );

    let connecting = device.connect(qp, address, b"");
    drop(listener.wait(PATIENCE).unwrap());
    let qp = rejected!(connecting.wait(PATIENCE), Error::Refused { reason: 28, .. });

    let qp = rejected!(device.connect(qp, address, b"").wait(Duration::ZERO), Error::TimedOut);
    let (abandoned, connecting) =
        (listener.wait(PATIENCE).unwrap(), device.connect(qp, address, b""));
    let _server = accept(&rig.far, &listener);
    connecting.wait(PATIENCE).unwrap();
    rejected!(abandoned.accept(end(&rig.far).qp, b""), Error::Disconnected);
}

#[test]
fn a_port_has_one_listener_across_devices() {
    let rig = Rig::new();
    let (near, far) = (rig.near.device(), rig.far.device());
    let first = near.listen("127.0.0.1:5000").unwrap();
    for taken in ["127.0.0.1:5000", "0.0.0.0:5000", "[::]:5000"] {
        refused!(far.listen(taken), Error::Connection(ConnectionError::InUse { .. }));
    }
    refused!(far.listen("192.0.2.1:5000"), Error::Connection(ConnectionError::NotLocal(_)));
    let second = far.listen("127.0.0.2:5000").unwrap();
    let _connecting = ask(&rig.near, second.local_address(), b"");
    assert!(second.wait(PATIENCE).is_ok() && first.poll().is_none());
    drop(first);
    far.listen("127.0.0.1:5000").unwrap();

    for port in 6000..6100 {
        let listen = |device: &Device| device.listen(("0.0.0.0", port));
        let (ours, theirs) = thread::scope(|scope| {
            let rival = scope.spawn(|| listen(far));
            (listen(near), rival.join().unwrap())
        });
        assert!(ours.is_ok() != theirs.is_ok(), "{ours:?} and {theirs:?}");
    }
}

/// The peer is this test again. It takes one connection, and leaves a second request unanswered.
#[test]
fn a_killed_peer_ends_its_connections_and_frees_its_port() {
    let address: SocketAddr = "127.0.0.1:5000".parse().unwrap();
    if env::var_os("UMLX5_TEST_PEER").is_some() {
        let domain = Device::open().unwrap().domain().unwrap();
        let listener = domain.device().listen(address).unwrap();
        let _connection = accept(&domain, &listener);
        return thread::sleep(PATIENCE);
    }
    let fabric = tempfile::tempdir().unwrap();
    let domain = Device::options().fabric(fabric.path()).open().unwrap().domain().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]);
    let peer = Job::start(command.env("UMLX5_FABRIC", fabric.path()).env("UMLX5_TEST_PEER", "1"));
    let (connection, cq) = eventually(|| {
        let (connecting, cq) = ask(&domain, address, b"");
        Some((connecting.wait(PATIENCE).ok()?, cq))
    });
    connection.receive(0, Memory::None).unwrap();
    let (unanswered, _) = ask(&domain, address, b"");

    drop(peer);
    assert_flushed_by_the_peer(&cq);
    rejected!(unanswered.wait(PATIENCE), Error::Refused { reason: 28, .. });
    rejected!(ask(&domain, address, b"").0.wait(PATIENCE), Error::NoListener(_));
    domain.device().listen(address).unwrap();
}
