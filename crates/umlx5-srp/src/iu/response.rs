//! What a target sends once an initiator has logged in.

use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use super::layout::{Notice, ResponseHeader};
use super::{Kind, LogoutReason, ResponseCode, flag};
use crate::scsi::{Sense, Status};

/// An information unit from a target.
#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    /// The end of a command or of a task management function.
    Response(Response),
    /// Credits, or an event that also brings some.
    Request {
        /// How many.
        credits: u32,
        /// What the initiator must send back.
        answer: Notice,
    },
    /// It is ending the channel.
    Logout(LogoutReason),
}

/// The end of a command or of a task management function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Response {
    /// That of the request.
    pub tag: u64,
    /// How many more requests the initiator may send.
    pub credits: u32,
    /// The command's status.
    pub status: Status,
    /// Why it is a check condition.
    pub sense: Option<Sense>,
    /// The answer to a task management function, or to a request that was not understood.
    pub code: Option<ResponseCode>,
    /// For the data-out and the data-in buffer, its bytes that were not used. If the command had more
    /// data than the buffer, that excess is negative.
    pub residuals: [i64; 2],
}

const OVER: [u8; 2] = [flag::DATA_OUT_OVER, flag::DATA_IN_OVER];
const UNDER: [u8; 2] = [flag::DATA_OUT_UNDER, flag::DATA_IN_UNDER];

impl Reply {
    /// `None` if `unit` is cut short or is nothing that a target may send.
    pub fn decode(unit: &[u8]) -> Option<Self> {
        let &Notice { kind, value, tag, .. } = Notice::ref_from_prefix(unit).ok()?.0;
        let request = |kind| Self::Request {
            credits: value.get(),
            answer: Notice { kind, tag, ..Notice::default() },
        };
        match kind {
            Kind::RESPONSE => Response::decode(unit).map(Self::Response),
            Kind::CREDIT_REQUEST => Some(request(Kind::CREDIT_RESPONSE)),
            Kind::EVENT_REQUEST => Some(request(Kind::EVENT_RESPONSE)),
            Kind::TARGET_LOGOUT => Some(Self::Logout(LogoutReason(value.get()))),
            _ => None,
        }
    }
}

impl Response {
    /// The most that [`Self::encode`] makes.
    pub const MAX_BYTES: usize = 64;

    fn decode(unit: &[u8]) -> Option<Self> {
        let (header, data) = ResponseHeader::ref_from_prefix(unit).ok()?;
        let has = |flag: u8| header.flags & flag != 0;
        let length = |flag, length: U32| if has(flag) { length.get() as usize } else { 0 };
        let (response, data) =
            data.split_at_checked(length(flag::RESPONSE_VALID, header.response_length))?;
        let sense = data.get(..length(flag::SENSE_VALID, header.sense_length))?;
        let residual = |side: usize, count: U32| {
            i64::from(count.get()) * (i64::from(has(UNDER[side])) - i64::from(has(OVER[side])))
        };
        Some(Self {
            tag: header.tag.get(),
            credits: header.credits.get(),
            status: Status(header.status),
            sense: Sense::decode(sense),
            code: response.get(3).copied().map(ResponseCode),
            residuals: [residual(0, header.out_residual), residual(1, header.in_residual)],
        })
    }

    /// Replaces `unit` with its bytes.
    pub fn encode(&self, unit: &mut Vec<u8>) {
        let response = self.code.map(|code| [0, 0, 0, code.0]);
        let sense = self.sense.map(Sense::to_fixed);
        let (response, sense) = (response.as_slice().as_bytes(), sense.as_slice().as_bytes());
        let when = |holds: bool, flag: u8| if holds { flag } else { 0 };
        let mut flags = when(!response.is_empty(), flag::RESPONSE_VALID)
            | when(!sense.is_empty(), flag::SENSE_VALID);
        for (side, residual) in self.residuals.into_iter().enumerate() {
            flags |= when(residual < 0, OVER[side]) | when(residual > 0, UNDER[side]);
        }
        let [out_residual, in_residual] =
            self.residuals.map(|count| u32::try_from(count.unsigned_abs()).unwrap_or(!0).into());
        let header = ResponseHeader {
            kind: Kind::RESPONSE,
            credits: self.credits.into(),
            tag: self.tag.into(),
            flags,
            status: self.status.0,
            out_residual,
            in_residual,
            sense_length: crate::narrow(sense.len()).into(),
            response_length: crate::narrow(response.len()).into(),
            ..ResponseHeader::default()
        };
        unit.clear();
        [header.as_bytes(), response, sense].iter().for_each(|part| unit.extend(*part));
    }
}
