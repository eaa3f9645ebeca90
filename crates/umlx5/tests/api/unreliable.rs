//! Unreliable connections, and pausing and resuming sends.

use umlx5::*;

use crate::rig::{End, PATIENCE, Rig, blank, contents, pattern, real_card};

fn connect(rig: &Rig) -> (End, End) {
    let options = QueuePairOptions::new().transport(Transport::Unreliable);
    let (near, far) = (End::new(&rig.near, &options), End::new(&rig.far, &options));
    near.qp.connect(far.qp.address()).unwrap();
    far.qp.connect(near.qp.address()).unwrap();
    (near, far)
}

#[test]
fn sends_and_writes_arrive_and_a_forbidden_write_is_dropped() {
    let rig = Rig::new();
    let (near, far) = connect(&rig);
    let [open, closed] =
        [Access::WRITE, Access::READ].map(|it| rig.far.register(blank(90_000), it));
    let (open, closed) = (open.unwrap(), closed.unwrap());
    far.qp.receive(0, blank(70_000)).unwrap();
    near.run(Op::write(b"no", closed.remote()));
    near.run(Op::write(rig.filled(90_000, 1), open.remote()));
    near.run(Op::send(rig.filled(70_000, 2)));
    assert!(far.received() == pattern(70_000, 2) && contents(&open) == pattern(90_000, 1));
    assert_eq!(contents(&closed.slice(..2)), [0; 2]);

    rejected!(near.qp.post(0, Op::read(blank(1), closed.remote())), Error::Invalid(_));
    rejected!(near.qp.post(0, Op::send_with_invalidate(b"", 1)), Error::Invalid(_));
    let window = rig.far.window(WindowKind::Type1).unwrap();
    rejected!(far.qp.bind(0, window, open.slice(..), Access::READ), Error::Invalid(_));
}

#[test]
fn failed_sends_resume_while_receives_go_on() {
    let rig = Rig::new();
    let ((near, far), (binder, _)) = (connect(&rig), rig.connect());
    // A window of type 2 serves only the queue pair that bound it.
    let region = rig.near.register(blank(8), Access::NONE).unwrap();
    let window = rig.near.window(WindowKind::Type2).unwrap();
    binder.qp.bind(0, window, region.slice(..), Access::READ).unwrap();
    near.qp.post(0, Op::send(binder.done())).unwrap();
    assert_eq!(near.next().status.unwrap_err().status, Status::LocalProtection);
    assert_eq!(near.qp.state().unwrap(), State::SendsFailed);

    near.qp.receive(0, blank(8)).unwrap();
    far.run(Op::send(b"still"));
    assert_eq!(near.received(), b"still");
    near.qp.post(0, Op::send(b"lost")).unwrap();
    // A real card would send what it has not flushed yet.
    let flushed = real_card().map(|_| near.next());
    near.qp.resume().unwrap();
    let flushed = flushed.unwrap_or_else(|| near.next());
    assert!(flushed.status.unwrap_err().cause.is_some() && near.qp.failure().is_none());
    far.qp.receive(0, blank(8)).unwrap();
    near.run(Op::send(b"again"));
    assert_eq!(far.received(), b"again");
}

#[test]
fn a_drained_queue_pair_holds_its_sends_until_it_resumes() {
    let rig = Rig::new();
    let ((near, far), events) = (rig.connect(), rig.near.device().events());
    refused!(near.qp.resume(), Error::Invalid(_));
    near.qp.drain().unwrap();
    let event = events.wait(PATIENCE).unwrap();
    assert!(matches!(event, Event::Drained { queue_pair } if queue_pair == near.qp.number()));
    assert_eq!(near.qp.state().unwrap(), State::Drained);
    refused!(near.qp.drain(), Error::Invalid(_));

    far.qp.receive(0, blank(8)).unwrap();
    near.qp.receive(0, blank(8)).unwrap();
    near.qp.post(1, Op::send(b"held")).unwrap();
    far.run(Op::send(b"past"));
    assert_eq!(near.received(), b"past");
    assert!(near.cq.poll().is_none() && far.cq.poll().is_none());
    near.qp.resume().unwrap();
    assert_eq!((far.received(), near.next().id), (b"held".into(), 1));
    near.qp.disconnect().unwrap();
    assert_eq!(near.qp.state().unwrap(), State::Stopped);
}
