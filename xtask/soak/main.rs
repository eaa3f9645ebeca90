//! The soak test: processes check all that they send each other, while they are killed, stopped and
//! given faults.
//!
//! `soak SECONDS [SEED]` makes the trouble, and starts itself as each worker. A seed repeats the
//! choices, though not how the processes interleave.

mod audit;
mod session;
mod trouble;
mod worker;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};

const WORKERS: u16 = 16;
/// Only a hang should ever reach this.
const PATIENCE: Duration = Duration::from_secs(90);

/// The folder through which the workers meet and report.
#[derive(Clone, Copy)]
struct Place<'a>(&'a Path);

impl Place<'_> {
    fn fabric(self) -> PathBuf {
        self.0.join("fabric")
    }

    /// A worker adds a line for each session that it began: `whole` or `cut`, and the bytes checked.
    fn journal(self, worker: u16) -> PathBuf {
        self.0.join(format!("journal-{worker}"))
    }

    /// Once this exists, the workers close their devices, look for leaks and exit.
    fn end(self) -> PathBuf {
        self.0.join("end")
    }
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["worker", place, index, seed] => {
            worker::run(Place(place.as_ref()), index.parse()?, seed.parse()?)
        }
        [seconds] => trouble::run(seconds.parse()?, fastrand::u64(..)),
        [seconds, seed] => trouble::run(seconds.parse()?, seed.parse()?),
        _ => bail!("usage: soak SECONDS [SEED]"),
    }
}
