//! The channels that a target has, and how they reach each other.
//!
//! A channel stays on the roll until the last of its writes has ended, and a login waits for the
//! channels that it replaces. So a write from an old connection never lands after its retry.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, Thread};

use slab::Slab;
use umlx5::Buffer;

use super::work::Attentions;
use crate::iu::LogoutReason;
use crate::lock;
use crate::scsi::Sense;

/// Linux opens one for each of an initiator's processors.
const MAX_CHANNELS: usize = 256;

pub(super) enum Message {
    Performed {
        task: usize,
        data: Buffer,
        outcome: Result<(), Sense>,
    },
    Abort(Arc<Abort>),
    /// The task management function with this tag is complete.
    Aborted(u64),
    End(LogoutReason),
}

/// The way to a channel's thread.
#[derive(Clone)]
pub(super) struct Inbox(Sender<Message>, Thread);

impl Inbox {
    pub(super) fn of_this_thread() -> (Self, Receiver<Message>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender, thread::current()), receiver)
    }

    /// A channel that has ended needs no news.
    pub(super) fn send(&self, message: Message) {
        let _ = self.0.send(message);
        self.1.unpark();
    }
}

/// An abort that is under way. Each task that it hits holds it, and it is complete once none does.
pub(super) struct Abort {
    pub(super) lun: usize,
    /// The tag of the one task that it is for.
    pub(super) task: Option<u64>,
    pub(super) tag: u64,
    pub(super) asker: Inbox,
}

impl Drop for Abort {
    fn drop(&mut self) {
        self.asker.send(Message::Aborted(self.tag));
    }
}

struct Entry {
    initiator: [u8; 16],
    inbox: Inbox,
    attentions: Arc<Attentions>,
    is_ending: bool,
}

impl Entry {
    fn end(&mut self, reason: LogoutReason) {
        self.is_ending = true;
        self.inbox.send(Message::End(reason));
    }
}

#[derive(Default)]
struct Entries {
    all: Slab<Entry>,
    is_closed: bool,
}

#[derive(Default)]
pub(super) struct Roll {
    entries: Mutex<Entries>,
    changed: Condvar,
}

/// A channel's place on the roll.
pub(super) struct Place<'a> {
    roll: &'a Roll,
    index: usize,
    initiator: [u8; 16],
    pub(super) attentions: Arc<Attentions>,
    /// The initiator had other channels.
    pub(super) had_others: bool,
}

impl Roll {
    /// Enters a channel, ends the initiator's others unless it `keeps` them, and waits until those
    /// that are ending have gone. `None` if there is no room, or it is itself ended meanwhile.
    pub(super) fn enter(
        &self,
        initiator: [u8; 16],
        keeps: bool,
        inbox: Inbox,
        disks: usize,
    ) -> Option<Place<'_>> {
        let mut entries = lock(&self.entries);
        let (mut had_others, mut attentions) = (false, None);
        for (_, other) in entries.all.iter_mut().filter(|(_, it)| it.initiator == initiator) {
            had_others = true;
            if !keeps {
                other.end(LogoutReason::REPLACED_BY_LOGIN);
            } else if !other.is_ending {
                attentions = Some(other.attentions.clone());
            }
        }
        self.changed.notify_all();
        if entries.is_closed || entries.all.len() == MAX_CHANNELS {
            return None;
        }
        let attentions = attentions.unwrap_or_else(|| Arc::new(Attentions::after_power_on(disks)));
        let entry = Entry { initiator, inbox, attentions: attentions.clone(), is_ending: false };
        let index = entries.all.insert(entry);
        let place = Place { roll: self, index, initiator, attentions, had_others };
        let must_wait = |Entries { all, .. }: &mut Entries| {
            !all[index].is_ending
                && all.iter().any(|(_, it)| it.initiator == initiator && it.is_ending)
        };
        let waited = self.changed.wait_while(entries, must_wait);
        let is_ending = waited.unwrap_or_else(PoisonError::into_inner).all[index].is_ending;
        (!is_ending).then_some(place)
    }

    /// Ends every channel, and takes no more.
    pub(super) fn close(&self) {
        let mut entries = lock(&self.entries);
        entries.is_closed = true;
        entries.all.iter_mut().for_each(|(_, entry)| entry.end(LogoutReason::UNSPECIFIED));
        self.changed.notify_all();
    }

    pub(super) fn is_closed(&self) -> bool {
        lock(&self.entries).is_closed
    }
}

impl Place<'_> {
    /// Passes `abort` to the initiator's other channels.
    pub(super) fn spread(&self, abort: &Arc<Abort>) {
        for (index, entry) in &lock(&self.roll.entries).all {
            if entry.initiator == self.initiator && index != self.index {
                entry.inbox.send(Message::Abort(abort.clone()));
            }
        }
    }

    /// Has the disk at `lun` tell every initiator that it was reset.
    pub(super) fn announce_reset(&self, lun: usize) {
        lock(&self.roll.entries).all.iter().for_each(|(_, entry)| entry.attentions.note_reset(lun));
    }

    /// Has the initiator's next logins wait for this channel.
    pub(super) fn begin_to_leave(&self) {
        lock(&self.roll.entries).all[self.index].is_ending = true;
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        lock(&self.roll.entries).all.remove(self.index);
        self.roll.changed.notify_all();
    }
}
