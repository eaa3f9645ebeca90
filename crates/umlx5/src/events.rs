//! What a device reports other than by a completion.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, future};

use umlx5_hw as hw;

use crate::wake::{Sleepers, block_on};
use crate::{Cause, Device, Error, Result, lock};

/// An asynchronous event. Queues are named by their numbers.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum Event {
    /// The card has stopped a queue pair or an XRC target, or its sends.
    Failed { queue_pair: u32, cause: Cause },
    /// An XRC target has received its first request.
    Established { queue_pair: u32 },
    /// A [drain](crate::QueuePair::drain) has ended.
    Drained { queue_pair: u32 },
    /// A queue pair that has stopped will take no more from a shared receive queue.
    LastReceive { queue_pair: u32 },
    /// A shared receive queue has fallen below its [limit](crate::SharedReceiveQueue::set_limit).
    LimitReached { shared_queue: u32 },
    /// The port has gone down or come up.
    Port { active: bool },
    /// The card has stopped for good. Every request is flushed.
    DeviceFailed,
}

/// The events of a device since [`Device::events`]. They queue up until they are taken.
pub struct Events(Arc<Inbox>);

#[derive(Default)]
struct Inbox {
    events: Mutex<VecDeque<Event>>,
    sleepers: Sleepers,
}

/// Hands what the queues of a device hear to every inbox.
#[derive(Default)]
pub(crate) struct Herald {
    inboxes: Mutex<Vec<Weak<Inbox>>>,
    /// Every queue hears of the card's death.
    told_of_death: AtomicBool,
}

impl Herald {
    pub(crate) fn announce(&self, event: hw::Event) {
        let event = match event {
            hw::Event::QpFailed { qpn, cause, .. } => Event::Failed { queue_pair: qpn.0, cause },
            hw::Event::Established(qpn) => Event::Established { queue_pair: qpn.0 },
            hw::Event::Drained(qpn) => Event::Drained { queue_pair: qpn.0 },
            hw::Event::LastReceive(qpn) => Event::LastReceive { queue_pair: qpn.0 },
            hw::Event::SrqLimit(shared_queue) => Event::LimitReached { shared_queue },
            hw::Event::Port { active } => Event::Port { active },
            hw::Event::InternalError if !self.told_of_death.swap(true, Ordering::Relaxed) => {
                Event::DeviceFailed
            }
            _ => return,
        };
        let inboxes: Vec<_> = lock(&self.inboxes).iter().filter_map(Weak::upgrade).collect();
        for inbox in inboxes {
            lock(&inbox.events).push_back(event.clone());
            inbox.sleepers.wake();
        }
    }
}

impl Device {
    /// Starts listening to its asynchronous events. Each listener gets them all.
    pub fn events(&self) -> Events {
        let (inbox, mut inboxes) = (Arc::default(), lock(&self.herald.inboxes));
        inboxes.retain(|inbox| inbox.strong_count() != 0);
        inboxes.push(Arc::downgrade(&inbox));
        Events(inbox)
    }
}

impl Events {
    /// Takes the next event, if there is one.
    pub fn poll(&self) -> Option<Event> {
        lock(&self.0.events).pop_front()
    }

    /// Sleeps until the next event. It fails only with [`Error::TimedOut`].
    pub fn wait(&self, timeout: Duration) -> Result<Event> {
        block_on(timeout, |context| self.poll_next(context)).ok_or(Error::TimedOut)
    }

    /// Awaits the next event, on any runtime. Dropping the future loses nothing.
    pub async fn next(&self) -> Event {
        future::poll_fn(|context| self.poll_next(context)).await
    }

    /// Takes the next event, or arranges for the task to be woken when there may be one.
    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Event> {
        self.0.sleepers.add(context);
        self.poll().map_or(Poll::Pending, Poll::Ready)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}
