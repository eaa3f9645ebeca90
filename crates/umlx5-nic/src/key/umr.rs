//! UMR: rewriting a key from a work request. A UMR that is refused changes nothing.

use umlx5_hw::mkey::{AccessMode, MkeyContext, OCTOWORD, Rights, TABLE_ALIGN};
use umlx5_hw::qp::{QpContext, Service};
use umlx5_hw::wqe::{DataSegment, UmrFlags, UmrMask, UmrSegment};
use umlx5_hw::{Mkey, Qpn};
use zerocopy::FromBytes;

use super::{Access, Grant, Key, Keys};
use crate::memory::Pieces;
use crate::model::Capabilities;
use crate::{Fault, KeyFault, UmrFault, WqeFault};

/// A UMR, and the queue pair that posted it.
pub(crate) struct Umr<'a> {
    key: Mkey,
    pub(super) control: &'a UmrSegment,
    pub(super) context: &'a MkeyContext,
    /// The table, or the segment that points to it.
    pub(super) rest: &'a [u8],
    qpn: Qpn,
    poster: &'a QpContext,
}

impl<'a> Umr<'a> {
    /// Reads the segments that follow the control segment.
    #[inline]
    pub(crate) fn parse(
        key: Mkey,
        body: &'a [u8],
        qpn: Qpn,
        poster: &'a QpContext,
    ) -> Result<Self, WqeFault> {
        let (control, body) = UmrSegment::ref_from_prefix(body).map_err(|_| WqeFault::Truncated)?;
        let (context, rest) =
            MkeyContext::ref_from_prefix(body).map_err(|_| WqeFault::Truncated)?;
        Ok(Self { key, control, context, rest, qpn, poster })
    }

    pub(super) fn table_bytes(&self) -> usize {
        self.control.table_octowords() * OCTOWORD
    }

    fn check_permission(&self, key: &Key, caps: &Capabilities) -> Result<(), UmrFault> {
        let (mask, pd) = (self.control.mask(), self.poster.pd());
        let is_drivers = self.poster.service() == Service::REG_UMR;
        let of_pages = matches!(key.mode, AccessMode::MTT | AccessMode::PA);
        let forbidden = mask.forbidden_by(&caps.general);
        if !is_drivers && key.grant.pd != pd {
            Err(KeyFault::Domain { key: key.grant.pd, queue_pair: pd }.into())
        } else if !key.umr_enabled {
            Err(UmrFault::Fixed)
        } else if of_pages && !self.poster.fast_registration()
            || !is_drivers && mask.contains(UmrMask::PD)
        {
            Err(UmrFault::Privilege)
        } else if !forbidden.is_empty() {
            Err(UmrFault::Mask(forbidden))
        } else if !of_pages && caps.general.umr_indirect_mkey_disabled() {
            Err(UmrFault::Indirect)
        } else {
            Ok(())
        }
    }

    fn check_state(&self, key: &Key) -> Result<(), UmrFault> {
        let flags = self.control.flags();
        if flags.contains(UmrFlags::EXPECT_FREE) && !key.free {
            Err(UmrFault::Live)
        } else if flags.contains(UmrFlags::EXPECT_LIVE) && key.free {
            Err(KeyFault::Free.into())
        } else if flags.contains(UmrFlags::CHECK_QPN)
            && ![Qpn::ANY, self.qpn].contains(&key.grant.qpn)
        {
            Err(KeyFault::Bound(key.grant.qpn).into())
        } else {
            Ok(())
        }
    }

    fn check_table(&self, key: &Key, caps: &Capabilities) -> Result<(), UmrFault> {
        let offset = self.control.offset();
        let needed = offset + self.control.table_octowords();
        if offset > usize::from(u16::MAX) && !caps.general.umr_extended_translation_offset() {
            Err(UmrFault::Offset(offset))
        } else if !(self.table_bytes() | (offset * OCTOWORD)).is_multiple_of(TABLE_ALIGN) {
            Err(UmrFault::Table)
        } else if needed > key.capacity {
            Err(UmrFault::Overflow { needed, capacity: key.capacity })
        } else {
            Ok(())
        }
    }

    /// The value in the UMR if the mask selects it, and else the key's own.
    #[inline]
    pub(super) fn pick<T>(&self, field: UmrMask, new: impl FnOnce(&MkeyContext) -> T, old: T) -> T {
        if self.control.mask().contains(field) { new(self.context) } else { old }
    }

    fn grant_after(&self, old: &Grant) -> Grant {
        let changed = self.control.mask().rights();
        let length = |new: &MkeyContext| if new.length64() { usize::MAX } else { new.length() };
        Grant {
            key: self.pick(UmrMask::TAG, |new| Mkey::new(old.key.index(), new.tag()), old.key),
            pd: self.pick(UmrMask::PD, MkeyContext::pd, old.pd),
            qpn: self.pick(UmrMask::QPN, MkeyContext::qpn, old.qpn),
            rights: old.rights.difference(changed) | self.context.rights() & changed,
            start: self.pick(UmrMask::START, MkeyContext::start, old.start),
            length: self.pick(UmrMask::LENGTH, length, old.length),
        }
    }
}

impl Keys {
    /// Carries out `umr`. `pieces` and `fetched` are scratch space for a table that is not inline.
    pub(crate) fn rewrite(
        &mut self,
        umr: &Umr<'_>,
        pieces: &mut Pieces,
        fetched: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        let refuse = |fault: UmrFault| Fault::Umr(umr.key, fault);
        // The tag is not compared: a UMR that sets a new one names the key by it.
        let index = umr.key.index();
        let key = self.board.get(index).ok_or_else(|| refuse(KeyFault::Unknown.into()))?;
        umr.check_permission(key, &self.caps).map_err(refuse)?;
        umr.check_state(key).map_err(refuse)?;
        umr.check_table(key, &self.caps).map_err(refuse)?;

        let mut grant = umr.grant_after(&key.grant);
        let signing = match key.signing.is_some() || umr.signs() {
            true => {
                umr.signing_after(key, &mut grant, self).map_err(|fault| refuse(fault.into()))?
            }
            false => None,
        };
        let free = umr.pick(UmrMask::FREE, MkeyContext::free, key.free);
        let page_shift = umr.pick(UmrMask::PAGE_SIZE, MkeyContext::page_shift, key.page_shift);
        if !free {
            key.check_geometry(&grant, page_shift, &self.caps).map_err(refuse)?;
        }
        let table = match umr.table_bytes() {
            0 => &[],
            bytes if umr.control.flags().contains(UmrFlags::INLINE) => {
                umr.rest.get(..bytes).ok_or(WqeFault::Truncated)?
            }
            _ => self.fetch_table(umr, pieces, fetched)?,
        };

        self.change(
            index,
            #[inline(always)]
            |key| {
                if free && !key.free {
                    key.set_free();
                }
                if !table.is_empty() {
                    key.table.load(umr.control.offset(), table);
                    key.damage = None;
                }
                let remote_invalidate = MkeyContext::remote_invalidate;
                key.remote_invalidate =
                    umr.pick(UmrMask::REMOTE_INVALIDATE, remote_invalidate, key.remote_invalidate);
                (key.grant, key.free, key.page_shift) = (grant, free, page_shift);
                if signing.is_some() {
                    key.signing = signing;
                }
            },
        );
        Ok(())
    }

    #[inline(never)]
    fn fetch_table<'a>(
        &self,
        umr: &Umr<'_>,
        pieces: &mut Pieces,
        fetched: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], Fault> {
        let (pointer, _) =
            DataSegment::ref_from_prefix(umr.rest).map_err(|_| WqeFault::Truncated)?;
        let (key, address, length) = (pointer.key(), pointer.address(), pointer.length());
        if length != umr.table_bytes() || !address.is_multiple_of(TABLE_ALIGN) {
            return Err(Fault::Umr(umr.key, UmrFault::Table));
        }
        let access = Access { pd: umr.poster.pd(), qpn: umr.qpn, need: Rights::LOCAL_READ };
        pieces.clear();
        self.translate(key, address, length, access, pieces)
            .map_err(|fault| Fault::LocalKey(key, fault))?;
        fetched.resize(length, 0);
        pieces.read(fetched).map_err(Fault::LocalMemory)?;
        Ok(fetched)
    }
}
