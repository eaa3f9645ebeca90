//! Aborts and resets at the target.

use umlx5_srp::iu::layout::{CommandHeader, LoginRequest};
use umlx5_srp::iu::{Attribute, Function, Reply, Response, ResponseCode};
use umlx5_srp::scsi::{Cdb, Sense};
use zerocopy::IntoBytes;

use crate::peers::*;
use crate::rig::*;

fn complete(tag: u64, credits: u32) -> Response {
    Response { tag, credits, code: Some(ResponseCode::COMPLETE), ..Response::default() }
}

fn stall_a_flush(peer: &mut Peer, ram: &Ram, tag: u64) {
    ram.state().to_stall = 1;
    peer.start(header(tag, Cdb::SynchronizeCache(extent(0, 0))), None);
    ram.await_stall();
}

#[test]
fn an_abort_is_answered_once_its_command_can_do_no_more_and_returns_its_credit() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let mut peer = Peer::log_in(&rig, &target, 1);
    stall_a_flush(&mut peer, &ram, 1);
    let (write, data) =
        (header(2, Cdb::Write { extent: extent(0, 1), fua: false }), peer.expose(&[7; 512]));
    peer.start(CommandHeader { attribute: Attribute::ORDERED, ..write }, Some(data.remote()));
    peer.manage(10, Function::ABORT_TASK, 0, 2);
    assert_eq!(peer.response(), complete(10, 2));
    peer.manage(11, Function::ABORT_TASK, 0, 99);
    assert_eq!(peer.response(), complete(11, 1));

    peer.manage(12, Function::ABORT_TASK, 0, 1);
    peer.stays_quiet();
    ram.release();
    assert_eq!(peer.response(), complete(12, 2));
    peer.stays_quiet();
    assert!(ram.is_untouched());
}

#[test]
fn a_reset_covers_all_of_an_initiators_channels_and_is_announced_to_others() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let [mut first, mut other] = [1, 2].map(|initiator| Peer::log_in(&rig, &target, initiator));
    let login = LoginRequest { flags: 1, ..linux_login(1) };
    let mut second = Peer::try_log_in(&rig, &target, login).unwrap().0;
    stall_a_flush(&mut second, &ram, 1);
    other.start(header(5, Cdb::SynchronizeCache(extent(0, 0))), None);
    other.stays_quiet();
    first.manage(10, Function::RESET_UNIT, 0, 0);
    first.stays_quiet();
    ram.release();
    assert_eq!((first.response(), other.response()), (complete(10, 1), good(5)));
    let Reply::Request { credits: 1, answer } = second.reply() else {
        panic!("the credit is lost")
    };
    second.send(answer.as_bytes());
    for mut peer in [second, other] {
        assert_eq!(
            [(); 2].map(|()| peer.sense_of(Cdb::TestUnitReady)),
            [Some(Sense::UNIT_RESET), None]
        );
    }
}

#[test]
fn a_function_for_another_disk_or_of_another_kind_aborts_nothing() {
    let (rig, ram) = (Rig::new(), Ram::new());
    let target = rig.serve(vec![ram.disk(1), Ram::new().disk(2)]);
    let mut peer = Peer::log_in(&rig, &target, 1);
    stall_a_flush(&mut peer, &ram, 1);
    for (function, lun, code) in [
        (Function::ABORT_TASK_SET, 1, ResponseCode::COMPLETE),
        (Function::CLEAR_TASK_SET, 2, ResponseCode::INVALID_FIELD),
        (Function(0x40), 0, ResponseCode::NOT_SUPPORTED),
    ] {
        peer.manage(10, function, lun, 1);
        assert_eq!(peer.response(), Response { code: Some(code), ..good(10) });
    }
    ram.release();
    assert_eq!(peer.response(), good(1));
}
