//! Protection domains. The methods that make other objects are beside those objects.

use std::fmt;
use std::sync::Arc;

use umlx5_driver::Pd;

use crate::memory::Heap;
use crate::{Buffer, Device, Result};

/// A protection domain: a peer reaches its keys only through its queue pairs. Clones are the same
/// domain.
#[derive(Clone)]
pub struct Domain {
    heap: Arc<Heap>,
    pub(crate) pd: Arc<Pd>,
    device: Device,
}

impl Domain {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let heap = Heap::new(device.sharer.clone());
        Ok(Self { heap, pd: Pd::new(&device.driver)?, device: device.clone() })
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Allocates `length` zero bytes, which a peer on the software card reaches with one plain copy.
    /// Where that would take over half of the room left in the fabric's file system, they are private
    /// memory, which is only slower.
    ///
    /// The buffer is aligned to a page or to its size rounded up to a power of two, whichever is less.
    /// Buffers of up to 1 MiB are cut from larger blocks, whose registration they share, and which the
    /// domain keeps for reuse.
    pub fn allocate(&self, length: usize) -> Result<Buffer> {
        self.heap.allocate(length, true)
    }

    /// As [`Self::allocate`], but the bytes may be those of an earlier buffer of this domain. That
    /// saves a pass over memory that is about to be overwritten.
    pub fn allocate_dirty(&self, length: usize) -> Result<Buffer> {
        self.heap.allocate(length, false)
    }

    /// Pins `buffer` and gives it a local key now, so that its first operation need not.
    pub fn prepare(&self, buffer: &Buffer) -> Result<()> {
        if buffer.is_empty() { Ok(()) } else { buffer.pinned(&self.pd)?.local_key().map(drop) }
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Domain").field(&self.pd.number().0).finish()
    }
}
