//! Where a device's remarks go: standard error, a log, and the tally of the run.
//!
//! This runs under the card's lock and inside somebody else's program. So it keeps no descriptor,
//! takes no lock of the standard library's, and gives up on an output that fails.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use serde_json::json;
use umlx5_hw::Mkey;
use umlx5_nic::{Card, Remark, Topic, Witness};

use crate::origins::Origins;

/// The variable that turns explanations on standard error on with `1`, and off with `0`.
pub const EXPLAIN_VAR: &str = "UMLX5_EXPLAIN";
/// The variable that names a file to which every remark is added, as a line of JSON.
pub const LOG_VAR: &str = "UMLX5_LOG_JSON";
/// The variable that, with `1`, adds where a key was registered and released.
pub const BACKTRACE_VAR: &str = "UMLX5_BACKTRACE";
/// The variable that, with `1`, shows leaks too. They are harmless at exit, and perftest has some.
pub const LEAKS_VAR: &str = "UMLX5_LEAKS";
/// The variable that names a file to which a [`Tally`] is added for each thing that counts.
pub const TALLY_VAR: &str = "UMLX5_TALLY";

/// So many remarks are shown at once, and then one for each period.
const BURST: u32 = 10;
const PERIOD: Duration = Duration::from_secs(1);
/// How long a full standard error may hold up the card.
const PATIENCE: Duration = Duration::from_millis(100);

/// What `umlx5 run` counts, each as one byte.
#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Tally {
    /// A device was opened.
    Opened = b'o',
    /// A request failed, or a command was refused.
    Error = b'e',
    /// A bug that a card would hide.
    Bug = b'b',
}

/// What a device reports, and where.
#[derive(Clone, Debug)]
pub struct Reporting {
    /// Whether remarks go to standard error.
    pub explains: bool,
    log: Option<PathBuf>,
    backtraces: bool,
    shows_leaks: bool,
    tally: Option<PathBuf>,
}

impl Reporting {
    /// As the variables say. It `explains` unless they say otherwise.
    pub fn from_environment(explains: bool) -> Self {
        let value = |name| env::var_os(name).filter(|value| !value.is_empty());
        let switch = |name| {
            let is_off = |value: &str| ["0", "off", "no", "false"].contains(&value.trim());
            value(name).map(|value| !is_off(&value.to_string_lossy().to_lowercase()))
        };
        Self {
            explains: switch(EXPLAIN_VAR).unwrap_or(explains),
            log: value(LOG_VAR).map(PathBuf::from),
            backtraces: switch(BACKTRACE_VAR).unwrap_or(false),
            shows_leaks: switch(LEAKS_VAR).unwrap_or(false),
            tally: value(TALLY_VAR).map(PathBuf::from),
        }
    }

    /// Starts reporting on `card`.
    pub fn start(self, card: &Card) {
        self.count(Tally::Opened);
        if self.explains || self.log.is_some() || self.tally.is_some() {
            card.set_witness(Arc::new(Journal {
                program: crate::control::program(),
                device: card.member().device(),
                origins: self.backtraces.then(Origins::default),
                throttles: Default::default(),
                log_has_failed: AtomicBool::new(false),
                reporting: self,
            }));
        }
    }

    fn count(&self, tally: Tally) {
        self.tally.iter().for_each(|path| _ = append(path, OFlags::empty(), &[tally as u8]));
    }
}

struct Journal {
    reporting: Reporting,
    program: String,
    device: u8,
    origins: Option<Origins>,
    /// One for what fails, and one for the rest, which a flood of failures must not hide.
    throttles: [Mutex<Throttle>; 2],
    log_has_failed: AtomicBool,
}

impl Witness for Journal {
    fn remark(&self, remark: &Remark) {
        let (kind, label, tally) = match remark.topic {
            Topic::Failure => ("failure", Some(""), Some(Tally::Error)),
            Topic::Refusal => ("refusal", Some(""), Some(Tally::Error)),
            Topic::Unsupported => ("unsupported", None, None),
            Topic::Bug => ("bug", Some("bug: "), Some(Tally::Bug)),
            Topic::Leak => ("leak", self.reporting.shows_leaks.then_some("leak: "), None),
        };
        let origin = self.origins.as_ref().zip(remark.key).map(|(origins, key)| origins.of(key));
        let (origin, pid) = (origin.unwrap_or_default(), std::process::id());
        tally.into_iter().for_each(|tally| self.reporting.count(tally));

        if let Some(log) = &self.reporting.log {
            let entry = json!({
                "time": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
                "pid": pid,
                "program": self.program,
                "device": format!("mlx5_{}", self.device),
                "kind": kind,
                "message": remark.text,
                "queue_pair": remark.queue_pair.map(|qpn| qpn.0),
                "key": remark.key.map(|key| key.0),
                "registered": origin.registered.as_deref(),
                "released": origin.released.as_deref(),
            });
            if let Err(error) = append(log, OFlags::CREATE, format!("{entry}\n").as_bytes())
                && !self.log_has_failed.swap(true, Ordering::Relaxed)
            {
                say(&format!("umlx5: cannot log to {log:?}: {}\n", error.kind()));
            }
        }

        let Some(label) = label.filter(|_| self.reporting.explains) else { return };
        let throttle =
            &self.throttles[usize::from(matches!(remark.topic, Topic::Bug | Topic::Leak))];
        let mut throttle = throttle.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(note) = throttle.admit(Instant::now()) else { return };
        let name = format!("umlx5: {}[{pid}]: ", self.program.escape_debug());
        let mut text = format!("{name}{label}{}\n", remark.text);
        for (deed, frames) in [("registered", origin.registered), ("released", origin.released)] {
            if let Some((key, frames)) = remark.key.zip(frames) {
                text += &format!("{name}key {key} was {deed} in\n");
                text.extend(frames.iter().map(|frame| format!("umlx5:     {frame}\n")));
            }
        }
        text.extend(note.map(|note| format!("{name}{note}\n")));
        say(&text);
    }

    fn traces_keys(&self) -> bool {
        self.origins.is_some()
    }

    fn key_changed(&self, key: Mkey, is_live: bool) {
        self.origins.iter().for_each(|origins| origins.record(key, is_live));
    }
}

/// One write, so that many processes can share the file.
fn append(path: &Path, more: OFlags, bytes: &[u8]) -> rustix::io::Result<usize> {
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC | OFlags::NONBLOCK | more;
    let file = rustix::fs::open(path, flags, Mode::from_raw_mode(0o666));
    rustix::io::write(file?, bytes)
}

/// Asks first, since a pipe with no reader would end the program by `SIGPIPE`.
fn say(text: &str) {
    let stderr = std::io::stderr();
    let mut asked = [PollFd::new(&stderr, PollFlags::OUT)];
    if poll(&mut asked, PATIENCE.try_into().ok().as_ref()).is_ok()
        && asked[0].revents() == PollFlags::OUT
    {
        let _ = rustix::io::write(&stderr, text.as_bytes());
    }
}

#[derive(Default)]
struct Throttle {
    /// Each remark that is shown takes a period. This is when those so far will have passed.
    busy_until: Option<Instant>,
    withheld: u64,
}

impl Throttle {
    /// Returns `None` to withhold a remark, and else what to say of the others after it.
    fn admit(&mut self, now: Instant) -> Option<Option<String>> {
        let busy_until = self.busy_until.map_or(now, |until| until.max(now)) + PERIOD;
        if busy_until > now + BURST * PERIOD {
            self.withheld += 1;
            return None;
        }
        self.busy_until = Some(busy_until);
        Some(match std::mem::take(&mut self.withheld) {
            0 if busy_until + PERIOD <= now + BURST * PERIOD => None,
            0 => Some("showing one of these a second; --log-json FILE records them all".into()),
            withheld => Some(format!("{withheld} more were not shown")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_becomes_a_trickle_that_counts_the_rest() {
        let (mut throttle, start) = (Throttle::default(), Instant::now());
        let notes: Vec<_> = (0..25).filter_map(|_| throttle.admit(start)).collect();
        assert_eq!(
            notes.iter().map(Option::is_some).collect::<Vec<_>>(),
            [[false; 9].as_slice(), &[true]].concat()
        );
        assert_eq!(throttle.admit(start + PERIOD), Some(Some("15 more were not shown".into())));
        assert_eq!(throttle.admit(start + PERIOD), None);
        throttle.admit(start + 60 * PERIOD);
        assert_eq!(throttle.admit(start + 60 * PERIOD), Some(None));
    }
}
