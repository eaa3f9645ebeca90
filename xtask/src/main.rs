//! `cargo xtask`: the demo, the tests, the benchmark and the packages, each installing what it lacks.

mod bench;
mod conformance;
mod devx;
mod fuzz;
mod interop;
mod perftest;
mod setup;
mod soak;
mod umlx5;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xtask::{RDMA_CORE_VAR, job};

use crate::umlx5::Umlx5;

/// Tasks for working on umlx5. Each installs the Debian or Ubuntu packages that it lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run a perftest pair under umlx5 and show the result
    Demo,
    /// Run every test
    Test {
        /// Arguments for `cargo test`, such as a test's name
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the Rust API's tests on its back end for real cards, under umlx5. `test` includes this
    Devx,
    /// Run the test suite of rdma-core under umlx5, and compare with the expected results
    Conformance(conformance::Options),
    /// Test against Soft-RoCE and SRP of a stock Linux kernel, in an emulated guest. It needs root
    Interop,
    /// Fuzz the decoders
    Fuzz(fuzz::Options),
    /// Check traffic between 16 processes while they are killed, stopped and given faults
    Soak(soak::Options),
    /// Measure umlx5 beside its peers
    Bench(bench::Options),
    /// Make a .deb and a tarball in target/package
    Package,
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Demo => demo(),
        Task::Test { arguments } => test(&arguments),
        Task::Devx => devx::test_rust_api(),
        Task::Conformance(options) => conformance::run(&options),
        Task::Interop => interop::run(),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Soak(options) => soak::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Package => package(),
    };
    if let Err(error) = &result {
        eprintln!("xtask: {error:#}");
    }
    ExitCode::from(u8::from(result.is_err()))
}

fn demo() -> Result<()> {
    const LENGTH: u32 = 1 << 20;
    const ITERATIONS: u32 = 10_000;
    setup::install_packages(setup::TO_RUN)?;
    let umlx5 = Umlx5::build()?;
    let arguments = perftest::arguments("ib_write_bw", LENGTH, ITERATIONS);
    let line = format!("umlx5 run -- ib_write_bw {}", arguments.join(" "));
    println!("server: {line}\nclient: {line} 127.0.0.1");

    let side = || {
        let mut command = umlx5.command("ib_write_bw");
        command.args(&arguments);
        command
    };
    let [_, client] = job::run_pair(side(), side())?;
    print!("{}", client.stdout);
    let seconds = perftest::seconds_each("ib_write_bw", &client.stdout)?;
    let rate = f64::from(LENGTH) / seconds / 1e9;
    println!("RDMA writes between two processes moved {rate:.1} GB/s, with no card.");
    Ok(())
}

fn package() -> Result<()> {
    setup::install_packages(&["binutils"])?;
    let (umlx5, folder) = (Umlx5::build()?, setup::target_folder().join("package"));
    // The tarball comes first, for systems that have no dpkg.
    for make in [xtask::package::tarball, xtask::package::deb] {
        println!("{}", make(umlx5.executable(), &folder)?.display());
    }
    Ok(())
}

fn test(arguments: &[String]) -> Result<()> {
    let headers = setup::missing_kernel_headers();
    setup::install_packages(
        &[
            setup::TO_RUN,
            setup::TO_COMPILE,
            setup::TO_TEST,
            setup::TO_USE_DISKS,
            headers.as_slice(),
        ]
        .concat(),
    )?;
    let mut cargo = setup::cargo();
    cargo.args(["test", "--workspace", "--no-fail-fast"]).args(arguments);
    if std::env::var_os(RDMA_CORE_VAR).is_none() {
        match setup::conda_prefix()? {
            Some(prefix) => _ = cargo.env(RDMA_CORE_VAR, prefix),
            None => eprintln!(
                "xtask: no micromamba, so the tests on rdma-core 65 and UCX 1.22 are left out"
            ),
        }
    }
    setup::run_visibly(&mut cargo)?;
    if arguments.is_empty() { devx::test_rust_api() } else { Ok(()) }
}
