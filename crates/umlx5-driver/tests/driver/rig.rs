//! A device on a [`Probe`], memory to register, and a pair of queue pairs to try keys through.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::mm::{self, MapFlags, ProtFlags};
use umlx5_driver::cache::{BucketReport, Profile};
use umlx5_driver::{
    Attributes, Cq, CqRing, Device, DoorbellPage, Error, Mask, Pd, Qp, QpConfig, ReceiveRing,
    Region, Registration, SendRing, Stripe, Umr,
};
use umlx5_hw::cq::{Cqe, CqeKind, Syndrome};
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{AddressPath, QpState};
use umlx5_hw::wqe::{AtomicSegment, DataSegment, Opcode, RemoteSegment, SendFlags};
use umlx5_hw::{Mkey, PAGE_SIZE};
use zerocopy::IntoBytes;

use crate::probe::{Probe, Step};

pub(crate) const PAGE: usize = PAGE_SIZE;
pub(crate) const GIB: usize = 1 << 30;
pub(crate) const READ_WRITE: Rights = Rights::all().difference(Rights::ATOMIC);
/// With this, a table has an entry for every 4 KiB.
pub(crate) const SMALL_PAGES: (&str, u8) = ("log_max_page_size", 12);
pub(crate) const REFUSED: Result<(), Syndrome> = Err(Syndrome::REMOTE_ACCESS);

/// Waits for what another thread is about to bring about.
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never happened");
        std::thread::sleep(Duration::from_micros(100));
    }
}

pub(crate) fn is_umr(step: &Step) -> bool {
    matches!(step, Step::Umr { .. })
}

pub(crate) fn is_command(step: &Step) -> bool {
    matches!(step, Step::Command(_))
}

pub(crate) fn count(steps: &[Step], picks: impl Fn(&Step) -> bool) -> usize {
    steps.iter().filter(|step| picks(step)).count()
}

/// Untouched pages, which cost nothing until they are used.
pub(crate) struct Memory {
    pub(crate) address: usize,
    pub(crate) length: usize,
}

impl Memory {
    pub(crate) fn new(length: usize) -> Self {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), length, access, flags) };
        Self { address: start.unwrap().expose_provenance(), length }
    }

    /// Its first `length` bytes, with every right but the atomic one.
    pub(crate) fn first(&self, length: usize) -> Registration {
        assert!(length <= self.length);
        let address = self.address;
        Registration { address, length, iova: address, rights: READ_WRITE, on_demand: false }
    }

    pub(crate) fn all(&self) -> Registration {
        self.first(self.length)
    }

    fn at(&self, offset: usize) -> *mut u64 {
        assert!(offset + size_of::<u64>() <= self.length);
        std::ptr::with_exposed_provenance_mut(self.address + offset)
    }

    pub(crate) fn word(&self, offset: usize) -> u64 {
        // SAFETY: it is inside the mapping, and no transfer is under way.
        unsafe { self.at(offset).read_unaligned() }
    }

    pub(crate) fn set_word(&self, offset: usize, value: u64) {
        // SAFETY: as for reading.
        unsafe { self.at(offset).write_unaligned(value) }
    }

    /// Leaves the addresses reserved, so that no other test's memory comes to lie there.
    pub(crate) fn make_inaccessible(&self) {
        // SAFETY: Rust holds no reference into it.
        unsafe { mm::mprotect(self.at(0).cast(), self.length, mm::MprotectFlags::empty()) }
            .unwrap();
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: tests make their memory before the regions of it.
        unsafe { mm::munmap(self.at(0).cast(), self.length) }.unwrap();
    }
}

pub(crate) struct Rig {
    pub(crate) pd: Arc<Pd>,
    pub(crate) device: Arc<Device>,
    pub(crate) probe: Arc<Probe>,
}

impl Rig {
    /// With no keys made ahead, every step on the card is the test's own.
    pub(crate) fn new(caps: &[(&str, u8)]) -> Self {
        Self::on(Probe::new(caps, false), Profile::Empty)
    }

    /// One of each way of pinning.
    pub(crate) fn both(caps: &[(&str, u8)]) -> [Self; 2] {
        [false, true].map(|by_handle| Self::on(Probe::new(caps, by_handle), Profile::Empty))
    }

    /// Returns once the cache has filled.
    pub(crate) fn on(probe: Arc<Probe>, profile: Profile) -> Self {
        let device = Device::open(probe.clone(), profile).unwrap();
        eventually(|| device.cache().report().iter().all(|bucket| bucket.cur == 2 * bucket.limit));
        Self { pd: Pd::new(&device).unwrap(), device, probe }
    }

    pub(crate) fn try_register(&self, registration: Registration) -> Result<Region, Error> {
        // SAFETY: tests make their memory before the regions of it, and hold no references into it.
        unsafe { Region::register(&self.pd, registration) }
    }

    pub(crate) fn register(&self, registration: Registration) -> Region {
        self.try_register(registration).unwrap()
    }

    pub(crate) fn register_all(&self, batch: &[Registration]) -> Result<Vec<Region>, Error> {
        // SAFETY: as for one.
        unsafe { Region::register_all(&self.pd, batch) }
    }

    pub(crate) fn bucket(&self, order: u8) -> BucketReport {
        self.device.cache().report().into_iter().find(|bucket| bucket.order == order).unwrap()
    }

    /// The `size`, `cur` and `miss` of a bucket.
    pub(crate) fn counters(&self, order: u8) -> (usize, usize, u64) {
        let BucketReport { size, cur, miss, .. } = self.bucket(order);
        (size, cur, miss)
    }

    pub(crate) fn link(&self) -> Link {
        Link::new(&self.pd)
    }
}

pub(crate) struct End {
    pub(crate) qp: Qp,
    sends: SendRing,
    receives: ReceiveRing,
    completions: CqRing,
    device: Arc<Device>,
}

impl End {
    fn new(pd: &Arc<Pd>) -> Self {
        let (device, listener) = (pd.device().clone(), Arc::new(drop));
        let page = &DoorbellPage::new(&device).unwrap();
        let (cq, completions) = Cq::with_ring(&device, 16, page, listener.clone()).unwrap();
        let config = QpConfig {
            transport: umlx5_driver::Transport::Rc,
            srq: None,
            blocks_own_multicast: false,
            scatter: umlx5_driver::Scatter::default(),
            send_cq: &cq,
            receive_cq: &cq,
            page,
            send_blocks: 16,
            receive_entries: 4,
            receive_stride: 16,
            user_index: 0,
            listener,
        };
        let (qp, sends, receives) = Qp::with_rings(pd, config).unwrap();
        Self { qp, sends, receives, completions, device }
    }

    fn connect(&mut self, peer: umlx5_hw::Qpn) {
        let path = AddressPath::new().with_port(1).with_remote_lid(umlx5_nic::model::lid(0));
        let rights = if self.device.caps().atomic() { Rights::all() } else { READ_WRITE };
        let all = Attributes {
            rights,
            port: 1,
            path,
            mtu: 5,
            remote_qpn: peer,
            reads_sent: 1,
            reads_answered: 1,
            timeout: 14,
            retry_count: 7,
            rnr_retry: 7,
            ..Attributes::default()
        };
        let enter = |state, mask| {
            self.qp.modify(&Attributes { state, mask: mask | Mask::STATE, ..all }).unwrap()
        };
        enter(QpState::RESET, Mask::empty());
        while self.completions.poll().is_some() {}
        self.sends.reset();
        self.receives.reset();
        enter(QpState::INIT, Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS_FLAGS);
        let peer = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
        enter(QpState::READY_TO_RECEIVE, peer | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER);
        let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY;
        enter(QpState::READY_TO_SEND, retries | Mask::SQ_PSN | Mask::MAX_QP_RD_ATOMIC);
    }

    fn complete(&mut self) -> Cqe {
        self.sends.ring_doorbell(self.device.hca());
        let mut found = None;
        eventually(|| {
            (0..8).for_each(|_| _ = self.device.hca().progress());
            found = self.completions.poll();
            found.is_some()
        });
        found.unwrap()
    }
}

/// A peer, and the owner of the keys that it tries. They connect again after each failure.
pub(crate) struct Link {
    peer: End,
    pub(crate) owner: End,
    scratch_region: Region,
    scratch: Memory,
    words: u64,
}

impl Link {
    /// Its own buffer comes from no bucket, so it leaves the cache's counters alone.
    pub(crate) fn new(pd: &Arc<Pd>) -> Self {
        // SAFETY: it is used only on `scratch`.
        let scratch_region = unsafe { Region::dma(pd, Rights::LOCAL_WRITE) }.unwrap();
        let scratch = Memory::new(PAGE);
        let mut link =
            Self { peer: End::new(pd), owner: End::new(pd), scratch_region, scratch, words: 0 };
        link.connect();
        link
    }

    fn connect(&mut self) {
        self.peer.connect(self.owner.qp.number());
        self.owner.connect(self.peer.qp.number());
    }

    fn outcome(&mut self, cqe: Cqe) -> Result<(), Syndrome> {
        if cqe.kind() == CqeKind::REQUEST {
            return Ok(());
        }
        self.connect();
        Err(cqe.syndrome())
    }

    fn word_of_scratch(&self) -> DataSegment {
        let word = DataSegment::new().with_key(self.scratch_region.key()).with_length(8);
        word.with_address(self.scratch.address)
    }

    fn request(
        &mut self,
        opcode: Opcode,
        key: Mkey,
        iova: usize,
        local: DataSegment,
    ) -> Result<(), Syndrome> {
        let remote = RemoteSegment::new().with_key(key).with_address(iova);
        let add_one = AtomicSegment::new().with_swap_or_add(1);
        let operands = if opcode.is_atomic() { add_one.as_bytes() } else { &[] };
        let parts = [remote.as_bytes(), operands, local.as_bytes()];
        self.peer.sends.push_transfer(opcode, SendFlags::SIGNALLED, 0, &parts);
        let cqe = self.peer.complete();
        self.outcome(cqe)
    }

    /// Has the peer write a word that it has not written before.
    pub(crate) fn write(&mut self, key: Mkey, iova: usize) -> Result<(), Syndrome> {
        self.words = self.words.wrapping_add(0x0123_4567_89ab_cdef);
        self.scratch.set_word(0, self.words);
        self.request(Opcode::WRITE, key, iova, self.word_of_scratch())
    }

    /// Checks that a write to `iova` lands at `offset` in `memory`.
    #[track_caller]
    pub(crate) fn assert_reaches(
        &mut self,
        key: Mkey,
        iova: usize,
        memory: &Memory,
        offset: usize,
    ) {
        memory.set_word(offset, 0);
        assert_eq!(self.write(key, iova), Ok(()));
        assert_eq!(memory.word(offset), self.words);
    }

    /// Checks that a region of the start of `memory` covers its first and last word, and no more.
    #[track_caller]
    pub(crate) fn assert_covers(&mut self, region: &Region, memory: &Memory) {
        let (key, Registration { address, iova, length, .. }) =
            (region.key(), *region.registration());
        for offset in [0, length - 8] {
            self.assert_reaches(key, iova + offset, memory, address - memory.address + offset);
        }
        assert_eq!(self.write(key, iova + length - 7), REFUSED);
    }

    pub(crate) fn read(&mut self, key: Mkey, iova: usize) -> Result<u64, Syndrome> {
        self.request(Opcode::READ, key, iova, self.word_of_scratch()).map(|()| self.scratch.word(0))
    }

    pub(crate) fn add_one(&mut self, key: Mkey, iova: usize) -> Result<(), Syndrome> {
        self.request(Opcode::FETCH_ADD, key, iova, self.word_of_scratch())
    }

    /// Has the peer write from `source`, whose key it uses locally.
    pub(crate) fn copy(&mut self, source: Stripe, key: Mkey, iova: usize) -> Result<(), Syndrome> {
        let local = DataSegment::new().with_key(source.key).with_address(source.address);
        self.request(Opcode::WRITE, key, iova, local.with_length(source.length))
    }

    /// Has the peer invalidate `key` with a send. Returns the key that the owner is told of.
    pub(crate) fn invalidate_remotely(&mut self, key: Mkey) -> Result<Mkey, Syndrome> {
        self.owner.receives.post(&[self.word_of_scratch()]);
        self.peer.sends.push_transfer(Opcode::SEND_INVALIDATE, SendFlags::SIGNALLED, key.0, &[]);
        let sent = self.peer.complete();
        self.outcome(sent)?;
        let received = self.owner.complete();
        assert_eq!(received.kind(), CqeKind::SEND_INVALIDATE);
        Ok(Mkey(received.immediate()))
    }

    /// Posts a UMR on the owner's queue pair, and waits for it.
    pub(crate) fn post(&mut self, umr: Umr<'_>) -> Result<(), Syndrome> {
        self.owner.sends.push_umr(&umr, SendFlags::SIGNALLED, 64);
        let cqe = self.owner.complete();
        self.outcome(cqe)
    }
}
