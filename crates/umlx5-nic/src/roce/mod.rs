//! The card's Ethernet port: packets in and out of UDP, with no idea of what they say.

mod capture;
mod interface;
mod socket;
pub(crate) mod thread;

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use umlx5_fabric::Member;
use umlx5_wire::frame::Frame;
use umlx5_wire::roce::{Envelope, ICRC};

pub(crate) use capture::Capture;
pub use capture::{PCAP_VAR, start_capture};
pub use interface::{AddressError, Interface};
pub(crate) use socket::Socket;

use crate::Inaccessible;
use crate::memory::Pieces;

/// What one system call can send or receive, in bytes and in packets.
pub(crate) const BATCH_BYTES: usize = 65_000;
pub(crate) const BATCH_PACKETS: usize = 64;

/// Where a packet goes, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Destination {
    pub(crate) address: IpAddr,
    pub(crate) traffic_class: u8,
    pub(crate) hop_limit: u8,
}

/// Packets of one size from one sender, of which the last may be shorter.
#[derive(Clone, Copy)]
pub(crate) struct Received {
    pub(crate) source: SocketAddr,
    pub(crate) length: usize,
    pub(crate) packet_size: usize,
}

/// What carries packets. It may lose any.
pub(crate) trait Medium: Send {
    /// Where packets leave from.
    fn source(&self) -> SocketAddr;

    /// How many packets one [`Self::send`] takes.
    fn batch_limit(&self) -> usize;

    /// How many bytes may be on their way to a peer like this one.
    fn room(&self) -> usize;

    /// Sends packets of `packet_size`, whose IPv4 identifications count from zero.
    fn send(&mut self, to: Destination, packets: &[u8], packet_size: usize);

    fn receive(&mut self, buffer: &mut [u8]) -> Option<Received>;

    /// Called every few milliseconds.
    fn keep_house(&mut self, _: &Member) {}
}

/// Writes a whole packet to the start of `bytes`, with `range` of `pieces` as its payload.
#[inline]
fn assemble(
    bytes: &mut [u8],
    headers: &[u8],
    pieces: &Pieces,
    range: Range<usize>,
    envelope: &Envelope,
) -> Result<(), Inaccessible> {
    let (packet, icrc) = bytes.split_last_chunk_mut::<ICRC>().expect("room for the packet");
    let (head, body) = packet.split_at_mut(headers.len());
    let (payload, padding) = body.split_at_mut(range.len());
    head.copy_from_slice(headers);
    pieces.read_from(range.start, payload)?;
    padding.fill(0);
    *icrc = envelope.icrc(packet).to_le_bytes();
    Ok(())
}

/// Gathers packets into as few system calls as their sizes allow.
pub(crate) struct Outlet {
    pub(crate) medium: Box<dyn Medium>,
    bytes: Vec<u8>,
    used: usize,
    count: u16,
    /// Where those in `bytes` go, and the size of the first.
    batch: Option<(Destination, usize)>,
}

impl Outlet {
    pub(crate) fn new(medium: Box<dyn Medium>) -> Self {
        Self { medium, bytes: vec![0; BATCH_BYTES], used: 0, count: 0, batch: None }
    }

    /// Adds a packet whose payload is `range` of `pieces`. [`Self::flush`] must follow.
    #[inline]
    pub(crate) fn push(
        &mut self,
        to: Destination,
        frame: Frame,
        pieces: &Pieces,
        range: Range<usize>,
        capture: Option<&Capture>,
    ) -> Result<(), Inaccessible> {
        let (headers, header_length) = frame.headers(range.len());
        let size = header_length + range.len().next_multiple_of(4) + ICRC;
        let fits = |(destination, first): (Destination, usize)| {
            let whole = self.used == first * usize::from(self.count);
            let room = self.used + size <= BATCH_BYTES
                && usize::from(self.count) < self.medium.batch_limit();
            destination == to && size <= first && whole && room
        };
        if !self.batch.is_some_and(fits) {
            self.flush();
        }
        let Destination { address, traffic_class, hop_limit } = to;
        let envelope = Envelope {
            identification: self.count,
            traffic_class,
            hop_limit,
            ..Envelope::new(self.medium.source(), address)
        };
        let packet = &mut self.bytes[self.used..][..size];
        assemble(packet, &headers[..header_length], pieces, range, &envelope)?;
        capture.inspect(|capture| capture.record(&envelope, packet));
        self.batch.get_or_insert((to, size));
        (self.used, self.count) = (self.used + size, self.count + 1);
        Ok(())
    }

    #[inline]
    pub(crate) fn flush(&mut self) {
        if let Some((to, packet_size)) = self.batch.take() {
            self.medium.send(to, &self.bytes[..self.used], packet_size);
            (self.used, self.count) = (0, 0);
        }
    }
}
