//! Event channels, on which a program hears of the objects that it has made through DEVX.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use rustix::io::{self, Errno};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};
use umlx5_hw::layout::Codes;
use umlx5_hw::user::{Eqe, EventType};
use umlx5_hw::{Event, QpAlarm};
use umlx5_nic::PrivateFd;
use zerocopy::IntoBytes;

use crate::abi::mlx5::attribute::*;
use crate::abi::mlx5::channel::OMIT_DATA;
use crate::call::Call;
use crate::context::Context;
use crate::errno::{Failure, valid};
use crate::process::{self, Open};
use crate::verbs::Outcome;

/// The most types of event in one subscription, as in Linux.
const MAX_TYPES: usize = 16;
const RETRY_PERIOD: Duration = Duration::from_millis(1);

/// A socket of packets, since a read must give one event however much it asks for.
pub(crate) struct Channel {
    socket: Arc<PrivateFd>,
    omits_data: bool,
    /// The events for which the socket had no room. A thread runs for as long as there are any.
    backlog: Mutex<VecDeque<Vec<u8>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Channel {
    fn push(self: Arc<Self>, cookie: u64, eqe: &Eqe) {
        let record = [cookie.as_bytes(), if self.omits_data { &[] } else { eqe.as_bytes() }];
        let mut backlog = lock(&self.backlog);
        backlog.push_back(record.concat());
        if backlog.len() == 1 && !self.flush(&mut backlog) {
            let channel = Arc::downgrade(&self);
            let is_done =
                move || channel.upgrade().is_none_or(|it| it.flush(&mut lock(&it.backlog)));
            let retry = move || {
                while !is_done() {
                    std::thread::sleep(RETRY_PERIOD);
                }
            };
            if umlx5_hw::spawn_quiet("umlx5-events", retry).is_err() {
                backlog.clear();
            }
        }
    }

    /// Returns whether all of `backlog` has gone.
    fn flush(&self, backlog: &mut VecDeque<Vec<u8>>) -> bool {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        while let Some(record) = backlog.front()
            && self.socket.with(|socket| net::send(socket, record, flags)) != Err(Errno::AGAIN)
        {
            backlog.pop_front();
        }
        backlog.is_empty()
    }
}

struct Subscriber {
    types: Vec<EventType>,
    /// Closing it ends the subscription.
    channel: Weak<Channel>,
    cookie: u64,
    /// An eventfd that is counted up in place of the channel.
    counter: Option<Arc<PrivateFd>>,
}

/// Who hears of one object, or of the port.
#[derive(Default)]
pub(crate) struct Subscribers(Mutex<Vec<Subscriber>>);

impl Subscribers {
    pub(crate) fn deliver(&self, event: &Event) {
        let Some(eqe) = encode(event) else { return };
        for subscriber in lock(&self.0).iter().filter(|it| it.types.contains(&eqe.kind())) {
            match (subscriber.channel.upgrade(), &subscriber.counter) {
                (None, _) => {}
                (Some(channel), None) => channel.push(subscriber.cookie, &eqe),
                // It fails only at a count that no program lives to see.
                (_, Some(counter)) => _ = counter.with(|fd| io::write(fd, 1_u64.as_bytes())),
            }
        }
    }
}

fn encode(event: &Event) -> Option<Eqe> {
    const OVERRUN: u8 = 1;
    const PORT_DOWN: u8 = 1;
    const PORT_ACTIVE: u8 = 4;
    let about = |kind, number| Eqe::new().with_kind(kind).with_number(number);
    Some(match *event {
        Event::Completion(cqn) => about(EventType::COMPLETION, cqn.0),
        Event::CqOverrun(cqn) => {
            about(EventType::CQ_ERROR, 0).with_failed_cq(cqn.0).with_cq_syndrome(OVERRUN)
        }
        Event::Established(qpn) => about(EventType::ESTABLISHED, qpn.0),
        Event::LastReceive(qpn) => about(EventType::LAST_RECEIVE, qpn.0),
        Event::TargetDrained(dct) => about(EventType::DCT_DRAINED, dct.0),
        Event::KeyViolation(dct) => about(EventType::DCT_KEY_VIOLATION, dct.0),
        Event::SrqLimit(number) => about(EventType::SRQ_LIMIT, number).with_queue_type(1),
        Event::Port { active } => about(EventType::PORT_CHANGE, 0)
            .with_sub_type(if active { PORT_ACTIVE } else { PORT_DOWN })
            .with_port(1),
        Event::QpFailed { qpn, alarm, .. } => match alarm? {
            QpAlarm::Access => about(EventType::ACCESS_ERROR, qpn.0),
            QpAlarm::InvalidRequest => about(EventType::INVALID_REQUEST, qpn.0),
            QpAlarm::Fatal => about(EventType::QUEUE_FATAL, qpn.0),
        },
        _ => return None,
    })
}

pub(super) fn open(call: &mut Call<'_>) -> Outcome {
    call.accept(&[DEVX_ASYNC_EVENT_FD_ALLOC_HANDLE, DEVX_ASYNC_EVENT_FD_ALLOC_FLAGS])?;
    let flags: u32 = call.input(DEVX_ASYNC_EVENT_FD_ALLOC_FLAGS)?;
    valid(flags & !OMIT_DATA == 0, "the set of flags")?;
    let (ours, theirs) =
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let socket = PrivateFd::new(ours)?;
    process::protect(&socket)?;
    let channel = Channel { socket, omits_data: flags != 0, backlog: Mutex::default() };
    process::install(theirs.as_raw_fd(), Open::Events(Arc::new(channel)))?;
    call.set_handle(DEVX_ASYNC_EVENT_FD_ALLOC_HANDLE, theirs.into_raw_fd().cast_unsigned());
    Ok(())
}

/// A copy of the program's eventfd.
fn counter(fd: RawFd) -> Result<Arc<PrivateFd>, Failure> {
    let file = rustix::fs::readlink(format!("/proc/self/fd/{fd}"), []).map_err(|_| Errno::BADF)?;
    valid(file.as_bytes() == b"anon_inode:[eventfd]", "a descriptor that is no eventfd")?;
    // SAFETY: it is open, and only copied.
    let copy = PrivateFd::new(io::fcntl_dupfd_cloexec(unsafe { BorrowedFd::borrow_raw(fd) }, 0)?)?;
    process::protect(&copy)?;
    Ok(copy)
}

pub(super) fn subscribe(context: &Context, call: &mut Call<'_>) -> Outcome {
    call.accept(&Vec::from_iter(DEVX_SUBSCRIBE_EVENT_FD_HANDLE..=DEVX_SUBSCRIBE_EVENT_COOKIE))?;
    let fd = call.handle(DEVX_SUBSCRIBE_EVENT_FD_HANDLE)?.cast_signed();
    let Some(Open::Events(channel)) = process::find(fd) else { return Err(Errno::BADF.into()) };
    let object = call.handle(DEVX_SUBSCRIBE_EVENT_OBJ_HANDLE).ok();
    let (numbers, rest) = call.bytes(DEVX_SUBSCRIBE_EVENT_TYPE_NUM_LIST).as_chunks();
    valid((1..=MAX_TYPES).contains(&numbers.len()) && rest.is_empty(), "the list's length")?;
    let known = |number: &[u8; 2]| {
        let kind = EventType(u16::from_ne_bytes(*number).try_into().ok()?);
        let exists = EventType::C_VALUES.iter().any(|&(_, code)| code == u64::from(kind.0));
        (exists && (kind == EventType::PORT_CHANGE) == object.is_none()).then_some(kind)
    };
    let types: Option<_> = numbers.iter().map(known).collect();
    let types = types.ok_or(Failure::Invalid("this type of event"))?;
    let counter = call.input(DEVX_SUBSCRIBE_EVENT_FD_NUM).ok().map(counter).transpose()?;
    let cookie = call.input(DEVX_SUBSCRIBE_EVENT_COOKIE).unwrap_or(0);

    let objects = context.objects();
    let of_object = |handle| objects.devx.get(handle).ok_or(Failure::Handle("DEVX object", handle));
    let object = object.map(of_object).transpose()?;
    let mut subscribers = lock(&object.map_or(&objects.devx.port, |it| &it.subscribers).0);
    subscribers.retain(|subscriber| subscriber.channel.strong_count() != 0);
    subscribers.push(Subscriber { types, channel: Arc::downgrade(&channel), cookie, counter });
    Ok(())
}
