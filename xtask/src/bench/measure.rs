//! What can be measured, and its name in the table.

use std::fmt;

use super::srp_rows::Storage;

/// What both ends must do without.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Limit {
    Free,
    /// `process_vm_writev` and `process_vm_readv`.
    Denied,
    OneCore,
}

impl Limit {
    fn remark(self) -> Option<&'static str> {
        match self {
            Self::Free => None,
            Self::Denied => Some(", denied"),
            Self::OneCore => Some(", one core"),
        }
    }
}

/// How perftest sends and waits.
#[derive(Clone, Copy)]
pub(super) enum Mode {
    Plain,
    Datagrams,
    Dynamic,
    Events,
    BothWays,
    /// Between two fabrics.
    Roce,
}

impl Mode {
    pub(super) fn options(self) -> &'static str {
        match self {
            Self::Plain | Self::Roce => "",
            Self::Datagrams => " -c UD",
            Self::Dynamic => " -c DC",
            Self::Events => " -e",
            Self::BothWays => " -b",
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum UcxSetup {
    SharedMemory,
    TwoCopy,
    /// Buffers that UCX allocates and maps into both processes, where a put is a `memcpy`.
    OwnBuffers,
    Tcp,
    RcVerbs,
    RcMlx5,
}

pub(super) enum Measure {
    Perftest {
        program: &'static str,
        mode: Mode,
        length: u32,
        iterations: u32,
        limit: Limit,
    },
    Ucx {
        test: &'static str,
        length: u32,
        iterations: u32,
        setup: UcxSetup,
    },
    /// A probe in `probes/host.c`.
    HostProbe {
        name: &'static str,
        length: Option<u32>,
        under_umlx5: bool,
    },
    /// A case in `probes/device.c`.
    DeviceProbe {
        name: &'static str,
        length: Option<u32>,
    },
    /// A case in `probes/shapes.c`, with one of its variables set.
    Shape {
        name: &'static str,
        length: u32,
        setting: Option<(&'static str, u32)>,
    },
    /// A probe in `probes/api`.
    ApiProbe {
        name: &'static str,
        length: u32,
        threads: u32,
    },
    /// One of `roce_rows`' programs, on umlx5 or on Soft-RoCE.
    InGuest {
        who: &'static str,
        program: &'static str,
        length: u32,
    },
    Disk {
        storage: Storage,
        length: u32,
    },
}

impl fmt::Display for Measure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, length, remark) = match *self {
            Self::Perftest { program, mode: Mode::Roce, length, .. } => {
                (program, Some(length), ", RoCEv2")
            }
            Self::InGuest { who: "rxe", program, .. } => (program, None, ", Soft-RoCE"),
            Self::InGuest { program, length, .. } => (program, Some(length), ", guest"),
            Self::Perftest { program, mode, length, limit, .. } => {
                (program, Some(length), limit.remark().unwrap_or(mode.options()))
            }
            Self::Ucx { test, setup: UcxSetup::SharedMemory, .. } => (test, None, ", UCX sm"),
            Self::Ucx { test, setup: UcxSetup::TwoCopy, .. } => (test, None, ", UCX posix"),
            Self::Ucx { test, setup: UcxSetup::OwnBuffers, .. } => (test, None, ", UCX own"),
            Self::Ucx { test, setup: UcxSetup::Tcp, .. } => (test, None, ", UCX tcp"),
            Self::Ucx { test, setup: UcxSetup::RcVerbs, .. } => (test, None, ", UCX rc_verbs"),
            Self::Ucx { test, setup: UcxSetup::RcMlx5, .. } => (test, None, ", UCX rc_mlx5"),
            Self::ApiProbe { name, length, threads } => {
                f.write_str("api ")?;
                (name, Some(length), if threads == 1 { "" } else { ", 2T" })
            }
            Self::Shape { name, length, .. } => (name, Some(length), ""),
            Self::Disk { storage, length } => (storage.name(), Some(length), ""),
            Self::HostProbe { name, under_umlx5: false, .. } => (name, None, ", bare"),
            Self::HostProbe { name, length, .. } | Self::DeviceProbe { name, length } => {
                (name, length, "")
            }
        };
        f.write_str(name)?;
        if let Some(length) = length {
            let scale = length.trailing_zeros() / 10;
            let unit = ["B", "KiB", "MiB", "GiB"][scale as usize];
            write!(f, " {} {unit}", length >> (10 * scale))?;
        }
        if let Self::Shape { setting: Some((variable, value)), .. } = self {
            write!(f, ", {} {value}", variable.to_lowercase().replace('_', " "))?;
        }
        f.write_str(remark)
    }
}
