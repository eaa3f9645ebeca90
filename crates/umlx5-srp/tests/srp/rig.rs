//! Two devices on one fabric, and a disk in memory that can stall or fail.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use umlx5::{Buffer, Device, DeviceOptions, Memory};
use umlx5_srp::*;

/// Only a hang should ever reach this.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
/// Long enough for what must not happen to show itself.
pub(crate) const MOMENT: Duration = Duration::from_millis(100);
pub(crate) const BLOCKS: u64 = 8192;
pub(crate) const SIZE: usize = 4 << 20;
pub(crate) const KINDS: [Registration; 2] = [Registration::Fast, Registration::Fmr];

pub(crate) struct Rig {
    /// The initiator's.
    pub(crate) near: Device,
    /// The target's.
    pub(crate) far: Device,
    pub(crate) folder: TempDir,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(Device::options())
    }

    pub(crate) fn with(options: DeviceOptions) -> Self {
        let folder = TempDir::new().unwrap();
        let options = options.fabric(folder.path().join("fabric"));
        Self { near: options.open().unwrap(), far: options.open().unwrap(), folder }
    }

    pub(crate) fn serve_at(&self, address: SocketAddr, disks: Vec<Disk>) -> Target {
        TargetOptions::new().serve(&self.far, address, disks).unwrap()
    }

    pub(crate) fn serve(&self, disks: Vec<Disk>) -> Target {
        self.serve_at("127.0.0.1:0".parse().unwrap(), disks)
    }

    pub(crate) fn serve_ram(&self) -> (Target, Ram) {
        let ram = Ram::new();
        (self.serve(vec![ram.disk(1)]), ram)
    }

    pub(crate) fn attach(&self, target: &Target) -> Initiator {
        InitiatorOptions::new().connect(&self.near, target.address()).unwrap()
    }
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) bytes: Vec<u8>,
    /// What would be left after a loss of power.
    pub(crate) stable: Vec<u8>,
    /// So many of the next writes and flushes stall, until the disk is released.
    pub(crate) to_stall: usize,
    pub(crate) stalled: usize,
    pub(crate) failure: Option<ErrorKind>,
    is_released: bool,
}

/// It starts with `pattern(SIZE, 0)`.
#[derive(Clone)]
pub(crate) struct Ram(Arc<(Mutex<State>, Condvar)>);

impl Ram {
    pub(crate) fn new() -> Self {
        let bytes = pattern(SIZE, 0);
        let state = State { stable: bytes.clone(), bytes, ..State::default() };
        Self(Arc::new((Mutex::new(state), Condvar::new())))
    }

    pub(crate) fn disk(&self, id: u64) -> Disk {
        Disk::new(self.clone(), 512, BLOCKS, id).unwrap()
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap()
    }

    pub(crate) fn is_untouched(&self) -> bool {
        self.state().bytes == pattern(SIZE, 0)
    }

    pub(crate) fn await_stall(&self) {
        eventually(|| (self.state().stalled != 0).then_some(()));
    }

    pub(crate) fn release(&self) {
        self.state().is_released = true;
        self.0.1.notify_all();
    }

    fn change(&self, change: impl FnOnce(&mut State)) -> io::Result<()> {
        let mut state = self.state();
        if state.to_stall != 0 {
            (state.to_stall, state.stalled) = (state.to_stall - 1, state.stalled + 1);
            state = self.0.1.wait_timeout_while(state, PATIENCE, |it| !it.is_released).unwrap().0;
        }
        state.failure.map_or(Ok(()), |kind| Err(io::Error::from(kind)))?;
        change(&mut state);
        Ok(())
    }
}

impl Storage for Ram {
    /// Every other block is slow, so that both ways of reading are taken.
    fn read_at_once(&self, into: &mut [u8], offset: u64) -> bool {
        offset.is_multiple_of(1024) && self.read(into, offset).is_ok()
    }

    fn read(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        let state = self.state();
        into.copy_from_slice(&state.bytes[usize::try_from(offset).unwrap()..][..into.len()]);
        state.failure.map_or(Ok(()), |kind| Err(kind.into()))
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let offset = usize::try_from(offset).unwrap();
        self.change(|state| state.bytes[offset..][..bytes.len()].copy_from_slice(bytes))
    }

    fn zero(&self, _: u64, _: u64, _: bool) -> io::Result<bool> {
        Ok(false)
    }

    fn flush(&self) -> io::Result<()> {
        self.change(|state| state.stable.clone_from(&state.bytes))
    }
}

/// Bytes that repeat only at a distance that no block or page divides.
pub(crate) fn pattern(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length.min(65_521)];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes = bytes.repeat(length.div_ceil(65_521));
    bytes.truncate(length);
    bytes
}

pub(crate) fn buffer(bytes: &[u8]) -> Buffer {
    bytes.to_vec().into()
}

pub(crate) fn contents(memory: Memory) -> Vec<u8> {
    match memory {
        Memory::Buffers(list) => list.iter().map(|buffer| &buffer[..]).collect::<Vec<_>>().concat(),
        other => other.into_buffer().unwrap().into(),
    }
}

#[track_caller]
pub(crate) fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Drives `disk` for a moment, in which nothing may end.
#[track_caller]
pub(crate) fn stays_busy(disk: &mut Initiator) {
    let start = Instant::now();
    eventually(|| {
        assert!(disk.poll().is_none());
        (start.elapsed() > MOMENT).then_some(())
    });
}
