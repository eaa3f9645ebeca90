//! The seeds, and what fuzzing has found.

use std::sync::{Mutex, PoisonError};

use umlx5_hw::command::SrqBox;
use zerocopy::FromBytes;

use crate::card::{SRQ, furnishing};
use crate::script::step;
use crate::{Rig, TARGETS, Target, mailboxes};

fn with_rig(test: impl FnOnce(&Rig)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    test(&Rig::new().unwrap());
}

#[test]
fn every_seed_is_accepted() {
    with_rig(|rig| {
        for Target { name, run, seeds } in TARGETS {
            for (index, seed) in seeds().iter().enumerate() {
                let tally = run(rig, seed);
                assert!(tally.is_clean(), "seed {index} of {name}: {tally:?}");
            }
        }
    });
}

#[test]
fn a_shared_receive_queue_in_pages_larger_than_memory_is_refused() {
    let mut mailboxes = furnishing(SRQ, None);
    let (request, _) = SrqBox::mut_from_prefix(&mut mailboxes[usize::from(SRQ)]).unwrap();
    *request = request.with_context(request.context().with_log_page_size(63));
    let steps = mailboxes.iter().flat_map(|mailbox| step(mailboxes::COMMAND, &mailbox[..]));
    with_rig(|rig| {
        let tally = mailboxes::run(rig, &Vec::from_iter(steps));
        assert_eq!(tally.0.iter().position(|is_accepted| !is_accepted), Some(SRQ.into()));
    });
}
