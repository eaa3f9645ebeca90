//! The options that choose a device, shared by every subcommand that uses one.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use umlx5_fabric::{FABRIC_VAR, Fabric, Settings};
use umlx5_nic::model::Choice;

use crate::failure::one_line;

#[derive(clap::Args)]
pub(crate) struct DeviceOptions {
    /// Join the fabric kept in DIR, creating it if need be. Programs on one fabric reach each other
    /// [default: $UMLX5_FABRIC, or else this user's own fabric for the card]
    #[arg(long, value_name = "DIR")]
    fabric: Option<PathBuf>,

    /// The card model, as `umlx5 cards` lists them [default: that of $UMLX5_FABRIC, or else
    /// connectx-7]
    #[arg(long, value_name = "NAME")]
    card: Option<String>,

    /// Override a capability or limit of the card. May be repeated
    #[arg(long = "cap", value_name = "NAME=VALUE")]
    capabilities: Vec<String>,

    /// How many cards there are, from 1 to 8, named mlx5_0 and on [default: as many as
    /// $UMLX5_FABRIC has, or else 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    devices: Option<String>,
}

impl DeviceOptions {
    pub(crate) fn open_fabric(&self) -> Result<Fabric> {
        let directory = self.fabric.clone().or_else(inherited_fabric);
        Fabric::open(directory.as_deref(), &self.settings()?).map_err(one_line)
    }

    fn settings(&self) -> Result<Settings> {
        if self.fabric.is_none()
            && self.card.is_none()
            && self.capabilities.is_empty()
            && self.devices.is_none()
            && let Some(Ok(inherited)) = inherited_fabric().as_deref().map(Fabric::join)
        {
            return Ok(inherited.settings().clone());
        }
        let mut choice = self.card.as_deref().map_or(Ok(Choice::default()), Choice::model)?;
        for text in &self.capabilities {
            let (name, value) = text.split_once('=').with_context(|| {
                format!("--cap takes NAME=VALUE, not {text:?}; `umlx5 cards` lists the names")
            })?;
            choice.set(name, value)?;
        }
        self.devices.iter().try_for_each(|count| choice.set_devices(count))?;
        Ok(choice.settings())
    }
}

/// The fabric of the `umlx5 run` that this one runs under.
pub(crate) fn inherited_fabric() -> Option<PathBuf> {
    env::var_os(FABRIC_VAR).filter(|directory| !directory.is_empty()).map(PathBuf::from)
}
