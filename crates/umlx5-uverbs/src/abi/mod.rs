//! The structures and numbers of the kernel's interface, and the few of libibverbs' own that the
//! doorbell hooks touch. Names are those of the C headers, which a test holds them to.

#![expect(missing_docs, reason = "the C headers are the documentation")]

/// A structure's C name and size, and the name, offset and size of each member that is declared.
pub type Shape = (&'static str, usize, &'static [(&'static str, usize, usize)]);

/// Declares structures, and lists them in `SHAPES`. A member that starts with `_` stands for any that
/// are not used. A structure may stop short of its C twin, which grows with new kernels.
macro_rules! structures {
    ($($name:ident = $c_name:literal { $($member:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
            #[repr(C)]
            pub struct $name { $(pub $member: $type),* }

            impl Default for $name {
                fn default() -> Self {
                    zerocopy::FromZeros::new_zeroed()
                }
            }
        )*

        pub const SHAPES: &[$crate::abi::Shape] = &[$(($c_name, size_of::<$name>(), &[
            $((stringify!($member), std::mem::offset_of!($name, $member), size_of::<$type>())),*
        ])),*];
    };
}

/// Declares modules of constants, and lists them in `VALUES`. C names each `"prefix"` + its name.
macro_rules! constants {
    ($($module:ident: $type:ty = $prefix:literal { $($name:ident = $value:expr),* $(,)? })*) => {
        $(pub mod $module { $(pub const $name: $type = $value;)* })*

        pub const VALUES: &[(&str, u64)] = &[$($((concat!($prefix, stringify!($name)), $module::$name as u64),)*)*];
    };
}

pub mod library;
pub mod mlx5;
pub mod rdma_cm;
pub mod rdma_cma;
pub mod umad;
pub mod uverbs;
