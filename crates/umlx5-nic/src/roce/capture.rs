//! Recording packets for Wireshark. Each is one append, so many processes can share a file.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use umlx5_wire::frame::Frame;
use umlx5_wire::roce::{Envelope, ICRC};
use zerocopy::IntoBytes;

use crate::PrivateFd;
use crate::memory::Pieces;

/// The variable that names the file to record in, after [`start_capture`].
pub const PCAP_VAR: &str = "UMLX5_PCAP";

/// Version 2.4 with times in nanoseconds, of whole packets that start with their IP header.
const HEADER: [u8; 24] = zerocopy::transmute!([0xa1b2_3c4d_u32, 4 << 16 | 2, 0, 0, 1 << 16, 101]);

/// Empties the file and gives it its header, unless a card is recording in it, which others then join.
pub fn start_capture(path: &Path) -> io::Result<()> {
    let mut file = File::options().append(true).create(true).open(path)?;
    if file.try_lock().is_ok() {
        file.set_len(0)?;
        file.write_all(&HEADER)?;
    }
    Ok(())
}

pub(crate) struct Capture(pub(crate) Arc<PrivateFd>);

impl Capture {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().append(true).open(path)?;
        file.lock_shared()?;
        Ok(Self(PrivateFd::new(file.into())?))
    }

    pub(crate) fn record(&self, envelope: &Envelope, packet: &[u8]) {
        let (headers, start) = envelope.checked_headers(packet);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let length = u32::try_from(headers.len() - start + packet.len()).unwrap_or(0);
        let record = [now.as_secs().try_into().unwrap_or(0), now.subsec_nanos(), length, length];
        let parts = [record.as_bytes(), &headers[start..], packet].map(io::IoSlice::new);
        // A full disk must not fail the transfer.
        let _ = self.0.with(|file| rustix::io::writev(file, &parts));
    }

    /// Records a packet that never travels as one, with `range` of `pieces` as its payload.
    pub(crate) fn imagine(
        &self,
        envelope: &Envelope,
        frame: Frame,
        pieces: &Pieces,
        range: Range<usize>,
    ) {
        let (headers, length) = frame.headers(range.len());
        let mut packet = vec![0; length + range.len().next_multiple_of(4) + ICRC];
        if super::assemble(&mut packet, &headers[..length], pieces, range, envelope).is_ok() {
            self.record(envelope, &packet);
        }
    }
}
