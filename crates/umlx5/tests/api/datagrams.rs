//! Datagrams, to one queue pair and to groups.

use umlx5::*;

use crate::rig::{End, Rig, blank, pattern, payload};

const KEY: u32 = 0x1234;
const GROUP: Group = Group { gid: [0xff; 16], lid: 0xc001 };

fn options() -> QueuePairOptions {
    QueuePairOptions::new().transport(Transport::Datagram { key: KEY })
}

#[test]
fn a_datagram_lands_whole_and_says_where_to_answer() {
    let rig = Rig::new();
    let (near, far) = (End::new(&rig.near, &options()), End::new(&rig.far, &options().receives(3)));
    let local = far.qp.address();
    let global = Address { gid: rig.far.device().port().unwrap().gid, ..local };
    for (round, length) in (0..12).zip([0, 1, 220, 4096].into_iter().cycle()) {
        let address = if round % 3 == 0 { global } else { local };
        far.qp.receive(0, blank(length)).unwrap();
        let there = rig.near.address_handle(address, KEY).unwrap();
        near.run(Op::send_with_immediate(rig.filled(length, round), 9).to(&there));
        let done = far.next();
        let sender = done.sender().unwrap();
        assert_eq!((sender.queue_pair, done.immediate), (near.qp.number(), Some(9)));
        assert_eq!(sender.gid, address.gid, "both ends are on one port");
        assert_eq!(payload(done), pattern(length, round));

        near.qp.receive(0, blank(300)).unwrap();
        far.run(Op::send(&[7; 220]).to(&rig.far.address_handle(sender, KEY).unwrap()));
        assert_eq!(near.received(), [7; 220]);
    }
}

#[test]
fn a_datagram_with_another_key_is_dropped() {
    let rig = Rig::new();
    let (near, far) = (End::new(&rig.near, &options()), End::new(&rig.far, &options()));
    far.qp.receive(0, blank(8)).unwrap();
    for (key, text) in [(KEY + 1, b"wrong"), (KEY, b"right")] {
        near.run(Op::send(text).to(&rig.near.address_handle(far.qp.address(), key).unwrap()));
    }
    assert_eq!(far.received(), b"right");
}

#[test]
fn a_group_reaches_its_members_only() {
    let rig = Rig::new();
    let sender = End::new(&rig.near, &options());
    let members = [&rig.near, &rig.far, &rig.far].map(|domain| End::new(domain, &options()));
    for member in &members {
        member.qp.join(GROUP).unwrap();
        (0..2).for_each(|id| member.qp.receive(id, blank(16)).unwrap());
    }
    let everybody = rig.near.group_handle(GROUP, KEY).unwrap();
    sender.run(Op::send(b"all").to(&everybody));
    members.iter().for_each(|member| assert_eq!(member.received(), b"all"));

    let [stayer, _, leaver] = &members;
    leaver.qp.leave(GROUP).unwrap();
    refused!(leaver.qp.leave(GROUP), Error::Driver(_));
    sender.run(Op::send(b"rest").to(&everybody));
    sender.run(Op::send(b"you").to(&rig.near.address_handle(leaver.qp.address(), KEY).unwrap()));
    assert_eq!((stayer.received(), leaver.received()), (b"rest".into(), b"you".into()));
}

#[test]
fn datagram_queue_pairs_share_receives() {
    let rig = Rig::new();
    let (near, cq) = (End::new(&rig.near, &options()), rig.far.device().completion_queue(512));
    let (cq, shape) = (cq.unwrap(), SharedReceiveOptions::new(2).pieces(30).datagrams());
    let shared = rig.far.shared_receive_queue(&cq, &shape).unwrap();
    let qps = [(); 2].map(|()| rig.far.queue_pair(&cq, &options().shared_receives(&shared)));
    for (seed, qp) in (0..9).zip(qps.iter().flatten().cycle()) {
        shared.receive(0, Vec::from_iter((0..30).map(|_| blank(2)))).unwrap();
        let there = rig.near.address_handle(qp.address(), KEY).unwrap();
        near.run(Op::send(rig.filled(60, seed)).to(&there));
        let done = cq.wait(crate::rig::PATIENCE).unwrap();
        assert_eq!(done.queue_pair, qp.number());
        assert_eq!(done.sender().unwrap().queue_pair, near.qp.number());
        let pieces = done.memory.into_buffers().unwrap();
        assert_eq!(Vec::from_iter(pieces.into_iter().flat_map(Vec::from)), pattern(60, seed));
    }
    let connected = QueuePairOptions::new().shared_receives(&shared);
    refused!(rig.far.queue_pair(&cq, &connected), Error::Invalid(_), "datagrams or connections");
}

#[test]
fn what_is_no_datagram_is_refused() {
    let rig = Rig::new();
    let (end, (connected, _)) = (End::new(&rig.near, &options().mtu(256)), rig.connect());
    let (qp, there) = (&end.qp, rig.near.address_handle(end.qp.address(), KEY).unwrap());
    rejected!(qp.post(0, Op::send(b"")), Error::Invalid(_), "Op::to");
    rejected!(qp.post(0, Op::write(b"", Remote::default()).to(&there)), Error::Invalid(_));
    rejected!(qp.post(0, Op::send(blank(257)).to(&there)), Error::Limit { limit: 256, .. });
    rejected!(connected.qp.post(0, Op::send(b"").to(&there)), Error::Invalid(_), "its peer");
    refused!(qp.connect(qp.address()), Error::Invalid(_), "datagram");
    refused!(connected.qp.join(GROUP), Error::Invalid(_));
    refused!(qp.join(Group { gid: [1; 16], ..GROUP }), Error::Invalid(_), "0xff");
    refused!(rig.near.group_handle(Group { lid: 1, ..GROUP }, KEY), Error::Invalid(_), "0xc000");
    let make = |options: QueuePairOptions| rig.near.queue_pair(&end.cq, &options);
    refused!(make(options().pieces(32)), Error::Limit { limit: 31, .. });
    refused!(make(options().inline(941)), Error::Limit { limit: 940, .. });
    refused!(make(options().fast_pool(1, 1)), Error::Invalid(_), "reliable connected");
}
