//! The commands on what queue pairs share: receive queues, multicast groups and device memory.

use umlx5_fabric::Roster;
use umlx5_hw::command::{
    AllocateMemoryIn, AllocateMemoryOut, ArmSrqIn, FreeMemoryIn, GroupIn, SrqBox,
};
use umlx5_hw::qp::Service;
use umlx5_hw::{PAGE_SHIFT, Qpn};
use umlx5_wire::roce::address_of;
use zerocopy::IntoBytes;

use super::queues::{record, ring};
use super::user::Tenant;
use super::{Refusal, at_most, one_more, parse, room, unless};
use crate::engine::Engine;
use crate::srq::Srq;

impl Engine {
    pub(super) fn create_srq(&mut self, input: &[u8], in_domain: bool) -> Result<u32, Refusal> {
        let (request, pages) = parse::<SrqBox>(input)?;
        let (context, caps) = (request.context(), self.core.caps.general);
        let context = if in_domain { context } else { context.with_xrcd(0) };
        unless(context.wqe_signature(), "WQE signatures")?;
        unless(in_domain && (!caps.xrc() || context.xrcd() == 0), "this XRC domain")?;
        at_most("log_srq_size", context.log_size(), caps.log_max_srq_sz())?;
        at_most("the size of a receive WQE", context.stride(), caps.max_wqe_sz_rq())?;
        self.check_domain(context.pd())?;
        let cq = in_domain.then(|| self.find_cq(context.cq())).transpose()?;
        one_more("shared receive queues", self.core.srqs.count(), caps.log_max_srq())?;

        let ring =
            ring(pages, context.log_page_size(), context.page_offset(), context.ring_bytes())?;
        let record = record(context.record_address())?;
        let number = self.core.srqs.insert(|_| Box::new(Srq::new(context, ring, record, cq)))?;
        cq.into_iter().for_each(|cq| *self.core.reports.users(cq) += 1);
        Ok(number)
    }

    pub(super) fn find_srq(&mut self, number: u32) -> Result<&mut Srq, Refusal> {
        let found = self.core.srqs.get_mut(number).map(|srq| &mut **srq);
        found.ok_or(Refusal::Unknown("shared receive queue", number))
    }

    pub(super) fn destroy_srq(&mut self, number: u32) -> Result<(), Refusal> {
        let Srq { users: 0, cq, .. } = *self.find_srq(number)? else {
            return Err(Refusal::Busy("shared receive queue", number));
        };
        self.core.srqs.remove(number);
        self.user.leave(Tenant::Pool(number));
        cq.into_iter().for_each(|cq| *self.core.reports.users(cq) -= 1);
        Ok(())
    }

    pub(super) fn arm_srq(&mut self, request: &ArmSrqIn) -> Result<(), Refusal> {
        let context = &mut self.find_srq(request.number())?.context;
        at_most("the limit", request.limit(), (1_usize << context.log_size()) - 1)?;
        *context = context.with_limit(request.limit());
        Ok(())
    }

    pub(super) fn query_srq(&mut self, number: u32, output: &mut [u8]) -> Result<(), Refusal> {
        let answer = SrqBox::new().with_context(self.find_srq(number)?.context);
        room(output, size_of_val(&answer))?.copy_from_slice(answer.as_bytes());
        Ok(())
    }

    pub(super) fn attach(&mut self, request: &GroupIn) -> Result<(), Refusal> {
        let (qpn, gid, caps) = (request.qpn(), request.gid(), self.core.caps.general);
        unless(
            self.find_qp(qpn.0)?.context.service() != Service::UD,
            "multicast on this transport",
        )?;
        unless(
            gid[0] != 0xff && !(caps.ethernet() && address_of(gid).is_multicast()),
            "a group whose GID is not a multicast one",
        )?;
        match self.groups.get(&gid) {
            Some(members) if members.contains(&qpn) => return Ok(()),
            Some(members) => at_most("the group's size", members.len() + 1, caps.max_qp_mcg())?,
            None => one_more("multicast groups", self.groups.len(), caps.log_max_mcg())?,
        }
        self.groups.entry(gid).or_default().push(qpn);
        self.core.member.commons().enrol(Roster::Multicast, true);
        Ok(())
    }

    pub(super) fn detach(&mut self, request: &GroupIn) -> Result<(), Refusal> {
        let (qpn, gid) = (request.qpn(), request.gid());
        if !self.groups.get(&gid).is_some_and(|members| members.contains(&qpn)) {
            return Err(Refusal::Unknown("member of the group", qpn.0));
        }
        self.leave_groups(qpn, |group| *group == gid);
        Ok(())
    }

    pub(super) fn leave_groups(&mut self, qpn: Qpn, leaves: impl Fn(&[u8; 16]) -> bool) {
        self.groups.retain(|gid, members| {
            members.retain(|&member| member != qpn || !leaves(gid));
            !members.is_empty()
        });
        self.core.member.commons().enrol(Roster::Multicast, !self.groups.is_empty());
    }

    /// An address in device memory is a process address too.
    pub(super) fn allocate_memory(
        &mut self,
        request: &AllocateMemoryIn,
        output: &mut [u8],
    ) -> Result<(), Refusal> {
        let answer = room(output, size_of::<AllocateMemoryOut>())?;
        unless(request.length() == 0, "an empty piece of device memory")?;
        // The alignment is counted from 64 bytes.
        at_most("log_memic_addr_alignment", request.log_alignment(), PAGE_SHIFT - 6)?;
        let capacity = self.core.caps.host.device_memory();
        let taken: usize = self.device_memory.iter().map(|piece| piece.range().len()).sum();
        if taken + request.length() > capacity {
            return Err(Refusal::Exhausted("bytes of device memory", capacity));
        }
        let piece = umlx5_fabric::Segment::new(&self.core.member, request.length())?;
        answer
            .copy_from_slice(AllocateMemoryOut::new().with_address(piece.range().start).as_bytes());
        self.core.keys.segments.insert(&piece);
        self.device_memory.push(piece);
        Ok(())
    }

    pub(super) fn free_memory(&mut self, request: &FreeMemoryIn) -> Result<(), Refusal> {
        let range = request.address()..request.address().wrapping_add(request.length());
        let place = self.device_memory.iter().position(|piece| piece.range() == range);
        let piece =
            self.device_memory.swap_remove(place.ok_or(Refusal::NoDeviceMemory(range.start))?);
        self.core.keys.memory_changing(range, crate::MemoryChange::Unmapped);
        self.core.keys.segments.remove(&piece);
        Ok(())
    }

    pub(super) fn check_device_memory(&self, address: usize, length: usize) -> Result<(), Refusal> {
        let holds = |range: std::ops::Range<usize>| {
            range.contains(&address) && length <= range.end - address
        };
        let found = self.device_memory.iter().any(|piece| holds(piece.range()));
        if found { Ok(()) } else { Err(Refusal::NoDeviceMemory(address)) }
    }
}
