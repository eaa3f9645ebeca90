//! Memory under fast-registration keys, as its owner holds it.

use std::fmt;
use std::sync::Arc;

use super::Load;
use crate::error::require;
use crate::queue::Link;
use crate::{Completion, Error, Memory, Remote, Result};

/// Memory that [`QueuePair::map`](crate::QueuePair::map) has opened to a peer for one request.
///
/// The memory comes back only when all of its keys are invalid. The usual way is
/// [`QueuePair::invalidate`](crate::QueuePair::invalidate). A peer can save that step by invalidating
/// a key with its answer:
///
/// ```
/// # use umlx5::*;
/// # fn finish(qp: &QueuePair, mut mapping: Mapping, answer: &Completion) -> Result<()> {
/// mapping.note_invalidation(answer)?;
/// match mapping.into_memory() {
///     Ok(memory) => println!("{} bytes are back", memory.len()),
///     Err(mapping) => qp.invalidate(7, mapping)?, // They come back with completion 7.
/// }
/// # Ok(()) }
/// ```
///
/// Dropping it invalidates the keys, and frees the memory once that has completed.
#[must_use]
pub struct Mapping {
    /// `None` only once it has been consumed.
    load: Option<Box<Load>>,
    link: Arc<Link>,
}

impl Mapping {
    #[inline]
    pub(crate) fn new(load: Box<Load>, link: Arc<Link>) -> Self {
        Self { load: Some(load), link }
    }

    /// How a peer names the memory: one part for each key, in order.
    #[inline]
    pub fn remotes(&self) -> &[Remote] {
        self.load.as_ref().map_or(&[], |load| load.remotes())
    }

    /// Takes note of the key, if any, that the peer invalidated with the message in `received`.
    ///
    /// A key that is not one of this mapping's is an error, and leaves the mapping as it was. Since
    /// tags recur, a receive that was posted more than 64 uses of the key ago may prove nothing, and
    /// the key then still counts as valid.
    #[inline]
    pub fn note_invalidation(&mut self, received: &Completion) -> Result<()> {
        let (Some(load), Some(proof)) = (&mut self.load, received.invalidation()) else {
            return Ok(());
        };
        require(proof.queue_pair == self.link.identity, || Error::WrongQueuePair)?;
        load.invalidated_by_peer(proof.key, proof.posted)
    }

    /// Gives the memory back if the peer has invalidated every key. If the queue pair has been
    /// dropped, it destroys the keys and gives the memory back too.
    #[inline]
    pub fn into_memory(mut self) -> Result<Memory, Self> {
        match self.load.take().map(|load| self.link.release(load)) {
            Some(Err(load)) => {
                self.load = Some(load);
                Err(self)
            }
            released => Ok(released.and_then(Result::ok).unwrap_or_default()),
        }
    }

    /// Its load, if it was made on the queue pair of `link`.
    #[inline]
    pub(crate) fn surrender(&mut self, link: &Arc<Link>) -> Option<Box<Load>> {
        self.load.take_if(|_| Arc::ptr_eq(&self.link, link))
    }
}

impl Drop for Mapping {
    #[inline]
    fn drop(&mut self) {
        if let Some(load) = self.load.take() {
            self.link.abandon(load);
        }
    }
}

impl fmt::Debug for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mapping").field(&self.remotes()).finish()
    }
}
