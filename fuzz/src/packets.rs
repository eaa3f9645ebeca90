//! The formats of `umlx5-wire`. What is read must be read the same once it has been written back.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use umlx5_wire::cm::{self, Datagram, Message};
use umlx5_wire::frame::{Frame, Operation};
use umlx5_wire::ip::{IpHeader, ServiceId};
use umlx5_wire::roce::{Envelope, PORT};
use zerocopy::FromBytes;

use crate::card::RELIABLE;
use crate::script::bytes;
use crate::{Rig, Tally, ingress, wqes};

pub(crate) fn run(_: &Rig, input: &[u8]) -> Tally {
    for address in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
        let mut envelope = Envelope::new((address, PORT).into(), address);
        envelope.open(input);
        let sealed = bytes![input, envelope.icrc(input).to_le_bytes()];
        assert_eq!(envelope.open(&sealed), Some(input));
    }
    if let Some((source, destination)) =
        IpHeader::ref_from_prefix(input).ok().and_then(|read| read.0.addresses())
    {
        assert_eq!(
            IpHeader::between(source, destination).addresses().map(|both| both.0.port()),
            Some(source.port())
        );
    }
    if let Ok((id, _)) = u64::read_from_prefix(input)
        && let Some((space, port)) = ServiceId(id).port()
    {
        assert_eq!(ServiceId::new(space, port).port(), Some((space, port)));
    }
    let frame = Frame::parse(input).inspect(|&(frame, payload)| {
        let (headers, used) = frame.headers(payload.len());
        let written = bytes![headers[..used], input[used..]];
        let solicited = frame.solicited && frame.last;
        assert_eq!(Frame::parse(&written), Ok((Frame { solicited, ..frame }, payload)));
    });
    let datagram = Datagram::parse(input).inspect(|datagram| {
        assert_eq!(Datagram::parse(&datagram.to_bytes()), Ok(*datagram));
        let opens = matches!(datagram.message, Message::Request(_) | Message::Lookup(_));
        assert_eq!(datagram.message.addressee().is_none(), opens);
    });
    Tally(vec![frame.is_ok() || datagram.is_ok()])
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let operations =
        wqes::OPCODES.map(Operation::Request).into_iter().chain([Operation::ReadResponse]);
    let frames = operations.flat_map(|operation| ingress::message(RELIABLE, operation, 600));
    let messages: [Message; 3] =
        [cm::Request::new().into(), cm::Reply::new().into(), cm::Reject::new().into()];
    frames.chain(messages.map(|message| Datagram::new(1, message).to_bytes().into())).collect()
}
