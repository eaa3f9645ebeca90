//! Big-endian bit fields, each declared once by offset and width.
//!
//! Bit 0 is the most significant bit of byte 0, as in `mlx5_ifc.h`. A field of up to 32 bits never
//! crosses a 32-bit word; a wider one is whole words. Setters drop the bits that do not fit.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// A value that a layout can hold.
pub trait Field {
    /// Reads the value from `width` bits at bit `offset`.
    fn read(bytes: &[u8], offset: usize, width: usize) -> Self;
    /// Writes the value to `width` bits at bit `offset`.
    fn write(self, bytes: &mut [u8], offset: usize, width: usize);
}

/// A structure that the card reads or writes.
pub trait Layout: FromBytes + IntoBytes + Immutable + KnownLayout + Unaligned + Copy {
    /// The C structure with the same layout.
    const C_NAME: &str;
    /// The fields that are declared. The other bits are left zero.
    const FIELDS: &[FieldInfo];
}

/// Where one field of a [`Layout`] lies.
#[derive(Clone, Copy, Debug)]
pub struct FieldInfo {
    /// The name of its accessor.
    pub name: &'static str,
    /// The member of the C structure that holds it.
    pub c_member: &'static str,
    /// Its first bit.
    pub offset: usize,
    /// Its size in bits.
    pub width: usize,
}

/// A set of named numbers, such as opcodes or flags.
pub trait Codes {
    /// Each value that a C header names, with that name.
    const C_VALUES: &[(&str, u64)];
}

impl Field for u64 {
    #[inline(always)]
    fn read(bytes: &[u8], offset: usize, width: usize) -> Self {
        let (words, _) = bytes.as_chunks();
        let word = |index: usize| Self::from(u32::from_be_bytes(words[offset / 32 + index]));
        match width {
            64 => word(0) << 32 | word(1),
            _ => word(0) >> (32 - offset % 32 - width) & ((1 << width) - 1),
        }
    }

    #[inline(always)]
    fn write(self, bytes: &mut [u8], offset: usize, width: usize) {
        if width == 64 {
            return bytes[offset / 8..][..8].copy_from_slice(&self.to_be_bytes());
        }
        let shift = 32 - offset % 32 - width;
        let mask = u32::MAX >> (32 - width) << shift;
        let word = &mut bytes.as_chunks_mut().0[offset / 32];
        #[expect(clippy::cast_possible_truncation, reason = "setters drop excess bits")]
        let bits = (self as u32) << shift;
        *word = (u32::from_be_bytes(*word) & !mask | bits & mask).to_be_bytes();
    }
}

/// Stores `$type` as the `$raw` that `$to` turns it into and `$from` turns back.
#[macro_export]
macro_rules! field_as {
    ($type:ty, $raw:ty, $from:expr, $to:expr) => {
        impl $crate::layout::Field for $type {
            #[inline(always)]
            fn read(bytes: &[u8], offset: usize, width: usize) -> Self {
                ($from)(<$raw as $crate::layout::Field>::read(bytes, offset, width))
            }

            #[inline(always)]
            fn write(self, bytes: &mut [u8], offset: usize, width: usize) {
                <$raw as $crate::layout::Field>::write(($to)(self), bytes, offset, width);
            }
        }
    };
}

#[expect(clippy::cast_possible_truncation, reason = "a field is no wider than its type")]
mod integers {
    field_as!(bool, u64, |bits| bits != 0, u64::from);
    field_as!(u8, u64, |bits| bits as u8, u64::from);
    field_as!(u16, u64, |bits| bits as u16, u64::from);
    field_as!(u32, u64, |bits| bits as u32, u64::from);
    field_as!(usize, u64, |bits| bits as usize, |value| value as u64);
}

impl<const N: usize> Field for [u8; N] {
    #[inline(always)]
    fn read(bytes: &[u8], offset: usize, _width: usize) -> Self {
        let mut value = [0; N];
        value.copy_from_slice(&bytes[offset / 8..][..N]);
        value
    }

    #[inline(always)]
    fn write(self, bytes: &mut [u8], offset: usize, _width: usize) {
        bytes[offset / 8..][..N].copy_from_slice(&self);
    }
}

#[doc(hidden)]
#[macro_export]
macro_rules! first {
    ($first:expr $(, $rest:expr)?) => {
        $first
    };
}

/// Declares a structure of `[size]` bytes. A field reads `name: type = offset, width`, followed by
/// `in "member"` where C has another name for it or packs it with others. The calling crate depends on
/// `pastey` and `zerocopy`.
#[macro_export]
macro_rules! layout {
    ($(
        $(#[$meta:meta])*
        $name:ident[$size:literal] = $c_name:literal {$(
            $(#[$field_meta:meta])*
            $field:ident: $type:ty = $offset:literal, $width:literal $(in $member:literal)?;
        )*}
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(transparent)]
        pub struct $name([u8; $size]);

        pastey::paste! {
            impl $name {
                /// The structure with every bit zero.
                #[inline(always)]
                pub const fn new() -> Self {
                    Self([0; $size])
                }
                $(
                    #[doc = concat!("Reads `", stringify!($field), "`.")]
                    $(#[$field_meta])*
                    #[inline(always)]
                    pub fn $field(&self) -> $type {
                        $crate::layout::Field::read(&self.0, $offset, $width)
                    }

                    #[doc = concat!("Replaces [`Self::", stringify!($field), "`].")]
                    #[inline(always)]
                    #[must_use]
                    pub fn [<with_ $field>](mut self, value: $type) -> Self {
                        $crate::layout::Field::write(value, &mut self.0, $offset, $width);
                        self
                    }
                )*
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name))$(.field(stringify!($field), &self.$field()))*.finish()
            }
        }

        impl $crate::layout::Layout for $name {
            const C_NAME: &str = $c_name;
            const FIELDS: &[$crate::layout::FieldInfo] = &[$($crate::layout::FieldInfo {
                name: stringify!($field),
                c_member: $crate::first!($($member,)? stringify!($field)),
                offset: $offset,
                width: $width,
            }),*];
        }

        $crate::field_as!($name, [u8; $size], Self, |value: Self| value.0);
    )*};
}

/// Declares named numbers, keeping unknown ones representable. C names each `"prefix"` + its name,
/// or + what follows `in`.
#[macro_export]
macro_rules! codes {
    ($(
        $(#[$meta:meta])*
        $name:ident($raw:ty) = $prefix:literal {
            $($code:ident = $value:literal $(in $c_name:literal)?,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        pub struct $name(pub $raw);

        impl $name {$(
            #[doc = concat!("`", $prefix, $crate::first!($($c_name,)? stringify!($code)), "`.")]
            pub const $code: Self = Self($value);
        )*}

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match *self {
                    $(Self::$code => f.write_str(stringify!($code)),)*
                    Self(unknown) => write!(f, "{unknown:#x}"),
                }
            }
        }

        impl $crate::layout::Codes for $name {
            const C_VALUES: &[(&str, u64)] =
                &[$((concat!($prefix, $crate::first!($($c_name,)? stringify!($code))), $value)),*];
        }

        $crate::field_as!($name, $raw, Self, |value: Self| value.0);
    )*};
}

/// Declares flags, keeping unknown bits. C names them as for `codes!`.
macro_rules! flags {
    ($(
        $(#[$meta:meta])*
        $name:ident($raw:ty) = $prefix:literal {
            $($(#[doc = $doc:literal])* $flag:ident = $bit:literal $(in $c_name:literal)?,)*
        }
    )*) => {$(
        bitflags::bitflags! {
            $(#[$meta])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
            pub struct $name: $raw {$(
                #[doc = concat!("`", $prefix, $crate::first!($($c_name,)? stringify!($flag)), "`.")]
                $(#[doc = $doc])*
                const $flag = 1 << $bit;
            )*}
        }

        impl $crate::layout::Codes for $name {
            const C_VALUES: &[(&str, u64)] =
                &[$((concat!($prefix, $crate::first!($($c_name,)? stringify!($flag))), 1 << $bit)),*];
        }

        $crate::field_as!($name, $raw, Self::from_bits_retain, |value: Self| value.bits());
    )*};
}

#[cfg(test)]
mod tests {
    use super::Field;

    #[test]
    fn fields_count_from_the_most_significant_bit() {
        let mut bytes = [0; 12];
        true.write(&mut bytes, 1, 1);
        0x00ab_cdef_u32.write(&mut bytes, 8, 24);
        0x0102_0304_0506_0708_u64.write(&mut bytes, 32, 64);
        assert_eq!(bytes, [0x40, 0xab, 0xcd, 0xef, 1, 2, 3, 4, 5, 6, 7, 8]);
        assert_eq!(u16::read(&bytes, 12, 12), 0xbcd);
    }

    #[test]
    fn a_value_too_wide_spares_its_neighbours() {
        let mut bytes = [0; 4];
        u32::MAX.write(&mut bytes, 12, 8);
        assert_eq!(bytes, [0, 0x0f, 0xf0, 0]);
    }
}
