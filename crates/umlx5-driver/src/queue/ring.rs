//! Software's side of the rings. Whoever fills one keeps count of the room in it.

use std::collections::VecDeque;

use umlx5_hw::cq::{CONSUMER_RECORD, COUNTER_MASK, Cqe, CqeKind};
use umlx5_hw::mkey::MkeyContext;
use umlx5_hw::qp::{RECEIVE_RECORD, SEND_RECORD};
use umlx5_hw::srq::NextSegment;
use umlx5_hw::wqe::{
    self, BLOCK, ControlSegment, DataSegment, MAX_SEGMENTS, Opcode, SEGMENT, SendFlags, UmrSegment,
};
use umlx5_hw::{Dma, Hca, Mkey, Qpn};

use super::memory::View;
use crate::Umr;

/// A send queue.
pub struct SendRing {
    view: View,
    qpn: Qpn,
    /// The blocks written so far.
    head: u16,
}

impl SendRing {
    pub(super) fn new(view: View, qpn: Qpn) -> Self {
        Self { view, qpn, head: 0 }
    }

    /// The size of the ring, in blocks.
    #[inline]
    pub fn blocks(&self) -> usize {
        self.view.ring.length() / BLOCK
    }

    /// The index that the next WQE will have.
    #[inline]
    pub fn head(&self) -> u16 {
        self.head
    }

    /// Writes a WQE that moves data, from the bytes of the segments after its control segment.
    ///
    /// # Panics
    /// If it is a UMR, or too large for any ring.
    #[inline(always)]
    pub fn push_transfer(
        &mut self,
        opcode: Opcode,
        flags: SendFlags,
        immediate: u32,
        parts: &[&[u8]],
    ) {
        assert_ne!(opcode, Opcode::UMR, "only a checked `Umr` may name pages");
        let length = parts.iter().map(|part| part.len()).sum();
        let mut at = self.begin(opcode, flags, immediate, length);
        for part in parts {
            at = self.append(at, part);
        }
    }

    /// Writes a UMR, with its table inside if that has at most `inline_limit` bytes.
    #[inline(always)]
    pub fn push_umr(&mut self, umr: &Umr<'_>, flags: SendFlags, inline_limit: usize) {
        umr.encode(
            inline_limit,
            #[inline(always)]
            |control, context, rest| {
                self.push_segments(umr.key, flags, control, context, rest);
            },
        );
    }

    /// The two segments end a block each, so neither wraps, and their fields go straight to the ring.
    #[inline(always)]
    pub(crate) fn push_segments(
        &mut self,
        key: Mkey,
        flags: SendFlags,
        control: UmrSegment,
        context: MkeyContext,
        rest: &[u8],
    ) {
        let length = size_of_val(&control) + size_of_val(&context) + rest.len();
        let at = self.begin(Opcode::UMR, flags, key.0, length);
        let second = self.wrap(at + size_of_val(&control));
        self.view.ring.write(at, &control);
        self.view.ring.write(second, &context);
        self.append(second + size_of_val(&context), rest);
    }

    #[inline(always)]
    fn wrap(&self, offset: usize) -> usize {
        offset & (self.view.ring.length() - 1)
    }

    /// Writes the control segment of a WQE with `length` more bytes, and returns where those go.
    #[inline(always)]
    fn begin(&mut self, opcode: Opcode, flags: SendFlags, immediate: u32, length: usize) -> usize {
        let segments = 1 + length.div_ceil(SEGMENT);
        assert!(segments <= MAX_SEGMENTS);
        let control =
            ControlSegment::new().with_index(self.head).with_opcode(opcode).with_qpn(self.qpn);
        let control = control.with_segments(segments).with_flags(flags).with_immediate(immediate);
        let start = self.wrap(usize::from(self.head) * BLOCK);
        self.view.ring.write(start, &control);
        self.head = self.head.wrapping_add(wqe::blocks(segments));
        start + SEGMENT
    }

    /// Writes `bytes` from `at` on, across the wrap, and returns where they end.
    #[inline(always)]
    fn append(&self, at: usize, bytes: &[u8]) -> usize {
        if bytes.is_empty() {
            return at;
        }
        let (ring, at) = (&self.view.ring, self.wrap(at));
        // The usual sizes are copied without a call.
        if let Ok(segment) = <&[u8; SEGMENT]>::try_from(bytes)
            && at.is_multiple_of(SEGMENT)
        {
            ring.write(at, segment);
        } else if let Ok(block) = <&[u8; BLOCK]>::try_from(bytes)
            && at.is_multiple_of(BLOCK)
        {
            ring.write(at, block);
        } else if let Some((before_wrap, after)) = bytes.split_at_checked(ring.length() - at) {
            ring.write(at, before_wrap);
            ring.write(0, after);
            return after.len();
        } else {
            ring.write(at, bytes);
        }
        at + bytes.len()
    }

    /// Lets the card see all that has been written. It need not look until the doorbell rings.
    #[inline]
    pub fn publish(&self) {
        self.view.record.publish(SEND_RECORD, self.head.into());
    }

    /// Hands all that has been written to the card.
    #[inline]
    pub fn ring_doorbell(&self, hca: &dyn Hca) {
        self.publish();
        hca.ring_doorbell(self.qpn);
    }

    /// Starts over, once the queue pair has been reset.
    pub fn reset(&mut self) {
        self.head = 0;
        self.view.record.publish(SEND_RECORD, 0);
    }
}

/// A receive queue.
pub struct ReceiveRing {
    view: View,
    stride: usize,
    head: u16,
}

impl ReceiveRing {
    pub(super) fn new(view: View, stride: usize) -> Self {
        Self { view, stride, head: 0 }
    }

    /// The size of the ring, in WQEs.
    pub fn entries(&self) -> usize {
        self.view.ring.length() / self.stride
    }

    /// The index that the next WQE will have.
    #[inline]
    pub fn head(&self) -> u16 {
        self.head
    }

    /// The most pieces that a WQE holds.
    pub fn pieces(&self) -> usize {
        self.stride / SEGMENT
    }

    /// Posts a WQE.
    ///
    /// # Panics
    /// If it has too many pieces.
    #[inline]
    pub fn post(&mut self, pieces: &[DataSegment]) {
        let ring = &self.view.ring;
        let slot =
            ring.part((usize::from(self.head) * self.stride) & (ring.length() - 1), self.stride);
        write_list(&slot, pieces);
        self.head = self.head.wrapping_add(1);
        self.view.record.publish(RECEIVE_RECORD, self.head.into());
    }

    /// Starts over, once the queue pair has been reset.
    pub fn reset(&mut self) {
        self.head = 0;
        self.view.record.publish(RECEIVE_RECORD, 0);
    }
}

/// A shared receive queue.
pub struct SharedRing {
    view: View,
    stride: usize,
    /// The WQEs that are not posted, in the order in which they are linked. One always stays.
    free: VecDeque<u16>,
    posted: u16,
}

impl SharedRing {
    pub(super) fn new(view: View, stride: usize, entries: u16) -> Self {
        let mut ring = Self { view, stride, free: VecDeque::from([0]), posted: 0 };
        (1..entries).for_each(|index| ring.recycle(index));
        ring
    }

    fn wqe(&self, index: u16) -> Dma {
        self.view.ring.part(usize::from(index) * self.stride, self.stride)
    }

    /// The index that the next WQE will have, unless the queue is full.
    #[inline]
    pub fn head(&self) -> Option<u16> {
        self.free.front().copied().filter(|_| self.free.len() > 1)
    }

    /// Posts a WQE, and returns the index that its completion will have, unless the queue is full.
    ///
    /// # Panics
    /// If it has too many pieces.
    #[inline]
    pub fn post(&mut self, pieces: &[DataSegment]) -> Option<u16> {
        let index = self.head()?;
        self.free.pop_front();
        write_list(&self.wqe(index).part(SEGMENT, self.stride - SEGMENT), pieces);
        self.posted = self.posted.wrapping_add(1);
        self.view.record.publish(RECEIVE_RECORD, self.posted.into());
        Some(index)
    }

    /// Takes back the WQE of a completion.
    #[inline]
    pub fn recycle(&mut self, index: u16) {
        if let Some(&last) = self.free.back() {
            self.wqe(last).write(0, &NextSegment::new().with_next(index));
        }
        self.free.push_back(index);
    }
}

#[inline]
fn write_list(segments: &Dma, pieces: &[DataSegment]) {
    segments.write(0, pieces);
    if size_of_val(pieces) < segments.length() {
        segments.write(size_of_val(pieces), &DataSegment::new().with_key(Mkey::END_OF_LIST));
    }
}

/// A completion queue.
pub struct CqRing {
    view: View,
    /// The first ring's view, whose record serves every later ring.
    first: View,
    entries: u32,
    consumed: u32,
}

impl CqRing {
    /// Marks every entry as the card's.
    pub(super) fn new(view: View, log_entries: u8) -> Self {
        for index in 0..1 << log_entries {
            view.ring.write(index * size_of::<Cqe>(), &Cqe::new().with_kind(CqeKind::INVALID));
        }
        Self { first: view.part(0, 0), view, entries: 1 << log_entries, consumed: 0 }
    }

    /// Where the entry with this count lies, and the owner bit that it has on that lap.
    #[inline(always)]
    fn place(&self, count: u32) -> (usize, bool) {
        ((count & (self.entries - 1)) as usize * size_of::<Cqe>(), count & self.entries != 0)
    }

    #[inline(always)]
    fn peek(&self, count: u32) -> Option<Cqe> {
        let (at, owner) = self.place(count);
        // The last byte holds the kind above the owner bit, and nothing else is valid before it is.
        let last =
            self.view.ring.acquire(at + size_of::<Cqe>() - size_of::<u32>()).to_le_bytes()[0];
        (CqeKind(last >> 4) != CqeKind::INVALID && (last & 1 != 0) == owner)
            .then(|| self.view.ring.read(at))
    }

    #[inline(always)]
    fn consume(&mut self) {
        self.consumed = self.consumed.wrapping_add(1);
        self.first.record.publish(CONSUMER_RECORD, self.consumed & COUNTER_MASK);
    }

    /// Takes the next completion.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Cqe> {
        let cqe = self.peek(self.consumed)?;
        self.consume();
        Some(cqe)
    }

    /// Follows the card to `next`. The entry that ended this ring used up a count, so those that are
    /// still unread move up by one.
    pub(super) fn move_to(&mut self, next: Self) {
        let mut count = self.consumed;
        while let Some(cqe) = self.peek(count).filter(|cqe| cqe.kind() != CqeKind::RESIZE) {
            count = count.wrapping_add(1);
            let (at, owner) = next.place(count);
            next.view.ring.write(at, &cqe.with_owner(owner));
        }
        (self.view, self.entries) = (next.view, next.entries);
        self.consume();
    }
}
