//! State that the manager's thread changes and that tasks wait on.

use std::sync::Mutex;
use std::task::{Context, Poll, Waker};

use crate::lock;

#[derive(Default)]
pub(super) struct Watched<T>(Mutex<(T, Vec<Waker>)>);

impl<T> Watched<T> {
    /// Runs `work`, and wakes nobody.
    pub(super) fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut lock(&self.0).0)
    }

    /// Runs `work`, and then wakes all who wait.
    pub(super) fn change<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let mut locked = lock(&self.0);
        let (result, wakers) = (work(&mut locked.0), std::mem::take(&mut locked.1));
        drop(locked);
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    /// Gives what `look` finds, or has the task woken by the next change.
    pub(super) fn poll<R>(
        &self,
        context: &Context<'_>,
        look: impl FnOnce(&mut T) -> Option<R>,
    ) -> Poll<R> {
        let (value, wakers) = &mut *lock(&self.0);
        let found = look(value);
        if found.is_none() && !wakers.iter().any(|waker| waker.will_wake(context.waker())) {
            wakers.push(context.waker().clone());
        }
        found.map_or(Poll::Pending, Poll::Ready)
    }
}
