//! Verbs commands on an open device.
//!
//! A step is an object and a method, and then steps of its own for the attributes: their flags as the
//! kind, their ID and their value. Each call has two results: its handle, and the card's number.

#![allow(unsafe_code)]

mod seeds;

use std::fs::File;
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, RawFd};

use umlx5_hw::command::ObjectOut;
use umlx5_uverbs::abi::mlx5::{self, attribute::*};
use umlx5_uverbs::abi::uverbs::attribute::*;
use umlx5_uverbs::abi::uverbs::{Attribute, Header, command, method, object};
use zerocopy::{FromBytes, IntoBytes};

use crate::arena::{confine, is_mapped};
use crate::script::{resolve, steps};
use crate::{Rig, Tally};
pub(crate) use seeds::seeds;

const MOST_ATTRIBUTES: usize = 20;

/// The attributes of a method that are written, and so must point to a buffer however short they are.
fn outputs(on: u16, called: u16) -> &'static [RangeInclusive<u16>] {
    match (on, called) {
        (object::DEVICE, method::INVOKE_WRITE) => &[CORE_OUT..=CORE_OUT, UHW_OUT..=UHW_OUT],
        (object::DEVICE, _) => &[0..=u16::MAX],
        (object::CQ, _) => &[CREATE_CQ_RESP_CQE..=CREATE_CQ_RESP_CQE, UHW_OUT..=UHW_OUT],
        (object::QP, _) => &[CREATE_QP_RESP_CAP..=CREATE_QP_RESP_QP_NUM, UHW_OUT..=UHW_OUT],
        (object::SRQ, _) => &[CREATE_SRQ_RESP_MAX_WR..=CREATE_SRQ_RESP_SRQ_NUM, UHW_OUT..=UHW_OUT],
        (object::MR, method::QUERY_MR) => &[QUERY_MR_RESP_LKEY..=QUERY_MR_RESP_IOVA],
        (object::MR, _) => &[REG_DM_MR_RESP_LKEY..=REG_DM_MR_RESP_RKEY],
        (object::DM, method::DM_ALLOC) => &[ALLOC_DM_RESP_START_OFFSET..=ALLOC_DM_RESP_PAGE_INDEX],
        (mlx5::object::UAR, _) => &[UAR_OBJ_ALLOC_MMAP_OFFSET..=UAR_OBJ_ALLOC_PAGE_ID],
        (mlx5::object::DEVX_OBJ, _) => &[DEVX_OBJ_CREATE_CMD_OUT..=DEVX_OBJ_CREATE_CMD_OUT],
        (mlx5::object::DEVX_UMEM, _) => &[DEVX_UMEM_REG_OUT_ID..=DEVX_UMEM_REG_OUT_ID],
        (mlx5::object::DEVX, mlx5::method::DEVX_SUBSCRIBE_EVENT)
        | (mlx5::object::DEVX_ASYNC_EVENT_FD, _) => &[],
        _ => &[QUERY_DM_RESP_START_OFFSET..=QUERY_DM_RESP_LENGTH],
    }
}

#[repr(C)]
struct Ioctl {
    header: Header,
    attributes: [Attribute; MOST_ATTRIBUTES],
}

/// An open device, and the descriptors that it has handed out.
struct Open<'a> {
    rig: &'a Rig,
    file: File,
    received: Vec<RawFd>,
}

impl Open<'_> {
    /// Returns the call's results, if it succeeds.
    fn call(&mut self, bytes: &[u8]) -> Option<[u32; 2]> {
        let ([object_id, method_id], rest) = <[u16; 2]>::read_from_prefix(bytes).ok()?;
        let is_output = |id: u16| outputs(object_id, method_id).iter().any(|ids| ids.contains(&id));
        let split = |(flags, bytes): (u8, &[u8])| {
            u16::read_from_prefix(bytes).ok().map(|(id, value)| (id, flags, value.to_vec()))
        };
        let mut values: Vec<_> = steps(rest).filter_map(split).take(MOST_ATTRIBUTES).collect();
        let mut attributes = [Attribute::default(); MOST_ATTRIBUTES];
        for ((id, flags, value), attribute) in values.iter_mut().zip(&mut attributes) {
            // An address that is not mapped is refused, as by Linux.
            for word in value.as_chunks_mut().0 {
                let address = Some(usize::from_ne_bytes(*word)).filter(|&it| is_mapped(it));
                *word = address.map_or(*word, |address| confine(address).to_ne_bytes());
            }
            (attribute.attr_id, attribute.flags) = (*id, (*flags).into());
            attribute.len = value.len().try_into().ok()?;
            match attribute.data.as_mut_bytes().get_mut(..value.len()) {
                Some(inline) if !is_output(*id) => inline.copy_from_slice(value),
                _ => attribute.data = value.as_mut_ptr().expose_provenance(),
            }
        }
        let length =
            (size_of::<Header>() + values.len() * size_of::<Attribute>()).try_into().ok()?;
        let num_attrs = values.len().try_into().ok()?;
        let header = Header { length, object_id, method_id, num_attrs, ..Header::default() };
        let (mut ioctl, fabric) = (Ioctl { header, attributes }, self.rig.infiniband.path());
        // SAFETY: the buffers are `values`, and any address in them is unmapped or in the arena.
        unsafe { umlx5_uverbs::ioctl(fabric, self.file.as_raw_fd(), (&raw mut ioctl).cast()) }
            .ok()?;

        let value = |wanted: u16| values.iter().find(|it| it.0 == wanted).map(|it| &it.2[..]);
        let word = |id| Some(u32::read_from_prefix(value(id)?).ok()?.0);
        let handle = |id| {
            ioctl.attributes[..values.len()]
                .iter()
                .find(|it| it.attr_id == id)?
                .data
                .try_into()
                .ok()
        };
        let (handle, is_descriptor) = match (object_id, method_id) {
            (object::DEVICE, method::INVOKE_WRITE) => {
                let opens = [command::GET_CONTEXT, command::CREATE_COMP_CHANNEL];
                (word(CORE_OUT), opens.contains(&word(WRITE_CMD)?))
            }
            (..mlx5::object::DEVX, _) => (handle(0), object_id == object::ASYNC_EVENT),
            _ => (handle(0x1000), object_id == mlx5::object::DEVX_ASYNC_EVENT_FD),
        };
        self.received.extend(handle.filter(|_| is_descriptor).map(u32::cast_signed));
        let answer =
            value(DEVX_OBJ_CREATE_CMD_OUT).and_then(|it| ObjectOut::ref_from_prefix(it).ok());
        let number = answer.map(|answer| answer.0.number()).or(word(DEVX_UMEM_REG_OUT_ID));
        Some([handle.unwrap_or(0), number.unwrap_or(0)])
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        umlx5_uverbs::closing(self.file.as_raw_fd());
        for &fd in &self.received {
            assert!(umlx5_uverbs::closing(fd), "descriptor {fd} is not the program's");
            // SAFETY: it was handed to us.
            unsafe { rustix::io::close(fd) };
        }
    }
}

pub(crate) fn run(rig: &Rig, input: &[u8]) -> Tally {
    rig.arena.clear();
    let file = File::open("/dev/zero").expect("it stands for the device file");
    let (mut open, mut results, mut tally) =
        (Open { rig, file, received: Vec::new() }, Vec::new(), Tally::default());
    for (_, bytes) in steps(input) {
        let outcome = open.call(&resolve(bytes, &results));
        tally.note(outcome.is_some());
        results.extend(outcome.unwrap_or_default());
    }
    tally
}
