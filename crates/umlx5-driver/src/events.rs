//! Hands each event of the card to the object that it concerns.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock};

use umlx5_hw::{Cqn, Event, Qpn};

/// Receives the events of one object, on any thread. It must not block or wait for the card, and may
/// be called once more just after its object is destroyed. Every listener hears of an internal error.
pub type Listener = Arc<dyn Fn(Event) + Send + Sync>;

/// What an event is about.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names are the documentation")]
pub enum Subject {
    Cq(Cqn),
    Qp(Qpn),
    Srq(u32),
    PageFaults,
    Device,
}

#[derive(Default)]
pub(crate) struct Events {
    listeners: RwLock<HashMap<Subject, Listener>>,
    card_dead: AtomicBool,
}

impl Events {
    #[inline]
    pub(crate) fn is_card_dead(&self) -> bool {
        self.card_dead.load(Ordering::Acquire)
    }

    pub(crate) fn subscribe(
        self: &Arc<Self>,
        subject: Subject,
        listener: Listener,
    ) -> Subscription {
        self.listeners.write().unwrap_or_else(PoisonError::into_inner).insert(subject, listener);
        Subscription { events: self.clone(), subject }
    }

    pub(crate) fn dispatch(&self, event: Event) {
        let listeners = || self.listeners.read().unwrap_or_else(PoisonError::into_inner);
        let subject = match event {
            Event::Completion(cqn) | Event::CqOverrun(cqn) => Subject::Cq(cqn),
            Event::Established(qpn)
            | Event::Drained(qpn)
            | Event::KeyViolation(qpn)
            | Event::TargetDrained(qpn)
            | Event::LastReceive(qpn)
            | Event::QpFailed { qpn, .. } => Subject::Qp(qpn),
            Event::SrqLimit(number) => Subject::Srq(number),
            Event::PageFault { .. } => Subject::PageFaults,
            Event::Port { .. } => Subject::Device,
            Event::InternalError => {
                self.card_dead.store(true, Ordering::Release);
                let all: Vec<Listener> = listeners().values().cloned().collect();
                return all.iter().for_each(|listener| listener(Event::InternalError));
            }
        };
        let listener = listeners().get(&subject).cloned();
        if let Some(listener) = listener {
            listener(event);
        }
    }
}

/// Must be dropped before its object is destroyed, as the number may then be reused.
pub struct Subscription {
    events: Arc<Events>,
    subject: Subject,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // Dropped after the lock is released, since a listener can own anything.
        let _listener = self
            .events
            .listeners
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .remove(&self.subject);
    }
}
