//! Builds the preloaded library for the executable to carry, since `cargo install` ships nothing
//! else.
//!
//! Cargo cannot yet depend on another package's `cdylib`, so this runs a second Cargo. That build
//! is always optimised, and has its own target folder because the outer one is locked.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn main() -> Result<(), Box<dyn Error>> {
    // Clippy produces no executable, and under it the source does not ask for the library.
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    if env::var_os("CLIPPY_ARGS").is_some() {
        return Ok(());
    }

    let workspace = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..");
    let target = env::var("TARGET")?;
    // Beside this run's own folder, so that checking, documenting and testing share one build.
    let target_dir = Path::new(&env::var("OUT_DIR")?).join("../../umlx5-preload");
    // A debug build should be quick to make again.
    let quick =
        [("LTO", "off"), ("CODEGEN_UNITS", "64"), ("INCREMENTAL", "true"), ("OPT_LEVEL", "2")];
    let quick = if env::var("PROFILE")? == "debug" { &quick[..] } else { &[] };
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--release", "--locked", "--package", "umlx5-preload", "--target", &target])
        .current_dir(&workspace)
        .env("CARGO_TARGET_DIR", &target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .envs(quick.iter().map(|(name, value)| (format!("CARGO_PROFILE_RELEASE_{name}"), value)))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .stdout(io::stderr())
        .status()?;
    if !status.success() {
        return Err(format!("building umlx5-preload failed: {status}").into());
    }

    let library = target_dir.join(target).join("release/libumlx5_preload.so");
    let mut hasher = DefaultHasher::new();
    hasher.write(&fs::read(&library)?);
    println!("cargo::rustc-env=UMLX5_PRELOAD_PATH={}", library.display());
    println!("cargo::rustc-env=UMLX5_PRELOAD_HASH={:016x}", hasher.finish());

    let sources = prerequisites(&fs::read_to_string(library.with_extension("d"))?);
    let manifests = sources
        .iter()
        .filter(|source| source.ends_with("src/lib.rs"))
        .filter_map(|root| Some(root.parent()?.with_file_name("Cargo.toml")));
    let shared = ["Cargo.toml", "Cargo.lock"].map(|name| workspace.join(name));
    for input in manifests.chain(shared).chain(sources.iter().cloned()) {
        println!("cargo::rerun-if-changed={}", input.display());
    }
    Ok(())
}

/// The files after the colon in a Makefile rule, where a backslash protects a space.
fn prerequisites(rule: &str) -> Vec<PathBuf> {
    let rule = rule.replace("\\ ", "\0");
    rule.split_whitespace().skip(1).map(|file| file.replace('\0', " ").into()).collect()
}
