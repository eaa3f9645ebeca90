//! The `sh` blocks of the README and `docs/`, run as they stand.
//!
//! Each gets a machine of its own: a home, default fabrics, and a network that is only loopback, with
//! the two addresses that the pages use. A command with a comment such as `# in one terminal` or
//! `# on one machine` keeps running beside those after it.
//!
//! Blocks that need Cargo, root, Docker or a real card are not run. A test in `src/main.rs` gives their
//! `umlx5` command lines to the parser.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use xtask::job;
use xtask::manual::{self, Block};

use crate::containers::{UNSHARE, host_allows_containers};
use crate::guests::source;
use crate::sandbox::Sandbox;

/// Nothing tells when just any server is ready, so a command that follows one is tried until it works.
const MACHINE: &str = r#"set -e -o pipefail
    mount -t tmpfs private /dev/shm
    PATH=$HOME:$PATH:/usr/sbin:/sbin
    ip link set lo up
    ip address add 192.0.2.1 dev lo
    ip address add 192.0.2.2 dev lo
    export TMPDIR=$HOME OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_plm_rsh_agent=false
    export OMPI_MCA_oob_tcp_if_include=lo

    patience=0
    try() {
        until eval "$1"; do
            ((SECONDS < patience)) || { echo "failed: $1" >&2; exit 1; }
            sleep 0.1
        done
    }
    while (($#)); do
        if (($# > 1)) && [[ $1 =~ '# '(in|on)' '(one|another) ]]; then
            try "$1" &
            patience=60
        else
            try "$1"
            patience=0
        fi
        shift
    done"#;

fn can_run(block: &Block) -> bool {
    let is_out_of_reach = |word| ["cargo", "sudo", "docker"].contains(&word);
    block.language == "sh"
        && !block.page.ends_with("real-cards.md")
        && !block.commands().iter().flat_map(|line| line.split(' ')).any(is_out_of_reach)
}

/// Makes those of the reader's own files that `commands` speak of.
fn furnish(sandbox: &Sandbox, commands: &str) -> Result<()> {
    if commands.contains("system.qcow2") {
        job::run(sandbox.outside("qemu-img").args("create -f qcow2 system.qcow2 8M".split(' ')))?;
    }
    if commands.contains("./job") {
        let mut mpicc = Command::new("mpicc.openmpi");
        job::run(mpicc.arg(source("collectives.c")).arg("-o").arg(sandbox.path("job")))?;
    }
    Ok(())
}

#[test]
fn the_commands_that_the_manual_shows_work() -> Result<()> {
    if !host_allows_containers(&Sandbox::new()?)? {
        return Ok(());
    }
    let blocks = Vec::from_iter(manual::blocks()?.into_iter().filter(can_run));
    ensure!(blocks.len() > 10, "only {} blocks were found", blocks.len());
    for block in blocks {
        let (sandbox, commands) = (Sandbox::new()?, block.commands());
        furnish(&sandbox, &commands.concat())?;
        let mut machine = sandbox.outside("unshare");
        machine.args(UNSHARE.split(' ')).args(["bash", "-c", MACHINE, "bash"]).args(commands);
        job::run(&mut machine).with_context(|| block.place())?;
    }
    Ok(())
}
