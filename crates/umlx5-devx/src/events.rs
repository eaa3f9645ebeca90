//! The thread that turns what the kernel reports into the driver's events.

#![allow(unsafe_code)]

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::{OFlags, fcntl_setfl};
use umlx5_hw::user::EventType;
use umlx5_hw::{Cqn, Event, EventHandler, QpAlarm, Qpn};
use zerocopy::IntoBytes;

use crate::Error;
use crate::library::{self, AsyncEvent, Channel, Raw};
use crate::objects::{Class, Objects};
use crate::session::{Owned, Session};

/// All that a real card says of why a queue pair has failed.
#[derive(Debug, thiserror::Error)]
#[error("the card reported {0:?}")]
struct Alarm(EventType);

const QP_EVENTS: &[EventType] = &[
    EventType::ESTABLISHED,
    EventType::LAST_RECEIVE,
    EventType::QUEUE_FATAL,
    EventType::INVALID_REQUEST,
    EventType::ACCESS_ERROR,
];
const EVENTS: [(Class, &[EventType]); 3] = [
    (Class::Cq, &[EventType::COMPLETION, EventType::CQ_ERROR]),
    (Class::Pool, &[EventType::SRQ_LIMIT]),
    (Class::Qp, QP_EVENTS),
];

struct Shared {
    channel: Owned<Channel>,
    stop: OwnedFd,
    handler: OnceLock<EventHandler>,
    objects: Arc<Objects>,
}

pub(crate) struct Events {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Events {
    pub(crate) fn start(session: &Arc<Session>, objects: &Arc<Objects>) -> Result<Self, Error> {
        let flags = library::MLX5DV_DEVX_CREATE_EVENT_CHANNEL_FLAGS_OMIT_EV_DATA;
        // SAFETY: the context is open, and the channel is destroyed once.
        let channel = unsafe {
            let made = (session.library.mlx5dv_devx_create_event_channel)(session.context, flags);
            let call = "creating an event channel";
            session.own(call, made, |it, raw| (it.mlx5dv_devx_destroy_event_channel)(raw))?
        };
        let failed = |cause| Error::Call("starting the thread for events", cause);
        let stop = eventfd(0, EventfdFlags::CLOEXEC).map_err(|errno| failed(errno.into()))?;
        let shared =
            Arc::new(Shared { channel, stop, handler: OnceLock::new(), objects: objects.clone() });
        for file in shared.files() {
            fcntl_setfl(file, OFlags::NONBLOCK).map_err(|errno| failed(errno.into()))?;
        }
        let worker = shared.clone();
        let thread = umlx5_hw::spawn_quiet("umlx5-events", move || worker.run()).map_err(failed)?;
        Ok(Self { shared, thread: Some(thread) })
    }

    pub(crate) fn set_handler(&self, handler: EventHandler) {
        self.shared.handler.get_or_init(|| handler);
    }

    /// Asks for the events of a new object. `serial` tells it from the last one with its number.
    ///
    /// # Safety
    /// `object` must be live.
    pub(crate) unsafe fn subscribe(
        &self,
        (class, number): (Class, u32),
        serial: u32,
        object: Raw,
    ) -> Result<(), Error> {
        let channel = &self.shared.channel;
        let subscribe = channel.session.library.mlx5dv_devx_subscribe_devx_event;
        for kind in EVENTS.iter().filter(|of| of.0 == class).flat_map(|of| of.1) {
            let cookie = u64::from(serial) << 32 | u64::from(kind.0) << 24 | u64::from(number);
            // SAFETY: passed on to the caller. The list has two bytes.
            let result = unsafe { subscribe(channel.raw, object, 2, &kind.0.into(), cookie) };
            // Firmware chooses which others a process may have, and Linux refuses the rest.
            let is_withheld = result == rustix::io::Errno::INVAL.raw_os_error();
            if *kind == EventType::COMPLETION || !is_withheld {
                Error::check("subscribing to events", result)?;
            }
        }
        Ok(())
    }
}

impl Shared {
    fn files(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: the channel and its context live as long as `self`, and keep these open.
        unsafe {
            [self.channel.raw.fields().fd, self.channel.session.context.fields().async_fd]
                .map(|fd| BorrowedFd::borrow_raw(fd))
        }
    }

    fn run(&self) {
        let Session { library, context } = *self.channel.session;
        let [channel, device] = self.files();
        let (mut cookie, mut event) = (0, AsyncEvent::default());
        loop {
            let mut files =
                [&channel, &device].map(|file| PollFd::new(file, PollFlags::IN)).to_vec();
            files.push(PollFd::new(&self.stop, PollFlags::IN));
            if poll(&mut files, None).is_ok() && !files[2].revents().is_empty() {
                return;
            }
            // The kernel hangs up when the card is taken away.
            let mut is_dead = files.iter().any(|it| it.revents().intersects(!PollFlags::IN));
            // SAFETY: the channel and the context are live, and the buffers have the sizes that it writes.
            unsafe {
                while (library.mlx5dv_devx_get_event)(self.channel.raw, &mut cookie, 8) > 0 {
                    self.decode(cookie).into_iter().for_each(|event| self.raise(event));
                }
                while !files[1].revents().is_empty()
                    && (library.ibv_get_async_event)(context, &mut event) == 0
                {
                    is_dead |= event.event_type == library::IBV_EVENT_DEVICE_FATAL;
                    (library.ibv_ack_async_event)(&mut event);
                }
            }
            if is_dead {
                return self.raise(Event::InternalError);
            }
        }
    }

    fn raise(&self, event: Event) {
        self.handler.get().into_iter().for_each(|handler| handler(event.clone()));
    }

    /// `None` if its object has been destroyed since.
    fn decode(&self, cookie: u64) -> Option<Event> {
        let [serial @ .., kind, high, middle, low] = cookie.to_be_bytes();
        let (kind, number) = (EventType(kind), u32::from_be_bytes([0, high, middle, low]));
        let class = EVENTS.iter().find(|of| of.1.contains(&kind))?.0;
        let object = self.objects.get((class, number)).ok()?;
        (object.serial == u32::from_be_bytes(serial)).then_some(())?;
        let (qpn, cause) = (Qpn(number), || Arc::new(Alarm(kind)));
        let failed = |alarm| Event::QpFailed { qpn, alarm: Some(alarm), cause: cause() };
        Some(match kind {
            EventType::COMPLETION => {
                object.record.as_ref()?.count_event();
                Event::Completion(Cqn(number))
            }
            EventType::CQ_ERROR => Event::CqOverrun(Cqn(number)),
            EventType::SRQ_LIMIT => Event::SrqLimit(number),
            EventType::ESTABLISHED => Event::Established(qpn),
            EventType::LAST_RECEIVE => Event::LastReceive(qpn),
            EventType::ACCESS_ERROR => failed(QpAlarm::Access),
            EventType::INVALID_REQUEST => failed(QpAlarm::InvalidRequest),
            _ => failed(QpAlarm::Fatal),
        })
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        if rustix::io::write(&self.shared.stop, 1_u64.as_bytes()).is_ok() {
            self.thread.take().into_iter().for_each(umlx5_hw::join_unless_current);
        }
    }
}
