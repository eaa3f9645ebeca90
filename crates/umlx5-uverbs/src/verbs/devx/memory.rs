//! User memory.

#![allow(unsafe_code)]

use std::sync::Arc;

use rustix::io::Errno;
use umlx5_driver::Error;
use umlx5_hw::PAGE_SIZE;
use umlx5_hw::command::{Command, ObjectIn, ObjectOut};
use umlx5_hw::mkey::{MTT_READ, MTT_WRITE, Rights};
use umlx5_hw::user::CreateUmemIn;
use zerocopy::IntoBytes;

use super::kinds::Class;
use super::objects::Object;
use crate::abi::mlx5::attribute::*;
use crate::abi::uverbs::access;
use crate::call::Call;
use crate::context::Context;
use crate::errno::valid;
use crate::verbs::Outcome;
use crate::verbs::memory::rights_of;

pub(super) fn register(context: &Context, call: &mut Call<'_>) -> Outcome {
    call.accept(&Vec::from_iter(DEVX_UMEM_REG_HANDLE..=DEVX_UMEM_REG_PGSZ_BITMAP))?;
    call.expect_output::<u32>(DEVX_UMEM_REG_OUT_ID)?;
    let (address, length): (usize, usize) =
        (call.input(DEVX_UMEM_REG_ADDR)?, call.input(DEVX_UMEM_REG_LEN)?);
    let flags: u32 = call.input(DEVX_UMEM_REG_ACCESS)?;
    let known = access::LOCAL_WRITE | access::REMOTE_WRITE | access::REMOTE_READ;
    valid(flags & !(known | access::OPTIONAL_RANGE) == 0, "the set of access flags")?;
    let rights = rights_of(flags);
    if rights.writes() && !rights.contains(Rights::LOCAL_WRITE) {
        return Err(Error::RemoteWithoutLocal.into());
    }
    let sizes = call.input(DEVX_UMEM_REG_PGSZ_BITMAP).unwrap_or(PAGE_SIZE);
    valid(sizes & PAGE_SIZE != 0, "a set of page sizes without 4 KiB")?;
    let end = address.checked_add(length).filter(|_| length != 0).ok_or(Errno::INVAL)?;
    // Writable whatever the flags say: the card marks a CQ's doorbell record, which silicon does not.
    let pin = Arc::new(context.device.pin_user_memory(address, length)?);

    let pages = address / PAGE_SIZE..end.div_ceil(PAGE_SIZE);
    let request = CreateUmemIn::new().with_command(Command::CREATE_UMEM).with_pages(pages.len());
    let mut mailbox = request.with_page_offset(address % PAGE_SIZE).as_bytes().to_vec();
    let flags = MTT_READ | if rights.writes() { MTT_WRITE } else { 0 };
    mailbox.extend(pages.flat_map(|page| ((page * PAGE_SIZE) as u64 | flags).to_be_bytes()));
    let mut answer = ObjectOut::new();
    // SAFETY: the program asks for this, and its card hears of every unmap.
    unsafe { context.device.pass(&mailbox, answer.as_mut_bytes()) }?;

    let number = answer.number();
    let undo = ObjectIn::new().with_command(Command::DESTROY_UMEM).with_number(number);
    let undoing = vec![undo.as_bytes().to_vec()];
    let object = Object::new(&context.device, (Class::Umem, number), undoing, vec![pin]);
    call.set_handle(DEVX_UMEM_REG_HANDLE, context.objects().devx.insert(object));
    call.output(DEVX_UMEM_REG_OUT_ID, &number);
    Ok(())
}
