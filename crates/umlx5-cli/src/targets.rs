//! The open devices that a subcommand is to look at or change.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use umlx5_fabric::{Fabric, Peer};
use umlx5_soft::control::ControlError;

use crate::device_options::inherited_fabric;
use crate::failure::one_line;

#[derive(clap::Args)]
pub(crate) struct Selection {
    /// Look on the fabric kept in DIR [default: $UMLX5_FABRIC, or else all this user's own fabrics]
    #[arg(long, value_name = "DIR", global = true)]
    fabric: Option<PathBuf>,

    /// Only this process, as its own PID namespace numbers it
    #[arg(long, global = true)]
    pid: Option<u32>,
}

/// An open device. A process may have several.
pub(crate) struct Target {
    pub(crate) fabric: Fabric,
    pub(crate) peer: Peer,
}

impl Selection {
    pub(crate) fn names_a_fabric(&self) -> bool {
        self.fabric.is_some() || inherited_fabric().is_some()
    }

    pub(crate) fn fabrics(&self) -> Result<Vec<Fabric>> {
        let named = |directory: &Path| Fabric::join(directory).map(|fabric| vec![fabric]);
        let directory = self.fabric.clone().or_else(inherited_fabric);
        directory.as_deref().map_or_else(Fabric::defaults, named).map_err(one_line)
    }

    pub(crate) fn targets(&self) -> Result<Vec<Target>> {
        let mut targets = Vec::new();
        for fabric in self.fabrics()? {
            let peers = fabric.peers().map_err(one_line)?.into_iter();
            targets.extend(peers.map(|peer| Target { fabric: fabric.clone(), peer }));
        }
        if let Some(pid) = self.pid {
            targets.retain(|target| target.peer.pid() == pid);
            ensure!(!targets.is_empty(), "process {pid} does not have the device open");
        }
        targets.sort_by_key(|target| (target.peer.pid(), target.peer.id()));
        Ok(targets)
    }
}

/// Returns the answers, and an error that names each process that gave none but still runs.
pub(crate) fn ask_all<T>(
    targets: &[Target],
    ask: impl Fn(&Fabric, &Peer) -> Result<T, ControlError>,
) -> (Vec<T>, Result<()>) {
    let (mut answers, mut failures) = (Vec::new(), Vec::new());
    for Target { fabric, peer } in targets {
        match ask(fabric, peer) {
            Ok(answer) => answers.push(answer),
            Err(_) if peer.is_gone(fabric) => {}
            Err(error) => failures.push(format!("process {}: {error}", peer.pid())),
        }
    }
    (answers, if failures.is_empty() { Ok(()) } else { Err(anyhow!(failures.join("; "))) })
}
