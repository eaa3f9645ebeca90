//! `cargo xtask interop`: tests against a stock Linux kernel, in an emulated guest.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;
use xtask::capture;

use crate::setup;
use crate::umlx5::Umlx5;

const TO_BOOT: &[&str] = &["busybox-static", "cpio", "iproute2", "kmod", "qemu-system-x86"];
const TO_CHECK: &[&str] = &["e2fsprogs", "fio", "rdmacm-utils", "tshark"];

/// A folder that a guest shares with the host, with umlx5 and the probes in it.
pub(crate) struct Rig(TempDir);

impl Rig {
    pub(crate) fn prepare(umlx5: &Umlx5) -> Result<Self> {
        setup::install_packages(&[setup::TO_RUN, setup::TO_COMPILE, TO_BOOT].concat())?;
        let rig = Self(TempDir::with_prefix("umlx5-guest-")?);
        fs::copy(umlx5.executable(), rig.path("umlx5"))?;
        crate::bench::compile_device_probes(&rig.path("device-probes"))?;
        Ok(rig)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Has `launcher`, which is `env` or takes its arguments, boot a guest.
    pub(crate) fn guest(&self, mut launcher: Command) -> Command {
        launcher
            .arg(script("linux-peer"))
            .args(["--timeout", "900", "--scratch"])
            .arg(self.0.path());
        launcher
    }
}

pub(crate) fn script(name: &str) -> PathBuf {
    xtask::workspace().join("xtask/interop").join(name)
}

pub(crate) fn run() -> Result<()> {
    setup::install_packages(TO_CHECK)?;
    let rig = Rig::prepare(&Umlx5::build_for_tests()?)?;
    // A tap device and a network namespace take root. umlx5 itself needs neither.
    let (mut launcher, both) = (setup::as_root(), script("against-linux"));
    launcher.arg(assignment("CHECKS", &both));
    let outcome = setup::run_visibly(
        rig.guest(launcher).args(["--host", r#""$CHECKS" host"#]).arg(&both).arg("guest"),
    );
    let owner = rustix::process::getuid().as_raw().to_string();
    setup::run_visibly(setup::as_root().args(["chown", "--recursive", &owner]).arg(rig.0.path()))?;
    outcome?;
    let mut packets = 0;
    for entry in fs::read_dir(rig.0.path())? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "pcap") {
            packets += capture::decode(&path)?.len();
        }
    }
    ensure!(packets != 0, "nothing was captured");
    println!("passed: tshark decodes all {packets} captured packets");
    setup::run_visibly(rig.guest(setup::as_root()).arg(script("in-guest")))
}

fn assignment(name: &str, value: &Path) -> std::ffi::OsString {
    [name.as_ref(), value.as_os_str()].join(std::ffi::OsStr::new("="))
}
