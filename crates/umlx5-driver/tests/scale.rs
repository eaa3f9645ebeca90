//! A million registrations, and a region larger than the machine. Work is counted, not timed.

#![allow(unsafe_code)]

#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "driver/probe.rs"]
mod probe;
#[expect(dead_code, reason = "the other tests use the rest")]
#[path = "driver/rig.rs"]
mod rig;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use umlx5_driver::Registration;
use umlx5_driver::cache::Profile;

use probe::Probe;
use rig::*;

const MILLION: usize = 1_000_000;

/// The bytes that have ever been allocated, by any thread.
static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.fetch_add(layout.size(), Ordering::Relaxed);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocated_by(work: impl FnOnce()) -> usize {
    let before = ALLOCATED.load(Ordering::Relaxed);
    work();
    ALLOCATED.load(Ordering::Relaxed) - before
}

/// Tests take turns, so that each counts only its own allocations.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[test]
fn a_warm_cache_serves_a_million_registrations_with_no_command() {
    let _turn = turn();
    let (rig, memory) =
        (Rig::on(Probe::new(&[SMALL_PAGES], false), Profile::Small), Memory::new(8 * PAGE));
    let mut link = rig.link();
    let commands = rig.device.commands();
    for round in 0..MILLION {
        let region = rig.register(memory.first((1 + round % 8) * PAGE));
        if round % 9973 == 0 {
            link.assert_reaches(region.key(), memory.address, &memory, 0);
        }
    }
    assert_eq!(rig.device.commands(), commands);
}

#[test]
fn the_millionth_live_region_takes_the_work_of_the_first() {
    let _turn = turn();
    let (rig, memory) = (Rig::new(&[]), Memory::new(PAGE));
    let mut regions = Vec::with_capacity(MILLION + 100);
    // The median leaves out the few registrations at which some table doubles.
    let mut work_after = |live: usize| {
        regions.resize_with(live, || rig.register(memory.all()));
        let mut register = || allocated_by(|| regions.push(rig.register(memory.all())));
        let mut bytes: Vec<_> = (0..99).map(|_| register()).collect();
        bytes.sort_unstable();
        (
            bytes[49],
            rig.probe.watch(register).1.iter().map(std::mem::discriminant).collect::<Vec<_>>(),
        )
    };
    let first = work_after(0);
    let all = allocated_by(|| assert_eq!(work_after(MILLION), first));
    assert!(all < MILLION * 4096, "{all} bytes");
    let mut link = rig.link();
    regions.iter().step_by(MILLION / 10).for_each(|region| link.assert_covers(region, &memory));
}

#[test]
fn a_sparse_64_gib_region_takes_little_memory() {
    let _turn = turn();
    let (rig, memory) = (Rig::new(&[]), Memory::new(64 * GIB));
    let mut link = rig.link();
    let bytes = allocated_by(|| {
        let region = rig.register(Registration { on_demand: true, ..memory.all() });
        for offset in (1..=64).map(|gib| gib * GIB - 8) {
            link.assert_reaches(region.key(), memory.address + offset, &memory, offset);
        }
    });
    // Its whole table would take 128 MiB.
    assert!(bytes < 2 << 20, "{bytes} bytes");
}
