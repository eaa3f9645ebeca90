//! `/dev/infiniband/rdma_cm`, to which librdmacm writes its commands.
//!
//! The program's descriptor is an eventfd that is readable while an event waits, so it can be polled
//! in any way. The process's connection manager starts with the first address that is bound, on an
//! opening of the first card that is its own.

#![allow(unsafe_code)]

mod address;
mod connection;
mod events;
mod group;
mod id;
mod query;
mod table;

use std::os::fd::RawFd;
use std::path::Path;
use std::{ptr, slice};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::rdma_cm::{Header, command};
use crate::process::{self, Open};
pub(crate) use table::Connections;

type Outcome<T = ()> = Result<T, Errno>;

/// How a command went.
pub enum Written {
    /// It was carried out, or refused.
    Done(Result<(), Errno>),
    /// It asks for an event and none waits. Read 8 bytes from the descriptor, which blocks or fails
    /// as the write should, and then write again.
    NoEvent,
}

/// Turns `fd`, which the program has just opened on the device file, into an event channel.
pub(crate) fn opened(fd: RawFd) -> Outcome {
    crate::device_file::substitute(fd, eventfd(0, EventfdFlags::CLOEXEC)?)?;
    let connections = process::connections()?;
    process::install(fd, Open::Connections(connections))?;
    connections.table().open(fd);
    Ok(())
}

/// Whether `fd` is an event channel. For any other descriptor it costs two loads.
#[inline]
pub fn is_channel(fd: RawFd) -> bool {
    process::is_known(fd) && matches!(process::find(fd), Some(Open::Connections(_)))
}

/// Carries out the command that the program writes to the event channel `fd`.
///
/// # Safety
/// The buffers that the command names must be valid.
pub unsafe fn write(fabric: &Path, fd: RawFd, bytes: &[u8]) -> Written {
    let Some(Open::Connections(connections)) = process::find(fd) else {
        return Written::Done(Err(Errno::BADF));
    };
    let parsed = Header::read_from_prefix(bytes).ok();
    let Some((header, input)) =
        parsed.and_then(|(it, rest)| Some((it, rest.get(..it.r#in.into())?)))
    else {
        return Written::Done(Err(Errno::INVAL));
    };
    let call = Call { fabric, fd, input, room: header.out.into(), connections };
    let table = &mut *connections.table();
    Written::Done(match header.cmd {
        command::GET_EVENT => match table.take_event(&call) {
            Ok(false) => return Written::NoEvent,
            taken => taken.map(drop),
        },
        command::CREATE_ID => table.create(&call),
        command::DESTROY_ID => table.destroy(&call),
        command::MIGRATE_ID => table.migrate(&call),
        command::SET_OPTION => table.set_option(&call),
        command::BIND_IP => table.bind_ip(&call),
        command::BIND => table.bind_any(&call),
        command::RESOLVE_IP => table.resolve_ip(&call),
        command::RESOLVE_ADDR => table.resolve_any(&call),
        command::RESOLVE_ROUTE => table.resolve_route(&call),
        command::QUERY => table.query(&call),
        command::QUERY_ROUTE => table.query_route(&call),
        command::INIT_QP_ATTR => table.qp_attributes(&call),
        command::LISTEN => table.listen(&call),
        command::CONNECT => table.connect(&call),
        command::ACCEPT => table.accept(&call),
        command::REJECT => table.reject(&call),
        command::DISCONNECT => table.disconnect(&call),
        command::NOTIFY => table.notify(&call),
        command::JOIN_IP_MCAST => table.join_ip(&call),
        command::JOIN_MCAST => table.join_any(&call),
        command::LEAVE_MCAST => table.leave(&call),
        command::GET_OPTION => Err(Errno::NOSYS),
        _ => Err(Errno::INVAL),
    })
}

/// One command, whose writer vouches for the buffers that it names.
struct Call<'a> {
    fabric: &'a Path,
    fd: RawFd,
    input: &'a [u8],
    /// The size of the response buffer.
    room: usize,
    connections: &'static Connections,
}

/// A response buffer that is known to be large enough.
struct Response {
    address: usize,
    room: usize,
}

impl Call<'_> {
    fn input<T: FromBytes>(&self) -> Outcome<T> {
        T::read_from_prefix(self.input).map(|read| read.0).map_err(|_| Errno::INVAL)
    }

    /// A structure whose last `optional` bytes an older library leaves off.
    fn growing_input<T: FromBytes>(&self, optional: usize) -> Outcome<T> {
        Call { input: &[self.input, &vec![0; optional]].concat(), ..*self }.input()
    }

    fn buffer(&self, address: usize, length: u32) -> Outcome<&[u8]> {
        if address == 0 {
            return Err(Errno::FAULT);
        }
        // SAFETY: the writer vouches for it.
        Ok(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), length as usize) })
    }

    /// Commands ask before they change anything.
    fn response(&self, address: usize, least: usize) -> Outcome<Response> {
        match address {
            _ if self.room < least => Err(Errno::NOSPC),
            0 => Err(Errno::FAULT),
            _ => Ok(Response { address, room: self.room }),
        }
    }
}

impl Response {
    /// Writes as much of `value` as there is room for.
    fn give(self, value: &(impl IntoBytes + Immutable + ?Sized)) {
        let (buffer, bytes) =
            (ptr::with_exposed_provenance_mut::<u8>(self.address), value.as_bytes());
        // SAFETY: the writer of the command vouches for this much room.
        unsafe { buffer.copy_from(bytes.as_ptr(), bytes.len().min(self.room)) }
    }
}

fn valid(holds: bool) -> Outcome {
    if holds { Ok(()) } else { Err(Errno::INVAL) }
}

/// `bytes`, followed by zeros.
fn widen<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}
