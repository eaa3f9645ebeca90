//! Memory on the card itself.

use std::sync::Arc;

use umlx5_driver::DeviceMemory;

use super::slice::Exposed;
use crate::error::require;
use crate::{Access, Domain, Error, Result, Slice};

impl Domain {
    /// Allocates and registers `length` bytes on the card, which reaches them without crossing the
    /// bus. They suit counters and flags, as a card has [little](crate::Capabilities::device_memory).
    ///
    /// They start as zeros, at I/O address zero, and are freed with the last slice of them.
    pub fn device_memory(&self, length: usize, access: Access) -> Result<Slice> {
        require(length != 0, || Error::Empty)?;
        let memory = DeviceMemory::new(self.pd.device(), length, 0)?;
        let key = memory.register(&self.pd, 0, length, access.rights(&self.pd)?)?;
        let exposed = Arc::new(Exposed { key: Some(key), buffer: None });
        let slice = Slice { exposed, addresses: memory.address()..memory.address() + length };
        slice.write(0, &vec![0; length]);
        Ok(slice)
    }
}
