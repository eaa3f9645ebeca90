//! State that the manager's thread changes and that tasks wait on.

use std::sync::Mutex;
use std::task::{Context, Poll};

use crate::lock;
use crate::wake::Sleepers;

#[derive(Default)]
pub(super) struct Watched<T>(Mutex<T>, Sleepers);

impl<T> Watched<T> {
    /// Runs `work`, and wakes nobody.
    pub(super) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut lock(&self.0))
    }

    /// Runs `work`, and then wakes all who wait.
    pub(super) fn change<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let result = self.with(work);
        self.1.wake();
        result
    }

    /// Gives what `look` finds, or has the task woken by the next change.
    pub(super) fn poll<R>(
        &self,
        context: &Context<'_>,
        look: impl FnOnce(&mut T) -> Option<R>,
    ) -> Poll<R> {
        self.1.add(context);
        self.with(look).map_or(Poll::Pending, Poll::Ready)
    }
}
