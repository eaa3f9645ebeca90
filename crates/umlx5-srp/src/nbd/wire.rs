//! The server's side of the NBD protocol, with no I/O: fixed newstyle negotiation, and simple replies.
//!
//! Decoders take any bytes, never panic, and look at no more than [`MAX_MESSAGE`] of them.

#![expect(missing_docs, reason = "the names are the protocol's")]

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

pub const REQUEST_MAGIC: u32 = 0x2560_9513;
pub const REPLY_MAGIC: u32 = 0x6744_6698;
const OPTION_MAGIC: [u8; 8] = *b"IHAVEOPT";
const OPTION_REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
/// It offers fixed newstyle negotiation, and to leave out the padding of the old way to end it.
pub const GREETING: &[u8] = b"NBDMAGICIHAVEOPT\0\x03";
const NO_ZEROES: u32 = 2;
/// An option with the longest name and every kind of information fits many times over.
pub const MAX_MESSAGE: usize = 16 << 10;
/// The longest read or write, which is what clients assume.
pub const MAX_PAYLOAD: u32 = 32 << 20;

pub mod flag {
    pub const HAS_FLAGS: u16 = 1 << 0;
    pub const READ_ONLY: u16 = 1 << 1;
    pub const SEND_FLUSH: u16 = 1 << 2;
    pub const SEND_FUA: u16 = 1 << 3;
    pub const SEND_TRIM: u16 = 1 << 5;
    pub const SEND_WRITE_ZEROES: u16 = 1 << 6;
    pub const CAN_MULTI_CONN: u16 = 1 << 8;

    pub const FUA: u16 = 1 << 0;
    pub const NO_HOLE: u16 = 1 << 1;
}

codes! {
    Command(u16) {
        READ = 0,
        WRITE = 1,
        DISCONNECT = 2,
        FLUSH = 3,
        TRIM = 4,
        WRITE_ZEROES = 6,
    }

    Errno(u32) {
        NONE = 0,
        NOT_PERMITTED = 1,
        IO = 5,
        NO_MEMORY = 12,
        INVALID = 22,
        NO_SPACE = 28,
    }

    Choice(u32) {
        EXPORT_NAME = 1,
        ABORT = 2,
        LIST = 3,
        INFO = 6,
        GO = 7,
    }

    Answer(u32) {
        ACK = 1,
        SERVER = 2,
        INFO = 3,
        UNSUPPORTED = 0x8000_0001,
        INVALID = 0x8000_0003,
        UNKNOWN = 0x8000_0006,
    }
}

layouts! {
    RequestHeader {
        magic: U32,
        flags: U16,
        command: U16,
        cookie: U64,
        offset: U64,
        length: U32,
    }

    ReplyHeader {
        magic: U32,
        error: U32,
        cookie: U64,
    }

    OptionHeader {
        magic: [u8; 8],
        choice: U32,
        length: U32,
    }
}

/// The one export, whose name is empty.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub size: u64,
    pub flags: u16,
    /// The size of request below which it gets slow.
    pub preferred: u32,
}

/// Where negotiation stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The client has yet to send its flags.
    Greeted,
    Options {
        pads: bool,
    },
    Transmission,
    /// The connection is to be closed.
    Over,
}

impl Offer {
    /// Answers the message at the start of `input` in `output`. Returns its length and the next stage,
    /// or `None` if it is not all there.
    pub fn negotiate(
        &self,
        stage: Stage,
        input: &[u8],
        output: &mut Vec<u8>,
    ) -> Option<(usize, Stage)> {
        let Stage::Options { pads } = stage else {
            let flags = U32::read_from_prefix(input).ok()?.0.get();
            let options = Stage::Options { pads: flags & NO_ZEROES == 0 };
            return Some((4, if flags & !3 == 0 { options } else { Stage::Over }));
        };
        let (header, rest) = OptionHeader::ref_from_prefix(input).ok()?;
        let length = size_of::<OptionHeader>() + header.length.get() as usize;
        if header.magic != OPTION_MAGIC || length > MAX_MESSAGE {
            return Some((0, Stage::Over));
        }
        let (choice, data) =
            (Choice(header.choice.get()), rest.get(..header.length.get() as usize)?);
        let export = [&self.size.to_be_bytes()[..], &self.flags.to_be_bytes()].concat();
        let mut reply = |answer: Answer, data: &[u8]| {
            output.extend(OPTION_REPLY_MAGIC.to_be_bytes());
            output.extend([choice.0, answer.0, crate::narrow(data.len())].map(U32::new).as_bytes());
            output.extend(data);
        };
        let (answer, next) = match (choice, export_name(data)) {
            (Choice::EXPORT_NAME, _) if data.is_empty() => {
                output.extend(export.iter().chain(&[0; 124][..if pads { 124 } else { 0 }]));
                return Some((length, Stage::Transmission));
            }
            (Choice::EXPORT_NAME, _) => return Some((length, Stage::Over)),
            (Choice::ABORT, _) => (Answer::ACK, Stage::Over),
            (Choice::LIST, _) if data.is_empty() => {
                reply(Answer::SERVER, &[0; 4]);
                (Answer::ACK, stage)
            }
            (Choice::INFO | Choice::GO, Some([])) => {
                let sizes = [1, self.preferred, MAX_PAYLOAD].map(U32::new);
                reply(Answer::INFO, &[&[0, 0], &export[..]].concat());
                reply(Answer::INFO, &[&[0, 3], sizes.as_bytes()].concat());
                (Answer::ACK, if choice == Choice::GO { Stage::Transmission } else { stage })
            }
            (Choice::INFO | Choice::GO, Some(_)) => {
                reply(Answer::UNKNOWN, b"the only export has no name");
                return Some((length, stage));
            }
            (Choice::INFO | Choice::GO | Choice::LIST, _) => (Answer::INVALID, stage),
            _ => (Answer::UNSUPPORTED, stage),
        };
        reply(answer, &[]);
        Some((length, next))
    }

    /// Why `request` cannot be carried out, if it cannot.
    pub fn check(&self, request: &RequestHeader) -> Result<(), Errno> {
        let (command, length) = (Command(request.command.get()), request.length.get());
        let (needs, flags, longest) = match command {
            Command::READ | Command::WRITE => (flag::HAS_FLAGS, flag::FUA, MAX_PAYLOAD),
            Command::FLUSH => (flag::SEND_FLUSH, flag::FUA, 0),
            Command::TRIM => (flag::SEND_TRIM, flag::FUA, u32::MAX),
            Command::WRITE_ZEROES => (flag::SEND_WRITE_ZEROES, flag::FUA | flag::NO_HOLE, u32::MAX),
            _ => return Err(Errno::INVALID),
        };
        let writes = matches!(command, Command::WRITE | Command::WRITE_ZEROES);
        let end = request.offset.get().checked_add(length.into());
        if (writes || command == Command::TRIM) && self.flags & flag::READ_ONLY != 0 {
            Err(Errno::NOT_PERMITTED)
        } else if self.flags & needs == 0 || request.flags.get() & !flags != 0 || length > longest {
            Err(Errno::INVALID)
        } else if end.is_none_or(|end| end > self.size) {
            Err(if writes { Errno::NO_SPACE } else { Errno::INVALID })
        } else {
            Ok(())
        }
    }
}

/// The name in the data of an `INFO` or a `GO`, unless that is malformed.
fn export_name(data: &[u8]) -> Option<&[u8]> {
    let (length, rest) = U32::read_from_prefix(data).ok()?;
    let (name, rest) = rest.split_at_checked(length.get() as usize)?;
    let (count, requests) = U16::read_from_prefix(rest).ok()?;
    (requests.len() == 2 * usize::from(count.get())).then_some(name)
}
