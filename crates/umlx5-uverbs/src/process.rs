//! What the kernel would keep for a process: which of its descriptors are devices and event channels.
//!
//! The hooks call in here from anywhere, the program's allocator included. So no lock here is held
//! across a call into libc, and a descriptor that is not ours is told apart with no lock at all.

#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::{Arc, PoisonError, RwLock, Weak};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::Errno;
use umlx5_nic::{Card, MemoryChange, PrivateFd};
use zerocopy::FromZeros;

use crate::context::Context;
use crate::event_file::EventFile;
use crate::rdma_cm::Connections;
use crate::umad::Umad;

/// The kernel's default ceiling on descriptors. The table's pages are touched only where it is used.
const DESCRIPTORS: usize = 1 << 20;

/// Null until a device is opened, and again in the child of a `fork`. It is never freed.
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// What one of our descriptors stands for.
#[derive(Clone)]
pub(crate) enum Open {
    Device(Arc<Context>),
    /// A device that another process opened. This opening of its card answers what it can.
    Inherited(Arc<Context>),
    Channel(Arc<EventFile>),
    /// An event channel of DEVX.
    Events(Arc<crate::verbs::devx::Channel>),
    /// An event channel of rdma_cm.
    Connections(&'static Connections),
    Management(Arc<Umad>),
    /// Not the program's at all. Once its owner has let go, it is the owner who is closing it.
    Private(Weak<PrivateFd>),
}

struct Process {
    pid: u32,
    /// Each is null or a leaked box, which is freed only under the write lock of `cards`.
    descriptors: Box<[AtomicPtr<Open>]>,
    /// No descriptor above this has been ours.
    highest: AtomicU32,
    /// The cards that must hear of unmaps.
    cards: RwLock<Vec<Arc<Card>>>,
    connections: Connections,
}

#[inline]
fn current() -> Option<&'static Process> {
    // SAFETY: it is null or points to a leaked `Process`.
    unsafe { PROCESS.load(Ordering::Acquire).as_ref() }
}

fn current_or_new() -> Result<&'static Process, Errno> {
    if let Some(process) = current() {
        return Ok(process);
    }
    let descriptors = <[_]>::new_box_zeroed_with_elems(DESCRIPTORS).map_err(|_| Errno::NOMEM)?;
    let new = Box::into_raw(Box::new(Process {
        pid: std::process::id(),
        descriptors,
        highest: AtomicU32::new(0),
        cards: RwLock::default(),
        connections: Connections::default(),
    }));
    if PROCESS.compare_exchange(ptr::null_mut(), new, Ordering::AcqRel, Ordering::Acquire).is_err()
    {
        // SAFETY: another thread won, so nobody has seen this one.
        drop(unsafe { Box::from_raw(new) });
    }
    current_or_new()
}

impl Process {
    #[inline]
    fn slot(&self, fd: RawFd) -> Option<&AtomicPtr<Open>> {
        self.descriptors.get(usize::try_from(fd).ok()?)
    }

    fn replace(&self, slot: &AtomicPtr<Open>, new: Option<Open>) {
        let mut cards = self.cards.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(Open::Device(context)) = &new
            && context.descriptors.fetch_add(1, Ordering::AcqRel) == 0
        {
            context.card.expect_all_changes();
            cards.push(context.card.clone());
        }
        let old = slot.swap(
            new.map_or(ptr::null_mut(), |new| Box::into_raw(Box::new(new))),
            Ordering::AcqRel,
        );
        // SAFETY: it was a leaked box, and the lock keeps `find` away from it.
        let old = (!old.is_null()).then(|| unsafe { *Box::from_raw(old) });
        drop(cards);
        if let Some(Open::Device(context)) = old
            && context.descriptors.fetch_sub(1, Ordering::AcqRel) == 1
        {
            // The card hears of unmaps for as long as it has regions.
            context.close();
            let mut cards = self.cards.write().unwrap_or_else(PoisonError::into_inner);
            cards.retain(|card| !Arc::ptr_eq(card, &context.card));
        }
    }
}

/// Makes `fd` stand for `open` until it is closed.
pub(crate) fn install(fd: RawFd, open: Open) -> Result<(), Errno> {
    let process = current_or_new()?;
    let slot = process.slot(fd).ok_or(Errno::MFILE)?;
    if let Open::Device(context) | Open::Inherited(context) = &open {
        context.card.descriptors().iter().try_for_each(protect)?;
    }
    process.highest.fetch_max(fd.cast_unsigned(), Ordering::Relaxed);
    process.replace(slot, Some(open));
    Ok(())
}

/// Keeps the program from closing `private`, and from replacing it.
pub(crate) fn protect(private: &Arc<PrivateFd>) -> Result<(), Errno> {
    install(private.with(|fd| fd.as_raw_fd()), Open::Private(Arc::downgrade(private)))
}

pub(crate) fn connections() -> Result<&'static Connections, Errno> {
    current_or_new().map(|process| &process.connections)
}

/// Whether `fd` stands for anything.
#[inline]
pub(crate) fn is_known(fd: RawFd) -> bool {
    current()
        .and_then(|process| process.slot(fd))
        .is_some_and(|slot| !slot.load(Ordering::Acquire).is_null())
}

/// What `fd` stands for.
#[inline]
pub(crate) fn find(fd: RawFd) -> Option<Open> {
    let process = current()?;
    let _cards = process.cards.read().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: it is null or a leaked box, which is not freed while the lock is held.
    unsafe { process.slot(fd)?.load(Ordering::Acquire).as_ref().cloned() }
}

/// Makes `fd` stand for the device that it is a duplicate of, and returns that.
///
/// Duplicates share their status flags, so one that means nothing to the device file is tried on it.
pub(crate) fn import(fd: RawFd) -> Option<Arc<Context>> {
    // SAFETY: the kernel checks the numbers, and the flag is put back.
    let file = |fd| unsafe { BorrowedFd::borrow_raw(fd) };
    let before = fcntl_getfl(file(fd)).ok()?;
    let follows = |original: &RawFd| {
        let seen = [before ^ OFlags::APPEND, before]
            .map(|flags| fcntl_setfl(file(fd), flags).and_then(|()| fcntl_getfl(file(*original))));
        seen == [Ok(before ^ OFlags::APPEND), Ok(before)]
    };
    let highest =
        rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
    let slots = (0..).zip(&current()?.descriptors).take(highest.try_into().ok()?);
    let mut ours =
        slots.filter(|(_, slot)| !slot.load(Ordering::Acquire).is_null()).map(|(fd, _)| fd);
    let Open::Device(context) = find(ours.find(follows)?)? else { return None };
    install(fd, Open::Device(context.clone())).ok().map(|()| context)
}

/// The card behind `fd`, for the data path.
///
/// # Safety
/// `fd` must stay open while the card is used, as it does during any call on one of its queues.
#[inline]
pub(crate) unsafe fn card<'a>(fd: RawFd) -> Option<&'a Card> {
    // SAFETY: it is null or a leaked box, which lasts until the descriptor is closed.
    match unsafe { current()?.slot(fd)?.load(Ordering::Acquire).as_ref() }? {
        Open::Device(context) => Some(&context.card),
        _ => None,
    }
}

/// No descriptor above this needs [`closing`] or [`replacing`].
pub fn highest_descriptor() -> u32 {
    current().map_or(0, |process| process.highest.load(Ordering::Relaxed))
}

/// Forgets what `fd` stands for, unless it is a private descriptor, which it then returns.
fn release(fd: RawFd) -> Option<Arc<PrivateFd>> {
    let process = current()?;
    let slot = process.slot(fd).filter(|slot| !slot.load(Ordering::Acquire).is_null())?;
    // A child of `vfork` shares this memory, but closes only its own copy.
    (process.pid == std::process::id()).then_some(())?;
    if let Some(Open::Private(private)) = find(fd)
        && let Some(private) = private.upgrade()
        && private.with(|now| now.as_raw_fd()) == fd
    {
        return Some(private);
    }
    if let Some(Open::Connections(connections)) = find(fd) {
        connections.close(fd);
    }
    process.replace(slot, None);
    None
}

/// Must be called before `fd` is closed, and returns false if it is not the program's to close.
/// Closing a device destroys all that was made on it.
pub fn closing(fd: RawFd) -> bool {
    release(fd).is_none()
}

/// Must be called before another descriptor is duplicated onto `fd`.
pub fn replacing(fd: RawFd) -> Result<(), Errno> {
    let Some(private) = release(fd) else { return Ok(()) };
    private.step_aside()?;
    release(fd);
    protect(&private)
}

/// Must be called before `range` of this process's memory changes.
pub fn memory_changing(range: Range<usize>, change: MemoryChange) {
    if let Some(process) = current() {
        let cards = process.cards.read().unwrap_or_else(PoisonError::into_inner);
        cards.iter().for_each(|card| card.memory_changing(range.clone(), change));
    }
}

/// Must be called in the child of a `fork`. The parent's devices stay the parent's: the child forgets
/// them untouched, since their threads and shared mappings did not come along.
pub fn forked() {
    PROCESS.store(ptr::null_mut(), Ordering::Release);
    GENERATION.fetch_add(1, Ordering::Relaxed);
}

/// How many forks lie behind this process. What it has inherited was made at a lower count.
pub(crate) fn generation() -> u32 {
    GENERATION.load(Ordering::Relaxed)
}
