//! `umlx5 doctor`: what this machine lacks, which fast paths it has, and how to mend each.

mod machine;
mod verbs;

use std::io::{self, Write};
use std::process::Command;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use umlx5_fabric::Fabric;

use crate::failure::printable;
use crate::launch::{Launch, Variables};

/// The links of a few busy processes take about this much.
const ENOUGH_ROOM: ByteSize = ByteSize::mib(128);

/// Check that this machine can run RDMA programs under umlx5, and which fast paths it has
#[derive(clap::Args)]
#[command(after_help = "The exit status is 0 unless something is missing that programs need.")]
pub(crate) struct Doctor {
    #[command(flatten)]
    launch: Launch,

    /// Only open the device through libibverbs, as the doctor has itself do under umlx5
    #[arg(long, hide = true)]
    open_device: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Grade {
    Fine,
    /// Programs run, but slower or with less.
    Limited,
    Missing,
}

struct Finding {
    grade: Grade,
    fact: String,
    remedy: &'static str,
}

impl Finding {
    /// Fine with the fact that `outcome` holds, or else of `grade` with its error.
    fn of(outcome: Result<String, String>, grade: Grade, remedy: &'static str) -> Self {
        match outcome {
            Ok(fact) => Self { grade: Grade::Fine, fact, remedy: "" },
            Err(fact) => Self { grade, fact, remedy },
        }
    }
}

impl Doctor {
    pub(crate) fn execute(self) -> Result<()> {
        if self.open_device {
            return Ok(write!(io::stdout(), "{}", verbs::open_device()?)?);
        }
        let mut findings = verbs::libraries();
        match self.launch.prepare(|| Ok(String::new())) {
            Ok((fabric, variables)) => {
                findings.extend([open_device(variables), room(&fabric), memory_backed(&fabric)]);
            }
            Err(error) => findings.push(Finding::of(
                Err(format!("{error:#}")),
                Grade::Missing,
                "give --fabric a new folder that you can write to, or mend what is named",
            )),
        }
        findings.extend(machine::fast_paths());

        let mut out = io::stdout().lock();
        for Finding { grade, fact, remedy } in &findings {
            let word = match grade {
                Grade::Fine => "ok",
                Grade::Limited => "limited",
                Grade::Missing => "MISSING",
            };
            writeln!(out, "{word:8} {}", printable(fact))?;
            if !remedy.is_empty() {
                writeln!(out, "         to mend: {remedy}")?;
            }
        }
        let is_fit = findings.iter().all(|finding| finding.grade != Grade::Missing);
        ensure!(is_fit, "programs cannot run until what is missing is mended");
        Ok(())
    }
}

fn open_device(variables: Variables) -> Finding {
    let run = std::env::current_exe().and_then(|umlx5| {
        Command::new(umlx5).args(["doctor", "--open-device"]).envs(variables).output()
    });
    let text = |bytes: &[u8]| {
        String::from_utf8_lossy(bytes).replace("umlx5: ", "").trim().replace('\n', "; ")
    };
    let outcome = match run {
        Ok(run) if run.status.success() => Ok(format!("libibverbs opens {}", text(&run.stdout))),
        Ok(run) if run.stderr.is_empty() => {
            Err(format!("opening the device ended with {}", run.status))
        }
        Ok(run) => Err(format!("libibverbs cannot use the device: {}", text(&run.stderr))),
        Err(error) => Err(format!("cannot run a program under umlx5: {error}")),
    };
    let remedy =
        "it takes rdma-core 29 or later with its mlx5 provider, Linux 5.14 or later, and /proc";
    Finding::of(outcome, Grade::Missing, remedy)
}

fn room(fabric: &Fabric) -> Finding {
    let path = fabric.path().display();
    let outcome = match rustix::fs::statvfs(fabric.path()) {
        Ok(space) if space.f_blocks == 0 => {
            Ok(format!("the fabric {path} has no limit on its size"))
        }
        Ok(space) => {
            let free = ByteSize(space.f_bavail.saturating_mul(space.f_frsize));
            let fact = format!("the fabric {path} has {free} free");
            if free >= ENOUGH_ROOM { Ok(fact) } else { Err(fact) }
        }
        Err(error) => Err(format!("cannot measure the fabric {path}: {error}")),
    };
    Finding::of(
        outcome,
        Grade::Limited,
        "raise Docker's --shm-size, or put --fabric on a larger tmpfs",
    )
}

fn memory_backed(fabric: &Fabric) -> Finding {
    let outcome = match rustix::fs::statfs(fabric.path()) {
        Ok(found) if found.f_type == libc::TMPFS_MAGIC => Ok("the fabric is in memory".into()),
        _ => Err("the fabric is not on a tmpfs, so links are written back to disk".into()),
    };
    Finding::of(outcome, Grade::Limited, "put --fabric under /dev/shm")
}
