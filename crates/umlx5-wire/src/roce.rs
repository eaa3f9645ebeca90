//! RoCEv2 (annex A17): the IP and UDP headers around a packet, and the invariant CRC over them.
//!
//! The CRC covers the IPv4 identification field, which a UDP socket neither sets nor shows. A sender
//! knows what its kernel puts there. A receiver solves the CRC for it, which still checks 15 bits.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crc_fast::{CrcAlgorithm, Digest};
use umlx5_hw::wqe::Grh;

/// The UDP port that packets go to.
pub const PORT: u16 = 4791;
/// The size of the invariant CRC, which ends a packet.
pub const ICRC: usize = 4;
/// The most that the IP and UDP headers take.
pub const MAX_ENVELOPE: usize = size_of::<Grh>() + UDP_HEADER;

const IPV4_HEADER: usize = 20;
const UDP_HEADER: usize = 8;
const UDP: u8 = 17;
const DONT_FRAGMENT: u8 = 0x40;
const POLYNOMIAL: u32 = 0xedb8_8320;

/// The GID that stands for an IP address.
pub fn gid_of(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// The IP address that a GID stands for.
pub fn address_of(gid: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

/// The source and destination GIDs of a received datagram, on either link. Over IPv4 the header's
/// room ends with the IP header instead.
pub fn gids_of(grh: &Grh) -> [[u8; 16]; 2] {
    let [.., a, b, c, d, e, f, g, h] = grh.destination();
    match grh.version() {
        6 => [grh.source(), grh.destination()],
        _ => [[a, b, c, d], [e, f, g, h]].map(|address| gid_of(address.into())),
    }
}

/// That of RFC 1071, over less than 128 KiB. Only the last part may have an odd length.
#[inline]
fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let sum: u32 = parts.iter().flat_map(|part| part.chunks(2)).map(word).sum();
    let [.., high, low] =
        (!(sum + (((sum & 0xffff) + (sum >> 16)) >> 16) + (sum >> 16))).to_be_bytes();
    [high, low]
}

/// What a packet travels in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they are IP's")]
pub struct Envelope {
    pub source: SocketAddr,
    pub destination: IpAddr,
    pub identification: u16,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

impl Envelope {
    /// An envelope with the usual hop limit, and nothing else set.
    pub fn new(source: SocketAddr, destination: IpAddr) -> Self {
        Self { source, destination, identification: 0, traffic_class: 0, hop_limit: 64 }
    }

    /// The headers before a packet of `length` bytes, and where in the array they start.
    #[inline]
    pub fn headers(&self, length: usize) -> ([u8; MAX_ENVELOPE], usize) {
        let short = |length: usize| u16::try_from(length).unwrap_or(0).to_be_bytes();
        let mut bytes = [0; MAX_ENVELOPE];
        let (ip, udp) = bytes.split_at_mut(size_of::<Grh>());
        let ports = [
            self.source.port().to_be_bytes(),
            PORT.to_be_bytes(),
            short(UDP_HEADER + length),
            [0; 2],
        ];
        udp.copy_from_slice(ports.as_flattened());
        let IpAddr::V4(destination) = self.destination else {
            let header = Grh::new()
                .with_version(6)
                .with_traffic_class(self.traffic_class)
                .with_hop_limit(self.hop_limit);
            let header = header.with_payload_length(UDP_HEADER + length).with_next_header(UDP);
            let header = header
                .with_source(gid_of(self.source.ip()))
                .with_destination(gid_of(self.destination));
            ip.copy_from_slice(zerocopy::IntoBytes::as_bytes(&header));
            return (bytes, 0);
        };
        let source =
            if let IpAddr::V4(source) = self.source.ip() { source } else { Ipv4Addr::UNSPECIFIED };
        let ([a, b, c, d], [e, f, g, h]) = (source.octets(), destination.octets());
        let (total, identification) =
            (short(IPV4_HEADER + UDP_HEADER + length), self.identification.to_be_bytes());
        let mut words = [
            [0x45, self.traffic_class],
            total,
            identification,
            [DONT_FRAGMENT, 0],
            [self.hop_limit, UDP],
            [0; 2],
            [a, b],
            [c, d],
            [e, f],
            [g, h],
        ];
        words[5] = checksum(&[words.as_flattened()]);
        ip[size_of::<Grh>() - IPV4_HEADER..].copy_from_slice(words.as_flattened());
        (bytes, size_of::<Grh>() - IPV4_HEADER)
    }

    /// As [`Self::headers`], with the UDP checksum that IPv6 requires.
    pub fn checked_headers(&self, packet: &[u8]) -> ([u8; MAX_ENVELOPE], usize) {
        let (mut bytes, start) = self.headers(packet.len());
        if self.destination.is_ipv6() {
            let (length, addresses_and_udp) = (&bytes[4..6], &bytes[8..]);
            let sum = checksum(&[length, &[0, UDP], addresses_and_udp, packet]);
            bytes[MAX_ENVELOPE - 2..].copy_from_slice(&if sum == [0; 2] { [0xff; 2] } else { sum });
        }
        (bytes, start)
    }

    /// What a datagram's receive buffer starts with, for a packet of `length` bytes.
    pub fn grh(&self, length: usize) -> Grh {
        zerocopy::transmute!(*self.headers(length).0.first_chunk::<40>().expect("it holds one"))
    }

    /// The CRC of `packet`, which lacks only that. Fields that may change on the way count as ones.
    #[inline]
    pub fn icrc(&self, packet: &[u8]) -> u32 {
        const ROUTING: usize = 8;
        let (headers, start) = self.headers(packet.len() + ICRC);
        let mut head = [0xff; ROUTING + MAX_ENVELOPE + 8];
        let (front, rest) = packet.split_at(packet.len().min(8));
        let masked = &mut head[start + ROUTING..];
        masked[..MAX_ENVELOPE - start - 2].copy_from_slice(&headers[start..MAX_ENVELOPE - 2]);
        masked[MAX_ENVELOPE - start..][..front.len()].copy_from_slice(front);
        masked[MAX_ENVELOPE - start + 4] = 0xff;
        let variant: &[usize] = if start == 0 { &[1, 2, 3, 7] } else { &[1, 8, 10, 11] };
        variant.iter().for_each(|&byte| masked[byte] = 0xff);
        masked[0] |= if start == 0 { 0xf } else { 0 };
        let mut digest = Digest::new(CrcAlgorithm::Crc32IsoHdlc);
        digest.update(&head[start..ROUTING + MAX_ENVELOPE + front.len()]);
        digest.update(rest);
        digest.finalize().try_into().unwrap_or(0)
    }

    /// Checks a whole packet, and returns it without its CRC. It notes the identification that it had.
    #[inline]
    pub fn open<'a>(&mut self, packet: &'a [u8]) -> Option<&'a [u8]> {
        let (packet, icrc) = packet.split_last_chunk::<ICRC>()?;
        let difference = self.icrc(packet) ^ u32::from_le_bytes(*icrc);
        if difference == 0 {
            return Some(packet);
        }
        // It is what the four bytes from the identification on differ by, carried through the rest.
        let carried = IPV4_HEADER - 4 + UDP_HEADER + packet.len();
        let [high, low, flags, offset] = rewind(difference, carried).to_le_bytes();
        self.identification ^= u16::from_be_bytes([high, low]);
        (self.destination.is_ipv4() && flags & !DONT_FRAGMENT == 0 && offset == 0).then_some(packet)
    }
}

/// Multiplies two polynomials in the CRC's reflected form.
const fn multiply(left: u32, mut right: u32) -> u32 {
    let (mut product, mut bit) = (0, 32);
    while bit != 0 {
        bit -= 1;
        product ^= right * (left >> bit & 1);
        right = right >> 1 ^ (POLYNOMIAL * (right & 1));
    }
    product
}

/// Undoes running a CRC's register through `bytes` zero bytes.
fn rewind(mut register: u32, mut bytes: usize) -> u32 {
    /// The inverse of x^(8 × 2^n), for each n.
    const STEPS: [u32; 17] = {
        let inverse = POLYNOMIAL << 1 | 1;
        let squared = multiply(inverse, inverse);
        let fourth = multiply(squared, squared);
        let (mut steps, mut n) = ([multiply(fourth, fourth); 17], 1);
        while n < steps.len() {
            steps[n] = multiply(steps[n - 1], steps[n - 1]);
            n += 1;
        }
        steps
    };
    while let Some(step) = STEPS.get(bytes.trailing_zeros() as usize) {
        (register, bytes) = (multiply(*step, register), bytes & (bytes - 1));
    }
    register
}

#[cfg(test)]
mod tests {
    use super::*;

    fn envelope(source: &str, destination: &str) -> Envelope {
        Envelope::new(source.parse().unwrap(), destination.parse().unwrap())
    }

    fn sealed(envelope: &Envelope, length: usize) -> Vec<u8> {
        let packet: Vec<u8> = (1..=251).cycle().take(length).collect();
        [&packet[..], &envelope.icrc(&packet).to_le_bytes()].concat()
    }

    #[test]
    fn a_receiver_finds_the_identification_and_still_sees_damage() {
        let (mut random, plain) =
            (fastrand::Rng::with_seed(1), envelope("10.0.0.1:50000", "10.0.0.2"));
        for _ in 0..300 {
            let sent =
                Envelope { identification: random.u16(..), hop_limit: random.u8(..), ..plain };
            let (mut packet, mut received) = (sealed(&sent, random.usize(12..4200)), plain);
            assert!(received.open(&packet).is_some());
            assert_eq!(received.identification, sent.identification);
            let place = random.usize(5..packet.len());
            packet[place] ^= 1 << random.u8(..8);
            assert!({ plain }.open(&packet).is_none());
        }
    }

    #[test]
    fn ipv6_leaves_nothing_to_solve_for() {
        let mut sent = envelope("[fd00::1]:50000", "fd00::2");
        assert!(Envelope { traffic_class: 9, ..sent }.open(&sealed(&sent, 100)).is_some());
        assert!(sent.open(&sealed(&envelope("[fd00::3]:50000", "fd00::2"), 100)).is_none());
    }

    #[test]
    fn a_datagram_shows_both_addresses_and_a_right_checksum() {
        for sent in
            [envelope("192.168.255.254:1", "172.31.255.253"), envelope("[fd00::1]:1", "fd00::2")]
        {
            assert_eq!(
                gids_of(&sent.grh(4000)),
                [gid_of(sent.source.ip()), gid_of(sent.destination)]
            );
            let (bytes, start) = sent.headers(4000);
            let sum: u32 = bytes[20..40]
                .as_chunks()
                .0
                .iter()
                .map(|&word| u32::from(u16::from_be_bytes(word)))
                .sum();
            assert!(start == 0 || sum.is_multiple_of(0xffff));
        }
    }
}
