//! Membership: one open device, as it sees itself and as others see it.

use std::mem::offset_of;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering};

use zerocopy::FromBytes;

use crate::door::Gate;
use crate::lease::{self, Lease};
use crate::mapping::{Apart, Mapping, Shared};
use crate::{Attention, Commons, Error, Fabric, Life, life, restartable, task, tracer};

/// How many devices can be open on one fabric.
pub(crate) const SLOTS: usize = 1024;
const DESK_PREFIX: &str = "member-";

/// Names one member for all time. Its low bits are its slot, which a later member may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemberId(pub(crate) u64);

impl MemberId {
    /// Its slot, which no other living member has.
    pub fn slot(self) -> usize {
        usize::try_from(self.0 % SLOTS as u64).unwrap_or_default()
    }
}

/// A set of slots that any member may add to.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct SlotSet {
    /// One bit for each word that may have a bit set, so that an empty set costs one load.
    summary: AtomicU64,
    words: [AtomicU64; SLOTS / 64],
}

impl SlotSet {
    pub(crate) fn insert(&self, slot: usize) {
        self.words[slot / 64].fetch_or(1 << (slot % 64), Ordering::SeqCst);
        self.summary.fetch_or(1 << (slot / 64), Ordering::SeqCst);
    }

    pub(crate) fn remove(&self, slot: usize) {
        self.words[slot / 64].fetch_and(!(1 << (slot % 64)), Ordering::SeqCst);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.summary.load(Ordering::Acquire) == 0
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = usize> {
        self.slots(|word| word.load(Ordering::SeqCst))
    }

    pub(crate) fn drain(&self) -> impl Iterator<Item = usize> {
        self.slots(|word| word.swap(0, Ordering::SeqCst))
    }

    fn slots(&self, read: fn(&AtomicU64) -> u64) -> impl Iterator<Item = usize> {
        let words = bits(read(&self.summary)).take_while(|&word| word < SLOTS / 64);
        words.flat_map(move |word| bits(read(&self.words[word])).map(move |bit| word * 64 + bit))
    }
}

fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        lowest
    })
}

/// A member's file.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Desk {
    /// Written last: zero means that the rest is not there yet.
    id: AtomicU64,
    /// Zero if `/proc` does not show it, or if peers must leave all copying to the member.
    pid_namespace: AtomicU64,
    pub(crate) pid: AtomicU32,
    /// Which of the fabric's cards it has open.
    device: AtomicU8,
    pub(crate) life: AtomicU32,
    /// Nonzero if a stopped thread of this member checks its guard again when it resumes.
    pub(crate) restartable: AtomicU32,
    /// The processor on which the program last posted.
    processor: AtomicU32,
    /// Nonzero if a question may be waiting.
    pub(crate) asked: AtomicU32,
    /// How many segments it has made.
    pub(crate) segments: AtomicU32,
    attention: Apart<Attention>,
    /// Members with a link to this one that it does not watch.
    pub(crate) callers: Apart<SlotSet>,
    /// Members whose gate is backed and may be in use.
    pub(crate) visitors: Apart<SlotSet>,
    pub(crate) gates: [Gate; SLOTS],
}

impl Shared for Desk {}

/// This open device's place in a fabric.
pub struct Member {
    pub(crate) fabric: Fabric,
    /// It goes first, while the slot is still this member's.
    commons: Commons,
    pub(crate) desk: Lease<Desk>,
    id: MemberId,
    /// The bytes that this member's links have grown by.
    pub(crate) grown: AtomicUsize,
}

impl Member {
    /// Joins `fabric` on its card `device`, and clears away what dead members left there.
    pub fn join(fabric: &Fabric, device: u8) -> Result<Self, Error> {
        // A lease that cannot be reaped now only keeps its name from being reused.
        lease::list(fabric)?.for_each(|path| drop(lease::reap(&path)));
        tracer::admit();
        for slot in 0..SLOTS {
            let (length, backed) = (size_of::<Desk>(), offset_of!(Desk, gates));
            if let Some(desk) = Lease::<Desk>::take(desk_path(fabric, slot), length, backed)? {
                let id = MemberId(random(fabric)? << SLOTS.ilog2() | 1 << 63 | slot as u64);
                desk.pid.store(std::process::id(), Ordering::Relaxed);
                // Valgrind takes bytes that another process wrote for uninitialised.
                let namespace = task::pid_namespace().filter(|_| !umlx5_hw::valgrind::is_running());
                desk.pid_namespace.store(namespace.unwrap_or(0), Ordering::Relaxed);
                desk.restartable.store(restartable::is_supported().into(), Ordering::Relaxed);
                desk.processor.store(u32::MAX, Ordering::Relaxed);
                desk.device.store(device, Ordering::Relaxed);
                let commons = Commons::open(fabric, slot, device)?;
                desk.id.store(id.0, Ordering::Release);
                return Ok(Self {
                    fabric: fabric.clone(),
                    desk,
                    id,
                    commons,
                    grown: AtomicUsize::new(0),
                });
            }
        }
        Err(Error::Exhausted("room for another open device"))
    }

    /// This member's name.
    pub fn id(&self) -> MemberId {
        self.id
    }

    /// Its view of what belongs to no member.
    #[inline]
    pub fn commons(&self) -> &Commons {
        &self.commons
    }

    /// Which of the fabric's cards it has open.
    pub fn device(&self) -> u8 {
        self.desk.device.load(Ordering::Relaxed)
    }

    /// The fabric that it belongs to.
    pub fn fabric(&self) -> &Fabric {
        &self.fabric
    }

    /// Where its thread sleeps.
    pub fn attention(&self) -> &Attention {
        &self.desk.attention.0
    }

    /// Makes the calling thread the one whose end tells peers that this member is gone.
    pub fn live(&self) -> Life<'_> {
        Life::begin(&self.desk.life)
    }

    /// Notes which processor the program is on, and returns whether `peer`'s was last there too.
    #[inline]
    pub fn shares_processor_with(&self, peer: &Peer) -> bool {
        let here = restartable::processor();
        if self.desk.processor.load(Ordering::Relaxed) != here {
            self.desk.processor.store(here, Ordering::Relaxed);
        }
        peer.id != self.id && peer.desk.processor.load(Ordering::Relaxed) == here
    }
}

impl Fabric {
    /// Finds the member `id`, if it lives.
    pub fn peer(&self, id: MemberId) -> Result<Option<Peer>, Error> {
        Ok(self.peer_in(id.slot())?.filter(|peer| peer.id == id))
    }

    /// The living members.
    pub fn peers(&self) -> Result<Vec<Peer>, Error> {
        let slot =
            |path: PathBuf| path.file_stem()?.to_str()?.strip_prefix(DESK_PREFIX)?.parse().ok();
        lease::list(self)?
            .filter_map(slot)
            .filter_map(|slot| self.peer_in(slot).transpose())
            .collect()
    }

    pub(crate) fn peer_in(&self, slot: usize) -> Result<Option<Peer>, Error> {
        let desk = lease::visit::<Desk>(&desk_path(self, slot), size_of::<Desk>())?;
        let peer = desk.map(|desk| Peer { id: MemberId(desk.id.load(Ordering::Acquire)), desk });
        Ok(peer.filter(|peer| peer.id.0 != 0))
    }
}

/// Another member, or this one as others see it.
pub struct Peer {
    pub(crate) desk: Mapping<Desk>,
    id: MemberId,
}

impl Peer {
    /// The peer's name.
    pub fn id(&self) -> MemberId {
        self.id
    }

    /// Where its thread sleeps.
    #[inline]
    pub fn attention(&self) -> &Attention {
        &self.desk.attention.0
    }

    /// Which of the fabric's cards it has open.
    pub fn device(&self) -> u8 {
        self.desk.device.load(Ordering::Relaxed)
    }

    /// Its process, as its own PID namespace numbers it. This is for people to read.
    pub fn pid(&self) -> u32 {
        self.desk.pid.load(Ordering::Relaxed)
    }

    /// Whether its PIDs mean the same to `member`.
    pub(crate) fn is_visible_to(&self, member: &Member) -> bool {
        let namespace = |desk: &Desk| desk.pid_namespace.load(Ordering::Relaxed);
        namespace(&self.desk) != 0 && namespace(&self.desk) == namespace(&member.desk)
    }

    /// Whether the peer has closed its device or died. A stopped peer has not.
    pub fn is_gone(&self, fabric: &Fabric) -> bool {
        match self.desk.life.load(Ordering::Acquire) {
            0 => matches!(fabric.peer(self.id), Ok(None)),
            word => word & life::DIED != 0,
        }
    }
}

fn desk_path(fabric: &Fabric, slot: usize) -> PathBuf {
    lease::path(fabric, format_args!("{DESK_PREFIX}{slot}"))
}

/// From the kernel, since a generator's state would be the same on both sides of a `fork`.
pub(crate) fn random(fabric: &Fabric) -> Result<u64, Error> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .map_err(Error::at(fabric.path()))?;
    Ok(u64::from_ne_bytes(bytes))
}
