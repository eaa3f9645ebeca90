//! Buffers kept for reuse, which saves clearing them. The last one back is the first out again, as it
//! is the likeliest to be in the processor's cache.

use std::collections::VecDeque;

use umlx5::{Buffer, Domain};

use crate::Result;

const MOST_BUFFERS: usize = 256;
const MOST_BYTES: usize = 16 << 20;

pub(crate) struct Spares {
    domain: Domain,
    kept: VecDeque<Buffer>,
    bytes: usize,
}

impl Spares {
    pub(crate) fn new(domain: Domain) -> Self {
        Self { domain, kept: VecDeque::new(), bytes: 0 }
    }

    /// A buffer of `length` bytes, which may be those of its last use.
    pub(crate) fn take(&mut self, length: usize) -> Result<Buffer> {
        let found = self.kept.iter().rposition(|buffer| buffer.len() == length);
        match found.and_then(|index| self.kept.remove(index)) {
            Some(buffer) => {
                self.bytes -= length;
                Ok(buffer)
            }
            None => Ok(self.domain.allocate(length)?),
        }
    }

    pub(crate) fn keep(&mut self, buffer: Buffer) {
        self.bytes += buffer.len();
        self.kept.push_back(buffer);
        while self.kept.len() > MOST_BUFFERS || self.bytes > MOST_BYTES {
            self.bytes -= self.kept.pop_front().map_or(0, |oldest| oldest.len());
        }
    }
}
