//! What a peer is told of memory, and what it may do there.

use std::ops::RangeBounds;

use umlx5_driver::Pd;
use umlx5_hw::Mkey;
use umlx5_hw::mkey::Rights;

use crate::error::{index, require};
use crate::{Error, Result};

bitflags::bitflags! {
    /// What a key lets peers do. Local operations need none of these.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        /// Read the memory.
        const READ = Rights::REMOTE_READ.bits();
        /// Write it.
        const WRITE = Rights::REMOTE_WRITE.bits();
        /// Carry out atomic operations on it.
        const ATOMIC = Rights::ATOMIC.bits();
    }
}

impl Access {
    /// Nothing: the memory is for local operations and [windows](crate::Window).
    pub const NONE: Self = Self::empty();

    #[inline]
    pub(crate) fn rights(self, pd: &Pd) -> Result<Rights> {
        let possible = !self.contains(Self::ATOMIC) || pd.device().caps().atomic();
        require(possible, || Error::Unsupported("atomic operations"))?;
        Ok(Rights::from_bits_truncate(self.bits()) | Rights::LOCAL_WRITE)
    }
}

/// Memory as a peer names it. It is only numbers: the owner's card decides what they allow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Remote {
    /// The I/O address of its first byte.
    pub address: u64,
    /// Its key (the `rkey` of verbs).
    pub key: u32,
    /// Its size in bytes.
    pub length: usize,
}

impl Remote {
    /// The size of [`Self::to_bytes`].
    pub const BYTES: usize = 20;

    #[inline]
    pub(crate) fn new(key: Mkey, iova: usize, length: usize) -> Self {
        Self { address: iova as u64, key: key.0, length }
    }

    /// The bytes at these offsets into it.
    ///
    /// # Panics
    /// If they are not all within it.
    #[must_use]
    #[inline]
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let range = index(range, self.length);
        Self { address: self.address.wrapping_add(range.start as u64), length: range.len(), ..self }
    }

    /// Its address, key and length, each big-endian, to be sent to a peer.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let Self { address, key, length } = self;
        zerocopy::transmute!(Wire(address.to_be_bytes(), key.to_be_bytes(), length.to_be_bytes()))
    }

    /// Undoes [`Self::to_bytes`].
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        let Wire(address, key, length) = zerocopy::transmute!(bytes);
        let (address, key) = (u64::from_be_bytes(address), u32::from_be_bytes(key));
        Self { address, key, length: usize::from_be_bytes(length) }
    }
}

#[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
#[repr(C)]
struct Wire([u8; 8], [u8; 4], [u8; 8]);

/// An I/O address as the driver holds it.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "only 64-bit machines are supported")]
pub(crate) fn iova(address: u64) -> usize {
    address as usize
}
