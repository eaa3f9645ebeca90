//! UCX and Open MPI. Either would fall back to another transport and still succeed, so each test
//! also reads the port's counters.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use xtask::job;

use crate::guests::{output, source};
use crate::sandbox::Sandbox;

fn check_crossed(sandbox: &Sandbox, least_bytes: u64) -> Result<()> {
    for name in ["port_xmit_data", "port_rcv_data"] {
        let counter = format!("/sys/class/infiniband/mlx5_0/ports/1/counters/{name}");
        let words: u64 = job::run(sandbox.command("cat").arg(counter))?.stdout.trim().parse()?;
        ensure!(4 * words >= least_bytes, "{name} is {words} words, for {least_bytes} bytes");
    }
    Ok(())
}

fn ucx_perftest(sandbox: &Sandbox, transports: &str) -> Result<()> {
    const ITERATIONS: u64 = 100;
    // A prefix without UCX must not quietly run the distribution's again.
    let program =
        sandbox.rdma_core().map_or("ucx_perftest".into(), |prefix| prefix.join("bin/ucx_perftest"));
    let mut total = 0;
    for (test, size) in [("tag_lat", 8), ("tag_bw", 1 << 18)] {
        let side = || {
            let mut command = sandbox.command(&program);
            command.args(format!("-t {test} -s {size} -n {ITERATIONS} -w 10").split(' '));
            command.env("UCX_TLS", transports);
            command
        };
        for side in job::run_pair(side(), side())? {
            ensure!(!side.stdout.contains("UCX  ERROR") && side.stderr.is_empty(), "{side}");
        }
        total += size * ITERATIONS;
        check_crossed(sandbox, total)?;
    }
    Ok(())
}

// UCX sets connections up over datagrams.
in_settings!(ucx_over_rc_verbs, [normal, second_ucx], |sandbox| {
    ucx_perftest(sandbox, "rc_verbs,ud_verbs:aux")
});
in_settings!(ucx_over_ud_verbs, [normal, second_ucx], |sandbox| {
    ucx_perftest(sandbox, "ud_verbs")
});
in_settings!(ucx_over_rc_mlx5, [normal, second_ucx], |sandbox| {
    ucx_perftest(sandbox, "rc_mlx5,ud_mlx5:aux")
});
in_settings!(ucx_over_dc_mlx5, [normal, second_ucx], |sandbox| ucx_perftest(sandbox, "dc_mlx5"));
in_settings!(ucx_over_ud_mlx5, [normal, second_ucx], |sandbox| ucx_perftest(sandbox, "ud_mlx5"));

/// Puts and gets end with a flush through a key of UCX's own making, and sleeping takes events.
fn ucx_through_devx(sandbox: &Sandbox) -> Result<()> {
    let program = sandbox.rdma_core().context("UCX 1.22")?.join("bin/ucx_perftest");
    for test in ["ucp_put_bw -s 65536", "ucp_get -s 8192", "ucp_fadd -s 8", "tag_lat -E sleep"] {
        let side = || {
            let mut command = sandbox.command(&program);
            command.args(format!("-t {test} -n 100 -w 10").split(' '));
            command.env("UCX_TLS", "rc_x").env("UCX_LOG_LEVEL", "debug");
            command
        };
        for side in job::run_pair(side(), side())? {
            let said = |words| side.stdout.contains(words);
            ensure!(said("connected rc devx qp") && !said("UCX  ERROR"), "{side}");
        }
    }
    check_crossed(sandbox, 100 * 65536)
}

in_settings!(ucx_makes_its_own_queues, [second_ucx], ucx_through_devx);

#[test]
fn four_mpi_ranks_agree() -> Result<()> {
    let (sandbox, program) = (Sandbox::new()?, output("collectives"));
    let flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-o"];
    job::run(Command::new("mpicc.openmpi").args(flags).arg(&program).arg(source("collectives.c")))?;
    let options = "-n 4 --oversubscribe --bind-to none --mca pml ucx --mca btl self \
        -x UCX_TLS=rc_verbs,ud_verbs,self --mca oob_tcp_if_include lo --mca plm_rsh_agent false";
    let mut mpirun = sandbox.command("mpirun.openmpi");
    mpirun.args(options.split(' ')).arg(sandbox.import(&program)?).env("TMPDIR", sandbox.path(""));
    let outcome = job::run(&mut mpirun)?;
    ensure!(outcome.stdout == "4 ranks agree\n" && outcome.stderr.is_empty(), "{outcome}");
    // The largest all-to-all alone: 2 MiB from each rank to each other.
    check_crossed(&sandbox, (4 * 3) << 21)
}
