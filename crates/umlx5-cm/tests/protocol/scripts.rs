//! One exchange for each rule.

use std::time::Duration;

use umlx5_cm::*;
use umlx5_driver::Mask;
use umlx5_hw::Qpn;
use umlx5_hw::qp::QpState;
use umlx5_wire::cm::{CommId, Datagram, LookupStatus, Message, Reason};

use crate::wire::*;

/// Longer than one wait for an answer, and shorter than two.
const RETRY: Duration = Duration::from_secs(7);
const AGES: Duration = Duration::from_secs(3600);

fn request(wire: &mut Wire) -> [CommId; 2] {
    [wire.connect(&offer(1)), wire.arrivals.pop().unwrap().0]
}

fn reply(wire: &mut Wire) -> [CommId; 2] {
    let ids = request(wire);
    wire.call(SERVER, |it, now| it.accept(now, ids[SERVER], &offer(2))).unwrap();
    ids
}

fn establish(wire: &mut Wire) -> [CommId; 2] {
    let ids = reply(wire);
    wire.call(CLIENT, |it, now| it.confirm(now, ids[CLIENT])).unwrap();
    wire.events = Default::default();
    ids
}

fn reasons(events: Vec<Event>) -> Vec<Reason> {
    let reason = |event| if let Event::Rejected(it) = event { Some(it.reason()) } else { None };
    events.into_iter().filter_map(reason).collect()
}

#[test]
fn each_end_gets_the_others_half_of_the_terms() {
    let mut wire = Wire::new();
    let asked = Offer {
        reads_sent: 8,
        reads_answered: 2,
        retry_count: 5,
        rnr_retry: 3,
        vendor: 0x2c9,
        vendor_options: 6,
        ..offer(1)
    };
    let client = wire.connect(&asked);
    let (server, arrival) = wire.arrivals.pop().unwrap();
    assert_eq!(
        arrival.offer,
        Offer { private_data: [&[0, 0, 0, 1], &[0; 88][..]].concat(), ..asked }
    );
    let given =
        Offer { reads_sent: 1, reads_answered: 4, rnr_retry: 6, vendor: 0x01_02c9, ..offer(2) };
    wire.call(SERVER, |it, now| it.accept(now, server, &given)).unwrap();
    let private_data = [&[0, 0, 0, 2], &[0; 192][..]].concat();
    assert_eq!(wire.heard(CLIENT), [Event::Accepted(Offer { private_data, ..given })]);
    wire.call(CLIENT, |it, now| it.confirm(now, client)).unwrap();
    assert_eq!(wire.heard(SERVER), [Event::Established]);

    let settings = |side: usize, id| {
        let it = wire.machines[side].terms(id).unwrap().attributes(QpState::READY_TO_SEND).unwrap();
        let route = (it.path.remote_lid(), it.mtu, it.remote_qpn.0, it.send_psn, it.receive_psn);
        (route, (it.reads_sent, it.reads_answered), (it.timeout, it.retry_count, it.rnr_retry))
    };
    assert_eq!(settings(CLIENT, client), ((2, 4, 2, 1002, 1001), (4, 1), (19, 5, 6)));
    assert_eq!(settings(SERVER, server), ((1, 4, 1, 1001, 1002), (1, 4), (19, 5, 3)));
}

#[test]
fn a_routed_path_goes_by_gid_and_xrc_has_one_sender() {
    let (mut wire, routed) = (Wire::new(), (path().with_hop_limit(64), SERVICE));
    let client =
        wire.call(CLIENT, |it, now| it.connect(now, routed, Transport::Xrc, &offer(1))).unwrap();
    assert!(
        matches!(wire.sent[0].message, Message::Request(it) if it.local_lid() == 0xffff && !it.subnet_local())
    );
    let (server, arrival) = wire.arrivals.pop().unwrap();
    assert_eq!((arrival.path.remote_gid(), arrival.path.remote_lid()), ([1; 16], 1));
    wire.call(SERVER, |it, now| it.accept(now, server, &offer(2))).unwrap();
    for (side, id, peer) in [(CLIENT, client, 2), (SERVER, server, 1)] {
        let it = wire.machines[side].terms(id).unwrap().attributes(QpState::READY_TO_SEND).unwrap();
        assert!(it.path.global() && it.remote_qpn == Qpn(peer));
        assert_eq!(it.mask.contains(Mask::RETRY_CNT), side == CLIENT);
    }
}

#[test]
fn a_request_to_silence_is_sent_sixteen_times() {
    let mut wire = Wire::new();
    wire.lose(usize::MAX, |_| true);
    wire.connect(&offer(1));
    wire.run(14 * RETRY);
    assert_eq!(wire.heard(CLIENT), []);
    wire.run(RETRY);
    assert_eq!((wire.heard(CLIENT), wire.sent.len()), (vec![Event::Unreachable], 16));
}

#[test]
fn a_slow_program_at_either_end_is_given_more_time() {
    let mut wire = Wire::new();
    let [client, server] = request(&mut wire);
    wire.run(50 * RETRY);
    wire.call(SERVER, |it, now| it.accept(now, server, &offer(2))).unwrap();
    wire.run(50 * RETRY);
    wire.call(CLIENT, |it, now| it.confirm(now, client)).unwrap();
    assert!(wire.arrivals.is_empty() && matches!(wire.heard(CLIENT)[..], [Event::Accepted(_)]));
    assert_eq!(wire.heard(SERVER), [Event::Established]);
}

#[test]
fn a_lost_confirmation_is_sent_again_or_stood_in_for() {
    for notified in [false, true] {
        let mut wire = Wire::new();
        wire.lose(1, |message| matches!(message, Message::Ready(_)));
        let [_, server] = establish(&mut wire);
        if notified {
            wire.call(SERVER, |it, now| it.establish(now, server)).unwrap();
        }
        wire.run(AGES);
        assert_eq!(wire.heard(SERVER), [Event::Established]);
        assert_eq!(wire.sent.len(), if notified { 3 } else { 5 });
    }
}

#[test]
fn a_disconnection_ends_in_time_wait_even_unanswered() {
    for (lost, expected) in
        [(0, Event::Disconnected), (1, Event::Disconnected), (16, Event::DisconnectUnanswered)]
    {
        let mut wire = Wire::new();
        let [client, server] = establish(&mut wire);
        wire.lose(lost, |message| matches!(message, Message::Disconnected(_)));
        wire.call(CLIENT, |it, now| it.disconnect(now, client));
        wire.call(SERVER, |it, now| it.disconnect(now, server));
        assert_eq!(wire.heard(SERVER), [Event::Disconnected]);
        wire.run(AGES);
        assert_eq!(wire.heard(CLIENT), [expected, Event::TimeWaitOver]);
        assert_eq!(wire.heard(SERVER), [Event::TimeWaitOver]);
    }
}

#[test]
fn a_peer_that_dies_is_heard_as_one_that_lets_go() {
    for stage in [request, reply, establish] {
        for gone in [CLIENT, SERVER] {
            let [released, died] = [false, true].map(|dies| {
                let mut wire = Wire::new();
                let ids = stage(&mut wire);
                wire.events = Default::default();
                match dies {
                    true => wire.call(1 - gone, |it, now| it.peer_died(now, ids[1 - gone])),
                    false => wire.call(gone, |it, now| it.release(now, ids[gone])),
                }
                let heard = wire.heard(1 - gone);
                (heard.len(), reasons(heard))
            });
            assert_eq!((released.0, &released), (1, &died));
        }
    }
}

#[test]
fn a_queue_pair_that_asks_twice_has_forgotten_its_connection() {
    let mut wire = Wire::new();
    let [_, server] = establish(&mut wire);
    wire.machines[CLIENT] = machine(CLIENT, 500);
    wire.connect(&offer(1));
    assert_eq!(reasons(wire.heard(CLIENT)), [Reason::STALE_CONNECTION]);
    assert_eq!(wire.events[SERVER], [(server, Event::Disconnected)]);
    request(&mut wire);
}

#[test]
fn so_has_one_that_replies_twice() {
    let mut wire = Wire::new();
    establish(&mut wire);
    wire.machines[SERVER] = machine(SERVER, 500);
    wire.connect(&offer(3));
    let (server, _) = wire.arrivals.pop().unwrap();
    wire.call(SERVER, |it, now| it.accept(now, server, &offer(2))).unwrap();
    assert_eq!(reasons(wire.heard(SERVER)), [Reason::STALE_CONNECTION]);
    assert!(matches!(wire.heard(CLIENT)[..], [Event::Rejected(_), Event::Disconnected]));
}

#[test]
fn messages_with_wrong_fields_are_refused_or_dropped() {
    let mut wire = Wire::new();
    let [client, _] = establish(&mut wire);
    wire.lose(usize::MAX, |_| true);
    wire.call(CLIENT, |it, now| it.disconnect(now, client));
    let (Message::Request(request), Message::Disconnect(end)) =
        (wire.sent[0].message, wire.sent[3].message)
    else {
        panic!("{:?}", wire.sent);
    };
    let request = request.with_local_id(CommId(9)).with_qpn(Qpn(9));
    let wrong: [Message; 4] = [
        request.with_mtu(6).into(),
        request.with_transport(2).into(),
        end.with_remote_qpn(Qpn(9)).into(),
        end.with_local_id(CommId(9)).into(),
    ];
    for message in wrong {
        wire.call(SERVER, |it, now| it.receive(now, &path(), &Datagram::new(0, message)));
    }
    let answers: Vec<Message> = wire.sent[4..].iter().map(|datagram| datagram.message).collect();
    let [Message::Reject(mtu), Message::Reject(transport), Message::Disconnected(_)] = answers[..]
    else {
        panic!("{answers:?}");
    };
    assert_eq!(
        [mtu.reason(), transport.reason()],
        [Reason::INVALID_MTU, Reason::INVALID_TRANSPORT_TYPE]
    );
    assert!(wire.arrivals.is_empty() && wire.heard(SERVER).is_empty());
}

#[test]
fn a_look_up_is_asked_of_the_program_once() {
    let mut wire = Wire::new();
    wire.lose(1, |message| matches!(message, Message::Answer(_)));
    wire.call(CLIENT, |it, now| it.look_up(now, (path(), SERVICE), b"who")).unwrap();
    let (server, arrival) = wire.arrivals.pop().unwrap();
    assert!(arrival.transport.is_none() && arrival.offer.private_data.starts_with(b"who\0"));
    wire.call(SERVER, |it, now| it.answer(now, server, (Qpn(5), 6), b"me")).unwrap();
    wire.run(AGES);
    let [Event::Answered(answer)] = &wire.heard(CLIENT)[..] else { panic!("no answer") };
    assert_eq!((answer.status(), answer.qpn(), answer.qkey()), (LookupStatus::SUCCESS, Qpn(5), 6));
    assert!(answer.private_data().starts_with(b"me\0") && wire.arrivals.is_empty());
}

#[test]
fn a_service_that_is_expected_is_asked_for_until_its_time_is_up() {
    const STEP: Duration = Duration::from_millis(2);
    for is_lookup in [false, true] {
        let mut wire = Wire::new();
        let client = match is_lookup {
            true => wire.call(CLIENT, |it, now| it.look_up(now, (path(), SERVICE), &[])).unwrap(),
            false => wire.connect(&offer(1)),
        };
        wire.machines[CLIENT].expect_service(client, wire.now + 50 * STEP);
        for _ in 0..=50 {
            assert_eq!(wire.heard(CLIENT), []);
            let (server, _) = wire.arrivals.pop().unwrap();
            wire.call(SERVER, |it, now| it.refuse(now, server, Reason::INVALID_SERVICE_ID));
            wire.run(STEP);
        }
        assert!(matches!(wire.heard(CLIENT)[..], [Event::Rejected(_) | Event::Answered(_)]));
        assert!(wire.arrivals.is_empty());
    }
}
