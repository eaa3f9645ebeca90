//! `umlx5 cache`, on stock programs while they run.

use anyhow::{Context, Result};
use rustix::process::{Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::{Value, json};
use xtask::job::{self, Job};

use crate::cases::PROGRAM;
use crate::run::assert_refused;
use crate::sandbox::Sandbox;

fn cache(sandbox: &Sandbox, arguments: &str) -> std::process::Command {
    sandbox.umlx5(&format!("cache {arguments} --fabric f"))
}

fn listings(sandbox: &Sandbox, arguments: &str) -> Result<Vec<Value>> {
    Ok(serde_json::from_str(&job::run(cache(sandbox, arguments).arg("--json"))?.stdout)?)
}

/// One field of each bucket.
fn column(listing: &Value, field: &str) -> Vec<u64> {
    let buckets = listing["buckets"].as_array().into_iter().flatten();
    buckets.filter_map(|bucket| bucket[field].as_u64()).collect()
}

/// Starts a program that only keeps the device open, and waits until its cache has filled.
fn idler(sandbox: &Sandbox, options: &str) -> Result<Job> {
    let job = Job::start(&mut sandbox.umlx5(&format!("run {options} ibv_asyncwatch")))?;
    let fabric = if options.contains("--fabric") { "--fabric f" } else { "" };
    let line = format!("cache --json {fabric} --pid {}", job.pid());
    let is_full = || -> Result<bool> {
        let found: Value = serde_json::from_str(&job::run(&mut sandbox.umlx5(&line))?.stdout)?;
        let twice = column(&found[0], "limit").into_iter().map(|limit| 2 * limit);
        Ok(twice.eq(column(&found[0], "cur")))
    };
    assert!(job.wait_until(|| is_full().unwrap_or(false)), "{}", job.finish()?);
    Ok(job)
}

fn two_idlers(sandbox: &Sandbox) -> Result<[Job; 2]> {
    Ok([idler(sandbox, "--fabric f")?, idler(sandbox, "--fabric f --cache-profile linux")?])
}

fn limit_of(sandbox: &Sandbox, job: &Job) -> Result<u64> {
    Ok(column(&listings(sandbox, &format!("--pid {}", job.pid()))?[0], "limit")[0])
}

#[test]
fn each_running_process_is_shown_with_its_profile() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let [small, linux] = two_idlers(&sandbox)?;
    assert_eq!([limit_of(&sandbox, &small)?, limit_of(&sandbox, &linux)?], [8, 250]);
    let text = job::run(&mut cache(&sandbox, ""))?.stdout;
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        words.contains(&format!("process {} (ibv_asyncwatch): 0 registered", small.pid())),
        "{text}"
    );
    assert!(words.contains("kind order size cur limit miss mtt 2 500 500 250 0"), "{text}");

    drop((small, linux));
    assert_eq!(listings(&sandbox, "")?, [] as [Value; 0]);
    assert_refused(&mut cache(&sandbox, "set 2 --limit 1"), 125, "no process")
}

#[test]
fn default_fabrics_of_every_card_are_searched() -> Result<()> {
    // It finds its process through `umlx5 cache` with no fabric.
    idler(&Sandbox::new()?, "--card connect-ib").map(drop)
}

#[test]
fn a_change_reaches_every_process_or_the_one_that_is_named() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let [small, linux] = two_idlers(&sandbox)?;
    let changed = listings(&sandbox, "set 2 --size 40 --limit 20")?;
    let bucket =
        json!([{"kind": "mtt", "order": 2, "size": 40, "cur": 40, "limit": 20, "miss": 0}]);
    assert!(
        changed.len() == 2 && changed.iter().all(|listing| listing["buckets"] == bucket),
        "{changed:?}"
    );
    listings(&sandbox, &format!("set 2 --limit 30 --pid {}", linux.pid()))?;
    assert_eq!([limit_of(&sandbox, &small)?, limit_of(&sandbox, &linux)?], [20, 30]);
    Ok(())
}

#[test]
fn a_refusal_by_one_process_changes_none() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let [small, linux] = two_idlers(&sandbox)?;
    let before = listings(&sandbox, "")?;
    for (arguments, cause) in [
        (
            "set 2 --limit 17",
            format!("process {}: a bucket's size, 16, cannot be below", small.pid()),
        ),
        (
            "set 2 --size 100",
            format!("process {}: a bucket's size, 100, cannot be below", linux.pid()),
        ),
        ("set 2 --size 9000000", "the limit is 8388608".into()),
        ("set 18 --size 1", "order 2 to 17".into()),
        ("set 2 --size -1", "--size".into()),
        ("set 2", "--reset-misses".into()),
        ("--pid 1", "process 1 does not have the device open".into()),
    ] {
        assert_refused(&mut cache(&sandbox, arguments), 125, &cause)?;
    }
    assert_eq!(listings(&sandbox, "")?, before);
    assert_refused(&mut sandbox.umlx5("cache --fabric nowhere"), 125, "nowhere")
}

#[test]
fn a_stopped_process_is_named_and_blocks_a_change() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let [running, stopped] = two_idlers(&sandbox)?;
    kill_process(stopped.pid(), Signal::STOP)?;
    waitid(WaitId::Pid(stopped.pid()), WaitIdOptions::STOPPED)?;
    let named = format!("process {}: it does not answer", stopped.pid());
    let shown = Job::start(&mut cache(&sandbox, ""))?.finish()?;
    assert!(shown.stdout.starts_with(&format!("process {}", running.pid())), "{shown}");
    assert!(shown.stderr.contains(&named) && !shown.status.success(), "{shown}");
    assert_refused(&mut cache(&sandbox, "set 2 --limit 1"), 125, &named)?;
    kill_process(stopped.pid(), Signal::CONT)?;
    assert_eq!([limit_of(&sandbox, &running)?, limit_of(&sandbox, &stopped)?], [8, 250]);
    Ok(())
}

/// Has `ibv_reg_mr` make regions of so many `pages` on a card with `options`, and use each. Returns what
/// `umlx5 cache --json ARGUMENTS` then says, when that program runs it.
fn after_registering(options: &str, pages: &[u64], arguments: &str) -> Result<Value> {
    let sandbox = Sandbox::new()?;
    let line = format!("run --fabric f --cache-profile empty --cap log_max_page_size=12 {options}");
    let mut command = sandbox.umlx5(&line);
    command.arg(sandbox.import(&PROGRAM)?).arg("regions_held_for_a_command");
    command.env("PAGES", pages.iter().map(u64::to_string).collect::<Vec<_>>().join(" "));
    let output =
        job::run(command.env("COMMAND", format!("./umlx5 cache --json {arguments}")))?.stdout;
    let mut documents = serde_json::Deserializer::from_str(&output).into_iter::<Vec<Value>>();
    documents.next().context("no output")??.pop().context("no process")
}

#[test]
fn ibv_reg_mr_reaches_every_bucket() -> Result<()> {
    let pages: Vec<u64> = (2..=17).flat_map(|order| [(1 << order) / 2 + 1, 1 << order]).collect();
    let listing = after_registering("", &pages, "")?;
    assert_eq!(column(&listing, "order"), (2..=17).collect::<Vec<_>>());
    assert_eq!(
        ["size", "cur", "miss"].map(|field| column(&listing, field)),
        [[2; 16], [0; 16], [2; 16]]
    );
    assert_eq!(listing["registered_pages"], pages.iter().sum::<u64>());
    Ok(())
}

#[test]
fn ibv_reg_mr_takes_the_path_that_the_card_calls_for() -> Result<()> {
    for (options, cached, chunked, by_command) in [
        ("", 2, 1, 0),
        ("--cap umr_modify_atomic_disabled=1", 2, 1, 0),
        ("--card connect-ib", 1, 0, 2),
        ("--cap umr_modify_entity_size_disabled=1", 0, 0, 3),
    ] {
        let listing = after_registering(options, &[1, 1 << 17, (1 << 17) + 1], "")?;
        assert_eq!(column(&listing, "size").iter().sum::<u64>(), cached, "{options}");
        assert_eq!(
            [&listing["chunked_keys"], &listing["command_keys"]],
            [chunked, by_command],
            "{options}"
        );
    }
    Ok(())
}

#[test]
fn misses_can_be_reset() -> Result<()> {
    let listing = after_registering("", &[1, 1], "set 2 --reset-misses")?;
    assert_eq!([column(&listing, "size"), column(&listing, "miss")], [[2], [0]]);
    Ok(())
}
