//! `umlx5 status`: who has the device open, with what, and how much is moving.

use std::fmt::Write as _;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::Result;
use bytesize::ByteSize;
use serde::Serialize;
use umlx5_fabric::{Counts, Fabric};
use umlx5_nic::model::Choice;
use umlx5_soft::control;
use umlx5_soft::status::{self, QueuePair, Region};

use crate::failure::{one_line, printable};
use crate::targets::{Selection, Target};

const INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// List the processes that have the device open, their queue pairs and regions, and the counters
#[derive(clap::Args)]
pub(crate) struct Status {
    /// Print a JSON array, with an object for each fabric. With --watch, one on each line
    #[arg(long)]
    json: bool,

    /// Show throughput, errors and the key caches every second, until interrupted
    #[arg(long)]
    watch: bool,

    /// List at most N queue pairs and N regions for each process
    #[arg(long, value_name = "N", default_value_t = 100, allow_negative_numbers = true)]
    limit: usize,

    #[command(flatten)]
    selection: Selection,
}

#[derive(Serialize)]
struct Listing {
    fabric: String,
    cards: Vec<Card>,
    processes: Vec<Process>,
}

#[derive(Serialize)]
struct Card {
    name: String,
    #[serde(flatten, with = "CountsFields")]
    counts: Counts,
}

#[derive(Serialize)]
#[serde(remote = "Counts")]
struct CountsFields {
    sent_packets: u64,
    sent_bytes: u64,
    received_packets: u64,
    received_bytes: u64,
    dropped_packets: u64,
}

#[derive(Serialize)]
struct Process {
    pid: u32,
    device: String,
    /// Why the rest is missing.
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
    #[serde(flatten)]
    status: Option<status::Status>,
}

/// What has crossed each card of `fabric`.
pub(crate) fn counts_of(fabric: &Fabric) -> Result<Vec<Counts>> {
    let cards = Choice::from_settings(fabric.settings())?.devices();
    (0..cards).map(|card| fabric.counts(card).map_err(one_line)).collect()
}

pub(crate) fn traffic_since(now: &Counts, then: &Counts) -> Counts {
    Counts {
        sent_packets: now.sent_packets.saturating_sub(then.sent_packets),
        sent_bytes: now.sent_bytes.saturating_sub(then.sent_bytes),
        received_packets: now.received_packets.saturating_sub(then.received_packets),
        received_bytes: now.received_bytes.saturating_sub(then.received_bytes),
        dropped_packets: now.dropped_packets.saturating_sub(then.dropped_packets),
    }
}

impl Status {
    pub(crate) fn execute(self) -> Result<()> {
        let mut out = io::stdout().lock();
        let (mut last, mut since) = (self.look()?, Instant::now());
        if !self.watch {
            let text = match self.json {
                true => serde_json::to_string_pretty(&last)? + "\n",
                false => table(&last, None)?,
            };
            return Ok(out.write_all(text.as_bytes())?);
        }
        loop {
            std::thread::sleep(INTERVAL);
            let (listings, now) = (self.look()?, Instant::now());
            if self.json {
                writeln!(out, "{}", serde_json::to_string(&listings)?)?;
            } else {
                let parting = if out.is_terminal() { CLEAR_SCREEN } else { "\n" };
                write!(out, "{parting}{}", table(&listings, Some((&last, now - since)))?)?;
            }
            (last, since) = (listings, now);
        }
    }

    /// Of the user's own fabrics, those that nobody is on are left out.
    fn look(&self) -> Result<Vec<Listing>> {
        let (targets, mut listings) = (self.selection.targets()?, Vec::new());
        for fabric in self.selection.fabrics()? {
            let members = targets.iter().filter(|target| target.fabric.path() == fabric.path());
            let processes: Vec<_> = members.filter_map(|target| self.ask(target)).collect();
            if processes.is_empty() && !self.selection.names_a_fabric() {
                continue;
            }
            let cards = counts_of(&fabric)?.into_iter().zip(0..);
            let cards =
                cards.map(|(counts, card)| Card { name: card_name(card), counts }).collect();
            listings.push(Listing {
                fabric: fabric.path().display().to_string(),
                cards,
                processes,
            });
        }
        Ok(listings)
    }

    fn ask(&self, Target { fabric, peer }: &Target) -> Option<Process> {
        let answer = control::status(fabric, peer, if self.watch { 0 } else { self.limit });
        let problem = answer.as_ref().err().map(ToString::to_string);
        let (pid, device) = (peer.pid(), card_name(peer.device()));
        (!peer.is_gone(fabric)).then_some(Process { pid, device, problem, status: answer.ok() })
    }
}

fn card_name(card: u8) -> String {
    format!("{}{card}", umlx5_uverbs::sysfs::DEVICE_PREFIX)
}

/// With `earlier` listings and their age, it has rates in place of totals and objects.
fn table(listings: &[Listing], earlier: Option<(&[Listing], Duration)>) -> Result<String> {
    let mut text = String::new();
    for Listing { fabric, cards, processes } in listings {
        writeln!(text, "fabric {}", printable(fabric))?;
        for (number, Card { name, counts }) in cards.iter().enumerate() {
            let (moved, millis, per) = match earlier {
                None => (*counts, 1000, ""),
                Some((earlier, age)) => {
                    let same = earlier.iter().find(|listing| listing.fabric == *fabric);
                    let then = same.and_then(|listing| listing.cards.get(number));
                    (
                        traffic_since(counts, then.map_or(counts, |card| &card.counts)),
                        age.as_millis(),
                        "/s",
                    )
                }
            };
            let scaled =
                |count: u64| u64::try_from(u128::from(count) * 1000 / millis).unwrap_or(u64::MAX);
            let flow = |bytes, packets| {
                format!("{}{per} in {} packets{per}", ByteSize(scaled(bytes)), scaled(packets))
            };
            writeln!(
                text,
                "  {name}: sent {}, received {}, dropped {}{per}",
                flow(moved.sent_bytes, moved.sent_packets),
                flow(moved.received_bytes, moved.received_packets),
                scaled(moved.dropped_packets),
            )?;
        }
        for process in processes {
            process.print(&mut text, earlier.is_none())?;
        }
    }
    if listings.iter().all(|listing| listing.processes.is_empty()) {
        text += "No process has the device open.\n";
    }
    Ok(text)
}

impl Process {
    fn print(&self, text: &mut String, with_objects: bool) -> std::fmt::Result {
        let Self { pid, device, problem, .. } = self;
        let Some(status) = &self.status else {
            let problem = printable(problem.as_deref().unwrap_or_default());
            return writeln!(text, "  process {pid} on {device}: {problem}");
        };
        let status::Status { state, errors, queue_pair_count, region_count, cache, .. } = status;
        let (program, role) = (
            printable(&cache.program),
            if status.serves_connections { " for rdma_cm" } else { "" },
        );
        writeln!(
            text,
            "  process {pid} ({program}) on {device}{role}: {state}; queue pairs {queue_pair_count}, \
             regions {region_count}, errors {errors}"
        )?;
        if status.serves_connections {
            return Ok(());
        }
        let (keys, free, misses) = cache.buckets.iter().fold((0, 0, 0), |sum, bucket| {
            (sum.0 + bucket.size, sum.1 + bucket.cur, sum.2 + bucket.miss)
        });
        writeln!(
            text,
            "    key cache: {keys} keys, {free} free, {misses} misses; {} firmware commands",
            cache.commands
        )?;
        if !with_objects {
            return Ok(());
        }
        for QueuePair { number, transport, state, domain, peer } in &status.queue_pairs {
            let peer = peer.map(|peer| format!(", connected to {peer:#x}")).unwrap_or_default();
            writeln!(
                text,
                "    queue pair {number:#x}: {transport}, {state}, domain {domain:#x}{peer}"
            )?;
        }
        for Region { key, domain, address, length, rights, unmapped } in &status.regions {
            let rights = if rights.is_empty() { "LOCAL_READ".into() } else { rights.join(" | ") };
            let warning = if *unmapped { "; its memory was unmapped" } else { "" };
            writeln!(
                text,
                "    region {key:#x}: {length} bytes at {address:#x}, domain {domain:#x}, {rights}{warning}"
            )?;
        }
        match (queue_pair_count + region_count)
            .saturating_sub(status.queue_pairs.len() + status.regions.len())
        {
            0 => Ok(()),
            more => writeln!(text, "    and {more} more, which a higher --limit lists"),
        }
    }
}
