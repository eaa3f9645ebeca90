//! Datagrams: where they go, and where they came from.

use std::fmt;

use umlx5_hw::Qpn;
use umlx5_hw::cq::Cqe;
use umlx5_hw::wqe::{AddressVector, DataSegment, Grh};
use zerocopy::IntoBytes;

use super::completion::Note;
use super::options::HOP_LIMIT;
use crate::error::require;
use crate::{Access, Address, Domain, Error, QueuePair, Region, Result};

/// Where [`Op::to`](crate::Op::to) sends a datagram. It holds nothing on the card.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct AddressHandle(pub(super) AddressVector);

/// A multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    /// Its global identifier, which starts with 0xff.
    pub gid: [u8; 16],
    /// Its local identifier, from 0xc000 to 0xfffe. A link that has none ignores this.
    pub lid: u16,
}

impl Group {
    fn check(self) -> Result<()> {
        require(self.gid[0] == 0xff, || Error::Invalid("a group's GID must start with 0xff"))
    }
}

impl AddressHandle {
    fn new(domain: &Domain, to: Qpn, key: u32, lid: u16, gid: Option<[u8; 16]>) -> Result<Self> {
        let local = AddressVector::new().with_extended(true).with_qpn(to).with_remote_lid(lid);
        let vector = gid.map_or(local, |gid| {
            local.with_global(true).with_remote_gid(gid).with_hop_limit(HOP_LIMIT)
        });
        domain.pd.device().hca().route(vector.with_qkey(key)).map(Self).map_err(Error::NoRoute)
    }
}

impl Domain {
    /// The way to the datagram queue pair at `peer`, whose [key](crate::Transport::Datagram) is `key`.
    /// As in verbs, a key with its top bit set stands for the sender's own.
    pub fn address_handle(&self, peer: Address, key: u32) -> Result<AddressHandle> {
        peer.check()?;
        let gid = peer.is_global().then_some(peer.gid);
        AddressHandle::new(self, Qpn(peer.queue_pair), key, peer.lid, gid)
    }

    /// The way to every queue pair that has [joined](QueuePair::join) `group` and has `key`.
    pub fn group_handle(&self, group: Group, key: u32) -> Result<AddressHandle> {
        group.check()?;
        let has_lids = self.device().port()?.lid != 0;
        require(!has_lids || (0xc000..0xffff).contains(&group.lid), || {
            Error::Invalid("a group's LID must be from 0xc000 to 0xfffe")
        })?;
        AddressHandle::new(self, Qpn::ANY, key, group.lid, Some(group.gid))
    }
}

impl QueuePair {
    /// Has a datagram queue pair receive what is sent to `group`, its own datagrams included.
    pub fn join(&self, group: Group) -> Result<()> {
        self.check_member(group).and_then(|()| Ok(self.qp.attach(group.gid)?))
    }

    /// Undoes [`Self::join`].
    pub fn leave(&self, group: Group) -> Result<()> {
        self.check_member(group).and_then(|()| Ok(self.qp.detach(group.gid)?))
    }

    fn check_member(&self, group: Group) -> Result<()> {
        require(self.options.is_datagram(), || {
            Error::Invalid("only a datagram queue pair can be in a group")
        })?;
        group.check()
    }
}

/// Room for the route header that the card puts before each datagram, so that the caller's memory
/// gets the payload alone.
pub(super) struct Headers {
    region: Region,
    list: Vec<DataSegment>,
}

impl Headers {
    pub(super) fn new(domain: &Domain, count: usize) -> Result<Self> {
        let region = domain.register(vec![0; count * size_of::<Grh>()], Access::NONE)?;
        Ok(Self { region, list: Vec::new() })
    }

    /// The scatter list of the WQE at `place`.
    #[inline]
    pub(super) fn prepend(&mut self, place: usize, pieces: &[DataSegment]) -> &[DataSegment] {
        let all = self.region.remote();
        let address = crate::region::iova(all.address) + place * size_of::<Grh>();
        let header = DataSegment::new().with_key(umlx5_hw::Mkey(all.key)).with_address(address);
        self.list.clear();
        self.list.push(header.with_length(size_of::<Grh>()));
        self.list.extend_from_slice(pieces);
        &self.list
    }

    /// The length and the sender of the datagram that came in there.
    #[inline]
    pub(super) fn describe(&self, place: usize, cqe: &Cqe) -> (usize, Note) {
        let mut header = Grh::new();
        if cqe.global() {
            self.region.read(place * size_of::<Grh>(), header.as_mut_bytes());
        }
        let (lid, queue_pair) = (cqe.source_lid(), cqe.source_qpn().0);
        let sender = Address {
            lid,
            queue_pair,
            sequence: 0,
            gid: if cqe.global() { umlx5_wire::roce::gids_of(&header)[0] } else { [0; 16] },
        };
        (cqe.length().saturating_sub(size_of::<Grh>()), Note::Sender(sender))
    }
}

impl fmt::Debug for AddressHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (lid, queue_pair, gid) = (self.0.remote_lid(), self.0.qpn().0, self.0.remote_gid());
        write!(f, "AddressHandle({})", Address { lid, queue_pair, sequence: 0, gid })
    }
}
