//! `umlx5 srp info`.

use std::io::{self, Write};

use anyhow::{Context, Result};

use super::{Remote, values};
use crate::failure::one_line;

/// List a target's disks
#[derive(clap::Args)]
pub(crate) struct Info {
    #[command(flatten)]
    remote: Remote,
}

impl Info {
    pub(super) fn execute(self) -> Result<()> {
        let (device, address) = (self.remote.device.open_device()?, self.remote.address);
        let disks = self.remote.options().list(&device, address).map_err(one_line);
        for disk in disks.with_context(|| format!("cannot list the disks at {address}"))? {
            writeln!(io::stdout(), "{}", values::describe(&disk))?;
        }
        Ok(())
    }
}
