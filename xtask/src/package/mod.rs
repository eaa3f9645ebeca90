//! The .deb and the tarball. Both hold the same files, laid out under a prefix.

mod copyright;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::job;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Packs `executable` for unpacking over a prefix such as `~/.local`. Returns the file, in `folder`.
pub fn tarball(executable: &Path, folder: &Path) -> Result<PathBuf> {
    let (stage, name) = (TempDir::new()?, format!("umlx5-{VERSION}-x86_64-linux"));
    install(executable, &stage.path().join(&name), "site-functions")?;
    make_public(stage.path())?;

    fs::create_dir_all(folder)?;
    let file = folder.join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    tar.args(["--create", "--gzip", "--sort=name", "--owner=root:0", "--group=root:0", "--file"]);
    job::run(tar.arg(&file).arg("--directory").arg(stage.path()).arg(name))?;
    Ok(file)
}

/// Packs `executable` for Debian and Ubuntu. Returns the file, in `folder`.
pub fn deb(executable: &Path, folder: &Path) -> Result<PathBuf> {
    let stage = TempDir::new()?;
    let root = stage.path();
    install(executable, &root.join("usr"), "vendor-completions")?;
    let sums = shell(root, "find usr -type f -exec md5sum {} + | sort -k 2")?;
    write(&root.join("DEBIAN/md5sums"), &sums)?;
    write(&root.join("DEBIAN/control"), &control(root)?)?;
    make_public(root)?;

    fs::create_dir_all(folder)?;
    let file = folder.join(format!("umlx5_{VERSION}_amd64.deb"));
    // Ubuntu's default is zstd, which not every dpkg reads.
    let options = ["--build", "--root-owner-group", "-Zgzip", "-z6"];
    job::run(Command::new("dpkg-deb").args(options).arg(root).arg(&file))?;
    Ok(file)
}

fn control(root: &Path) -> Result<String> {
    let kibibytes = shell(root, "du --summarize --apparent-size -k usr | cut -f 1")?;
    // dpkg-shlibdeps would not see the library inside the executable.
    let versions = shell(root, r"grep -aoE 'GLIBC_2\.[0-9]+' usr/bin/umlx5 | cut -d . -f 2")?;
    let glibc = versions.lines().filter_map(|minor| minor.parse::<u32>().ok()).max();
    let (kibibytes, glibc) = (kibibytes.trim(), glibc.context("umlx5 is not linked with glibc")?);
    // The `srp` commands need no rdma-core, so that is only recommended.
    Ok(format!(
        "Package: umlx5
Version: {VERSION}
Architecture: amd64
Maintainer: The umlx5 contributors
Installed-Size: {kibibytes}
Depends: libc6 (>= 2.{glibc}), libgcc-s1
Recommends: ibverbs-providers (>= 29), librdmacm1
Suggests: ibverbs-utils, perftest, rdmacm-utils
Section: net
Priority: optional
Description: mlx5 RDMA driver in user space, with a software ConnectX
 Unmodified RDMA programs run under umlx5 with no card, root or kernel module.
 They use the stock libibverbs and libmlx5, and reach each other through shared
 memory or RoCEv2. It explains failed transfers, injects faults, and serves and
 reaches disks over SRP.
"
    ))
}

/// Fills `prefix`. Debian has a `zsh_folder` of its own.
fn install(executable: &Path, prefix: &Path, zsh_folder: &str) -> Result<()> {
    let (umlx5, share) = (prefix.join("bin/umlx5"), prefix.join("share"));
    job::run(Command::new("install").args(["-D", "--strip"]).arg(executable).arg(&umlx5))?;

    job::run(Command::new(&umlx5).arg("manual").arg(share.join("man/man1")))?;
    shell(&share, "gzip --best --no-name man/man1/*")?;
    for (name, file) in [
        ("bash", "bash-completion/completions/umlx5"),
        ("fish", "fish/vendor_completions.d/umlx5.fish"),
        ("zsh", &format!("zsh/{zsh_folder}/_umlx5")),
    ] {
        let script = job::run(Command::new(&umlx5).args(["completions", name]))?.stdout;
        write(&share.join(file), &script)?;
    }

    let documents = share.join("doc/umlx5");
    write(&documents.join("copyright"), &copyright::text()?)?;
    let pages = ["README.md", "docs"].map(|name| crate::workspace().join(name));
    job::run(Command::new("cp").arg("--recursive").args(pages).arg(documents))?;
    Ok(())
}

/// Undoes whatever umask the files were made under.
fn make_public(folder: &Path) -> Result<()> {
    shell(folder, "chmod -R u=rwX,go=rX .").map(drop)
}

fn shell(folder: &Path, script: &str) -> Result<String> {
    let mut bash = Command::new("bash");
    Ok(job::run(bash.args(["-o", "pipefail", "-c", script]).current_dir(folder))?.stdout)
}

fn write(file: &Path, text: &str) -> Result<()> {
    fs::create_dir_all(file.parent().context("a file is in a folder")?)?;
    Ok(fs::write(file, text)?)
}
