//! The options that choose a device, shared by every subcommand that uses one.

use std::env;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use umlx5_fabric::{FABRIC_VAR, Fabric, Settings};

#[derive(clap::Args)]
pub(crate) struct DeviceOptions {
    /// Join the fabric kept in DIR, creating it if need be. Programs on one fabric reach each other
    /// [default: $UMLX5_FABRIC, or else this user's own fabric]
    #[arg(long, value_name = "DIR")]
    fabric: Option<PathBuf>,
}

impl DeviceOptions {
    pub(crate) fn open_fabric(&self) -> Result<Fabric> {
        let directory = self.fabric.clone().or_else(inherited_fabric);
        // The error's own line names its cause, which a chain of sources would repeat.
        Fabric::open(directory.as_deref(), &Settings::default()).map_err(|error| anyhow!("{error}"))
    }
}

/// The fabric of the `umlx5 run` that this one runs under.
pub(crate) fn inherited_fabric() -> Option<PathBuf> {
    env::var_os(FABRIC_VAR).filter(|directory| !directory.is_empty()).map(PathBuf::from)
}
