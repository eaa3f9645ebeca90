//! `umlx5 run`: start a program with the software card under it.
//!
//! This process becomes the program, so its exit status, signals and terminal need no relaying.

use std::convert::Infallible;
use std::ffi::OsString;

use anyhow::Context;

use crate::failure::Failure;
use crate::launch::Launch;
use crate::{environment, os};

/// Run a command so that it and all its children see the RDMA device mlx5_0
#[derive(clap::Args)]
#[command(
    after_help = "The exit status is the command's own, or 127 if it was not found, 126 if it \
                        could not be started, and 125 if umlx5 failed."
)]
pub(crate) struct Run {
    #[command(flatten)]
    launch: Launch,

    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    pub(crate) fn execute(self) -> Result<Infallible, Failure> {
        let variables = self
            .launch
            .prepare(|| umlx5_fabric::tracer_token().context("cannot identify this process"))?;
        let error = os::exec(&self.command, environment::inherited_with(variables));
        Err(Failure::exec(&self.command[0], &error))
    }
}
