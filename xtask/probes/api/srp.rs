//! Random reads from the SRP target at `TARGET`, `DEPTH` at a time. Each word of its disk holds its
//! own offset.

use std::env;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use umlx5::{Buffer, Device};
use umlx5_srp::{Initiator, InitiatorOptions, Request};

/// The seconds that each read takes. Those of a first, untimed pass are checked.
pub(crate) fn read(length: usize) -> Result<f64> {
    let (address, depth) = (env::var("TARGET")?.parse()?, env::var("DEPTH")?.parse()?);
    let mut disk = InitiatorOptions::new().connect(&Device::open()?, address)?;
    read_for(Duration::from_millis(200), &mut disk, length, depth, |offset, data| {
        let mut words = data.as_chunks().0.iter().zip((offset..).step_by(8));
        ensure!(words.all(|(&word, at)| u64::from_le_bytes(word) == at), "wrong data at {offset}");
        Ok(())
    })?;
    read_for(Duration::from_secs(2), &mut disk, length, depth, |_, _| Ok(()))
}

fn read_for(
    time: Duration,
    disk: &mut Initiator,
    length: usize,
    depth: usize,
    check: impl Fn(u64, &[u8]) -> Result<()>,
) -> Result<f64> {
    let (mut random, places) = (fastrand::Rng::with_seed(1), disk.info().size() / length as u64);
    let mut submit = |disk: &mut Initiator, buffer: Buffer| {
        let offset = random.u64(..places) * length as u64;
        disk.submit(offset, Request::read(offset, buffer));
    };
    for _ in 0..depth {
        let buffer = disk.domain().allocate(length)?;
        submit(disk, buffer);
    }
    let (start, mut reads) = (Instant::now(), 0_u32);
    while let Some(done) = disk.wait() {
        done.result.context("a read failed")?;
        let buffer = done.memory.into_buffer()?;
        check(done.id, &buffer)?;
        reads += 1;
        if start.elapsed() < time {
            submit(disk, buffer);
        }
    }
    Ok(start.elapsed().as_secs_f64() / f64::from(reads))
}
