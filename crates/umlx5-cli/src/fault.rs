//! `umlx5 fault`: faults for programs that are running.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use umlx5_nic::{FAULTS, Plan};
use umlx5_soft::control;

use crate::targets::{Selection, ask_all};

/// Inject faults into every device that is open now
#[derive(clap::Args)]
#[command(after_help = help())]
pub(crate) struct Fault {
    #[command(flatten)]
    selection: Selection,

    /// Only on this card, such as mlx5_1
    #[arg(long, value_name = "NAME", value_parser = card_number)]
    device: Option<u8>,

    /// The faults, separated by commas or spaces
    #[arg(value_name = "SPEC", required = true)]
    specs: Vec<String>,
}

fn help() -> String {
    let lines = FAULTS.iter().map(|fault| format!("\n  {:23}{}", fault.form, fault.meaning));
    format!("Faults:{}", lines.collect::<String>())
}

fn card_number(name: &str) -> Result<u8, &'static str> {
    let number = name.trim().trim_start_matches(umlx5_uverbs::sysfs::DEVICE_PREFIX);
    number.parse().or(Err("cards are named mlx5_0, mlx5_1 and so on"))
}

/// Joins `specs` into one, which is valid and not empty.
pub(crate) fn checked(specs: &[String]) -> Result<String> {
    let spec = specs.join(",");
    ensure!(
        !spec.parse::<Plan>()?.0.is_empty(),
        "no fault is named; `umlx5 fault --help` lists them"
    );
    Ok(spec)
}

impl Fault {
    pub(crate) fn execute(self) -> Result<()> {
        let spec = checked(&self.specs)?;
        let mut targets = self.selection.targets()?;
        targets.retain(|target| self.device.is_none_or(|card| card == target.peer.device()));
        ensure!(!targets.is_empty(), "no process has the device open");
        let (reached, outcome) = ask_all(&targets, |fabric, peer| {
            control::inject(fabric, peer, &spec).map(|()| (peer.pid(), peer.device()))
        });
        for (pid, card) in reached {
            writeln!(io::stdout(), "set on mlx5_{card} in process {pid}")?;
        }
        outcome
    }
}
