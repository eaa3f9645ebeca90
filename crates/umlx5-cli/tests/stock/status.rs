//! `umlx5 status` and `umlx5 doctor`.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xtask::job::{self, Job};

use crate::sandbox::{Sandbox, Setting};
use crate::trouble::case;

/// The output of `script`, run beside a process that has objects, and what that process expects.
fn beside_objects(script: &str) -> Result<(String, Vec<String>)> {
    let sandbox = Sandbox::new()?;
    let stdout =
        job::run(case(&sandbox, "", "objects_held_for_a_command")?.env("COMMAND", script))?.stdout;
    let (said, rest): (Vec<_>, Vec<_>) = stdout
        .lines()
        .filter(|line| !line.ends_with(" passed"))
        .partition(|line| line.starts_with("said "));
    let expected = said.iter().filter_map(|line| Some(line.split_once("]: ")?.1.to_owned()));
    Ok((rest.join("\n"), expected.collect()))
}

#[test]
fn processes_objects_and_counters_are_listed() -> Result<()> {
    let (text, objects) = beside_objects("./umlx5 status; ./umlx5 status --limit 2")?;
    let totals = [
        "mlx5_0: sent 4.0 KiB in 1 packets, received 4.0 KiB in 1 packets",
        "(trouble) on mlx5_0: active; queue pairs 3, regions 70, errors 1",
        ": RC, ERR, domain",
        "and 69 more",
    ];
    assert_eq!(objects.len(), 2);
    for fact in objects.iter().map(String::as_str).chain(totals) {
        assert!(text.contains(fact), "no '{fact}' in {text}");
    }
    Ok(())
}

#[test]
fn json_lists_every_region_once_and_shows_faults() -> Result<()> {
    let (text, _) = beside_objects("./umlx5 fault port-down >/dev/null && ./umlx5 status --json")?;
    let fabric = &serde_json::from_str::<Value>(&text)?[0];
    let process = &fabric["processes"][0];
    assert_eq!(
        [&fabric["cards"][0]["sent_bytes"], &process["state"]],
        [&json!(4096), &json!("down")]
    );
    let regions = process["regions"].as_array().context("regions are listed")?;
    let mut lengths: Vec<_> =
        regions.iter().filter_map(|region| region["length"].as_u64()).collect();
    lengths.sort_unstable();
    assert_eq!(lengths, (1..70).chain([4096]).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn watching_shows_rates_and_a_stopped_process() -> Result<()> {
    let watch = "./umlx5 status --watch | head -5";
    let (text, _) =
        beside_objects(&format!("{watch}; kill -STOP $PPID; ./umlx5 status; kill -CONT $PPID"))?;
    for fact in
        ["mlx5_0: sent 0 B/s in 0 packets/s", "errors 1", "key cache: ", "it may be stopped"]
    {
        assert!(text.contains(fact), "no '{fact}' in {text}");
    }
    Ok(())
}

in_settings!(the_doctor_opens_the_device, [normal, second_rdma_core], |sandbox| {
    let outcome = job::run(&mut sandbox.umlx5("doctor --fabric f"))?;
    assert!(outcome.stdout.contains("ok       libibverbs opens mlx5_0\n"), "{outcome}");
    assert!(!outcome.stdout.contains("MISSING") && outcome.stderr.is_empty(), "{outcome}");
    Ok(())
});

#[test]
fn the_doctor_names_each_fast_path_that_is_lost() -> Result<()> {
    for (setting, tunables, fact) in [
        (Setting::no_process_vm(), "", "limited  no direct copies: process_vm_writev fails"),
        (Setting::one_core(), "", "limited  there is one processor"),
        (Setting::normal(), "glibc.pthread.rseq=0", "limited  there are no restartable sequences"),
    ] {
        let sandbox = Sandbox::with(setting.context("the setting is always available")?)?;
        let outcome = job::run(sandbox.umlx5("doctor --fabric f").env("GLIBC_TUNABLES", tunables))?;
        let mut from_fact = outcome.stdout.lines().skip_while(|line| !line.starts_with(fact));
        assert!(from_fact.nth(1).is_some_and(|next| next.contains("to mend: ")), "{outcome}");
    }
    Ok(())
}

#[test]
fn the_doctor_fails_where_programs_would() -> Result<()> {
    let sandbox = Sandbox::new()?;
    std::fs::write(sandbox.path("libibverbs.so.1"), "not a library")?;
    for (fabric, libraries, fact) in
        [("f", ".", "to mend: install libibverbs1"), ("umlx5/f", "", "MISSING  ")]
    {
        let mut doctor = sandbox.umlx5(&format!("doctor --fabric {fabric}"));
        let outcome = Job::start(doctor.env("LD_LIBRARY_PATH", libraries))?.finish()?;
        assert!(outcome.status.code() == Some(125) && outcome.stdout.contains(fact), "{outcome}");
    }
    Ok(())
}

#[test]
fn too_few_descriptors_are_an_error_and_no_crash() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let mut refusals = 0;
    for limit in 4..12 {
        let outcome =
            Job::start(&mut sandbox.shell(&format!("ulimit -n {limit}; exec ibv_devinfo")))?
                .finish()?;
        assert!(outcome.status.code().is_some(), "{outcome}");
        refusals += usize::from(
            outcome.stderr.contains("umlx5: ") && outcome.stderr.contains("Too many open files"),
        );
    }
    assert_ne!(refusals, 0);
    Ok(())
}
