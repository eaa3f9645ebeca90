//! Work requests on connected queue pairs of each transport: a step is a send or a receive WQE.

use umlx5_hw::mkey::{Klm, REPEAT_BLOCK_OP, RepeatBlock, RepeatEntry, Rights};
use umlx5_hw::srq::NextSegment;
use umlx5_hw::wqe::*;
use umlx5_hw::{Mkey, Qpn};
use zerocopy::FromBytes;

use crate::arena::confine_table;
use crate::card::*;
use crate::script::{bytes, number, resolve, step, steps};
use crate::{Rig, Tally};

/// The rest of a step's kind picks the queue pair.
pub(crate) const RECEIVE: u8 = 0x80;

pub(crate) fn queue_pair(kind: u8) -> u8 {
    (kind & 0xf).clamp(RELIABLE, PRIVILEGED)
}

pub(crate) fn run(rig: &Rig, input: &[u8]) -> Tally {
    let (bare, mut has_moved_pages) = (Bare::furnished(&rig.infiniband, &rig.arena, None), false);
    // A copy of zeros to the wrong place would not show.
    rig.arena.at(OPEN).write(0, &[0x5a_u8; REGION]);
    for (kind, bytes) in steps(input) {
        let (qp, mut wqe) = (queue_pair(kind), resolve(bytes, &bare.results));
        if kind & RECEIVE != 0 {
            bare.receive(qp, &wqe);
        } else {
            has_moved_pages |= qp == PRIVILEGED && confine_umr(&mut wqe).is_some();
            bare.post(qp, wqe);
        }
    }
    let tally = bare.close();
    if !has_moved_pages {
        assert_in_bounds(&rig.arena);
    }
    tally
}

/// If `wqe` is a UMR, makes it carry its table, and confines that.
fn confine_umr(wqe: &mut Vec<u8>) -> Option<()> {
    const TABLE: usize = 2 * BLOCK;
    wqe.resize(wqe.len().max(TABLE).next_multiple_of(SEGMENT), 0);
    let (control, rest) = ControlSegment::mut_from_prefix(wqe).ok()?;
    (control.opcode() == Opcode::UMR).then_some(())?;
    let (umr, _) = UmrSegment::mut_from_prefix(rest).ok()?;
    *umr = umr.with_flags(umr.flags() | UmrFlags::INLINE);
    confine_table(&mut wqe[TABLE..]);
    Some(())
}

fn wqe(opcode: Opcode, immediate: Mkey, body: &[u8]) -> Vec<u8> {
    let control = ControlSegment::new().with_opcode(opcode).with_flags(SendFlags::SIGNALLED);
    bytes![
        control.with_segments(1 + body.len().div_ceil(SEGMENT)).with_immediate(immediate.0),
        body
    ]
}

fn data(length: usize) -> DataSegment {
    DataSegment::new().with_key(key(OPEN_KEY)).with_address(OPEN).with_length(length)
}

/// A request whose other end, if it has one, is the second half of the open key's memory.
pub(crate) fn request(opcode: Opcode, length: usize) -> Vec<u8> {
    let remote = RemoteSegment::new().with_key(key(OPEN_KEY)).with_address(OPEN + REGION / 2);
    let body = match opcode {
        _ if opcode.is_atomic() => {
            bytes![remote, AtomicSegment::new().with_swap_or_add(1), data(8)]
        }
        _ if opcode.has_remote_segment() => bytes![remote, data(length)],
        _ => bytes![data(length)],
    };
    wqe(opcode, key(FREE_LIST_KEY), &body)
}

pub(crate) fn receive(qp: u8) -> Vec<u8> {
    let wqe = match qp {
        SHARING => bytes![NextSegment::new(), data(REGION)],
        _ => bytes![data(100), data(REGION)],
    };
    step(RECEIVE | qp, &wqe[..])
}

/// Loads `table` into the free key `object`, and then writes through that.
fn load_and_use(qp: u8, object: u8, table: &[u8]) -> Vec<u8> {
    let mask = UmrMask::LENGTH | UmrMask::START | UmrMask::FREE | UmrMask::of_rights(Rights::all());
    let umr =
        UmrSegment::new().with_flags(UmrFlags::INLINE | UmrFlags::EXPECT_FREE).with_mask(mask);
    let body = bytes![
        umr.with_table_octowords(table.len() / SEGMENT),
        key_context(0, Rights::all()),
        table
    ];
    let write = bytes![RemoteSegment::new().with_key(key(object)), data(700)];
    let wqes = [wqe(Opcode::UMR, key(object), &body), wqe(Opcode::WRITE, Mkey(0), &write)];
    wqes.map(|wqe| step(qp, &wqe[..])).concat()
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let post = |qp, wqe: Vec<u8>| step(qp, &wqe[..]);
    let both = |from, to, opcode| [receive(to), post(from, request(opcode, 700))].concat();
    let inline = bytes![(1_u32 << 31 | 12).to_be_bytes(), [7_u8; 12]];
    let address = AddressVector::new().with_qkey(QKEY).with_qpn(Qpn(number(DATAGRAM)));
    let address = address.with_extended(true).with_remote_lid(umlx5_nic::model::lid(0));
    let piece = Klm::new().with_key(key(OPEN_KEY)).with_address(OPEN).with_length(REGION / 4);
    let block = RepeatBlock::new().with_op(REPEAT_BLOCK_OP).with_entries(3).with_repeats(32);
    let entry = RepeatEntry::new().with_key(key(OPEN_KEY)).with_address(OPEN).with_stride(256);
    let read =
        bytes![RemoteSegment::new().with_key(key(READ_ONLY_KEY)).with_address(READ_ONLY), data(8)];

    let mut seeds = vec![
        post(RELIABLE, wqe(Opcode::READ, Mkey(0), &read)),
        [receive(RELIABLE), post(SHARING, wqe(Opcode::SEND, Mkey(0), &inline))].concat(),
        [receive(DATAGRAM), post(DATAGRAM, wqe(Opcode::SEND, Mkey(0), &bytes![address, data(64)]))]
            .concat(),
        both(UNRELIABLE, UNRELIABLE, Opcode::SEND),
        both(UNRELIABLE, UNRELIABLE, Opcode::WRITE_IMMEDIATE),
        [
            load_and_use(RELIABLE, FREE_LIST_KEY, &bytes![[piece; 4]]),
            both(RELIABLE, SHARING, Opcode::SEND_INVALIDATE),
        ]
        .concat(),
        load_and_use(
            RELIABLE,
            FREE_LIST_KEY,
            &bytes![block.with_length(600), [entry.with_length(200); 3]],
        ),
        load_and_use(PRIVILEGED, FREE_PAGE_KEY, &pages(OPEN, 8)),
    ];
    seeds.extend(OPCODES.map(|opcode| both(RELIABLE, SHARING, opcode)));
    seeds
}

pub(crate) const OPCODES: [Opcode; 7] = [
    Opcode::SEND,
    Opcode::SEND_IMMEDIATE,
    Opcode::WRITE,
    Opcode::WRITE_IMMEDIATE,
    Opcode::READ,
    Opcode::COMPARE_SWAP,
    Opcode::FETCH_ADD,
];
