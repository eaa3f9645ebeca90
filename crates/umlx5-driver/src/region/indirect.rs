//! Indirect keys, which are made of pieces of other keys. A memory window is one with a single piece.
//!
//! They name no memory themselves, so any queue pair of their domain may load them, and a piece whose
//! key has since been revoked merely fails.

#![allow(unsafe_code)]

use std::sync::Arc;

use umlx5_hw::mkey::{
    AccessMode, Klm, MAX_KLM_BYTES, OCTOWORD, REPEAT_BLOCK_OP, RepeatBlock, RepeatEntry, Rights,
};
use umlx5_hw::wqe::{UmrFlags, UmrMask};
use umlx5_hw::{Mkey, Qpn};

use super::plan;
use crate::error::{at_most, needs};
use crate::key::{self, Key};
use crate::umr::{Mapping, Table, Umr};
use crate::{Error, Pd, Pin};

/// Bytes of another key.
#[derive(Clone, Copy, Debug)]
pub struct Stripe {
    /// The key.
    pub key: Mkey,
    /// The I/O address of the first byte under that key.
    pub address: usize,
    /// How many bytes.
    pub length: usize,
}

/// A stripe that recurs.
#[derive(Clone, Copy, Debug)]
pub struct Interleave {
    /// Its first occurrence.
    pub stripe: Stripe,
    /// The bytes that are left out between one occurrence and the next.
    pub skip: usize,
}

/// An indirect key.
pub struct IndirectKey {
    key: Key,
    capacity: usize,
    table_pin: Option<Pin>,
    table: Table,
    pd: Arc<Pd>,
}

impl IndirectKey {
    /// Makes a free key with room for `pieces`. With no `tag`, the driver picks one.
    pub fn new(
        pd: &Arc<Pd>,
        pieces: usize,
        remote_invalidate: bool,
        tag: Option<u8>,
    ) -> Result<Self, Error> {
        let (device, firmware) = (&pd.device, &pd.device.firmware);
        needs(plan::umr_can_load(device.caps(), true), "loading indirect keys by UMR")?;
        at_most(
            "the pieces of an indirect key",
            pieces,
            1 << device.caps().log_max_klm_list_size(),
        )?;
        let context = key::blank(pd.number(), AccessMode::KLM, pieces)?
            .with_remote_invalidate(remote_invalidate);
        let context = context.with_tag(tag.unwrap_or_else(|| firmware.fresh_tag()));
        let key = device.cache.making_room(|| Key::create_tagged(firmware, context, &[]))?;
        let mut table = Table::default();
        let table_pin = pd.pin_table(&mut table, pieces.max(1) * OCTOWORD)?;
        Ok(Self { key, capacity: pieces, table_pin, table, pd: pd.clone() })
    }

    /// Its key, as last bound through this object.
    #[inline]
    pub fn key(&self) -> Mkey {
        self.key.number()
    }

    /// The request that binds the key to `stripes`, one after another from I/O address `iova`. It gets
    /// a new tag, and serves only `qpn` unless that is [`Qpn::ANY`]. A stripe of more than 2 GiB takes
    /// several pieces.
    ///
    /// # Safety
    /// Once the request is posted, this key must be neither used nor dropped before it completes. It
    /// may open to peers, as `rights` allow, whatever the stripes' keys let the card use locally.
    pub unsafe fn bind_list(
        &mut self,
        stripes: &[Stripe],
        iova: usize,
        rights: Rights,
        qpn: Qpn,
    ) -> Result<Umr<'_>, Error> {
        let pieces = stripes
            .iter()
            .fold(0_usize, |sum, stripe| sum.saturating_add(stripe.length.div_ceil(MAX_KLM_BYTES)));
        at_most("the number of pieces", pieces, self.capacity)?;
        self.table.clear();
        for &Stripe { key, address, length } in stripes {
            crate::pin::range_of(address, length)?;
            for offset in (0..length).step_by(MAX_KLM_BYTES) {
                let piece = Klm::new().with_key(key).with_address(address + offset);
                self.table.push(&piece.with_length(MAX_KLM_BYTES.min(length - offset)));
            }
        }
        self.bind(iova, stripes.iter().map(|stripe| stripe.length).sum(), rights, qpn)
    }

    /// The request that binds the key to `pattern`, whose stripes take turns `repeats` times over, from
    /// I/O address zero. The pattern takes one piece more than it has stripes.
    ///
    /// # Safety
    /// As for [`Self::bind_list`].
    pub unsafe fn bind_interleaved(
        &mut self,
        pattern: &[Interleave],
        repeats: usize,
        rights: Rights,
    ) -> Result<Umr<'_>, Error> {
        at_most("the number of pieces", pattern.len() + 1, self.capacity)?;
        at_most("the number of repeats", repeats, u32::MAX as usize)?;
        let stride = |entry: &Interleave| entry.stripe.length.saturating_add(entry.skip);
        pattern.iter().try_for_each(|entry| {
            at_most("a stripe with its gap", stride(entry), u16::MAX.into())
        })?;
        let turn = pattern.iter().map(|entry| entry.stripe.length).sum();
        self.table.clear();
        let head = RepeatBlock::new().with_op(REPEAT_BLOCK_OP).with_entries(pattern.len());
        self.table.push(&head.with_length(turn).with_repeats(repeats));
        for entry in pattern {
            let Stripe { key, address, length } = entry.stripe;
            self.table.push(
                &RepeatEntry::new()
                    .with_key(key)
                    .with_address(address)
                    .with_length(length)
                    .with_stride(stride(entry)),
            );
        }
        self.bind(0, turn * repeats, rights, Qpn::ANY)
    }

    fn bind(
        &mut self,
        iova: usize,
        length: usize,
        rights: Rights,
        qpn: Qpn,
    ) -> Result<Umr<'_>, Error> {
        let caps = self.pd.device.caps();
        if length == 0 {
            return Err(Error::Empty);
        } else if rights.contains(Rights::ATOMIC) && caps.umr_modify_atomic_disabled() {
            return Err(Error::ForbiddenMask(UmrMask::ATOMIC));
        }
        crate::pin::range_of(iova, length)?;
        at_most(
            "the pieces of one request",
            self.table.length() / OCTOWORD,
            Umr::MAX_TABLE / OCTOWORD,
        )?;
        let table_key = self.pd.table_key(self.table_pin.as_ref())?;
        self.key.retag();
        // Binding to one queue pair is what makes a window of type 2, which must be free first.
        let expectation = if qpn == Qpn::ANY { UmrFlags::empty() } else { UmrFlags::EXPECT_FREE };
        let request =
            Umr::on(self.key.number()).flagged(expectation).loading(&self.table, 0, table_key);
        Ok(request.bound_to(qpn).granting(rights, caps).enabling(Mapping {
            iova,
            length,
            page_shift: None,
        }))
    }

    /// Destroys the key. After an error it may still be bound.
    pub fn destroy(mut self) -> Result<(), Error> {
        self.key.destroy()
    }
}
