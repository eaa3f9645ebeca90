//! From a key and an I/O address to process memory.

use umlx5_hw::Mkey;
use umlx5_hw::mkey::{AccessMode, Klm, MTT_READ, MTT_WRITE, RepeatEntry, Rights};

use super::{Access, Key, Keys};
use crate::KeyFault;
use crate::memory::{Care, Piece, Pieces};

/// The part of another key that an indirect key's entry leads to.
struct Detour {
    key: Mkey,
    address: usize,
    /// How many bytes follow there.
    length: usize,
}

impl Keys {
    /// Checks an access against `key` itself, whatever lies behind it.
    #[inline]
    pub(crate) fn check(
        &self,
        key: Mkey,
        address: usize,
        length: usize,
        access: Access,
    ) -> Result<(), KeyFault> {
        self.admit(key, address, length, access).map(drop)
    }

    #[inline(always)]
    fn admit(
        &self,
        key: Mkey,
        address: usize,
        length: usize,
        access: Access,
    ) -> Result<(&Key, usize), KeyFault> {
        let Some(found) = self.board.get(key.index()) else { return Err(KeyFault::Unknown) };
        if found.free {
            return Err(KeyFault::Free);
        }
        let offset = found.grant.check(key, address, length, access)?;
        if let Some(damage) = found.damage.as_ref().filter(|_| found.flat) {
            damage.care(found.span.start + offset, length)?;
        }
        Ok((found, offset))
    }

    /// Checks an access, and adds its memory to `pieces`.
    #[inline(always)]
    pub(crate) fn translate(
        &self,
        key: Mkey,
        address: usize,
        length: usize,
        access: Access,
        pieces: &mut Pieces,
    ) -> Result<(), KeyFault> {
        let (found, offset) = self.admit(key, address, length, access)?;
        if found.flat {
            return found.push(found.span.start + offset, length, pieces);
        }
        self.walk(found, offset, length, access, pieces, 0)
    }

    #[inline]
    fn walk(
        &self,
        key: &Key,
        first: usize,
        length: usize,
        access: Access,
        pieces: &mut Pieces,
        depth: u8,
    ) -> Result<(), KeyFault> {
        match &key.signing {
            Some(signing) => {
                self.walk_signed((key, signing), first..first + length, access, pieces, depth)
            }
            None => self.walk_table(key, first, length, access, pieces, depth),
        }
    }

    pub(super) fn walk_table(
        &self,
        key: &Key,
        first: usize,
        length: usize,
        access: Access,
        pieces: &mut Pieces,
        depth: u8,
    ) -> Result<(), KeyFault> {
        let (mut offset, end) = (first, first + length);
        while offset < end {
            let step = match key.mode {
                AccessMode::PA => Ok(key.push_physical(offset, end - offset, access, pieces)),
                AccessMode::MTT => key.push_page(offset, end - offset, access, pieces),
                _ => key.detour(offset).and_then(|detour| {
                    let detour = Detour { length: detour.length.min(end - offset), ..detour };
                    self.follow(&detour, access, pieces, depth).map(|()| detour.length)
                }),
            };
            offset += step.map_err(|fault| match fault {
                // The driver knows the outermost on-demand key, and finds the rest from it.
                KeyFault::Untranslated(_) | KeyFault::Absent { .. } if key.on_demand => {
                    KeyFault::Absent {
                        key: key.grant.key,
                        range: key.grant.start + offset..key.grant.start + end,
                        write: access.need.writes(),
                    }
                }
                fault => fault,
            })?;
        }
        Ok(())
    }

    /// The keys behind an indirect one need only local rights: it is the outer key that a peer holds.
    fn follow(
        &self,
        detour: &Detour,
        access: Access,
        pieces: &mut Pieces,
        depth: u8,
    ) -> Result<(), KeyFault> {
        if depth >= self.caps.general.max_indirection() {
            return Err(KeyFault::TooDeep(depth));
        }
        let need = if access.need.writes() { Rights::LOCAL_WRITE } else { Rights::LOCAL_READ };
        let inner = Access { need, ..access };
        let followed = self.admit(detour.key, detour.address, detour.length, inner).and_then(
            |(key, offset)| match key.flat {
                true => key.push(key.span.start + offset, detour.length, pieces),
                false => self.walk(key, offset, detour.length, access, pieces, depth + 1),
            },
        );
        followed.map_err(|fault| match fault {
            KeyFault::Absent { .. } => fault,
            fault => KeyFault::Piece(detour.key, Box::new(fault)),
        })
    }
}

impl Key {
    #[inline(always)]
    fn push(&self, address: usize, length: usize, pieces: &mut Pieces) -> Result<(), KeyFault> {
        let care = match &self.damage {
            Some(damage) => damage.care(address, length)?,
            None if self.on_demand => Care::Unpinned,
            None => Care::Plain,
        };
        pieces.push(Piece { address, length, care });
        Ok(())
    }

    /// Whoever made the key vouches for the addresses that are used here, but not for a peer's.
    fn push_physical(
        &self,
        offset: usize,
        length: usize,
        access: Access,
        pieces: &mut Pieces,
    ) -> usize {
        let local = (Rights::LOCAL_READ | Rights::LOCAL_WRITE).contains(access.need);
        let care = if local { Care::Plain } else { Care::Unpinned };
        pieces.push(Piece { address: self.grant.start + offset, length, care });
        length
    }

    /// The table entry for byte `offset`, where in its page that byte is, and the bytes from there on.
    fn page_of(&self, offset: usize) -> (usize, usize, usize) {
        let page_size = 1 << self.page_shift;
        let position = self.grant.start % page_size + offset;
        (position >> self.page_shift, position % page_size, page_size - position % page_size)
    }

    /// Adds as much of `length` as lies in one page, and returns how much that was.
    fn push_page(
        &self,
        offset: usize,
        length: usize,
        access: Access,
        pieces: &mut Pieces,
    ) -> Result<usize, KeyFault> {
        let (index, within, left) = self.page_of(offset);
        let entry = self.table.page(index);
        let needed = if access.need.writes() { MTT_WRITE } else { MTT_READ };
        if entry == 0 || self.on_demand && entry as u64 & needed == 0 {
            return Err(KeyFault::Untranslated(self.grant.start + offset));
        }
        let page = entry >> self.page_shift << self.page_shift;
        self.push(page + within, length.min(left), pieces).map(|()| length.min(left))
    }

    fn detour(&self, offset: usize) -> Result<Detour, KeyFault> {
        let found = match (self.mode, self.table.repeat_block()) {
            (AccessMode::KSM, _) => self.fixed_detour(offset),
            (_, Some(block)) => self.interleaved_detour(offset, block.repeats()),
            (_, None) => self.listed_detour(offset),
        };
        found.ok_or(KeyFault::Untranslated(self.grant.start + offset))
    }

    /// Unlike pages, the pieces count from the key's first byte. UCX's atomic keys rely on that.
    fn fixed_detour(&self, offset: usize) -> Option<Detour> {
        let size = 1 << self.page_shift;
        let (index, within, length) = (offset / size, offset % size, size - offset % size);
        let entry = Some(self.table.entry::<Klm>(index)).filter(|entry| entry.key() != Mkey(0))?;
        Some(Detour { key: entry.key(), address: entry.address().checked_add(within)?, length })
    }

    fn listed_detour(&self, offset: usize) -> Option<Detour> {
        let (index, bytes) = self.table.find_piece(offset)?;
        let entry = self.table.entry::<Klm>(index);
        let address = entry.address().checked_add(offset - bytes.start)?;
        Some(Detour { key: entry.key(), address, length: bytes.end - offset })
    }

    fn interleaved_detour(&self, offset: usize, repeats: usize) -> Option<Detour> {
        let turn = offset.checked_div(self.table.piece_bytes()).filter(|&turn| turn < repeats)?;
        let offset = offset % self.table.piece_bytes();
        let (index, bytes) = self.table.find_piece(offset)?;
        let entry = self.table.entry::<RepeatEntry>(index + 1);
        let address = entry.address().checked_add(turn * entry.stride() + offset - bytes.start)?;
        Some(Detour { key: entry.key(), address, length: bytes.end - offset })
    }
}
