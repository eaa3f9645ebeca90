//! Where in the program each key was registered and released.
//!
//! Names are looked up when a stack is first seen, since that cannot be done under the card's lock.

use std::backtrace::Backtrace;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use umlx5_hw::Mkey;

/// How many released keys are remembered.
const REMEMBERED: usize = 1 << 16;
const DEEPEST: usize = 64;
const SHOWN: usize = 12;
/// The crates that lie between the program and the card.
const OUR_FRAMES: [&str; 5] =
    ["umlx5_nic", "umlx5_soft", "umlx5_driver", "umlx5_uverbs", "umlx5_preload"];

/// Functions with their places in the source, innermost first.
type Frames = Arc<[String]>;

#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub(crate) registered: Option<Frames>,
    pub(crate) released: Option<Frames>,
}

#[derive(Default)]
pub(crate) struct Origins(Mutex<State>);

#[derive(Default)]
struct State {
    /// By their return addresses.
    stacks: HashMap<Vec<usize>, Frames>,
    keys: HashMap<Mkey, Origin>,
    released: VecDeque<Mkey>,
}

impl Origins {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn of(&self, key: Mkey) -> Origin {
        self.state().keys.get(&key).cloned().unwrap_or_default()
    }

    /// Notes that the caller has made `key` live, or ended it.
    pub(crate) fn record(&self, key: Mkey, is_live: bool) {
        let addresses = return_addresses();
        let known = self.state().stacks.get(&addresses).cloned();
        let frames =
            known.unwrap_or_else(|| program_frames(&Backtrace::force_capture().to_string()));
        let State { stacks, keys, released } = &mut *self.state();
        stacks.insert(addresses, frames.clone());
        let frames = Some(frames).filter(|frames| !frames.is_empty());
        if is_live {
            keys.insert(key, Origin { registered: frames, released: None });
            return;
        }
        keys.entry(key).or_default().released = frames;
        released.push_back(key);
        if released.len() > REMEMBERED
            && let Some(oldest) = released.pop_front()
            && keys.get(&oldest).is_some_and(|origin| origin.released.is_some())
        {
            keys.remove(&oldest);
        }
    }
}

#[allow(unsafe_code)]
fn return_addresses() -> Vec<usize> {
    let mut addresses = vec![0_usize; DEEPEST];
    // SAFETY: it writes at most so many addresses.
    let depth =
        unsafe { libc::backtrace(addresses.as_mut_ptr().cast(), DEEPEST.try_into().unwrap_or(0)) };
    addresses.truncate(depth.try_into().unwrap_or(0));
    addresses
}

/// The standard library gives frames only as text: a numbered line, and perhaps one with its place.
fn program_frames(backtrace: &str) -> Frames {
    let mut frames: Vec<String> = Vec::new();
    for line in backtrace.lines().map(str::trim) {
        match (line.strip_prefix("at "), frames.last_mut()) {
            (Some(place), Some(frame)) => *frame += &format!(" at {place}"),
            _ => frames.push(line.split_once(": ").map_or(line, |(_, name)| name).to_owned()),
        }
    }
    let is_ours = |frame: &String| OUR_FRAMES.iter().any(|name| frame.contains(name));
    let callers = &frames[frames.iter().rposition(is_ours).map_or(0, |last| last + 1)..];
    let is_telling = |frame: &&String| {
        !["<unknown>", "ioctl", "std::", "core::", "_"].iter().any(|start| frame.starts_with(start))
    };
    callers
        .iter()
        .filter(is_telling)
        .take(SHOWN)
        .map(|frame| frame.replace(char::is_control, "?"))
        .collect()
}
