//! What the target makes of commands and their descriptors.

use umlx5_srp::iu::layout::{CommandHeader, Descriptor, Indirect};
use umlx5_srp::iu::{Attribute, encode_command};
use umlx5_srp::scsi::{Cdb, ModeSense, Page, Sense, Status, encode_unmap, lun_address};
use zerocopy::IntoBytes;

use crate::peers::*;
use crate::rig::*;

fn read(start: u64, blocks: u64) -> CommandHeader {
    header(1, Cdb::Read { extent: extent(start, blocks), fua: false })
}

fn write(start: u64, blocks: u64) -> CommandHeader {
    header(2, Cdb::Write { extent: extent(start, blocks), fua: false })
}

fn raw(bytes: &[u8]) -> CommandHeader {
    let mut command = header(3, Cdb::TestUnitReady);
    command.cdb[..bytes.len()].copy_from_slice(bytes);
    command
}

#[test]
fn every_size_of_cdb_reaches_the_same_blocks() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let mut peer = Peer::log_in(&rig, &target, 1);
    let forms: [&[u8]; 4] = [
        &[0x08, 0, 1, 2, 3],
        &[0x28, 0, 0, 0, 1, 2, 0, 0, 3],
        &[0xa8, 0, 0, 0, 1, 2, 0, 0, 0, 3],
        &[0x88, 0, 0, 0, 0, 0, 0, 0, 1, 2, 0, 0, 0, 3],
    ];
    for (form, seed) in forms.into_iter().zip(1..) {
        let (mut writing, data) = (raw(form), pattern(1536, seed));
        writing.cdb[0] += 2;
        assert_eq!(peer.command(writing, &data).0.status, Status::GOOD);
        assert_eq!(ram.state().bytes[0x102 * 512..][..1536], data);
        assert_eq!(peer.command(raw(form), &[0; 1536]).1, data);
    }
    assert_eq!(peer.command(raw(&[0x08]), &[0; 256 * 512]).0.residuals, [0, 0]);
    assert_eq!(peer.command(raw(&[0x25]), &[0; 8]).1, [0, 0, 0x1f, 0xff, 0, 0, 2, 0]);

    let block = pattern(512, 9);
    peer.command(raw(&[0x41, 0x08, 0, 0, 0, 4, 0, 0x08, 0x01]), &block);
    assert!(ram.state().bytes[2048..][..2049 * 512] == block.repeat(2049));
    assert!(ram.state().bytes[2053 * 512..] == pattern(SIZE, 0)[2053 * 512..]);
}

#[test]
fn a_bad_command_gets_its_sense_code_and_changes_nothing() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let mut peer = Peer::log_in(&rig, &target, 1);
    let modes = |control, page| {
        header(
            1,
            Cdb::ModeSense { asked: ModeSense { control, page, ..Default::default() }, room: 99 },
        )
    };
    let same =
        |start, blocks| header(1, Cdb::WriteSame { extent: extent(start, blocks), unmap: true });
    for (command, sense) in [
        (write(BLOCKS - 1, 2), Sense::OUT_OF_RANGE),
        (write(u64::MAX, 2), Sense::OUT_OF_RANGE),
        (read(BLOCKS + 1, 0), Sense::OUT_OF_RANGE),
        (same(1, BLOCKS), Sense::OUT_OF_RANGE),
        (header(1, Cdb::SynchronizeCache(extent(BLOCKS, 1))), Sense::OUT_OF_RANGE),
        (same(0, 0), Sense::INVALID_FIELD),
        (read(0, 2049), Sense::INVALID_FIELD),
        (raw(&[0x28, 0x20]), Sense::INVALID_FIELD),
        (raw(&[0x12, 0, 0x80]), Sense::INVALID_FIELD),
        (header(1, Cdb::Inquiry { page: Some(Page(0x89)), room: 9 }), Sense::INVALID_FIELD),
        (modes(0, 0x1c), Sense::INVALID_FIELD),
        (modes(3, 0x08), Sense::CANNOT_SAVE),
        (raw(&[0x04]), Sense::INVALID_OPERATION),
        (CommandHeader { lun: lun_address(1), ..write(0, 1) }, Sense::NO_SUCH_UNIT),
        (CommandHeader { lun: [0, 0, 0, 1, 0, 0, 0, 0], ..write(0, 1) }, Sense::NO_SUCH_UNIT),
        (CommandHeader { attribute: Attribute(4), ..write(0, 1) }, Sense::INVALID_MESSAGE),
    ] {
        let (response, data) = peer.command(command, &[7; 1024]);
        assert_eq!((response.status, response.sense), (Status::CHECK_CONDITION, Some(sense)));
        assert_eq!((response.residuals.iter().sum(), data), (1024_i64, vec![7; 1024]));
    }

    let mut two = [&encode_unmap(extent(0, 8))[..], &encode_unmap(extent(BLOCKS, 1))[8..]].concat();
    two[3] = 32;
    for (list, sense) in [(&two[..], Sense::OUT_OF_RANGE), (&two[..39], Sense::PARAMETER_LENGTH)] {
        let unmap = header(1, Cdb::Unmap { length: list.len() });
        assert_eq!(peer.command(unmap, list).0.sense, Some(sense));
    }
    assert!(ram.is_untouched());
}

#[test]
fn residuals_say_how_a_buffer_differs_from_its_data() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let (mut peer, disk) = (Peer::log_in(&rig, &target, 1), pattern(SIZE, 0));
    let (response, data) = peer.command(read(0, 1), &[7; 600]);
    assert_eq!((response.residuals, data), ([0, 88], [&disk[..512], &[7; 88]].concat()));
    let (response, data) = peer.command(read(0, 1), &[7; 500]);
    assert_eq!((response.residuals, &data[..]), ([0, -12], &disk[..500]));
    let (response, data) = peer.command(header(1, Cdb::Inquiry { page: None, room: 5 }), &[7; 6]);
    assert_eq!((response.residuals, data), ([0, 1], vec![0, 0, 6, 0x12, 91, 7]));

    let short = peer.command(write(0, 2), &[7; 1000]).0;
    assert_eq!((short.residuals, short.sense), ([-24, 0], Some(Sense::INVALID_UNIT_FIELD)));
    assert!(ram.is_untouched());
    assert_eq!(peer.command(write(0, 1), &[7; 600]).0.residuals, [88, 0]);
    assert_eq!(ram.state().bytes[..600], [&[7; 512], &disk[512..600]].concat());
}

#[test]
fn data_follows_a_table_wherever_that_is() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let mut peer = Peer::log_in(&rig, &target, 1);
    // All of the table is in the command, or some of it, or none.
    for (room, seed) in [(8260, 1), (100, 2), (68, 3)] {
        let data = pattern(2048, seed);
        let swapped = [&data[1500..], &data[..1500]].concat();
        for (command, bytes, out) in
            [(write(1, 4), &data[..], true), (read(1, 4), &[0; 2048], false)]
        {
            let region = peer.expose(bytes);
            let pieces =
                [1500..2048, 9..9, 0..1, 1..1500].map(|range| region.remote().slice(range));
            let (table, mut unit) =
                (peer.expose(pieces.map(Descriptor::from).as_bytes()), Vec::new());
            encode_command(&mut unit, command, out, &pieces, Some(table.remote()), room);
            peer.send(&unit);
            assert_eq!(peer.response(), good(command.tag.get()));
            assert_eq!(ram.state().bytes[512..2560], swapped);
            assert_eq!(region.deregister().unwrap()[..], data);
        }
    }
}

#[test]
fn a_table_that_does_not_add_up_is_refused() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let mut peer = Peer::log_in(&rig, &target, 1);
    let region = peer.expose(&[7; 512]);
    let piece = Descriptor::from(region.remote());
    let table = peer.expose(piece.as_bytes());
    for (out_count, size, length) in
        [(1, 16, 1024), (0, 16, 1024), (0, 15, 512), (1, 0, 512), (0, 1 << 30, 512)]
    {
        let table = Descriptor { length: size.into(), ..table.remote().into() };
        let command = CommandHeader { formats: 0x20, out_count, ..write(0, 1) };
        let indirect = Indirect { table, length: length.into() };
        peer.send(&[command.as_bytes(), indirect.as_bytes(), piece.as_bytes()].concat());
        assert_eq!(peer.response().sense, Some(Sense::INVALID_UNIT_FIELD));
    }
    assert!(ram.is_untouched());
}

#[test]
fn immediate_data_is_taken_from_the_agreed_offset() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let (mut peer, data) = (Peer::log_in(&rig, &target, 1), pattern(8192, 1));
    let command = CommandHeader { formats: 0x30, ..write(2, 16) };
    peer.send(&[command.as_bytes(), &[0, 0, 0x20, 0], &[0xee; 16], &data].concat());
    assert_eq!(peer.response(), good(2));
    assert_eq!(ram.state().bytes[1024..][..8192], data);
}

#[test]
fn a_unit_attention_waits_for_a_command_that_may_report_it() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let mut peer = Peer::try_log_in(&rig, &target, linux_login(1)).unwrap().0;
    let inquiry = header(1, Cdb::Inquiry { page: None, room: 1 });
    assert_eq!(peer.command(inquiry, &[9]).1, [0]);
    assert_eq!(peer.command(CommandHeader { lun: lun_address(1), ..inquiry }, &[9]).1, [0x7f]);
    let luns = peer.command(header(1, Cdb::ReportLuns { select: 0, room: 16 }), &[9; 16]).1;
    assert_eq!(luns, [&[0, 0, 0, 8], &[0; 12][..]].concat());
    assert_eq!(peer.command(write(0, 1), &[7; 512]).0.sense, Some(Sense::POWER_ON));
    assert!(ram.is_untouched());

    let mut peer = Peer::try_log_in(&rig, &target, linux_login(2)).unwrap().0;
    for sense in [Sense::POWER_ON, Sense::NONE] {
        let ask = header(1, Cdb::RequestSense { descriptor_format: false, room: 18 });
        assert_eq!(peer.command(ask, &[9; 18]).1, sense.to_fixed());
    }
}

#[test]
fn an_ordered_command_runs_alone_and_in_its_turn() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let mut peer = Peer::log_in(&rig, &target, 1);
    ram.state().to_stall = 1;
    peer.start(header(1, Cdb::SynchronizeCache(extent(0, 0))), None);
    for (tag, attribute) in
        [(2, Attribute::ORDERED), (3, Attribute::SIMPLE), (4, Attribute::HEAD_OF_QUEUE)]
    {
        peer.start(CommandHeader { attribute, ..header(tag, Cdb::TestUnitReady) }, None);
    }
    assert_eq!(peer.response().tag, 4);
    peer.stays_quiet();
    ram.release();
    assert_eq!([(); 3].map(|()| peer.response().tag), [1, 2, 3]);
}
