//! Keys to the whole process. They reach memory that Rust believes to be its own, so are unsafe.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use umlx5_driver::{self as driver, Registration};

use super::slice::Exposed;
use crate::{Access, Domain, Result, Slice};

/// A key under which every address of this process is its own I/O address.
///
/// Dropping it destroys the key, as soon as no slice of it is left.
pub struct AddressSpace(Arc<Exposed>);

impl Domain {
    /// Makes the DMA region, which has no table. On a real card only a kernel can.
    ///
    /// # Safety
    /// A peer can use `access` on any memory of the process. It must be trusted to touch only what
    /// [`AddressSpace::slice`] would be sound for.
    pub unsafe fn register_dma(&self, access: Access) -> Result<AddressSpace> {
        // SAFETY: the caller vouches for peers, and the maker of each slice for local use.
        Ok(AddressSpace::new(unsafe { driver::Region::dma(&self.pd, access.rights(&self.pd)?) }?))
    }

    /// Makes an implicit on-demand region, which pages in whatever is used.
    ///
    /// # Safety
    /// As for [`Self::register_dma`].
    pub unsafe fn register_implicit(&self, access: Access) -> Result<AddressSpace> {
        let rights = access.rights(&self.pd)?;
        let all = Registration { address: 0, length: usize::MAX, iova: 0, rights, on_demand: true };
        // SAFETY: as above.
        Ok(AddressSpace::new(unsafe { driver::Region::register(&self.pd, all) }?))
    }
}

impl AddressSpace {
    fn new(key: driver::Region) -> Self {
        Self(Arc::new(Exposed { key: Some(key), buffer: None }))
    }

    /// Names `bytes` under this key.
    ///
    /// # Safety
    /// The bytes must stay readable and writable, and no reference to them be used, until the slice
    /// and all that were made from it have been dropped. An operation or a window holds its slices
    /// until it gives them back.
    pub unsafe fn slice(&self, bytes: *mut [u8]) -> Slice {
        let start = bytes.cast::<u8>().expose_provenance();
        Slice { exposed: self.0.clone(), addresses: start..start + bytes.len() }
    }
}

impl fmt::Debug for AddressSpace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AddressSpace").finish_non_exhaustive()
    }
}
