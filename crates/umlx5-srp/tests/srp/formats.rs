//! The formats, as others declare and decode them.

use std::fs;
use std::mem::offset_of;
use std::process::Command;

use umlx5_srp::DiskInfo;
use umlx5_srp::iu::{self, Format, Function, Kind, RejectReason, flag, layout::*};
use umlx5_srp::nbd::wire as nbd;
use umlx5_srp::scsi::{self, Cdb, ModeSense, Page, Sense};

use crate::rig::Ram;

/// For each structure, the conditions under which it is the C one.
macro_rules! shapes {
    ($($ours:ty = $theirs:ident { $($field:ident: $member:ident),* })*) => {
        [$(
            format!("sizeof(struct {}) == {}", stringify!($theirs), size_of::<$ours>()),
            $(format!(
                "offsetof(struct {0}, {1}) == {2} && sizeof(((struct {0} *)0)->{1}) == {3}",
                stringify!($theirs),
                stringify!($member),
                offset_of!($ours, $field),
                size_of_val(&<$ours>::default().$field),
            ),)*
        )*]
    };
}

macro_rules! values {
    ($($theirs:expr => $ours:expr,)*) => {
        [$(format!("({}) == {}", stringify!($theirs), $ours),)*]
    };
}

/// Runs `program` with `arguments`, the last of which ends in the name of a file that holds `input`.
fn run_on(input: &[u8], program: &str, arguments: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let line = format!("{arguments}{}", file.path().display());
    let outcome = xtask::job::run(Command::new(program).args(line.split(' '))).unwrap();
    outcome.stdout.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn layouts_and_numbers_are_linuxs() {
    let shapes = shapes! {
        LoginRequest = srp_login_req_rdma {
            tag: tag, formats: req_buf_fmt, flags: req_flags, kind: opcode,
            max_request: req_it_iu_len, initiator: initiator_port_id, target: target_port_id,
            immediate_offset: imm_data_offset
        }
        LoginResponse = srp_login_rsp {
            kind: opcode, credits: req_lim_delta, tag: tag, max_request: max_it_iu_len,
            max_response: max_ti_iu_len, formats: buf_fmt, flags: rsp_flags
        }
        LoginRejection = srp_login_rej { kind: opcode, reason: reason, tag: tag, formats: buf_fmt }
        Notice = srp_i_logout { kind: opcode, tag: tag }
        Notice = srp_t_logout { kind: opcode, value: reason, tag: tag }
        Notice = srp_cred_req { kind: opcode, value: req_lim_delta, tag: tag }
        Notice = srp_cred_rsp { kind: opcode, tag: tag }
        Notice = srp_aer_rsp { kind: opcode, tag: tag }
        Management = srp_tsk_mgmt {
            kind: opcode, tag: tag, lun: lun, function: tsk_mgmt_func, task: task_tag
        }
        CommandHeader = srp_cmd {
            kind: opcode, formats: buf_fmt, out_count: data_out_desc_cnt, in_count: data_in_desc_cnt,
            tag: tag, lun: lun, attribute: task_attr, extra_cdb: add_cdb_len, cdb: cdb
        }
        Descriptor = srp_direct_buf { address: va, key: key, length: len }
        Indirect = srp_indirect_buf { table: table_desc, length: len }
        ResponseHeader = srp_rsp {
            kind: opcode, credits: req_lim_delta, tag: tag, flags: flags, status: status,
            out_residual: data_out_res_cnt, in_residual: data_in_res_cnt,
            sense_length: sense_data_len, response_length: resp_data_len
        }
        nbd::RequestHeader = nbd_request { magic: magic, offset: from, length: len }
        nbd::ReplyHeader = nbd_reply { magic: magic, error: error }
    };
    let values = values! {
        SRP_LOGIN_REQ => Kind::LOGIN_REQUEST.0,
        SRP_TSK_MGMT => Kind::MANAGEMENT.0,
        SRP_CMD => Kind::COMMAND.0,
        SRP_I_LOGOUT => Kind::INITIATOR_LOGOUT.0,
        SRP_CRED_RSP => Kind::CREDIT_RESPONSE.0,
        SRP_AER_RSP => Kind::EVENT_RESPONSE.0,
        SRP_T_LOGOUT => Kind::TARGET_LOGOUT.0,
        SRP_CRED_REQ => Kind::CREDIT_REQUEST.0,
        SRP_AER_REQ => Kind::EVENT_REQUEST.0,
        SRP_LOGIN_RSP => Kind::LOGIN_RESPONSE.0,
        SRP_RSP => Kind::RESPONSE.0,
        SRP_LOGIN_REJ => Kind::LOGIN_REJECTION.0,
        SRP_DATA_DESC_DIRECT => Format::DIRECT.0,
        SRP_DATA_DESC_INDIRECT => Format::INDIRECT.0,
        SRP_DATA_DESC_IMM => Format::IMMEDIATE.0,
        SRP_TSK_ABORT_TASK => Function::ABORT_TASK.0,
        SRP_TSK_ABORT_TASK_SET => Function::ABORT_TASK_SET.0,
        SRP_TSK_CLEAR_TASK_SET => Function::CLEAR_TASK_SET.0,
        SRP_TSK_LUN_RESET => Function::RESET_UNIT.0,
        SRP_LOGIN_REJ_UNABLE_ESTABLISH_CHANNEL => RejectReason::UNSPECIFIED.0,
        SRP_LOGIN_REJ_INSUFFICIENT_RESOURCES => RejectReason::NO_RESOURCES.0,
        SRP_LOGIN_REJ_REQ_IT_IU_LENGTH_TOO_LARGE => RejectReason::REQUESTS_TOO_LONG.0,
        SRP_LOGIN_REJ_UNABLE_ASSOCIATE_CHANNEL => RejectReason::WRONG_TARGET_PORT.0,
        SRP_LOGIN_REJ_UNSUPPORTED_DESCRIPTOR_FMT => RejectReason::UNSUPPORTED_FORMAT.0,
        SRP_LOGIN_REJ_MULTI_CHANNEL_UNSUPPORTED => RejectReason::ONE_CHANNEL_ONLY.0,
        SRP_LOGIN_REJ_CHANNEL_LIMIT_REACHED => RejectReason::TOO_MANY_CHANNELS.0,
        SRP_BUF_FORMAT_DIRECT | SRP_BUF_FORMAT_INDIRECT => flag::DIRECT_AND_INDIRECT,
        SRP_MULTICHAN_MULTI => flag::KEEP_OTHER_CHANNELS,
        SRP_LOGIN_RSP_MULTICHAN_TERMINATED => flag::CHANNELS_ENDED,
        SRP_LOGIN_RSP_MULTICHAN_MAINTAINED => flag::CHANNELS_KEPT,
        SRP_IMMED_REQUESTED & SRP_LOGIN_RSP_IMMED_SUPP => flag::IMMEDIATE_DATA,
        SRP_RSP_FLAG_RSPVALID => flag::RESPONSE_VALID,
        SRP_RSP_FLAG_SNSVALID => flag::SENSE_VALID,
        SRP_RSP_FLAG_DOOVER => flag::DATA_OUT_OVER,
        SRP_RSP_FLAG_DOUNDER => flag::DATA_OUT_UNDER,
        SRP_RSP_FLAG_DIOVER => flag::DATA_IN_OVER,
        SRP_RSP_FLAG_DIUNDER => flag::DATA_IN_UNDER,
        NBD_REQUEST_MAGIC => nbd::REQUEST_MAGIC,
        NBD_REPLY_MAGIC => nbd::REPLY_MAGIC,
    };
    let trees =
        fs::read_dir("/usr/src").unwrap().map(|it| it.unwrap().path().join("include/scsi/srp.h"));
    let header = trees.filter(|header| header.exists()).max();
    let header =
        fs::read_to_string(header.expect("Linux's headers; `cargo xtask test` installs them"));
    let mut source = "#include <stddef.h>\n#include <linux/nbd.h>\n\
        typedef __u8 u8; typedef __u32 u32; typedef __u64 u64; struct scsi_lun { u8 bytes[8]; };\n\
        #define __packed __attribute__((packed))\n#define __aligned(n) __attribute__((aligned(n)))\n"
        .to_owned();
    source += &header.unwrap().replace("#include", "//");
    source
        .extend(shapes.iter().chain(&values).map(|it| format!("_Static_assert({it}, {it:?});\n")));
    run_on(source.as_bytes(), "cc", "-fsyntax-only -x c ");
}

#[track_caller]
fn says(report: &str, phrases: &[&str]) {
    phrases.iter().for_each(|phrase| assert!(report.contains(phrase), "no {phrase:?} in {report}"));
}

#[test]
fn sg3_utils_reads_the_disks_description_as_it_is_meant() {
    let disk = Ram::new().disk(0xabc).info().clone();
    let inquiry = run_on(&DiskInfo::inquiry(Some(&disk)), "sg_inq", "--descriptors --raw --inhex=");
    says(
        &inquiry,
        &["[SPC-4]", "CmdQue=1", "type: disk", "identification: umlx5", "SRP (no", "SBC-3 (no"],
    );
    for (page, phrases) in [
        (
            Page::SUPPORTED,
            &["Unit serial number", "Block limits", "Logical block provisioning"][..],
        ),
        (Page::SERIAL_NUMBER, &["number: 3000000000000abc"]),
        (Page::IDENTIFICATION, &["Addressed logical unit", "NAA", "0x3000000000000abc"]),
        (
            Page::BLOCK_LIMITS,
            &["Maximum transfer length: 2048", "unmap LBA count: 524288", "same length: 0x80000"],
        ),
        (Page::PROVISIONING, &["(LBPU): 1", "(LBPWS): 1", "(LBPWS10): 1", "(LBPRZ): 1", "type: 2"]),
    ] {
        says(&run_on(&disk.page(page).unwrap(), "sg_vpd", "--raw --inhex="), phrases);
    }
}

#[test]
fn sg3_utils_names_each_sense_code_as_we_do() {
    use Sense as S;
    let illegal =
        [S::INVALID_UNIT_FIELD, S::PARAMETER_LENGTH, S::INVALID_OPERATION, S::OUT_OF_RANGE];
    let fields = [S::INVALID_FIELD, S::NO_SUCH_UNIT, S::INVALID_PARAMETER, S::CANNOT_SAVE];
    let states = [S::INVALID_MESSAGE, S::POWER_ON, S::UNIT_RESET, S::BECOMING_READY];
    let media = [S::WRITE_ERROR, S::READ_ERROR, S::WRITE_PROTECTED, S::NO_SPACE];
    for sense in [illegal, fields, states, media].concat() {
        for bytes in [&sense.to_fixed()[..], &sense.to_descriptor()] {
            let (report, ours) = (run_on(bytes, "sg_decode_sense", "--binary="), sense.to_string());
            says(&report.to_lowercase(), &Vec::from_iter(ours.to_lowercase().split(": ")));
            assert_eq!(Sense::decode(bytes), Some(sense));
        }
    }
}

#[test]
fn mode_data_is_where_linuxs_disk_driver_looks() {
    let disk = Ram::new().disk(1).info().clone();
    let short = disk.modes(ModeSense { descriptor: 8, page: 8, ..Default::default() }).unwrap();
    assert_eq!(
        (&short[..15], short.len()),
        (&[31, 0, 0x10, 8, 0, 0, 0x20, 0, 0, 0, 2, 0, 8, 18, 4][..], 32)
    );
    let long = disk.modes(ModeSense { long: true, descriptor: 16, ..DiskInfo::MODES }).unwrap();
    assert_eq!((&long[..8], long.len()), (&[0, 54, 0, 0x10, 1, 0, 0, 16][..], 56));
    assert_eq!((&long[14..27], long[44]), (&[0x20, 0, 0, 0, 0, 0, 0, 0, 2, 0, 8, 18, 4][..], 0x0a));
}

#[test]
fn decoders_take_any_bytes_and_what_they_accept_encodes_to_the_same() {
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), [0; 2]);
    let offer = nbd::Offer { size: 512, flags: 1, preferred: 512 };
    for _ in 0..30_000 {
        // Small numbers get furthest into a format.
        let mut byte = |_| [0, 0, 0, random.u8(..4), random.u8(..)][random.usize(..5)];
        let mut bytes = Vec::from_iter((0..160).map(&mut byte));
        bytes[0] = [0x02, 0xc1, 0x72, random.u8(..)][random.usize(..4)];
        if let Ok(cdb) = Cdb::decode(bytes.first_chunk().unwrap()) {
            assert_eq!(Cdb::decode(&cdb.encode()), Ok(cdb));
            accepted[0] += 1;
        }
        bytes.truncate(random.usize(..=160));
        if let Some(iu::Reply::Response(response)) = iu::Reply::decode(&bytes) {
            let unit = crate::peers::unit_of(response);
            assert_eq!(iu::Reply::decode(&unit), Some(iu::Reply::Response(response)));
            accepted[1] += 1;
        }
        let _ = (
            iu::Request::decode(&bytes, Some(68)),
            scsi::decode_unmap(&bytes),
            scsi::decode_luns(&bytes),
        );
        let mut disk = DiskInfo::default();
        disk.learn_inquiry(&bytes);
        DiskInfo::PAGES.into_iter().for_each(|page| disk.learn_page(page, &bytes));
        assert!(
            [disk.vendor, disk.serial].concat().bytes().all(|byte| matches!(byte, b' '..=b'~'))
        );
        let option = [b"IHAVEOPT", bytes.get(1..).unwrap_or_default()].concat();
        let taken = offer.negotiate(nbd::Stage::Options { pads: true }, &option, &mut Vec::new());
        assert!(taken.is_none_or(|(length, _)| length <= option.len()));
    }
    assert!(accepted.iter().all(|&count| count > 100), "{accepted:?}");
}
