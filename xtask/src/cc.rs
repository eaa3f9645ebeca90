//! Compiles the C programs that drive the stock libibverbs and libmlx5.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::job;

/// Builds `sources` into the program `output`.
pub fn compile(sources: &[PathBuf], output: &Path) -> Result<()> {
    compile_with(sources, &[], output)
}

/// As [`compile`], with more `flags` for the compiler.
pub fn compile_with(sources: &[PathBuf], flags: &[&str], output: &Path) -> Result<()> {
    job::run(
        Command::new("cc")
            .args(["-std=gnu11", "-D_GNU_SOURCE", "-O2", "-g", "-Wall", "-Wextra", "-Werror", "-I"])
            .arg(harness())
            .args(flags)
            .args(sources)
            .args(["-pthread", "-libverbs", "-lmlx5", "-o"])
            .arg(output),
    )
    .context("cannot compile against libibverbs; `cargo xtask test` installs what that takes")?;
    Ok(())
}

/// Builds the cases in `sources` into one program, around the two-process harness.
pub fn compile_cases(sources: &[PathBuf], output: &Path) -> Result<()> {
    compile_cases_with(sources, &[], output)
}

/// As [`compile_cases`], with more `flags` for the compiler.
pub fn compile_cases_with(sources: &[PathBuf], flags: &[&str], output: &Path) -> Result<()> {
    compile_with(&[sources, &sources_in(&harness())?].concat(), flags, output)
}

/// As [`compile_cases`], with librdmacm and the harness's short forms of its calls.
pub fn compile_connection_cases(sources: &[PathBuf], output: &Path) -> Result<()> {
    let sources = [sources, &sources_in(&harness().join("rdmacm"))?].concat();
    compile_cases_with(&sources, &["-Wl,--no-as-needed", "-lrdmacm"], output)
}

/// The C files in `folder`.
pub fn sources_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut sources = Vec::new();
    for entry in fs::read_dir(folder)? {
        sources.push(entry?.path());
    }
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "c"));
    sources.sort();
    Ok(sources)
}

fn harness() -> PathBuf {
    crate::workspace().join("crates/umlx5-cli/tests/stock/harness")
}
