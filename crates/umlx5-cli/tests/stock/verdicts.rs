//! `--summary` and `--require-traffic`, and what passes through an `umlx5 run` that stays as a parent.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use anyhow::Result;
use rustix::process::{Signal, kill_process};
use xtask::job::{self, Job};

use crate::run::assert_refused;
use crate::sandbox::Sandbox;
use crate::trouble::case;

fn supervised(sandbox: &Sandbox, script: &str) -> Command {
    let mut command = sandbox.umlx5("run --fabric f --strict sh -c");
    command.arg(script);
    command
}

#[test]
fn the_summary_counts_this_run_alone() -> Result<()> {
    let sandbox = Sandbox::new()?;
    for _ in 0..2 {
        let mut run =
            case(&sandbox, "-q --summary --require-traffic", "objects_held_for_a_command")?;
        let stderr = job::run(run.env("COMMAND", "true"))?.stderr;
        let wanted = "umlx5: summary: mlx5_0 sent 4096 bytes in 1 packets, and received 4096 bytes in 1\n\
                      umlx5: summary: devices opened: 1, errors: 1, hidden bugs: 0\n";
        assert!(stderr.ends_with(wanted), "{stderr}");
    }
    let mut names = fs::read_dir(sandbox.path("f"))?.flatten().map(|entry| entry.file_name());
    assert!(!names.any(|name| name.to_string_lossy().starts_with("tally")));
    Ok(())
}

#[test]
fn a_run_that_avoids_the_card_fails() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let run = |command: &str| sandbox.umlx5(&format!("run --fabric f --require-traffic {command}"));
    assert_refused(&mut run("true"), 122, "no process opened the device")?;
    assert_refused(&mut run("false"), 1, "no process opened the device")?;

    let side = |transports| {
        let mut command = run("ucx_perftest -t tag_lat -n 10 -w 1");
        command.env("UCX_TLS", transports).env("UCX_NET_DEVICES", "lo,mlx5_0:1");
        command
    };
    job::run_pair(side("ud_verbs"), side("ud_verbs"))?;
    let Err(fallback) = job::run_pair(side("tcp"), side("tcp")) else { panic!("TCP passed") };
    assert!(fallback.to_string().contains("nothing crossed the card"), "{fallback}");
    Ok(())
}

#[test]
fn the_end_of_the_command_passes_through() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let end = |script| Job::start(&mut supervised(&sandbox, script))?.finish();
    let outcome = end("echo out; echo err >&2; exit 42")?;
    assert_eq!(
        (outcome.status.code(), &*outcome.stdout, &*outcome.stderr),
        (Some(42), "out\n", "err\n")
    );
    assert_eq!(end("kill -USR1 $$")?.status.signal(), Some(Signal::USR1.as_raw()));
    assert_refused(
        &mut sandbox.umlx5("run --fabric f --strict no-such-command"),
        127,
        "no-such-command",
    )
}

fn state_of(pid: &str) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit(") ").next()?.chars().next()
}

#[test]
fn signals_reach_the_command() -> Result<()> {
    for (signal, status) in [(Signal::TERM, Some(7)), (Signal::KILL, None)] {
        let sandbox = Sandbox::new()?;
        let script = "trap 'exit 7' TERM; echo $$ >new; mv new pid; sleep 100 & wait";
        let job = Job::start(&mut supervised(&sandbox, script))?;
        assert!(job.wait_until(|| sandbox.path("pid").exists()), "{}", job.finish()?);
        let child = fs::read_to_string(sandbox.path("pid"))?.trim().to_owned();
        let both = || [&job.pid().to_string(), &child].map(|pid| state_of(pid) == Some('T'));

        kill_process(job.pid(), Signal::TSTP)?;
        assert!(job.wait_until(|| both() == [true; 2]));
        kill_process(job.pid(), Signal::CONT)?;
        assert!(job.wait_until(|| both() == [false; 2]));

        kill_process(job.pid(), signal)?;
        // Before the job's whole group is ended.
        let clock = Job::start(Command::new("sleep").arg("60"))?;
        assert!(clock.wait_until(|| matches!(state_of(&child), None | Some('Z'))));
        assert_eq!(job.finish()?.status.code(), status);
    }
    Ok(())
}

#[test]
fn the_command_starts_with_the_signals_and_the_terminal_of_its_caller() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let signals = |wrapper: &str| {
        let line = format!(
            "--ignore-signal=CHLD --block-signal=USR2 {wrapper} grep -E ^Sig(Ign|Blk) /proc/self/status"
        );
        job::run(sandbox.outside("env").args(line.split_whitespace())).map(|outcome| outcome.stdout)
    };
    assert_eq!(signals("./umlx5 run --fabric f --strict")?, signals("")?);

    let probe = "test -t 0 && test -t 1 && stty -echo </dev/tty && echo at a terminal";
    let line = format!("./umlx5 run --fabric f --strict -- sh -c '{probe}'");
    let outcome = job::run(sandbox.outside("script").args(["-qec", &line, "/dev/null"]))?;
    assert!(outcome.stdout.contains("at a terminal"), "{outcome}");
    Ok(())
}
