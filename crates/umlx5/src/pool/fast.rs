//! A queue pair's fast-registration descriptors, under the lock of its send queue.
//!
//! A descriptor is free exactly when it is on the free list, and its key is then invalid. Otherwise a
//! [`Load`] has it, and holds the memory until every one of its keys is invalid or destroyed.

#![allow(unsafe_code)]
#![expect(clippy::vec_box, reason = "descriptors and loads change hands on every request")]

use std::collections::VecDeque;
use std::sync::Arc;

use umlx5_driver::{FastRegion, Pd, Umr};
use umlx5_hw::Mkey;
use umlx5_hw::mkey::Rights;

use super::runs::Runs;
use crate::error::require;
use crate::queue::Epoch;
use crate::{Error, Memory, Remote, Result};

/// Well under half of the 256 tags, so that none recurs within two laps.
const LAP: u8 = 64;

struct Descriptor {
    key: FastRegion,
    /// When its tag began the lap before this one, and this one. A tag recurs, so a peer's
    /// invalidation is known to be of the present mapping only if it came after the first of these.
    laps: [Epoch; 2],
    /// The card has been asked to map it, and is not known to have invalidated it.
    live: bool,
}

impl Descriptor {
    fn new(pd: &Arc<Pd>, pages: usize) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            key: FastRegion::new(pd, pages)?,
            laps: [Epoch::begin(); 2],
            live: false,
        }))
    }
}

pub(crate) struct FastPool {
    /// Taken from the front and returned to the back, which spreads reuse over all of them.
    free: VecDeque<Box<Descriptor>>,
    /// How many were destroyed after failures. They are made again when they are needed.
    destroyed: usize,
    spare: Vec<Box<Load>>,
    keys: usize,
    pages: usize,
}

/// The descriptors and the memory of one mapping.
#[derive(Default)]
pub(crate) struct Load {
    descriptors: Vec<Box<Descriptor>>,
    runs: Runs,
    pub(crate) memory: Memory,
}

impl FastPool {
    pub(crate) fn new(pd: &Arc<Pd>, keys: usize, pages: usize) -> Result<Self> {
        let free = (0..keys).map(|_| Descriptor::new(pd, pages)).collect::<Result<_>>()?;
        Ok(Self { free, destroyed: 0, spare: Vec::new(), keys, pages })
    }

    #[inline]
    pub(crate) fn free(&self) -> usize {
        self.free.len() + self.destroyed
    }

    /// Takes the descriptors that `memory` needs: all of them, or none.
    #[inline]
    pub(crate) fn take(&mut self, memory: &Memory, pd: &Arc<Pd>) -> Result<Box<Load>> {
        require(self.keys != 0, || {
            Error::Invalid("the queue pair was made without a fast-registration pool")
        })?;
        let mut load = self.spare.pop().unwrap_or_default();
        match self.fill(&mut load, memory, pd) {
            Ok(()) => Ok(load),
            Err(error) => {
                self.spare.push(load);
                Err(error)
            }
        }
    }

    #[inline]
    fn fill(&mut self, load: &mut Load, memory: &Memory, pd: &Arc<Pd>) -> Result<()> {
        load.runs.divide(memory, pd, self.pages, (self.keys, self.free()))?;
        while self.free.len() < load.runs.remotes.len() {
            self.free.push_back(Descriptor::new(pd, self.pages)?);
            self.destroyed -= 1;
        }
        for _ in 0..load.runs.remotes.len() {
            load.descriptors.extend(self.free.pop_front());
        }
        Ok(())
    }

    /// Ends a mapping, none of whose requests is still to run. Keys that are live are destroyed.
    #[inline(always)]
    pub(crate) fn put_back(&mut self, mut load: Box<Load>) -> Memory {
        let (count, free) = (load.keys(), self.free.len());
        let memory = load.close(|descriptor| self.free.push_back(descriptor));
        self.destroyed += count - (self.free.len() - free);
        self.spare.push(load);
        memory
    }
}

impl Load {
    #[inline]
    pub(crate) fn keys(&self) -> usize {
        self.descriptors.len()
    }

    #[inline]
    pub(crate) fn remotes(&self) -> &[Remote] {
        &self.runs.remotes
    }

    #[inline]
    pub(crate) fn live_keys(&self) -> impl Iterator<Item = Mkey> {
        self.descriptors.iter().filter(|it| it.live).map(|it| it.key.key())
    }

    /// Gives `post` the request that maps each key, under a new tag.
    ///
    /// # Safety
    /// The load must hold the memory that it was taken for. It must be neither dropped nor put back
    /// while a request that was posted has yet to run.
    #[inline]
    pub(crate) unsafe fn map(
        &mut self,
        rights: Rights,
        mut post: impl FnMut(&Umr<'_>),
    ) -> Result<()> {
        for (index, descriptor) in self.descriptors.iter_mut().enumerate() {
            // SAFETY: by the contract above, and `close` keeps the memory while a key is live.
            let request = unsafe { descriptor.key.register(self.runs.extents(index), rights) }?;
            if request.key().tag() % LAP == 0 {
                descriptor.laps = [descriptor.laps[1], Epoch::begin()];
            }
            (descriptor.live, self.runs.remotes[index].key) = (true, request.key().0);
            post(&request);
        }
        Ok(())
    }

    /// Notes that the invalidation of all its keys has completed.
    #[inline]
    pub(crate) fn invalidated(&mut self) {
        self.descriptors.iter_mut().for_each(|descriptor| descriptor.live = false);
    }

    /// Notes that a peer invalidated `key`, at some time in or after `epoch`.
    #[inline]
    pub(crate) fn invalidated_by_peer(&mut self, key: u32, epoch: Epoch) -> Result<()> {
        let named = self.descriptors.iter_mut().find(|it| it.key.key().0 == key);
        let Some(descriptor) = named else { return Err(Error::WrongKey(key)) };
        descriptor.live &= epoch < descriptor.laps[0];
        Ok(())
    }

    /// Ends a mapping whose pool is gone.
    pub(crate) fn destroy(&mut self) -> Memory {
        self.close(drop)
    }

    /// Gives `keep` the invalid descriptors, destroys the rest, and returns the memory if that worked.
    #[inline(always)]
    fn close(&mut self, mut keep: impl FnMut(Box<Descriptor>)) -> Memory {
        while let Some(descriptor) = self.descriptors.pop() {
            if !descriptor.live {
                keep(descriptor);
            } else if descriptor.key.destroy().is_err() {
                std::mem::forget(std::mem::take(&mut self.memory));
            }
        }
        std::mem::take(&mut self.memory)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.destroy();
    }
}
