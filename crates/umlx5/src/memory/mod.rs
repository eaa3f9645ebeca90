//! Local memory: what owns it, and how it is handed to an operation.

mod arena;
mod buffer;
mod heap;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use arena::Pinned;
pub use buffer::Buffer;
pub(crate) use heap::Heap;
use umlx5_driver::Pd;
use umlx5_hw::Mkey;

use crate::{Error, Result, Slice, Window};

/// What an operation or a mapping is given, and gives back. Each kind converts with `into`.
///
/// The bytes of a list follow each other. Its vector comes back too, so reusing it allocates nothing.
#[derive(Debug, Default)]
#[non_exhaustive]
pub enum Memory {
    /// No bytes.
    #[default]
    None,
    /// One buffer.
    Buffer(Buffer),
    /// A scatter or gather list of buffers.
    Buffers(Vec<Buffer>),
    /// Part of a region.
    Slice(Slice),
    /// A scatter or gather list of such parts.
    Slices(Vec<Slice>),
    /// The bytes that a window is bound to.
    Window(Window),
}

/// One element of a [`Memory`].
#[derive(Clone, Copy)]
pub(crate) enum Piece<'a> {
    Buffer(&'a Buffer),
    Slice(&'a Slice),
    Window(&'a Window),
}

macro_rules! kinds {
    ($($variant:ident($type:ty) $into:ident,)*) => {$(
        impl From<$type> for Memory {
            #[inline]
            fn from(memory: $type) -> Self {
                Self::$variant(memory)
            }
        }

        impl Memory {
            #[doc = concat!("What it holds, if it is a [`Memory::", stringify!($variant), "`].")]
            #[inline]
            pub fn $into(self) -> Result<$type> {
                match self {
                    Self::$variant(memory) => Ok(memory),
                    _ => Err(Error::Invalid(concat!("the memory is not a ", stringify!($type)))),
                }
            }
        }
    )*};
}

kinds! {
    Buffer(Buffer) into_buffer,
    Buffers(Vec<Buffer>) into_buffers,
    Slice(Slice) into_slice,
    Slices(Vec<Slice>) into_slices,
    Window(Window) into_window,
}

impl Memory {
    /// Its size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.pieces().fold(0, |sum, piece| sum.saturating_add(piece.len()))
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    fn piece(&self, index: usize) -> Option<Piece<'_>> {
        match (self, index) {
            (Self::Buffer(buffer), 0) => Some(Piece::Buffer(buffer)),
            (Self::Buffers(buffers), _) => buffers.get(index).map(Piece::Buffer),
            (Self::Slice(slice), 0) => Some(Piece::Slice(slice)),
            (Self::Slices(slices), _) => slices.get(index).map(Piece::Slice),
            (Self::Window(window), 0) => Some(Piece::Window(window)),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Piece<'_>> {
        (0..).map_while(|index| self.piece(index))
    }
}

impl<'a> Piece<'a> {
    #[inline]
    pub(crate) fn len(self) -> usize {
        match self {
            Self::Buffer(buffer) => buffer.addresses().len(),
            Self::Slice(slice) => slice.len(),
            Self::Window(window) => window.remote().map_or(0, |remote| remote.length),
        }
    }

    /// The key and the I/O address by which a work request of `pd` names it.
    #[inline]
    pub(crate) fn locate(self, pd: &Arc<Pd>) -> Result<(Mkey, usize)> {
        match self {
            Self::Buffer(buffer) => Ok((buffer.pinned(pd)?.local_key()?, buffer.addresses().start)),
            Self::Slice(slice) => slice.locate(pd),
            Self::Window(window) => window.locate(pd),
        }
    }

    /// Its pin for `pd`, and its process addresses.
    #[inline]
    pub(crate) fn pinned(self, pd: &Arc<Pd>) -> Result<(&'a Pinned, Range<usize>)> {
        let found = match self {
            Self::Buffer(buffer) => Some((buffer, buffer.addresses())),
            Self::Slice(slice) => slice.in_pinned_buffer(),
            Self::Window(_) => None,
        };
        let Some((buffer, addresses)) = found else {
            return Err(Error::Invalid("only buffers and slices of pinned regions can be mapped"));
        };
        Ok((buffer.pinned(pd)?, addresses))
    }
}
