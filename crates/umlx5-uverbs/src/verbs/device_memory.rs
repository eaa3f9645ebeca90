//! Memory on the card. The library then maps it by its index: see [`crate::mapping()`].

use umlx5_driver::DeviceMemory;

use super::Outcome;
use super::memory::{flags_of, rights_of};
use crate::abi::mlx5::attribute::*;
use crate::abi::uverbs::access;
use crate::abi::uverbs::attribute::*;
use crate::call::Call;
use crate::context::{Context, memory_handle, word};
use crate::errno::{Failure, unless, valid};

pub(super) fn allocate(context: &Context, call: &mut Call<'_>) -> Outcome {
    let outputs = [ALLOC_DM_RESP_START_OFFSET, ALLOC_DM_RESP_PAGE_INDEX];
    call.accept(
        &[[ALLOC_DM_HANDLE, ALLOC_DM_LENGTH], [ALLOC_DM_ALIGNMENT, ALLOC_DM_REQ_TYPE], outputs]
            .concat(),
    )?;
    unless(
        call.input::<u64>(ALLOC_DM_REQ_TYPE).is_ok_and(|kind| kind != 0),
        "memory for flow steering",
    )?;
    let alignment = call
        .input::<u32>(ALLOC_DM_ALIGNMENT)?
        .try_into()
        .map_err(|_| Failure::Invalid("the alignment"))?;
    let memory = DeviceMemory::new(&context.device, call.input(ALLOC_DM_LENGTH)?, alignment)?;
    let index = context.objects().device_memory.insert(memory);
    call.set_handle(ALLOC_DM_HANDLE, memory_handle(index));
    call.output(ALLOC_DM_RESP_START_OFFSET, &0_u64);
    call.output(ALLOC_DM_RESP_PAGE_INDEX, &word(index));
    Ok(())
}

pub(super) fn query(context: &Context, call: &mut Call<'_>) -> Outcome {
    call.accept(&[
        QUERY_DM_REQ_HANDLE,
        QUERY_DM_RESP_START_OFFSET,
        QUERY_DM_RESP_PAGE_INDEX,
        QUERY_DM_RESP_LENGTH,
    ])?;
    let handle = call.handle(QUERY_DM_REQ_HANDLE)?;
    call.output(QUERY_DM_RESP_LENGTH, &context.objects().memory(handle)?.length());
    call.output(QUERY_DM_RESP_START_OFFSET, &0_u64);
    call.output(QUERY_DM_RESP_PAGE_INDEX, &word(context.objects().memory_index(handle)?));
    Ok(())
}

pub(super) fn free(context: &Context, call: &mut Call<'_>) -> Outcome {
    let (handle, mut objects) = (call.handle(FREE_DM_HANDLE)?, context.objects());
    super::unused(objects.memory(handle)?, "device memory")?;
    let index = objects.memory_index(handle)?;
    objects.device_memory.remove(index);
    Ok(())
}

pub(super) fn register(context: &Context, call: &mut Call<'_>) -> Outcome {
    call.accept_up_to(REG_DM_MR_RESP_RKEY)?;
    let flags: u32 = call.input(REG_DM_MR_ACCESS_FLAGS)?;
    let others = flags & !flags_of(rights_of(flags)) & !access::OPTIONAL_RANGE;
    valid(others == access::ZERO_BASED, "the set of access flags")?;
    let mut objects = context.objects();
    let (pd, memory) = (
        objects.pd(call.handle(REG_DM_MR_PD_HANDLE)?)?,
        objects.memory(call.handle(REG_DM_MR_DM_HANDLE)?)?,
    );
    let region = memory.register(
        &pd,
        call.input(REG_DM_MR_OFFSET)?,
        call.input(REG_DM_MR_LENGTH)?,
        rights_of(flags),
    )?;
    call.output(REG_DM_MR_RESP_LKEY, &region.key().0);
    call.output(REG_DM_MR_RESP_RKEY, &region.key().0);
    call.set_handle(REG_DM_MR_HANDLE, word(objects.regions.insert(region)));
    Ok(())
}
