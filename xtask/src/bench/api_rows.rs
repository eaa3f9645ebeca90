//! The rows of the Rust API, whose probes are in `probes/api`.

use super::measure::{Measure, UcxSetup};
use super::report::{Target, Unit};
use super::rows::{KIB, MIB, Row, footprint, host, versus};

/// Sixteen pages.
const REGION: u32 = 64 * KIB;

const REGISTRATIONS: [&str; 16] = [
    "cached",
    "register",
    "register_new",
    "register_all",
    "chosen_address",
    "reregister",
    "on_demand",
    "implicit",
    "dma",
    "fast_reg",
    "fast_reg_scattered",
    "fmr",
    "window_1",
    "window_2",
    "indirect_list",
    "interleaved",
];

fn api(name: &'static str, length: u32) -> Measure {
    Measure::ApiProbe { name, length, threads: 1 }
}

fn reported(ours: Measure, unit: Unit) -> Row {
    Row { ours, peer: None, unit, target: Target::Reported }
}

pub(super) fn all() -> Vec<Row> {
    let (test, setup) = ("ucp_put_lat", UcxSetup::OwnBuffers);
    let put = Measure::Ucx { test, length: 8, iterations: 500_000, setup };
    let (lock, stream) = (host("mlock", Some(REGION)), Unit::Bandwidth { length: MIB });
    let mut rows = vec![
        versus(api("write_lat", 8), put, Unit::Time, Target::TimeAtMost(2.0)),
        versus(api("write_bw", MIB), api("memcpy", MIB), stream, Target::Faster(0.8)),
        versus(api("fast_reg", REGION), lock, Unit::Time, Target::Faster(50.0)),
        footprint(api("commands_warm", REGION), Unit::Count, 1.0),
        reported(api("commands_saved", REGION), Unit::Count),
    ];
    for name in REGISTRATIONS {
        let probe = |threads| Measure::ApiProbe { name, length: REGION, threads };
        rows.extend([1, 2].map(|threads| reported(probe(threads), Unit::Time)));
    }
    rows
}
