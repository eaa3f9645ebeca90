//! `umlx5 selftest`, on the software card itself and through the stock libmlx5.

use std::process::Command;

use anyhow::{Result, ensure};
use xtask::job::{self, Job};

use crate::sandbox::Sandbox;

pub(crate) fn passes(mut command: Command, device: &str) -> Result<()> {
    let outcome = job::run(&mut command)?;
    let lines = |start| outcome.stdout.lines().filter(move |line| line.starts_with(start));
    ensure!(outcome.stdout.starts_with(device) && lines("ok ").count() == 9, "{outcome}");
    // A miss takes one firmware command, and a hit none.
    let is_timed = |line: &str| line.contains("µs, 1 cmd") && line.ends_with("µs, 0 cmd");
    ensure!(lines("4 KiB").any(is_timed), "{outcome}");
    Ok(())
}

#[test]
fn the_software_card_passes() -> Result<()> {
    passes(Sandbox::new()?.umlx5("selftest --device Software"), "Software, built in")
}

in_settings!(the_back_end_for_real_cards_passes, all, |sandbox| {
    passes(sandbox.shell("./umlx5 selftest"), "mlx5_0, through rdma-core")
});

#[test]
fn a_wrong_name_is_told_the_right_ones() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let outcome = Job::start(&mut sandbox.shell("./umlx5 selftest --device mlx5_9"))?.finish()?;
    let message = "umlx5: rdma-core has no mlx5 device \"mlx5_9\"; it has mlx5_0\n";
    ensure!(!outcome.status.success() && outcome.stderr == message, "{outcome}");
    Ok(())
}

#[test]
fn a_failed_check_fails_the_command() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let mut command = sandbox.umlx5("run --fabric fabric --cap atomic=0 -- ./umlx5 selftest");
    let outcome = Job::start(&mut command)?.finish()?;
    ensure!(outcome.stdout.contains("FAILED  atomic operations: "), "{outcome}");
    ensure!(!outcome.status.success() && outcome.stderr.contains("1 of 9 checks"), "{outcome}");
    Ok(())
}
