//! Memory windows and indirect keys: keys that a queue pair binds to slices of regions.
//!
//! A window is moved into each request that changes it, so none is ever pending on one that its
//! owner holds. It keeps every slice that its key may still reach.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use umlx5_driver::{self as driver, IndirectKey, Interleave, Pd, Umr};
use umlx5_hw::{Mkey, Qpn};

use crate::error::{at_most, require, within};
use crate::queue::Identity;
use crate::{Access, Domain, Error, Remote, Result, Slice};

/// One block of table, which at 2 GiB a piece lets a plain window cover 8 GiB.
const WINDOW_PIECES: usize = 4;

/// What a [`Window`] can be bound to, and who can use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WindowKind {
    /// One slice, for the peers of any queue pair in the domain.
    Type1,
    /// One slice, for the peer of the queue pair that bound it, who can also invalidate it.
    Type2,
    /// Any [`Layout`], for the peers of any queue pair in the domain.
    Indirect {
        /// A list takes a piece for each 2 GiB of each slice. A pattern takes one for each stripe,
        /// and one more.
        pieces: usize,
    },
}

/// The bytes that a window shows, from I/O address zero. A slice or a list converts with `into`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Layout {
    /// One slice.
    Slice(Slice),
    /// Slices, one after another.
    List(Vec<Slice>),
    /// Stripes that take turns.
    Interleaved {
        /// One turn.
        stripes: Vec<Stripe>,
        /// How many turns there are.
        repeats: usize,
    },
}

/// What one slice gives to each turn of [`Layout::Interleaved`].
#[derive(Clone, Debug)]
pub struct Stripe {
    /// Where the bytes are, starting with those of the first turn.
    pub slice: Slice,
    /// How many it gives in a turn.
    pub length: usize,
    /// How many are then left out. With `length`, at most 65,535.
    pub skip: usize,
}

impl From<Slice> for Layout {
    fn from(slice: Slice) -> Self {
        Self::Slice(slice)
    }
}

impl From<Vec<Slice>> for Layout {
    fn from(slices: Vec<Slice>) -> Self {
        Self::List(slices)
    }
}

/// A key with rights of its own over slices of regions: a memory window, or an indirect key.
///
/// [`QueuePair::bind`](crate::QueuePair::bind) gives it its slices. It then also serves as the
/// [`Memory`](crate::Memory) of a local operation. Dropping it destroys the key.
pub struct Window(Box<State>);

struct State {
    /// `None` after a failure, until the next binding makes another.
    key: Option<IndirectKey>,
    kind: WindowKind,
    bound: Option<Binding>,
    /// What the request in flight makes of it.
    pending: Option<Binding>,
    /// Kept between bindings, so that they allocate nothing.
    stripes: Vec<driver::Stripe>,
    pattern: Vec<Interleave>,
    pd: Arc<Pd>,
}

struct Binding {
    remote: Remote,
    queue_pair: Identity,
    _layout: Layout,
}

impl Domain {
    /// Makes an unbound window.
    pub fn window(&self, kind: WindowKind) -> Result<Window> {
        Ok(Window(Box::new(State {
            key: Some(kind.create(&self.pd)?),
            kind,
            bound: None,
            pending: None,
            stripes: Vec::new(),
            pattern: Vec::new(),
            pd: self.pd.clone(),
        })))
    }
}

impl WindowKind {
    fn create(self, pd: &Arc<Pd>) -> Result<IndirectKey> {
        let pieces = if let Self::Indirect { pieces } = self { pieces } else { WINDOW_PIECES };
        require(pieces != 0, || Error::Invalid("an indirect key needs at least one piece"))?;
        Ok(IndirectKey::new(pd, pieces, self == Self::Type2, None)?)
    }
}

impl Window {
    /// How a peer names its bytes, if it is bound. Each binding has a new key.
    #[inline]
    pub fn remote(&self) -> Option<Remote> {
        self.0.bound.as_ref().map(|binding| binding.remote)
    }

    #[inline]
    pub(crate) fn locate(&self, pd: &Arc<Pd>) -> Result<(Mkey, usize)> {
        require(Arc::ptr_eq(&self.0.pd, pd), || Error::WrongDomain)?;
        let remote = self.remote().ok_or(Error::Invalid("the window is not bound"))?;
        Ok((Mkey(remote.key), 0))
    }

    /// The request that unbinds it, if it is bound.
    pub(crate) fn unbinding(&self, pd: &Arc<Pd>, on: Identity) -> Result<Option<Umr<'static>>> {
        require(Arc::ptr_eq(&self.0.pd, pd), || Error::WrongDomain)?;
        let Some(bound) = &self.0.bound else { return Ok(None) };
        let is_free_to_roam = self.0.kind != WindowKind::Type2;
        require(is_free_to_roam || bound.queue_pair == on, || Error::WrongQueuePair)?;
        Ok(Some(Umr::invalidate(Mkey(bound.remote.key))))
    }

    /// The requests that bind it, of which the first is needed only by a key that must be free.
    ///
    /// # Safety
    /// They must be posted, and the window kept until it has been [settled](Self::settle) by the last
    /// one's completion or their queue pair has stopped.
    pub(crate) unsafe fn binding(
        &mut self,
        layout: Layout,
        access: Access,
        pd: &Arc<Pd>,
        on: Identity,
    ) -> Result<(Option<Umr<'static>>, Umr<'_>)> {
        let is_type2 = self.0.kind == WindowKind::Type2;
        let (unbind, rights) = (self.unbinding(pd, on)?.filter(|_| is_type2), access.rights(pd)?);
        let length = self.0.describe(&layout)?;
        let State { key, kind, pending, stripes, pattern, .. } = &mut *self.0;
        let key = match key {
            Some(key) => key,
            None => key.insert(kind.create(pd)?),
        };
        let qpn = if is_type2 { on.number } else { Qpn::ANY };
        // SAFETY: the caller keeps the key. It opens only slices, whose bytes may change at any time.
        let bind = unsafe {
            match layout {
                Layout::Interleaved { repeats, .. } => {
                    key.bind_interleaved(pattern, repeats, rights)
                }
                _ => key.bind_list(stripes, 0, rights, qpn),
            }
        }?;
        let remote = Remote::new(bind.key(), 0, length);
        *pending = Some(Binding { remote, queue_pair: on, _layout: layout });
        Ok((unbind, bind))
    }

    /// Ends a request. After a failure nobody knows what the key reaches, so it is destroyed.
    pub(crate) fn settle(&mut self, succeeded: bool) {
        match succeeded {
            true => self.0.bound = self.0.pending.take(),
            false => self.0.destroy(),
        }
    }
}

impl State {
    /// Checks `layout`, puts it in the driver's terms, and returns its size.
    fn describe(&mut self, layout: &Layout) -> Result<usize> {
        let is_indirect = matches!(self.kind, WindowKind::Indirect { .. });
        require(is_indirect || matches!(layout, Layout::Slice(_)), || {
            Error::Invalid("a window of type 1 or 2 shows one slice; use an indirect one")
        })?;
        self.stripes.clear();
        self.pattern.clear();
        let named = |slice: &Slice, length| {
            slice.locate(&self.pd).map(|(key, address)| driver::Stripe { key, address, length })
        };
        let slices = match layout {
            Layout::Slice(slice) => std::slice::from_ref(slice),
            Layout::List(slices) => slices,
            Layout::Interleaved { stripes, repeats } => {
                let mut turn = 0_usize;
                for &Stripe { ref slice, length, skip } in stripes {
                    let stride = length.saturating_add(skip);
                    at_most("a stripe with its gap", stride, u16::MAX.into())?;
                    within(..stride.saturating_mul(*repeats).saturating_sub(skip), slice.len())?;
                    self.pattern.push(Interleave { stripe: named(slice, length)?, skip });
                    turn += length;
                }
                return Ok(turn.saturating_mul(*repeats));
            }
        };
        for slice in slices {
            self.stripes.push(named(slice, slice.len())?);
        }
        Ok(slices.iter().fold(0, |sum, slice| sum.saturating_add(slice.len())))
    }

    fn destroy(&mut self) {
        let held = (self.bound.take(), self.pending.take());
        if self.key.take().is_some_and(|key| key.destroy().is_err()) {
            std::mem::forget(held);
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.destroy();
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Window").field(&self.0.kind).field(&self.remote()).finish()
    }
}
