//! `umlx5 completions` and `umlx5 manual`, both made from the definition of the command line.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::Cli;

/// Print the script that completes umlx5's commands and options in a shell
#[derive(clap::Args)]
#[command(after_help = "In bash: source <(umlx5 completions bash)")]
pub(crate) struct Completions {
    /// The shell that will read it
    #[arg(ignore_case = true)]
    shell: Shell,
}

impl Completions {
    pub(crate) fn execute(self) -> Result<()> {
        // The generator panics if a write fails.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "umlx5", &mut script);
        io::stdout().write_all(&script).context("cannot write to standard output")
    }
}

/// Write a manual page for each command
#[derive(clap::Args)]
pub(crate) struct Manual {
    /// Where they go, such as ~/.local/share/man/man1. It is made if need be
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

impl Manual {
    pub(crate) fn execute(self) -> Result<()> {
        fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &self.folder))
            .with_context(|| format!("cannot write the manual pages in {}", self.folder.display()))
    }
}
