//! `umlx5 cache`: the key caches of running programs, shown and tuned.

use std::io::{self, Write};

use anyhow::{Result, anyhow, ensure};
use clap::ArgGroup;
use serde::Serialize;
use umlx5_fabric::{Fabric, Peer};
use umlx5_soft::control::{self, Bucket, CacheReport, Change, ControlError};

use crate::failure::printable;
use crate::targets::{self, Selection, Target};

/// Show the key cache of each running process, or tune it
#[derive(clap::Args)]
pub(crate) struct Cache {
    /// Print a JSON array, with an object for each open device
    #[arg(long, global = true)]
    json: bool,

    #[command(flatten)]
    selection: Selection,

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

#[derive(Serialize)]
struct Listing {
    pid: u32,
    fabric: String,
    #[serde(flatten)]
    report: CacheReport,
}

impl Cache {
    pub(crate) fn execute(self) -> Result<()> {
        let targets = self.selection.targets()?;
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

fn ask_all(
    targets: &[Target],
    ask: impl Fn(&Fabric, &Peer) -> Result<CacheReport, ControlError>,
) -> (Vec<Listing>, Result<()>) {
    targets::ask_all(targets, |fabric, peer| {
        let (pid, report) = (peer.pid(), ask(fabric, peer)?);
        Ok(Listing { pid, fabric: fabric.path().display().to_string(), report })
    })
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
