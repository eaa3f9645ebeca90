//! Completion queues and their channels.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::Arc;

use rustix::io::Errno;
use umlx5_driver::{Cq, CqConfig, QueueMemory};
use umlx5_hw::Event;
use zerocopy::IntoBytes;

use super::device::COMPLETION_VECTORS;
use super::{Outcome, import};
use crate::abi::uverbs::attribute::*;
use crate::abi::uverbs::cq::{IGNORE_OVERRUN, TIMESTAMP_COMPLETION};
use crate::abi::{mlx5, uverbs};
use crate::call::Call;
use crate::context::{Context, UserCq, word};
use crate::doorbell;
use crate::errno::{unless, valid};
use crate::event_file::EventFile;
use crate::process::{self, Open};

/// Queues an asynchronous event of the library's `object`.
pub(super) fn raise(alarms: &EventFile, object: usize, event_type: u32) {
    alarms
        .push(object, uverbs::AsyncEvent { element: object, event_type, _reserved: 0 }.as_bytes());
}

pub(super) fn create_channel(call: &mut Call<'_>) -> Outcome {
    call.expect_output::<i32>(CORE_OUT)?;
    let (file, fd) = EventFile::new(size_of::<usize>())?;
    process::install(fd.as_raw_fd(), Open::Channel(Arc::new(file)))?;
    call.output(CORE_OUT, &fd.into_raw_fd());
    Ok(())
}

/// The classic command is not taken, as the library leaves its wish for timestamps out of that.
pub(super) fn create(context: &Context, call: &mut Call<'_>) -> Outcome {
    call.accept_up_to(CREATE_CQ_EVENT_FD)?;
    let alarms = &import::own_alarms(call, CREATE_CQ_EVENT_FD).unwrap_or(context.alarms.clone());
    let (layout, flags): (mlx5::CreateCq, u32) =
        (call.input(UHW_IN)?, call.input(CREATE_CQ_FLAGS).unwrap_or(0));
    valid(call.input::<u32>(CREATE_CQ_COMP_VECTOR)? < COMPLETION_VECTORS, "the completion vector")?;
    unless(flags & !(IGNORE_OVERRUN | TIMESTAMP_COMPLETION) != 0, "this kind of completion queue")?;
    unless(
        layout.cqe_comp_en != 0 || layout.flags != mlx5::cq::UAR_PAGE_INDEX,
        "this format of completion",
    )?;
    let channel =
        match call.handle(CREATE_CQ_COMP_CHANNEL).map(|fd| process::find(fd.cast_signed())) {
            Ok(Some(Open::Channel(channel))) => Some(channel),
            Ok(_) => return Err(Errno::BADF.into()),
            Err(_) => None,
        };

    let user_handle: usize = call.input(CREATE_CQ_USER_HANDLE)?;
    let (completions, file) = (channel.clone(), alarms.clone());
    let listener = Arc::new(move |event| match (event, &completions) {
        (Event::Completion(_), Some(channel)) => channel.push(user_handle, user_handle.as_bytes()),
        (Event::CqOverrun(_), _) => raise(&file, user_handle, uverbs::event::CQ_ERR),
        _ => {}
    });
    // The library counts one entry less than its ring has.
    let config = CqConfig {
        entries: call.input::<u32>(CREATE_CQ_CQE)? as usize + 1,
        entry_size: layout.cqe_size as usize,
        ignore_overrun: flags & IGNORE_OVERRUN != 0,
        timestamps: flags & TIMESTAMP_COMPLETION != 0,
    };
    let page = context.objects().page(layout.uar_page_index.into())?;
    // SAFETY: the library frees the ring and the record only once the queue is destroyed.
    let memory = unsafe { QueueMemory::foreign(layout.buf_addr, layout.db_addr) };
    let cq = Cq::new(&context.device, config, memory, &page, listener)?;

    channel.iter().chain([alarms]).for_each(|file| file.admit(user_handle));
    doorbell::hook_cq(context, user_handle);
    let number = cq.number().0;
    call.set_handle(CREATE_CQ_HANDLE, number);
    call.output(CREATE_CQ_RESP_CQE, &word(cq.entries() - 1));
    call.output(UHW_OUT, &number);
    let user = UserCq {
        cq,
        user_handle,
        record: layout.db_addr,
        wide: layout.cqe_size == 128,
        channel,
        alarms: alarms.clone(),
    };
    context.objects().cqs.insert(number, user);
    Ok(())
}

pub(super) fn resize(context: &Context, call: &mut Call<'_>) -> Outcome {
    let (request, layout): (uverbs::ResizeCq, mlx5::ResizeCq) =
        (call.input(CORE_IN)?, call.input(UHW_IN)?);
    call.expect_output::<u32>(CORE_OUT)?;
    let objects = context.objects();
    let (cq, record) = (objects.cq(request.cq_handle)?, objects.cqs[&request.cq_handle].record);
    drop(objects);
    valid(request.cqe != 0, "the size")?;
    let (entries, entry_size) = (request.cqe as usize + 1, layout.cqe_size.into());
    let config = CqConfig { entries, entry_size, ignore_overrun: false, timestamps: false };
    // SAFETY: as when it was made.
    cq.resize(config, unsafe { QueueMemory::foreign(layout.buf_addr, record) })?;
    call.output(CORE_OUT, &word(cq.entries() - 1));
    Ok(())
}

pub(super) fn moderate(context: &Context, call: &mut Call<'_>) -> Outcome {
    let uverbs::ModifyCq { cq_handle, attr_mask, attr: [count, period], .. } =
        call.input(CORE_IN)?;
    valid(attr_mask != 0, "an empty change")?;
    unless(attr_mask != uverbs::moderation::MODERATE, "this change")?;
    let cq = context.objects().cq(cq_handle)?;
    Ok(cq.moderate(count, period)?)
}

pub(super) fn destroy(context: &Context, call: &mut Call<'_>) -> Outcome {
    let handle = call.input::<uverbs::Destroy>(CORE_IN)?.cq_handle;
    call.expect_output::<uverbs::DestroyCqResponse>(CORE_OUT)?;
    let mut objects = context.objects();
    super::unused(objects.cq(handle)?, "completion queue")?;
    let Some(UserCq { cq, user_handle, channel, alarms, .. }) = objects.cqs.remove(&handle) else {
        return Ok(());
    };
    drop((objects, cq));
    let response = uverbs::DestroyCqResponse {
        comp_events_reported: channel.map_or(0, |channel| channel.retire(user_handle)),
        async_events_reported: alarms.retire(user_handle),
    };
    call.output(CORE_OUT, &response);
    Ok(())
}
