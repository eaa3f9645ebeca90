//! The two ways of opening a command's memory to the target, behind one face.

use umlx5::{
    Access, Batch, Domain, FmrMapping, FmrPool, FmrPoolOptions, Mapping, Memory, QueuePair,
    QueuePairOptions, Rejected, Remote,
};

use super::Registration;
use crate::{MAX_TRANSFER, Result};

const PAGES_PER_KEY: usize = 512;
// So a piece needs one key at most, wherever in a page it starts.
const _: () = assert!(MAX_TRANSFER / 4096 < PAGES_PER_KEY);

/// Where keys come from.
#[derive(Clone)]
pub(super) enum Pools {
    /// Each queue pair has a pool of this many.
    Fast(usize),
    /// An FMR's rights are fixed, so there is a pool for each direction.
    Fmr { readable: FmrPool, writable: FmrPool },
}

/// Memory that is open to the target. Dropping it ends that no later than the next retirement does.
pub(super) enum Mapped {
    Fast(Mapping),
    Fmr(FmrMapping),
}

impl Pools {
    pub(super) fn new(domain: &Domain, wanted: Option<Registration>, keys: usize) -> Result<Self> {
        let has = domain.device().capabilities();
        let pool = |access| {
            domain.fmr_pool(FmrPoolOptions::new(keys, PAGES_PER_KEY, access).watermark(keys))
        };
        let missing = match wanted {
            None | Some(Registration::Fast) if has.fast_registration => {
                return Ok(Self::Fast(keys));
            }
            None | Some(Registration::Fmr) if has.fmr => {
                return Ok(Self::Fmr {
                    readable: pool(Access::READ)?,
                    writable: pool(Access::WRITE)?,
                });
            }
            Some(Registration::Fast) => "fast registration",
            Some(Registration::Fmr) => "FMRs",
            None => "fast registration or FMRs",
        };
        Err(umlx5::Error::Unsupported(missing).into())
    }

    /// The most keys that a list of `pieces` takes. One is for the table of a longer list.
    pub(super) fn keys_for(pieces: usize) -> usize {
        pieces + usize::from(pieces > 1)
    }

    pub(super) fn registration(&self) -> Registration {
        if matches!(self, Self::Fast(_)) { Registration::Fast } else { Registration::Fmr }
    }

    pub(super) fn equip(&self, options: QueuePairOptions) -> QueuePairOptions {
        options.fast_pool(self.fast_keys(), PAGES_PER_KEY)
    }

    pub(super) fn fast_keys(&self) -> usize {
        if let Self::Fast(keys) = *self { keys } else { 0 }
    }

    pub(super) fn free(&self, qp: &QueuePair) -> usize {
        match self {
            Self::Fast(_) => qp.free_keys(),
            Self::Fmr { readable, writable } => readable.free_keys().min(writable.free_keys()),
        }
    }

    /// Lets the target read `memory` if it is going `out`, and else write it.
    pub(super) fn map(
        &self,
        batch: &mut Batch<'_>,
        memory: Memory,
        out: bool,
    ) -> Result<Mapped, Rejected<Memory>> {
        match self {
            Self::Fast(_) => {
                batch.map(memory, if out { Access::READ } else { Access::WRITE }).map(Mapped::Fast)
            }
            Self::Fmr { readable, writable } => {
                if out { readable } else { writable }.map(memory).map(Mapped::Fmr)
            }
        }
    }

    /// Revokes the FMRs that have been retired.
    pub(super) fn revoke(&self) {
        if let Self::Fmr { readable, writable } = self {
            // Keys that cannot be revoked are destroyed, which does as well.
            let _ = (readable.flush(), writable.flush());
        }
    }

    /// Takes the memory of such FMRs.
    pub(super) fn reclaim(&self) -> Option<(u64, Memory)> {
        let Self::Fmr { readable, writable } = self else { return None };
        readable.reclaim().or_else(|| writable.reclaim())
    }
}

impl Mapped {
    pub(super) fn remotes(&self) -> &[Remote] {
        match self {
            Self::Fast(mapping) => mapping.remotes(),
            Self::Fmr(mapping) => mapping.remotes(),
        }
    }

    /// Starts to invalidate its keys. Unless the target has seen to that, the memory comes back under
    /// `id`, in a completion or from [`Pools::reclaim`].
    pub(super) fn retire(self, batch: &mut Batch<'_>, id: u64) -> Option<Memory> {
        match self {
            Self::Fmr(mapping) => mapping.unmap(id),
            Self::Fast(mapping) => match mapping.into_memory() {
                Ok(memory) => return Some(memory),
                Err(mapping) => {
                    batch.invalidate(id, mapping).expect("a channel retires only its own")
                }
            },
        }
        None
    }
}
