//! `umlx5 srp serve`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use umlx5_srp::{Disk, IpNet, TargetOptions};

use super::{stop_signals, values};
use crate::device_options::DeviceOptions;
use crate::failure::{one_line, printable};

/// Serve files or block devices as SCSI disks, until interrupted
#[derive(clap::Args)]
pub(crate) struct Serve {
    /// The disks, which become LUN 0, 1 and so on
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,

    /// Where to take logins. Port 0 picks a free one
    #[arg(long, value_name = "ADDR:PORT", value_parser = values::socket_address)]
    listen: SocketAddr,

    /// Refuse every change to the disks
    #[arg(long)]
    read_only: bool,

    /// Admit initiators at these addresses, besides those on this fabric and at loopback. May be
    /// repeated
    #[arg(long, value_name = "ADDR[/PREFIX]", value_parser = values::network, value_delimiter = ',')]
    allow: Vec<IpNet>,

    #[command(flatten)]
    device: DeviceOptions,
}

impl Serve {
    pub(super) fn execute(self) -> Result<()> {
        let open = if self.read_only { Disk::open_read_only } else { Disk::open };
        let disks = self.files.iter().map(open).collect::<Result<_, _>>()?;
        let (device, mut signals) = (self.device.open_device()?, stop_signals()?);
        let options = TargetOptions::new().allow(self.allow);
        let target = options.serve(&device, self.listen, disks).map_err(one_line);
        let target = target.with_context(|| format!("cannot serve at {}", self.listen))?;

        let mut out = io::stdout();
        for (disk, file) in target.disks().iter().zip(&self.files) {
            writeln!(
                out,
                "{}: {}",
                values::describe(disk.info()),
                printable(&file.to_string_lossy())
            )?;
        }
        writeln!(out, "add_target: {}", target.add_target_line(target.address()))?;
        signals.forever().next();
        target.stop().context("cannot flush the disks")
    }
}
