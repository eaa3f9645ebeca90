//! Looking at a running device, tuning its key cache and setting its faults: what debugfs is to Linux's driver.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use umlx5_driver::Device;
use umlx5_driver::cache::{BucketReport, Tuning};
use umlx5_fabric::{Fabric, Peer};

use crate::status::{self, Status};
use crate::{SoftDevice, faults};

/// How long a process may take to notice a question before it counts as stopped.
const PATIENCE: Duration = Duration::from_secs(1);

/// A change to one bucket.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Change {
    /// Which bucket.
    pub order: u8,
    /// The keys that it should own.
    pub size: Option<usize>,
    /// Its new limit.
    pub limit: Option<usize>,
    /// Count its misses from zero.
    pub reset_misses: bool,
}

#[derive(Serialize, Deserialize)]
enum Question {
    Report,
    /// Says whether the change would be refused, and changes nothing.
    Check(Change),
    Apply(Change),
    /// Sets the faults of a plan.
    Inject(String),
    /// With the objects after the first so many of each kind.
    Status(usize),
}

/// The cache of one open device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CacheReport {
    /// The name of the program that has it open.
    pub program: String,
    /// The 4 KiB pages that its regions pin.
    pub registered_pages: usize,
    /// The firmware commands that its driver has issued.
    pub commands: u64,
    /// The keys that were made for regions because the cache could supply none.
    pub fresh_keys: u64,
    /// Those that were too large for the cache, and were loaded in chunks.
    pub chunked_keys: u64,
    /// Those that were made with their table in the command.
    pub command_keys: u64,
    /// Its buckets.
    pub buckets: Vec<Bucket>,
}

/// One bucket. See [`BucketReport`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "they are those of `BucketReport`")]
pub struct Bucket {
    /// `mtt` or `klm`, with `+atomic` where that right is fixed.
    pub kind: String,
    pub order: u8,
    pub size: usize,
    pub cur: usize,
    pub limit: usize,
    pub miss: u64,
}

impl From<BucketReport> for Bucket {
    fn from(BucketReport { kind, order, size, cur, limit, miss, .. }: BucketReport) -> Self {
        let kind =
            [if kind.indirect { "klm" } else { "mtt" }, if kind.atomic { "+atomic" } else { "" }]
                .concat();
        Self { kind, order, size, cur, limit, miss }
    }
}

/// Why a device gave no report.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum ControlError {
    #[error(transparent)]
    Fabric(#[from] umlx5_fabric::Error),
    #[error("it does not answer; it may be stopped")]
    Silent,
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Garbled(#[from] serde_json::Error),
}

/// Asks `peer` for its cache.
pub fn report(fabric: &Fabric, peer: &Peer) -> Result<CacheReport, ControlError> {
    ask(fabric, peer, &Question::Report)
}

/// Asks whether `peer` would accept `change`, and returns its cache as it still is.
pub fn check(fabric: &Fabric, peer: &Peer, change: Change) -> Result<CacheReport, ControlError> {
    ask(fabric, peer, &Question::Check(change))
}

/// Has `peer` make `change`, and returns its cache afterwards.
pub fn apply(fabric: &Fabric, peer: &Peer, change: Change) -> Result<CacheReport, ControlError> {
    ask(fabric, peer, &Question::Apply(change))
}

/// Has `peer` set the faults that `plan` names.
pub fn inject(fabric: &Fabric, peer: &Peer, plan: &str) -> Result<(), ControlError> {
    ask(fabric, peer, &Question::Inject(plan.to_owned()))
}

/// Asks `peer` what it holds, listing at `most` so many objects of each kind.
pub fn status(fabric: &Fabric, peer: &Peer, most: usize) -> Result<Status, ControlError> {
    let mut all: Status = ask(fabric, peer, &Question::Status(0))?;
    let count = all.queue_pair_count.max(all.region_count).min(most);
    for skip in (status::PAGE..count).step_by(status::PAGE) {
        let more: Status = ask(fabric, peer, &Question::Status(skip))?;
        all.queue_pairs.extend(more.queue_pairs);
        all.regions.extend(more.regions);
    }
    all.queue_pairs.truncate(most);
    all.regions.truncate(most);
    Ok(all)
}

fn ask<T: DeserializeOwned>(
    fabric: &Fabric,
    peer: &Peer,
    question: &Question,
) -> Result<T, ControlError> {
    let answer =
        fabric.ask(peer, &serde_json::to_vec(question)?, PATIENCE)?.ok_or(ControlError::Silent)?;
    serde_json::from_slice::<Result<T, String>>(&answer)?.map_err(ControlError::Refused)
}

pub(crate) fn answer(
    question: &[u8],
    open: Option<SoftDevice>,
    serves_connections: bool,
) -> Vec<u8> {
    let answer = || -> Result<serde_json::Value, Box<dyn std::error::Error>> {
        let open @ SoftDevice { device, card } = &open.ok_or("its device is closing")?;
        let tuning =
            |Change { size, limit, reset_misses, .. }| Tuning { size, limit, reset_misses };
        match serde_json::from_slice(question)? {
            Question::Report => {}
            Question::Check(change) => device.cache().check(change.order, tuning(change))?,
            Question::Apply(change) => device.cache().tune(change.order, tuning(change))?,
            Question::Status(skip) => {
                return Ok(serde_json::to_value(Status::of(open, skip, serves_connections))?);
            }
            Question::Inject(plan) => {
                crate::inject(device, card, &faults::applicable(plan.parse()?, serves_connections));
                return Ok(().into());
            }
        }
        Ok(serde_json::to_value(CacheReport::of(device))?)
    };
    serde_json::to_vec(&answer().map_err(|error| error.to_string())).unwrap_or_default()
}

/// The name of this process, as `ps` shows it.
pub(crate) fn program() -> String {
    let name = std::fs::read("/proc/self/comm").unwrap_or_default();
    String::from_utf8_lossy(&name).trim_end().to_owned()
}

impl CacheReport {
    pub(crate) fn of(device: &Device) -> Self {
        let uncached = device.uncached();
        Self {
            program: program(),
            registered_pages: device.registered_pages(),
            commands: device.commands(),
            fresh_keys: uncached.fresh,
            chunked_keys: uncached.chunked,
            command_keys: uncached.command,
            buckets: device.cache().report().into_iter().map(Bucket::from).collect(),
        }
    }
}
