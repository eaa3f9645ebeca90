//! Lets the programs of one `umlx5 run` copy to each other under Yama.
//!
//! At Yama's level 1 a process may reach another's memory if that one names it, or an ancestor of
//! it, as its tracer. Each member names the process that `umlx5 run` became, and no other.

use std::io;

use rustix::process::{PTracer, Pid};

use crate::task;

/// The variable that holds the [`tracer_token`] of the process that `umlx5 run` became.
pub const TRACER_VAR: &str = "UMLX5_TRACER";

/// Names this process, across `exec`, in a way that no later holder of its PID matches.
pub fn tracer_token() -> io::Result<String> {
    token_of(&std::process::id().to_string())
}

fn token_of(pid: &str) -> io::Result<String> {
    const START_TIME: usize = 22;
    let namespace = task::pid_namespace().unwrap_or(0);
    Ok(format!("{pid}:{}:{namespace}", task::stat_field(pid, START_TIME)?))
}

/// Names the tracer, if it still runs. Without Yama, or without this, the rings carry everything.
pub(crate) fn admit() -> Option<()> {
    let token = std::env::var(TRACER_VAR).ok()?;
    let pid: u32 = token.split(':').next()?.parse().ok()?;
    (token_of(&pid.to_string()).ok()? == token).then_some(())?;
    rustix::process::set_ptracer(PTracer::ProcessID(Pid::from_raw(pid.try_into().ok()?)?)).ok()
}
