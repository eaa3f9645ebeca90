//! Runs the C cases in `trouble/`, which make mistakes or meet faults.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use xtask::cc;
use xtask::job::Outcome;

use crate::sandbox::Sandbox;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("trouble");
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stock/trouble");
    // Unoptimised, so that every caller has a frame in a backtrace.
    let compile = |sources: Vec<_>| cc::compile_cases_with(&sources, &["-O0"], &program);
    cc::sources_in(&folder).and_then(compile).unwrap();
    program
});

/// The case `name` under `umlx5 run` with `options`, on the fabric `f`.
pub(crate) fn case(sandbox: &Sandbox, options: &str, name: &str) -> Result<Command> {
    if !sandbox.path("trouble").exists() {
        sandbox.import(&PROGRAM)?;
    }
    Ok(sandbox.umlx5(&format!("run --fabric f {options} ./trouble {name}")))
}

/// Correct programs get no word from umlx5.
pub(crate) fn unremarked(sides: [Outcome; 2]) -> Result<[Outcome; 2]> {
    for side in &sides {
        ensure!(!side.stderr.contains("umlx5: "), "{side}");
    }
    Ok(sides)
}
