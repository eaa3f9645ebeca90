//! Waiting for completions, and awaiting them.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use umlx5::*;

use crate::rig::{PATIENCE, Rig, contents, eventually};

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

#[test]
fn a_wait_times_out_and_no_sooner() {
    let rig = Rig::new();
    let cq = rig.near.device().completion_queue(1).unwrap();
    for timeout in [Duration::ZERO, Duration::from_millis(5)] {
        let start = Instant::now();
        refused!(cq.wait(timeout), Error::TimedOut);
        assert!(start.elapsed() >= timeout);
    }
}

#[test]
fn a_sleeper_is_woken() {
    let rig = Rig::new();
    let (near, far) = rig.connect();
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in 0..40 {
                // Some arrive while the waiter spins, some as it arms, and some as it sleeps.
                thread::sleep(Duration::from_micros(u64::from(round * round)));
                far.run(Op::send_with_immediate(b"", round));
            }
        });
        for round in 0..40 {
            near.qp.receive(0, Memory::None).unwrap();
            let start = Instant::now();
            assert_eq!(near.cq.wait(PATIENCE).unwrap().immediate, Some(round));
            assert!(start.elapsed() < PATIENCE, "only the time-out woke it");
        }
    });
}

#[test]
fn every_task_is_woken_and_a_dropped_future_loses_nothing() {
    let rig = Rig::new();
    let (near, far) = rig.connect();
    near.qp.receive(5, rig.filled(2, 0)).unwrap();
    let flags = [(); 2].map(|()| Arc::new(Flag::default()));
    for flag in &flags {
        let waker = Waker::from(flag.clone());
        assert!(pin!(near.cq.next()).poll(&mut Context::from_waker(&waker)).is_pending());
        assert!(!flag.0.load(Ordering::SeqCst));
    }
    far.run(Op::send(b"hi"));
    eventually(|| flags.iter().all(|flag| flag.0.load(Ordering::SeqCst)).then_some(()));
    let Poll::Ready(done) = near.cq.poll_next(&mut Context::from_waker(Waker::noop())) else {
        panic!("the completion should be there");
    };
    assert_eq!(&done.memory.into_buffer().unwrap()[..], b"hi");
}

#[test]
fn threads_share_a_queue_pair() {
    const EACH: u8 = 100;
    let rig = Rig::new();
    let (near, _far) = rig.connect();
    let target = rig.far.register(vec![0; 2 * usize::from(EACH)], Access::WRITE).unwrap();
    let work = |first: u8| {
        let ids = (first..first + EACH).map(|n| {
            let place = target.remote().slice(usize::from(n)..);
            near.qp.post(n.into(), Op::write(&[n], place)).unwrap();
            pollster::block_on(near.cq.next()).id
        });
        ids.collect::<Vec<_>>()
    };
    let mut ids = thread::scope(|scope| {
        [0, EACH]
            .map(|first| scope.spawn(move || work(first)))
            .map(|it| it.join().unwrap())
            .concat()
    });
    ids.sort_unstable();
    assert_eq!(ids, Vec::from_iter(0..2 * u64::from(EACH)));
    assert_eq!(contents(&target), Vec::from_iter(0..2 * EACH));
}
