//! Shared receive queues, for connections and for XRC.

use umlx5::*;

use crate::rig::{End, PATIENCE, Rig, blank, contents, pattern, payload, real_card};

struct Server {
    queue: SharedReceiveQueue,
    cq: CompletionQueue,
}

impl Server {
    fn new(domain: &Domain, options: SharedReceiveOptions) -> Self {
        let cq = domain.device().completion_queue(512).unwrap();
        Self { queue: domain.shared_receive_queue(&cq, &options).unwrap(), cq }
    }

    /// A far client, and the near queue pair that serves it.
    fn admit(&self, rig: &Rig) -> (End, QueuePair) {
        let options = QueuePairOptions::new().fast_pool(1, 1).shared_receives(&self.queue);
        let qp = rig.near.queue_pair(&self.cq, &options).unwrap();
        let client = End::new(&rig.far, &QueuePairOptions::new());
        qp.connect(client.qp.address()).unwrap();
        client.qp.connect(qp.address()).unwrap();
        (client, qp)
    }

    fn next(&self) -> Completion {
        self.cq.wait(PATIENCE).unwrap()
    }
}

#[test]
fn interleaved_messages_each_get_a_receive_of_their_own() {
    let rig = Rig::new();
    let server = Server::new(&rig.near, SharedReceiveOptions::new(3));
    let clients = [(); 3].map(|()| server.admit(&rig));
    for round in 0..20_usize {
        let message =
            |place: usize| pattern([300_000, 9, 70_000][(round + place) % 3], place as u64);
        (0..3).for_each(|id| server.queue.receive(id, blank(300_000)).unwrap());
        rejected!(server.queue.receive(3, blank(1)), Error::QueueFull);
        for (place, (client, _)) in clients.iter().enumerate() {
            client.qp.post(0, Op::send(Buffer::from(message(place)))).unwrap();
        }
        clients.iter().for_each(|(client, _)| drop(client.done()));
        for done in [(); 3].map(|()| server.next()) {
            let place = clients.iter().position(|(_, qp)| qp.number() == done.queue_pair);
            assert!(payload(done) == message(place.unwrap()));
        }
    }
    rejected!(clients[0].1.receive(0, blank(1)), Error::Invalid(_), "shared receive queue");
}

#[test]
fn the_limit_is_reported_once() {
    let rig = Rig::new();
    let server = Server::new(&rig.near, SharedReceiveOptions::new(4));
    let ((client, _qp), events) = (server.admit(&rig), rig.near.device().events());
    (0..4).for_each(|id| server.queue.receive(id, blank(1)).unwrap());
    server.queue.set_limit(2).unwrap();
    for limit in [2, 2, 0, 0] {
        client.run(Op::send(b"x"));
        assert_eq!((payload(server.next()), server.queue.limit().unwrap()), (b"x".into(), limit));
    }
    let (event, number) = (pollster::block_on(events.next()), server.queue.number());
    assert!(matches!(event, Event::LimitReached { shared_queue } if shared_queue == number));
    assert!(events.poll().is_none());
    refused!(server.queue.set_limit(8), Error::Limit { .. });
}

#[test]
fn shared_receives_outlast_a_queue_pair_and_go_with_their_queue() {
    let rig = Rig::new();
    let server = Server::new(&rig.near, SharedReceiveOptions::new(4));
    let ([failing, leaving, staying], events) =
        ([(); 3].map(|()| server.admit(&rig)), rig.near.device().events());
    (0..4).for_each(|id| server.queue.receive(id, blank(4)).unwrap());
    failing.0.qp.post(0, Op::send(b"too long")).unwrap();
    let failure = server.next().status.unwrap_err();
    assert_eq!((failure.status, failure.cause.is_some()), (Status::LocalLength, true));
    let mut heard = [(); 2].map(|()| events.wait(PATIENCE).unwrap());
    // There the failure is announced when its completion is polled.
    if real_card().is_some() {
        heard.sort_by_key(|event| matches!(event, Event::LastReceive { .. }));
    }
    assert!(matches!(heard, [Event::Failed { .. }, Event::LastReceive { .. }]), "{heard:?}");

    leaving.0.run(Op::send(b"bye"));
    drop((failing, leaving));
    assert_eq!(payload(server.next()), b"bye");
    let mut mapping = staying.1.map(blank(1), Access::READ).unwrap();
    if real_card().is_some() {
        staying.1.post(0, Op::write(b"", Remote::default())).unwrap();
        server.next().status.unwrap();
    }
    staying.0.run(Op::send_with_invalidate(b"", mapping.remotes()[0].key));
    mapping.note_invalidation(&server.next()).unwrap();
    mapping.into_memory().unwrap();

    drop(server.queue);
    assert_ne!(rig.near.device().pinned_pages(), 0);
    drop(staying);
    assert_eq!(rig.near.device().pinned_pages(), 0);
}

#[test]
fn one_xrc_connection_reaches_the_queues_of_two_devices() {
    let rig = Rig::new();
    let domains = [&rig.near, &rig.far].map(|it| (it, it.device().named_xrc_domain(7).unwrap()));
    let (target, events) = (domains[0].1.target(4096).unwrap(), rig.near.device().events());
    let sender = End::new(&rig.far, &QueuePairOptions::new().transport(Transport::Xrc));
    sender.qp.connect(target.address()).unwrap();
    target.connect(sender.qp.address()).unwrap();
    for (seed, (domain, xrc)) in (0..).zip(&domains) {
        let server = Server::new(domain, SharedReceiveOptions::new(1).xrc(xrc));
        let (number, bytes) = (server.queue.number(), pattern(100_000, seed));
        server.queue.receive(0, blank(100_000)).unwrap();
        sender.run(Op::send(Buffer::from(bytes.clone())).via(number));
        assert!(payload(server.next()) == bytes);

        let region = domain.register(domain.allocate(8).unwrap(), Access::all()).unwrap();
        sender.run(Op::write(&5_u64.to_ne_bytes(), region.remote()).via(number));
        sender.run(Op::fetch_add(blank(8), region.remote(), 2).via(number));
        let read = sender.run(Op::read(blank(8), region.remote()).via(number));
        assert_eq!(read.into_buffer().unwrap()[..], 7_u64.to_ne_bytes());
        assert_eq!(contents(&region), 7_u64.to_ne_bytes());
    }
    rejected!(sender.qp.post(0, Op::send(b"")), Error::Invalid(_), "Op::via");
    rejected!(sender.qp.receive(0, blank(1)), Error::Invalid(_), "no receives");

    let private = rig.near.device().xrc_domain().unwrap();
    let stranger = Server::new(&rig.near, SharedReceiveOptions::new(1).xrc(&private));
    stranger.queue.receive(0, blank(1)).unwrap();
    sender.qp.post(0, Op::send(b"x").via(stranger.queue.number())).unwrap();
    assert_eq!(sender.next().status.unwrap_err().status, Status::RemoteInvalidRequest);
    while !matches!(events.wait(PATIENCE).unwrap(), Event::Failed { .. }) {}
    assert!(target.failure().unwrap().to_string().contains("another XRC domain"));
}

#[test]
fn impossible_shared_queues_are_refused() {
    let rig = Rig::new();
    let (server, options) =
        (Server::new(&rig.near, SharedReceiveOptions::new(1)), SharedReceiveOptions::new);
    let make = |options| rig.near.shared_receive_queue(&server.cq, &options);
    refused!(make(options(0)), Error::Invalid(_));
    refused!(make(options(usize::MAX)), Error::Limit { .. });
    refused!(make(options(512)), Error::Limit { value: 513, limit: 512, .. });
    refused!(make(options(1).pieces(32)), Error::Limit { limit: 31, .. });
    if real_card().is_none() {
        refused!(make(options(1).xrc(&rig.far.device().xrc_domain().unwrap())), Error::Invalid(_));
    }
    let (sharing, far) = (QueuePairOptions::new().shared_receives(&server.queue), rig.connect().1);
    refused!(rig.far.queue_pair(&far.cq, &sharing), Error::Invalid(_), "another device");
    let elsewhere = sharing.receive_completions(&rig.near.device().completion_queue(1).unwrap());
    refused!(rig.near.queue_pair(&server.cq, &elsewhere), Error::Invalid(_));
}
