//! What `umlx5 run` says of a command once it has ended.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;

use anyhow::{Context, Result};
use tempfile::{NamedTempFile, TempPath};
use umlx5_fabric::{Counts, Fabric};
use umlx5_soft::{TALLY_VAR, Tally};

use crate::failure::say;
use crate::status::{counts_of, traffic_since};

const HIDDEN_BUG: i32 = 123;
const NO_TRAFFIC: i32 = 122;

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Verdict {
    /// Fail if a bug is found that a real card would hide. It also reports leaks
    #[arg(long)]
    pub(crate) strict: bool,

    /// Afterwards, say what crossed the cards
    #[arg(long)]
    summary: bool,

    /// Fail if nothing crossed a card, as when middleware falls back to TCP
    #[arg(long)]
    require_traffic: bool,
}

/// A run that is being watched.
pub(crate) struct Trial {
    wanted: Verdict,
    fabric: Fabric,
    before: Vec<Counts>,
    /// It lies in the fabric, which every process of the run can reach.
    tally: TempPath,
}

impl Verdict {
    /// Starts watching, if anything is to be said.
    pub(crate) fn begin(self, fabric: &Fabric) -> Result<Option<Trial>> {
        if !(self.strict || self.summary || self.require_traffic) {
            return Ok(None);
        }
        // Its first page is written now, so that a fabric that fills up later loses no count.
        let tally = NamedTempFile::with_prefix_in("tally-", fabric.path())
            .and_then(|mut tally| tally.write_all(b"\n").map(|()| tally.into_temp_path()))
            .with_context(|| format!("cannot write in {}", fabric.path().display()))?;
        Ok(Some(Trial { wanted: self, fabric: fabric.clone(), before: counts_of(fabric)?, tally }))
    }
}

impl Trial {
    pub(crate) fn variable(&self) -> (&'static str, OsString) {
        (TALLY_VAR, self.tally.as_os_str().into())
    }

    /// Says what was asked for, and returns the exit status of a command that succeeded.
    pub(crate) fn conclude(self) -> Result<i32> {
        let tally = fs::read(&self.tally).context("cannot read the tally of the run")?;
        if let Some(outer) = std::env::var_os(TALLY_VAR) {
            // The run that this one is under may have ended.
            let _ = File::options()
                .append(true)
                .open(outer)
                .and_then(|mut file| file.write_all(&tally));
        }
        let count = |kind: Tally| tally.iter().filter(|&&byte| byte == kind as u8).count();
        let [opened, errors, bugs] = [Tally::Opened, Tally::Error, Tally::Bug].map(count);
        let after = counts_of(&self.fabric)?;
        let crossed: Vec<_> =
            after.iter().zip(&self.before).map(|(now, then)| traffic_since(now, then)).collect();

        if self.wanted.summary {
            for (card, counts) in crossed.iter().enumerate() {
                let Counts { sent_packets, sent_bytes, received_packets, received_bytes, .. } =
                    counts;
                say(&format!(
                    "summary: mlx5_{card} sent {sent_bytes} bytes in {sent_packets} packets, and \
                     received {received_bytes} bytes in {received_packets}"
                ));
            }
            say(&format!(
                "summary: devices opened: {opened}, errors: {errors}, hidden bugs: {bugs}"
            ));
        }
        let is_idle =
            crossed.iter().all(|counts| counts.sent_packets == 0 && counts.received_packets == 0);
        let mut status = 0;
        if self.wanted.require_traffic && (opened == 0 || is_idle) {
            let why = if opened == 0 {
                "no process opened the device"
            } else {
                "nothing crossed the card"
            };
            say(&format!(
                "--require-traffic: {why}; the command may have used TCP or shared memory"
            ));
            status = NO_TRAFFIC;
        }
        if self.wanted.strict && bugs != 0 {
            say(&format!("--strict: bugs that a real card would hide: {bugs}"));
            status = HIDDEN_BUG;
        }
        Ok(status)
    }
}
