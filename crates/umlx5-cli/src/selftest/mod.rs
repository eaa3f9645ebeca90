//! `umlx5 selftest`: checks a device through the Rust API, and times its registrations.

mod checks;

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use umlx5::cache::Profile;
use umlx5::{Access, Buffer, Device, Domain, soft};

const SIZES: [(usize, &str); 2] = [(4 << 10, "4 KiB"), (256 << 10, "256 KiB")];
/// Few enough to stay under the usual limit on locked memory.
const REGIONS: u32 = 16;

/// Check registration and transfers on a device, and time the key cache
#[derive(clap::Args)]
pub(crate) struct Selftest {
    /// An mlx5 device of rdma-core, or `software` [default: the first that there is]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
}

impl Selftest {
    pub(crate) fn execute(self) -> Result<()> {
        let name = self.device.unwrap_or_else(|| Device::names().swap_remove(0));
        let (name, fabric) = (name.trim(), tempfile::tempdir().context("cannot make a fabric")?);
        let (options, way) = match name.eq_ignore_ascii_case(soft::NAME) {
            true => (Device::options().fabric(fabric.path()), "built in"),
            false => (Device::options().name(name), "through rdma-core"),
        };
        // With no keys made ahead, the cache is sure to miss at first.
        let open = || options.clone().cache_profile(Profile::Empty).open();
        let (device, mut out) = (open().map_err(|error| anyhow!("{error}"))?, io::stdout().lock());
        let (hardware, port) = (device.hardware()?, device.port()?);
        let ([major, minor, patch], model) = (hardware.firmware, hardware.pci_device);
        let link = if port.lid == 0 { "RoCEv2" } else { "InfiniBand" };
        writeln!(
            out,
            "{name}, {way}: PCI device {model:#x}, firmware {major}.{minor}.{patch}, {link}"
        )?;
        ensure!(port.active, "the port of {name} is not active");

        let (domain, mut failures) = (device.domain()?, 0);
        for (title, check) in checks::ALL {
            match check(&domain) {
                Ok(()) => writeln!(out, "ok      {title}")?,
                Err(error) => {
                    failures += 1;
                    writeln!(out, "FAILED  {title}: {error}")?;
                }
            }
        }
        ensure!(failures == 0, "{failures} of {} checks failed", checks::ALL.len());

        writeln!(out, "\nRegistering pinned memory   without the cache      with the cache")?;
        for (length, title) in SIZES {
            let [missing, hitting] = time_registrations(&open()?.domain()?, length)?;
            writeln!(out, "{title:25} {missing} {hitting}")?;
        }
        Ok(())
    }
}

/// Times the same registrations twice. The second time, the cache has the keys of the first.
fn time_registrations(domain: &Domain, length: usize) -> Result<[String; 2]> {
    let allocate = |_| domain.allocate(length).and_then(|it| domain.prepare(&it).map(|()| it));
    let mut buffers = (0..REGIONS).map(allocate).collect::<Result<Vec<Buffer>, _>>()?;
    let mut round = || -> Result<String> {
        let (commands, mut times) = (domain.device().commands(), Vec::<Duration>::new());
        let mut regions = Vec::new();
        for buffer in buffers.drain(..) {
            let start = Instant::now();
            regions.push(domain.register(buffer, Access::WRITE).map_err(umlx5::Error::from)?);
            times.push(start.elapsed());
        }
        let commands = (domain.device().commands() - commands) / u64::from(REGIONS);
        for region in regions {
            buffers.push(region.deregister().map_err(umlx5::Error::from)?);
        }
        times.sort();
        let median = times[times.len() / 2].as_secs_f64() * 1e6;
        Ok(format!("{median:9.2} µs, {commands} cmd"))
    };
    Ok([round()?, round()?])
}
