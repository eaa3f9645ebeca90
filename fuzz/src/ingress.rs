//! Packets into a card, from a socket on loopback that is the peer of its connections.
//!
//! A step is a packet, a receive, or a request for packets to answer. Requests go to a connected queue
//! pair only, so nothing is sent to any other address.

use std::net::UdpSocket;

use umlx5_hw::Qpn;
use umlx5_hw::qp::Service;
use umlx5_hw::wqe::Opcode;
use umlx5_wire::frame::{Acknowledgement, Atomic, Datagram, Frame, Operation, Remote};
use umlx5_wire::roce::{Envelope, PORT, gid_of};

use crate::card::*;
use crate::script::{bytes, number, resolve, step, steps};
use crate::wqes::{self, OPCODES, RECEIVE};
use crate::{Rig, Tally, loopback};

/// It is given the right CRC, which no fuzzer would guess.
const PACKET: u8 = 0;
const RAW: u8 = 1;
const MTU: usize = 256;

pub(crate) fn run(rig: &Rig, input: &[u8]) -> Tally {
    let (near, far) = (loopback(1), loopback(2));
    let socket = UdpSocket::bind((far, PORT)).expect("the address is ours");
    let envelope = Envelope::new((far, PORT).into(), near.into());
    let bare = Bare::furnished(&rig.ethernet, &rig.arena, Some(gid_of(far.into())));
    rig.arena.at(OPEN).write(0, &[0x5a_u8; REGION]);
    // Having sent, the card looks at its socket on this thread.
    bare.post(UNRELIABLE, resolve(&wqes::request(Opcode::SEND, 1), &bare.results));
    for (kind, bytes) in steps(input) {
        let mut bytes = resolve(bytes, &bare.results);
        match kind {
            PACKET | RAW => {
                if kind == PACKET {
                    bytes.extend(envelope.icrc(&bytes).to_le_bytes());
                }
                socket.send_to(&bytes, (near, PORT)).expect("loopback takes it");
                bare.turn();
            }
            RECEIVE.. => bare.receive(wqes::queue_pair(kind), &bytes),
            _ => bare.post(RELIABLE, bytes),
        }
    }
    let tally = bare.close();
    assert_in_bounds(&rig.arena);
    tally
}

/// The packets of one message to the queue pair `to`.
pub(crate) fn message(to: u8, operation: Operation, length: usize) -> Vec<Vec<u8>> {
    let frame = Frame {
        service: qp_context(to, None).service(),
        operation,
        first: true,
        last: true,
        ack_request: true,
        to: Qpn(number(to)),
        datagram: Datagram::new().with_qkey(QKEY),
        remote: Remote::new().with_key(key(OPEN_KEY)).with_address(OPEN).with_length(length),
        atomic: Atomic::new().with_key(key(OPEN_KEY)).with_address(OPEN),
        acknowledgement: Acknowledgement::new().with_detail(Acknowledgement::NO_CREDITS),
        ..Frame::default()
    };
    let carries = !matches!(operation, Operation::Request(opcode) if opcode.fetches());
    let mtu = if frame.service == Service::UD { length } else { MTU };
    let packets = frame.cut(if carries { length } else { 0 }, mtu).map(|(frame, range)| {
        let (headers, used) = frame.headers(range.len());
        bytes![headers[..used], vec![7_u8; range.len().next_multiple_of(4)]]
    });
    packets.collect()
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let send = |to, operation, length| -> Vec<u8> {
        message(to, operation, length).iter().flat_map(|packet| step(PACKET, &packet[..])).collect()
    };
    let request =
        |(to, opcode)| [wqes::receive(to), send(to, Operation::Request(opcode), 600)].concat();
    let answer = |(opcode, operation, length): (_, _, usize)| {
        [
            step(RELIABLE, &wqes::request(opcode, length.max(8))[..]),
            send(RELIABLE, operation, length),
        ]
        .concat()
    };
    let requests = OPCODES.map(|opcode| (RELIABLE, opcode)).into_iter().chain([
        (SHARING, Opcode::SEND),
        (UNRELIABLE, Opcode::SEND),
        (UNRELIABLE, Opcode::WRITE_IMMEDIATE),
        (DATAGRAM, Opcode::SEND_IMMEDIATE),
    ]);
    let answers = [
        (Opcode::WRITE, Operation::Acknowledge, 0),
        (Opcode::READ, Operation::ReadResponse, 600),
        (Opcode::FETCH_ADD, Operation::AtomicAcknowledge, 0),
    ];
    requests.map(request).chain(answers.map(answer)).collect()
}
