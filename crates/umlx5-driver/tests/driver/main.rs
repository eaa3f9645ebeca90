//! The driver on the software card. Every key is tried with a real transfer.
//!
//! `reuse`, `failure`, `sizes`, `cache` and `paging` hold the rules that Linux's driver, or a user of
//! it, once broke.

#![allow(unsafe_code)]
#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "memory here is made before its keys, and raw"
)]

mod cache;
mod failure;
mod kinds;
mod paging;
mod paths;
mod probe;
mod reuse;
mod rig;
mod sizes;
