//! A pool of fast memory regions (FMRs), after Linux's `ib_fmr_pool`.
//!
//! Unmapping costs nothing: the FMR joins the dirty list with its mapping still valid. Mapping it
//! again replaces that, and a flush revokes the whole list behind one doorbell. Linux gave the memory
//! back at once, which is why it dropped FMRs. Here the memory waits on the list too.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex};

use umlx5_driver::{Fmr, Pd};
use umlx5_hw::mkey::Rights;

use super::runs::Runs;
use crate::error::{at_most, or_reject, require};
use crate::{Access, Domain, Error, Memory, Rejected, Remote, Result, lock};

/// The shape of an [`FmrPool`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct FmrPoolOptions {
    keys: usize,
    pages: usize,
    access: Access,
    watermark: usize,
}

impl FmrPoolOptions {
    /// A pool of `keys` that each map up to `pages` of 4 KiB, and all give peers `access`.
    pub fn new(keys: usize, pages: usize, access: Access) -> Self {
        Self { keys, pages, access, watermark: keys.div_ceil(4) }
    }

    /// Flushes once this many keys are dirty. The default is a quarter of them.
    pub fn watermark(self, watermark: usize) -> Self {
        Self { watermark, ..self }
    }
}

/// Keys that the driver maps at once, for any queue pair of the domain. Clones are the same pool.
///
/// Prefer [`QueuePair::map`](crate::QueuePair::map) where the card has it, since an FMR stays valid for
/// a while after it is unmapped.
#[derive(Clone)]
pub struct FmrPool(Arc<Mutex<Pool>>);

/// Memory that [`FmrPool::map`] has opened to peers. Dropping it is as [`Self::unmap`], but the memory
/// is freed instead of being reclaimed.
#[must_use]
pub struct FmrMapping {
    load: Load,
    id: Option<u64>,
    pool: FmrPool,
}

#[derive(Default)]
struct Load {
    #[expect(clippy::vec_box, reason = "FMRs change hands on every request")]
    fmrs: Vec<Box<Fmr>>,
    runs: Runs,
    memory: Memory,
}

struct Pool {
    clean: VecDeque<Box<Fmr>>,
    /// Oldest first. Memory waits with the last of its FMRs, so it leaves after them all.
    dirty: VecDeque<(Box<Fmr>, Option<u64>, Memory)>,
    reclaimed: VecDeque<(u64, Memory)>,
    /// How many FMRs the card failed. They are made again when they are needed.
    destroyed: usize,
    /// One could not even be destroyed, so no memory is known to be out of reach.
    tainted: bool,
    spare: Vec<Load>,
    options: FmrPoolOptions,
    rights: Rights,
    pd: Arc<Pd>,
}

impl Domain {
    /// Makes a pool of FMRs.
    pub fn fmr_pool(&self, options: FmrPoolOptions) -> Result<FmrPool> {
        let FmrPoolOptions { keys, pages, access, watermark } = options;
        let (pd, rights) = (self.pd.clone(), access.rights(&self.pd)?);
        require(keys != 0 && pages != 0, || Error::Invalid("a pool needs keys and pages"))?;
        at_most("the number of keys", keys, 1 << pd.device().caps().log_max_mkey())?;
        at_most("the watermark", watermark, keys)?;
        Ok(FmrPool(Arc::new(Mutex::new(Pool {
            clean: (0..keys)
                .map(|_| Fmr::new(&pd, pages, rights).map(Box::new))
                .collect::<Result<_, _>>()?,
            dirty: VecDeque::new(),
            reclaimed: VecDeque::new(),
            destroyed: 0,
            tainted: false,
            spare: Vec::new(),
            options,
            rights,
            pd,
        }))))
    }
}

impl FmrPool {
    /// Maps buffers or slices, with a new key wherever they are not page-contiguous or a key is full.
    /// The keys work as soon as this returns.
    pub fn map(&self, memory: impl Into<Memory>) -> Result<FmrMapping, Rejected<Memory>> {
        Ok(FmrMapping { load: lock(&self.0).map(memory.into())?, id: None, pool: self.clone() })
    }

    /// Takes the memory of an unmapped mapping that no key reaches any more, with the ID that it was
    /// unmapped under.
    pub fn reclaim(&self) -> Option<(u64, Memory)> {
        lock(&self.0).reclaimed.pop_front()
    }

    /// Revokes every dirty key behind one doorbell, so that all unmapped memory can be reclaimed.
    pub fn flush(&self) -> Result<()> {
        lock(&self.0).flush()
    }

    /// How many keys no mapping holds, dirty or not.
    pub fn free_keys(&self) -> usize {
        lock(&self.0).free()
    }

    /// How many of those still reach their last memory.
    pub fn dirty_keys(&self) -> usize {
        lock(&self.0).dirty.len()
    }
}

impl FmrMapping {
    /// How a peer names the memory: one part for each key, in order.
    pub fn remotes(&self) -> &[Remote] {
        &self.load.runs.remotes
    }

    /// Gives the keys back to the pool. They stay valid until each is mapped again or flushed, and only
    /// then does [`FmrPool::reclaim`] return the memory with `id`.
    pub fn unmap(mut self, id: u64) {
        self.id = Some(id);
    }
}

impl Drop for FmrMapping {
    fn drop(&mut self) {
        let mut pool = lock(&self.pool.0);
        pool.retire(std::mem::take(&mut self.load), self.id);
        if pool.dirty.len() >= pool.options.watermark {
            // Keys that cannot be revoked are destroyed, which does as well.
            let _ = pool.flush();
        }
    }
}

impl Pool {
    fn free(&self) -> usize {
        self.clean.len() + self.dirty.len() + self.destroyed
    }

    fn map(&mut self, memory: Memory) -> Result<Load, Rejected<Memory>> {
        let mut load = self.spare.pop().unwrap_or_default();
        let FmrPoolOptions { keys, pages, .. } = self.options;
        let divided = load.runs.divide(&memory, &self.pd, pages, (keys, self.free()));
        let mapped = divided.and_then(|()| {
            (0..load.runs.remotes.len()).try_for_each(|index| self.map_key(&mut load, index))
        });
        or_reject!(mapped, self.undo(load, memory));
        load.memory = memory;
        Ok(load)
    }

    /// A dirty FMR comes first, since mapping it saves revoking it.
    fn map_key(&mut self, load: &mut Load, index: usize) -> Result<()> {
        if self.dirty.front().is_some_and(|(fmr, ..)| fmr.maps() == Fmr::MAX_MAPS) {
            self.flush()?;
        }
        let (mut fmr, id, stale) = match self.dirty.pop_front() {
            Some(dirty) => dirty,
            None => (self.take_clean()?, None, Memory::None),
        };
        // SAFETY: the memory stays with the FMR, in the load and then on the dirty list.
        let mapped = unsafe { fmr.map(load.runs.extents(index)) };
        match mapped {
            Ok(_) => load.fmrs.push(fmr),
            Err(_) => self.destroy(*fmr),
        }
        self.release(id, stale);
        load.runs.remotes[index].key = mapped?.0;
        Ok(())
    }

    fn take_clean(&mut self) -> Result<Box<Fmr>> {
        if let Some(fmr) = self.clean.pop_front() {
            return Ok(fmr);
        }
        let fmr = Fmr::new(&self.pd, self.options.pages, self.rights)?;
        self.destroyed -= 1;
        Ok(Box::new(fmr))
    }

    /// Takes back what a failed mapping had got, and returns its memory once that is out of reach.
    fn undo(&mut self, load: Load, memory: Memory) -> Memory {
        let has_keys = !load.fmrs.is_empty();
        self.retire(load, None);
        if has_keys {
            let _ = self.flush();
        }
        self.unless_tainted(memory)
    }

    fn retire(&mut self, mut load: Load, id: Option<u64>) {
        let last = load.fmrs.pop().map(|fmr| (fmr, id, std::mem::take(&mut load.memory)));
        self.dirty.extend(load.fmrs.drain(..).map(|fmr| (fmr, None, Memory::None)));
        self.dirty.extend(last);
        self.spare.push(load);
    }

    fn flush(&mut self) -> Result<()> {
        let revoked =
            Fmr::unmap_all(&mut Vec::from_iter(self.dirty.iter_mut().map(|it| &mut *it.0)));
        while let Some((fmr, id, memory)) = self.dirty.pop_front() {
            match fmr.is_lost() {
                true => self.destroy(*fmr),
                false => self.clean.push_back(fmr),
            }
            self.release(id, memory);
        }
        Ok(revoked?)
    }

    fn destroy(&mut self, fmr: Fmr) {
        self.tainted |= fmr.destroy().is_err();
        self.destroyed += 1;
    }

    fn release(&mut self, id: Option<u64>, memory: Memory) {
        let memory = self.unless_tainted(memory);
        self.reclaimed.extend(id.map(|id| (id, memory)));
    }

    fn unless_tainted(&self, mut memory: Memory) -> Memory {
        if self.tainted {
            std::mem::forget(std::mem::take(&mut memory));
        }
        memory
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let _ = self.flush();
    }
}

impl fmt::Debug for FmrPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = lock(&self.0).options;
        f.debug_tuple("FmrPool").field(&options).finish()
    }
}

impl fmt::Debug for FmrMapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FmrMapping").field(&self.remotes()).finish()
    }
}
