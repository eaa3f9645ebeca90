//! A key from when it is obtained until it is given up: loading it, and revoking it.
//!
//! Only a key whose revocation has completed goes back to the cache. After any failure, nobody knows
//! what a key holds, so it is destroyed.

use umlx5_hw::wqe::UmrFlags;
use umlx5_hw::{Mkey, Pdn};

use super::plan::{Path, Plan};
use crate::cache::{BucketId, Kind};
use crate::key::Key;
use crate::sync::lock;
use crate::umr::{Table, Umr};
use crate::{Device, Error};

/// A key for a region. It must end in [`Self::release`] or [`Self::discard`].
#[must_use]
pub(super) struct Loaded {
    key: Key,
    pub(super) path: Path,
    bucket: Option<BucketId>,
    kind: Kind,
    /// The entries that a UMR can load into it.
    capacity: usize,
}

impl Loaded {
    /// Gets a key, by the plan's path if that works. Unless its table came with it, it is still free.
    #[inline(always)]
    pub(super) fn obtain(device: &Device, pd: Pdn, plan: &Plan) -> Result<Self, Error> {
        let kind = plan.kind;
        if let Path::Cached(_) = plan.path
            && let Ok((bucket, mut key)) = device.cache.lend(kind, plan.entries)
        {
            key.retag();
            return Ok(Self {
                key,
                path: Path::Cached(bucket.order),
                bucket: Some(bucket),
                kind,
                capacity: 1 << bucket.order,
            });
        }
        Self::create(device, pd, plan)
    }

    #[inline(never)]
    fn create(device: &Device, pd: Pdn, plan: &Plan) -> Result<Self, Error> {
        let kind = plan.kind;
        let (mut context, mut table) =
            (kind.blank(device.umr.pd(), plan.entries)?, Table::default());
        let (path, capacity) = match plan.path {
            Path::Cached(_) => (Path::Fresh, plan.entries),
            Path::Command => (Path::Command, 0),
            path => (path, plan.entries),
        };
        if path == Path::Command {
            plan.fill(&mut table, 0..plan.entries);
            context = context
                .with_free(false)
                .with_umr_enabled(false)
                .with_pd(pd)
                .with_rights(plan.rights);
            context = context.with_start(plan.mapping.iova).with_length(plan.mapping.length);
            context = context.with_page_shift(plan.mapping.page_shift.unwrap_or(0));
        }
        let key =
            device.cache.making_room(|| Key::create(&device.firmware, context, table.padded()))?;
        lock(&device.uncached).count(path);
        Ok(Self { key, path, bucket: None, kind, capacity })
    }

    /// Wraps a key that was made complete.
    pub(super) fn complete(key: Key) -> Self {
        Self {
            key,
            path: Path::Command,
            bucket: None,
            kind: Kind { indirect: false, atomic: false },
            capacity: 0,
        }
    }

    #[inline]
    pub(super) fn number(&self) -> Mkey {
        self.key.number()
    }

    /// Whether UMRs can turn this key into what `plan` asks for.
    pub(super) fn can_hold(&self, plan: &Plan) -> bool {
        plan.path != Path::Command && self.kind == plan.kind && plan.entries <= self.capacity
    }

    /// Loads all chunks of the table but the last, which it leaves in `table`. Returns the request
    /// that loads that one and enables the key, so that no half-loaded key is ever live.
    #[inline(always)]
    pub(super) fn stage<'a>(
        &self,
        device: &Device,
        pd: Pdn,
        plan: &Plan,
        table: &'a mut Table,
    ) -> Result<Umr<'a>, Error> {
        let base = Umr::on(self.number()).flagged(UmrFlags::EXPECT_FREE);
        let per_chunk = Umr::MAX_TABLE / plan.entry_size();
        // An on-demand table starts empty. Only a key that has been used before needs telling so.
        let entries = if plan.is_on_demand() && self.bucket.is_none() { 0 } else { plan.entries };
        let last = entries.saturating_sub(1) / per_chunk * per_chunk;
        for first in (0..last).step_by(per_chunk) {
            plan.fill(table, first..first + per_chunk);
            device.umr.run(base.loading(
                table,
                first * plan.entry_size(),
                device.umr.table_key(),
            ))?;
        }
        plan.fill(table, last..entries);
        let request = base.loading(table, last * plan.entry_size(), device.umr.table_key());
        Ok(device
            .umr
            .moving(request, pd)
            .granting(plan.rights, device.caps())
            .enabling(plan.mapping))
    }

    /// Loads and enables the key.
    #[inline(always)]
    pub(super) fn load(&self, device: &Device, pd: Pdn, plan: &Plan) -> Result<(), Error> {
        device.umr.run(self.stage(device, pd, plan, &mut Table::default())?)
    }

    /// The request that frees the key and takes it out of its user's domain.
    #[inline]
    pub(super) fn revocation(&self, device: &Device) -> Umr<'static> {
        device.umr.moving(Umr::on(self.number()).free(), device.umr.pd())
    }

    /// Ends all access through the key. After an error, the card may still use it.
    #[inline(always)]
    pub(super) fn release(self, device: &Device) -> Result<(), Error> {
        match self.bucket {
            Some(bucket) if device.umr.run(self.revocation(device)).is_ok() => {
                device.cache.end_loan(bucket, Some(self.key));
                Ok(())
            }
            _ => self.discard(device),
        }
    }

    /// Destroys the key. After an error, the card may still use it.
    pub(super) fn discard(mut self, device: &Device) -> Result<(), Error> {
        if let Some(bucket) = self.bucket {
            device.cache.end_loan(bucket, None);
        }
        self.key.destroy()
    }
}
