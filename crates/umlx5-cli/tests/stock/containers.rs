//! Two programs that share only the fabric's directory, as two containers with one volume do.

use std::fs;
use std::io::{self, Write};
use std::process::Command;

use anyhow::{Result, ensure};
use xtask::job::{self, Job};

use crate::sandbox::Sandbox;

pub(crate) const UNSHARE: &str =
    "--map-root-user --pid --net --mount --ipc --uts --kill-child --mount-proc";

/// Mounts the volume at a path of its own, `$0`, and hides all else that the two could meet in.
const ENTER: &str = r#"set -e
    mount -t tmpfs private /mnt
    mkdir "$0" && mount --bind volume "$0"
    touch /mnt/umlx5 && mount --bind umlx5 /mnt/umlx5
    cd /mnt
    for shared in "$HOME" /tmp /dev/shm; do mount -t tmpfs private "$shared"; done
    PATH=$PATH:/usr/sbin:/sbin ip link set lo up
    readlink /proc/self/ns/pid /proc/self/ns/net /proc/self/ns/mnt
    exec ./umlx5 run --fabric "$0" -- sh -c "$1""#;

fn container(sandbox: &Sandbox, volume: &str, script: &str) -> Command {
    let mut command = sandbox.outside("unshare");
    command.args(UNSHARE.split(' ')).args(["sh", "-c", ENTER, volume, script]);
    command
}

pub(crate) fn host_allows_containers(sandbox: &Sandbox) -> Result<bool> {
    let outcome = job::run(sandbox.outside("unshare").args(UNSHARE.split(' ')).arg("true"));
    if let Err(error) = &outcome {
        // Not `eprintln!`, which the test runner would swallow.
        writeln!(io::stderr(), "\nno containers are tested: {error}")?;
    }
    Ok(outcome.is_ok())
}

#[test]
fn a_command_is_supervised_where_its_session_has_no_leader() -> Result<()> {
    let sandbox = Sandbox::new()?;
    if host_allows_containers(&sandbox)? {
        let line = format!("{UNSHARE} ./umlx5 run --fabric f --strict echo done");
        assert_eq!(job::run(sandbox.outside("unshare").args(line.split(' ')))?.stdout, "done\n");
    }
    Ok(())
}

/// Each round is a send, a read and a write, whose bytes `rping` checks.
#[test]
fn containers_talk_through_the_fabric_alone() -> Result<()> {
    let sandbox = Sandbox::new()?;
    if !host_allows_containers(&sandbox)? {
        return Ok(());
    }
    job::run(sandbox.outside("mkdir").arg("volume"))?;
    // Nothing shows from outside when the server listens, so the client tries until it does.
    let client = "for try in $(seq 600); do
        rping -c -a 127.0.0.1 -V -v -C 20 -S 60000 | cut -c -30 | grep ping-19 && exit; sleep 0.1
    done; exit 1";
    let [server, client] = job::finish_pair(
        Job::start(&mut container(&sandbox, "/mnt/here", "rping -s -V -C 20 -S 60000"))?,
        Job::start(&mut container(&sandbox, "/mnt/there", client))?,
    )?;
    ensure!(client.stdout.contains("rdma-ping-19"), "{client}");

    let namespaces = server.stdout.lines().zip(client.stdout.lines());
    let apart = ["pid", "net", "mnt"].into_iter().zip(namespaces).filter(|(kind, (one, other))| {
        let ours = fs::read_link(format!("/proc/self/ns/{kind}")).unwrap_or_default();
        one.starts_with(kind) && one != other && ours != **one && ours != **other
    });
    ensure!(apart.count() == 3, "they share a namespace: {server}\n{client}");
    Ok(())
}
