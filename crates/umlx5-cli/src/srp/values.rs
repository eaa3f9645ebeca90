//! Values as users type them, and as they are shown.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use umlx5_srp::{DiskInfo, IpNet};

pub(super) fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let found = text.trim().to_socket_addrs().map(|mut all| all.next());
    let cause = match found {
        Ok(Some(address)) => return Ok(address),
        Ok(None) => "the name has no address".into(),
        Err(error) => error.to_string(),
    };
    Err(format!("{cause}; it should be like 127.0.0.1:5555 or [::1]:5555"))
}

pub(super) fn network(text: &str) -> Result<IpNet, &'static str> {
    let text = text.trim();
    let parsed = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    parsed.or(Err("it should be like 192.0.2.7, 192.0.2.0/24 or 2001:db8::/32"))
}

/// Linux shows a GUID with `0x`, or in groups between colons.
pub(super) fn guid(text: &str) -> Result<u64, &'static str> {
    let digits = text.trim().to_lowercase().replace(':', "");
    u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(&digits), 16)
        .or(Err("it should be at most 16 hexadecimal digits"))
}

pub(super) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim();
    let number = text.strip_suffix('s').unwrap_or(text).parse().ok();
    number
        .and_then(|it| Duration::try_from_secs_f64(it).ok())
        .ok_or("it should be a number of seconds")
}

/// One line about `disk`.
pub(super) fn describe(disk: &DiskInfo) -> String {
    let DiskInfo { lun, blocks, block_size, vendor, product, serial, .. } = disk;
    let scale = (disk.size().max(1).ilog2() / 10) as usize;
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][scale];
    let size = (disk.size() as f64 / (1_u64 << (10 * scale)) as f64 * 100.0).round() / 100.0;
    let access = if disk.read_only { "read-only" } else { "writable" };
    format!(
        "LUN {lun}: {size} {unit} ({blocks} blocks of {block_size}), {access}, {vendor} {product} {serial}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_taken_as_other_tools_show_them() {
        for text in ["0x0002c90300a1b2c3", " 0002:C903:00A1:B2C3\n", "2c90300a1b2c3"] {
            assert_eq!(guid(text), Ok(0x0002_c903_00a1_b2c3));
        }
        assert_eq!(network("192.0.2.7 "), network("192.0.2.7/32"));
        assert_eq!(seconds("1.5s"), Ok(Duration::from_millis(1500)));
        assert!(guid("").is_err() && network("192.0.2.0/33").is_err() && seconds("-1").is_err());
        assert!(socket_address("127.0.0.1").is_err() && socket_address(" [::1]:1").is_ok());
    }
}
