//! What a key permits. The owner and a peer that works unaided apply the same checks.

use std::num::NonZeroU32;

use umlx5_fabric::{Notice, Spot};
use umlx5_hw::mkey::Rights;
use umlx5_hw::{Mkey, Pdn, Qpn};

use crate::KeyFault;
use crate::transport::{halves, join};

/// Who uses a key, and for what.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Access {
    pub(crate) pd: Pdn,
    pub(crate) qpn: Qpn,
    pub(crate) need: Rights,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) key: Mkey,
    pub(crate) pd: Pdn,
    pub(crate) qpn: Qpn,
    pub(crate) rights: Rights,
    pub(crate) start: usize,
    pub(crate) length: usize,
}

impl Grant {
    #[inline(always)]
    pub(crate) fn check_holder(&self, key: Mkey, access: Access) -> Result<(), KeyFault> {
        if key != self.key {
            Err(KeyFault::Tag(self.key))
        } else if access.pd != self.pd {
            Err(KeyFault::Domain { key: self.pd, queue_pair: access.pd })
        } else if self.qpn != Qpn::ANY && self.qpn != access.qpn {
            Err(KeyFault::Bound(self.qpn))
        } else {
            Ok(())
        }
    }

    /// Returns how far into the key's bytes `address` is.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        key: Mkey,
        address: usize,
        length: usize,
        access: Access,
    ) -> Result<usize, KeyFault> {
        self.check_holder(key, access)?;
        if !self.rights.contains(access.need) {
            return Err(KeyFault::Right(access.need));
        }
        let inside = |offset: &usize| *offset <= self.length && length <= self.length - offset;
        let (start, covered) = (self.start, self.length);
        match address.checked_sub(start).filter(inside) {
            Some(offset) => Ok(offset),
            None => Err(KeyFault::Range { address, length, start, covered }),
        }
    }

    /// How many pages of this size the range touches. It must not wrap.
    pub(crate) fn pages(&self, page_shift: u8) -> usize {
        match self.length {
            0 => 0,
            length => ((self.start + (length - 1)) >> page_shift) - (self.start >> page_shift) + 1,
        }
    }
}

/// What peers are told of a key whose bytes are contiguous.
pub(crate) struct KeyNotice {
    pub(crate) grant: Grant,
    /// Where its first byte is in the owner's process.
    pub(crate) address: usize,
    /// The same byte, if the key lies in a segment.
    pub(crate) shared: Option<Spot>,
}

impl KeyNotice {
    #[inline]
    pub(crate) fn encode(&self) -> Notice {
        let Grant { key, pd, qpn, rights, start, length } = self.grant;
        let (segment, offset) =
            self.shared.map_or((0, 0), |spot| (spot.segment.get(), spot.offset));
        let [start, length, address, offset] =
            [start, length, self.address, offset].map(|word| word as u64);
        let (holder, owner) = (join(key.0, rights.bits().into()), join(pd.0, qpn.0));
        [holder, owner, start, length, address, offset, segment.into()]
    }

    #[inline]
    pub(crate) fn decode(notice: Notice) -> Self {
        let ((key, rights), (pd, qpn)) = (halves(notice[0]), halves(notice[1]));
        let [_, _, start, length, address, offset, _] =
            notice.map(|word| word.try_into().unwrap_or(0));
        let rights = Rights::from_bits_truncate(rights.to_le_bytes()[0]);
        let grant = Grant { key: Mkey(key), pd: Pdn(pd), qpn: Qpn(qpn), rights, start, length };
        let shared = NonZeroU32::new(halves(notice[6]).0).map(|segment| Spot { segment, offset });
        Self { grant, address, shared }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRANT: Grant = Grant {
        key: Mkey(0x1234),
        pd: Pdn(3),
        qpn: Qpn(9),
        rights: Rights::REMOTE_READ,
        start: 0x1000,
        length: 100,
    };
    const ACCESS: Access = Access { pd: Pdn(3), qpn: Qpn(9), need: Rights::REMOTE_READ };

    #[test]
    fn each_rule_has_its_own_fault() {
        let check = |key, access| GRANT.check(key, 0x1001, 99, access);
        assert_eq!(check(GRANT.key, ACCESS), Ok(1));
        assert_eq!(check(GRANT.key.next_tag(), ACCESS), Err(KeyFault::Tag(GRANT.key)));
        let foreign = check(GRANT.key, Access { pd: Pdn(4), ..ACCESS });
        assert_eq!(foreign, Err(KeyFault::Domain { key: Pdn(3), queue_pair: Pdn(4) }));
        assert_eq!(
            check(GRANT.key, Access { qpn: Qpn(8), ..ACCESS }),
            Err(KeyFault::Bound(Qpn(9)))
        );
        let write = check(GRANT.key, Access { need: Rights::REMOTE_WRITE, ..ACCESS });
        assert_eq!(write, Err(KeyFault::Right(Rights::REMOTE_WRITE)));
    }

    #[test]
    fn no_range_wraps_its_way_inside() {
        for (address, length) in
            [(0xfff, 1), (0x1000, 101), (0x1064, 1), (0x1001, usize::MAX), (usize::MAX, 2)]
        {
            let refused = GRANT.check(GRANT.key, address, length, ACCESS);
            assert!(matches!(refused, Err(KeyFault::Range { .. })), "{length} at {address:#x}");
        }
    }

    #[test]
    fn a_notice_carries_the_whole_grant() {
        let shared = Some(Spot { segment: NonZeroU32::MAX, offset: 5 });
        let carried = KeyNotice::decode(KeyNotice { grant: GRANT, address: 77, shared }.encode());
        assert_eq!((carried.grant, carried.address, carried.shared), (GRANT, 77, shared));
    }
}
