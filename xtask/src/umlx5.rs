//! A build of `umlx5`, and a fabric of its own to run programs on.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::setup;

pub(crate) struct Umlx5 {
    executable: PathBuf,
    scratch: TempDir,
}

impl Umlx5 {
    pub(crate) fn build() -> Result<Self> {
        Self::built_by("build --release --package umlx5-cli", "release")
    }

    /// The build that the tests use, which is quicker to make and checks more.
    pub(crate) fn build_for_tests() -> Result<Self> {
        Self::built_by("test --quiet --workspace --test stock --no-run", "debug")
    }

    fn built_by(arguments: &str, profile: &str) -> Result<Self> {
        setup::run_visibly(setup::cargo().args(arguments.split(' ')))?;
        let scratch = xtask::scratch_folder()?;
        Ok(Self { executable: setup::target_folder().join(profile).join("umlx5"), scratch })
    }

    pub(crate) fn executable(&self) -> &Path {
        &self.executable
    }

    /// `umlx5 run --`, on a fabric of its own with RoCEv2 at `address`.
    pub(crate) fn on_ethernet(&self, address: &str) -> Command {
        let mut command = Command::new(&self.executable);
        command.args(["run", "--roce", address, "--fabric"]).arg(self.scratch.path().join(address));
        command.arg("--");
        command
    }

    pub(crate) fn fabric(&self) -> PathBuf {
        self.scratch.path().join("fabric")
    }

    /// `umlx5` with `words`, on the fabric.
    pub(crate) fn subcommand(&self, words: &[&str]) -> Command {
        let mut command = Command::new(&self.executable);
        command.args(words).arg("--fabric").arg(self.fabric());
        command
    }

    /// `umlx5 run -- program`.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.subcommand(&["run"]);
        command.arg("--").arg(program);
        command
    }
}
