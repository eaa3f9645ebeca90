//! The rows of SRP: random reads at depth 32, of a file in the page cache.
//!
//! Each figure starts its own servers, so that none is running while another is measured.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;
use xtask::job::{self, Job};

use super::contenders::{api_probe, probe};
use super::measure::Measure;
use super::report::{Target, Unit};
use super::rows::{KIB, MIB, Row, footprint, versus};
use crate::setup;
use crate::umlx5::Umlx5;

const DEPTH: u32 = 32;
const SECONDS: u32 = 2;
const DISK: u64 = 256 << 20;
const HUGE_DISK: u64 = 1 << 40;
/// The fabric is the benchmark's own, so any port is free.
const ADDRESS: &str = "127.0.0.1:5555";
const ISCSI_NAME: &str = "iqn.2000-01.invalid:disk";

/// Who serves the disk, and who reads it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Storage {
    Api,
    Export,
    /// The peak resident bytes of the target and the export together, on a huge sparse disk.
    ExportMemory,
    Nbdkit,
    Tgt,
}

impl Storage {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Api => "srp api",
            Self::Export => "srp export",
            Self::ExportMemory => "srp memory",
            Self::Nbdkit => "nbdkit",
            Self::Tgt => "tgt",
        }
    }
}

pub(super) fn all() -> Vec<Row> {
    use Storage::{Api, Export, ExportMemory, Nbdkit, Tgt};
    let row = |ours, peer, length, unit, factor| {
        let [ours, peer] = [ours, peer].map(|storage| Measure::Disk { storage, length });
        versus(ours, peer, unit, Target::Faster(factor))
    };
    let memory = Measure::Disk { storage: ExportMemory, length: MIB };
    vec![
        row(Api, Nbdkit, 4 * KIB, Unit::Iops, 4.0),
        row(Export, Tgt, 4 * KIB, Unit::Iops, 2.0),
        row(Export, Tgt, MIB, Unit::Bandwidth { length: MIB }, 2.0),
        footprint(memory, Unit::Memory, f64::from(2 * DEPTH * MIB)),
    ]
}

/// A disk image, and a place for sockets.
struct Bench<'a> {
    umlx5: &'a Umlx5,
    folder: TempDir,
    length: u32,
}

/// The seconds that a read of `length` bytes takes, or the bytes of memory.
pub(super) fn take(umlx5: &Umlx5, storage: Storage, length: u32) -> Result<f64> {
    setup::install_packages(&[setup::TO_USE_DISKS, setup::DISK_PEERS].concat())?;
    let bench = Bench { umlx5, folder: TempDir::with_prefix("umlx5-xtask-")?, length };
    let disk = File::create(bench.path("disk"))?;
    if storage == Storage::ExportMemory {
        disk.set_len(HUGE_DISK)?
    } else {
        fill(&disk)?
    }
    match storage {
        Storage::Api => {
            let (_target, mut reader) = (bench.target()?, api_probe(umlx5));
            reader.env("TARGET", ADDRESS).env("DEPTH", DEPTH.to_string());
            probe(reader, "srp_read", Some(length))
        }
        Storage::Export => {
            let _servers = (bench.target()?, bench.export()?);
            let seconds = bench.fio()?;
            let mut compare = Command::new("qemu-img");
            compare.args(["compare", "-f", "raw", "-F", "raw"]);
            job::run(compare.arg(bench.path("disk")).arg(bench.uri()))?;
            Ok(seconds)
        }
        Storage::ExportMemory => {
            let servers = [bench.target()?, bench.export()?];
            bench.fio()?;
            servers.iter().map(peak_memory).sum()
        }
        Storage::Nbdkit => {
            let mut nbdkit = Command::new("nbdkit");
            nbdkit.args(["--foreground", "--unix"]).arg(bench.path("nbd"));
            let _server = bench.listening(nbdkit.arg("file").arg(bench.path("disk")))?;
            bench.fio()
        }
        Storage::Tgt => bench.iscsi(),
    }
}

/// Each word holds its own offset, which the probe checks.
fn fill(disk: &File) -> Result<()> {
    let mut writer = BufWriter::with_capacity(MIB as usize, disk);
    (0..DISK).step_by(8).try_for_each(|offset| writer.write_all(&offset.to_le_bytes()))?;
    writer.flush()?;
    // Otherwise the kernel would write it back during the run.
    Ok(disk.sync_data()?)
}

fn peak_memory(server: &Job) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/status", server.pid().as_raw_nonzero()))?;
    let kibibytes = number_after("VmHWM:", &status).context("the kernel gives no peak memory")?;
    Ok(kibibytes * f64::from(KIB))
}

/// The number that follows the last `label` in `text`.
fn number_after(label: &str, text: &str) -> Option<f64> {
    text.rsplit_once(label)?.1.split_whitespace().next()?.parse().ok()
}

impl Bench<'_> {
    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn uri(&self) -> String {
        format!("nbd+unix:///?socket={}", self.path("nbd").display())
    }

    fn srp(&self, words: &[&str]) -> Command {
        self.umlx5.subcommand(&[&["srp"], words].concat())
    }

    fn target(&self) -> Result<Job> {
        let answers = || job::run(&mut self.srp(&["info", ADDRESS])).is_ok();
        Job::serve(self.srp(&["serve", "--listen", ADDRESS]).arg(self.path("disk")), answers)
    }

    fn export(&self) -> Result<Job> {
        self.listening(self.srp(&["attach", ADDRESS]).arg("--nbd").arg(self.path("nbd")))
    }

    fn listening(&self, server: &mut Command) -> Result<Job> {
        Job::serve(server, || {
            job::run(Command::new("nbdinfo").args(["--size", &self.uri()])).is_ok()
        })
    }

    fn fio(&self) -> Result<f64> {
        let (length, mut fio) = (self.length, Command::new("fio"));
        let arguments = format!(
            "--name=read --ioengine=nbd --rw=randread --norandommap --bs={length} --iodepth={DEPTH} \
             --time_based --runtime={SECONDS} --output-format=json"
        );
        let outcome = job::run(fio.args(arguments.split(' ')).args(["--uri", &self.uri()]))?;
        // Its engine prints a line of its own first.
        let report = outcome.stdout.find('{').map(|start| &outcome.stdout[start..]);
        let report: serde_json::Value = serde_json::from_str(report.unwrap_or_default())?;
        let rate = report["jobs"][0]["read"]["iops"].as_f64();
        Ok(rate.with_context(|| format!("no result in {outcome}"))?.recip())
    }

    fn iscsi(&self) -> Result<f64> {
        let portal = format!("127.0.0.1:{}", job::fresh_port()?);
        let tool = |name: &str, words: &str| {
            let mut command = Command::new(Path::new("/usr/sbin").join(name));
            command.env("TGT_IPC_SOCKET", self.path("tgt")).args(words.split(' '));
            command
        };
        let admin = |words: &str, last: &OsStr| {
            job::run(tool("tgtadm", &format!("--lld iscsi --tid 1 {words}")).arg(last))
        };
        let answers = || job::run(&mut tool("tgtadm", "--mode system --op show")).is_ok();
        let _server =
            Job::serve(&mut tool("tgtd", &format!("-f --iscsi portal={portal}")), answers)?;
        admin("--mode target --op new --targetname", ISCSI_NAME.as_ref())?;
        admin("--mode logicalunit --op new --lun 1 --backing-store", self.path("disk").as_ref())?;
        admin("--mode target --op bind --initiator-address", "127.0.0.1".as_ref())?;

        let blocks = self.length / 512;
        let arguments =
            format!("-r -m {DEPTH} -b {blocks} -t {SECONDS} iscsi://{portal}/{ISCSI_NAME}/1");
        let outcome = job::run(Command::new("iscsi-perf").args(arguments.split(' ')))?;
        let rate = number_after("iops average", &outcome.stdout);
        Ok(rate.with_context(|| format!("no result in {outcome}"))?.recip())
    }
}
