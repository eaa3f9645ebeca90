//! Control messages: a tool asks a running member something, and the member's thread answers.
//!
//! The question and its answer lie in a lease of the asker's, named after the member. So one is asked
//! at a time, and one that a stopped member did not get to is gone by the time that it resumes.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use zerocopy::FromBytes;

use crate::lease::{self, Lease};
use crate::mapping::Shared;
use crate::{Error, Fabric, Member, MemberId, Peer};

/// Longer messages are cut short.
const MAX_MESSAGE: usize = 32 << 10;
const POLL: Duration = Duration::from_micros(200);

const ASKED: u32 = 1;
const TAKEN: u32 = 2;
const ANSWERED: u32 = 3;

#[derive(FromBytes)]
#[repr(C)]
struct Slip {
    state: AtomicU32,
    length: AtomicUsize,
    bytes: [AtomicU8; MAX_MESSAGE],
}

impl Shared for Slip {}

impl Slip {
    fn write(&self, message: &[u8], state: u32) {
        self.bytes.iter().zip(message).for_each(|(to, &from)| to.store(from, Ordering::Relaxed));
        self.length.store(message.len(), Ordering::Relaxed);
        self.state.store(state, Ordering::Release);
    }

    fn read(&self) -> Vec<u8> {
        let length = self.length.load(Ordering::Relaxed);
        self.bytes.iter().take(length).map(|byte| byte.load(Ordering::Relaxed)).collect()
    }

    fn advance(&self, from: u32, to: u32) -> bool {
        self.state.compare_exchange(from, to, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}

fn path(fabric: &Fabric, member: MemberId) -> PathBuf {
    lease::path(fabric, format_args!("question-{:x}", member.0))
}

impl Fabric {
    /// Asks `peer` a question. Returns `None` if it has not taken that up within `patience`, in which
    /// case it never will, or if it dies first.
    pub fn ask(
        &self,
        peer: &Peer,
        question: &[u8],
        patience: Duration,
    ) -> Result<Option<Vec<u8>>, Error> {
        let (path, deadline) = (path(self, peer.id()), Instant::now() + patience);
        let slip = loop {
            let _ = lease::reap(&path);
            match Lease::<Slip>::take(path.clone(), size_of::<Slip>(), size_of::<Slip>())? {
                Some(slip) => break slip,
                None if Instant::now() >= deadline => return Ok(None),
                None => std::thread::sleep(POLL),
            }
        };
        slip.write(question, ASKED);
        peer.desk.asked.store(1, Ordering::SeqCst);
        peer.attention().insist();
        while slip.state.load(Ordering::Acquire) != ANSWERED {
            if peer.is_gone(self) || Instant::now() >= deadline && slip.advance(ASKED, 0) {
                return Ok(None);
            }
            std::thread::sleep(POLL);
        }
        Ok(Some(slip.read()))
    }
}

impl Member {
    /// Whether [`Self::answer`] may have something to do.
    pub fn is_asked(&self) -> bool {
        self.desk.asked.load(Ordering::Relaxed) != 0
    }

    /// Answers the question that has been asked of this member, if there is one.
    pub fn answer(&self, answer: impl FnOnce(&[u8]) -> Vec<u8>) {
        if self.is_asked()
            && self.desk.asked.swap(0, Ordering::SeqCst) != 0
            && let Ok(Some(slip)) =
                lease::visit::<Slip>(&path(&self.fabric, self.id()), size_of::<Slip>())
            && slip.advance(ASKED, TAKEN)
        {
            slip.write(&answer(&slip.read()), ANSWERED);
        }
    }
}
