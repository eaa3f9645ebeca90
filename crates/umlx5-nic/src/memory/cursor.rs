//! Reaching into a list of pieces at places that lie near each other.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ops::Range;
use std::{ptr, slice};

use super::{Care, Piece, Pieces};
use crate::Inaccessible;

/// Remembers the piece that it was last in. Every place must lie within the pieces.
pub(crate) struct Cursor<'a> {
    pieces: &'a Pieces,
    /// The index of that piece, and the bytes before it.
    last: Cell<(usize, usize)>,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(pieces: &'a Pieces) -> Self {
        Self { pieces, last: Cell::default() }
    }

    /// As many of the `length` bytes at `place` as lie in one piece.
    #[inline]
    fn piece_at(&self, place: usize, length: usize) -> Piece {
        let (pieces, (mut index, mut before)) = (self.pieces.as_slice(), self.last.get());
        while place < before {
            index -= 1;
            before -= pieces[index].length;
        }
        while place - before >= pieces[index].length {
            before += pieces[index].length;
            index += 1;
        }
        self.last.set((index, before));
        let (piece, skip) = (pieces[index], place - before);
        Piece { address: piece.address + skip, length: length.min(piece.length - skip), ..piece }
    }

    /// The bytes at `place`, if they can be read where they are. The program may change them
    /// meanwhile, which makes a wrong signature, as it would on a card.
    #[inline]
    pub(crate) fn view(&self, place: usize, length: usize) -> Option<&'a [u8]> {
        let piece = self.piece_at(place, length);
        // SAFETY: a plain piece is readable for as long as the list is in use.
        let bytes = || unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance(piece.address), length)
        };
        (piece.length == length && piece.care == Care::Plain).then(bytes)
    }

    #[inline]
    pub(crate) fn read(&self, place: usize, bytes: &mut [u8]) -> Result<(), Inaccessible> {
        let buffer = bytes.as_mut_ptr().expose_provenance();
        // SAFETY: the bytes are ours to write.
        unsafe { self.copy(place, buffer..buffer + bytes.len(), false) }
    }

    #[inline]
    pub(crate) fn write(&self, place: usize, bytes: &[u8]) -> Result<(), Inaccessible> {
        let buffer = bytes.as_ptr().expose_provenance();
        // SAFETY: the bytes are only read.
        unsafe { self.copy(place, buffer..buffer + bytes.len(), true) }
    }

    /// # Safety
    /// `buffer` must be the caller's to read if this is a `write`, and else to write.
    #[inline(always)]
    unsafe fn copy(
        &self,
        mut place: usize,
        mut buffer: Range<usize>,
        write: bool,
    ) -> Result<(), Inaccessible> {
        while !buffer.is_empty() {
            let piece = self.piece_at(place, buffer.len());
            let ends = [piece.address, buffer.start].map(ptr::with_exposed_provenance_mut::<u8>);
            // SAFETY: a plain piece permits the access, and the caller vouches for the buffer.
            unsafe {
                match piece.care {
                    Care::Plain if write => ends[0].copy_from(ends[1], piece.length),
                    Care::Plain => ends[1].copy_from(ends[0], piece.length),
                    _ => self.pieces.exchange(&piece, buffer.start, write)?,
                }
            }
            (place, buffer.start) = (place + piece.length, buffer.start + piece.length);
        }
        Ok(())
    }
}
