//! The rows for RoCEv2 between two fabrics, and for umlx5 beside Soft-RoCE in an emulated guest.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use super::measure::{Limit, Measure, Mode, UcxSetup};
use super::report::{Target, Unit};
use super::rows::{KIB, MIB, Row, host, versus};
use crate::interop::{Rig, script};
use crate::umlx5::Umlx5;
use crate::{perftest, setup};

const REGISTRATION: &str = "ibv_reg_mr";
/// Each program, with its size and its count.
const IN_GUEST: [(&str, u32, u32); 7] = [
    ("ib_write_bw", MIB, 150),
    ("ib_read_bw", MIB, 150),
    ("ib_send_bw", MIB, 150),
    ("ib_write_lat", 8, 2000),
    ("ib_read_lat", 8, 2000),
    ("ib_send_lat", 8, 2000),
    (REGISTRATION, 64 * KIB, 0),
];

pub(super) fn all() -> Vec<Row> {
    use Target::{Faster, Reported, TimeAtMost};

    let ours = |program, length, iterations| Measure::Perftest {
        program,
        mode: Mode::Roce,
        length,
        iterations,
        limit: Limit::Free,
    };
    let tcp =
        |test, length, iterations| Measure::Ucx { test, length, iterations, setup: UcxSetup::Tcp };
    let mut rows = Vec::new();
    for program in ["ib_send_bw", "ib_write_bw"] {
        let peers = [
            (tcp("tag_bw", MIB, 500), Faster(2.0)),
            (host("udp_stream", Some(MIB)), Faster(0.8)),
            (tcp("ucp_put_bw", MIB, 1000), Reported),
        ];
        let unit = Unit::Bandwidth { length: MIB };
        rows.extend(
            peers.map(|(peer, target)| versus(ours(program, MIB, 1000), peer, unit, target)),
        );
    }
    rows.push(versus(
        ours("ib_send_lat", 8, 30_000),
        tcp("tag_lat", 8, 30_000),
        Unit::Time,
        TimeAtMost(1.0),
    ));
    rows.extend(IN_GUEST.map(|(program, length, _)| {
        let [ours, peer] = ["umlx5", "rxe"].map(|who| Measure::InGuest { who, program, length });
        match program.ends_with("_bw") {
            true => versus(ours, peer, Unit::Bandwidth { length }, Faster(10.0)),
            false => versus(ours, peer, Unit::Time, Faster(2.0)),
        }
    }));
    rows
}

/// The figures of one boot, by contender and program. Booting for each would take most of the time.
#[derive(Default)]
pub(super) struct Guest(RefCell<HashMap<String, Vec<f64>>>);

impl Guest {
    pub(super) fn take(&self, umlx5: &Umlx5, who: &str, program: &str) -> Result<f64> {
        let (mut figures, name) = (self.0.borrow_mut(), format!("{who}-{program}"));
        if figures.get(&name).is_none_or(Vec::is_empty) {
            *figures = boot(umlx5)?;
        }
        figures.get_mut(&name).and_then(Vec::pop).context("the guest has no such figure")
    }
}

fn boot(umlx5: &Umlx5) -> Result<HashMap<String, Vec<f64>>> {
    const RUNS: u32 = 5;
    let lines = IN_GUEST.map(|(program, length, iterations)| match program {
        REGISTRATION => format!("{program} {length}"),
        _ => format!("{program} {}", perftest::arguments(program, length, iterations).join(" ")),
    });
    let rig = Rig::prepare(umlx5)?;
    let mut guest = rig.guest(Command::new("env"));
    // Soft-RoCE is at its best with the largest MTU.
    guest.args(["--cpus", "2", "--mtu", "9000"]).arg(script("speed-in-guest"));
    setup::run_visibly(guest.arg(RUNS.to_string()).args(lines))?;
    let mut figures = HashMap::new();
    for (who, (program, ..)) in
        ["umlx5", "rxe"].into_iter().flat_map(|who| IN_GUEST.map(|it| (who, it)))
    {
        let figure = |run| {
            let report = fs::read_to_string(rig.path(&format!("{who}-{program}-{run}")))?;
            match program {
                REGISTRATION => Ok(report.lines().next().unwrap_or_default().parse()?),
                _ => perftest::seconds_each(program, &report),
            }
        };
        figures.insert(format!("{who}-{program}"), (0..RUNS).map(figure).collect::<Result<_>>()?);
    }
    Ok(figures)
}
