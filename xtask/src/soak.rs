//! `cargo xtask soak`: builds and runs the program in `xtask/soak`.

use std::process::Command;

use anyhow::Result;

use crate::setup;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How long to make trouble
    #[arg(long, value_name = "N", default_value_t = 600)]
    seconds: u32,

    /// Chooses the traffic and the trouble. The default is a new one each time
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

/// It is a debug build, so that an overflow or a broken assertion ends the run too.
pub(crate) fn run(options: &Options) -> Result<()> {
    setup::run_visibly(setup::cargo().args(["build", "--workspace", "--example", "soak"]))?;
    let mut soak = Command::new(setup::target_folder().join("debug/examples/soak"));
    soak.arg(options.seconds.to_string()).args(options.seed.map(|seed| seed.to_string()));
    setup::run_visibly(&mut soak)
}
