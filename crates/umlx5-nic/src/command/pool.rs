//! Receive pools (RMPs), which are shared receive queues under other commands.

use umlx5_hw::command::{ArmSrqIn, PoolBox};
use umlx5_hw::srq::{PoolContext, SrqContext};
use umlx5_hw::user::SpotField;
use zerocopy::IntoBytes;

use super::user::{Tenant, UserMemory};
use super::{Refusal, at_most, one_more, parse, room, unless};
use crate::engine::Engine;
use crate::srq::Srq;

impl Engine {
    pub(super) fn create_pool(&mut self, input: &[u8]) -> Result<u32, Refusal> {
        let (pool, caps) = (parse::<PoolBox>(input)?.0.context(), self.core.caps.general);
        unless(pool.state() != PoolContext::READY, "a receive pool that is not ready")?;
        unless(pool.order() > 1 || pool.headless(), "this format of receive WQE")?;
        unless(pool.wqe_signature(), "WQE signatures")?;
        unless(pool.log_stride() <= PoolContext::LOG_SEGMENT, "a receive WQE with no data")?;
        at_most("log_wq_sz", pool.log_size(), caps.log_max_srq_sz())?;
        at_most("the size of a receive WQE", 1_usize << pool.log_stride(), caps.max_wqe_sz_rq())?;
        at_most("the limit", pool.limit(), (1_usize << pool.log_size()) - 1)?;
        self.check_domain(pool.pd())?;
        one_more("receive pools", self.core.srqs.count(), caps.log_max_rmp())?;

        let context = SrqContext::new()
            .with_pd(pool.pd())
            .with_limit(pool.limit())
            .with_log_size(pool.log_size())
            .with_log_stride(pool.log_stride() - PoolContext::LOG_SEGMENT);
        let spots = SpotField::POOL_RING.read(input).zip(SpotField::POOL_RECORD.read(input));
        let (ring, record) = spots.ok_or(Refusal::Unsupported("a pool outside user memory"))?;
        let ring = self.user.ring(ring, context.ring_bytes(), false)?;
        let record = self.user.record(Some(record), 0)?;
        let memory = UserMemory::spans(&ring, &record);
        let mut srq = Box::new(Srq::new(context, ring, record, None));
        srq.cyclic = pool.order() == 1;
        let number = self.core.srqs.insert(|_| srq)?;
        self.user.settle(Tenant::Pool(number), memory);
        Ok(number)
    }

    pub(super) fn modify_pool(&mut self, request: &PoolBox) -> Result<(), Refusal> {
        let states = [request.current_state(), request.context().state()];
        unless(states != [PoolContext::READY; 2], "a receive pool that is not ready")?;
        unless(request.fields() != 1, "changing anything of a receive pool but its limit")?;
        let arming = ArmSrqIn::new().with_number(request.number());
        self.arm_srq(&arming.with_limit(request.context().limit()))
    }

    pub(super) fn query_pool(&mut self, number: u32, output: &mut [u8]) -> Result<(), Refusal> {
        let srq = self.find_srq(number)?;
        let answer = PoolContext::from(srq.context).with_order(srq.cyclic.into());
        let answer = PoolBox::new().with_context(answer);
        room(output, size_of_val(&answer))?.copy_from_slice(answer.as_bytes());
        Ok(())
    }
}
