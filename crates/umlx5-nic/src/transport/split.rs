//! Large messages of which each process copies half, at the same time and with one copy each.
//!
//! The requester lends the first half of its buffer in a packet, and copies the second half itself.
//! For a send it first asks where that is to land. The last word travels as an ordinary packet, which
//! keeps it last and completes the message. Either side checks the other's notices as for any direct
//! copy, and whatever is refused goes on the link instead.

use umlx5_hw::wqe::DataSegment;
use zerocopy::IntoBytes;

use super::direct::{Errand, Reach};
use super::packet::{Manner, Packet};
use super::requester::{Requester, Step, Stop};
use super::wqe::{Message, Wqe};
use crate::memory::{Piece, Pieces};
use crate::neighbour::Neighbour;

/// Below this, the two system calls and the wait between messages cost more than a second copy.
pub(crate) const MIN_SPLIT: usize = 128 << 10;
const LAST_WORD: usize = size_of::<u64>();

/// What a requester knows of where the send that it has begun will land.
#[derive(Clone, Copy, Default)]
pub(crate) enum Landing {
    #[default]
    Unasked,
    Awaited,
    At(DataSegment),
    /// In several pieces.
    Scattered,
}

impl Requester<'_> {
    /// Takes the next step of a split, or returns `None` if the link is to carry `packet`.
    #[inline(never)]
    pub(super) fn split(
        &mut self,
        index: usize,
        wqe: &Wqe<'_>,
        message: Message<'_>,
        mut packet: Packet,
        pieces: &mut Pieces,
    ) -> Option<Step> {
        let (neighbour, send) = (&self.neighbours[index], &self.qp.send.state);
        (neighbour.trials.favour_splitting() && neighbour.door.is_open()).then_some(())?;
        let own = message.local.sole_piece().filter(|own| self.core.keys.is_shown(own.key()))?;
        let (offset, is_send) = (send.next.offset, !packet.opcode.has_remote_segment());
        match send.landing {
            Landing::Unasked if is_send && offset == 0 => {
                pieces.clear();
                let question = packet.moving(Manner::Asking);
                // Nothing lands by it, so it may follow earlier messages closely.
                let sent = self.send_packet(index, wqe, question, pieces);
                if matches!(sent, Ok(None)) {
                    self.qp.send.state.landing = Landing::Awaited;
                }
                return Some(sent);
            }
            Landing::Unasked | Landing::Scattered if is_send => return None,
            // The direct half must not overtake an earlier message.
            _ if send.in_flight != 0 => return Some(Ok(Some(Stop::Stalled))),
            Landing::At(place) => {
                (packet.key, packet.address) = (place.key(), place.address().wrapping_add(offset));
            }
            _ => {}
        }
        let loan = packet.moving(Manner::Lending);
        let lent = own.with_address(own.address() + offset);
        pieces.clear();
        pieces.push(Piece::of(lent.as_bytes()));
        let sent = self.send_packet(index, wqe, loan, pieces);
        if matches!(sent, Ok(None)) {
            self.neighbours.announce(index);
            self.copy_second_half(index, wqe, &message, &loan, pieces);
        }
        Some(sent)
    }

    fn copy_second_half(
        &mut self,
        index: usize,
        wqe: &Wqe<'_>,
        message: &Message<'_>,
        loan: &Packet,
        pieces: &mut Pieces,
    ) {
        let (offset, remaining) = (self.qp.send.state.next.offset, loan.remaining - loan.length);
        let length = match remaining - loan.length {
            left if left < MIN_SPLIT => remaining - LAST_WORD,
            _ => loan.length,
        };
        // The whole rest is checked, so that a message that will fail moves nothing.
        let errand = Errand { skip: loan.length, ..Errand::of(loan, Reach::Anywhere) };
        let access = self.qp.access(loan.local_need());
        let neighbour = &mut self.neighbours[index];
        if message.local.locate(offset, length, &self.core.keys, access, pieces).is_ok()
            && self.core.copy_direct(neighbour, self.qp, errand, pieces, None).is_ok()
        {
            self.qp.send.state.next.offset += length;
            neighbour.count(&self.core.member, loan.opcode, length);
            self.count_large(index, wqe, length, remaining - length);
        }
    }

    /// Tells the trials of `length` bytes of a large message, after which `remaining` are left.
    #[inline]
    pub(super) fn count_large(
        &mut self,
        index: usize,
        wqe: &Wqe<'_>,
        length: usize,
        remaining: usize,
    ) {
        let more_waits = remaining != 0 || self.qp.posted_from(wqe.control.index()) > wqe.blocks;
        self.neighbours[index].trials.count(length, more_waits, std::time::Instant::now);
    }
}

impl Neighbour {
    /// Tells the trials of a reply to a large read. The requests go out far ahead, so they say nothing,
    /// and nor do the replies that still come once splitting has taken over.
    pub(super) fn count_fetched(&mut self, length: usize) {
        let length = if self.trials.favour_splitting() { 0 } else { length };
        self.trials.count(length, self.sent.len() > 1, std::time::Instant::now);
    }
}
