//! The rows for awkward inputs, each beside the same work in its plainest shape.

use super::measure::{Limit, Measure, Mode};
use super::report::{Target, Unit};
use super::rows::{KIB, MIB, Row, iterations, stream_unit, versus};

/// A case, a length, and what is set.
const SHAPES: [(&str, u32, &str, u32); 16] = [
    ("writes", 1_000_003, "SKEW", 13),
    ("sends", 4093, "SKEW", 13),
    ("writes", MIB, "SLOTS", 512),
    ("reads", MIB, "SLOTS", 512),
    ("sends", 4 * KIB, "SLOTS", 131_072),
    ("writes", 3000, "PIECES", 30),
    ("writes", 960 * KIB, "PIECES", 30),
    ("reads", 960 * KIB, "PIECES", 30),
    ("writes", 64, "QUEUE_PAIRS", 100),
    ("writes", 64, "QUEUE_PAIRS", 10_000),
    ("sends", 64, "QUEUE_PAIRS", 10_000),
    ("writes", 4 * KIB, "PEERS", 7),
    ("writes", 4 * KIB, "PEERS", 63),
    ("writes", MIB, "PEERS", 63),
    ("writes", 64, "THREADS", 4),
    ("writes", MIB, "THREADS", 4),
];

const SETTINGS: [(&str, u32, Mode, Limit); 10] = [
    ("ib_write_bw", 64, Mode::BothWays, Limit::Free),
    ("ib_write_bw", MIB, Mode::BothWays, Limit::Free),
    ("ib_send_bw", MIB, Mode::BothWays, Limit::Free),
    ("ib_send_bw", 4 * KIB, Mode::Events, Limit::Free),
    ("ib_write_bw", 64, Mode::Plain, Limit::OneCore),
    ("ib_write_bw", MIB, Mode::Plain, Limit::OneCore),
    ("ib_send_bw", MIB, Mode::Plain, Limit::OneCore),
    ("ib_send_lat", 8, Mode::Plain, Limit::OneCore),
    ("ib_write_lat", 8, Mode::Plain, Limit::Denied),
    ("ib_read_lat", 8, Mode::Plain, Limit::Denied),
];

pub(super) fn all() -> Vec<Row> {
    let shapes = SHAPES.map(|(name, length, variable, value)| {
        let [ours, plain] =
            [Some((variable, value)), None].map(|setting| Measure::Shape { name, length, setting });
        versus(ours, plain, stream_unit(length), Target::Reported)
    });
    let settings = SETTINGS.map(|(program, length, mode, limit)| {
        let (iterations, unit) = match program.ends_with("_bw") {
            true => (iterations(length), stream_unit(length)),
            false => (5000, Unit::Time),
        };
        let [ours, plain] = [(mode, limit), (Mode::Plain, Limit::Free)]
            .map(|(mode, limit)| Measure::Perftest { program, mode, length, iterations, limit });
        versus(ours, plain, unit, Target::Reported)
    });
    shapes.into_iter().chain(settings).collect()
}
