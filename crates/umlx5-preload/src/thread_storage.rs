//! Thread-local variables that never call `malloc`.
//!
//! A shared library finds its own through `__tls_get_addr`, and after a `dlopen` or `dlclose` glibc's
//! may allocate or free. Under the card's lock that would deadlock, as [`crate::allocator`] explains.
//! A preloaded library's variables lie at a fixed distance from the thread pointer, so this library
//! has a private definition that only adds.
#![allow(unsafe_code)]

std::arch::global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    "umlx5_tls_anchor: .zero 1",
    ".popsection",
    ".pushsection .text.__tls_get_addr, \"ax\", @progbits",
    ".globl __tls_get_addr",
    ".hidden __tls_get_addr",
    ".type __tls_get_addr, @function",
    // The argument points to a module's number, always ours, and an offset among its variables.
    "__tls_get_addr:",
    "movq %fs:0, %rax",
    "addq umlx5_tls_anchor@gottpoff(%rip), %rax",
    "leaq umlx5_tls_anchor@dtpoff(%rax), %rcx",
    "subq %rax, %rcx",
    "subq %rcx, %rax",
    "addq 8(%rdi), %rax",
    "ret",
    ".popsection",
    options(att_syntax),
);
