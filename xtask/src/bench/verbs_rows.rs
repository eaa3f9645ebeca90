//! The rows for datagrams, atomics, waiting for events, setting up connections, and UCX on our device.

use super::measure::{Limit, Measure, Mode, UcxSetup};
use super::report::{Target, Unit};
use super::rows::{KIB, Row, versus};

pub(super) fn perftest(program: &'static str, mode: Mode, length: u32, iterations: u32) -> Measure {
    Measure::Perftest { program, mode, length, iterations, limit: Limit::Free }
}

fn probe(name: &'static str) -> Measure {
    Measure::DeviceProbe { name, length: None }
}

pub(super) fn all() -> Vec<Row> {
    use Mode::{Datagrams, Events, Plain};
    use Target::{Faster, Reported, TimeAtMost};
    use UcxSetup::{RcMlx5, RcVerbs, Tcp};
    use Unit::{Bandwidth, MessageRate, Time};

    let latency = |program, mode| perftest(program, mode, 8, 50_000);
    let stream = |program, mode, length| perftest(program, mode, length, 500_000);
    let datagrams = |length, unit| {
        let [ours, peer] = [Datagrams, Plain].map(|mode| stream("ib_send_bw", mode, length));
        versus(ours, peer, unit, Faster(1.0))
    };
    let tag_lat =
        |setup, iterations| Measure::Ucx { test: "tag_lat", length: 8, iterations, setup };
    vec![
        versus(
            latency("ib_send_lat", Datagrams),
            latency("ib_send_lat", Plain),
            Time,
            TimeAtMost(1.0),
        ),
        datagrams(8, MessageRate),
        datagrams(4 * KIB, Bandwidth { length: 4 * KIB }),
        versus(latency("ib_atomic_lat", Plain), latency("ib_read_lat", Plain), Time, Reported),
        versus(
            stream("ib_atomic_bw", Plain, 8),
            stream("ib_read_bw", Plain, 8),
            MessageRate,
            Reported,
        ),
        versus(perftest("ib_send_lat", Events, 8, 10_000), probe("socket_wake"), Time, Reported),
        versus(probe("rdma_connect"), probe("tcp_connect"), Time, Reported),
        versus(tag_lat(RcVerbs, 200_000), tag_lat(Tcp, 30_000), Time, Faster(5.0)),
        versus(tag_lat(RcMlx5, 5_000), tag_lat(Tcp, 30_000), Time, TimeAtMost(3.0)),
    ]
}
