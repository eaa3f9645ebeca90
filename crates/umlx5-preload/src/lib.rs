//! The libc hooks that put umlx5 under a stock program.
//!
//! `umlx5 run` names this library in `LD_PRELOAD`. It shows the program the fabric's sysfs tree and
//! device file, hands verbs commands to [`umlx5_uverbs`], and says when memory is about to go away.
//!
//! It is a guest in someone else's process. Until the first verbs command it starts no thread
//! and patches nothing, and with no fabric in the environment it only forwards.
//! It never writes to standard output, and a panic aborts instead of unwinding into C.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux", target_env = "gnu")))]
compile_error!("the hooks are written for x86-64 Linux with glibc");

mod allocator;
mod descriptors;
mod device;
mod exit;
mod fabric_dir;
mod fork;
mod interpose;
mod loader;
mod lock;
mod management;
mod memory;
mod paths;
mod rdma_cm;
#[cfg(not(test))]
mod thread_storage;

/// The base page size, which is fixed on x86-64.
const PAGE_SIZE: usize = 4096;
