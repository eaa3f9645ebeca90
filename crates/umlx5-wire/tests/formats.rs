//! Holds the formats to Linux's headers, and checks what they refuse.

use std::fs;

use umlx5_hw::layout::{Codes, Layout};
use umlx5_wire::cm::*;
use umlx5_wire::ip::{IpHeader, PortSpace, ServiceId};
use zerocopy::IntoBytes;

/// A header of Linux, with each definition on one line.
fn header(name: &str) -> String {
    let trees = fs::read_dir("/usr/src").unwrap();
    let found = trees.map(|tree| tree.unwrap().path().join("include").join(name));
    let path = found.filter(|path| path.exists()).max();
    let path = path.expect("Linux's headers; `cargo xtask test` installs them");
    fs::read_to_string(path).unwrap().replace("\\\n", " ")
}

/// The first bit and the width that `ibta_vol1_c12.h` gives a field.
fn place(header: &str, name: &str) -> (usize, usize) {
    let line = header.lines().find(|line| line.split_whitespace().nth(1) == Some(name));
    let (kind, arguments) = line.expect(name).split_once('(').unwrap();
    let numbers: Vec<usize> =
        arguments.split([',', ')']).filter_map(|word| word.trim().parse().ok()).collect();
    match numbers[..] {
        [byte, bit, width] if kind.ends_with("BLOC") => (8 * byte + bit, width),
        [byte, width] => (8 * byte, width),
        [byte] if kind.ends_with("64_LOC") => (8 * byte, 64),
        _ => panic!("cannot read the definition of {name}"),
    }
}

#[test]
fn fields_lie_where_linux_has_them() {
    fn check<T: Layout>(header: &str) {
        for field in T::FIELDS {
            let name = format!("{}_{}", T::C_NAME, field.c_member.to_uppercase());
            assert_eq!((field.offset, field.width), place(header, &name), "{name}");
        }
    }
    let header = header("rdma/ibta_vol1_c12.h");
    check::<Request>(&header);
    check::<Receipt>(&header);
    check::<Reject>(&header);
    check::<Reply>(&header);
    check::<Ready>(&header);
    check::<Disconnect>(&header);
    check::<Disconnected>(&header);
    check::<Lookup>(&header);
    check::<Answer>(&header);
}

#[test]
fn reasons_have_linuxs_numbers() {
    let header = header("rdma/ib_cm.h").replace([' ', '\t'], "");
    for (name, value) in Reason::C_VALUES {
        assert!(header.contains(&format!("\n{name}={value},")), "{name}");
    }
}

#[test]
fn a_datagram_is_read_as_it_was_written() {
    let ready = Ready::new().with_local_id(CommId(0x0a0b_0c0d)).with_remote_id(CommId(5));
    let datagram = Datagram { vendor_options: 9, ..Datagram::new(0x0102, ready) };
    let bytes = datagram.to_bytes();
    assert_eq!(bytes[..16], [1, 7, 2, 3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2]);
    assert_eq!(bytes[16..32], [0, 0x14, 0, 0, 0, 0, 0, 9, 0xa, 0xb, 0xc, 0xd, 0, 0, 0, 5]);
    assert_eq!(Datagram::parse(&bytes), Ok(datagram));

    assert_eq!(Datagram::parse(&bytes[..255]), Err(Malformed::Length(255)));
    let changed = |index: usize| {
        let mut bytes = bytes;
        bytes[index] += 0x10;
        Datagram::parse(&bytes)
    };
    assert!((0..4).all(|index| matches!(changed(index), Err(Malformed::Header(_)))));
    assert_eq!(changed(17), Err(Malformed::Attribute(0x24)));
}

#[test]
fn addresses_and_ports_travel_as_annex_a11_says() {
    let service = ServiceId::new(PortSpace::TCP, 7174);
    assert_eq!((service.0, service.port()), (0x0106_1c06, Some((PortSpace::TCP, 7174))));
    assert_eq!(ServiceId(1 << 32 | service.0).port(), None);

    let four = IpHeader::between("10.0.0.1:258".parse().unwrap(), "10.0.0.2".parse().unwrap());
    let expected = [&[0, 0x40, 1, 2][..], &[0; 12], &[10, 0, 0, 1], &[0; 12], &[10, 0, 0, 2]];
    assert_eq!(four.as_bytes(), expected.concat());
    assert_eq!(four.with_version(1).addresses(), None);
    for (source, destination) in [("10.0.0.1:258", "10.0.0.2"), ("[::1]:9", "fd00::7")] {
        let ends = (source.parse().unwrap(), destination.parse().unwrap());
        assert_eq!(IpHeader::between(ends.0, ends.1).addresses(), Some(ends));
    }
}
