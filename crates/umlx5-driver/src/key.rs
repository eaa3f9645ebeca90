//! A key on the card.

use std::sync::Arc;

use umlx5_hw::command::{Command, CreateMkeyIn};
use umlx5_hw::mkey::{AccessMode, MTT_SIZE, MkeyContext, OCTOWORD, Rights, TABLE_ALIGN};
use umlx5_hw::{Mkey, PAGE_SHIFT, Pdn, Qpn};
use zerocopy::IntoBytes;

use crate::Error;
use crate::error::at_most;
use crate::firmware::{Firmware, Object};

/// A key, under the tag that it was last given. Dropping it destroys it.
pub(crate) struct Key {
    object: Object,
    tag: u8,
}

/// The size of one entry in the table of a key.
pub(crate) fn entry_size(mode: AccessMode) -> usize {
    if mode == AccessMode::MTT { MTT_SIZE } else { OCTOWORD }
}

/// The context of a free key with room for `entries`, which a UMR can load.
pub(crate) fn blank(pd: Pdn, mode: AccessMode, entries: usize) -> Result<MkeyContext, Error> {
    const MAX_OCTOWORDS: usize = 1 << 31;
    at_most("a key's number of entries", entries, MAX_OCTOWORDS * OCTOWORD / entry_size(mode))?;
    let octowords = (entries * entry_size(mode)).next_multiple_of(TABLE_ALIGN) / OCTOWORD;
    Ok(MkeyContext::new()
        .with_free(true)
        .with_umr_enabled(true)
        .with_pd(pd)
        .with_qpn(Qpn::ANY)
        .with_rights(Rights::LOCAL_READ)
        .with_access_mode(mode)
        .with_page_shift(PAGE_SHIFT)
        .with_table_octowords(octowords))
}

impl Key {
    /// Makes a key with a tag of the driver's choosing. See [`Firmware::create`] for `table`.
    pub(crate) fn create(
        firmware: &Arc<Firmware>,
        context: MkeyContext,
        table: &[u8],
    ) -> Result<Self, Error> {
        Self::create_tagged(firmware, context.with_tag(firmware.fresh_tag()), table)
    }

    pub(crate) fn create_tagged(
        firmware: &Arc<Firmware>,
        context: MkeyContext,
        table: &[u8],
    ) -> Result<Self, Error> {
        let request = CreateMkeyIn::new().with_command(Command::CREATE_MKEY).with_context(context);
        let request = request.with_table_octowords(table.len() / OCTOWORD);
        let object =
            firmware.create(&[request.as_bytes(), table].concat(), Command::DESTROY_MKEY, None)?;
        Ok(Self { object, tag: context.tag() })
    }

    /// A key for the whole address space, in which an I/O address is a process address.
    pub(crate) fn physical(
        firmware: &Arc<Firmware>,
        pd: Pdn,
        rights: Rights,
    ) -> Result<Self, Error> {
        let context = MkeyContext::new().with_access_mode(AccessMode::PA).with_length64(true);
        Self::create(firmware, context.with_pd(pd).with_qpn(Qpn::ANY).with_rights(rights), &[])
    }

    /// The key through which UMRs of `pd` fetch their tables.
    pub(crate) fn for_tables(firmware: &Arc<Firmware>, pd: Pdn) -> Result<Self, Error> {
        Self::physical(firmware, pd, Rights::LOCAL_READ)
    }

    #[inline]
    pub(crate) fn number(&self) -> Mkey {
        Mkey::new(self.object.number, self.tag)
    }

    /// Picks the tag that the next load will set, so that the key as it was known is refused.
    #[inline]
    pub(crate) fn retag(&mut self) {
        self.tag = self.number().next_tag().tag();
    }

    pub(crate) fn destroy(&mut self) -> Result<(), Error> {
        self.object.destroy()
    }
}
