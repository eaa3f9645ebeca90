//! `umlx5 run`: start a program with the software card under it.
//!
//! This process becomes the program, so its exit status, signals and terminal need no relaying.

use std::convert::Infallible;
use std::env;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use umlx5_fabric::{FABRIC_VAR, TRACER_VAR};
use umlx5_soft::PROFILE_VAR;

use crate::device_options::{DeviceOptions, inherited_fabric};
use crate::failure::Failure;
use crate::{environment, library, os};

/// Run a command so that it and all its children see the RDMA device mlx5_0
#[derive(clap::Args)]
#[command(
    after_help = "The exit status is the command's own, or 127 if it was not found, 126 if it \
                        could not be started, and 125 if umlx5 failed."
)]
pub(crate) struct Run {
    #[command(flatten)]
    device: DeviceOptions,

    /// The key cache's starting limits: small, linux or empty [default: $UMLX5_CACHE_PROFILE, or
    /// else small]
    #[arg(long, value_name = "NAME")]
    cache_profile: Option<String>,

    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    pub(crate) fn execute(self) -> Result<Infallible, Failure> {
        let variables = self.prepare()?;
        let error = os::exec(&self.command, environment::inherited_with(variables));
        Err(Failure::exec(&self.command[0], &error))
    }

    /// Sets up what the program will look for, and returns the variables that lead it there.
    fn prepare(&self) -> Result<Vec<(&'static str, OsString)>> {
        // A wrong name is refused here, and not when the program opens the device.
        match &self.cache_profile {
            Some(name) => umlx5_soft::profile_named(name)?,
            None => umlx5_soft::profile_from_environment().context(PROFILE_VAR)?,
        };
        let fabric = self.device.open_fabric()?;
        umlx5_uverbs::sysfs::publish(&fabric).with_context(|| {
            format!("cannot write the device's files in {}", fabric.path().display())
        })?;
        let library = library::install()?;
        let inherited = |name| env::var_os(name).unwrap_or_default();
        let mut variables = vec![
            (FABRIC_VAR, fabric.path().into()),
            (TRACER_VAR, tracer(fabric.path())?),
            ("LD_PRELOAD", environment::ld_preload(&library, &inherited("LD_PRELOAD"))),
            ("ASAN_OPTIONS", environment::asan_options(&inherited("ASAN_OPTIONS"))),
        ];
        variables.extend(self.cache_profile.iter().map(|name| (PROFILE_VAR, name.into())));
        Ok(variables)
    }
}

/// The outermost `umlx5 run` on this fabric. One on another fabric must gain no access.
fn tracer(fabric: &Path) -> Result<OsString> {
    let same_fabric = inherited_fabric().is_some_and(|inherited| inherited == fabric);
    match env::var_os(TRACER_VAR) {
        Some(token) if same_fabric && !token.is_empty() => Ok(token),
        _ => Ok(umlx5_fabric::tracer_token().context("cannot identify this process")?.into()),
    }
}
