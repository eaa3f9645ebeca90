//! A bare card with one of each kind of key and queue, and the mailboxes that make those.

#![allow(unsafe_code)]

use umlx5_fabric::Fabric;
use umlx5_hw::command::{Command, CreateCqIn, CreateMkeyIn, ObjectIn, ObjectOut, QpIn, SrqBox};
use umlx5_hw::cq::{CqContext, Cqe, CqeKind};
use umlx5_hw::mkey::{AccessMode, MkeyContext, Rights};
use umlx5_hw::qp::{AddressPath, QpContext, RECEIVE_RECORD, ReceiveKind, SEND_RECORD, Service};
use umlx5_hw::srq::SrqContext;
use umlx5_hw::wqe::{self, BLOCK, ControlSegment};
use umlx5_hw::{Cqn, Hca, Mkey, PAGE_SHIFT, PAGE_SIZE, Pdn, Qpn};
use umlx5_nic::Card;
use zerocopy::{FromBytes, IntoBytes};

use crate::Tally;
use crate::arena::{self, Arena};
use crate::script::{bytes, number, resolve};

// The objects, by the place of their mailbox in `furnishing`.
pub(crate) const PD: u8 = 0;
pub(crate) const PAGE: u8 = 1;
pub(crate) const CQ: u8 = 2;
pub(crate) const OPEN_KEY: u8 = 3;
pub(crate) const READ_ONLY_KEY: u8 = 4;
pub(crate) const FREE_LIST_KEY: u8 = 5;
pub(crate) const FREE_PAGE_KEY: u8 = 6;
pub(crate) const SRQ: u8 = 7;
pub(crate) const RELIABLE: u8 = 8;
pub(crate) const SHARING: u8 = 9;
pub(crate) const UNRELIABLE: u8 = 10;
pub(crate) const DATAGRAM: u8 = 11;
/// It may load page addresses, as a kernel's queue pair may.
pub(crate) const PRIVILEGED: u8 = 12;

pub(crate) const REGION: usize = 4 * PAGE_SIZE;
/// The open key's memory, which lies between the read-only key's and some that has no key.
pub(crate) const OPEN: usize = READ_ONLY + REGION;
pub(crate) const READ_ONLY: usize = arena::START + REGION;
pub(crate) const QKEY: u32 = 0x11;

const LOG_ENTRIES: u8 = 6;
const ENTRIES: usize = 1 << LOG_ENTRIES;
const RECEIVE_WQE: usize = 32;

pub(crate) fn key(object: u8) -> Mkey {
    Mkey::new(number(object), 0)
}

pub(crate) fn ring(object: u8) -> usize {
    arena::APART + (usize::from(object) + 16) * 4 * PAGE_SIZE
}

pub(crate) fn record(object: u8) -> usize {
    ring(object) + 3 * PAGE_SIZE
}

pub(crate) fn pages(start: usize, count: usize) -> Vec<u8> {
    (0..count).flat_map(|page| (start + page * PAGE_SIZE).to_be_bytes()).collect()
}

pub(crate) fn on_object(command: Command, object: u8) -> Vec<u8> {
    bytes![ObjectIn::new().with_command(command).with_number(number(object))]
}

pub(crate) fn key_context(start: usize, rights: Rights) -> MkeyContext {
    let context = MkeyContext::new().with_pd(Pdn(number(PD))).with_qpn(Qpn::ANY);
    let context = context.with_start(start).with_length(REGION).with_rights(rights);
    context.with_access_mode(AccessMode::MTT).with_page_shift(PAGE_SHIFT).with_table_octowords(8)
}

pub(crate) fn create_key(context: MkeyContext, table: &[u8]) -> Vec<u8> {
    let request = CreateMkeyIn::new().with_command(Command::CREATE_MKEY).with_context(context);
    bytes![request.with_table_octowords(table.len() / 16), table]
}

pub(crate) fn cq_context() -> CqContext {
    let context = CqContext::new().with_log_size(LOG_ENTRIES).with_uar_page(number(PAGE));
    context.with_record_address(record(CQ))
}

/// `far` is the GID of the connections' other end. With none, they lead back to this card.
pub(crate) fn qp_context(object: u8, far: Option<[u8; 16]>) -> QpContext {
    let (service, peer) = match object {
        RELIABLE => (Service::RC, SHARING),
        SHARING => (Service::RC, RELIABLE),
        UNRELIABLE => (Service::UC, object),
        DATAGRAM => (Service::UD, object),
        _ => (Service::RC, object),
    };
    let path = AddressPath::new().with_port(1).with_remote_lid(umlx5_nic::model::lid(0));
    let context = match object {
        SHARING => QpContext::new().with_receive_kind(ReceiveKind::SHARED).with_srq(number(SRQ)),
        _ => QpContext::new().with_log_receive_size(LOG_ENTRIES).with_log_receive_stride(1),
    };
    context
        .with_service(service)
        .with_pd(Pdn(number(PD)))
        .with_uar_page(number(PAGE))
        .with_send_cq(Cqn(number(CQ)))
        .with_receive_cq(Cqn(number(CQ)))
        .with_log_send_size(LOG_ENTRIES)
        .with_record_address(record(object))
        .with_fast_registration(object == PRIVILEGED)
        .with_remote_rights(Rights::all())
        .with_qkey(QKEY)
        .with_mtu(if object == DATAGRAM { 5 } else { 1 })
        .with_log_max_message(18)
        .with_log_reads_sent(2)
        .with_log_reads_answered(2)
        .with_retry_count(1)
        .with_remote_qpn(Qpn(number(peer)))
        .with_path(
            path.with_ack_timeout(20).with_hop_limit(1).with_remote_gid(far.unwrap_or_default()),
        )
}

pub(crate) fn on_qp(command: Command, object: u8, context: QpContext) -> Vec<u8> {
    bytes![QpIn::new().with_command(command).with_qpn(Qpn(number(object))).with_context(context)]
}

/// The mailboxes that make every object up to the queue pair `last`, and connect the queue pairs.
pub(crate) fn furnishing(last: u8, far: Option<[u8; 16]>) -> Vec<Vec<u8>> {
    let reading = Rights::LOCAL_READ | Rights::REMOTE_READ;
    let free = key_context(0, Rights::empty()).with_free(true).with_umr_enabled(true);
    let srq = SrqContext::new().with_pd(Pdn(number(PD))).with_record_address(record(SRQ));
    let srq = srq.with_log_size(LOG_ENTRIES).with_log_stride(1);
    let cq = CreateCqIn::new().with_command(Command::CREATE_CQ).with_context(cq_context());
    let mut all = vec![
        on_object(Command::ALLOC_PD, PD),
        on_object(Command::ALLOC_UAR, PD),
        bytes![cq, pages(ring(CQ), 1)],
        create_key(key_context(OPEN, Rights::all()), &pages(OPEN, 4)),
        create_key(key_context(READ_ONLY, reading), &pages(READ_ONLY, 4)),
        create_key(free.with_access_mode(AccessMode::KLM).with_remote_invalidate(true), &[]),
        create_key(free, &[]),
        bytes![
            SrqBox::new().with_command(Command::CREATE_SRQ).with_context(srq),
            pages(ring(SRQ), 1)
        ],
    ];
    for command in
        [Command::CREATE_QP, Command::RST2INIT_QP, Command::INIT2RTR_QP, Command::RTR2RTS_QP]
    {
        all.extend((RELIABLE..=last).map(|object| {
            bytes![on_qp(command, object, qp_context(object, far)), pages(ring(object), 2)]
        }));
    }
    all
}

/// A card that lasts for one input.
pub(crate) struct Bare<'a> {
    pub(crate) card: Card,
    arena: &'a Arena,
    /// The number that each command returned.
    pub(crate) results: Vec<u32>,
}

impl<'a> Bare<'a> {
    pub(crate) fn open(fabric: &Fabric, arena: &'a Arena) -> Self {
        arena.clear();
        Self { card: Card::open(fabric, 0).expect("the card opens"), arena, results: Vec::new() }
    }

    pub(crate) fn furnished(fabric: &Fabric, arena: &'a Arena, far: Option<[u8; 16]>) -> Self {
        let mut bare = Self::open(fabric, arena);
        for mailbox in furnishing(PRIVILEGED, far) {
            // SAFETY: they name only the arena.
            unsafe { bare.execute(&resolve(&mailbox, &bare.results), size_of::<ObjectOut>()) }
                .expect("the furnishing is valid");
        }
        bare
    }

    /// # Safety
    /// The addresses in `mailbox` must lie in the arena.
    pub(crate) unsafe fn execute(&mut self, mailbox: &[u8], room: usize) -> Result<(), String> {
        let mut answer = vec![0; room];
        // SAFETY: passed on to the caller.
        let outcome = unsafe { self.card.execute(mailbox, &mut answer) };
        self.results.push(ObjectOut::ref_from_prefix(&answer).map_or(0, |read| read.0.number()));
        outcome.map_err(|error| error.to_string())
    }

    /// Posts one send WQE, which is cut or padded to the size that it states.
    pub(crate) fn post(&self, qp: u8, mut wqe: Vec<u8>) {
        wqe.resize(wqe.len().max(BLOCK), 0);
        let (record, qpn) = (self.arena.at(record(qp)), Qpn(self.results[usize::from(qp)]));
        let (control, _) = ControlSegment::mut_from_prefix(&mut wqe).expect("it has a block");
        let (posted, blocks) = (record.counter(SEND_RECORD), wqe::blocks(control.segments()));
        if usize::from(posted + blocks) > ENTRIES {
            return;
        }
        *control = control.with_index(posted).with_qpn(qpn);
        wqe.resize(usize::from(blocks) * BLOCK, 0);
        let receives = if qp == SHARING { 0 } else { ENTRIES * RECEIVE_WQE };
        self.arena.at(ring(qp) + receives).write(usize::from(posted) * BLOCK, wqe.as_bytes());
        record.publish(SEND_RECORD, (posted + blocks).into());
        self.card.ring_doorbell(qpn);
        self.turn();
    }

    /// Posts one receive WQE.
    pub(crate) fn receive(&self, qp: u8, wqe: &[u8]) {
        let queue = if qp == SHARING { SRQ } else { qp };
        let record = self.arena.at(record(queue));
        let posted = record.counter(RECEIVE_RECORD);
        let place = usize::from(posted) % ENTRIES * RECEIVE_WQE;
        self.arena.at(ring(queue)).write(place, &wqe[..wqe.len().min(RECEIVE_WQE)]);
        record.publish(RECEIVE_RECORD, u32::from(posted) + 1);
    }

    /// Lets a request and its answer cross.
    pub(crate) fn turn(&self) {
        (0..4).for_each(|_| _ = self.card.progress());
    }

    /// Closes the card, and tallies its completions.
    pub(crate) fn close(self) -> Tally {
        drop(self.card);
        let (mut tally, ring) = (Tally::default(), self.arena.at(ring(CQ)));
        let entries = (0..ENTRIES).map(|index| ring.read::<Cqe>(index * size_of::<Cqe>()));
        for entry in entries.take_while(|entry| *entry != Cqe::new()) {
            tally.note(![CqeKind::REQUEST_ERROR, CqeKind::RECEIVE_ERROR].contains(&entry.kind()));
        }
        tally
    }
}

/// Checks that nothing was written on either side of the open key's memory.
pub(crate) fn assert_in_bounds(arena: &Arena) {
    for start in [READ_ONLY, OPEN + REGION] {
        let is_blank = arena.at(start).read::<[u8; REGION]>(0) == [0; REGION];
        assert!(is_blank, "the card wrote near {start:#x}, where no key lets it");
    }
}
