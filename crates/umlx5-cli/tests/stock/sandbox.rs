//! A place for one test: its own folder, fabric and copy of `umlx5`, and no privilege.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use anyhow::{Context, Result};
use tempfile::TempDir;
use xtask::{RDMA_CORE_VAR, confine, job};

/// The user that programs run as when the tests run as root.
const NOBODY: u32 = 65534;

/// The circumstances that a test's programs run in.
#[derive(Default)]
pub(crate) struct Setting {
    core: Option<usize>,
    denies_process_vm: bool,
    rdma_core: Option<PathBuf>,
    /// Whether the UCX beside the second rdma-core is wanted too.
    ucx: bool,
}

/// Each gives `None` if this machine cannot provide the setting.
impl Setting {
    pub(crate) fn normal() -> Option<Self> {
        Some(Self::default())
    }

    pub(crate) fn one_core() -> Option<Self> {
        Some(Self { core: Some(confine::current_core()), ..Self::default() })
    }

    pub(crate) fn no_process_vm() -> Option<Self> {
        Some(Self { denies_process_vm: true, ..Self::default() })
    }

    pub(crate) fn second_rdma_core() -> Option<Self> {
        static ANNOUNCED: Once = Once::new();
        let Some(prefix) = env::var_os(RDMA_CORE_VAR) else {
            let notice = format!("\n{RDMA_CORE_VAR} is unset: no second_rdma_core test will run\n");
            // Not `eprintln!`, which the test runner would swallow.
            ANNOUNCED.call_once(|| io::stderr().write_all(notice.as_bytes()).unwrap());
            return None;
        };
        Some(Self { rdma_core: Some(prefix.into()), ..Self::default() })
    }

    pub(crate) fn second_ucx() -> Option<Self> {
        Some(Self { ucx: true, ..Self::second_rdma_core()? })
    }
}

pub(crate) struct Sandbox {
    folder: TempDir,
    setting: Setting,
    user: Option<u32>,
    umlx5: PathBuf,
}

impl Sandbox {
    pub(crate) fn new() -> Result<Self> {
        Self::with(Setting::default())
    }

    pub(crate) fn with(setting: Setting) -> Result<Self> {
        let folder = TempDir::with_prefix("umlx5-test-")?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        let user = rustix::process::geteuid().is_root().then_some(NOBODY);
        chown(&folder, user, user)?;
        let mut sandbox = Self { folder, setting, user, umlx5: PathBuf::new() };
        sandbox.umlx5 = sandbox.import(env!("CARGO_BIN_EXE_umlx5").as_ref())?;
        if let Some(prefix) = sandbox.setting.rdma_core.take() {
            sandbox.setting.rdma_core = Some(sandbox.within_reach(&prefix)?);
        }
        Ok(sandbox)
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The prefix of the second rdma-core, if programs use one.
    pub(crate) fn rdma_core(&self) -> Option<&Path> {
        self.setting.rdma_core.as_deref()
    }

    /// Brings `program` here, where the unprivileged user can run it.
    pub(crate) fn import(&self, program: &Path) -> Result<PathBuf> {
        let copy = self.path(program.file_name().context("a program has a name")?);
        if !copy.exists() && fs::hard_link(program, &copy).is_err() {
            // Were we to write it, another test's fork could hold it open and make it unrunnable.
            job::run(Command::new("cp").arg(program).arg(&copy))?;
        }
        fs::set_permissions(&copy, Permissions::from_mode(0o755))?;
        Ok(copy)
    }

    /// `prefix`, or a copy of the parts that we use if it lies in a folder such as root's home.
    fn within_reach(&self, prefix: &Path) -> Result<PathBuf> {
        let prefix = prefix.canonicalize().with_context(|| format!("bad {RDMA_CORE_VAR}"))?;
        if job::run(self.outside("test").arg("-r").arg(prefix.join("lib"))).is_ok() {
            return Ok(prefix);
        }
        let copy = self.path("rdma-core");
        let script = r#"mkdir "$0" &&
            cp -a --parents bin/ibv_* lib/lib{ibverbs,mlx5,nl-3,nl-route-3}.so* $1 "$0" &&
            ln -s libmlx5.so.1 "$0/lib/$(basename lib/libibverbs/libmlx5-*)" &&
            chmod -R a+rX "$0""#;
        let ucx = if self.setting.ucx {
            "bin/ucx_perftest lib/ucx lib/libuc[mpst].so* lib/libgomp.so*"
        } else {
            ""
        };
        job::run(
            Command::new("bash").args(["-c", script]).arg(&copy).arg(ucx).current_dir(prefix),
        )?;
        Ok(copy)
    }

    /// `program` in this sandbox's setting, but not under umlx5.
    pub(crate) fn outside(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.folder).env_clear().env("HOME", self.folder.path());
        command.envs(env::vars_os().filter(|(name, _)| name == "UMLX5_TEST_SEED"));
        let mut path = String::from("/usr/local/bin:/usr/bin:/bin");
        if let Some(prefix) = self.rdma_core() {
            path = format!("{}/bin:{path}", prefix.display());
            // A copy cannot read the list of drivers in the prefix that it was built for.
            command.env("LD_LIBRARY_PATH", prefix.join("lib")).env("RDMAV_DRIVERS", "mlx5");
        }
        command.env("PATH", path);
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        if let Some(core) = self.setting.core {
            confine::to_core(&mut command, core);
        }
        if self.setting.denies_process_vm {
            confine::deny_process_vm(&mut command);
        }
        command
    }

    /// `umlx5` with the words of `line`.
    pub(crate) fn umlx5(&self, line: &str) -> Command {
        let mut command = self.outside(&self.umlx5);
        command.args(line.split_whitespace());
        command
    }

    /// `umlx5 run`, awaiting its options and command.
    pub(crate) fn umlx5_run(&self) -> Command {
        self.umlx5("run")
    }

    /// `program` under umlx5, on this sandbox's fabric.
    pub(crate) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.umlx5_run();
        command.arg("--fabric").arg(self.path("fabric")).arg("--").arg(program);
        command
    }

    /// A shell script under umlx5, on this sandbox's fabric.
    pub(crate) fn shell(&self, script: &str) -> Command {
        let mut command = self.command("sh");
        command.args(["-c", script]);
        command
    }
}

// A setting that did not take hold would let its tests pass for the wrong reason.

fn status_of_a_program(setting: Option<Setting>) -> Result<String> {
    let sandbox = Sandbox::with(setting.context("the setting is always available")?)?;
    Ok(job::run(&mut sandbox.shell("cat /proc/self/status; echo cores $(nproc)"))?.stdout)
}

#[test]
fn programs_have_no_privilege() -> Result<()> {
    let status = status_of_a_program(Setting::normal())?;
    assert!(
        status.contains("CapEff:\t0000000000000000") && !status.contains("Uid:\t0\t"),
        "{status}"
    );
    Ok(())
}

#[test]
fn one_core_leaves_one() -> Result<()> {
    let status = status_of_a_program(Setting::one_core())?;
    assert!(status.ends_with("cores 1\n"), "{status}");
    Ok(())
}
