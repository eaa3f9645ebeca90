//! Looking for leaks: on a device that is idle again, and in a process that has closed its device.

#![allow(unsafe_code)]

use std::fmt::Debug;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use umlx5::Device;

use crate::{PATIENCE, WORKERS};

/// What the allocator and the test's own data may come to hold.
const HEAP_SLACK: usize = 2 << 20;
/// What an open device may add to that, with its tables as large as 16 peers make them.
const DEVICE_HEAP: usize = 4 << 20;

/// What this process holds.
#[derive(Debug)]
pub(crate) struct Holdings {
    descriptors: usize,
    threads: usize,
    heap: usize,
    /// The files of the fabric that it maps.
    mapped: Vec<String>,
}

impl Holdings {
    pub(crate) fn now(fabric: &Path) -> Self {
        let count = |folder| fs::read_dir(folder).expect("/proc is mounted").count();
        // SAFETY: it takes nothing, and returns a value.
        let heap = unsafe { libc::mallinfo2() };
        let maps = fs::read_to_string("/proc/self/maps").expect("/proc is mounted");
        let fabric = fabric.to_string_lossy();
        let mapped = maps.lines().filter_map(|line| Some(line.split_once(&*fabric)?.1.to_owned()));
        Self {
            descriptors: count("/proc/self/fd"),
            threads: count("/proc/self/task"),
            heap: heap.uordblks + heap.hblkhd,
            mapped: mapped.collect(),
        }
    }
}

/// Whether the files of members that are gone have been unmapped.
///
/// The last holder of each seat in the table of ports is remembered, with its member's file, until that
/// seat is next looked at. Links and freed segments have no name even while their member lives.
fn has_let_the_dead_go(mapped: &[String]) -> bool {
    let dead = |kind: &str| {
        mapped.iter().filter(|file| file.starts_with(kind) && file.ends_with("(deleted)")).count()
    };
    dead("/keys-") + dead("/queues-") == 0
        && dead("/member-") <= dead("/names-")
        && dead("/names-") <= usize::from(WORKERS)
}

/// Threads and timers get the time that they need to let go.
#[track_caller]
fn settles<T: Debug>(what: &str, look: impl Fn() -> T, is_well: impl Fn(&T) -> bool) {
    let deadline = Instant::now() + PATIENCE / 3;
    loop {
        let seen = look();
        if is_well(&seen) {
            return;
        }
        assert!(Instant::now() < deadline, "{what}: {seen:?}");
        thread::sleep(Duration::from_millis(100));
    }
}

pub(crate) fn after_closing(before: &Holdings, fabric: &Path) {
    let leak = format!("a closed device left more than {before:?}");
    settles(
        &leak,
        || Holdings::now(fabric),
        |now| {
            (now.descriptors, now.threads) == (before.descriptors, before.threads)
                && now.mapped.is_empty()
                && now.heap <= before.heap + HEAP_SLACK
        },
    );
}

/// What a device holds before its first session.
#[derive(Debug)]
pub(crate) struct Idle {
    pinned_pages: usize,
    keys: usize,
    process: Holdings,
}

impl Idle {
    pub(crate) fn of(device: &Device, fabric: &Path) -> Self {
        let keys = device.cache_report().iter().map(|bucket| bucket.size - bucket.cur).sum();
        Self { pinned_pages: device.pinned_pages(), keys, process: Holdings::now(fabric) }
    }

    /// Checks that `device` holds no more than it did, and nothing of members that are gone.
    pub(crate) fn check(&self, device: &Device, fabric: &Path) {
        let leak = format!("an idle device holds more than {self:?}");
        settles(
            &leak,
            || Self::of(device, fabric),
            |now| {
                now.pinned_pages <= self.pinned_pages
                    && now.keys <= self.keys
                    && now.process.descriptors <= self.process.descriptors
                    && now.process.heap <= self.process.heap + HEAP_SLACK + DEVICE_HEAP
                    && has_let_the_dead_go(&now.process.mapped)
            },
        );
    }
}
