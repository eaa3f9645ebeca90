//! Draws tickets from a remote counter with atomic operations, awaiting each. Any runtime will do.

use std::sync::atomic::Ordering;

use umlx5::{Access, Device, Error, Op, QueuePairOptions};

pub(crate) fn main() -> Result<(), Error> {
    let device = Device::open()?;
    let (domain, cq) = (device.domain()?, device.completion_queue(256)?);
    let qp = domain.queue_pair(&cq, &QueuePairOptions::new())?;
    qp.connect(qp.address())?;
    let counter = domain.register(domain.allocate(8)?, Access::ATOMIC)?;

    pollster::block_on(async {
        let mut ticket = domain.allocate(8)?;
        for expected in 0..3_u64 {
            qp.post(0, Op::fetch_add(ticket, counter.remote(), 1))?;
            ticket = cq.next().await.into_result()?.into_buffer()?;
            assert_eq!(ticket[..], expected.to_ne_bytes());
        }
        println!("{} tickets drawn", counter.word(0).load(Ordering::Acquire));
        Ok(())
    })
}
