//! What the benchmark measures. A new comparison is one more row here.

use super::measure::{Limit, Measure, Mode, UcxSetup};
use super::report::{Target, Unit};

pub(super) const KIB: u32 = 1 << 10;
pub(super) const MIB: u32 = 1 << 20;
const GIB: u32 = 1 << 30;

pub(super) struct Row {
    pub(super) ours: Measure,
    pub(super) peer: Option<Measure>,
    pub(super) unit: Unit,
    pub(super) target: Target,
}

/// Each perftest bandwidth program, and the `ucx_perftest` test that does the same work.
const STREAMS: [(&str, &str); 3] =
    [("ib_write_bw", "ucp_put_bw"), ("ib_read_bw", "ucp_get"), ("ib_send_bw", "tag_bw")];

/// Enough messages for a few tenths of a second.
pub(super) fn iterations(length: u32) -> u32 {
    (3 * GIB / length).clamp(5, 1_000_000)
}

pub(super) fn stream_unit(length: u32) -> Unit {
    if length < KIB { Unit::MessageRate } else { Unit::Bandwidth { length } }
}

pub(super) fn versus(ours: Measure, peer: Measure, unit: Unit, target: Target) -> Row {
    Row { ours, peer: Some(peer), unit, target }
}

fn bandwidth(
    (program, test): (&'static str, &'static str),
    length: u32,
    limit: Limit,
    setup: UcxSetup,
    target: Target,
) -> Row {
    let iterations = iterations(length);
    let ours = Measure::Perftest { program, mode: Mode::Plain, length, iterations, limit };
    versus(ours, Measure::Ucx { test, length, iterations, setup }, stream_unit(length), target)
}

fn latency(program: &'static str, peer: Measure, most: f64) -> Row {
    let ours = Measure::Perftest {
        program,
        mode: Mode::Plain,
        length: 8,
        iterations: 50_000,
        limit: Limit::Free,
    };
    versus(ours, peer, Unit::Time, Target::TimeAtMost(most))
}

pub(super) fn host(name: &'static str, length: Option<u32>) -> Measure {
    Measure::HostProbe { name, length, under_umlx5: false }
}

fn under_umlx5(name: &'static str) -> Measure {
    Measure::HostProbe { name, length: None, under_umlx5: true }
}

pub(super) fn footprint(ours: Measure, unit: Unit, limit: f64) -> Row {
    Row { ours, peer: None, unit, target: Target::Below(limit) }
}

pub(super) fn all() -> Vec<Row> {
    use Limit::{Denied, Free};
    use Target::{Faster, Reported, TimeAtMost};
    use UcxSetup::{OwnBuffers, SharedMemory, TwoCopy};

    let mut rows = Vec::new();
    for (length, limit, setup, factor) in [
        (MIB, Free, SharedMemory, 2.0),
        (64 * KIB, Free, SharedMemory, 1.5),
        (MIB, Free, TwoCopy, 1.0),
        (MIB, Denied, TwoCopy, 1.0),
    ] {
        rows.extend(STREAMS.map(|pair| bandwidth(pair, length, limit, setup, Faster(factor))));
    }
    let tag_lat =
        Measure::Ucx { test: "tag_lat", length: 8, iterations: 200_000, setup: SharedMemory };
    rows.extend([
        bandwidth(STREAMS[0], MIB, Free, OwnBuffers, Reported),
        bandwidth(("ib_write_bw", "tag_bw"), 8, Free, SharedMemory, Faster(0.5)),
        latency("ib_send_lat", tag_lat, 2.5),
        latency("ib_write_lat", host("process_vm_writev", None), 1.3),
        latency("ib_read_lat", host("process_vm_writev", None), 1.3),
    ]);
    rows.extend([4 * KIB, 64 * KIB, MIB, GIB].map(|length| {
        let ours = Measure::DeviceProbe { name: "ibv_reg_mr", length: Some(length) };
        versus(ours, host("mlock", Some(length)), Unit::Time, Faster(4.0))
    }));
    rows.extend([
        footprint(under_umlx5("open_time"), Unit::Time, 5e-3),
        footprint(under_umlx5("open_memory"), Unit::Memory, f64::from(8 * MIB)),
        footprint(Measure::DeviceProbe { name: "idle_cpu", length: None }, Unit::Share, 0.01),
        footprint(under_umlx5("unused_threads"), Unit::Count, 1.0),
        // "No measurable slowdown": two runs of one program differ by up to a tenth.
        versus(
            under_umlx5("unused_calls"),
            host("unused_calls", None),
            Unit::Time,
            TimeAtMost(1.1),
        ),
        versus(under_umlx5("unused_start"), host("unused_start", None), Unit::Time, Reported),
    ]);
    rows
}
