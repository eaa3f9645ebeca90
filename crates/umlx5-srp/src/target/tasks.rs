//! The commands of one channel, from their arrival to their responses.
//!
//! A task waits for its turn, fetches its table of descriptors and its data-out, is performed, and
//! delivers its data-in. One thing at a time is under way for it, and that has its buffer. A write
//! reaches the disk only once all of its data is here.

use std::collections::VecDeque;
use std::sync::Arc;

use slab::Slab;
use umlx5::{Buffer, Op, Remote};
use zerocopy::FromBytes;

use super::Disk;
use super::channel::Wire;
use super::roll::Abort;
use super::work::{Attentions, Work};
use super::workers::{Job, Workers};
use crate::Result;
use crate::iu::layout::Descriptor;
use crate::iu::{Attribute, Command, Data, Response};
use crate::scsi::{Sense, Status};

/// Tasks wait while those that have begun hold this many bytes.
const MEMORY: usize = 8 << 20;
/// How many tasks begin in one round, and after how many bytes no more do. Two rounds fit in a
/// usual queue, so that the initiator works on one while the target works on the next.
const ROUND_TASKS: usize = 16;
const ROUND_BYTES: usize = 256 << 10;
const OUT: usize = 0;
const IN: usize = 1;

/// Where the initiator has a task's data.
enum Source {
    /// The pieces that are still to be moved.
    Pieces(VecDeque<Remote>),
    /// A table of such pieces, which should come to this many bytes.
    Table(Remote, usize),
    Immediate(Buffer),
}

impl Source {
    fn listed(list: &[Descriptor]) -> Self {
        Self::Pieces(list.iter().map(|&piece| piece.into()).collect())
    }
}

struct Task {
    tag: u64,
    lun: Option<usize>,
    work: Work,
    is_ordered: bool,
    /// The sizes of the initiator's data-out and data-in buffers.
    offered: [usize; 2],
    source: Source,
    /// How many bytes of data have been moved, or are being.
    moved: usize,
    aborts: Vec<Arc<Abort>>,
}

impl Task {
    fn size(&self) -> usize {
        self.work.sizes().into_iter().sum()
    }

    fn fetches(&self) -> bool {
        self.work.sizes()[OUT] != 0
    }
}

pub(super) struct Tasks<'a> {
    /// First, so that the disks are quiet before an abort that a task holds counts as complete.
    workers: Workers,
    all: Slab<Task>,
    waiting: VecDeque<usize>,
    /// The next RDMA operations, each with its task.
    transfers: Vec<(usize, Op<'static>)>,
    /// The bytes of the tasks that have begun.
    memory: usize,
    /// An ordered task has begun, and runs alone.
    is_exclusive: bool,
    wire: Arc<Wire>,
    disks: &'a [Disk],
    attentions: &'a Attentions,
    /// What is to be sent, without its credits.
    pub(super) responses: VecDeque<Response>,
    /// How many have ended with no response, and so have yet to give their credits back.
    pub(super) aborted: usize,
}

/// The response to a command with buffers of `offered` bytes, which had use for `used`.
fn response(
    tag: u64,
    offered: [usize; 2],
    used: [usize; 2],
    outcome: Result<(), Sense>,
) -> Response {
    let signed = |size: usize| i64::from(crate::narrow(size));
    Response {
        tag,
        status: if outcome.is_ok() { Status::GOOD } else { Status::CHECK_CONDITION },
        sense: outcome.err(),
        residuals: [OUT, IN].map(|side| signed(offered[side]) - signed(used[side])),
        ..Response::default()
    }
}

impl<'a> Tasks<'a> {
    pub(super) fn new(
        wire: Arc<Wire>,
        disks: &'a [Disk],
        attentions: &'a Attentions,
        workers: Workers,
    ) -> Self {
        let (all, waiting, transfers, responses, memory, is_exclusive, aborted) =
            Default::default();
        Self {
            workers,
            all,
            waiting,
            transfers,
            memory,
            is_exclusive,
            wire,
            disks,
            attentions,
            responses,
            aborted,
        }
    }

    pub(super) fn add(&mut self, command: &Command<'_>, lun: Option<usize>) {
        let (tag, attribute) = (command.header.tag.get(), command.header.attribute);
        let offered = command.buffers.map_or([0; 2], |buffers| buffers.map(|data| data.size()));
        let planned = match (command.buffers, attribute) {
            (None, _) => Err(Sense::INVALID_UNIT_FIELD),
            (Some(buffers), Attribute::SIMPLE | Attribute::HEAD_OF_QUEUE | Attribute::ORDERED) => {
                Work::plan(&command.header.cdb, self.disks, lun, self.attentions)
                    .map(|work| (work, buffers))
            }
            _ => Err(Sense::INVALID_MESSAGE),
        };
        let mut refuse =
            |used, sense| self.responses.push_back(response(tag, offered, used, Err(sense)));
        let (work, buffers) = match planned {
            Ok((work, _)) if work.sizes()[OUT] > offered[OUT] => {
                return refuse(work.sizes(), Sense::INVALID_UNIT_FIELD);
            }
            Ok(planned) => planned,
            Err(sense) => return refuse([0; 2], sense),
        };
        let taken = work.sizes()[OUT];
        let source = match buffers[if taken == 0 { IN } else { OUT }] {
            Data::Listed(list) => Source::listed(list),
            data @ Data::Table(indirect) => Source::Table(indirect.table.into(), data.size()),
            Data::Immediate(bytes) => Source::Immediate(bytes[..taken].to_vec().into()),
        };
        let (is_ordered, aborts) = (attribute == Attribute::ORDERED, Vec::new());
        let task = Task { tag, lun, work, is_ordered, offered, source, moved: 0, aborts };
        match attribute {
            Attribute::HEAD_OF_QUEUE => self.waiting.push_front(self.all.insert(task)),
            _ => self.waiting.push_back(self.all.insert(task)),
        }
    }

    /// Begins a round of the tasks that wait, and says whether there were any.
    pub(super) fn start_waiting(&mut self) -> Result<bool> {
        let (mut begun, mut bytes) = (0, 0);
        while begun < ROUND_TASKS
            && bytes < ROUND_BYTES
            && let Some(&index) = self.waiting.front()
        {
            let is_alone = self.all.len() == self.waiting.len();
            let task = &mut self.all[index];
            if !is_alone && (self.is_exclusive || task.is_ordered || self.memory >= MEMORY) {
                break;
            }
            self.waiting.pop_front();
            (begun, bytes) = (begun + 1, bytes + task.size());
            (self.memory, self.is_exclusive) = (self.memory + task.size(), task.is_ordered);
            match &mut task.source {
                Source::Pieces(_) => self.begin(index)?,
                Source::Table(table, _) => {
                    let buffer = self.wire.domain.allocate_dirty(table.length)?;
                    self.transfers.push((index, Op::read(buffer, *table)));
                }
                Source::Immediate(data) => {
                    let data = std::mem::take(data);
                    self.perform(index, data)?;
                }
            }
        }
        Ok(begun != 0)
    }

    /// Posts the RDMA operations that are due, and says whether there were any.
    pub(super) fn post_transfers(&mut self) -> Result<bool> {
        let (mut batch, has_any) = (self.wire.connection.batch(), !self.transfers.is_empty());
        self.transfers.drain(..).try_for_each(|(index, op)| batch.post(index as u64, op))?;
        Ok(has_any)
    }

    /// Goes on with a task whose pieces are known.
    fn begin(&mut self, index: usize) -> Result<()> {
        let task = &self.all[index];
        let data = self.wire.domain.allocate_dirty(task.size())?;
        if task.fetches() { self.transfer(index, data) } else { self.perform(index, data) }
    }

    /// Moves the next piece of `data`, or goes on if there is none.
    fn transfer(&mut self, index: usize, data: Buffer) -> Result<()> {
        let task = &mut self.all[index];
        let (fetches, start) = (task.fetches(), task.moved);
        while start < data.len()
            && let Source::Pieces(pieces) = &mut task.source
            && let Some(piece) = pieces.pop_front()
        {
            task.moved += piece.length.min(data.len() - start);
            if piece.length != 0 {
                let op = if fetches { Op::read(data, piece) } else { Op::write(data, piece) };
                self.transfers.push((index, op.range(start..task.moved)));
                return Ok(());
            }
        }
        if fetches {
            return self.perform(index, data);
        }
        self.finish(index, Ok(()));
        Ok(())
    }

    /// Takes the completion of a task's RDMA operation.
    pub(super) fn transferred(&mut self, index: usize, buffer: Buffer) -> Result<()> {
        let task = &mut self.all[index];
        match task.source {
            _ if !task.aborts.is_empty() => self.finish(index, Ok(())),
            Source::Table(_, size) => match <[Descriptor]>::ref_from_bytes(&buffer) {
                Ok(table) if Descriptor::total(table) == size => {
                    task.source = Source::listed(table);
                    self.begin(index)?;
                }
                _ => self.finish(index, Err(Sense::INVALID_UNIT_FIELD)),
            },
            _ => self.transfer(index, buffer)?,
        }
        Ok(())
    }

    fn perform(&mut self, index: usize, mut data: Buffer) -> Result<()> {
        match self.all[index].work {
            Work::Answer(ref answer) => {
                data.copy_from_slice(answer);
                self.transfer(index, data)
            }
            Work::Access(lun, access) => match access.try_now(&self.disks[lun], &mut data) {
                Some(outcome) => self.performed(index, data, outcome),
                None => self.workers.start(Job { task: index, lun, access, data }),
            },
        }
    }

    pub(super) fn performed_elsewhere(
        &mut self,
        index: usize,
        data: Buffer,
        outcome: Result<(), Sense>,
    ) -> Result<()> {
        self.workers.note_end();
        self.performed(index, data, outcome)
    }

    fn performed(&mut self, index: usize, data: Buffer, outcome: Result<(), Sense>) -> Result<()> {
        let task = &self.all[index];
        if outcome.is_ok() && !task.fetches() && task.aborts.is_empty() {
            return self.transfer(index, data);
        }
        self.finish(index, outcome);
        Ok(())
    }

    fn finish(&mut self, index: usize, outcome: Result<(), Sense>) {
        let task = self.all.remove(index);
        (self.memory, self.is_exclusive) = (self.memory - task.size(), false);
        if task.aborts.is_empty() {
            let used = if outcome.is_ok() { task.work.sizes() } else { [0; 2] };
            self.responses.push_back(response(task.tag, task.offered, used, outcome));
        } else {
            self.aborted += 1;
        }
    }

    /// Drops the tasks that `abort` is for. Those that have begun go when their present step ends.
    pub(super) fn abort(&mut self, abort: &Arc<Abort>) {
        for (_, task) in &mut self.all {
            if task.lun == Some(abort.lun) && abort.task.is_none_or(|tag| tag == task.tag) {
                task.aborts.push(abort.clone());
            }
        }
        self.waiting.retain(|&index| {
            let is_hit = !self.all[index].aborts.is_empty();
            if is_hit {
                self.all.remove(index);
                self.aborted += 1;
            }
            !is_hit
        });
    }

    /// Keeps from the disks whatever has not reached them.
    pub(super) fn cancel(&mut self) {
        self.workers.cancel();
    }
}
