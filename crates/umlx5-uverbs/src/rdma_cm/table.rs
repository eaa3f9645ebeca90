//! The IDs and the event channels of a process, under one lock.
//!
//! Commands hold it while they call the manager. The manager's thread takes it to report events, with
//! the manager's own lock free.

#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::io::{IoSliceMut, Write};
use std::mem::offset_of;
use std::os::fd::{BorrowedFd, RawFd};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::io::{self, Errno, ReadWriteFlags};
use umlx5_cm::Manager;
use umlx5_fabric::{Fabric, is_at_rest, thread_id};
use umlx5_soft::SoftDevice;

use super::group::Group;
use super::id::{Id, Stage};
use super::{Call, Outcome, events, valid};
use crate::abi::rdma_cm::{Create, Destroy, Event, Migrate};
use crate::abi::rdma_cma::event;
use crate::context::word;
use crate::process;

/// How long after asking for an event a thread is given to go back to sleep.
const SETTLING: Duration = Duration::from_millis(100);
const SETTLING_NAP: Duration = Duration::from_micros(100);

/// All that a process has of rdma_cm.
#[derive(Default)]
pub(crate) struct Connections(Mutex<Table>);

impl Connections {
    pub(super) fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Destroys the IDs of the channel `fd`, which is about to be closed.
    pub(crate) fn close(&self, fd: RawFd) {
        self.let_reader_settle(fd);
        let mut table = self.table();
        table.channels.remove(&fd);
        table.ids.retain(|_, id| id.channel != fd);
        let Table { ids, groups, .. } = &mut *table;
        groups.retain(|_, group| ids.contains_key(&group.id));
    }

    /// Programs close a channel under the thread that reads it, and then exit. On a card, tearing
    /// down takes so long that the thread is asleep by then, and does not notice.
    fn let_reader_settle(&self, fd: RawFd) {
        let reader = self.table().channels.get(&fd).and_then(|channel| channel.reader);
        let Some((reader, asked)) = reader.filter(|reader| reader.0 != thread_id()) else { return };
        // One look could find it asleep on a lock.
        let mut looks_at_rest = 0;
        while looks_at_rest < 2 && asked.elapsed() < SETTLING {
            std::thread::sleep(SETTLING_NAP);
            let is_asleep = is_at_rest(std::process::id(), reader);
            looks_at_rest = if is_asleep { looks_at_rest + 1 } else { 0 };
        }
    }
}

#[derive(Default)]
pub(super) struct Table {
    pub(super) ids: HashMap<u32, Id>,
    pub(super) groups: HashMap<u32, Group>,
    channels: HashMap<RawFd, Channel>,
    issued: u32,
    manager: Option<Manager>,
    is_card_dead: bool,
}

#[derive(Default)]
struct Channel {
    events: VecDeque<Queued>,
    /// The thread that last asked for one, and when.
    reader: Option<(u32, Instant)>,
}

/// An event that the program has yet to get.
pub(super) struct Queued {
    /// The ID that it counts against, which for a request is the listener.
    owner: u32,
    pub(super) event: Event,
}

impl Queued {
    /// The ID that a request brings with it.
    fn newcomer(&self) -> Option<u32> {
        (self.event.event == event::CONNECT_REQUEST).then_some(self.event.id)
    }
}

/// Makes the channel `fd` readable or not.
fn signal(fd: RawFd, is_readable: bool) {
    // SAFETY: a channel leaves the table before its descriptor is closed, and the table is locked.
    let (file, mut count) = (unsafe { BorrowedFd::borrow_raw(fd) }, 1_u64.to_ne_bytes());
    // Reading fails only if there is nothing to read, and writing after 2^64 events.
    let _ = match is_readable {
        true => io::write(file, &count),
        false => {
            io::preadv2(file, &mut [IoSliceMut::new(&mut count)], u64::MAX, ReadWriteFlags::NOWAIT)
        }
    };
}

fn start_manager(fabric: &Path) -> Result<Manager, Box<dyn std::error::Error>> {
    let soft = SoftDevice::open_for_connections(&Fabric::join(fabric)?)?;
    soft.card.descriptors().iter().try_for_each(process::protect)?;
    Ok(soft.connection_manager()?)
}

impl Table {
    pub(super) fn open(&mut self, fd: RawFd) {
        self.channels.insert(fd, Channel::default());
    }

    pub(super) fn manager(&mut self, call: &Call<'_>) -> Outcome<Manager> {
        if self.manager.is_none() {
            let manager = self.manager.insert(start_manager(call.fabric).map_err(|error| {
                // No errno could say this much.
                let _ = writeln!(std::io::stderr(), "umlx5: cannot manage connections: {error}");
                Errno::NODEV
            })?);
            let connections = call.connections;
            manager.on_card_death(move || connections.table().remove_device());
        }
        self.manager.clone().filter(|_| !self.is_card_dead).ok_or(Errno::NODEV)
    }

    /// Linux removes a card that has failed. It spares wildcard listeners for when the card is back,
    /// which this one never is.
    fn remove_device(&mut self) {
        self.is_card_dead = true;
        let bound = self.ids.iter().filter(|(_, id)| id.stage != Stage::Idle);
        for handle in Vec::from_iter(bound.map(|(&handle, _)| handle)) {
            self.report(handle, events::plain(event::DEVICE_REMOVAL));
        }
    }

    /// A handle for an ID or a group. They stay small, since librdmacm indexes an array with an ID's,
    /// which grows to at most 65,536 and never shrinks.
    pub(super) fn new_handle(&mut self) -> Outcome<u32> {
        let handles = word(2 * (self.ids.len() + self.groups.len() + 1)).min(1 << 16);
        let mut next = (1..=handles).map(|step| (self.issued + step) % handles);
        let is_free =
            |handle: &u32| !self.ids.contains_key(handle) && !self.groups.contains_key(handle);
        self.issued = next.find(is_free).ok_or(Errno::NOMEM)?;
        Ok(self.issued)
    }

    /// The ID `handle`, which must be on the channel `fd`.
    pub(super) fn id(&mut self, fd: RawFd, handle: u32) -> Outcome<&mut Id> {
        let id = self.ids.get_mut(&handle).ok_or(Errno::NOENT)?;
        valid(id.channel == fd).map(|()| id)
    }

    /// Queues an event for the ID `owner`.
    pub(super) fn push(&mut self, owner: u32, event: Event) {
        let Some(id) = self.ids.get(&owner) else { return };
        if let Some(channel) = self.channels.get_mut(&id.channel) {
            channel.events.push_back(Queued { owner, event });
            signal(id.channel, true);
        }
    }

    /// Queues an event about the ID `handle` itself. As in Linux, there are none until it is accepted.
    pub(super) fn report(&mut self, handle: u32, event: Event) {
        if let Some(uid) = self.ids.get(&handle).map(|id| id.uid).filter(|&uid| uid != 0) {
            self.push(handle, Event { uid, id: handle, ..event });
        }
    }

    /// Takes some events off the channel `fd`.
    pub(super) fn retract(
        &mut self,
        fd: RawFd,
        pick: impl Fn(&Queued) -> bool,
    ) -> VecDeque<Queued> {
        let queue = self.channels.get_mut(&fd).map(|channel| &mut channel.events);
        let Some(queue) = queue.filter(|queue| queue.iter().any(&pick)) else {
            return VecDeque::new();
        };
        let (picked, rest) = queue.drain(..).partition(pick);
        *queue = rest;
        signal(fd, !queue.is_empty());
        picked
    }

    /// Returns whether there was an event to give.
    pub(super) fn take_event(&mut self, call: &Call<'_>) -> Outcome<bool> {
        let response = call.response(call.input()?, offset_of!(Event, _reserved))?;
        let channel = self.channels.get_mut(&call.fd).ok_or(Errno::BADF)?;
        channel.reader = Some((thread_id(), Instant::now()));
        let Some(queued) = channel.events.pop_front() else { return Ok(false) };
        // A thread that waited for this event has used up the descriptor's count.
        signal(call.fd, !channel.events.is_empty());
        if let Some(id) = self.ids.get_mut(&queued.owner) {
            id.reported += 1;
            id.backlog += u32::from(queued.newcomer().is_some());
        }
        if let Some(group) = self.groups.get_mut(&queued.event.id) {
            group.reported += 1;
        }
        response.give(&queued.event);
        Ok(true)
    }

    pub(super) fn create(&mut self, call: &Call<'_>) -> Outcome {
        let request: Create = call.input()?;
        let response = call.response(request.response, size_of::<u32>())?;
        let (id, handle) = (Id::new(call.fd, &request)?, self.new_handle()?);
        self.ids.insert(handle, id);
        response.give(&handle);
        Ok(())
    }

    pub(super) fn destroy(&mut self, call: &Call<'_>) -> Outcome {
        let request: Destroy = call.input()?;
        let response = call.response(request.response, size_of::<u32>())?;
        response.give(&self.id(call.fd, request.id)?.reported);
        let unseen = self.retract(call.fd, |queued| queued.owner == request.id);
        for handle in unseen.iter().filter_map(Queued::newcomer).chain([request.id]) {
            self.ids.remove(&handle);
        }
        self.groups.retain(|_, group| group.id != request.id);
        Ok(())
    }

    /// Moves an ID here from another channel, with the events that wait for it.
    pub(super) fn migrate(&mut self, call: &Call<'_>) -> Outcome {
        let request: Migrate = call.input()?;
        let response = call.response(request.response, size_of::<u32>())?;
        valid(self.channels.contains_key(&request.fd))?;
        response.give(&self.id(request.fd, request.id)?.reported);
        let moved = self.retract(request.fd, |queued| queued.owner == request.id);
        for handle in moved.iter().filter_map(Queued::newcomer).chain([request.id]) {
            self.ids.entry(handle).and_modify(|id| id.channel = call.fd);
        }
        moved.into_iter().for_each(|queued| self.push(queued.owner, queued.event));
        Ok(())
    }
}
