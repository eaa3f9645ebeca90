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
    }
}
