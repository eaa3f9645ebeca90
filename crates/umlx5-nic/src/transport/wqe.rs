//! Reading WQEs. Software can change a ring at any time, so a WQE is copied out, and only the copy
//! is checked and used.

use umlx5_hw::mkey::MAX_KLM_BYTES;
use umlx5_hw::qp::Service;
use umlx5_hw::wqe::{self, AtomicSegment, BLOCK, ControlSegment, DataSegment, INLINE_HEADER};
use umlx5_hw::wqe::{AddressVector, MAX_SEGMENTS, RemoteSegment, SEGMENT, XrcSegment};
use umlx5_hw::{Dma, Mkey};
use zerocopy::{FromBytes, IntoBytes};

use crate::key::{Access, Keys};
use crate::memory::{Piece, Pieces};
use crate::qp::Qp;
use crate::{Fault, WqeFault};

const MAX_BLOCKS: usize = (MAX_SEGMENTS * SEGMENT).div_ceil(BLOCK);

/// Room for the largest WQE.
#[repr(align(64))]
pub(crate) struct WqeBuffer([[u8; BLOCK]; MAX_BLOCKS]);

impl Default for WqeBuffer {
    fn default() -> Self {
        Self([[0; BLOCK]; MAX_BLOCKS])
    }
}

/// A send WQE.
pub(super) struct Wqe<'a> {
    pub(super) control: &'a ControlSegment,
    pub(super) blocks: u16,
    pub(super) service: Service,
    /// What follows the control segment.
    pub(super) body: &'a [u8],
}

/// A send WQE that moves data.
#[derive(Clone, Copy)]
pub(super) struct Message<'a> {
    /// Zero for a send.
    pub(super) remote: &'a RemoteSegment,
    /// The operands of an atomic operation, and else empty.
    pub(super) operands: &'a [u8],
    pub(super) local: List<'a>,
    pub(super) length: usize,
}

impl WqeBuffer {
    /// Reads the send WQE at `index`, which software has posted.
    #[inline(always)]
    pub(super) fn fetch_send(&mut self, qp: &Qp, index: u16) -> Result<Wqe<'_>, WqeFault> {
        let ring = &qp.send.ring;
        let block =
            |step: usize| ring.read(((usize::from(index) + step) * BLOCK) & (ring.length() - 1));
        self.0[0] = block(0);
        let (control, _) = ControlSegment::ref_from_prefix(&self.0[0]).expect("a block holds it");
        let (segments, blocks) = (control.segments(), wqe::blocks(control.segments()));
        if control.qpn() != qp.number || control.index() != index {
            return Err(WqeFault::Misplaced {
                qpn: control.qpn(),
                index: control.index(),
                expected: index,
            });
        }
        if segments == 0 || blocks > qp.posted_from(index) || segments * SEGMENT > ring.length() {
            return Err(WqeFault::Size(segments));
        }
        for step in 1..usize::from(blocks) {
            self.0[step] = block(step);
        }
        let bytes = &self.0.as_flattened()[..segments * SEGMENT];
        let (control, body) = ControlSegment::ref_from_prefix(bytes).expect("it has a segment");
        Ok(Wqe { control, blocks, service: qp.context.service(), body })
    }

    /// Reads the data segments of a receive WQE, which software has posted.
    #[inline]
    pub(super) fn fetch_receive(&mut self, wqe: &Dma) -> List<'_> {
        let segments = self.0.as_flattened_mut().as_chunks_mut::<SEGMENT>().0;
        let mut count = 0;
        while count * SEGMENT < wqe.length() {
            let segment: DataSegment = wqe.read(count * SEGMENT);
            if segment.key() == Mkey::END_OF_LIST {
                break;
            }
            // Here the top bit is not a mark of inline data.
            segments[count] = zerocopy::transmute!(segment.with_inline(false));
            count += 1;
        }
        List(segments[..count].as_flattened())
    }
}

impl<'a> Wqe<'a> {
    /// Splits off the segment that the transport puts before a message.
    #[inline(always)]
    fn split_transport(&self) -> Result<(&'a [u8], &'a [u8]), WqeFault> {
        let is_extended = || {
            AddressVector::ref_from_prefix(self.body).is_ok_and(|(address, _)| address.extended())
        };
        let length = match self.service {
            Service::RC | Service::UC => 0,
            Service::XRC => size_of::<XrcSegment>(),
            _ if is_extended() => size_of::<AddressVector>(),
            _ => SEGMENT,
        };
        self.body.split_at_checked(length).ok_or(WqeFault::Truncated)
    }

    /// Where a datagram goes.
    #[inline]
    pub(super) fn address_vector(&self) -> Result<AddressVector, WqeFault> {
        let (bytes, mut address) = (self.split_transport()?.0, AddressVector::new());
        match bytes.len() {
            SEGMENT => address.as_mut_bytes()[..SEGMENT].copy_from_slice(bytes),
            _ => address.as_mut_bytes().copy_from_slice(bytes),
        }
        if address.extended() == (bytes.len() == SEGMENT) {
            Err(WqeFault::Truncated)
        } else {
            Ok(address)
        }
    }

    /// The shared receive queue that an XRC request is for, and else zero.
    #[inline]
    pub(super) fn shared_queue(&self) -> u32 {
        let segment =
            XrcSegment::ref_from_prefix(self.body).ok().filter(|_| self.service == Service::XRC);
        segment.map_or(0, |(segment, _)| segment.srq())
    }

    #[inline(always)]
    pub(super) fn message(&self) -> Result<Message<'a>, WqeFault> {
        let (opcode, (_, body)) = (self.control.opcode(), self.split_transport()?);
        let (remote, rest) = match opcode.has_remote_segment() {
            true => RemoteSegment::ref_from_prefix(body).map_err(|_| WqeFault::Truncated)?,
            false => (&const { RemoteSegment::new() }, body),
        };
        let operand_bytes = if opcode.is_atomic() { size_of::<AtomicSegment>() } else { 0 };
        let (operands, rest) = rest.split_at_checked(operand_bytes).ok_or(WqeFault::Truncated)?;
        let (local, mut length) = (List(rest), 0);
        let mut parts = local;
        for part in &mut parts {
            if matches!(part, Part::Inline(_)) && opcode.fetches() {
                return Err(WqeFault::InlineTarget);
            }
            length += part.length();
        }
        if !parts.0.is_empty() {
            return Err(WqeFault::Truncated);
        }
        Ok(Message { remote, operands, local, length })
    }
}

/// A gather or scatter list. Iteration ends early at inline data that overruns it.
#[derive(Clone, Copy)]
pub(super) struct List<'a>(&'a [u8]);

pub(super) enum Part<'a> {
    Inline(&'a [u8]),
    Keyed { key: Mkey, address: usize, length: usize },
}

impl Part<'_> {
    #[inline]
    fn length(&self) -> usize {
        match *self {
            Self::Inline(bytes) => bytes.len(),
            Self::Keyed { length, .. } => length,
        }
    }
}

impl<'a> Iterator for List<'a> {
    type Item = Part<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Part<'a>> {
        let (segment, rest) = DataSegment::ref_from_prefix(self.0).ok()?;
        if segment.inline() {
            let end = INLINE_HEADER + segment.length();
            let bytes = self.0.get(INLINE_HEADER..end)?;
            self.0 = &self.0[end.next_multiple_of(SEGMENT)..];
            return Some(Part::Inline(bytes));
        }
        self.0 = rest;
        // The card reads a length of zero as 2 GiB, which is why libraries leave such pieces out.
        let length = if segment.length() == 0 { MAX_KLM_BYTES } else { segment.length() };
        Some(Part::Keyed { key: segment.key(), address: segment.address(), length })
    }
}

impl<'a> List<'a> {
    #[inline]
    pub(super) fn bytes(self) -> usize {
        self.map(|part| part.length()).sum()
    }

    /// The list's piece of memory, if that is all it has.
    #[inline(always)]
    pub(super) fn sole_piece(self) -> Option<&'a DataSegment> {
        DataSegment::ref_from_bytes(self.0).ok().filter(|piece| !piece.inline())
    }

    /// Calls `visit` with each part of the `length` bytes from `skip` on.
    #[inline(always)]
    fn visit(
        self,
        mut skip: usize,
        mut length: usize,
        mut visit: impl FnMut(Part<'_>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        for part in self {
            let skipped = skip.min(part.length());
            let taken = length.min(part.length() - skipped);
            (skip, length) = (skip - skipped, length - taken);
            if taken != 0 {
                visit(match part {
                    Part::Inline(bytes) => Part::Inline(&bytes[skipped..][..taken]),
                    Part::Keyed { key, address, .. } => {
                        Part::Keyed { key, address: address.wrapping_add(skipped), length: taken }
                    }
                })?;
            }
        }
        Ok(())
    }

    /// Checks the keys of the first `length` bytes, so that a message that will fail moves nothing.
    pub(super) fn check(self, length: usize, keys: &Keys, access: Access) -> Result<(), Fault> {
        self.visit(0, length, |part| match part {
            Part::Inline(_) => Ok(()),
            Part::Keyed { key, address, length } => keys
                .check(key, address, length, access)
                .map_err(|fault| Fault::LocalKey(key, fault)),
        })
    }

    /// Sets `pieces` to the memory of the `length` bytes from `skip` on.
    #[inline(always)]
    pub(super) fn locate(
        self,
        skip: usize,
        length: usize,
        keys: &Keys,
        access: Access,
        pieces: &mut Pieces,
    ) -> Result<(), Fault> {
        pieces.clear();
        if let Some(piece) =
            self.sole_piece().filter(|piece| length != 0 && skip + length <= piece.length())
        {
            let (key, address) = (piece.key(), piece.address().wrapping_add(skip));
            return keys
                .translate(key, address, length, access, pieces)
                .map_err(|fault| Fault::LocalKey(key, fault));
        }
        self.locate_parts(skip, length, keys, access, pieces)
    }

    fn locate_parts(
        self,
        skip: usize,
        length: usize,
        keys: &Keys,
        access: Access,
        pieces: &mut Pieces,
    ) -> Result<(), Fault> {
        self.visit(skip, length, |part| match part {
            Part::Inline(bytes) => {
                pieces.push(Piece::of(bytes));
                Ok(())
            }
            Part::Keyed { key, address, length } => keys
                .translate(key, address, length, access, pieces)
                .map_err(|fault| Fault::LocalKey(key, fault)),
        })
    }
}

#[cfg(test)]
mod tests {
    use umlx5_hw::wqe::Opcode;

    use super::*;

    fn length_of(opcode: Opcode, segments: &[DataSegment]) -> Result<usize, WqeFault> {
        let control = ControlSegment::new().with_opcode(opcode);
        Wqe { control: &control, blocks: 1, service: Service::RC, body: segments.as_bytes() }
            .message()
            .map(|message| message.length)
    }

    #[test]
    fn inline_data_and_pointers_mix() {
        let (none, pointer) = (DataSegment::new(), DataSegment::new().with_length(100));
        let inline = |length| DataSegment::new().with_inline(true).with_length(length);
        assert_eq!(length_of(Opcode::SEND, &[]), Ok(0));
        assert_eq!(length_of(Opcode::SEND, &[inline(12), pointer]), Ok(112));
        assert_eq!(length_of(Opcode::WRITE, &[none, inline(13), none, pointer]), Ok(113));
        assert_eq!(length_of(Opcode::SEND, &[none]), Ok(1 << 31));
        assert_eq!(length_of(Opcode::SEND, &[inline(13)]), Err(WqeFault::Truncated));
        assert_eq!(length_of(Opcode::WRITE, &[]), Err(WqeFault::Truncated));
        assert_eq!(length_of(Opcode::READ, &[none, inline(1)]), Err(WqeFault::InlineTarget));
    }
}
