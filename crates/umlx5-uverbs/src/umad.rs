//! `/dev/infiniband/umadN`: the program writes a management query, and reads the response.
//!
//! The response is made at once, in the writer's own process. Only the cards answer, so a program
//! cannot register to receive queries itself.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::offset_of;
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use rustix::io::Errno;
use umlx5_fabric::Fabric;
use umlx5_nic::model::{self, Choice};
use umlx5_wire::mad;
use umlx5_wire::port::{Class, HOP_COUNT_OFFSET, PERMISSIVE_LID, RESPONSE};
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::umad::{Header, Register, Register2, request};
use crate::context::word;
use crate::event_file::EventFile;
use crate::process::{self, Open};
use crate::{device_file, management};

pub(crate) struct Umad {
    fabric: Fabric,
    choice: Choice,
    card: u8,
    responses: EventFile,
    /// A bit for each agent that is registered.
    agents: AtomicU32,
    /// Without it, headers stop short of their partition index.
    has_pkey: AtomicBool,
}

/// Responses belong to no object.
const ANY: usize = 0;

/// Turns `fd`, which the program has just opened on the device file of `card`, into such a file.
pub(crate) fn opened(fabric: &Path, card: u8, fd: RawFd) -> Result<(), Errno> {
    let fabric = Fabric::join(fabric).map_err(|_| Errno::NODEV)?;
    let choice = Choice::from_settings(fabric.settings()).map_err(|_| Errno::NODEV)?;
    let (responses, reader) = EventFile::new(size_of::<Header>() + mad::SIZE)?;
    responses.keep_records_apart()?;
    responses.admit(ANY);
    device_file::substitute(fd, reader)?;
    let (agents, has_pkey) = Default::default();
    let file = Umad { fabric, choice, card, responses, agents, has_pkey };
    process::install(fd, Open::Management(Arc::new(file)))
}

#[inline]
fn find(fd: RawFd) -> Option<Arc<Umad>> {
    match process::is_known(fd).then(|| process::find(fd))? {
        Some(Open::Management(file)) => Some(file),
        _ => None,
    }
}

/// Whether `fd` is such a file. For any other descriptor it costs two loads.
#[inline]
pub fn is_file(fd: RawFd) -> bool {
    find(fd).is_some()
}

/// Answers the query that the program writes to `fd`.
pub fn write(fd: RawFd, bytes: &[u8]) -> Result<(), Errno> {
    find(fd).ok_or(Errno::BADF)?.write(bytes)
}

impl Umad {
    fn register(&self, qpn: u32, method_mask: [u32; 4]) -> Result<u32, Errno> {
        if qpn > 1 {
            return Err(Errno::INVAL);
        } else if method_mask != [0; 4] {
            return Err(Errno::OPNOTSUPP);
        }
        let taken = self.agents.try_update(Relaxed, Relaxed, |set| Some(set | set.checked_add(1)?));
        taken.map(u32::trailing_ones).map_err(|_| Errno::NOMEM)
    }

    /// The bit of a registered agent.
    fn agent(&self, id: u32) -> Result<u32, Errno> {
        1_u32.checked_shl(id).filter(|bit| self.agents.load(Relaxed) & bit != 0).ok_or(Errno::INVAL)
    }

    fn write(&self, bytes: &[u8]) -> Result<(), Errno> {
        let header_size = if self.has_pkey.load(Relaxed) {
            size_of::<Header>()
        } else {
            offset_of!(Header, pkey_index)
        };
        let (mut header, mut mad) = (Header::default(), [0; mad::SIZE]);
        let (head, body) = bytes.split_at_checked(header_size).ok_or(Errno::INVAL)?;
        header.as_mut_bytes()[..header_size].copy_from_slice(head);
        mad.get_mut(..body.len()).ok_or(Errno::OPNOTSUPP)?.copy_from_slice(body);
        let (query, _) = mad::Header::read_from_prefix(body).map_err(|_| Errno::INVAL)?;
        self.agent(header.id)?;
        if query.method() & RESPONSE != 0 || query.method() == mad::SEND {
            return Err(Errno::OPNOTSUPP);
        }

        let is_directed = Class(query.class()) == Class::SUBN_DIRECTED_ROUTE;
        let card = match u16::from_be_bytes(header.lid) {
            // There is no switch at the end of the link.
            _ if is_directed && mad[HOP_COUNT_OFFSET] != 0 => None,
            PERMISSIVE_LID if is_directed => Some(self.card),
            lid => (0..self.choice.devices()).find(|&card| model::lid(card) == lid),
        };
        header.length = word(header_size + mad::SIZE);
        header.status = match card {
            Some(card) => management::respond(&self.fabric, &self.choice, card, &mut mad)
                .map(|()| 0)
                .map_err(|_| Errno::IO)?,
            None => Errno::TIMEDOUT.raw_os_error().cast_unsigned(),
        };
        let response = [&header.as_bytes()[..header_size], &mad].concat();
        self.responses.try_push(ANY, &response).map_err(|_| Errno::NOMEM)
    }
}

/// Answers an `ioctl`, or fails with `ENOTTY` if `fd` is not such a file.
///
/// # Safety
/// `argument` must be null or what `number` takes.
pub unsafe fn ioctl(fd: RawFd, number: u32, argument: *mut c_void) -> Result<(), Errno> {
    let file = find(fd).ok_or(Errno::NOTTY)?;
    // Every argument starts with an agent's number.
    let id = argument.cast::<u32>();
    // SAFETY: the caller vouches for the argument.
    unsafe {
        match number {
            request::ENABLE_PKEY if file.agents.load(Relaxed) != 0 => return Err(Errno::INVAL),
            request::ENABLE_PKEY => file.has_pkey.store(true, Relaxed),
            request::REGISTER_AGENT | request::REGISTER_AGENT2 | request::UNREGISTER_AGENT
                if argument.is_null() =>
            {
                return Err(Errno::FAULT);
            }
            request::REGISTER_AGENT => {
                let asked = argument.cast::<Register>().read_unaligned();
                id.write_unaligned(file.register(asked.qpn.into(), asked.method_mask)?);
            }
            request::REGISTER_AGENT2 => {
                let asked = argument.cast::<Register2>().read_unaligned();
                id.write_unaligned(file.register(asked.qpn, asked.method_mask)?);
            }
            request::UNREGISTER_AGENT => {
                _ = file.agents.fetch_and(!file.agent(id.read_unaligned())?, Relaxed)
            }
            _ => return Err(Errno::NOTTY),
        }
    }
    Ok(())
}
