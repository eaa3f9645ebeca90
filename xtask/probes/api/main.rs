//! Probes of the Rust API. Each takes its size from `LENGTH` and its number of threads from `THREADS`,
//! and prints one figure.

mod crc;
mod registration;
mod srp;
mod transfer;

use std::env;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crc_fast::CrcAlgorithm::{Crc16T10Dif, Crc32Iscsi};

fn main() -> Result<()> {
    let name = env::args().nth(1).context("name a probe")?;
    let number = |variable| env::var(variable).map_or(Ok(1), |text| text.parse::<usize>());
    let (length, threads) = (number("LENGTH")?, number("THREADS")?);
    let figure = match name.as_str() {
        "memcpy" => transfer::memcpy(length)?,
        "write_lat" | "write_bw" => transfer::lead(&name, length)?,
        "follow_write_lat" => return transfer::follow(true, length),
        "follow_write_bw" => return transfer::follow(false, length),
        "srp_read" => srp::read(length)?,
        "t10dif_512" => crc::blocks(Crc16T10Dif, 512, length)?,
        "t10dif_4096" => crc::blocks(Crc16T10Dif, 4096, length)?,
        "crc32c_4096" => crc::blocks(Crc32Iscsi, 4096, length)?,
        "commands_warm" => registration::commands_warm(length)?,
        "commands_saved" => registration::commands_saved(length)?,
        kind => registration::time(kind, length, threads)?,
    };
    println!("{figure:e}");
    Ok(())
}

/// The mean seconds of `operation` over a tenth of a second, after one untimed call.
fn time_of(mut operation: impl FnMut() -> Result<()>) -> Result<f64> {
    operation()?;
    let (start, mut calls) = (Instant::now(), 0_u32);
    while start.elapsed() < Duration::from_millis(100) {
        // Growing batches keep the clock out of the figure.
        let batch = calls / 8 + 1;
        (0..batch).try_for_each(|_| operation())?;
        calls += batch;
    }
    Ok(start.elapsed().as_secs_f64() / f64::from(calls))
}
