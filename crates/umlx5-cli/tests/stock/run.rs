//! `umlx5 run` itself: what passes through it, and how it refuses.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use anyhow::Result;
use rustix::process::{Signal, kill_process};
use xtask::job::{self, Job, Outcome};

use crate::sandbox::Sandbox;

fn outcome_of(command: &mut Command) -> Result<Outcome> {
    Job::start(command)?.finish()
}

fn assert_sees_the_device(command: &mut Command) -> Result<()> {
    let outcome = job::run(command)?;
    assert!(outcome.stdout.contains("mlx5_0") && outcome.stderr.is_empty(), "{outcome}");
    Ok(())
}

#[test]
fn descendants_see_the_device() -> Result<()> {
    assert_sees_the_device(&mut Sandbox::new()?.shell("cd / && sh -c 'ibv_devinfo; true' | cat"))
}

#[test]
fn sysfs_lists_the_device() -> Result<()> {
    assert_sees_the_device(Sandbox::new()?.command("ls").arg("/sys/class/infiniband"))
}

#[test]
fn a_fabric_may_be_an_empty_folder_named_by_a_relative_path() -> Result<()> {
    let sandbox = Sandbox::new()?;
    job::run(sandbox.outside("mkdir").args(["-m", "700", "empty"]))?;
    let arguments = ["--fabric", "empty", "--", "sh", "-c", "cd / && ibv_devinfo"];
    assert_sees_the_device(sandbox.umlx5_run().args(arguments))
}

#[test]
fn two_runs_meet_on_the_default_fabric() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let side = || {
        let mut command = sandbox.umlx5_run();
        command.args(["--", "ibv_rc_pingpong", "-n", "10"]);
        command
    };
    let [_, client] = job::run_pair(side(), side())?;
    assert!(client.stdout.contains("10 iters in"), "{client}");
    Ok(())
}

#[test]
fn runs_on_different_fabrics_do_not_meet() -> Result<()> {
    let (here, there) = (Sandbox::new()?, Sandbox::new()?);
    // A write to a foreign address must fail, even if the queue pair numbers happen to coincide.
    let side = |sandbox: &Sandbox| {
        let mut command = sandbox.command("ib_write_bw");
        command.args(["-F", "-n", "5", "-u", "10"]);
        command
    };
    let failure = job::run_pair(side(&here), side(&there)).err().map(|error| error.to_string());
    assert!(
        failure.as_ref().is_some_and(|text| text.contains("Completion with error")),
        "{failure:?}"
    );
    Ok(())
}

#[test]
fn arguments_output_and_status_pass_through() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let mut command = sandbox.shell(r#"printf '%s|' "$@"; echo oops >&2; exit 42"#);
    let outcome = outcome_of(command.args(["sh", "--fabric", "two words", "", "--"]))?;
    assert_eq!(outcome.status.code(), Some(42), "{outcome}");
    assert_eq!((&*outcome.stdout, &*outcome.stderr), ("--fabric|two words||--|", "oops\n"));
    Ok(())
}

#[test]
fn death_by_a_signal_passes_through() -> Result<()> {
    let outcome = outcome_of(&mut Sandbox::new()?.shell("kill -USR1 $$"))?;
    assert_eq!(outcome.status.signal(), Some(Signal::USR1.as_raw()), "{outcome}");
    Ok(())
}

#[test]
fn signals_reach_the_command() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let job = Job::start(&mut sandbox.shell("trap 'exit 7' TERM; : >ready; sleep 100 & wait"))?;
    assert!(job.wait_until(|| sandbox.path("ready").exists()), "{}", job.finish()?);
    kill_process(job.pid(), Signal::TERM)?;
    assert_eq!(job.finish()?.status.code(), Some(7));
    Ok(())
}

#[test]
fn ignored_and_blocked_signals_are_as_without_umlx5() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let arguments = ["-E", "^Sig(Ign|Blk)", "/proc/self/status"];
    let bare = job::run(sandbox.outside("grep").args(arguments))?;
    assert_eq!(job::run(sandbox.command("grep").args(arguments))?.stdout, bare.stdout);
    Ok(())
}

#[test]
fn the_terminal_passes_through() -> Result<()> {
    let sandbox = Sandbox::new()?;
    // Only the terminal's foreground process group may change its settings.
    let probe = "test -t 0 && test -t 1 && test -t 2 && stty -echo </dev/tty && echo at a terminal";
    let line = format!("./umlx5 run --fabric fabric -- sh -c '{probe}'");
    let outcome = job::run(sandbox.outside("script").args(["-qec", &line, "/dev/null"]))?;
    assert!(outcome.stdout.contains("at a terminal"), "{outcome}");
    Ok(())
}

#[test]
fn an_existing_preload_is_kept() -> Result<()> {
    let sandbox = Sandbox::new()?;
    // Part of glibc, and nothing here would load it otherwise.
    let mut command = sandbox.shell("grep -q libBrokenLocale /proc/self/maps && ibv_devinfo");
    assert_sees_the_device(command.env("LD_PRELOAD", "libBrokenLocale.so.1"))
}

#[test]
fn a_process_that_never_opens_the_device_has_one_thread() -> Result<()> {
    let tasks = job::run(Sandbox::new()?.command("ls").arg("/proc/self/task"))?;
    assert_eq!(tasks.stdout.lines().count(), 1, "{tasks}");
    Ok(())
}

pub(crate) fn assert_refused(command: &mut Command, status: i32, cause: &str) -> Result<()> {
    let outcome = outcome_of(command)?;
    assert_eq!(outcome.status.code(), Some(status), "{outcome}");
    assert!(outcome.stdout.is_empty() && outcome.stderr.lines().count() == 1, "{outcome}");
    assert!(outcome.stderr.starts_with("umlx5: ") && outcome.stderr.contains(cause), "{outcome}");
    Ok(())
}

#[test]
fn a_missing_command_is_named() -> Result<()> {
    assert_refused(&mut Sandbox::new()?.command("no-such-command"), 127, "no-such-command")
}

#[test]
fn an_unusable_fabric_is_named() -> Result<()> {
    let sandbox = Sandbox::new()?;
    fs::write(sandbox.path("plain-file"), "")?;
    job::run(sandbox.outside("mkdir").args(["-m", "500", "read-only"]))?;
    for fabric in ["plain-file", "plain-file/below", "read-only", "read-only/below", "/usr"] {
        let arguments = ["--fabric", fabric, "--", "echo", "it ran"];
        assert_refused(sandbox.umlx5_run().args(arguments), 125, fabric)?;
    }
    Ok(())
}
