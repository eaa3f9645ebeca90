//! Names that anyone can look up, such as the ports that are bound.
//!
//! A member that has any takes a seat, which is a lease with a table in it. Only its holder writes
//! there, and a look-up reads the table of every seat. So names end with their holder, and a holder
//! that is stopped holds up nobody.

use std::collections::HashMap;
use std::mem::offset_of;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use zerocopy::FromBytes;

use crate::lease::{self, Lease};
use crate::mapping::{Mapping, Shared};
use crate::{Error, Fabric, Member, MemberId, Peer};

const PREFIX: &str = "names-";
const ENTRIES: usize = 1 << 16;
/// An entry's head has its name below this, and above it a count of its changes of name.
const CHANGE: u64 = 1 << 32;

/// What is said of a name, or of a seat.
pub type Note = [u64; 3];

#[derive(FromBytes)]
#[repr(C)]
struct Entry {
    head: AtomicU64,
    note: [AtomicU64; 3],
}

#[derive(FromBytes)]
#[repr(C)]
struct Table {
    /// Zero before the seat is ready, and after it is left.
    holder: AtomicU64,
    note: [AtomicU64; 3],
    /// How many entries are backed and may be in use.
    length: AtomicUsize,
    entries: [Entry; ENTRIES],
}

impl Shared for Table {}

fn read(note: &[AtomicU64; 3]) -> Note {
    note.each_ref().map(|word| word.load(SeqCst))
}

fn write(to: &[AtomicU64; 3], note: Note) {
    to.iter().zip(note).for_each(|(word, value)| word.store(value, SeqCst));
}

/// Whoever has a seat, as others see it.
pub struct Occupant {
    table: Mapping<Table>,
    peer: Peer,
    fabric: Fabric,
}

impl Occupant {
    /// What it said of its seat.
    pub fn note(&self) -> Note {
        read(&self.table.note)
    }

    /// Whether it has left or died.
    pub fn is_gone(&self) -> bool {
        self.table.holder.load(SeqCst) == 0 || self.peer.is_gone(&self.fabric)
    }

    fn find(&self, name: u32) -> impl Iterator<Item = (usize, Note)> {
        let entries = self.table.entries.iter().take(self.table.length.load(SeqCst));
        entries.enumerate().filter_map(move |(index, entry)| {
            let head = entry.head.load(SeqCst);
            let note = (head % CHANGE == u64::from(name)).then(|| read(&entry.note))?;
            (entry.head.load(SeqCst) == head).then_some((index, note))
        })
    }
}

/// One seat, and its view of the others.
pub struct Names {
    fabric: Fabric,
    seat: u32,
    table: Lease<Table>,
    free: Mutex<Vec<usize>>,
    occupants: Mutex<HashMap<u32, Arc<Occupant>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn path(fabric: &Fabric, seat: u32) -> PathBuf {
    lease::path(fabric, format_args!("{PREFIX}{seat}"))
}

impl Names {
    /// Takes the first free seat below `seats`, and says `note` of it.
    pub fn open(member: &Member, seats: u32, note: Note) -> Result<Self, Error> {
        let fabric = member.fabric().clone();
        for seat in 0..seats {
            let (length, backed) = (size_of::<Table>(), offset_of!(Table, entries));
            if let Some(table) = Lease::<Table>::take(path(&fabric, seat), length, backed)? {
                write(&table.note, note);
                table.holder.store(member.id().0, SeqCst);
                let (free, occupants) = Default::default();
                return Ok(Self { fabric, seat, table, free, occupants });
            }
        }
        Err(Error::Exhausted("room for another connection manager"))
    }

    /// Its number.
    pub fn seat(&self) -> u32 {
        self.seat
    }

    /// Shows `note` under `name`, which is not zero, and returns its place.
    pub fn post(&self, name: u32, note: Note) -> Result<usize, Error> {
        let mut free = lock(&self.free);
        let place = free.pop().map_or_else(|| self.grow(), Ok)?;
        write(&self.table.entries[place].note, note);
        self.rename(place, name);
        Ok(place)
    }

    fn grow(&self) -> Result<usize, Error> {
        let place = self.table.length.load(SeqCst);
        if place == ENTRIES {
            return Err(Error::Exhausted("room for another bound port"));
        }
        let start = offset_of!(Table, entries) + place * size_of::<Entry>();
        let backed = self.table.back(start..start + size_of::<Entry>());
        backed.map_err(Error::at(&path(&self.fabric, self.seat)))?;
        self.table.length.store(place + 1, SeqCst);
        Ok(place)
    }

    fn rename(&self, place: usize, name: u32) {
        let head = &self.table.entries[place].head;
        let changes = (head.load(SeqCst) / CHANGE + 1) % CHANGE;
        head.store(changes * CHANGE + u64::from(name), SeqCst);
    }

    /// Changes the note at `place`. Each word changes at once, but not all of them together.
    pub fn amend(&self, place: usize, note: Note) {
        write(&self.table.entries[place].note, note);
    }

    /// Takes down the name at `place`.
    pub fn withdraw(&self, place: usize) {
        self.rename(place, 0);
        lock(&self.free).push(place);
    }

    /// Whoever has `seat` now.
    pub fn occupant(&self, seat: u32) -> Result<Option<Arc<Occupant>>, Error> {
        let mut occupants = lock(&self.occupants);
        if let Some(known) = occupants.get(&seat).filter(|known| !known.is_gone()) {
            return Ok(Some(known.clone()));
        }
        occupants.retain(|_, known| !known.is_gone());
        let table = lease::visit::<Table>(&path(&self.fabric, seat), size_of::<Table>())?;
        let Some(table) = table else { return Ok(None) };
        let peer = self.fabric.peer(MemberId(table.holder.load(SeqCst)))?;
        let occupant =
            peer.map(|peer| Arc::new(Occupant { table, peer, fabric: self.fabric.clone() }));
        occupants.extend(occupant.clone().map(|occupant| (seat, occupant)));
        Ok(occupant)
    }

    /// Every posting of `name`, each with its seat and its place.
    pub fn find(&self, name: u32) -> Result<Vec<(u32, usize, Note)>, Error> {
        let seat = |path: PathBuf| path.file_stem()?.to_str()?.strip_prefix(PREFIX)?.parse().ok();
        let mut found = Vec::new();
        for seat in lease::list(&self.fabric)?.filter_map(seat) {
            if let Some(occupant) = self.occupant(seat)? {
                found.extend(occupant.find(name).map(|(place, note)| (seat, place, note)));
            }
        }
        Ok(found)
    }
}

impl Drop for Names {
    fn drop(&mut self) {
        self.table.holder.store(0, SeqCst);
    }
}
