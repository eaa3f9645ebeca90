//! The distribution's own programs, each side under its own `umlx5 run`.

use anyhow::{Result, ensure};
use xtask::job::{self, Outcome};

use crate::sandbox::Sandbox;
use crate::trouble::unremarked;

fn run_pair(sandbox: &Sandbox, line: &str) -> Result<[Outcome; 2]> {
    let side = || {
        let mut words = line.split_whitespace();
        let mut command = sandbox.command(words.next().unwrap());
        command.args(words);
        command
    };
    unremarked(job::run_pair(side(), side())?)
}

in_settings!(devinfo, all, |sandbox| {
    let outcome = job::run(sandbox.command("ibv_devinfo").arg("-v"))?;
    let report = outcome.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    for fact in [
        "hca_id: mlx5_0",
        "vendor_id: 0x02c9",
        "state: PORT_ACTIVE",
        "active_mtu: 4096",
        "link_layer: InfiniBand",
        "phys_state: LINK_UP",
        "GID[ 0]: fe80:",
    ] {
        ensure!(report.contains(fact), "no '{fact}' from {outcome}");
    }
    ensure!(!report.contains("port_lid: 0 "), "no LID from {outcome}");
    Ok(())
});

fn pingpong(sandbox: &Sandbox, kind: &str, options: &str) -> Result<()> {
    for side in run_pair(sandbox, &format!("ibv_{kind}_pingpong -n 600 {options}"))? {
        ensure!(side.stdout.contains("600 iters in"), "no result from {side}");
        ensure!(!side.stdout.contains("invalid data"), "{side}");
    }
    Ok(())
}

in_settings!(pingpong_polling, all, |sandbox| pingpong(sandbox, "rc", ""));
in_settings!(pingpong_events, all, |sandbox| pingpong(sandbox, "rc", "-e"));
in_settings!(pingpong_new_send, all, |sandbox| pingpong(sandbox, "rc", "-N"));
in_settings!(pingpong_checked, all, |sandbox| pingpong(sandbox, "rc", "-c -s 65536"));
in_settings!(pingpong_timestamps, all, |sandbox| pingpong(sandbox, "rc", "-t"));
in_settings!(pingpong_device_memory, all, |sandbox| pingpong(sandbox, "rc", "-j -c"));
in_settings!(pingpong_on_demand, all, |sandbox| pingpong(sandbox, "rc", "-o -c"));
in_settings!(pingpong_unreliable, all, |sandbox| pingpong(sandbox, "uc", "-c"));
in_settings!(pingpong_datagrams, all, |sandbox| pingpong(sandbox, "ud", "-c -g 0"));
in_settings!(pingpong_datagram_events, all, |sandbox| pingpong(sandbox, "ud", "-e"));
in_settings!(pingpong_shared_queue, all, |sandbox| pingpong(sandbox, "srq", "-c"));
in_settings!(pingpong_xrc, all, |sandbox| {
    for side in run_pair(sandbox, "ibv_xsrq_pingpong -n 600")? {
        ensure!(side.stdout.contains("success"), "no result from {side}");
    }
    Ok(())
});

/// Checks that the client reports a result for each size that it should have tried.
fn perftest(sandbox: &Sandbox, program: &str, options: &str) -> Result<()> {
    let default_size = match program {
        "ib_atomic_bw" | "ib_atomic_lat" => 8,
        _ if program.ends_with("_lat") => 2,
        _ if options.contains("UD") => 4096,
        _ => 65536,
    };
    let (iterations, sizes) = match options {
        "-a" => (10, (1..=23).map(|order| 1 << order).collect()),
        _ => (200, vec![default_size]),
    };
    // `-F` lets it report even if a busy machine spoils its reading of the clock rate.
    let [_, client] = run_pair(sandbox, &format!("{program} -F -n {iterations} {options}"))?;
    let rows = client.stdout.lines().skip_while(|line| !line.contains("#bytes"));
    let reported: Vec<u32> =
        rows.filter_map(|row| row.split_whitespace().next()?.parse().ok()).collect();
    ensure!(reported == sizes, "wrong sizes from {client}");
    Ok(())
}

/// perftest is built against the distribution's rdma-core, so it does not run on the second.
macro_rules! perftest {
    ($($program:ident)+: $variants:tt) => {
        $(perftest!(@program $program $variants);)+
    };
    (@program $program:ident { $($variant:ident $options:literal),+ }) => {
        mod $program {
            use super::*;
            $(in_settings!($variant, [normal, one_core, no_process_vm], |sandbox| {
                perftest(sandbox, stringify!($program), $options)
            });)+
        }
    };
}

perftest!(ib_write_lat ib_read_lat ib_send_lat: { plain "", all_sizes "-a" });
perftest!(ib_write_bw ib_read_bw ib_send_bw: {
    plain "", all_sizes "-a", both_ways "-b", eight_queue_pairs "-q 8"
});

/// The other transports, wherever perftest allows them.
mod transports {
    use super::*;

    perftest!(ib_send_lat ib_send_bw: { ud "-c UD", uc "-c UC", xrc "-c XRC", srq "--use-srq", events "-e" });
    perftest!(ib_write_lat ib_write_bw: { uc "-c UC", xrc "-c XRC" });
    perftest!(ib_read_lat ib_read_bw: { xrc "-c XRC" });
    perftest!(ib_atomic_lat ib_atomic_bw: { rc "", swap "-A CMP_AND_SWAP", xrc "-c XRC" });
}
