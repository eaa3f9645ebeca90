//! User memory: what a process names in a mailbox, where the kernel would give page addresses.

#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use umlx5_hw::command::CreateMkeyIn;
use umlx5_hw::mkey::{AccessMode, MTT_READ, MTT_SIZE, MTT_WRITE, MkeyContext, OCTOWORD};
use umlx5_hw::qp::{QpState, RECORD_SIZE};
use umlx5_hw::user::{CreateUmemIn, Spot};
use umlx5_hw::{Dma, PAGE_SHIFT, PAGE_SIZE, Qpn};

use super::queues::{record, ring};
use super::{Refusal, next_free, one_more, parse, unless};
use crate::engine::Engine;
use crate::{Remark, Topic};

/// Rings start at a multiple of this.
const RING_ALIGN: usize = 64;

struct Umem {
    range: Range<usize>,
    writable: bool,
    /// What the program has unmapped of it.
    holes: Vec<Range<usize>>,
}

/// A queue that lives in user memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tenant {
    Cq(u32),
    Qp(u32),
    Pool(u32),
}

#[derive(Default)]
pub(crate) struct UserMemory {
    umems: HashMap<u32, Umem>,
    last: u32,
    /// Each queue's ring and record, or `None` once either has been unmapped.
    tenants: BTreeMap<Tenant, Option<[Range<usize>; 2]>>,
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

fn span(memory: &Dma) -> Range<usize> {
    memory.address()..memory.address() + memory.length()
}

impl UserMemory {
    pub(super) fn create(&mut self, input: &[u8], log_limit: u8) -> Result<u32, Refusal> {
        let (request, entries) = parse::<CreateUmemIn>(input)?;
        one_more("pieces of user memory", self.umems.len(), log_limit)?;
        unless(request.log_page_size() != 0, "user memory in large pages")?;
        let entries = entries.as_chunks::<MTT_SIZE>().0.iter().map(|at| u64::from_be_bytes(*at));
        let writable = entries.clone().all(|entry| entry & MTT_WRITE != 0);
        let pages: Vec<u8> =
            entries.flat_map(|entry| (entry & !(MTT_READ | MTT_WRITE)).to_be_bytes()).collect();
        let whole = span(&ring(&pages, 0, 0, request.pages().saturating_mul(PAGE_SIZE))?);
        let range = whole.start + request.page_offset()..whole.end;
        let number = next_free(&mut self.last, |number| self.umems.contains_key(&number));
        self.umems.insert(number, Umem { range, writable, holes: Vec::new() });
        Ok(number)
    }

    pub(super) fn destroy(&mut self, number: u32) -> Result<(), Refusal> {
        self.umems.remove(&number).map(drop).ok_or(Refusal::Unknown("user memory", number))
    }

    /// The address of `length` bytes at `spot`, which the card is to read or also to write.
    fn find(&self, spot: Spot, length: usize, writes: bool) -> Result<usize, Refusal> {
        let Spot { umem, offset } = spot;
        let found = self.umems.get(&umem).ok_or(Refusal::Unknown("user memory", umem))?;
        if offset.checked_add(length).is_none_or(|end| end > found.range.len()) {
            return Err(Refusal::Outside { umem, offset, length });
        }
        let start = found.range.start + offset;
        if found.holes.iter().any(|hole| overlap(hole, &(start..start + length))) {
            Err(Refusal::Unmapped)
        } else if writes && !found.writable {
            Err(Refusal::ReadOnly(umem))
        } else {
            Ok(start)
        }
    }

    pub(super) fn ring(&self, spot: Spot, length: usize, writes: bool) -> Result<Dma, Refusal> {
        let address = self.find(spot, length, writes)?;
        if length != 0 && !address.is_multiple_of(RING_ALIGN) {
            return Err(Refusal::Placement("the ring"));
        }
        // SAFETY: whoever made the user memory vouches for it while a queue lives there.
        Ok(unsafe { Dma::new(address, length) })
    }

    /// The doorbell record at `spot`, or else at `address`.
    pub(super) fn record(&self, spot: Option<Spot>, address: usize) -> Result<Dma, Refusal> {
        record(spot.map_or(Ok(address), |spot| self.find(spot, RECORD_SIZE, false))?)
    }

    /// The context and the table of a key to the memory from `spot` on.
    pub(super) fn key(
        &self,
        request: &CreateMkeyIn,
        spot: Spot,
    ) -> Result<(MkeyContext, Vec<u8>), Refusal> {
        let context = request.context();
        let of_pages = context.access_mode() == AccessMode::MTT && context.access_mode_high() == 0;
        if !of_pages || context.length64() || context.free() || context.length() == 0 {
            return Err(Refusal::Privileged("a key that is not to bytes of its own memory"));
        }
        let first = self.find(spot, context.length(), context.rights().writes())?;
        unless(first % PAGE_SIZE != context.start() % PAGE_SIZE, "a key that is skewed")?;
        let pages = first / PAGE_SIZE..(first + context.length()).div_ceil(PAGE_SIZE);
        let mut table: Vec<u8> = pages.flat_map(|page| (page * PAGE_SIZE).to_be_bytes()).collect();
        table.resize(table.len().next_multiple_of(OCTOWORD), 0);
        let context = context.with_table_octowords(table.len() / OCTOWORD);
        Ok((context.with_page_shift(PAGE_SHIFT), table))
    }

    pub(super) fn settle(&mut self, tenant: Tenant, memory: [Range<usize>; 2]) {
        self.tenants.insert(tenant, Some(memory));
    }

    pub(super) fn spans(ring: &Dma, record: &Dma) -> [Range<usize>; 2] {
        [span(ring), span(record)]
    }

    pub(super) fn move_ring(&mut self, tenant: Tenant, ring: Range<usize>) {
        if let Some(Some([old, _])) = self.tenants.get_mut(&tenant) {
            *old = ring;
        }
    }

    pub(super) fn leave(&mut self, tenant: Tenant) {
        self.tenants.remove(&tenant);
    }

    pub(super) fn check_mapped(&self, tenant: Tenant) -> Result<(), Refusal> {
        if self.tenants.get(&tenant) == Some(&None) { Err(Refusal::Unmapped) } else { Ok(()) }
    }
}

impl Engine {
    /// Fails if a queue pair would touch queue memory that is gone.
    pub(super) fn check_queues_mapped(&self, qpn: Qpn) -> Result<(), Refusal> {
        let Some(qp) = self.qps.get(qpn.0) else { return Ok(()) };
        let cqs = [qp.context.send_cq(), qp.context.receive_cq()].map(|cq| Tenant::Cq(cq.0));
        let mut tenants =
            cqs.into_iter().chain([Tenant::Qp(qpn.0)]).chain(qp.receive.srq.map(Tenant::Pool));
        tenants.try_for_each(|tenant| self.user.check_mapped(tenant))
    }

    fn report_lost_queues(&self, qpn: Qpn, range: &Range<usize>) {
        let is_working = self.qps.get(qpn.0).is_some_and(|qp| qp.can_receive());
        if let Some(witness) = self.core.witness.as_ref().filter(|_| is_working) {
            let text = format!(
                "queue pair {qpn}: {} bytes at {:#x} were unmapped with its queues in them, so it \
                 has been reset; a real card would go on using the old pages",
                range.len(),
                range.start
            );
            witness.remark(&Remark { queue_pair: Some(qpn), ..Remark::new(Topic::Bug, text) });
        }
    }

    /// A real card would go on in pages that nobody sees. This one resets the queue pairs that use them.
    pub(crate) fn user_memory_unmapping(&mut self, range: &Range<usize>) {
        let mut is_hit = false;
        for umem in self.user.umems.values_mut().filter(|umem| overlap(&umem.range, range)) {
            if !umem.holes.contains(range) {
                umem.holes.push(range.clone());
            }
            is_hit = true;
        }
        if !is_hit {
            return;
        }
        for (tenant, memory) in &mut self.user.tenants {
            let lost = memory.take_if(|spans| spans.iter().any(|span| overlap(span, range)));
            if let (Some(_), Tenant::Cq(number)) = (lost, tenant) {
                self.core.reports.stop_watching(umlx5_hw::Cqn(*number));
            }
        }
        let all = self.qps.values().map(|qp| qp.number);
        for qpn in all.filter(|&qpn| self.check_queues_mapped(qpn).is_err()).collect::<Vec<_>>() {
            self.report_lost_queues(qpn, range);
            self.halt(qpn, QpState::RESET);
            // They would complete their receives there.
            drop(self.neighbours.take_stand_ins(qpn));
        }
    }
}
