//! Takes one figure from one contender. Every speed comes back as seconds for one operation.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use xtask::{cc, confine, job};

use super::measure::{Limit, Measure, Mode, UcxSetup};
use super::roce_rows::Guest;
use super::srp_rows;
use crate::umlx5::Umlx5;
use crate::{perftest, setup};

/// The programs that measures run.
pub(super) struct Contenders {
    umlx5: Umlx5,
    /// Where UCX's programs are; empty to find them on the path.
    ucx: PathBuf,
    host_probes: PathBuf,
    device_probes: PathBuf,
    guest: Guest,
    /// Where both ends run, if they must share a core.
    core: usize,
}

/// Where the server and the client are, with RoCEv2.
const ADDRESSES: [&str; 2] = ["127.0.47.1", "127.0.47.2"];

pub(crate) fn compile_device_probes(output: &Path) -> Result<()> {
    let sources = xtask::workspace().join("xtask/probes");
    cc::compile_connection_cases(
        &["device.c", "connections.c", "keys.c", "shapes.c"].map(|name| sources.join(name)),
        output,
    )
}

impl Contenders {
    pub(super) fn prepare() -> Result<Self> {
        let conda_ucx = setup::conda_prefix()?;
        let debian_ucx = conda_ucx.is_none().then_some("ucx-utils");
        setup::install_packages(
            &[setup::TO_RUN, setup::TO_COMPILE, debian_ucx.as_slice()].concat(),
        )?;

        let sources = xtask::workspace().join("xtask/probes");
        let built = setup::target_folder().join("probes");
        fs::create_dir_all(&built)?;
        let (host_probes, device_probes) = (built.join("host"), built.join("device"));
        cc::compile(&[sources.join("host.c")], &host_probes)?;
        compile_device_probes(&device_probes)?;
        let api_probes = "build --release --package xtask --example api-probe";
        setup::run_visibly(setup::cargo().args(api_probes.split(' ')))?;
        let ucx = conda_ucx.map(|prefix| prefix.join("bin")).unwrap_or_default();
        Ok(Self {
            umlx5: Umlx5::build()?,
            ucx,
            host_probes,
            device_probes,
            guest: Guest::default(),
            core: confine::current_core(),
        })
    }

    pub(super) fn ucx_version(&self) -> Result<String> {
        let report = job::run(Command::new(self.ucx.join("ucx_info")).arg("-v"))?.stdout;
        let version = report.lines().next().and_then(|line| line.split_whitespace().last());
        version.map(String::from).context("ucx_info printed no version")
    }

    /// The seconds that a cache line takes to pass from one core to another, just now.
    pub(super) fn crossing_time(&self) -> Result<f64> {
        probe(Command::new(&self.host_probes), "crossing", None)
    }

    pub(super) fn take(&self, measure: &Measure) -> Result<f64> {
        match *measure {
            Measure::Perftest { program, mode, length, iterations, limit } => {
                let [server, client] = ADDRESSES.map(|address| {
                    let mut command = self.confined(program.as_ref(), mode, address, limit);
                    command.args(perftest::arguments(program, length, iterations));
                    command.args(mode.options().split_whitespace());
                    command
                });
                let [_, client] = job::run_pair(server, client)?;
                perftest::seconds_each(program, &client.stdout)
            }
            Measure::Ucx { test, length, iterations, setup } => {
                let warm_up = iterations / 10;
                let arguments = format!("-t {test} -s {length} -n {iterations} -w {warm_up} -f -v");
                let mut client = self.ucx_perftest(setup);
                client.args(arguments.split(' '));
                let [_, client] = job::run_pair(self.ucx_perftest(setup), client)?;
                ucx_seconds_each(&client.stdout).with_context(|| format!("no result in {client}"))
            }
            Measure::HostProbe { name, length, under_umlx5: false } => {
                probe(Command::new(&self.host_probes), name, length)
            }
            Measure::HostProbe { name, length, under_umlx5: true } => {
                probe(self.umlx5.command(&self.host_probes), name, length)
            }
            Measure::DeviceProbe { name, length } => {
                probe(self.umlx5.command(&self.device_probes), name, length)
            }
            Measure::Shape { name, length, setting } => {
                let mut command = self.umlx5.command(&self.device_probes);
                command.envs(setting.map(|(variable, value)| (variable, value.to_string())));
                probe(command, name, Some(length))
            }
            Measure::ApiProbe { name, length, threads } => {
                let mut command = api_probe(&self.umlx5);
                command.env("THREADS", threads.to_string());
                probe(command, name, Some(length))
            }
            Measure::InGuest { who, program, .. } => self.guest.take(&self.umlx5, who, program),
            Measure::Disk { storage, length } => srp_rows::take(&self.umlx5, storage, length),
        }
    }

    /// perftest never looks at what it moved, so this makes a transfer of the same shape that does.
    pub(super) fn verify(&self, measure: &Measure) -> Result<()> {
        if let Measure::Perftest { program, mode, length, limit, .. } = *measure {
            let kind = match mode {
                Mode::Datagrams => "_ud",
                Mode::Dynamic => "_dc",
                _ => "",
            };
            let mut command = self.confined(&self.device_probes, mode, ADDRESSES[0], limit);
            if matches!(mode, Mode::Roce) {
                let peer = self.umlx5.on_ethernet(ADDRESSES[1]);
                let words: Vec<_> =
                    [peer.get_program()].into_iter().chain(peer.get_args()).collect();
                command.env("PEER_WRAPPER", words.join(OsStr::new(" ")));
            }
            job::run(
                command.arg(format!("like_{program}{kind}")).env("LENGTH", length.to_string()),
            )?;
        }
        Ok(())
    }

    fn confined(&self, program: &Path, mode: Mode, address: &str, limit: Limit) -> Command {
        let mut command = self.umlx5.command(program);
        if matches!(mode, Mode::Roce) {
            command = self.umlx5.on_ethernet(address);
            command.arg(program);
        }
        match limit {
            Limit::Free => {}
            Limit::Denied => confine::deny_process_vm(&mut command),
            Limit::OneCore => confine::to_core(&mut command, self.core),
        }
        command
    }

    fn ucx_perftest(&self, setup: UcxSetup) -> Command {
        let program = self.ucx.join("ucx_perftest");
        let mut command = match setup {
            UcxSetup::RcVerbs | UcxSetup::RcMlx5 => self.umlx5.command(program),
            _ => Command::new(program),
        };
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"UCX_") {
                command.env_remove(name);
            }
        }
        let transports = match setup {
            UcxSetup::SharedMemory => "sm,self",
            // Given all of `sm`, UCX 1.22 copies by system call even between its own buffers.
            UcxSetup::TwoCopy | UcxSetup::OwnBuffers => "posix,self",
            UcxSetup::Tcp => "tcp",
            // UCX sets connections up over datagrams.
            UcxSetup::RcVerbs => "rc_verbs,ud_verbs:aux",
            UcxSetup::RcMlx5 => "rc_mlx5,ud_verbs:aux",
        };
        if setup == UcxSetup::Tcp {
            command.env("UCX_NET_DEVICES", "lo");
        }
        command.env("UCX_TLS", transports);
        if setup != UcxSetup::OwnBuffers {
            command.env("UCX_ALLOC_PRIO", "heap");
        }
        command
    }
}

/// The program of the probes in `probes/api`, on the fabric of `umlx5`.
pub(super) fn api_probe(umlx5: &Umlx5) -> Command {
    let mut command = Command::new(setup::target_folder().join("release/examples/api-probe"));
    command.env("UMLX5_FABRIC", umlx5.fabric());
    command
}

/// A probe's figure is the first line that it prints.
pub(super) fn probe(mut command: Command, name: &str, length: Option<u32>) -> Result<f64> {
    command.arg(name).envs(length.map(|length| ("LENGTH", length.to_string())));
    let outcome = job::run(&mut command)?;
    let figure = outcome.stdout.lines().next().and_then(|line| line.parse().ok());
    figure.with_context(|| format!("no result in {outcome}"))
}

/// From the overall message rate or the overall time, whichever is printed with more digits. A latency
/// test counts one way as a message.
fn ucx_seconds_each(report: &str) -> Option<f64> {
    let figures =
        |line: &str| line.split(',').map(|it| it.trim().parse().ok()).collect::<Option<Vec<f64>>>();
    let [_, _, _, microseconds, .., rate] = report.lines().rev().find_map(figures)?[..] else {
        return None;
    };
    let seconds = if rate > 1e3 * microseconds { rate.recip() } else { 1e-6 * microseconds };
    Some(seconds).filter(|seconds| seconds.is_normal())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_quick_nor_slow_runs_of_ucx_are_rounded_away() {
        let seconds = |line| ucx_seconds_each(&format!("iterations,latency\n{line}\n")).unwrap();
        assert_eq!(seconds("9,0.01,0.03,0.031,1.0,1.0,32000000,32000000"), 1.0 / 32e6);
        assert!((seconds("   5,0.2,220000.0,220000.0,4654.5,4654.5,5,5") - 0.22).abs() < 1e-9);
    }
}
