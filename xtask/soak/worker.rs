//! One of the processes: it serves sessions, and begins its own with peers chosen at random.
//!
//! An error only cuts a session short. A wrong byte, a hang or a leak is a panic, which ends the process.

use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{panic, process, thread};

use anyhow::Result;
use fastrand::Rng;
use umlx5::{Device, Listener};

use crate::audit::{self, Holdings};
use crate::session::Host;
use crate::{Place, WORKERS};

const NAP: Duration = Duration::from_millis(200);

/// The ports are the fabric's, and no socket is behind them.
fn address(worker: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 7000 + worker).into()
}

pub(crate) fn run(place: Place<'_>, index: u16, seed: u64) -> Result<()> {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit(1);
    }));
    let mut journal = File::options().create(true).append(true).open(place.journal(index))?;
    let (mut random, before) = (Rng::with_seed(seed), Holdings::now(&place.fabric()));
    while !place.end().exists() {
        // A fault may come before it listens. If that goes on, its silence gives it away.
        if let Err(error) = live(place, index, &mut random, &mut journal) {
            eprintln!("cannot start: {error}");
            thread::sleep(NAP);
        }
        audit::after_closing(&before, &place.fabric());
    }
    Ok(())
}

/// Works on one device, until the end or until its card dies.
fn live(place: Place<'_>, index: u16, random: &mut Rng, journal: &mut File) -> Result<()> {
    let device = Device::options().fabric(place.fabric()).open()?;
    let (listener, is_over) = (device.listen(address(index))?, AtomicBool::new(false));
    let (idle, host) = (audit::Idle::of(&device, &place.fabric()), Host::new(&device)?);
    thread::scope(|scope| {
        scope.spawn(|| serve(&host, &listener, &is_over));
        while !place.end().exists() && device.port().is_ok() {
            let mut bytes = 0;
            let outcome = host.ask(address(random.u16(..WORKERS)), random, &mut bytes);
            let line = format!("{} {bytes}\n", if outcome.is_ok() { "whole" } else { "cut" });
            journal.write_all(line.as_bytes()).expect("the journal has room");
            thread::sleep(NAP.mul_f32(random.f32()));
        }
        is_over.store(true, Ordering::Relaxed);
    });
    drop(host);
    if device.port().is_ok() {
        idle.check(&device, &place.fabric());
    }
    Ok(())
}

fn serve(host: &Host, listener: &Listener, is_over: &AtomicBool) {
    thread::scope(|scope| {
        while !is_over.load(Ordering::Relaxed) {
            if let Ok(request) = listener.wait(NAP) {
                scope.spawn(|| drop(host.answer(request)));
            }
        }
    });
}
