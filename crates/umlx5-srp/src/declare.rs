//! The macros that declare wire formats.

/// Declares sets of named numbers. Others stay representable, and `Display` gives a name in words.
macro_rules! codes {
    ($($(#[$doc:meta])* $name:ident($raw:ty) { $($code:ident = $value:expr,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(transparent)]
        pub struct $name(pub $raw);

        #[allow(missing_docs)]
        impl $name {
            $(pub const $code: Self = Self($value);)*
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let name = match *self {
                    $(Self::$code => stringify!($code),)*
                    _ => return write!(f, "code {:#x}", self.0),
                };
                f.write_str(&name.to_lowercase().replace('_', " "))
            }
        }
    )*};
}

/// Declares structures that are their own bytes.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(C)]
        pub struct $name {
            $($(#[$note])* pub $field: $type,)*
        }
    )*};
}
