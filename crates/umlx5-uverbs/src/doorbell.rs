//! Runs the card on the caller's thread, straight after a post and on an empty poll.
//!
//! A doorbell is a plain store that nothing traps. But the library calls its data path through public
//! function pointers in its own objects, and the commands that create queues say where those are. Each
//! pointer is replaced by a wrapper that calls the original and then the card. Without this a program
//! still works, at the pace of the card's thread.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::io::Errno;
use umlx5_hw::{Cqn, Hca, Pdn, Qpn};
use umlx5_nic::Card;

use crate::abi::library::{self, Cq, Operations, Qp, QpEx};
use crate::context::Context;
use crate::process::{self, Open};

/// libmlx5 has 24 kinds of `start_poll`, and fewer of the rest.
const KINDS: usize = 32;

/// Declares a module whose `wrap` replaces the function pointer at an address by one that runs the body.
/// There is one wrapper for each original, so a call needs no look-up to find that.
macro_rules! wrappers {
    ($($name:ident($original:ident $(, $argument:ident: $type:ty)*) -> $result:ty $body:block)*) => {$(
        mod $name {
            use super::*;

            type Function = unsafe extern "C" fn($($type),*) -> $result;
            static ORIGINALS: [AtomicUsize; KINDS] = [const { AtomicUsize::new(0) }; KINDS];
            static WRAPPERS: [Function; KINDS] = wrappers!(@each
                0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);

            unsafe extern "C" fn wrapper<const KIND: usize>($($argument: $type),*) -> $result {
                // SAFETY: the original was stored before this wrapper was, and has this signature.
                unsafe { run(std::mem::transmute::<usize, Function>(ORIGINALS[KIND].load(Ordering::Relaxed)) $(, $argument)*) }
            }

            #[inline(never)]
            unsafe fn run($original: Function $(, $argument: $type)*) -> $result {
                // SAFETY: the program passes what the original takes: live objects of an open device.
                unsafe { $body }
            }

            /// # Safety
            /// `place` must hold null or a function of this signature.
            #[inline]
            pub(super) unsafe fn wrap(place: usize) {
                // SAFETY: passed on to the caller.
                unsafe { super::wrap(place, &ORIGINALS, |kind| WRAPPERS[kind] as usize) }
            }
        }
    )*};
    (@each $($kind:literal)*) => { [$(wrapper::<$kind>),*] };
}

/// # Safety
/// `place` must be the address of a live function pointer.
#[inline]
unsafe fn wrap(place: usize, originals: &[AtomicUsize; KINDS], wrapper: impl Fn(usize) -> usize) {
    // SAFETY: the caller vouches for it. Other threads read it whole.
    let place = unsafe { AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(place)) };
    let current = place.load(Ordering::Relaxed);
    // Kinds are taken in order, so a wrapper is found before the first free one.
    for (kind, original) in originals.iter().enumerate() {
        if current == 0 || current == wrapper(kind) {
            return;
        }
        let claim = || original.compare_exchange(0, current, Ordering::AcqRel, Ordering::Acquire);
        let known = match original.load(Ordering::Acquire) {
            0 => claim().err().unwrap_or(current),
            known => known,
        };
        if known == current {
            return place.store(wrapper(kind), Ordering::Release);
        }
    }
}

/// # Safety
/// `context` must be the address of a live `ibv_context`.
#[inline]
unsafe fn card<'a>(context: usize) -> Option<&'a Card> {
    // SAFETY: the caller vouches for the context, whose descriptor is open for as long as it lives.
    unsafe { process::card((*ptr::with_exposed_provenance::<library::Context>(context)).cmd_fd) }
}

/// # Safety
/// `qp` must be live.
#[inline]
unsafe fn ring(qp: *const Qp) {
    // SAFETY: passed on to the caller.
    unsafe { card((*qp).context).inspect(|card| card.ring_doorbell(Qpn((*qp).qp_num))) };
}

/// # Safety
/// `cq` must be live.
#[inline]
unsafe fn progress(cq: *const Cq) -> bool {
    // SAFETY: passed on to the caller.
    unsafe { card((*cq).context).is_some_and(Card::progress) }
}

wrappers! {
    post_send(original, qp: *const Qp, requests: *mut c_void, refused: *mut c_void) -> c_int {
        let result = original(qp, requests, refused);
        // Those before a refused request have been posted.
        ring(qp);
        result
    }

    wr_start(original, qp: *const Qp) -> () {
        original(qp);
        // The library replaces this one whenever the queue pair changes state.
        wr_complete::wrap(qp.addr() + offset_of!(QpEx, wr_complete));
    }

    wr_complete(original, qp: *const Qp) -> c_int {
        let result = original(qp);
        ring(qp);
        result
    }

    poll_cq(original, cq: *const Cq, count: c_int, completions: *mut c_void) -> c_int {
        match original(cq, count, completions) {
            0 if progress(cq) => original(cq, count, completions),
            found => found,
        }
    }

    start_poll(original, cq: *const Cq, attributes: *mut c_void) -> c_int {
        match original(cq, attributes) {
            empty if empty == Errno::NOENT.raw_os_error() && progress(cq) => original(cq, attributes),
            result => result,
        }
    }

    req_notify_cq(original, cq: *const Cq, solicited_only: c_int) -> c_int {
        let result = original(cq, solicited_only);
        card((*cq).context).inspect(|card| card.arm(Cqn((*cq).handle), solicited_only != 0));
        result
    }
}

/// The library's context, if `object` is a `T` of the library's that belongs to this open device. A
/// program that sends commands itself may put any number where the library puts that address.
fn library_context<T>(context: &Context, object: usize) -> Option<usize> {
    let is_mapped = |address: usize, length: usize| {
        let range = address..address.checked_add(length)?;
        (address.is_multiple_of(align_of::<usize>())
            && context.card.probe(range, true, Pdn(0)).is_ok())
        .then_some(())
    };
    is_mapped(object, size_of::<T>())?;
    // SAFETY: it is mapped, and each of the library's objects starts with its context.
    let found = unsafe { ptr::with_exposed_provenance::<usize>(object).read() };
    is_mapped(found, size_of::<library::Context>())?;
    // SAFETY: it is mapped.
    let fd = unsafe { (*ptr::with_exposed_provenance::<library::Context>(found)).cmd_fd };
    matches!(process::find(fd), Some(Open::Device(open)) if ptr::eq(&*open, context))
        .then_some(found)
}

/// Hooks the CQ that the library is creating at `object`, and the calls that its context shares.
pub(crate) fn hook_cq(context: &Context, object: usize) {
    let Some(library) = library_context::<Cq>(context, object) else { return };
    let operations = library + offset_of!(library::Context, ops);
    // SAFETY: these are the library's objects, whose layout is part of its stable interface. It
    // allocates an extended CQ even for a classic one, and leaves its pointers null.
    unsafe {
        post_send::wrap(operations + offset_of!(Operations, post_send));
        poll_cq::wrap(operations + offset_of!(Operations, poll_cq));
        req_notify_cq::wrap(operations + offset_of!(Operations, req_notify_cq));
        start_poll::wrap(object + offset_of!(Cq, start_poll));
    }
}

/// Hooks the queue pair that the library is creating at `object`.
pub(crate) fn hook_qp(context: &Context, object: usize) {
    if library_context::<QpEx>(context, object).is_some() {
        // SAFETY: as for a CQ.
        unsafe { wr_start::wrap(object + offset_of!(QpEx, wr_start)) }
    }
}
