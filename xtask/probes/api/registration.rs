//! Each kind of registration, with the step that undoes it. All give peers the right to write.

#![allow(unsafe_code)]

use std::mem::take;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use umlx5::{
    Access, Buffer, Device, DeviceOptions, Domain, FmrPoolOptions, Layout, Memory,
    QueuePairOptions, RegionOptions, Stripe, WindowKind,
};

use crate::time_of;

const ACCESS: Access = Access::WRITE;
const PAGE: usize = 4096;
const BATCH: u8 = 32;

/// Resident, page-aligned private memory.
fn pages(length: usize) -> Result<Buffer> {
    let mut buffer = Buffer::sparse(length)?;
    buffer.fill(1);
    Ok(buffer)
}

/// Its pages from last to first, so that none follows on from another.
fn scattered(mut buffer: Buffer) -> Memory {
    let starts = (0..buffer.len()).step_by(PAGE).rev();
    Vec::from_iter(starts.map(|start| buffer.split_off(start))).into()
}

fn cycle(domain: &Domain, buffer: &mut Option<Buffer>, options: RegionOptions) -> Result<()> {
    let region = buffer.take().map(|buffer| domain.register(buffer, options)).transpose()?;
    *buffer = region.map(umlx5::Region::deregister).transpose()?;
    Ok(())
}

/// The seconds for one registration, when `threads` share a domain and all register at once.
pub(crate) fn time(kind: &str, length: usize, threads: usize) -> Result<f64> {
    let (domain, start) = (Device::open()?.domain()?, Barrier::new(threads));
    let rates = thread::scope(|scope| {
        let work = || {
            start.wait();
            time_alone(kind, &domain, length).map(f64::recip)
        };
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .map(|worker| worker.join().expect("probes do not panic"))
            .sum::<Result<f64>>()
    });
    rates.map(f64::recip)
}

fn time_alone(kind: &str, domain: &Domain, length: usize) -> Result<f64> {
    let (buffer, plain) = (pages(length)?, RegionOptions::new(ACCESS));
    let cycles = |buffer, options| {
        let mut buffer = Some(buffer);
        time_of(|| cycle(domain, &mut buffer, options))
    };
    match kind {
        "cached" => time_of(|| Ok(domain.prepare(std::hint::black_box(&buffer))?)),
        "register" => cycles(buffer, plain),
        "chosen_address" => cycles(buffer, plain.at(1 << 40)),
        "on_demand" => cycles(buffer, plain.on_demand()),
        "register_new" => {
            let mut bytes = buffer.to_vec();
            time_of(|| {
                bytes = domain.register(take(&mut bytes), plain)?.deregister()?.into();
                Ok(())
            })
        }
        "register_all" => {
            let mut buffers = (0..BATCH).map(|_| pages(length)).collect::<Result<Vec<_>>>()?;
            let batch = time_of(|| {
                let regions = domain.register_all(take(&mut buffers), plain)?.into_iter();
                buffers = regions.map(umlx5::Region::deregister).collect::<Result<_, _>>()?;
                Ok(())
            });
            Ok(batch? / f64::from(BATCH))
        }
        "reregister" => {
            let (mut region, mut other) = (domain.register(buffer, plain)?, Some(pages(length)?));
            time_of(|| {
                other = other.take().map(|next| region.replace(domain, next, plain)).transpose()?;
                Ok(())
            })
        }
        // SAFETY: the domain has no queue pair, so no peer can use the key.
        "dma" => time_of(|| Ok(unsafe { domain.register_dma(ACCESS) }.map(drop)?)),
        // SAFETY: likewise.
        "implicit" => time_of(|| Ok(unsafe { domain.register_implicit(ACCESS) }.map(drop)?)),
        "fmr" => {
            let pool = domain.fmr_pool(FmrPoolOptions::new(32, length / PAGE, ACCESS))?;
            let mut spare = vec![Memory::from(buffer), pages(length)?.into()];
            time_of(|| {
                pool.map(spare.pop().unwrap_or_default())?.unmap(0);
                spare.extend(pool.reclaim().map(|(_, memory)| memory));
                Ok(())
            })
        }
        kind => time_on_queue_pair(kind, domain, buffer),
    }
}

fn time_on_queue_pair(kind: &str, domain: &Domain, buffer: Buffer) -> Result<f64> {
    let (cq, length) = (domain.device().completion_queue(512)?, buffer.len());
    let qp = domain.queue_pair(&cq, &QueuePairOptions::new().fast_pool(32, length / PAGE))?;
    qp.connect(qp.address())?;
    let done = || cq.wait(Duration::MAX)?.into_result();
    if let "fast_reg" | "fast_reg_scattered" = kind {
        let mut memory = if kind == "fast_reg" { buffer.into() } else { scattered(buffer) };
        return time_of(|| {
            // Each has its own doorbell, as when a request comes between them.
            qp.invalidate(0, qp.map(take(&mut memory), ACCESS)?)?;
            memory = done()?;
            Ok(())
        });
    }
    let (region, indirect) =
        (domain.register(buffer, Access::NONE)?, WindowKind::Indirect { pieces: 4 });
    let halves = [region.slice(length / 2..), region.slice(..length / 2)];
    let (kind, layout) = match kind {
        "window_1" => (WindowKind::Type1, region.slice(..).into()),
        "window_2" => (WindowKind::Type2, region.slice(..).into()),
        "indirect_list" => (indirect, halves.to_vec().into()),
        "interleaved" => {
            let stripes = halves.map(|slice| Stripe { slice, length: 512, skip: 0 }).into();
            (indirect, Layout::Interleaved { stripes, repeats: length / 1024 })
        }
        unknown => bail!("there is no probe called {unknown:?}"),
    };
    let mut window = Memory::from(domain.window(kind)?);
    time_of(|| {
        qp.bind(0, take(&mut window).into_window()?, layout.clone(), ACCESS)?;
        qp.unbind(0, done()?.into_window()?)?;
        window = done()?;
        Ok(())
    })
}

/// The firmware commands that `count` registrations take, once the cache has filled.
fn commands(options: &DeviceOptions, length: usize, count: u32) -> Result<f64> {
    let (device, mut buffer) = (options.open()?, Some(pages(length)?));
    let domain = device.domain()?;
    time_of(|| cycle(&domain, &mut buffer, ACCESS.into()))?;
    let before = device.commands();
    (0..count).try_for_each(|_| cycle(&domain, &mut buffer, ACCESS.into()))?;
    Ok(u32::try_from(device.commands() - before)?.into())
}

pub(crate) fn commands_warm(length: usize) -> Result<f64> {
    commands(&Device::options(), length, 1_000_000)
}

/// In a thousand registrations, against a card on which no UMR can load a cached key.
pub(crate) fn commands_saved(length: usize) -> Result<f64> {
    let fabric = tempfile::tempdir()?;
    let uncached =
        Device::options().fabric(fabric.path()).capability("umr_modify_entity_size_disabled", 1);
    Ok(commands(&uncached, length, 1000)? - commands(&Device::options(), length, 1000)?)
}
