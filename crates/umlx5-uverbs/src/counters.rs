//! A port's counters, in Linux's names and units.
//!
//! Each is a file that the hooks bring up to date whenever a program names it.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use umlx5_fabric::{Counts, Fabric};

use crate::sysfs::{DEVICE_PREFIX, READ_ONLY};

/// Data is counted in words of this many bytes.
pub(crate) const WORD: u64 = 4;

type Reading = fn(&Counts) -> u64;

const TRAFFIC: [(&str, Reading); 5] = [
    ("port_xmit_data", |counts| counts.sent_bytes / WORD),
    ("port_rcv_data", |counts| counts.received_bytes / WORD),
    ("port_xmit_packets", |counts| counts.sent_packets),
    ("port_rcv_packets", |counts| counts.received_packets),
    ("port_rcv_errors", |counts| counts.dropped_packets),
];

/// What cannot happen to a software port.
const LINK_FAULTS: [&str; 12] = [
    "symbol_error",
    "link_error_recovery",
    "link_downed",
    "port_rcv_remote_physical_errors",
    "port_rcv_switch_relay_errors",
    "port_xmit_discards",
    "port_xmit_constraint_errors",
    "port_rcv_constraint_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "VL15_dropped",
    "port_xmit_wait",
];

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    TRAFFIC.into_iter().map(|(name, _)| name).chain(LINK_FAULTS)
}

/// Whether a file of this name may be a [`Counter`].
#[inline]
pub fn is_counter(name: &[u8]) -> bool {
    TRAFFIC.iter().any(|(known, _)| known.as_bytes() == name)
}

/// The file of a counter that changes.
pub struct Counter<'a> {
    path: &'a str,
    card: u8,
    reading: Reading,
}

impl<'a> Counter<'a> {
    /// The counter at `path`, which is absolute and passes through no link.
    pub fn at(path: &'a [u8]) -> Option<Self> {
        let path = str::from_utf8(path).ok()?.strip_prefix('/')?;
        let (device, name) = path.split_once("/ports/1/counters/")?;
        let card = device.rsplit_once(DEVICE_PREFIX)?.1.parse().ok()?;
        let (_, reading) = TRAFFIC.into_iter().find(|&(known, _)| known == name)?;
        Some(Self { path, card, reading })
    }

    /// Replaces the file in the directory `fabric`, whole, if its count has moved.
    pub fn refresh(&self, fabric: &Path) -> io::Result<()> {
        let path = fabric.join(self.path);
        // Not through libc, whose hook would come back here.
        let flags = rustix::fs::OFlags::CLOEXEC;
        let old = rustix::fs::open(&path, flags, rustix::fs::Mode::empty())?;
        let counts = Fabric::join(fabric).and_then(|fabric| fabric.counts(self.card));
        let text = format!("{}\n", (self.reading)(&counts.map_err(io::Error::other)?));
        if io::read_to_string(fs::File::from(old))? == text {
            return Ok(());
        }
        let mut draft = tempfile::NamedTempFile::new_in(fabric)?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().set_permissions(Permissions::from_mode(READ_ONLY))?;
        Ok(draft.persist(path).map(drop)?)
    }
}
