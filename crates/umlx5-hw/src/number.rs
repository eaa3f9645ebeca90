//! The numbers by which a card names its objects.

use std::fmt;

macro_rules! numbers {
    ($($(#[$meta:meta])* $name:ident,)*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }

        field_as!($name, u32, Self, |number: Self| number.0);
    )*};
}

numbers! {
    /// A protection domain number.
    Pdn,
    /// A completion queue number.
    Cqn,
    /// A queue pair number.
    Qpn,
    /// A memory key: a 24-bit index and an 8-bit tag. It serves as both lkey and rkey.
    Mkey,
}

impl Qpn {
    /// Takes the management datagrams of a port, those of connection management among them.
    pub const MANAGEMENT: Self = Self(1);
    /// In a key's context: the key is bound to no queue pair. In a datagram: it is for a group.
    pub const ANY: Self = Self(0xff_ffff);
}

impl Mkey {
    /// Ends a receive WQE's scatter list.
    pub const END_OF_LIST: Self = Self(0x100);

    /// Joins an index and a tag.
    pub const fn new(index: u32, tag: u8) -> Self {
        Self(index << 8 | tag as u32)
    }

    /// The part that selects the key's context.
    pub const fn index(self) -> u32 {
        self.0 >> 8
    }

    /// The part that must match the context, and that changes on reuse.
    pub const fn tag(self) -> u8 {
        self.0.to_le_bytes()[0]
    }

    /// The same index under the tag that follows.
    #[must_use]
    pub const fn next_tag(self) -> Self {
        Self::new(self.index(), self.tag().wrapping_add(1))
    }
}
