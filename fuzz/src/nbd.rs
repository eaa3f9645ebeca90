//! What an NBD client sends: its negotiation, and then the headers of its requests.

use umlx5_srp::nbd::wire::*;
use zerocopy::FromBytes;

use crate::script::bytes;
use crate::{Rig, Tally};

const SIZE: u64 = 1 << 30;

pub(crate) fn run(_: &Rig, input: &[u8]) -> Tally {
    let mut tally = Tally::default();
    let Ok((flags, mut input)) = u16::read_from_prefix(input) else { return tally };
    let (offer, mut stage) = (Offer { size: SIZE, flags, preferred: 4096 }, Stage::Greeted);
    while stage != Stage::Transmission {
        let mut output = Vec::new();
        let Some((length, next)) = offer.negotiate(stage, input, &mut output) else {
            assert!(output.is_empty() && input.len() < MAX_MESSAGE, "it waits for too much");
            return tally;
        };
        tally.note(next != Stage::Over);
        if next == Stage::Over {
            return tally;
        }
        assert!(offer.negotiate(stage, &input[..length - 1], &mut output).is_none());
        (stage, input) = (next, &input[length..]);
    }
    while let Ok((request, rest)) = RequestHeader::ref_from_prefix(input) {
        let is_allowed = offer.check(request).is_ok();
        let end = u128::from(request.offset.get()) + u128::from(request.length.get());
        let changes = ![Command::READ, Command::FLUSH].contains(&Command(request.command.get()));
        assert!(!is_allowed || end <= SIZE.into() && !(changes && flags & flag::READ_ONLY != 0));
        tally.note(is_allowed);
        input = rest;
    }
    tally
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let option = |choice: Choice, data: &[u8]| {
        bytes![b"IHAVEOPT", choice.0.to_be_bytes(), data.len().to_be_bytes()[4..], data]
    };
    let requests =
        [Command::READ, Command::WRITE, Command::TRIM, Command::WRITE_ZEROES].map(|command| {
            let (magic, command) = (REQUEST_MAGIC.into(), command.0.into());
            RequestHeader { magic, command, length: 512.into(), ..Default::default() }
        });
    let start = bytes![(!flag::READ_ONLY), 3_u32.to_be_bytes()];
    vec![
        bytes![start, option(Choice::EXPORT_NAME, &[]), requests],
        bytes![start, option(Choice::LIST, &[]), option(Choice::INFO, b"\0\0\0\x01a\0\x01\0\x03")],
        bytes![start, option(Choice::GO, &[0; 6]), requests],
    ]
}
