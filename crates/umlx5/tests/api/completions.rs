//! Resizing, moderating and timing completion queues.

use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use umlx5::*;

use crate::rig::{End, PATIENCE, Rig, blank, real_card};

#[test]
fn resizing_under_traffic_loses_nothing() {
    const MESSAGES: u64 = 3000;
    let rig = Rig::new();
    let (near, far) = rig.connect_with(&QueuePairOptions::new().sends(2).receives(14));
    refused!(near.cq.resize(15), Error::Limit { value: 16, limit: 15, .. });
    refused!(near.cq.resize(usize::MAX), Error::Limit { .. });
    (0..14).for_each(|id| near.qp.receive(id, blank(8)).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| (0..MESSAGES).for_each(|n| drop(far.run(Op::send(&n.to_ne_bytes())))));
        for (number, entries) in (0..MESSAGES).zip([16, 1024, 40].into_iter().cycle()) {
            near.cq.resize(entries).unwrap();
            assert!((entries..=2 * entries).contains(&near.cq.entries()));
            assert_eq!(near.received(), number.to_ne_bytes());
            near.qp.receive(0, blank(8)).unwrap();
        }
    });
    refused!(rig.near.queue_pair(&near.cq, &QueuePairOptions::new()), Error::Limit { .. });
    near.cq.resize(512).unwrap();
    rig.near.queue_pair(&near.cq, &QueuePairOptions::new()).unwrap();
}

/// Notes when it is woken, and then panics.
struct Alarm(std::sync::mpsc::Sender<Instant>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.send(Instant::now()).unwrap();
        std::panic::resume_unwind(Box::new("the waker has a bug"));
    }
}

#[test]
fn moderation_delays_the_waking_and_a_wakers_panic_harms_nobody() {
    let (rig, period) = (Rig::new(), Duration::from_millis(4));
    let ((near, far), (alarm, woken)) = (rig.connect(), std::sync::mpsc::channel());
    refused!(near.cq.moderate(2, Duration::MAX), Error::Limit { limit: 4095, .. });
    near.cq.moderate(100, period).unwrap();
    let waker = Waker::from(Arc::new(Alarm(alarm)));
    for _ in 0..2 {
        near.qp.receive(0, blank(1)).unwrap();
        assert!(near.cq.poll_next(&mut Context::from_waker(&waker)).is_pending());
        let start = Instant::now();
        far.run(Op::send(b"x"));
        assert!(woken.recv_timeout(PATIENCE).unwrap() - start >= period);
        assert_eq!(near.received(), b"x");
    }
}

#[test]
fn timestamps_follow_the_clock() {
    let (rig, pause) = (Rig::new(), Duration::from_millis(2));
    let cq = rig.near.device().timed_completion_queue(256).unwrap();
    let end = End { qp: rig.near.queue_pair(&cq, &QueuePairOptions::new()).unwrap(), cq };
    end.qp.connect(end.qp.address()).unwrap();
    let (start, before) = (Instant::now(), rig.near.device().clock());
    let [first, second] = [(); 2].map(|()| {
        thread::sleep(pause);
        end.cq.resize(256).unwrap();
        end.qp.post(0, Op::write(b"", Remote::default())).unwrap();
        end.next().timestamp().unwrap()
    });
    assert!((pause..start.elapsed()).contains(&(second - first)));
    if real_card().is_none() {
        assert!(before.unwrap() < first && second <= rig.near.device().clock().unwrap());
    }

    let (near, _far) = rig.connect();
    near.qp.post(0, Op::write(b"", Remote::default())).unwrap();
    assert_eq!(near.next().timestamp(), None);
}
