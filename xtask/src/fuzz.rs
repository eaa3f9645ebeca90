//! `cargo xtask fuzz`: the targets in `fuzz/`, under libFuzzer on the stable toolchain.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Result, ensure};
use xtask::{confine, job};

use crate::setup;

/// Naming the host as the target keeps the instrumentation out of build scripts.
const TRIPLE: &str = "x86_64-unknown-linux-gnu";
const INSTRUMENTATION: &str = "-Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// One target, such as wqes. The default is all of them, side by side
    target: Option<String>,

    /// How long each runs
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    setup::install_packages(&["g++"])?;
    let mut cargo = setup::cargo();
    cargo.args(["build", "--package", "umlx5-fuzz", "--features", "libfuzzer"]);
    cargo.args(["--profile", "fuzz", "--target", TRIPLE]).env("RUSTFLAGS", INSTRUMENTATION);
    setup::run_visibly(&mut cargo)?;
    let fuzzer = setup::target_folder().join(TRIPLE).join("fuzz/fuzzer");

    let listing = job::run(Command::new(&fuzzer).env_remove("UMLX5_FUZZ_TARGET"))?.stdout;
    let is_chosen = |name: &&str| {
        options.target.as_ref().is_none_or(|target| target.trim().eq_ignore_ascii_case(name))
    };
    let names = Vec::from_iter(listing.lines().filter(is_chosen));
    ensure!(!names.is_empty(), "the targets are {}", Vec::from_iter(listing.lines()).join(", "));

    let scratch = xtask::scratch_folder()?;
    let start = |name| Fuzzing::start(&fuzzer, name, options.seconds, scratch.path());
    let running = names.into_iter().map(start).collect::<Result<Vec<_>>>()?;
    println!("{:10} {:>12} {:>8} {:>9}", "target", "executions", "edges", "at first");
    let passed = running.into_iter().map(Fuzzing::finish).collect::<Result<Vec<_>>>()?;
    ensure!(!passed.contains(&false), "there are findings");
    Ok(())
}

struct Fuzzing<'a> {
    name: &'a str,
    child: Child,
    log: PathBuf,
}

impl<'a> Fuzzing<'a> {
    /// Its corpus, log and findings stay in `target/fuzzing`, so that the next run carries on.
    fn start(fuzzer: &Path, name: &'a str, seconds: u32, scratch: &Path) -> Result<Self> {
        let folder = setup::target_folder().join("fuzzing").join(name);
        let (corpus, log) = (folder.join("corpus"), folder.join("log"));
        fs::create_dir_all(&corpus)?;
        let mut command = Command::new(fuzzer);
        command.env("UMLX5_FUZZ_TARGET", name).env("UMLX5_FUZZ_CORPUS", &corpus);
        command.env("TMPDIR", scratch).current_dir(&folder).stderr(File::create(&log)?);
        command.arg(format!("-max_total_time={seconds}"));
        command.args(["-timeout=60", "-max_len=8192", "-print_funcs=0"]).arg(&corpus);
        confine::to_our_lifetime(&mut command);
        Ok(Self { name, child: command.spawn()?, log })
    }

    /// Prints its row, and returns whether it found nothing.
    fn finish(mut self) -> Result<bool> {
        let passed = self.child.wait()?.success();
        let log = String::from_utf8_lossy(&fs::read(&self.log)?).into_owned();
        // Such a line reads `#4096 pulse cov: 512 ft: ...`.
        let lines = log.lines().skip_while(|line| !line.contains("INITED"));
        let progress = Vec::from_iter(lines.filter_map(|line| {
            let (count, rest) = line.strip_prefix('#')?.split_once('\t')?;
            Some((count, rest.split_once("cov: ")?.1.split(' ').next()?))
        }));
        let [(_, first), (count, edges)] =
            [progress.first(), progress.last()].map(|line| line.copied().unwrap_or(("0", "0")));
        let finding = format!("  finding: see {}", self.log.display());
        let finding = if passed { "" } else { &finding };
        println!("{:10} {count:>12} {edges:>8} {first:>9}{finding}", self.name);
        Ok(passed)
    }
}
