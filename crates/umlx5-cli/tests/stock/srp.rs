//! `umlx5 srp`, with qemu, fio and libnbd as the clients of its export.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::OnceLock;
use std::thread;

use anyhow::{Result, ensure};
use rustix::process::{Signal, kill_process};
use xtask::job::{self, Job, Outcome};

use crate::sandbox::Sandbox;

const MIB: usize = 1 << 20;
const ADDRESS: &str = "127.0.0.1:5555";
const URI: &str = "nbd+unix:///?socket=nbd";

/// `umlx5 srp` with the words of `line`.
fn srp(sandbox: &Sandbox, line: &str) -> Command {
    sandbox.umlx5(&format!("srp {line} --fabric fabric"))
}

fn tool(sandbox: &Sandbox, line: &str) -> Result<Outcome> {
    job::run(sandbox.outside("sh").args(["-c", line]))
}

/// The output of a command that must fail.
fn failure(command: &mut Command) -> Result<String> {
    let outcome = Job::start(command)?.finish()?;
    ensure!(!outcome.status.success(), "{outcome}");
    Ok(outcome.stdout + &outcome.stderr)
}

/// Runs a command of `qemu-io` that must fail on the export, and checks the reason.
fn assert_io_fails(sandbox: &Sandbox, command: &str, reason: &str) -> Result<()> {
    let output = failure(sandbox.outside("qemu-io").args(["-f", "raw", "-c", command, URI]))?;
    ensure!(output.contains(reason), "{command}: {output}");
    Ok(())
}

fn serve(sandbox: &Sandbox, arguments: &str) -> Result<Job> {
    let answers = || job::run(&mut srp(sandbox, &format!("info {ADDRESS}"))).is_ok();
    Job::serve(&mut srp(sandbox, &format!("serve {arguments} --listen {ADDRESS}")), answers)
}

fn attach(sandbox: &Sandbox, options: &str) -> Result<Job> {
    let answers = || tool(sandbox, &format!("nbdinfo --size {URI}")).is_ok();
    Job::serve(&mut srp(sandbox, &format!("attach {ADDRESS} --nbd nbd {options}")), answers)
}

/// Ends a server as its user would, which must go well.
fn stop(server: Job) -> Result<Outcome> {
    kill_process(server.pid(), Signal::TERM)?;
    let outcome = server.finish()?;
    ensure!(outcome.status.success(), "{outcome}");
    Ok(outcome)
}

/// Writes the whole disk at mixed sizes, and checks what it reads back meanwhile and afterwards.
fn fio(sandbox: &Sandbox, seed: u32) -> Result<Outcome> {
    let line = format!(
        "fio --name=verify --ioengine=nbd --uri={URI} --rw=randwrite --iodepth=16 --randseed={seed} \
         --bssplit=512/25:4k/25:33k/20:256k/15:1m/10:4m/5 --blockalign=512 --serialize_overlap=1 \
         --verify=crc32c --verify_backlog=32 --verify_fatal=1 --verify_state_save=0"
    );
    tool(sandbox, &line)
}

in_settings!(qemu_copies_an_image, [normal, one_core, no_process_vm], |sandbox| {
    // The disk starts full, so that the image's holes have to be zeroed.
    tool(sandbox, "head -c 24M /dev/urandom >disk && head -c 9M /dev/urandom >image")?;
    tool(sandbox, "truncate -s 20M image && head -c 4M /dev/urandom >>image")?;
    let _servers = (serve(sandbox, "disk")?, attach(sandbox, "")?);
    tool(sandbox, &format!("qemu-img convert -n -f raw -O raw image {URI}"))?;
    tool(sandbox, &format!("qemu-img compare -f raw -F raw image {URI}"))?;
    tool(sandbox, &format!("cmp image disk && nbdcopy {URI} copy && cmp image copy"))?;
    Ok(())
});

#[test]
fn fio_verifies_with_each_registration() -> Result<()> {
    let sandbox = &Sandbox::new()?;
    tool(sandbox, "truncate -s 48M disk")?;
    let _target = serve(sandbox, "disk")?;
    for (seed, registration) in (1..).zip(["fast", "fmr"]) {
        let export = attach(sandbox, &format!("--registration {registration}"))?;
        fio(sandbox, seed)?;
        let outcome = stop(export)?;
        assert!(outcome.stderr.is_empty(), "{outcome}");
    }
    Ok(())
}

#[test]
fn fio_verifies_while_the_target_is_killed() -> Result<()> {
    const KILLS: usize = 5;
    let sandbox = &Sandbox::new()?;
    tool(sandbox, "truncate -s 48M disk")?;
    let changed = || fs::metadata(sandbox.path("disk")).and_then(|disk| disk.modified()).ok();
    for registration in ["fast", "fmr"] {
        let first = serve(sandbox, "disk")?;
        let export = attach(sandbox, &format!("--registration {registration}"))?;
        let is_over = OnceLock::new();
        thread::scope(|scope| {
            let seeds = (1..).take_while(|_| is_over.get().is_none());
            let client = scope.spawn(|| seeds.map(|seed| fio(sandbox, seed)).find_map(Result::err));
            let once_busy = |target: Job| {
                let before = changed();
                let is_busy = target.wait_until(|| changed() != before || client.is_finished());
                ensure!(is_busy, "nothing was written: {}", stop(target)?);
                Ok(target)
            };
            let last = (0..KILLS).try_fold(first, |target, _| {
                drop(once_busy(target)?);
                serve(sandbox, "disk")
            });
            let last = last.and_then(once_busy);
            is_over.get_or_init(|| ());
            client.join().unwrap().map_or(last, Err)
        })?;
        let outcome = stop(export)?;
        assert_eq!(outcome.stderr.matches("reconnected").count(), KILLS, "{outcome}");
    }
    Ok(())
}

#[test]
fn info_and_attach_find_each_disk_and_a_read_only_one_stays_as_it_is() -> Result<()> {
    let sandbox = &Sandbox::new()?;
    tool(sandbox, "truncate -s 3T huge && head -c 1536 /dev/urandom >small && chmod a-w small")?;
    let target = serve(sandbox, "huge small --read-only")?;
    let listing = job::run(&mut srp(sandbox, &format!("info {ADDRESS}")))?.stdout;
    let lines: Vec<_> = listing.lines().collect();
    assert!(
        lines[0].starts_with("LUN 0: 3 TiB (6442450944 blocks of 512), read-only"),
        "{listing}"
    );
    assert!(lines[1].starts_with("LUN 1: 1.5 KiB (3 blocks of 512), read-only"), "{listing}");

    let _export = attach(sandbox, "--lun 1")?;
    tool(sandbox, &format!("nbdinfo --is read-only {URI} && nbdcopy {URI} - | cmp - small"))?;
    let refusal = failure(&mut srp(sandbox, &format!("attach {ADDRESS} --nbd other --lun 2")))?;
    assert!(refusal.contains("LUN 2") && !sandbox.path("other").exists(), "{refusal}");

    // The line for Linux's initiator names the port that the target checks.
    let printed = stop(target)?.stdout;
    let line = printed.lines().last().and_then(|line| line.strip_prefix("add_target: id_ext="));
    let (guid, rest) = line.and_then(|line| line.split_once(',')).expect(&printed);
    assert_eq!(rest, format!("ioc_guid={guid},dest={ADDRESS}"));
    let _target = serve(sandbox, "huge small --read-only")?;
    job::run(&mut srp(sandbox, &format!("info {ADDRESS} --guid 0x{guid}")))?;
    let refusal = failure(&mut srp(sandbox, &format!("info {ADDRESS} --guid 1")))?;
    assert!(refusal.contains("wrong target port"), "{refusal}");
    Ok(())
}

#[test]
fn the_socket_is_private_and_replaces_only_a_dead_one() -> Result<()> {
    let sandbox = &Sandbox::new()?;
    tool(sandbox, "truncate -s 1M disk && echo precious >file")?;
    let (_target, export) = (serve(sandbox, "disk")?, attach(sandbox, "")?);
    assert_eq!(fs::metadata(sandbox.path("nbd"))?.mode() & 0o777, 0o600);
    for (path, cause) in [("nbd", "another program listens"), ("file", "not a socket")] {
        let refusal = failure(&mut srp(sandbox, &format!("attach {ADDRESS} --nbd {path}")))?;
        assert!(refusal.contains(cause), "{refusal}");
    }
    assert_eq!(fs::read(sandbox.path("file"))?, b"precious\n");

    drop(export);
    assert!(sandbox.path("nbd").exists());
    stop(attach(sandbox, "")?)?;
    assert!(!sandbox.path("nbd").exists());
    Ok(())
}

#[test]
fn a_write_that_the_file_cannot_take_is_an_error() -> Result<()> {
    let sandbox = &Sandbox::new()?;
    tool(sandbox, "truncate -s 1G disk")?;
    let (target, _export) = (serve(sandbox, "disk")?, attach(sandbox, "")?);
    let (pid, limit) = (target.pid().as_raw_nonzero(), 512 * MIB);
    tool(sandbox, &format!("prlimit --pid {pid} --fsize={limit}"))?;
    assert_io_fails(sandbox, "write 768M 4k", "No space left on device")?;
    tool(sandbox, &format!("qemu-io -f raw -c 'write -P 7 0 4k' -c 'read -P 7 0 4k' {URI}"))?;

    tool(sandbox, "truncate -s 1M disk")?;
    assert_io_fails(sandbox, "read 2M 4k", "Input/output error")
}

#[test]
fn another_disk_in_its_place_gets_none_of_its_writes() -> Result<()> {
    let sandbox = &Sandbox::new()?;
    tool(sandbox, "truncate -s 1M first second")?;
    let (target, export) = (serve(sandbox, "first second")?, attach(sandbox, "--patience 0.2")?);
    stop(target)?;
    let target = serve(sandbox, "second first")?;
    assert_io_fails(sandbox, "write -P 7 0 4k", "Input/output error")?;
    assert_eq!(fs::read(sandbox.path("second"))?, vec![0; MIB]);

    stop(target)?;
    let _target = serve(sandbox, "first second")?;
    let write = format!("qemu-io -f raw -c 'write -P 7 0 4k' {URI}");
    assert!(export.wait_until(|| tool(sandbox, &write).is_ok()));
    assert_eq!(fs::read(sandbox.path("first"))?[..4096], [7; 4096]);
    Ok(())
}

#[test]
fn each_refusal_is_one_line_that_names_its_cause() -> Result<()> {
    let sandbox = &Sandbox::new()?;
    tool(
        sandbox,
        "truncate -s 1M disk spare && truncate -s 1000 ragged && : >empty && mkfifo pipe",
    )?;
    tool(sandbox, "ln disk alias")?;
    let _target = serve(sandbox, "disk")?;
    for (line, cause) in [
        ("serve alias --listen 127.0.0.1:1", "served already"),
        ("serve disk --read-only --listen 127.0.0.1:1", "served already"),
        ("serve spare spare --listen 127.0.0.1:1", "served already"),
        ("serve ragged --listen 127.0.0.1:1", "1000 bytes are not a whole number"),
        ("serve empty --listen 127.0.0.1:1", "empty"),
        ("serve pipe --listen 127.0.0.1:1", "neither a file nor a block device"),
        ("serve missing --listen 127.0.0.1:1", "No such file"),
        ("serve spare --listen 127.0.0.1:5555", "in use"),
        ("serve spare --listen 127.0.0.1", "like 127.0.0.1:5555"),
        ("serve spare --listen 127.0.0.1:1 --allow 127.0.0.1/33", "like 192.0.2.7"),
        ("info 127.0.0.1:2", "nobody listens"),
        ("attach 127.0.0.1:2 --nbd nbd", "nobody listens"),
        ("attach 127.0.0.1:5555 --nbd missing/nbd", "No such file"),
    ] {
        let refusal = failure(&mut srp(sandbox, line))?;
        let is_one_line = refusal.starts_with("umlx5: ") && refusal.lines().count() == 1;
        assert!(is_one_line && refusal.contains(cause), "{line}: {refusal}");
    }
    assert_eq!(fs::metadata(sandbox.path("ragged"))?.len(), 1000);
    Ok(())
}

#[test]
fn the_card_decides_the_registration() -> Result<()> {
    for (missing, kind) in [("fast_reg", "fast"), ("fmr", "fmr")] {
        let (sandbox, card) = (&Sandbox::new()?, format!("--cap {missing}=0"));
        tool(sandbox, "head -c 1M /dev/urandom >disk")?;
        let answers = || job::run(&mut srp(sandbox, &format!("info {ADDRESS} {card}"))).is_ok();
        let line = format!("serve disk --listen {ADDRESS} {card}");
        let _servers = (Job::serve(&mut srp(sandbox, &line), answers)?, attach(sandbox, &card)?);
        tool(sandbox, &format!("nbdcopy {URI} - | cmp - disk"))?;
        let line = format!("attach {ADDRESS} --nbd other --registration {kind} {card}");
        let refusal = failure(&mut srp(sandbox, &line))?;
        assert!(refusal.contains("this card does not support"), "{refusal}");
    }
    Ok(())
}
