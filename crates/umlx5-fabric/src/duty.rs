//! A duty that one member holds at a time, and that passes on when it dies or stops.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::{Member, MemberId, Peer};

/// A holder that has shown no life for this long is taken to be stopped.
const SILENCE: Duration = Duration::from_millis(150);

/// One member's view of the duty.
#[derive(Default)]
pub struct Duty {
    holder: Option<Peer>,
}

impl Duty {
    /// Returns whether `member` holds it, and takes it if it is free. Every candidate calls this every
    /// few milliseconds, with the time on a clock that all share.
    pub fn is_held_by(&mut self, member: &Member, now: Duration) -> bool {
        let (rosters, fabric) = (&member.commons().rosters, member.fabric());
        let holder = MemberId(rosters.holder.load(SeqCst));
        if holder != member.id() {
            let known = self.holder.take().filter(|peer| peer.id() == holder);
            self.holder = known.or_else(|| fabric.peer(holder).ok().flatten());
            let lives = self.holder.as_ref().is_some_and(|peer| !peer.is_gone(fabric));
            if lives && now < Duration::from_nanos(rosters.heartbeat.load(SeqCst)) + SILENCE {
                return false;
            }
        }
        // First, so that nobody takes the new holder for a stopped one.
        rosters.heartbeat.store(now.as_nanos().try_into().unwrap_or(0), SeqCst);
        rosters.holder.compare_exchange(holder.0, member.id().0, SeqCst, SeqCst).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Fabric, Settings};

    #[test]
    fn it_passes_on_when_its_holder_stops_or_goes() {
        let directory = tempfile::tempdir().unwrap();
        let fabric = Fabric::open(Some(directory.path()), &Settings::default()).unwrap();
        let [first, second] = [(); 2].map(|()| Member::join(&fabric, 0).unwrap());
        let (mut firsts, mut seconds) = (Duty::default(), Duty::default());
        assert!(firsts.is_held_by(&first, SILENCE));
        assert!(!seconds.is_held_by(&second, SILENCE * 3 / 2));
        assert!(seconds.is_held_by(&second, SILENCE * 2));
        assert!(!firsts.is_held_by(&first, SILENCE * 2));
        drop(second);
        assert!(firsts.is_held_by(&first, SILENCE * 2));
    }
}
