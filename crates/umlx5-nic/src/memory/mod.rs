//! The program's memory, as the card sees it: checking a range, and moving its bytes.

mod checked;
mod cursor;
mod maps;
mod pieces;

pub(crate) use cursor::Cursor;
pub(crate) use maps::Maps;
pub(crate) use pieces::{Care, Piece, Pieces, payload_of, read_payload};
