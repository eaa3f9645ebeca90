//! Shared receive queues and XRC domains.

#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::Errno;
use umlx5_driver::{QueueMemory, Srq, SrqConfig, Xrcd};
use umlx5_hw::Event;

use super::{Outcome, cq};
use crate::abi::uverbs::attribute::{CORE_IN, CORE_OUT, UHW_IN, UHW_OUT};
use crate::abi::uverbs::{event, srq};
use crate::abi::{mlx5, uverbs};
use crate::call::Call;
use crate::context::{Context, UserSrq, word};
use crate::errno::{Failure, unless, valid};
use crate::event_file::EventFile;

pub(super) fn create(context: &Context, call: &mut Call<'_>, extended: bool) -> Outcome {
    let request = match extended {
        true => call.input(CORE_IN)?,
        false => {
            let uverbs::CreateSrq { user_handle, pd_handle, max_wr, max_sge, .. } =
                call.input(CORE_IN)?;
            uverbs::CreateXsrq { user_handle, pd_handle, max_wr, max_sge, ..Default::default() }
        }
    };
    call.expect_output::<uverbs::CreateSrqResponse>(CORE_OUT)?;
    let response = make(context, call, &request, &context.alarms)?;
    call.output(CORE_OUT, &response);
    Ok(())
}

/// As in Linux, a limit counts only when it is set later.
pub(super) fn make(
    context: &Context,
    call: &mut Call<'_>,
    request: &uverbs::CreateXsrq,
    alarms: &Arc<EventFile>,
) -> Result<uverbs::CreateSrqResponse, Failure> {
    let layout: mlx5::CreateSrq = call.input(UHW_IN)?;
    unless(request.srq_type > srq::SRQT_XRC, "tag matching")?;
    unless(layout.flags != 0, "signing WQEs")?;
    let objects = context.objects();
    let pd = objects.pd(request.pd_handle)?;
    let xrc = match request.srq_type {
        srq::SRQT_XRC => Some((objects.xrcd(request.xrcd_handle)?, objects.cq(request.cq_handle)?)),
        _ => None,
    };
    drop(objects);
    let (user_handle, file) = (request.user_handle, alarms.clone());
    let config = SrqConfig {
        entries: request.max_wr as usize,
        pieces: request.max_sge as usize,
        xrc: xrc.as_ref().map(|(xrcd, cq)| (xrcd, cq, layout.uidx)),
        listener: Arc::new(move |happened| match happened {
            Event::SrqLimit(_) => cq::raise(&file, user_handle, event::SRQ_LIMIT_REACHED),
            Event::InternalError => cq::raise(&file, user_handle, event::SRQ_ERR),
            _ => {}
        }),
    };
    // SAFETY: the library frees the ring and the record only once the queue is destroyed.
    let srq =
        Srq::new(&pd, config, unsafe { QueueMemory::foreign(layout.buf_addr, layout.db_addr) })?;
    alarms.admit(user_handle);
    let (srqn, max_wr, max_sge) = (srq.number(), word(srq.entries()), word(srq.pieces()));
    context.objects().srqs.insert(srqn, UserSrq { srq, user_handle, alarms: alarms.clone() });
    call.output(UHW_OUT, &srqn);
    Ok(uverbs::CreateSrqResponse { srq_handle: srqn, max_wr, max_sge, srqn })
}

pub(super) fn modify(context: &Context, call: &mut Call<'_>) -> Outcome {
    let request: uverbs::ModifySrq = call.input(CORE_IN)?;
    let srq = context.objects().srq(request.srq_handle)?;
    valid(request.attr_mask & !srq::SRQ_LIMIT == 0, "resizing a shared receive queue")?;
    if request.attr_mask != 0 {
        srq.arm(request.srq_limit as usize)?;
    }
    Ok(())
}

pub(super) fn query(context: &Context, call: &mut Call<'_>) -> Outcome {
    let srq = context.objects().srq(call.input::<uverbs::Destroy>(CORE_IN)?.cq_handle)?;
    call.expect_output::<uverbs::QuerySrqResponse>(CORE_OUT)?;
    let [max_wr, max_sge, srq_limit] = [srq.entries(), srq.pieces(), srq.limit()?].map(word);
    call.output(CORE_OUT, &uverbs::QuerySrqResponse { max_wr, max_sge, srq_limit });
    Ok(())
}

pub(super) fn destroy(context: &Context, call: &mut Call<'_>) -> Outcome {
    let handle = call.input::<uverbs::Destroy>(CORE_IN)?.cq_handle;
    call.expect_output::<u32>(CORE_OUT)?;
    let mut objects = context.objects();
    super::unused(objects.srq(handle)?, "shared receive queue")?;
    let Some(UserSrq { srq, user_handle, alarms }) = objects.srqs.remove(&handle) else {
        return Ok(());
    };
    drop((objects, srq));
    call.output(CORE_OUT, &alarms.retire(user_handle));
    Ok(())
}

/// All who open the same file get the same domain.
pub(super) fn open_domain(context: &Context, call: &mut Call<'_>) -> Outcome {
    let request: uverbs::OpenXrcd = call.input(CORE_IN)?;
    call.expect_output::<u32>(CORE_OUT)?;
    let flags = OFlags::from_bits_retain(request.oflags);
    let domain = if request.fd < 0 {
        (Xrcd::new(&context.device)?, None)
    } else {
        // SAFETY: the kernel checks the number, and it is only asked about.
        let file = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(request.fd) })?;
        let mut name = DefaultHasher::new();
        (file.st_dev, file.st_ino, context.device.query_port(1)?.lid()).hash(&mut name);
        let name = word(usize::try_from(name.finish() >> 32).unwrap_or(0));
        let stake = context.card.fabric().stake(&format!("xrcd-{name:x}"));
        match stake.map_err(|_| Errno::NOMEM)? {
            (_, false) if !flags.contains(OFlags::CREATE) => return Err(Errno::AGAIN.into()),
            (_, true) if flags.contains(OFlags::EXCL) => return Err(Errno::INVAL.into()),
            (stake, _) => (Xrcd::named(&context.device, name)?, Some(stake)),
        }
    };
    call.output(CORE_OUT, &word(context.objects().xrcds.insert(domain)));
    Ok(())
}

pub(super) fn close_domain(context: &Context, call: &mut Call<'_>) -> Outcome {
    let (handle, mut objects) = (call.input(CORE_IN)?, context.objects());
    super::unused(objects.xrcd(handle)?, "XRC domain")?;
    objects.xrcds.remove(handle as usize);
    Ok(())
}
