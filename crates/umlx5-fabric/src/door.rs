//! Copying to and from a peer's memory with no help from the peer, and how a peer stops that.
//!
//! The visitor puts the remote `iovec` in its gate, which lies in the owner's file, claims the gate,
//! checks that its permission still stands, and only then makes the system call. The owner withdraws
//! the permission, spoils the `iovec` of any gate with that claim, and waits for the visitor to
//! leave or come to rest. A visitor that was stopped before the call finds it refused whole. A
//! plain copy into a segment runs under a [`Guard`] that the owner spoils in the same way.

#![allow(unsafe_code)]

use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use zerocopy::FromBytes;

use crate::member::Desk;
use crate::restartable::{self, Guard, Interrupted};
use crate::segment::Visited;
use crate::{Fabric, Member, Peer, Spot, life, task};

/// One visitor's place in a member's file.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub(crate) struct Gate {
    /// An `iovec`, which the kernel reads from here.
    remote: [AtomicUsize; 2],
    /// Zero, or a count of visits and the two numbers of a [`Claim`].
    claim: AtomicU64,
    /// Nonzero stops a plain copy.
    spoilt: AtomicU32,
    pid: AtomicU32,
    thread: AtomicU32,
}

/// The numbers, of 24 bits each, whose notices permit a copy.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    /// The owner's queue pair.
    pub queue_pair: u32,
    /// The index of the owner's key.
    pub key: u32,
}

impl Claim {
    fn pack(self, visit: u16) -> u64 {
        1 << 63 | u64::from(visit) << 48 | u64::from(self.queue_pair) << 24 | u64::from(self.key)
    }

    fn unpack(word: u64) -> Self {
        let number = |shift: u32| u32::try_from(word >> shift & 0xff_ffff).unwrap_or_default();
        Self { queue_pair: number(24), key: number(0) }
    }
}

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Into the peer's memory.
    Write,
    /// Out of it.
    Read,
}

/// A copy did not happen, or not all of it. The peer itself has to be asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused;

/// Where the peer's bytes start.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// At this address of its process, which takes a system call.
    Private(usize),
    /// In one of its segments, which takes a plain copy.
    Shared(Spot),
}

/// This member's way into one peer's memory.
pub struct Door {
    fabric: Fabric,
    slot: usize,
    pid: u32,
    visits: u16,
    /// The peer can tell when this member's threads are at rest.
    has_gate: bool,
    /// Set for good once the kernel denies the calls.
    denied: bool,
    pieces: Vec<[usize; 2]>,
    segments: Visited,
}

impl Door {
    /// Prepares to reach `peer`. Where that cannot be done safely, the door refuses every copy.
    pub fn new(member: &Member, peer: &Peer) -> Self {
        let (slot, pid) = (member.id().slot(), member.desk.pid.load(Ordering::Relaxed));
        let gate = offset_of!(Desk, gates) + slot * size_of::<Gate>();
        let has_gate = peer.is_visible_to(member)
            && peer.id() != member.id()
            && peer.desk.back(gate..gate + size_of::<Gate>()).is_ok();
        if has_gate {
            peer.desk.gates[slot].claim.store(0, Ordering::Relaxed);
            peer.desk.gates[slot].pid.store(pid, Ordering::Relaxed);
            peer.desk.visitors.0.insert(slot);
        }
        let (fabric, pieces, segments) = (member.fabric.clone(), Vec::new(), Visited::default());
        Self { fabric, slot, pid, visits: 0, has_gate, denied: false, pieces, segments }
    }

    /// Whether a copy to a [`Target::Private`] is worth trying.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.has_gate && !self.denied
    }

    /// Copies between the `local` pieces, each an address and a length, and the peer's bytes from
    /// `target` on. `still_permitted` is asked once the peer can no longer miss the `claim`.
    ///
    /// # Safety
    /// For a read, nothing may rely on the local pieces keeping their contents. For a shared target,
    /// they must be mapped for the access.
    #[inline(always)]
    pub unsafe fn copy(
        &mut self,
        peer: &Peer,
        direction: Direction,
        local: impl Iterator<Item = (usize, usize)> + Clone,
        target: Target,
        claim: Claim,
        still_permitted: impl FnOnce() -> bool,
    ) -> Result<(), Refused> {
        let alive = peer.desk.life.load(Ordering::Acquire);
        if !self.has_gate || alive == 0 || alive & life::DIED != 0 {
            return Err(Refused);
        }
        let length = local.clone().map(|(_, length)| length).sum();
        let remote = match target {
            Target::Private(address) if !self.denied => address,
            Target::Shared(spot) if restartable::is_supported() => {
                self.segments.find(&self.fabric, peer.id(), spot, length).ok_or(Refused)?
            }
            _ => return Err(Refused),
        };
        let gate = &peer.desk.gates[self.slot];
        gate.remote[0].store(remote, Ordering::Relaxed);
        gate.remote[1].store(length, Ordering::Relaxed);
        gate.spoilt.store(0, Ordering::Relaxed);
        gate.thread.store(task::cached_thread_id(self.pid), Ordering::Relaxed);
        self.visits = self.visits.wrapping_add(1);
        gate.claim.store(claim.pack(self.visits), Ordering::SeqCst);
        // SAFETY: the caller vouches for the local pieces, and a shared target is mapped above.
        let copied = still_permitted()
            && unsafe {
                match target {
                    Target::Private(_) => self.call(peer, alive, direction, local) == Some(length),
                    Target::Shared(_) => copy_plainly(gate, direction, local, remote).is_ok(),
                }
            };
        gate.claim.store(0, Ordering::Release);
        if copied { Ok(()) } else { Err(Refused) }
    }

    /// Has the kernel copy to or from the gate's `iovec`, and returns how many bytes that moved.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    #[inline(never)]
    unsafe fn call(
        &mut self,
        peer: &Peer,
        alive: u32,
        direction: Direction,
        local: impl Iterator<Item = (usize, usize)>,
    ) -> Option<usize> {
        self.list(local);
        let call = match direction {
            Direction::Write => libc::SYS_process_vm_writev,
            Direction::Read => libc::SYS_process_vm_readv,
        };
        let pid = peer.desk.pid.load(Ordering::Relaxed) as usize;
        let (local, remote) = (self.pieces.as_ptr(), peer.desk.gates[self.slot].remote.as_ptr());
        let arguments = [pid, local.expose_provenance(), self.pieces.len(), remote.addr(), 1, 0];
        // The guard keeps a long stop from ending in a call on the PID's next holder.
        let guard = Guard::new(&peer.desk.life, alive);
        // SAFETY: the kernel checks every address, and the caller vouches for what a read changes.
        let returned = unsafe { guard.syscall(call, arguments) }.ok()?;
        let denials = [libc::EPERM, libc::EACCES, libc::ENOSYS];
        self.denied = denials.into_iter().any(|errno| returned == -i64::from(errno));
        returned.try_into().ok()
    }

    /// Lists the pieces as `iovec`s. The last word gets its own, which makes it land last.
    fn list(&mut self, local: impl Iterator<Item = (usize, usize)>) {
        const WORD: usize = size_of::<u64>();
        self.pieces.clear();
        self.pieces.extend(local.map(<[usize; 2]>::from));
        if let Some([address, length]) = self.pieces.last_mut().filter(|last| last[1] > WORD) {
            *length -= WORD;
            let tail = [*address + *length, WORD];
            self.pieces.push(tail);
        }
    }

    /// Gives up the gate, which spares the peer from looking at it.
    pub fn close(&mut self, peer: &Peer) {
        self.has_gate = false;
        peer.desk.visitors.0.remove(self.slot);
    }
}

/// # Safety
/// The local pieces, and as many bytes from `remote` on, must be mapped for the access.
#[inline(always)]
unsafe fn copy_plainly(
    gate: &Gate,
    direction: Direction,
    mut local: impl Iterator<Item = (usize, usize)>,
    mut remote: usize,
) -> Result<(), Interrupted> {
    local.try_for_each(|(address, length)| {
        let (to, from) =
            if direction == Direction::Write { (remote, address) } else { (address, remote) };
        remote += length;
        // SAFETY: passed on to the caller.
        unsafe { Guard::new(&gate.spoilt, 0).copy(to, from, length) }
    })
}

impl Member {
    /// Returns once no peer can go on with a copy whose claim is `revoked`. The notices that it
    /// rests on must have been withdrawn. A stopped or dead peer causes no wait.
    #[inline]
    pub fn shut_out(&self, revoked: impl Fn(Claim) -> bool) {
        for slot in self.desk.visitors.0.iter() {
            let gate = &self.desk.gates[slot];
            let claim = gate.claim.load(Ordering::SeqCst);
            if claim != 0 && revoked(Claim::unpack(claim)) {
                gate.wait_out(claim);
            }
        }
    }

    /// Returns once `peer` cannot go on with the copy that it may have begun.
    pub(crate) fn shut_out_peer(&self, peer: &Peer) {
        for slot in self.desk.visitors.0.iter().filter(|&slot| slot == peer.id().slot()) {
            let gate = &self.desk.gates[slot];
            match gate.claim.load(Ordering::SeqCst) {
                0 => {}
                claim => gate.wait_out(claim),
            }
        }
    }
}

impl Gate {
    #[cold]
    fn wait_out(&self, claim: u64) {
        let (pid, thread) = (self.pid.load(Ordering::Relaxed), self.thread.load(Ordering::Relaxed));
        self.remote[1].store(usize::MAX, Ordering::SeqCst);
        self.spoilt.store(1, Ordering::SeqCst);
        while self.claim.load(Ordering::SeqCst) == claim && !task::is_at_rest(pid, thread) {
            std::thread::sleep(Duration::from_micros(10));
        }
    }
}
