//! The card's DMA: every byte of registered memory that it touches, it touches here.
//!
//! A [`Piece`] comes from a live key, under the engine's lock. A key is freed, and an unmap is
//! reported, under that same lock, so a plain piece is valid for as long as it exists. Memory that
//! carries no such promise is copied by the kernel, which reports what would have been a crash.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use umlx5_fabric::{Guard, Interrupted, Payload, Room};
use umlx5_hw::signature::SignatureCqe;
use zerocopy::FromBytes;

use super::Cursor;
use super::maps::populate;
use crate::Inaccessible;
use crate::signature::Passage;

/// What can be assumed of a piece of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Care {
    /// It is mapped as it was when it was pinned.
    Plain,
    /// It is pinned, but the program has since taken rights from its pages. A card would not notice.
    Protected,
    /// It is not pinned. Whatever is mapped there now counts, with the rights that it has now.
    Unpinned,
    /// It is not memory, but bytes of the wire under a signature key: `address` counts those, and
    /// this is the index of their passage in the list.
    Signed(u16),
}

/// Contiguous bytes of this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) address: usize,
    pub(crate) length: usize,
    pub(crate) care: Care,
}

/// Where the bytes of one packet lie, in order.
#[derive(Default)]
pub(crate) struct Pieces(Vec<Piece>, Signatures);

#[derive(Default)]
struct Signatures {
    /// Those past the last signed piece are left over, since clearing the list must cost nothing.
    passages: Vec<Passage>,
    /// What moving the pieces has found, until it is reported.
    bad_fields: RefCell<Vec<SignatureCqe>>,
    /// Blocks and fields are put together here, so that the link can choose how to store them.
    staged: RefCell<Vec<u8>>,
}

impl Pieces {
    #[inline]
    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    /// Adds a piece, which must stay as its `care` says until the list is cleared or last used.
    #[inline(always)]
    pub(crate) fn push(&mut self, piece: Piece) {
        match self.0.last_mut() {
            Some(last)
                if last.address + last.length == piece.address && last.care == piece.care =>
            {
                last.length += piece.length;
            }
            _ => self.0.push(piece),
        }
    }

    /// Adds bytes of the wire, unless the list has too many such pieces.
    pub(crate) fn push_signed(&mut self, passage: Passage, wire: Range<usize>) -> Option<()> {
        let index = match self.last_passage() {
            Some(last) => last.checked_add(1)?,
            None => 0,
        };
        self.1.passages.truncate(index.into());
        self.1.passages.push(passage);
        self.0.push(Piece { address: wire.start, length: wire.len(), care: Care::Signed(index) });
        Some(())
    }

    fn last_passage(&self) -> Option<u16> {
        self.0.iter().rev().find_map(|piece| match piece.care {
            Care::Signed(index) => Some(index),
            _ => None,
        })
    }

    /// Whether only this list's own methods can move its bytes.
    #[inline]
    pub(crate) fn is_signed(&self) -> bool {
        !self.1.passages.is_empty() && self.last_passage().is_some()
    }

    #[inline(always)]
    pub(crate) fn has_bad_fields(&mut self) -> bool {
        !self.1.bad_fields.get_mut().is_empty()
    }

    pub(crate) fn take_bad_fields(&mut self) -> Vec<SignatureCqe> {
        self.1.bad_fields.take()
    }

    pub(crate) fn cursor(&self) -> Cursor<'_> {
        Cursor::new(self)
    }

    /// Copies a piece that is not plain to or from `buffer`.
    ///
    /// # Safety
    /// `buffer` must be as long as the piece, and the caller's to read or write.
    #[cold]
    pub(super) unsafe fn exchange(
        &self,
        piece: &Piece,
        buffer: usize,
        write: bool,
    ) -> Result<(), Inaccessible> {
        let report = |bad| self.1.bad_fields.borrow_mut().push(bad);
        let bytes =
            ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(buffer), piece.length);
        let passage = |index| &self.1.passages[usize::from(index)];
        // SAFETY: the caller vouches for the buffer.
        unsafe {
            match piece.care {
                Care::Signed(index) if write => {
                    passage(index).write(piece.address, &*bytes, &report)
                }
                Care::Signed(index) => passage(index).read(piece.address, &mut *bytes, &report),
                _ => piece.exchange(buffer, write),
            }
        }
    }

    pub(crate) fn prepend(&mut self, piece: Piece) {
        self.0.insert(0, piece);
    }

    #[inline]
    pub(crate) fn as_slice(&self) -> &[Piece] {
        &self.0
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.0.iter().map(|piece| piece.length).sum()
    }

    /// Copies the pieces into a packet.
    #[inline(always)]
    pub(crate) fn gather(&self, mut room: Room<'_>) -> Result<(), Inaccessible> {
        for piece in &self.0 {
            // SAFETY: a plain piece is readable, and the room has a place for every piece.
            unsafe {
                match piece.care {
                    Care::Plain => room.append(piece.address, piece.length),
                    Care::Signed(_) => self.gather_signed(piece, &mut room)?,
                    _ => self.exchange(piece, room.take(piece.length), false)?,
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn gather_signed(&self, piece: &Piece, room: &mut Room<'_>) -> Result<(), Inaccessible> {
        let mut staged = self.1.staged.borrow_mut();
        let length = staged.len().max(piece.length);
        staged.resize(length, 0);
        let address = staged.as_mut_ptr().expose_provenance();
        // SAFETY: the buffer is ours, and at least as long as the piece.
        unsafe { self.exchange(piece, address, false).map(|()| room.append(address, piece.length)) }
    }

    /// Fills `bytes` from the pieces.
    #[inline]
    pub(crate) fn read(&self, bytes: &mut [u8]) -> Result<(), Inaccessible> {
        self.read_from(0, bytes)
    }

    /// Fills `bytes` from the pieces, less their first `skip` bytes.
    #[inline]
    pub(crate) fn read_from(
        &self,
        mut skip: usize,
        mut bytes: &mut [u8],
    ) -> Result<(), Inaccessible> {
        for piece in &self.0 {
            let skipped = skip.min(piece.length);
            let length = bytes.len().min(piece.length - skipped);
            let piece = Piece { address: piece.address + skipped, length, ..*piece };
            let part = bytes.split_off_mut(..length).expect("no longer than the rest");
            skip -= skipped;
            let target = part.as_mut_ptr().expose_provenance();
            // SAFETY: a plain piece is readable, and `part` is as long.
            unsafe {
                match piece.care {
                    Care::Plain if length == 0 => {}
                    // `memcpy` is three times slower on AMD's cores when headers put the two out of line.
                    Care::Plain => _ = Guard::none().copy(target, piece.address, piece.length),
                    _ => self.exchange(&piece, target, false)?,
                }
            }
        }
        Ok(())
    }

    /// [`Self::scatter`] with nothing to interrupt it.
    #[inline]
    pub(crate) fn write(&self, payload: Payload) -> Result<(), Inaccessible> {
        self.scatter(payload, Guard::none()).map(drop)
    }

    /// Copies a packet's payload, which is as long as the pieces, into them while `guard` holds.
    #[inline]
    pub(crate) fn scatter(
        &self,
        payload: Payload,
        guard: Guard<'_>,
    ) -> Result<Result<(), Interrupted>, Inaccessible> {
        let mut done = 0;
        for piece in &self.0 {
            assert!(piece.length <= payload.length - done);
            // SAFETY: a plain piece is writable, and the payload has this many bytes left.
            let copied = unsafe {
                match piece.care {
                    Care::Plain => guard.copy(piece.address, payload.address + done, piece.length),
                    _ => Ok(self.exchange(piece, payload.address + done, true)?),
                }
            };
            if copied.is_err() {
                return Ok(copied);
            }
            done += piece.length;
        }
        Ok(Ok(()))
    }

    /// Replaces the word that the pieces make up with what `change` makes of it, and returns the old
    /// one. Where the word is whole and pinned, that is atomic for the program's threads too.
    pub(crate) fn update(&self, change: impl Fn(u64) -> u64) -> Result<u64, Inaccessible> {
        if let [Piece { address, length: 8, care: Care::Plain }] = self.0[..]
            && address.is_multiple_of(8)
        {
            // SAFETY: the word is aligned and writable.
            let word = unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(address)) };
            return Ok(word.update(Ordering::SeqCst, Ordering::SeqCst, change));
        }
        let mut old = [0; 8];
        self.read(&mut old)?;
        let new = change(u64::from_ne_bytes(old)).to_ne_bytes();
        self.write(payload_of(&new)).map(|()| u64::from_ne_bytes(old))
    }
}

/// Bytes of the card's own, as if a packet carried them.
#[inline]
pub(crate) fn payload_of(bytes: &[u8]) -> Payload {
    Payload { address: bytes.as_ptr().expose_provenance(), length: bytes.len() }
}

/// The `T` that a packet carries, if it carries just that.
pub(crate) fn read_payload<T: FromBytes>(payload: Payload) -> Option<T> {
    // SAFETY: a payload is readable, and any bytes make a `T`.
    let read = || unsafe { ptr::with_exposed_provenance::<T>(payload.address).read_unaligned() };
    (payload.length == size_of::<T>()).then(read)
}

impl Piece {
    /// Bytes of the card's own, such as inline data.
    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr().expose_provenance(), length: bytes.len(), care: Care::Plain }
    }

    /// The bytes of a packet.
    pub(crate) fn in_link(payload: Payload) -> Self {
        Self { address: payload.address, length: payload.length, care: Care::Plain }
    }

    /// Has the kernel copy the piece to or from `buffer`.
    ///
    /// # Safety
    /// `buffer` must be as long as the piece, and the caller's to read or write.
    #[cold]
    unsafe fn exchange(&self, buffer: usize, write: bool) -> Result<(), Inaccessible> {
        let iovec = |address| libc::iovec {
            iov_base: ptr::with_exposed_provenance_mut(address),
            iov_len: self.length,
        };
        let (local, remote) = (iovec(buffer), iovec(self.address));
        let call = if write { libc::process_vm_writev } else { libc::process_vm_readv };
        // SAFETY: the kernel checks the piece, and the caller vouches for the buffer.
        let copied = unsafe { call(libc::getpid(), &raw const local, 1, &raw const remote, 1, 0) };
        let written = if write { self.address } else { buffer };
        umlx5_hw::valgrind::written(written..written.saturating_add(self.length));
        if usize::try_from(copied) == Ok(self.length) {
            return Ok(());
        }
        // The file works where those calls are denied. It overrides page rights, as a card would
        // for pinned pages, so unpinned ones must prove theirs first.
        let range = self.address..self.address.saturating_add(self.length);
        let allowed = self.care == Care::Protected || populate(range, write);
        let open = || File::options().read(true).write(true).open("/proc/self/mem").ok();
        let copied = allowed.then(open).flatten().and_then(|memory| {
            let (buffer, offset) = (local.iov_base.cast::<u8>(), self.address as u64);
            // SAFETY: the caller vouches for the buffer.
            unsafe {
                match write {
                    true => memory.write_all_at(slice::from_raw_parts(buffer, self.length), offset),
                    false => {
                        memory.read_exact_at(slice::from_raw_parts_mut(buffer, self.length), offset)
                    }
                }
            }
            .ok()
        });
        copied.ok_or(Inaccessible(self.address))
    }
}
