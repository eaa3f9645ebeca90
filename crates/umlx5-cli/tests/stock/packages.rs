//! The packages of `cargo xtask package`, made of this build.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use xtask::{job, package};

use crate::run::assert_refused;
use crate::sandbox::Sandbox;

fn shell(sandbox: &Sandbox, script: &str) -> Result<String> {
    Ok(job::run(sandbox.outside("bash").args(["-ec", script]))?.stdout)
}

/// `listing` is the archive's, as `tar -tv` gives it.
fn check_unpacked(sandbox: &Sandbox, prefix: &str, listing: &str) -> Result<()> {
    let sound = ["drwxr-xr-x root/root", "-rwxr-xr-x root/root", "-rw-r--r-- root/root"];
    ensure!(listing.lines().all(|line| sound.iter().any(|it| line.starts_with(it))), "{listing}");

    let side = || {
        let mut command = sandbox.outside(sandbox.path(prefix).join("bin/umlx5"));
        command.args("run --fabric fabric -- ib_write_bw -F -n 10".split(' '));
        command
    };
    let [_, client] = job::run_pair(side(), side())?;
    ensure!(client.stdout.contains("BW average"), "{client}");

    let page = shell(sandbox, &format!("zcat {prefix}/share/man/man1/umlx5-srp-serve.1.gz"))?;
    ensure!(page.contains(r"\-\-listen"), "{page}");
    let offered = shell(
        sandbox,
        &format!(
            "source {prefix}/share/bash-completion/completions/umlx5
            COMP_WORDS=(umlx5 run --req) COMP_CWORD=2; _umlx5 umlx5 --req run; echo ${{COMPREPLY[*]}}
            grep -l require-traffic {prefix}/share/{{zsh/*/_umlx5,fish/*/umlx5.fish}} | wc -l"
        ),
    )?;
    assert_eq!(offered, "--require-traffic\n2\n");

    let copyright = fs::read_to_string(sandbox.path(prefix).join("share/doc/umlx5/copyright"))?;
    for words in
        ["Permission is hereby granted", "END OF TERMS", "\nzerocopy ", "Simonas Kazlauskas"]
    {
        ensure!(copyright.contains(words), "the copyright file lacks {words:?}");
    }
    ensure!(!copyright.contains("shuttle"), "it lists a crate that only tests use");
    Ok(())
}

fn executable() -> &'static Path {
    env!("CARGO_BIN_EXE_umlx5").as_ref()
}

#[test]
fn the_tarball_unpacks_to_a_working_prefix() -> Result<()> {
    let sandbox = Sandbox::new()?;
    fs::rename(package::tarball(executable(), &sandbox.path("new"))?, sandbox.path("tarball"))?;
    let listing = shell(&sandbox, "mkdir local; tar -xvvf tarball --strip-components=1 -C local")?;
    check_unpacked(&sandbox, "local", &listing)
}

#[test]
fn the_deb_unpacks_to_a_working_prefix() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let deb = package::deb(executable(), &sandbox.path("new"))?;
    let depends = job::run(Command::new("dpkg-deb").arg("--field").arg(&deb).arg("Depends"))?;
    ensure!(depends.stdout.starts_with("libc6 (>= 2.") && depends.stderr.is_empty(), "{depends}");
    fs::rename(deb, sandbox.path("deb"))?;
    shell(&sandbox, "dpkg-deb --raw-extract deb root; cd root; md5sum --check DEBIAN/md5sums")?;
    check_unpacked(&sandbox, "root/usr", &shell(&sandbox, "dpkg-deb --contents deb")?)
}

#[test]
fn an_unknown_shell_and_an_unwritable_folder_are_named() -> Result<()> {
    let sandbox = Sandbox::new()?;
    assert_refused(&mut sandbox.umlx5("completions csh"), 125, "possible values: bash")?;
    assert_refused(&mut sandbox.umlx5("manual umlx5/man1"), 125, "umlx5/man1")
}
