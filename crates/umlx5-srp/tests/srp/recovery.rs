//! What the initiator does when a target is slow, busy, wrong or gone.

use std::time::Duration;

use umlx5_srp::iu::layout::{Management, Notice};
use umlx5_srp::iu::{Function, Kind, Response, ResponseCode};
use umlx5_srp::scsi::{Cdb, Sense, Status};
use umlx5_srp::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::peers::*;
use crate::rig::*;

fn with(timeouts: Timeouts) -> InitiatorOptions {
    InitiatorOptions::new().timeouts(timeouts)
}

fn management(peer: &mut Peer, disk: &mut Initiator) -> Management {
    Management::read_from_bytes(&peer.unit_from(disk)).unwrap()
}

fn reply(peer: &mut Peer, management: Management, code: ResponseCode) {
    peer.send(&unit_of(Response { code: Some(code), ..good(management.tag.get()) }));
}

#[test]
fn a_late_command_is_aborted_or_reset_and_sent_again_under_new_keys() {
    let rig = Rig::new();
    let options =
        with(Timeouts { command: 3 * MOMENT, management: PATIENCE, ..Default::default() });
    for abort_works in [true, false] {
        let (mut disk, mut peer) = Stage::new(&rig).connect(&rig, &options);
        disk.submit(0, Request::write(0, buffer(&[7; 512])));
        let (first, mut asked) = (peer.command_from(&mut disk), management(&mut peer, &mut disk));
        assert_eq!((asked.function, asked.task.get()), (Function::ABORT_TASK, first.tag));
        if !abort_works {
            reply(&mut peer, asked, ResponseCode::FAILED);
            asked = management(&mut peer, &mut disk);
            assert_eq!(asked.function, Function::RESET_UNIT);
        }
        reply(&mut peer, asked, ResponseCode::COMPLETE);
        let second = peer.command_from(&mut disk);
        let late = Response { status: Status::RESERVATION_CONFLICT, ..good(first.tag) };
        peer.send(&unit_of(late));
        assert_eq!((second.cdb, peer.fetch(&second.pieces).unwrap()), (first.cdb, vec![7; 512]));
        peer.answer(second.tag);
        disk.wait().unwrap().result.unwrap();
        is_denied(peer.fetch(&first.pieces));
    }
}

#[test]
fn a_silent_target_gets_a_new_login() {
    let rig = Rig::new();
    let stage = Stage::new(&rig);
    let options = with(Timeouts { command: MOMENT, management: MOMENT, ..Default::default() });
    let (mut disk, mut old) = stage.connect(&rig, &options);
    disk.submit(0, Request::flush());
    let cdb = old.command_from(&mut disk).cdb;
    assert_eq!(stage.reconnect(&mut disk).command_from(&mut disk).cdb, cdb);
    old.connection.wait_closed(PATIENCE).unwrap();
}

#[test]
fn only_a_passing_condition_has_a_command_sent_again() {
    let rig = Rig::new();
    let (mut disk, mut peer) = Stage::new(&rig).connect(&rig, &InitiatorOptions::new());
    let check = |sense| Response { status: Status::CHECK_CONDITION, sense: Some(sense), ..good(0) };
    let passing = [check(Sense::UNIT_RESET), Response { status: Status::BUSY, ..good(0) }];
    for (last, message) in [
        (check(Sense::READ_ERROR), "medium error: unrecovered read error"),
        (Response { status: Status::RESERVATION_CONFLICT, ..good(0) }, "reservation conflict"),
        (Response { residuals: [0, 1], ..good(0) }, "only part"),
        (Response { code: Some(ResponseCode::INVALID_FIELD), ..good(0) }, "did not understand"),
    ] {
        disk.submit(0, Request::read(0, buffer(&[7; 512])));
        for response in passing.into_iter().chain([last]) {
            let tag = peer.command_from(&mut disk).tag;
            peer.send(&unit_of(Response { tag, ..response }));
        }
        let error = disk.wait().unwrap().result.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_disk_without_fua_is_flushed_after_a_durable_write() {
    let rig = Rig::new();
    let mut stage = Stage::new(&rig);
    stage.disk.fua = false;
    let (mut disk, mut peer) = stage.connect(&rig, &InitiatorOptions::new());
    disk.submit(0, Request::write(0, buffer(&[7; 512])).durable());
    for cdb in
        [Cdb::Write { extent: extent(0, 1), fua: false }, Cdb::SynchronizeCache(extent(0, 0))]
    {
        let seen = peer.command_from(&mut disk);
        assert_eq!(seen.cdb, cdb);
        peer.answer(seen.tag);
    }
    assert_eq!(contents(disk.wait().unwrap().memory), [7; 512]);
}

#[test]
fn credits_that_come_unasked_are_used_and_leaving_is_announced() {
    let rig = Rig::new();
    let stage = Stage { credits: 1, ..Stage::new(&rig) };
    let (mut disk, mut peer) = stage.connect(&rig, &InitiatorOptions::new());
    (0..2).for_each(|id| disk.submit(id, Request::flush()));
    peer.command_from(&mut disk);
    let notice =
        |kind, value: u32| Notice { kind, value: value.into(), tag: 5.into(), reserved: [0; 3] };
    peer.send(notice(Kind::CREDIT_REQUEST, 1).as_bytes());
    assert_eq!(peer.unit_from(&mut disk), notice(Kind::CREDIT_RESPONSE, 0).as_bytes());
    peer.command_from(&mut disk);
    drop(disk);
    assert_eq!(Kind(eventually(|| peer.try_receive())[0]), Kind::INITIATOR_LOGOUT);
}

/// An initiator whose target has kept its only credit.
fn starved(rig: &Rig, patience: Duration) -> (Stage, Initiator, Peer) {
    let stage = Stage { credits: 1, ..Stage::new(rig) };
    let options = with(Timeouts { command: 5 * MOMENT, patience, ..Default::default() });
    let (mut disk, mut peer) = stage.connect(rig, &options);
    disk.submit(0, Request::flush());
    let tag = peer.command_from(&mut disk).tag;
    peer.send(&unit_of(Response { credits: 0, ..good(tag) }));
    disk.wait().unwrap().result.unwrap();
    (stage, disk, peer)
}

#[test]
fn a_target_that_keeps_the_credits_gets_a_new_login() {
    let rig = Rig::new();
    let (stage, mut disk, _old) = starved(&rig, PATIENCE);
    // While nothing waits, nothing is timed.
    eventually(|| (disk.poll().is_none() && disk.deadline().is_none()).then_some(()));
    disk.submit(1, Request::flush());
    assert!(disk.poll().is_none() && disk.deadline().is_some());
    let mut peer = stage.reconnect(&mut disk);
    let tag = peer.command_from(&mut disk).tag;
    peer.answer(tag);
    disk.wait().unwrap().result.unwrap();
}

#[test]
fn a_request_that_gets_no_credit_fails_when_patience_ends() {
    let rig = Rig::new();
    let (_stage, mut disk, _peer) = starved(&rig, Duration::ZERO);
    disk.submit(1, Request::flush());
    let error = eventually(|| disk.poll()).result.unwrap_err().to_string();
    assert!(error.contains("it grants no credits"), "{error}");
}

#[test]
fn requests_outlast_a_restart_but_never_reach_another_disk() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let (address, mut disk) = (target.address(), rig.attach(&target));
    let hasty = with(Timeouts { patience: Duration::ZERO, ..Default::default() });
    let mut hasty = hasty.connect(&rig.near, address).unwrap();
    drop(target);
    disk.submit(1, Request::write(0, buffer(&[7; 512])));
    hasty.submit(2, Request::write(512, buffer(&[8; 512])));
    let done = hasty.wait().unwrap();
    assert!(matches!(done.result, Err(Error::GaveUp(_))) && contents(done.memory) == [8; 512]);

    let other = Ram::new();
    let target = rig.serve_at(address, vec![other.disk(2)]);
    eventually(|| {
        assert!(disk.poll().is_none());
        let error = hasty.run(Request::write(0, buffer(&[8; 512]))).unwrap_err();
        error.to_string().contains("a different disk").then_some(())
    });
    stays_busy(&mut disk);
    drop(target);

    let _target = rig.serve_at(address, vec![ram.disk(1)]);
    disk.wait().unwrap().result.unwrap();
    assert!(other.is_untouched() && ram.state().bytes[..512] == [7; 512]);
    eventually(|| hasty.run(Request::flush()).ok());
}
