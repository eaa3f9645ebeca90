//! Firmware commands, and the queues that they make: a step is a command, a store or a doorbell.

#![allow(unsafe_code)]

use umlx5_hw::command::*;
use umlx5_hw::mkey::{AccessMode, Klm, MTT_READ, MTT_WRITE, Rights};
use umlx5_hw::qp::SEND_RECORD;
use umlx5_hw::srq::PoolContext;
use umlx5_hw::user::{CreateUmemIn, MAILBOX, Spot, SpotField};
use umlx5_hw::wqe::Opcode;
use umlx5_hw::{Cqn, Hca, Pdn, Qpn};
use zerocopy::FromBytes;

use crate::arena::{WINDOW, confine, confine_table};
use crate::card::*;
use crate::script::{bytes, number, resolve, step, steps};
use crate::{Rig, Tally, wqes};

const STORE: u8 = 0;
const DOORBELL: u8 = 1;
/// Any other kind is a command, and gives the room for its answer in units of this.
const ROOM: usize = 8;
pub(crate) const COMMAND: u8 = 0xff;

pub(crate) fn run(rig: &Rig, input: &[u8]) -> Tally {
    let (mut bare, mut tally) = (Bare::open(&rig.infiniband, &rig.arena), Tally::default());
    for (kind, bytes) in steps(input) {
        let mut bytes = resolve(bytes, &bare.results);
        match (kind, u32::read_from_prefix(&bytes)) {
            (STORE, Ok((offset, bytes))) => {
                rig.arena.at(confine(offset as usize | WINDOW)).write(0, bytes)
            }
            (DOORBELL, Ok((qpn, _))) => {
                bare.card.ring_doorbell(Qpn(u32::from_be(qpn)));
                bare.turn();
            }
            _ => {
                confine_mailbox(&mut bytes);
                // SAFETY: its addresses have just been confined.
                let outcome =
                    unsafe { bare.execute(&bytes, usize::from(kind - kind.min(2)) * ROOM) };
                tally.note(outcome.is_ok());
            }
        }
    }
    tally
}

/// Lets `edit` have the fixed part of a mailbox, and confines the pages that follow if it says so.
fn with<T: umlx5_hw::layout::Layout>(mailbox: &mut [u8], edit: impl FnOnce(&mut T) -> bool) {
    if let Ok((request, pages)) = T::mut_from_prefix(mailbox)
        && edit(request)
    {
        confine_table(pages);
    }
}

fn confine_mailbox(mailbox: &mut [u8]) {
    let Ok((head, _)) = ObjectIn::read_from_prefix(mailbox) else { return };
    // In user memory, the place of a record is an offset that the card checks.
    let placing = |field: SpotField| match mailbox.get(..MAILBOX).and_then(|all| field.read(all)) {
        Some(_) => std::convert::identity,
        None => confine,
    };
    let (cq_record, qp_record) = (placing(SpotField::CQ_RECORD), placing(SpotField::QP_RECORD));
    match head.command() {
        Command::CREATE_MKEY => with(mailbox, |request: &mut CreateMkeyIn| {
            let key = request.context();
            if key.access_mode() == AccessMode::PA {
                let key = key.with_start(confine(key.start() | WINDOW)).with_length64(false);
                *request = request.with_context(key.with_length(key.length() % WINDOW));
            }
            key.access_mode() == AccessMode::MTT
        }),
        Command::CREATE_CQ => with(mailbox, |request: &mut CreateCqIn| {
            let cq = request.context();
            *request = request.with_context(cq.with_record_address(cq_record(cq.record_address())));
            true
        }),
        Command::CREATE_QP => with(mailbox, |request: &mut QpIn| {
            // Its UMRs could name any page. `wqes` has such a queue pair, and confines those.
            let qp = request.context().with_fast_registration(false);
            *request = request.with_context(qp.with_record_address(qp_record(qp.record_address())));
            true
        }),
        Command::CREATE_SRQ | Command::CREATE_XRC_SRQ => with(mailbox, |request: &mut SrqBox| {
            let srq = request.context();
            *request = request.with_context(srq.with_record_address(confine(srq.record_address())));
            true
        }),
        Command::MODIFY_CQ => with(mailbox, |_: &mut ModifyCqIn| true),
        Command::CREATE_UMEM => with(mailbox, |_: &mut CreateUmemIn| true),
        _ => {}
    }
}

fn store(address: usize, bytes: &[u8]) -> Vec<u8> {
    step(STORE, &bytes![(address % WINDOW).to_le_bytes()[..4], bytes][..])
}

/// Mailboxes that make a key and queues in the user memory `umem`.
pub(crate) fn in_user_memory(umem: u32, pd: u32, page: u32) -> [Vec<u8>; 3] {
    let place = |mut mailbox: Vec<u8>, fields: &[SpotField]| {
        let spots = (0..).map(|page| Spot { umem, offset: page * umlx5_hw::PAGE_SIZE });
        fields.iter().zip(spots).for_each(|(field, spot)| field.write(&mut mailbox, spot));
        mailbox
    };
    let key = create_key(key_context(0, Rights::LOCAL_READ).with_pd(Pdn(pd)), &[]);
    let cq = CreateCqIn::new().with_command(Command::CREATE_CQ);
    let pool = PoolContext::new().with_state(PoolContext::READY).with_pd(Pdn(pd));
    let pool = PoolBox::new().with_context(pool.with_log_stride(5).with_log_size(4));
    [
        place(key, &[SpotField::KEY]),
        place(
            bytes![cq.with_context(cq_context().with_uar_page(page))],
            &[SpotField::CQ_RING, SpotField::CQ_RECORD],
        ),
        place(
            bytes![pool.with_command(Command::CREATE_RMP)],
            &[SpotField::POOL_RING, SpotField::POOL_RECORD],
        ),
    ]
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let script = |last: u8, more: &[Vec<u8>]| -> Vec<u8> {
        let all = furnishing(last, None).into_iter().chain(more.iter().cloned());
        all.flat_map(|mailbox| step(COMMAND, &mailbox[..])).collect()
    };
    let next = SRQ + 1;
    let cq = ModifyCqIn::new().with_command(Command::MODIFY_CQ).with_cqn(Cqn(number(CQ)));
    let resize = cq.with_resize(true).with_fields(ModifyCqIn::RING).with_context(cq_context());
    let arm = ArmSrqIn::new().with_command(Command::ARM_RQ).with_number(number(SRQ));
    let piece = Klm::new().with_key(key(OPEN_KEY)).with_address(OPEN).with_length(REGION);
    let umem = CreateUmemIn::new().with_command(Command::CREATE_UMEM).with_pages(4);
    let umem = bytes![umem, pages(OPEN | usize::try_from(MTT_READ | MTT_WRITE).unwrap_or(0), 4)];
    let group = GroupIn::new().with_qpn(Qpn(number(DATAGRAM))).with_gid([0xff; 16]);
    let change = |command| on_qp(command, RELIABLE, qp_context(RELIABLE, None));
    let objects = [
        bytes![ObjectIn::new().with_command(Command::QUERY_HCA_CAP)],
        bytes![QueryPortIn::new().with_command(Command::QUERY_HCA_VPORT_CONTEXT)],
        bytes![cq.with_fields(ModifyCqIn::MODERATION)],
        bytes![resize, pages(ring(PD), 1)],
        bytes![arm.with_limit(2)],
        bytes![AllocateMemoryIn::new().with_command(Command::ALLOC_MEMIC).with_length(64)],
        create_key(key_context(0, Rights::all()).with_access_mode(AccessMode::KLM), &bytes![piece]),
        on_object(Command::QUERY_MKEY, OPEN_KEY),
        on_object(Command::QUERY_CQ, CQ),
        on_object(Command::QUERY_SRQ, SRQ),
        on_object(Command::DESTROY_SRQ, SRQ),
        on_object(Command::DESTROY_MKEY, OPEN_KEY),
        on_object(Command::DESTROY_CQ, CQ),
        on_object(Command::DEALLOC_PD, PD),
    ];
    let user = [
        &[umem][..],
        &in_user_memory(number(next), number(PD), number(PAGE)),
        &[on_object(Command::QUERY_RMP, next + 3), on_object(Command::DESTROY_UMEM, next)],
    ];
    let states = [
        bytes![group.with_command(Command::ATTACH_TO_MCG)],
        bytes![group.with_command(Command::DETACH_FROM_MCG)],
        change(Command::RTS2RTS_QP),
        change(Command::RTS2SQD_QP),
        change(Command::QUERY_QP),
        change(Command::TO_ERROR_QP),
        change(Command::TO_RESET_QP),
        change(Command::DESTROY_QP),
    ];
    let write = [
        script(SHARING, &[]),
        store(ring(SHARING), &wqes::request(Opcode::WRITE, 300)),
        store(record(SHARING) + SEND_RECORD, &1_u32.to_be_bytes()),
        step(DOORBELL, &number(SHARING).to_be_bytes()),
    ];
    vec![
        script(SRQ, &objects),
        script(SRQ, &user.concat()),
        script(DATAGRAM, &states),
        write.concat(),
    ]
}
