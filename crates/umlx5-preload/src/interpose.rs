//! Defining a libc symbol, and reaching the definition that it hides.
//!
//! Hooks forward through `RTLD_NEXT`, so that other preloaded libraries still see the call. Each
//! looks its successor up at load, because `dlsym` is unfit for a signal handler or a `vfork`
//! child, or on first use if another library's constructor gets there sooner.
//!
//! Hooks are `C-unwind` and own nothing that needs dropping: thread cancellation unwinds through
//! `open` and `close`. Work that can panic goes in an `extern "C"` function, which aborts.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

// With the unwinder linked in, we do not load the system's `libgcc_s` into every process, where it
// would also displace a newer one that the program's plug-ins bring.
#[cfg(not(test))]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}

/// The next definition of a symbol after ours.
pub(crate) struct Next {
    name: &'static CStr,
    /// Whether the program's own definition counts too.
    anywhere: bool,
    address: AtomicPtr<c_void>,
}

impl Next {
    pub(crate) const fn new(name: &'static CStr) -> Self {
        Self { name, anywhere: false, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// The first definition of a symbol that we do not define.
    pub(crate) const fn anywhere(name: &'static CStr) -> Self {
        Self { anywhere: true, ..Self::new(name) }
    }

    /// `None` if this glibc is older than the symbol.
    #[inline]
    pub(crate) fn address(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Relaxed)).or_else(|| self.look_up())
    }

    #[cold]
    fn look_up(&self) -> Option<NonNull<c_void>> {
        // Before glibc 2.36, `dlsym` picks the oldest version of a symbol, which behaves differently.
        let version = match self.name.to_bytes() {
            b"realpath" => Some(c"GLIBC_2.3"),
            b"nftw" | b"nftw64" => Some(c"GLIBC_2.3.3"),
            b"glob" | b"glob64" => Some(c"GLIBC_2.27"),
            _ => None,
        };
        let scope = if self.anywhere { libc::RTLD_DEFAULT } else { libc::RTLD_NEXT };
        // SAFETY: the name and the version are C strings.
        let address = preserving_errno(|| unsafe {
            match version {
                Some(version) => libc::dlvsym(scope, self.name.as_ptr(), version.as_ptr()),
                None => libc::dlsym(scope, self.name.as_ptr()),
            }
        });
        if address.is_null() {
            // SAFETY: no precondition. It clears an error that the program would take for its own.
            unsafe { libc::dlerror() };
        }
        self.address.store(address, Relaxed);
        NonNull::new(address)
    }
}

/// A C return type with a value that means "see `errno`".
pub(crate) trait Failure {
    const FAILURE: Self;
}

impl Failure for c_int {
    const FAILURE: Self = -1;
}

impl Failure for isize {
    const FAILURE: Self = -1;
}

impl<T> Failure for *mut T {
    const FAILURE: Self = ptr::null_mut();
}

impl Failure for () {
    const FAILURE: Self = ();
}

/// Fails as libc does.
pub(crate) fn fail<T: Failure>(errno: c_int) -> T {
    // SAFETY: the location is this thread's and lives as long as the thread.
    unsafe { *libc::__errno_location() = errno };
    T::FAILURE
}

/// Hides from the program whatever `work` does to `errno`.
pub(crate) fn preserving_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the location is this thread's and lives as long as the thread.
    unsafe {
        let errno = libc::__errno_location();
        let saved = *errno;
        let result = work();
        *errno = saved;
        result
    }
}

/// Evaluates an expression when the library is loaded.
macro_rules! at_load {
    ($work:expr) => {
        const _: () = {
            extern "C" fn constructor() {
                let _ = $work;
            }
            #[used]
            #[unsafe(link_section = ".init_array")]
            static CONSTRUCTOR: extern "C" fn() = constructor;
        };
    };
}

/// Exports a libc function. In its body, `$next` is the hidden definition.
///
/// A variadic function is declared with its longest argument list: on x86-64 integers and pointers
/// travel in the same registers either way.
macro_rules! hook {
    (fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty = |$next:ident| $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($arg: $type),*) -> $result {
            type Signature = unsafe extern "C-unwind" fn($($type),*) -> $result;
            const NAME: &str = concat!(stringify!($name), "\0");
            static NEXT: $crate::interpose::Next = $crate::interpose::Next::new(
                match std::ffi::CStr::from_bytes_with_nul(NAME.as_bytes()) {
                    Ok(name) => name,
                    Err(_) => unreachable!(),
                },
            );
            $crate::interpose::at_load!(NEXT.address());

            let Some(address) = NEXT.address() else {
                return $crate::interpose::fail(libc::ENOSYS);
            };
            // SAFETY: every definition of a libc symbol has the same signature.
            let $next = unsafe {
                std::mem::transmute::<*mut std::ffi::c_void, Signature>(address.as_ptr())
            };
            $body
        }
    };
}

/// A function's first seven integer arguments.
pub(crate) type Registers = [usize; 7];

/// Exports a libc function that must find the stack as its caller left it. `$before` may change the
/// first six of the [`Registers`], and returns the function to jump to.
macro_rules! detour {
    ($name:ident, $before:ident) => {
        const _: extern "C" fn(&mut $crate::interpose::Registers) -> *mut std::ffi::c_void = $before;

        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                // Seven pushes lay out the arguments and align the stack.
                "push qword ptr [rsp + 8]",
                ".cfi_adjust_cfa_offset 8",
                ".irp register, r9, r8, rcx, rdx, rsi, rdi",
                "push \\register",
                ".cfi_adjust_cfa_offset 8",
                ".endr",
                "mov rdi, rsp",
                "call {before}",
                ".irp register, rdi, rsi, rdx, rcx, r8, r9, r11",
                "pop \\register",
                ".cfi_adjust_cfa_offset -8",
                ".endr",
                "jmp rax",
                ".cfi_endproc",
                before = sym $before,
            )
        }
    };
}

pub(crate) use {at_load, detour, hook};
