//! The channels that exist, by initiator.
//!
//! A channel starts only once those of its initiator that were dismissed have ended, with all their
//! I/O. So a write from an old connection never lands after its retry.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Waker;

use crate::iu::LogoutReason;

const MAX_CHANNELS: usize = 256;

#[derive(Default)]
pub(super) struct Roster(Mutex<Vec<Arc<Entry>>>);

struct Entry {
    initiator: [u8; 16],
    waker: Waker,
    dismissal: OnceLock<LogoutReason>,
    ended: OnceLock<()>,
}

/// A channel's place on the roster. Dropping it says that the channel can touch no disk any more.
pub(super) struct Seat<'a> {
    roster: &'a Roster,
    entry: Arc<Entry>,
    predecessors: Vec<Arc<Entry>>,
}

impl Entry {
    fn dismiss(&self, reason: LogoutReason) {
        self.dismissal.get_or_init(|| reason);
        self.waker.wake_by_ref();
    }
}

impl Roster {
    fn entries(&self) -> MutexGuard<'_, Vec<Arc<Entry>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a channel if there is room. Unless it `keeps_others`, it dismisses its initiator's others.
    pub(super) fn join(
        &self,
        initiator: [u8; 16],
        keeps_others: bool,
        waker: Waker,
    ) -> Option<Seat<'_>> {
        let (mut entries, mut predecessors) = (self.entries(), Vec::new());
        for other in entries.iter().filter(|other| other.initiator == initiator) {
            if !keeps_others {
                other.dismiss(LogoutReason::REPLACED_BY_LOGIN);
            }
            predecessors.extend(other.dismissal.get().map(|_| other.clone()));
        }
        (entries.len() < MAX_CHANNELS).then(|| {
            let (dismissal, ended) = Default::default();
            let entry = Arc::new(Entry { initiator, waker, dismissal, ended });
            entries.push(entry.clone());
            Seat { roster: self, entry, predecessors }
        })
    }

    pub(super) fn dismiss_all(&self) {
        self.entries().iter().for_each(|entry| entry.dismiss(LogoutReason::UNSPECIFIED));
    }
}

impl Seat<'_> {
    /// Waits for the end of the channels that it replaces, and says whether there were any.
    pub(super) fn outlast_predecessors(&mut self) -> bool {
        self.predecessors.drain(..).map(|entry| *entry.ended.wait()).count() != 0
    }

    /// Why the channel must end, if it must.
    pub(super) fn dismissal(&self) -> Option<LogoutReason> {
        self.entry.dismissal.get().copied()
    }

    /// Whether its initiator has no other channel.
    pub(super) fn is_alone(&self) -> bool {
        let entries = self.roster.entries();
        entries.iter().filter(|other| other.initiator == self.entry.initiator).count() == 1
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.roster.entries().retain(|entry| !Arc::ptr_eq(entry, &self.entry));
        self.entry.ended.get_or_init(|| ());
    }
}
