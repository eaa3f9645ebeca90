//! `umlx5 run`: start a program with the software card under it.
//!
//! This process becomes the program, so its exit status, signals and terminal need no relaying.
//! Only where a [`Verdict`] is wanted afterwards does it stay, as the program's parent.

use std::convert::Infallible;
use std::ffi::OsString;

use anyhow::Context;

use crate::failure::Failure;
use crate::launch::Launch;
use crate::verdict::Verdict;
use crate::{environment, os, supervisor};

/// Run a command so that it and all its children see the RDMA device mlx5_0
#[derive(clap::Args)]
#[command(
    after_help = "The exit status is the command's own, or 127 if it was not found, 126 if it \
                        could not be started, and 125 if umlx5 failed. A command that succeeds gets 123 if \
                        --strict fails it, and 122 if --require-traffic does."
)]
pub(crate) struct Run {
    #[command(flatten)]
    launch: Launch,

    #[command(flatten)]
    verdict: Verdict,

    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

impl Run {
    pub(crate) fn execute(mut self) -> Result<Infallible, Failure> {
        self.launch.reporting.leaks |= self.verdict.strict;
        let (fabric, mut variables) = self
            .launch
            .prepare(|| umlx5_fabric::tracer_token().context("cannot identify this process"))?;
        if let Some(trial) = self.verdict.begin(&fabric)? {
            variables.push(trial.variable());
            match supervisor::split().context("cannot start the command")? {
                Some(child) => {
                    let status = child.wait().context("cannot wait for the command")?;
                    supervisor::end_as(status, trial.conclude()?);
                }
                // The parent removes its file.
                None => std::mem::forget(trial),
            }
        }
        let error = os::exec(&self.command, environment::inherited_with(variables));
        Err(Failure::exec(&self.command[0], &error))
    }
}
