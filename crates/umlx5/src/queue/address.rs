//! What two queue pairs must know of each other to connect.

use std::fmt;
use std::str::FromStr;

use umlx5_hw::Qpn;

use super::options::MAX_NUMBER;
use crate::error::at_most;
use crate::{Error, Port, Result};

/// Where a queue pair is. Send it to the peer by any means.
///
/// As text it is `LID:QPN:PSN:GID` in hexadecimal, which is what `ibv_rc_pingpong` exchanges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// The port's local identifier, or zero if only `gid` reaches it.
    pub lid: u16,
    /// The queue pair's number, of 24 bits.
    pub queue_pair: u32,
    /// The sequence number of its first packet, of 24 bits.
    pub sequence: u32,
    /// The port's global identifier, which makes the path global, or zeros if `lid` alone reaches it.
    pub gid: [u8; 16],
}

impl Address {
    /// That of a new queue pair.
    pub(super) fn fresh(port: Port, number: Qpn) -> Self {
        // Stock programs take a GID as a request for global routing, which they need an option for.
        let gid = if port.lid == 0 { port.gid } else { [0; 16] };
        Self { lid: port.lid, queue_pair: number.0, sequence: umlx5_cm::random() & MAX_NUMBER, gid }
    }

    /// Whether packets to it need a route header.
    pub(super) fn is_global(self) -> bool {
        self.lid == 0 || self.gid != [0; 16]
    }

    pub(super) fn check(self) -> Result<()> {
        at_most("the peer's queue pair number", self.queue_pair as usize, MAX_NUMBER as usize)?;
        at_most("the peer's sequence number", self.sequence as usize, MAX_NUMBER as usize)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lid, queue_pair, sequence, gid } = *self;
        write!(f, "{lid:04x}:{queue_pair:06x}:{sequence:06x}:{:032x}", u128::from_be_bytes(gid))
    }
}

impl FromStr for Address {
    type Err = Error;

    /// Ignores surrounding white space, and the NUL that ends a C string.
    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let mut fields = text.trim_matches(|c: char| c.is_whitespace() || c == '\0').split(':');
            let mut field = |digits| {
                let field = fields.next().filter(|field| field.len() == digits)?;
                u128::from_str_radix(field, 16).ok()
            };
            let address = Self {
                lid: field(4)?.try_into().ok()?,
                queue_pair: field(6)?.try_into().ok()?,
                sequence: field(6)?.try_into().ok()?,
                gid: field(32)?.to_be_bytes(),
            };
            fields.next().is_none().then_some(address)
        };
        parse().ok_or_else(|| Error::Address(text.chars().take(80).collect()))
    }
}
