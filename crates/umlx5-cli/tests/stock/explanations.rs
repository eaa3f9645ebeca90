//! What is said of each mistake and hidden bug, and the options that change that.

use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use umlx5::{Device, Op, QueuePairOptions};
use xtask::job::{self, Job};

use crate::run::assert_refused;
use crate::sandbox::Sandbox;
use crate::trouble::case;

/// Our lines, without what they all start with. Few cases tidy up, so leaks are left out.
fn explanations(stderr: &str) -> Vec<&str> {
    let ours = stderr.lines().filter_map(|line| line.strip_prefix("umlx5: trouble"));
    ours.filter(|line| !line.contains(": leak: ")).collect()
}

fn check_said(sandbox: &Sandbox, name: &str) -> Result<()> {
    let outcome = job::run(&mut case(sandbox, "", name)?)?;
    let mut wanted: Vec<_> =
        outcome.stdout.lines().filter_map(|line| line.strip_prefix("said ")).collect();
    let mut found = explanations(&outcome.stderr);
    wanted.sort_unstable();
    found.sort_unstable();
    ensure!(found == wanted && !found.is_empty(), "{outcome}");
    Ok(())
}

macro_rules! explained {
    ($($name:ident)+) => {$(
        in_settings!($name, [normal, no_process_vm, second_rdma_core], |sandbox| {
            check_said(sandbox, stringify!($name))
        });
    )+};
}

explained! {
    write_past_the_end
    write_before_the_start
    deregistered_key
    rebound_window
    key_of_another_domain
    key_without_the_right
    unknown_local_key
    unreliable_write_is_dropped
    short_receive_buffer
    missing_receive_buffer
    wrong_attributes
    refused_commands
    overrun
    mismatched_peers
    dead_peer
    memory_was_replaced
    key_used_without_a_fence
    key_invalidated_under_a_write
}

#[test]
fn strict_fails_hidden_bugs_and_nothing_else() -> Result<()> {
    let sandbox = Sandbox::new()?;
    for name in ["memory_was_replaced", "key_used_without_a_fence", "key_invalidated_under_a_write"]
    {
        let outcome = Job::start(&mut case(&sandbox, "--strict --quiet", name)?)?.finish()?;
        assert_eq!(outcome.status.code(), Some(123), "{outcome}");
        assert!(
            outcome.stderr.ends_with("umlx5: --strict: bugs that a real card would hide: 1\n"),
            "{outcome}"
        );
    }
    job::run(&mut case(&sandbox, "--strict", "unknown_local_key")?)?;
    let outcome =
        job::run(&mut case(&sandbox, "--strict", "fences_and_completions_make_it_safe")?)?;
    assert!(explanations(&outcome.stderr).is_empty(), "{outcome}");

    let mut nested = case(&sandbox, "--strict ./umlx5 run --summary", "memory_was_replaced")?;
    assert_eq!(Job::start(&mut nested)?.finish()?.status.code(), Some(123));
    Ok(())
}

#[test]
fn objects_that_are_left_are_counted_last_of_all() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let stderr = job::run(&mut case(&sandbox, "--strict", "objects_are_left")?)?.stderr;
    let leaks: Vec<_> =
        stderr.lines().filter_map(|line| Some(line.split_once("]: leak: ")?.1)).collect();
    let wanted = [
        "left when the device was closed: 1 memory region",
        "left at exit: 1 queue pair, 1 completion queue, 2 memory regions",
    ];
    assert_eq!(leaks, wanted);
    assert_eq!(job::run(&mut case(&sandbox, "--leaks", "a_destructor_tidies_up")?)?.stderr, "");
    assert_eq!(job::run(&mut case(&sandbox, "", "objects_are_left")?)?.stderr, "");
    Ok(())
}

fn log_of(sandbox: &Sandbox) -> Result<Vec<Value>> {
    let log = fs::read_to_string(sandbox.path("log"))?;
    Ok(log.lines().map(serde_json::from_str).collect::<Result<_, _>>()?)
}

#[test]
fn a_flood_is_limited_on_standard_error_and_whole_in_the_log() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let outcome = job::run(&mut case(&sandbox, "--log-json log", "fifty_refusals")?)?;
    assert!((11..30).contains(&explanations(&outcome.stderr).len()), "{outcome}");
    assert!(outcome.stderr.contains("--log-json FILE records them all"), "{outcome}");
    assert_eq!(job::run(&mut case(&sandbox, "-q --log-json log", "fifty_refusals")?)?.stderr, "");

    let log = log_of(&sandbox)?;
    assert_eq!(log.len(), 100);
    assert_eq!(
        [&log[0]["kind"], &log[0]["program"], &log[0]["device"]],
        ["refusal", "trouble", "mlx5_0"]
    );
    assert!(outcome.stderr.contains(log[0]["message"].as_str().context("it has a message")?));
    let full = job::run(&mut case(&sandbox, "-q --log-json /dev/full", "fifty_refusals")?)?;
    assert_eq!(full.stderr, "umlx5: cannot log to \"/dev/full\": no storage space\n");
    let late = job::run(&mut case(&sandbox, "", "memory_was_replaced_after_a_flood")?)?;
    assert!(late.stderr.contains("]: bug: "), "{late}");
    assert_refused(
        &mut sandbox.umlx5("run --fabric f --log-json no/log true"),
        125,
        "cannot log to no/log",
    )
}

#[test]
fn a_standard_error_that_nobody_reads_does_no_harm() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    let outcome = case(&sandbox, "", "fifty_refusals")?.stderr(writer).output()?;
    assert!(outcome.status.success(), "{outcome:?}");
    Ok(())
}

#[test]
fn backtraces_say_where_a_key_came_and_went() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let outcome = job::run(&mut case(&sandbox, "--backtrace --log-json log", "deregistered_key")?)?;
    let (registered, released) =
        outcome.stderr.split_once(" was released in\n").context(outcome.to_string())?;
    let registered = registered.split_once(" was registered in\n").context(outcome.to_string())?.1;
    assert!(
        registered.contains("umlx5:     region_of at ") && registered.contains("mistakes.c:"),
        "{outcome}"
    );
    assert!(released.contains("umlx5:     release_too_early at "), "{outcome}");
    assert!(!outcome.stderr.contains("umlx5_"), "{outcome}");
    assert!(
        log_of(&sandbox)?
            .iter()
            .any(|entry| entry["released"].to_string().contains("release_too_early"))
    );
    Ok(())
}

fn fail_a_request_in_rust(explains: Option<bool>) -> Result<()> {
    let options = Device::options();
    let device = explains.map_or(options.clone(), |explains| options.explain(explains)).open()?;
    let cq = device.completion_queue(256)?;
    let qp = device.domain()?.queue_pair(&cq, &QueuePairOptions::new())?;
    qp.connect(qp.address())?;
    device.inject(&"fail-request=1".parse()?)?;
    qp.post(0, Op::send(&[0; 3])).map_err(umlx5::Error::from)?;
    ensure!(cq.wait(std::time::Duration::from_secs(60))?.status.is_err());
    Ok(())
}

#[test]
fn the_rust_api_explains_when_asked_or_under_umlx5_run() -> Result<()> {
    if let Ok(choice) = env::var("UMLX5_TEST_EXPLAIN") {
        return fail_a_request_in_rust(choice.parse().ok());
    }
    let sandbox = Sandbox::new()?;
    let test = sandbox.import(&env::current_exe()?)?;
    for (under_run, choice, explains) in [
        (false, "default", false),
        (false, "true", true),
        (true, "default", true),
        (true, "false", false),
    ] {
        let mut command = if under_run { sandbox.command(&test) } else { sandbox.outside(&test) };
        command.env("UMLX5_FABRIC", sandbox.path("fabric")).env("UMLX5_TEST_EXPLAIN", choice);
        let outcome = job::run(command.arg("--exact").args(thread::current().name()))?;
        let message = "its send of 3 bytes failed with IBV_WC_LOC_QP_OP_ERR: the fault fail-request was injected";
        assert_eq!(outcome.stderr.contains(message), explains, "{outcome}");
    }
    Ok(())
}
