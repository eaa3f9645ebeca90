//! What mapping the device file gives, where that must be more than blank memory.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::os::fd::RawFd;
use std::ptr;
use std::time::SystemTime;

use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};
use umlx5_hw::{PAGE_SHIFT, PAGE_SIZE};

use crate::abi::mlx5::{self, mapping};
use crate::context::{Context, memory_handle};
use crate::process::{self, Open};

/// Must be asked before `length` bytes of `fd` are mapped from `offset`. An answer replaces that call's.
pub fn mapping(fd: RawFd, length: usize, offset: usize) -> Option<Result<*mut c_void, Errno>> {
    // The page number holds a command between the two bytes of an index.
    let [low, command, high, ..] = (offset >> PAGE_SHIFT).to_le_bytes();
    if ![mapping::CLOCK_INFO, mapping::DEVICE_MEM].contains(&command) {
        return None;
    }
    let Some(Open::Device(context) | Open::Inherited(context)) = process::find(fd) else {
        return None;
    };
    Some(match command {
        mapping::CLOCK_INFO if length == PAGE_SIZE => clock_info(),
        mapping::CLOCK_INFO => Err(Errno::INVAL),
        _ => device_memory(&context, memory_handle(u16::from_le_bytes([low, high]).into()), length),
    })
}

/// Says how to turn a timestamp into the time of day. Both count nanoseconds, so it never changes.
fn clock_info() -> Result<*mut c_void, Errno> {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let (nsec, cycles) = (since_epoch.try_into().unwrap_or(0), umlx5_nic::clock());
    let info = mlx5::ClockInfo { nsec, cycles, mult: 1, mask: u64::MAX, ..Default::default() };
    // SAFETY: the kernel picks an unused address, and the page holds the structure.
    unsafe {
        let page = mm::mmap_anonymous(
            ptr::null_mut(),
            PAGE_SIZE,
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE,
        )?;
        page.cast::<mlx5::ClockInfo>().write(info);
        Ok(page)
    }
}

fn device_memory(context: &Context, handle: u32, length: usize) -> Result<*mut c_void, Errno> {
    let memory = context.objects().memory(handle).map_err(|failure| failure.errno())?;
    if length > memory.length().next_multiple_of(PAGE_SIZE) {
        return Err(Errno::INVAL);
    }
    let original = ptr::with_exposed_provenance_mut(memory.address());
    // SAFETY: with an old size of zero, this maps the same shared pages again at an unused address.
    unsafe { mm::mremap(original, 0, length, MremapFlags::MAYMOVE) }
}
