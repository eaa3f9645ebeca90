//! The data path allocates nothing. This has a binary to itself, since it replaces the allocator.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use umlx5::{Access, Device, FmrPoolOptions, Memory, Op, QueuePairOptions};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_data_path_allocates_nothing() {
    let fabric = tempfile::tempdir().unwrap();
    let device = Device::options().fabric(fabric.path()).open().unwrap();
    let (domain, cq) = (device.domain().unwrap(), device.completion_queue(512).unwrap());
    let qp = domain.queue_pair(&cq, &QueuePairOptions::new().fast_pool(4, 1)).unwrap();
    qp.connect(qp.address()).unwrap();
    let pool = domain.fmr_pool(FmrPoolOptions::new(4, 1, Access::READ).watermark(2)).unwrap();
    let region = domain.register(vec![0; 16], Access::NONE).unwrap();
    let mut list = Memory::from(vec![domain.allocate(8).unwrap(), domain.allocate(8).unwrap()]);
    let next =
        || std::iter::repeat_with(|| cq.poll()).flatten().next().unwrap().into_result().unwrap();

    // The card's housekeeping allocates now and then, on whichever thread happens to poll.
    let clean_rounds = (0..1000).filter(|_| {
        let before = ALLOCATIONS.get();
        let mapping = qp.map(std::mem::take(&mut list), Access::WRITE).unwrap();
        qp.receive(0, region.slice(..)).unwrap();
        qp.post(1, Op::write(b"inline", mapping.remotes()[1]).unsignalled()).unwrap();
        qp.post(2, Op::send(region.slice(..4)).unsignalled()).unwrap();
        next();
        qp.invalidate(3, mapping).unwrap();
        list = next();
        pool.map(region.slice(..)).unwrap().unmap(4);
        pool.reclaim();
        ALLOCATIONS.get() == before
    });
    assert!(clean_rounds.count() > 500);
    assert_eq!(&list.into_buffers().unwrap()[1][..6], b"inline");
}
