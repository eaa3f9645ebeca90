//! Commands on two event channels of rdma_cm, on a fabric with no network.
//!
//! A step is a command with its header. The first two results are the channels, and each command adds
//! the ID that it returns.

#![allow(unsafe_code)]

use std::fs::File;
use std::mem::offset_of;
use std::os::fd::AsRawFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use umlx5_uverbs::abi::rdma_cm::{command::*, *};
use umlx5_uverbs::abi::rdma_cma::{Ib, Inet, Inet6, family};
use umlx5_uverbs::rdma_cm::{Written, write};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::arena::START;
use crate::script::{bytes, handle, resolve, step, steps};
use crate::{Rig, Tally};

/// How long an event may take. The test of the seeds must not miss one, and a fuzzer must not idle.
const PATIENCE: Timespec = Timespec { tv_sec: if cfg!(test) { 30 } else { 0 }, tv_nsec: 1_000_000 };

/// Points the buffer of a command at the arena, unless it is null. Returns where an ID is answered.
fn confine(written: &mut [u8]) -> Option<usize> {
    let (header, _) = Header::read_from_prefix(written).ok()?;
    let input = &mut written[size_of::<Header>()..];
    let (pointer, id) = match header.cmd {
        CREATE_ID => (offset_of!(Create, response), 0),
        GET_EVENT => (0, offset_of!(Event, id)),
        SET_OPTION => {
            // Its length has 32 bits, of which the arena holds 16.
            input.get_mut(offset_of!(SetOption, optlen) + 2..size_of::<SetOption>())?.fill(0);
            (offset_of!(SetOption, optval), 0)
        }
        DESTROY_ID | MIGRATE_ID | QUERY | QUERY_ROUTE | INIT_QP_ATTR | JOIN_IP_MCAST
        | JOIN_MCAST | LEAVE_MCAST => (0, 0),
        _ => return None,
    };
    let pointer = input.get_mut(pointer..)?.first_chunk_mut().filter(|it| **it != [0; 8])?;
    *pointer = START.to_ne_bytes();
    Some(START + id)
}

pub(crate) fn run(rig: &Rig, input: &[u8]) -> Tally {
    let (fabric, mut tally) = (rig.infiniband.path(), Tally::default());
    let channels = [(); 2].map(|()| {
        let file = File::open("/dev/zero").expect("it stands for the device file");
        umlx5_uverbs::sysfs::opened(fabric, b"/dev/infiniband/rdma_cm", file.as_raw_fd())
            .expect("the channel opens");
        file
    });
    let mut results = Vec::from_iter(channels.iter().map(|file| file.as_raw_fd().cast_unsigned()));
    for (kind, bytes) in steps(input) {
        let (channel, mut bytes) = (&channels[usize::from(kind % 2)], resolve(bytes, &results));
        // An option's value is what follows the command.
        let value = bytes.get(size_of::<Header>() + size_of::<SetOption>()..).unwrap_or_default();
        rig.arena.at(START).write(0, value);
        let id = confine(&mut bytes);
        // SAFETY: its buffer is null or the arena, which is longer than any room that it can state.
        let attempt = || unsafe { write(fabric, channel.as_raw_fd(), &bytes) };
        let mut written = attempt();
        if matches!(written, Written::NoEvent) {
            poll(&mut [PollFd::new(channel, PollFlags::IN)], Some(&PATIENCE)).ok();
            written = attempt();
        }
        tally.note(matches!(written, Written::Done(Ok(()))));
        results.push(id.map_or(0, |id| rig.arena.at(id).read(0)));
    }
    channels.iter().for_each(|file| _ = umlx5_uverbs::closing(file.as_raw_fd()));
    tally
}

const SERVER: u8 = 0;
const CLIENT: u8 = 1;
const TCP: u16 = 0x106;
const UDP: u16 = 0x111;

fn on(channel: u8, cmd: u32, input: impl IntoBytes + Immutable) -> Vec<u8> {
    let r#in = size_of_val(&input).try_into().expect("commands are short");
    step(channel, &bytes![Header { cmd, r#in, out: 1024 }, input, [1_u8, 0, 0, 0]][..])
}

fn padded<const N: usize>(address: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| address.get(index).copied().unwrap_or(0))
}

fn create(channel: u8, ps: u16) -> Vec<u8> {
    on(channel, CREATE_ID, Create { uid: 1, response: 1, ps, ..Default::default() })
}

fn event(channel: u8) -> Vec<u8> {
    on(channel, GET_EVENT, 1_u64)
}

/// Brings a request from a client to a server, whose ID for it is result 12.
fn asking(space: u16, address: &[u8]) -> Vec<u8> {
    let (listener, id) = (handle(2), handle(3));
    let size = address.len().try_into().expect("addresses are short");
    let conn_param = Parameters { valid: 1, qp_num: 77, private_data_len: 8, ..Default::default() };
    [
        create(SERVER, space),
        create(CLIENT, space),
        on(
            SERVER,
            BIND,
            Bind { id: listener, addr_size: size, reserved: 0, addr: padded(address) },
        ),
        on(SERVER, LISTEN, Listen { id: listener, backlog: 4 }),
        on(
            CLIENT,
            RESOLVE_ADDR,
            Resolve { id, dst_size: size, dst_addr: padded(address), ..Default::default() },
        ),
        event(CLIENT),
        on(CLIENT, RESOLVE_ROUTE, ResolveRoute { id, timeout_ms: 100 }),
        event(CLIENT),
        on(CLIENT, QUERY, Query { response: 1, id, option: interface::QUERY_PATH }),
        on(CLIENT, CONNECT, Connect { conn_param, id, ..Default::default() }),
        event(SERVER),
    ]
    .concat()
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let inet = |sin_addr| Inet { sin_family: family::INET, sin_port: 7, sin_addr, _zero: [0; 8] };
    let sin6_addr = std::net::Ipv6Addr::LOCALHOST.octets();
    let v6 = Inet6 { sin6_family: family::INET6, sin6_port: 8, sin6_addr, ..Default::default() };
    let (v4, ib) = (inet([127, 0, 0, 1]), Ib { sib_family: family::IB, ..Default::default() });
    let (first, client, id) = (handle(2), handle(3), handle(12));
    let conn_param = Parameters { valid: 1, qp_num: 78, ..Default::default() };
    let accept = on(SERVER, ACCEPT, Accept { uid: 2, conn_param, id, ..Default::default() });
    let option =
        SetOption { optval: 1, id: first, optname: option::ID_REUSEADDR, optlen: 4, level: 0 };
    let group =
        JoinIp { response: 1, uid: 1, addr: padded(inet([224, 1, 1, 1]).as_bytes()), id: first };
    let scripts = [
        vec![
            asking(TCP, v4.as_bytes()),
            on(SERVER, INIT_QP_ATTR, InitQp { response: 1, id, qp_state: 2 }),
            accept.clone(),
            event(CLIENT),
            on(CLIENT, ACCEPT, Accept { id: client, ..Default::default() }),
            event(SERVER),
            on(SERVER, QUERY_ROUTE, Query { response: 1, id, option: 0 }),
            on(CLIENT, DISCONNECT, client),
            event(SERVER),
            on(SERVER, DESTROY_ID, Destroy { response: 1, id, _reserved: 0 }),
        ],
        vec![
            asking(TCP, v6.as_bytes()),
            on(SERVER, REJECT, Reject { id, ..Default::default() }),
            event(CLIENT),
        ],
        vec![asking(UDP, v4.as_bytes()), accept, event(CLIENT)],
        vec![
            create(SERVER, UDP),
            on(SERVER, SET_OPTION, option),
            on(SERVER, BIND_IP, BindIp { _response: 0, addr: padded(v4.as_bytes()), id: first }),
            on(SERVER, JOIN_IP_MCAST, group),
            event(SERVER),
            on(SERVER, LEAVE_MCAST, Destroy { response: 1, id: handle(5), _reserved: 0 }),
            on(CLIENT, MIGRATE_ID, Migrate { response: 1, id: first, fd: handle(0).cast_signed() }),
        ],
        vec![
            create(SERVER, TCP),
            on(
                SERVER,
                BIND,
                Bind { id: first, addr_size: 48, reserved: 0, addr: padded(ib.as_bytes()) },
            ),
        ],
    ];
    scripts.map(|steps| steps.concat()).into()
}
