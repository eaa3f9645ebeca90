//! umlx5 as its users meet it: the built command, under the stock rdma-core and perftest.
//!
//! - `run` covers the command itself.
//! - `cards` and `cache` cover the choice of card, and the key cache of a running program.
//! - `devices` covers how stock tools find one card or several.
//! - `explanations`, `faults`, `status` and `verdicts` cover finding trouble and causing it, with the C
//!   programs that `trouble` builds.
//! - `guests` runs the programs in `programs/` under sanitizers, Valgrind and gdb.
//! - `manual` runs the commands that the README and `docs/` show.
//! - `middleware` runs UCX and Open MPI.
//! - `packages` packs this build, and uses what it unpacks.
//! - `programs` runs the distribution's RDMA programs.
//! - `roce` runs programs and cases on two fabrics that only UDP joins.
//! - `rust_api` connects the Rust API to one of them.
//! - `connections` covers librdmacm.
//! - `containers` runs two programs in namespaces of their own.
//! - `selftest` covers that command, and with it the back end for real cards.
//! - `srp` serves a disk, and has qemu, fio and libnbd use it.
//! - `cases` runs the C programs in `cases/`, one for each rule, built around `harness/`.
//!
//! A test's last name is its [`sandbox::Setting`]. `UMLX5_TEST_RDMA_CORE` gives the prefix of a
//! second rdma-core and UCX, and `UMLX5_TEST_SEED` varies the seeded cases.

/// Makes a module of tests that each call `$body` with a sandbox in one of the settings.
macro_rules! in_settings {
    ($name:ident, [$($setting:ident),+], $body:expr) => {
        mod $name {
            use super::*;
            $(in_settings!(@test $setting, $body);)+
        }
    };
    ($name:ident, all, $body:expr) => {
        in_settings!($name, [normal, one_core, no_process_vm, second_rdma_core], $body);
    };
    (@test $setting:ident, $body:expr) => {
        #[test]
        fn $setting() -> anyhow::Result<()> {
            let body: fn(&crate::sandbox::Sandbox) -> anyhow::Result<()> = $body;
            match crate::sandbox::Setting::$setting() {
                Some(setting) => body(&crate::sandbox::Sandbox::with(setting)?),
                None => Ok(()),
            }
        }
    };
}

mod cache;
mod cards;
mod cases;
mod connections;
mod containers;
mod devices;
mod explanations;
mod faults;
mod guests;
mod manual;
mod middleware;
mod packages;
mod programs;
mod roce;
mod run;
mod rust_api;
mod sandbox;
mod selftest;
mod srp;
mod status;
mod trouble;
mod verdicts;
