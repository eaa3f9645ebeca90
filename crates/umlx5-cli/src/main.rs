//! The `umlx5` command.
//!
//! Each subcommand has a module of its own. Whatever goes wrong, the user gets one line that starts
//! with `umlx5:` and names the cause.

// The entry point is `os::main`.
#![cfg_attr(not(test), no_main)]

mod cache;
mod cards;
mod device_options;
mod doctor;
mod environment;
mod failure;
mod fault;
mod launch;
mod library;
mod os;
mod reference;
mod reporting;
mod run;
mod selftest;
mod shell;
mod srp;
mod status;
mod supervisor;
mod targets;
mod verdict;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

use crate::failure::Failure;

/// The mlx5 RDMA driver in user space, with a software ConnectX to run it on
#[derive(Parser)]
#[command(name = "umlx5", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Run),
    Env(shell::Env),
    Status(status::Status),
    Doctor(doctor::Doctor),
    Cache(cache::Cache),
    Fault(fault::Fault),
    #[command(subcommand)]
    Srp(srp::Srp),
    Selftest(selftest::Selftest),
    /// List the card models, and the capabilities that `run --cap` can override
    Cards,
    Completions(reference::Completions),
    Manual(reference::Manual),
}

fn dispatch() -> Result<(), Failure> {
    let cli = Cli::try_parse().map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
        | ErrorKind::DisplayVersion => error.exit(),
        _ => Failure::usage(&error),
    })?;
    match cli.command {
        Command::Run(run) => match run.execute()? {},
        Command::Env(env) => Ok(env.execute()?),
        Command::Status(status) => Ok(status.execute()?),
        Command::Doctor(doctor) => Ok(doctor.execute()?),
        Command::Cache(cache) => Ok(cache.execute()?),
        Command::Srp(srp) => Ok(srp.execute()?),
        Command::Fault(fault) => Ok(fault.execute()?),
        Command::Selftest(selftest) => Ok(selftest.execute()?),
        Command::Cards => Ok(cards::list()?),
        Command::Completions(completions) => Ok(completions.execute()?),
        Command::Manual(manual) => Ok(manual.execute()?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The words from `umlx5` up to the shell's next operator.
    fn invocation(line: &str) -> Vec<String> {
        let words = shlex::split(line).unwrap_or_else(|| panic!("bad quoting: {line}"));
        let words = words.into_iter().skip_while(|word| word != "umlx5");
        words.take_while(|word| !word.starts_with(['|', '&', '>', '<'])).collect()
    }

    /// It includes those that `tests/stock/manual.rs` cannot run.
    #[test]
    fn every_command_line_in_the_manual_parses() -> anyhow::Result<()> {
        let mut parsed = 0;
        for block in xtask::manual::blocks()? {
            // To Cargo, `umlx5` is a package.
            for line in block.commands().iter().filter(|line| !line.starts_with("cargo ")) {
                let words = invocation(line);
                if !words.is_empty() {
                    let error = Cli::try_parse_from(words).err();
                    assert!(error.is_none(), "{}: {line}\n{}", block.place(), error.unwrap());
                    parsed += 1;
                }
            }
        }
        assert!(parsed > 30, "only {parsed} were found");
        Ok(())
    }
}
