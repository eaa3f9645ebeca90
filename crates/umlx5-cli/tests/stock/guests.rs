//! umlx5 as a guest: under sanitizers, Valgrind and gdb, and in programs that load or allocate oddly.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use xtask::cc;
use xtask::job::{self, Job, Outcome};

use crate::cases;
use crate::sandbox::Sandbox;

pub(crate) fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stock/programs").join(name)
}

pub(crate) fn output(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

fn watched(name: &str, flags: &[&str]) -> PathBuf {
    cc::compile_cases_with(&[source("watched.c")], flags, &output(name)).unwrap();
    output(name)
}

static PLAIN: LazyLock<PathBuf> = LazyLock::new(|| watched("watched", &[]));
static SANITIZED: LazyLock<PathBuf> =
    LazyLock::new(|| watched("sanitized", &["-O0", "-fsanitize=address"]));

/// Runs the case `name` of `program`, after the words of `tool`.
fn run_under(sandbox: &Sandbox, tool: &[&str], program: &Path, name: &str) -> Result<Outcome> {
    let mut command = sandbox.command("env");
    Job::start(command.args(tool).arg(sandbox.import(program)?).arg(name))?.finish()
}

fn passes_quietly(tool: &[&str], program: &Path, names: &[&str]) -> Result<()> {
    for name in names {
        let outcome = run_under(&Sandbox::new()?, tool, program, name)?;
        ensure!(outcome.status.success() && !outcome.stderr.contains("libumlx5"), "{outcome}");
        ensure!(outcome.stdout == format!("{name} passed\n"), "{outcome}");
    }
    Ok(())
}

fn reports_a_leak(tool: &[&str], program: &Path, report: &str) -> Result<()> {
    let outcome = run_under(&Sandbox::new()?, tool, program, "a_block_is_leaked")?;
    ensure!(!outcome.status.success() && outcome.stderr.contains(report), "{outcome}");
    Ok(())
}

const EVERYDAY: [&str; 2] =
    ["bytes_arrive_in_uninitialised_memory", "memory_is_taken_in_three_ways"];

#[test]
fn address_sanitizer_reports_only_what_is_wrong() -> Result<()> {
    passes_quietly(&[], &SANITIZED, &EVERYDAY)?;
    passes_quietly(&[], &SANITIZED, &["a_large_block_is_freed_while_registered"])?;
    reports_a_leak(&[], &SANITIZED, "LeakSanitizer: detected memory leaks")
}

#[test]
fn valgrind_reports_only_what_is_wrong() -> Result<()> {
    // rdma-core's own list of devices is always possibly lost.
    let valgrind =
        ["valgrind", "--leak-check=full", "--errors-for-leak-kinds=definite", "--error-exitcode=9"];
    passes_quietly(&valgrind, &PLAIN, &EVERYDAY)?;
    reports_a_leak(&valgrind, &PLAIN, "definitely lost")
}

/// Runs a case under gdb, which carries out `commands`, and returns what both printed.
fn debug(name: &str, commands: &[&str]) -> Result<String> {
    let mut gdb = vec!["gdb", "-nx", "-batch", "-iex", "set breakpoint pending on"];
    gdb.extend(commands.iter().flat_map(|command| ["-ex", command]).chain(["--args"]));
    let outcome = run_under(&Sandbox::new()?, &gdb, &PLAIN, name)?;
    let passed = outcome.stdout.contains(&format!("{name} passed\n"));
    ensure!(passed && outcome.stdout.contains("exited normally"), "{outcome}");
    Ok(outcome.stdout)
}

#[test]
fn breakpoints_on_patched_functions_hide_no_unmap() -> Result<()> {
    let printing = ["munmap", "mmap", "mremap"]
        .map(|name| format!(r#"dprintf {name},"in {name} on thread %d\n",$_thread"#));
    let printing = printing.each_ref().map(String::as_str);
    // Set before the functions are patched, and then after.
    let late = ["break case_memory_is_taken_in_three_ways", "run"];
    for commands in
        [[&printing[..], &["run"]].concat(), [&late[..], &printing, &["continue"]].concat()]
    {
        let log = debug("memory_is_taken_in_three_ways", &commands)?;
        // The card's threads map memory too, at any time.
        let calls = log.lines().filter_map(|it| it.strip_suffix(" on thread 1"));
        let from_mremap = calls.skip_while(|&it| it != "in mremap").take(3);
        ensure!(from_mremap.eq(["in mremap", "in munmap", "in mmap"]), "{log}");
    }
    Ok(())
}

#[test]
fn a_target_at_a_breakpoint_is_written_and_read() -> Result<()> {
    let wait = "shell touch stopped; while ! test -e served; do sleep 0.01; done";
    debug("target_waits_at_a_breakpoint", &["break stop_here", "run", wait, "continue"]).map(drop)
}

in_settings!(rdma_core_is_loaded_at_run_time, [normal, second_rdma_core], |sandbox| {
    static LOADING: LazyLock<PathBuf> = LazyLock::new(|| {
        // Nothing calls rdma-core by name, so this keeps it from being loaded at the start.
        cc::compile_with(&[source("loading.c")], &["-Wl,--as-needed"], &output("loading")).unwrap();
        output("loading")
    });
    let program = sandbox.import(&LOADING)?;
    ensure!(!job::run(Command::new("ldd").arg(&program))?.stdout.contains("libibverbs"));
    for flags in [libc::RTLD_LOCAL, libc::RTLD_GLOBAL, libc::RTLD_DEEPBIND] {
        let outcome = job::run(sandbox.command(&program).arg(flags.to_string()))?;
        ensure!(outcome.stdout == "mlx5_0\n", "{outcome}");
    }
    Ok(())
});

/// Unmaps are announced from inside `malloc`, so nothing under the card's lock may call it.
#[test]
fn the_card_never_waits_for_the_programs_allocator() -> Result<()> {
    let library = output("unmapping_allocator.so");
    cc::compile_with(&[source("unmapping_allocator.c")], &["-shared", "-fPIC"], &library)?;
    let sandbox = Sandbox::new()?;
    let (library, program) = (sandbox.import(&library)?, sandbox.import(&cases::PROGRAM)?);
    for name in [
        "gather_and_scatter_lists",
        "large_reads",
        "multicast_reaches_each_member_once",
        "armed_queue_wakes_a_sleeper",
        "peer_destroyed",
        "paging_follows_the_mapping",
        "deregistering_under_a_stopped_peer",
        "peer_killed_during_writes",
        "threads_open_and_close_devices",
    ] {
        job::run(sandbox.command(&program).arg(name).env("LD_PRELOAD", &library))?;
    }
    Ok(())
}

/// glibc's allocates after a `dlopen`, which no quick test could be sure to provoke under the lock.
#[test]
fn thread_local_variables_are_reached_without_glibc() -> Result<()> {
    let imports = job::run(&mut Sandbox::new()?.shell(r#"nm -D "$LD_PRELOAD""#))?.stdout;
    ensure!(
        imports.contains(" U pthread_create") && !imports.contains("__tls_get_addr"),
        "{imports}"
    );
    Ok(())
}
