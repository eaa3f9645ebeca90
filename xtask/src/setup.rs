//! Installs what a task needs, and says so.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// The stock libraries and programs that run under umlx5.
pub(crate) const TO_RUN: &[&str] = &["ibverbs-providers", "ibverbs-utils", "perftest"];
/// What it takes to build the C cases and probes.
pub(crate) const TO_COMPILE: &[&str] = &["gcc", "libc6-dev", "libibverbs-dev", "librdmacm-dev"];

/// The tools and middleware that the tests run under umlx5.
pub(crate) const TO_TEST: &[&str] = &[
    "binutils",
    "gdb",
    "infiniband-diags",
    "iproute2",
    "libopenmpi-dev",
    "openmpi-bin",
    "rdmacm-utils",
    "sg3-utils",
    "tshark",
    "ucx-utils",
    "valgrind",
];

/// The programs that use an NBD export.
pub(crate) const TO_USE_DISKS: &[&str] = &["fio", "libnbd-bin", "qemu-utils"];
/// The storage servers that SRP is measured against, and their clients.
pub(crate) const DISK_PEERS: &[&str] = &["libiscsi-bin", "nbdkit", "tgt"];

/// The package that brings Linux's mlx5 headers, unless some kernel's are here already.
pub(crate) fn missing_kernel_headers() -> Option<&'static str> {
    let present = fs::read_dir("/usr/src").into_iter().flatten().flatten().any(|entry| {
        entry.file_name().to_string_lossy().starts_with("linux-headers-")
            && entry.path().join("include/linux/mlx5").is_dir()
    });
    (!present).then_some("linux-headers-generic")
}

/// Installs those of the Debian or Ubuntu `packages` that are missing.
pub(crate) fn install_packages(packages: &[&str]) -> Result<()> {
    if !is_on_path("apt-get") {
        eprintln!("xtask: no apt-get, so assuming the equivalents of {}", packages.join(" "));
        return Ok(());
    }
    let missing: Vec<_> = packages.iter().copied().filter(|name| !is_installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("xtask: installing {} with apt-get", missing.join(" "));
    // One unreachable source fails the update, though the others may have all that is needed.
    if let Err(error) = run_visibly(apt_get().arg("update")) {
        eprintln!("xtask: {error:#}; trying the package lists at hand");
    }
    run_visibly(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(missing))
}

fn is_installed(package: &str) -> bool {
    let query = Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}\n", package])
        .output();
    query
        .is_ok_and(|query| String::from_utf8_lossy(&query.stdout).lines().any(|s| s == "installed"))
}

/// Runs its arguments as root. They may start with variables, as for `env`.
pub(crate) fn as_root() -> Command {
    Command::new(if rustix::process::geteuid().is_root() { "env" } else { "sudo" })
}

fn apt_get() -> Command {
    let mut command = as_root();
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
    command
}

/// The prefix of conda-forge's newer rdma-core and UCX, installed on first use, or `None` without
/// micromamba.
pub(crate) fn conda_prefix() -> Result<Option<PathBuf>> {
    const PACKAGES: [&str; 2] = ["rdma-core=65", "ucx=1.22"];
    let prefix = target_folder().join("conda").join(PACKAGES.join("-").replace('=', "-"));
    // Written last, so that an interrupted installation is repeated.
    let stamp = prefix.join(".complete");
    if !stamp.exists() {
        if !is_on_path("micromamba") {
            return Ok(None);
        }
        eprintln!(
            "xtask: installing {} from conda-forge in {}",
            PACKAGES.join(" "),
            prefix.display()
        );
        if prefix.exists() {
            fs::remove_dir_all(&prefix)?;
        }
        run_visibly(
            Command::new("micromamba")
                .args(["create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"])
                .arg("--prefix")
                .arg(&prefix)
                .args(PACKAGES),
        )?;
        fs::write(stamp, "")?;
    }
    Ok(Some(prefix))
}

fn is_on_path(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

/// Cargo's output folder, two levels above this executable.
pub(crate) fn target_folder() -> PathBuf {
    let executable = env::current_exe().expect("/proc is mounted");
    executable.ancestors().nth(2).map(Path::to_owned).expect("cargo built this executable")
}

/// The cargo that started us, set to work on this checkout.
pub(crate) fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(xtask::workspace()).env("CARGO_TARGET_DIR", target_folder());
    command
}

/// Runs `command` on our terminal, with no deadline.
pub(crate) fn run_visibly(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed ({status})");
    Ok(())
}
