//! Logins, and the end of a channel.

use std::thread;

use umlx5_srp::TargetOptions;
use umlx5_srp::iu::layout::{CommandHeader, LoginRequest, Notice};
use umlx5_srp::iu::{Kind, LogoutReason, RejectReason, Reply, port_id};
use umlx5_srp::scsi::Cdb;
use zerocopy::IntoBytes;

use crate::peers::*;
use crate::rig::*;

#[test]
fn linuxs_login_gets_what_it_checks_for() {
    let rig = Rig::new();
    let (target, _) = rig.serve_ram();
    let login = LoginRequest { tag: 9.into(), target: port_id(target.guid()), ..linux_login(1) };
    let (mut first, response) = Peer::try_log_in(&rig, &target, login).unwrap();
    assert_eq!(
        (response.kind, response.tag.get(), response.flags),
        (Kind::LOGIN_RESPONSE, 9, 0x80)
    );
    assert_eq!(
        (response.credits.get(), response.max_request.get(), response.formats.get()),
        (128, 8260, 6)
    );

    let (mut second, response) =
        Peer::try_log_in(&rig, &target, LoginRequest { flags: 1, ..login }).unwrap();
    assert_eq!(response.flags, 2, "the other channel is kept, and there is no immediate data");
    assert!(first.sense_of(Cdb::TestUnitReady).is_some());
    assert_eq!(second.sense_of(Cdb::TestUnitReady), None, "an initiator is told only once");

    assert_eq!(Peer::try_log_in(&rig, &target, login).unwrap().1.flags, 0x81);
    for mut old in [first, second] {
        assert_eq!(old.reply(), Reply::Logout(LogoutReason::REPLACED_BY_LOGIN));
    }
    let line = "id_ext=3000000000000001,ioc_guid=3000000000000001,dest=[::1]:7";
    assert_eq!(target.add_target_line("[::1]:7".parse().unwrap()), line);
}

#[test]
fn each_bad_login_has_its_reason() {
    let rig = Rig::new();
    let ((target, _), good) = (rig.serve_ram(), LoginRequest { tag: 5.into(), ..linux_login(1) });
    let mut bystander = Peer::log_in(&rig, &target, 1);
    for (login, reason) in [
        (LoginRequest { kind: Kind::COMMAND, ..good }, RejectReason::UNSPECIFIED),
        (LoginRequest { flags: 2, ..good }, RejectReason::UNSPECIFIED),
        (LoginRequest { max_request: 63.into(), ..good }, RejectReason::UNSPECIFIED),
        (LoginRequest { max_request: u32::MAX.into(), ..good }, RejectReason::REQUESTS_TOO_LONG),
        (LoginRequest { target: port_id(2), ..good }, RejectReason::WRONG_TARGET_PORT),
        (LoginRequest { formats: 0xe.into(), ..good }, RejectReason::UNSUPPORTED_FORMAT),
    ] {
        assert_eq!(Peer::try_log_in(&rig, &target, login).err(), Some(reason));
    }
    assert_eq!(bystander.sense_of(Cdb::TestUnitReady), None);
}

#[test]
fn only_allowed_addresses_and_loopback_are_admitted() {
    let admits = |options: &TargetOptions, address: &str| options.admits(address.parse().unwrap());
    let some = TargetOptions::new().allow(["192.0.2.0/25".parse().unwrap()]);
    let some = some.allow(["2001:db8::/64".parse().unwrap()]);
    for address in ["192.0.2.127", "::ffff:192.0.2.1", "2001:db8::9"] {
        assert!(admits(&some, address) && !admits(&TargetOptions::new(), address));
    }
    for address in ["192.0.2.128", "2001:db8:0:1::", "0.0.0.0"] {
        assert!(!admits(&some, address));
    }
    assert!(["127.0.0.2", "::1", "::ffff:127.0.0.1"].iter().all(|address| admits(&some, address)));
}

#[test]
fn a_malformed_unit_ends_only_its_own_channel() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let mut bystander = Peer::log_in(&rig, &target, 2);
    let write = header(1, Cdb::Write { extent: extent(0, 1), fua: false });
    let with =
        |formats, rest: &[u8]| [CommandHeader { formats, ..write }.as_bytes(), rest].concat();
    let notice = |kind| Notice { kind, ..Notice::default() }.as_bytes().to_vec();
    for (unit, reason) in [
        (vec![2], LogoutReason::INVALID_LENGTH),
        (notice(Kind::MANAGEMENT), LogoutReason::INVALID_LENGTH),
        (with(0x10, &[0; 15]), LogoutReason::INVALID_LENGTH),
        (with(0x30, &[0, 0, 2, 0]), LogoutReason::INVALID_LENGTH),
        (with(0x40, &[0; 16]), LogoutReason::DATA_OUT_FORMAT),
        (with(0x03, &[0; 16]), LogoutReason::DATA_IN_FORMAT),
        (notice(Kind::RESPONSE), LogoutReason::INVALID_TYPE),
        (notice(Kind::CREDIT_RESPONSE), LogoutReason::UNASKED_RESPONSE),
    ] {
        let mut peer = Peer::log_in(&rig, &target, 1);
        peer.send(&unit);
        assert_eq!(peer.reply(), Reply::Logout(reason));
        peer.connection.wait_closed(PATIENCE).unwrap();
    }

    let login = LoginRequest { flags: 0, ..linux_login(1) };
    let mut peer = Peer::try_log_in(&rig, &target, login).unwrap().0;
    peer.send(&with(0x30, &[&[0, 0, 2, 0], &[0; 528][..]].concat()));
    assert_eq!(peer.reply(), Reply::Logout(LogoutReason::DATA_OUT_FORMAT), "it was not agreed");

    let mut peer = Peer::log_in(&rig, &target, 1);
    peer.start(write, Some(umlx5::Remote { address: 0, key: 0x1234, length: 512 }));
    peer.connection.wait_closed(PATIENCE).unwrap();
    assert!(bystander.sense_of(Cdb::TestUnitReady).is_none() && ram.is_untouched());
}

#[test]
fn an_initiator_that_overdraws_its_credits_is_logged_out() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let mut peer = Peer::log_in(&rig, &target, 1);
    let flush = |tag| header(tag, Cdb::SynchronizeCache(extent(0, 0)));
    ram.state().to_stall = 1;
    (0..128).for_each(|tag| peer.start(flush(tag), None));
    peer.stays_quiet();
    peer.start(flush(128), None);
    assert_eq!(peer.reply(), Reply::Logout(LogoutReason::UNSPECIFIED));
    ram.release();
}

#[test]
fn a_login_waits_for_the_writes_of_the_channel_before_it() {
    // The channel's own thread does a plain write, and a worker one with FUA.
    for (fua, hangs_up) in [(false, false), (true, false), (false, true), (true, true)] {
        let rig = Rig::new();
        let (target, ram) = rig.serve_ram();
        let mut old = Peer::log_in(&rig, &target, 1);
        let (write, stale) =
            (header(1, Cdb::Write { extent: extent(0, 1), fua }), old.expose(&[1; 512]));
        ram.state().to_stall = 1;
        old.start(write, Some(stale.remote()));
        ram.await_stall();
        if hangs_up {
            old.connection.disconnect();
        }
        thread::scope(|scope| {
            let retry = scope.spawn(|| Peer::log_in(&rig, &target, 1).command(write, &[2; 512]).0);
            Peer::log_in(&rig, &target, 2);
            thread::sleep(MOMENT);
            assert!(!retry.is_finished());
            ram.release();
            assert_eq!(retry.join().unwrap().sense, None);
        });
        drop(target);
        assert_eq!(ram.state().bytes[..512], [2; 512]);
    }
}
