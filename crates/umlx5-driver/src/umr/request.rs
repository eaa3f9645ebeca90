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
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Mapping {
    pub(crate) iova: usize,
    pub(crate) length: usize,
    /// For a key with entries of one size.
    pub(crate) page_shift: Option<u8>,
}

/// A request to rewrite one key. Each method adds to what it changes.
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct Umr<'a> {
    pub(crate) key: Mkey,
    flags: UmrFlags,
    /// Which of the next five count. The segments are byte arrays, and slow to build up step by step.
    mask: UmrMask,
    free: bool,
    pd: Pdn,
    qpn: Qpn,
    rights: Rights,
    mapping: Mapping,
    /// Where the table goes in the key's, in bytes.
    offset: usize,
    table: &'a [u8],
    /// Lets the card read the table where it lies.
    table_key: Mkey,
}

impl<'a> Umr<'a> {
    /// The most table that one UMR loads. Its 16-bit count stops just short of twice this.
    pub(crate) const MAX_TABLE: usize = 512 << 10;

    #[inline]
    pub(crate) fn on(key: Mkey) -> Self {
        Self { key, ..Self::default() }
    }

    /// Makes a key of the posting queue pair's domain free.
    #[inline]
    pub fn invalidate(key: Mkey) -> Self {
        Self::on(key).flagged(UmrFlags::CHECK_QPN).free()
    }

    #[inline]
    pub(crate) fn flagged(self, flags: UmrFlags) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    /// Frees the key, whether or not it is free already.
    #[inline]
    pub(crate) fn free(self) -> Self {
        Self { mask: self.mask | UmrMask::FREE, free: true, ..self }
    }

    #[inline]
    pub(crate) fn in_domain(self, pd: Pdn) -> Self {
        Self { mask: self.mask | UmrMask::PD, pd, ..self }
    }

    #[inline]
    pub(crate) fn bound_to(self, qpn: Qpn) -> Self {
        Self { mask: self.mask | UmrMask::QPN, qpn, ..self }
    }

    /// Gives exactly `rights` and that to read locally. Where the card cannot change the atomic right
    /// it is left alone, so the key must have been made with the one that is wanted.
    #[inline]
    pub(crate) fn granting(self, rights: Rights, caps: &HcaCaps) -> Self {
        let mut changed = Rights::all();
        changed.set(Rights::ATOMIC, caps.atomic() && !caps.umr_modify_atomic_disabled());
        Self {
            mask: self.mask | UmrMask::of_rights(changed),
            rights: rights | Rights::LOCAL_READ,
            ..self
        }
    }

    /// Puts the key to use over `mapping`, under the tag by which this request names it.
    #[inline]
    pub(crate) fn enabling(self, mapping: Mapping) -> Self {
        let mut fields = UmrMask::FREE | UmrMask::TAG | UmrMask::START | UmrMask::LENGTH;
        fields.set(UmrMask::PAGE_SIZE, mapping.page_shift.is_some());
        Self { mask: self.mask | fields, free: false, mapping, ..self }
    }

    /// Loads `table` at `offset` bytes into the key's.
    #[inline]
    pub(crate) fn loading(self, table: &'a Table, offset: usize, table_key: Mkey) -> Self {
        Self { table: table.padded(), offset, table_key, ..self }
    }

    /// The key that it rewrites, with the tag that it leaves.
    #[inline]
    pub fn key(&self) -> Mkey {
        self.key
    }

    /// Refuses what the card would, since a failed UMR takes its queue pair down.
    #[inline]
    pub(crate) fn check(&self, caps: &HcaCaps) -> Result<(), Error> {
        match self.mask.forbidden_by(caps) {
            forbidden if forbidden.is_empty() => {
                at_most("the table of one UMR", self.table.len(), Self::MAX_TABLE)
            }
            forbidden => Err(Error::ForbiddenMask(forbidden)),
        }
    }

    /// Gives `post` the two segments that follow the control segment, and the rest. A table of more
    /// than `inline_limit` bytes is pointed to, and must stay as it is until the request completes.
    #[inline(always)]
    pub(crate) fn encode<T>(
        &self,
        inline_limit: usize,
        post: impl FnOnce(UmrSegment, MkeyContext, &[u8]) -> T,
    ) -> T {
        let pointer;
        let (flags, rest) = if self.table.len() <= inline_limit {
            (UmrFlags::INLINE, self.table)
        } else {
            let table = DataSegment::new().with_key(self.table_key).with_length(self.table.len());
            pointer = table.with_address(self.table.as_ptr().expose_provenance());
            (UmrFlags::empty(), pointer.as_bytes())
        };
        let control = UmrSegment::new().with_flags(self.flags | flags).with_mask(self.mask);
        let control = control.with_table_octowords(self.table.len() / OCTOWORD);
        let control =
            if self.offset == 0 { control } else { control.with_offset(self.offset / OCTOWORD) };
        let context = MkeyContext::new()
            .with_free(self.free)
            .with_rights(self.rights)
            .with_qpn(self.qpn)
            .with_tag(self.key.tag())
            .with_pd(self.pd)
            .with_start(self.mapping.iova)
            .with_length(self.mapping.length)
            .with_page_shift(self.mapping.page_shift.unwrap_or(0));
        post(control, context, rest)
    }
}
