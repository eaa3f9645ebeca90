//! `umlx5 cache`: the key caches of running programs, shown and tuned.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use clap::ArgGroup;
use serde::Serialize;
use umlx5_fabric::{Fabric, Peer};
use umlx5_soft::control::{self, Bucket, CacheReport, Change, ControlError};

use crate::device_options::inherited_fabric;
use crate::failure::{one_line, printable};

/// Show the key cache of each running process, or tune it
#[derive(clap::Args)]
pub(crate) struct Cache {
    /// Print a JSON array, with an object for each open device
    #[arg(long, global = true)]
    json: bool,

    /// Look on the fabric kept in DIR [default: $UMLX5_FABRIC, or else all this user's own fabrics]
    #[arg(long, value_name = "DIR", global = true)]
    fabric: Option<PathBuf>,

    /// Only this process, as its own PID namespace numbers it
    #[arg(long, global = true)]
    pid: Option<u32>,

    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Change one bucket in every process, unless any of them would refuse
    #[command(group = ArgGroup::new("change").required(true).multiple(true))]
    Set {
        /// The bucket: log2 of the table entries that its keys hold
        order: u8,
        /// Make or destroy free keys until the bucket owns N
        #[arg(long, value_name = "N", group = "change", allow_negative_numbers = true)]
        size: Option<usize>,
        /// Refill to 2N free keys when there are fewer than N
        #[arg(long, value_name = "N", group = "change", allow_negative_numbers = true)]
        limit: Option<usize>,
        /// Count misses from zero
        #[arg(long, group = "change")]
        reset_misses: bool,
    },
}

/// An open device. A process may have several.
struct Target {
    fabric: Fabric,
    peer: Peer,
}

#[derive(Serialize)]
struct Listing {
    pid: u32,
    fabric: String,
    #[serde(flatten)]
    report: CacheReport,
}

impl Cache {
    pub(crate) fn execute(self) -> Result<()> {
        let targets = self.targets()?;
        let (listings, outcome) = match self.action {
            None => ask_all(&targets, control::report),
            Some(Action::Set { order, size, limit, reset_misses }) => {
                set(&targets, Change { order, size, limit, reset_misses })?
            }
        };
        let mut out = io::stdout().lock();
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&listings)?)?;
        } else if targets.is_empty() {
            writeln!(out, "No process has the device open.")?;
        } else {
            listings.iter().try_for_each(|listing| listing.print(&mut out))?;
        }
        outcome
    }

    fn targets(&self) -> Result<Vec<Target>> {
        let named = |directory: &Path| Fabric::join(directory).map(|fabric| vec![fabric]);
        let directory = self.fabric.clone().or_else(inherited_fabric);
        let mut targets = Vec::new();
        for fabric in directory.as_deref().map_or_else(Fabric::defaults, named).map_err(one_line)? {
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

fn set(targets: &[Target], change: Change) -> Result<(Vec<Listing>, Result<()>)> {
    ensure!(!targets.is_empty(), "no process has the device open");
    let (_, checked) = ask_all(targets, |fabric, peer| control::check(fabric, peer, change));
    checked.map_err(|error| anyhow!("{error}; nothing was changed"))?;
    let (mut listings, outcome) =
        ask_all(targets, |fabric, peer| control::apply(fabric, peer, change));
    for listing in &mut listings {
        listing.report.buckets.retain(|bucket| bucket.order == change.order);
    }
    Ok((listings, outcome))
}

/// Returns the answers, and an error that names each process that gave none but still runs.
fn ask_all(
    targets: &[Target],
    ask: impl Fn(&Fabric, &Peer) -> Result<CacheReport, ControlError>,
) -> (Vec<Listing>, Result<()>) {
    let (mut listings, mut failures) = (Vec::new(), Vec::new());
    for Target { fabric, peer } in targets {
        let pid = peer.pid();
        match ask(fabric, peer) {
            Ok(report) => {
                listings.push(Listing { pid, fabric: fabric.path().display().to_string(), report });
            }
            Err(_) if peer.is_gone(fabric) => {}
            Err(error) => failures.push(format!("process {pid}: {error}")),
        }
    }
    (listings, if failures.is_empty() { Ok(()) } else { Err(anyhow!(failures.join("; "))) })
}

impl Listing {
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let CacheReport { program, registered_pages, commands, buckets, .. } = &self.report;
        let CacheReport { fresh_keys, chunked_keys, command_keys, .. } = &self.report;
        writeln!(
            out,
            "process {} ({}): {registered_pages} registered pages, {commands} firmware commands",
            self.pid,
            printable(program),
        )?;
        writeln!(
            out,
            "  keys not from the cache: {fresh_keys} fresh, {chunked_keys} loaded in chunks, \
             {command_keys} loaded by command"
        )?;
        writeln!(out, "  kind       order     size      cur    limit     miss")?;
        buckets.iter().try_for_each(|Bucket { kind, order, size, cur, limit, miss }| {
            writeln!(out, "  {kind:10} {order:5} {size:8} {cur:8} {limit:8} {miss:8}")
        })
    }
}
