//! What a UMR says. Its segments are built once, and copied straight into a send ring, as in Linux's
//! "RDMA/mlx5: Introduce mlx5_umr_post_send_wait()".

use umlx5_hw::caps::HcaCaps;
use umlx5_hw::mkey::{MkeyContext, OCTOWORD, Rights};
use umlx5_hw::wqe::{DataSegment, UmrFlags, UmrMask, UmrSegment};
use umlx5_hw::{Mkey, Pdn, Qpn};
use zerocopy::IntoBytes;

use super::Table;
use crate::Error;
use crate::error::at_most;

/// The range that a key is to cover.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mapping {
    pub(crate) iova: usize,
    pub(crate) length: usize,
    /// For a key with entries of one size.
    pub(crate) page_shift: Option<u8>,
}

/// A request to rewrite one key. Each method adds to what it changes.
#[derive(Clone, Copy)]
#[must_use]
pub struct Umr<'a> {
    pub(crate) key: Mkey,
    control: UmrSegment,
    context: MkeyContext,
    table: &'a [u8],
    /// Lets the card read the table where it lies.
    table_key: Mkey,
}

impl<'a> Umr<'a> {
    /// The most table that one UMR loads. Its 16-bit count stops just short of twice this.
    pub(crate) const MAX_TABLE: usize = 512 << 10;

    #[inline]
    pub(crate) fn on(key: Mkey) -> Self {
        Self {
            key,
            control: UmrSegment::new(),
            context: MkeyContext::new(),
            table: &[],
            table_key: Mkey(0),
        }
    }

    /// Makes a key of the posting queue pair's domain free.
    #[inline]
    pub fn invalidate(key: Mkey) -> Self {
        Self::on(key).flagged(UmrFlags::CHECK_QPN).free()
    }

    #[inline]
    fn setting(self, fields: UmrMask, context: MkeyContext) -> Self {
        Self { control: self.control.with_mask(self.control.mask() | fields), context, ..self }
    }

    #[inline]
    pub(crate) fn flagged(self, flags: UmrFlags) -> Self {
        Self { control: self.control.with_flags(self.control.flags() | flags), ..self }
    }

    /// Frees the key, whether or not it is free already.
    #[inline]
    pub(crate) fn free(self) -> Self {
        self.setting(UmrMask::FREE, self.context.with_free(true))
    }

    #[inline]
    pub(crate) fn in_domain(self, pd: Pdn) -> Self {
        self.setting(UmrMask::PD, self.context.with_pd(pd))
    }

    #[inline]
    pub(crate) fn bound_to(self, qpn: Qpn) -> Self {
        self.setting(UmrMask::QPN, self.context.with_qpn(qpn))
    }

    /// Gives exactly `rights` and that to read locally. Where the card cannot change the atomic right
    /// it is left alone, so the key must have been made with the one that is wanted.
    #[inline]
    pub(crate) fn granting(self, rights: Rights, caps: &HcaCaps) -> Self {
        let mut changed = Rights::all();
        changed.set(Rights::ATOMIC, caps.atomic() && !caps.umr_modify_atomic_disabled());
        self.setting(
            UmrMask::of_rights(changed),
            self.context.with_rights(rights | Rights::LOCAL_READ),
        )
    }

    /// Puts the key to use over `mapping`, under the tag by which this request names it.
    #[inline]
    pub(crate) fn enabling(self, mapping: Mapping) -> Self {
        let context = self.context.with_free(false).with_tag(self.key.tag());
        let context = context.with_start(mapping.iova).with_length(mapping.length);
        let mut fields = UmrMask::FREE | UmrMask::TAG | UmrMask::START | UmrMask::LENGTH;
        fields.set(UmrMask::PAGE_SIZE, mapping.page_shift.is_some());
        self.setting(fields, context.with_page_shift(mapping.page_shift.unwrap_or(0)))
    }

    /// Loads `table` at `offset` bytes into the key's.
    #[inline]
    pub(crate) fn loading(self, table: &'a Table, offset: usize, table_key: Mkey) -> Self {
        let control = self.control.with_table_octowords(table.padded().len() / OCTOWORD);
        let control = if offset == 0 { control } else { control.with_offset(offset / OCTOWORD) };
        Self { control, table: table.padded(), table_key, ..self }
    }

    /// The key that it rewrites, with the tag that it leaves.
    pub fn key(&self) -> Mkey {
        self.key
    }

    /// Refuses what the card would, since a failed UMR takes its queue pair down.
    #[inline]
    pub(crate) fn check(&self, caps: &HcaCaps) -> Result<(), Error> {
        match self.control.mask().forbidden_by(caps) {
            forbidden if forbidden.is_empty() => {
                at_most("the table of one UMR", self.table.len(), Self::MAX_TABLE)
            }
            forbidden => Err(Error::ForbiddenMask(forbidden)),
        }
    }

    /// Gives `post` the segments that follow the control segment. A table of more than
    /// `inline_limit` bytes is pointed to, and must stay as it is until the request completes.
    #[inline]
    pub(crate) fn encode<T>(&self, inline_limit: usize, post: impl FnOnce([&[u8]; 3]) -> T) -> T {
        if self.table.len() <= inline_limit {
            let control = self.flagged(UmrFlags::INLINE).control;
            return post([control.as_bytes(), self.context.as_bytes(), self.table]);
        }
        let pointer = DataSegment::new().with_key(self.table_key).with_length(self.table.len());
        let pointer = pointer.with_address(self.table.as_ptr().expose_provenance());
        post([self.control.as_bytes(), self.context.as_bytes(), pointer.as_bytes()])
    }
}
