//! A command that has passed its checks, and how far its data has got.

use std::collections::VecDeque;

use umlx5::Remote;
use zerocopy::FromBytes;

use super::disk::{Disk, Plan};
use crate::iu::layout::Descriptor;
use crate::iu::{Attribute, Command, Data};
use crate::scsi::{Cdb, Sense};

/// What a task does next, or waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Fetching its table of descriptors, which should describe this many bytes.
    Table(Remote, usize),
    /// Fetching its data, and then running.
    Fetch,
    /// Sending its data.
    Deliver,
}

pub(super) struct Task<'a> {
    pub(super) tag: u64,
    pub(super) disk: Option<&'a Disk>,
    pub(super) cdb: Cdb,
    pub(super) stage: Stage,
    pub(super) is_aborted: bool,
    /// Data that is here already: immediate data, or the answer to a question.
    pub(super) bytes: Option<Vec<u8>>,
    /// The size of its data.
    pub(super) length: usize,
    /// The sizes of the initiator's data-out and data-in buffers.
    pub(super) sizes: [usize; 2],
    /// The part of the initiator's buffer that is still to be used.
    pieces: VecDeque<Remote>,
    moved: usize,
}

impl<'a> Task<'a> {
    /// Checks `command`, which is for `disk` if its logical unit is one of `all`.
    pub(super) fn new(
        command: &Command<'_>,
        all: &[Disk],
        disk: Option<&'a Disk>,
    ) -> Result<Self, Sense> {
        let buffers = command.buffers.ok_or(Sense::INVALID_UNIT_FIELD)?;
        if command.header.attribute != Attribute::SIMPLE {
            return Err(Sense::INVALID_MESSAGE);
        }
        let cdb = Cdb::decode(&command.header.cdb);
        let cdb = cdb.map_err(|sense| disk.map_or(Sense::NO_SUCH_UNIT, |_| sense))?;
        let (length, mut bytes) = match Disk::plan(all, disk, cdb)? {
            Plan::Answer(answer) => (answer.len(), Some(answer)),
            Plan::Work(length) => (length, None),
        };
        let data = buffers[usize::from(!cdb.sends_data())];
        if cdb.sends_data() && data.size() < length {
            return Err(Sense::INVALID_UNIT_FIELD);
        }
        let (mut stage, mut pieces) = (Stage::Fetch, VecDeque::new());
        match data {
            Data::Listed(list) => pieces.extend(list.iter().copied().map(Remote::from)),
            Data::Table(indirect) => stage = Stage::Table(indirect.table.into(), data.size()),
            Data::Immediate(data) => bytes = Some(data[..length].into()),
        }
        let (tag, sizes) = (command.header.tag.get(), buffers.map(|data| data.size()));
        Ok(Self { tag, disk, cdb, stage, is_aborted: false, bytes, length, sizes, pieces, moved: 0 })
    }

    /// Takes in its table, which must describe `size` bytes.
    pub(super) fn learn_table(&mut self, table: &[u8], size: usize) -> Result<(), Sense> {
        let list = <[Descriptor]>::ref_from_bytes(table).ok();
        let list = list.filter(|list| Descriptor::total(list) == size);
        self.pieces.extend(list.ok_or(Sense::INVALID_UNIT_FIELD)?.iter().copied().map(Remote::from));
        self.stage = Stage::Fetch;
        Ok(())
    }

    /// The next transfer: which bytes of its data, and where the initiator has them.
    pub(super) fn next_piece(&mut self) -> Option<(std::ops::Range<usize>, Remote)> {
        while !self.has_moved_all() {
            let (piece, start) = (self.pieces.pop_front()?, self.moved);
            self.moved += piece.length.min(self.length - start);
            if self.moved != start {
                return Some((start..self.moved, piece));
            }
        }
        None
    }

    pub(super) fn has_moved_all(&self) -> bool {
        self.moved == self.length || self.pieces.is_empty()
    }

    /// The bytes of data that it has for each of the initiator's buffers.
    pub(super) fn lengths(&self) -> [usize; 2] {
        if self.cdb.sends_data() { [self.length, 0] } else { [0, self.length] }
    }
}
