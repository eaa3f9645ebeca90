//! The rows for what only mlx5 has: dynamically connected transport, indirect keys and signatures.

use super::measure::{Measure, Mode};
use super::report::{Target, Unit};
use super::rows::{KIB, MIB, Row, versus};
use super::verbs_rows::perftest;

/// Each probe in `probes/keys.c` that signs, and the one in `probes/api` that only works out its CRCs.
const SIGNATURES: [(&str, &str); 3] = [
    ("t10dif_512_writes", "t10dif_512"),
    ("t10dif_4096_writes", "t10dif_4096"),
    ("crc32c_4096_writes", "crc32c_4096"),
];

fn dynamic(program: &'static str, length: u32, iterations: u32, unit: Unit) -> Row {
    let [ours, peer] =
        [Mode::Dynamic, Mode::Plain].map(|mode| perftest(program, mode, length, iterations));
    versus(ours, peer, unit, Target::TimeAtMost(1.2))
}

pub(super) fn all() -> Vec<Row> {
    let stream = |length| Unit::Bandwidth { length };
    let probe = |name| Measure::DeviceProbe { name, length: Some(MIB) };
    let plain = perftest("ib_write_bw", Mode::Plain, MIB, 3000);
    let mut rows = vec![
        dynamic("ib_send_lat", 8, 50_000, Unit::Time),
        dynamic("ib_write_lat", 8, 50_000, Unit::Time),
        dynamic("ib_read_lat", 8, 50_000, Unit::Time),
        dynamic("ib_write_bw", 8, 1_000_000, Unit::MessageRate),
        dynamic("ib_send_bw", 64 * KIB, 50_000, stream(64 * KIB)),
        dynamic("ib_write_bw", MIB, 3000, stream(MIB)),
        versus(probe("indirect_writes"), plain, stream(MIB), Target::Reported),
    ];
    rows.extend(SIGNATURES.map(|(ours, name)| {
        let library = Measure::ApiProbe { name, length: MIB, threads: 1 };
        versus(probe(ours), library, stream(MIB), Target::Faster(0.5))
    }));
    rows
}
