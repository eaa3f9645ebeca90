//! `umlx5 srp`: serving and reaching disks.

mod attach;
mod info;
mod serve;
mod values;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGPIPE, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use umlx5_srp::InitiatorOptions;

use crate::device_options::DeviceOptions;
use crate::failure::printable;

/// Serve disks over the SCSI RDMA Protocol, or reach them
#[derive(clap::Subcommand)]
pub(crate) enum Srp {
    Serve(serve::Serve),
    Attach(attach::Attach),
    Info(info::Info),
}

impl Srp {
    pub(crate) fn execute(self) -> Result<()> {
        if log::set_logger(&StandardError).is_ok() {
            log::set_max_level(log::LevelFilter::Info);
        }
        match self {
            Self::Serve(serve) => serve.execute(),
            Self::Attach(attach) => attach.execute(),
            Self::Info(info) => info.execute(),
        }
    }
}

/// The options that find a target.
#[derive(clap::Args)]
struct Remote {
    /// Where the target listens
    #[arg(value_name = "ADDR:PORT", value_parser = values::socket_address)]
    address: SocketAddr,

    /// The target's GUID, which Linux's target needs and ours checks if it is given
    #[arg(long, value_name = "HEX", value_parser = values::guid)]
    guid: Option<u64>,

    #[command(flatten)]
    device: DeviceOptions,
}

impl Remote {
    fn options(&self) -> InitiatorOptions {
        InitiatorOptions::new().guid(self.guid.unwrap_or(0))
    }
}

struct StandardError;

impl log::Log for StandardError {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let line = format!("umlx5: {}\n", printable(&record.args().to_string()));
        let _ = io::stderr().write_all(line.as_bytes());
    }

    fn flush(&self) {}
}

/// The signals that end a server. A second one ends it at once. A closed log does not, nor a write past
/// the limit on file sizes.
fn stop_signals() -> Result<Signals> {
    for signal in [SIGPIPE, SIGXFSZ] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let is_stopping = Arc::default();
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, Arc::clone(&is_stopping))?;
        signal_hook::flag::register(signal, Arc::clone(&is_stopping))?;
    }
    Ok(Signals::new([SIGINT, SIGTERM])?)
}
