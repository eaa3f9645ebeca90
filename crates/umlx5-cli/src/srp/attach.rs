//! `umlx5 srp attach`.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use umlx5_srp::nbd::Export;
use umlx5_srp::{Registration, Timeouts};

use super::{Remote, stop_signals, values};
use crate::failure::one_line;

/// Offer a target's disk on a Unix socket, for qemu, nbdcopy or fio, until interrupted
#[derive(clap::Args)]
pub(crate) struct Attach {
    /// The NBD socket to make. Only its owner can open it
    #[arg(long, value_name = "SOCKET")]
    nbd: PathBuf,

    /// Which of the target's disks, as `umlx5 srp info` lists them
    #[arg(long, value_name = "N", default_value = "0", allow_negative_numbers = true)]
    lun: u16,

    /// How memory is opened to the target [default: fast, if the card has it]
    #[arg(long, value_name = "KIND", ignore_case = true)]
    registration: Option<Kind>,

    /// How long requests wait for a target that is gone, before they fail [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, allow_negative_numbers = true)]
    patience: Option<Duration>,

    #[command(flatten)]
    remote: Remote,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    Fast,
    Fmr,
}

impl Attach {
    pub(super) fn execute(self) -> Result<()> {
        let (device, address) = (self.remote.device.open_device()?, self.remote.address);
        // First, since the login would end that of another process on the same socket.
        let export = Export::bind(&self.nbd)?;
        let mut timeouts = Timeouts::default();
        timeouts.patience = self.patience.unwrap_or(timeouts.patience);
        // A client may send its writes again to our successor, whose login must then wait for ours.
        let (host, socket) = (rustix::system::uname(), export.path().canonicalize()?);
        let name = [host.nodename().to_bytes(), socket.as_os_str().as_bytes()].concat();
        let options = self.remote.options().lun(self.lun).timeouts(timeouts).name(name);
        let options = match self.registration {
            Some(Kind::Fast) => options.registration(Registration::Fast),
            Some(Kind::Fmr) => options.registration(Registration::Fmr),
            None => options,
        };
        let disk = options.connect(&device, address).map_err(one_line);
        let disk = disk.with_context(|| format!("cannot attach {address}"))?;

        let mut signals = stop_signals()?;
        let watch = signals.handle();
        writeln!(io::stdout(), "{}: {}", values::describe(disk.info()), uri(export.path()))?;
        thread::scope(|scope| {
            scope.spawn(|| signals.forever().for_each(|_| export.stop()));
            let served = export.serve(disk);
            watch.close();
            Ok(served?)
        })
    }
}

/// How NBD clients name the socket.
fn uri(socket: &Path) -> String {
    let escape = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    format!(
        "nbd+unix:///?socket={}",
        String::from_iter(socket.as_os_str().as_bytes().iter().map(escape))
    )
}
