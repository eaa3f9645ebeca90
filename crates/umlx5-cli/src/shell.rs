//! `umlx5 env`: the variables of `umlx5 run`, as shell commands.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};

use crate::launch::Launch;

/// Print the variables that put a program on the device, where a test runner clears the environment
#[derive(clap::Args)]
#[command(after_help = "In a POSIX shell: eval \"$(umlx5 env)\"")]
pub(crate) struct Env {
    #[command(flatten)]
    launch: Launch,
}

impl Env {
    pub(crate) fn execute(self) -> Result<()> {
        let mut script = Vec::new();
        // This process ends at once, so it can be nobody's tracer.
        for (name, value) in self.launch.prepare(|| Ok(String::new()))?.1 {
            // Between single quotes, only a single quote means anything.
            let pieces: Vec<_> = value.as_bytes().split(|&byte| byte == b'\'').collect();
            let quoted = pieces.join(&br"'\''"[..]);
            script.extend([b"export ", name.as_bytes(), b"='", &quoted, b"'\n"].concat());
        }
        io::stdout().write_all(&script).context("cannot write to standard output")
    }
}
