//! A share of queue pair 1, as a place to send and take datagrams.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use umlx5_driver::{
    Attributes, Cq, CqRing, Device, DoorbellPage, Error, Mask, Pd, Qp, QpConfig, ReceiveRing,
    Region, Registration, SendRing, Transport,
};
use umlx5_hw::cq::{Cqe, CqeKind};
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::QpState;
use umlx5_hw::wqe::{AddressVector, DataSegment, Grh, INLINE_HEADER, Opcode, SEGMENT, SendFlags};
use umlx5_hw::{Dma, Qpn};
use umlx5_wire::PathRecord;
use umlx5_wire::cm::Datagram;
use umlx5_wire::mad::{self, GENERAL_QKEY};
use umlx5_wire::roce;
use zerocopy::IntoBytes;

use crate::terms::PORT;

/// As in Linux.
const RECEIVES: usize = 512;
const SENDS: usize = 64;
/// A send carries its datagram inline, which takes six.
const BLOCKS_PER_SEND: usize = 8;
const BUFFER: usize = size_of::<Grh>() + mad::SIZE;

/// The receive buffers. Rust reaches them only through [`Dma`].
struct Buffers {
    region: Option<Region>,
    memory: Vec<UnsafeCell<u8>>,
}

impl Buffers {
    fn new(pd: &Arc<Pd>) -> Result<Self, Error> {
        let memory: Vec<_> = (0..RECEIVES * BUFFER).map(|_| UnsafeCell::new(0)).collect();
        let (address, length) = (memory.as_ptr().expose_provenance(), memory.len());
        let rights = Rights::LOCAL_WRITE;
        let registration =
            Registration { address, length, iova: address, rights, on_demand: false };
        // SAFETY: the memory is freed only once the region has been deregistered.
        Ok(Self { region: Some(unsafe { Region::register(pd, registration) }?), memory })
    }

    fn get(&self, index: usize) -> Dma {
        // SAFETY: callers drop the view at once, and no reference to the bytes is ever made.
        let whole = unsafe { Dma::new(self.memory.as_ptr().addr(), self.memory.len()) };
        whole.part(index % RECEIVES * BUFFER, BUFFER)
    }

    fn segment(&self, index: usize) -> DataSegment {
        let key = self.region.as_ref().map(Region::key).unwrap_or_default();
        DataSegment::new().with_key(key).with_address(self.get(index).address()).with_length(BUFFER)
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        if self.region.take().is_some_and(|region| region.deregister().is_err()) {
            std::mem::forget(std::mem::take(&mut self.memory));
        }
    }
}

/// One open device's share of queue pair 1.
pub struct Mailbox {
    qp: Qp,
    sends: SendRing,
    receives: ReceiveRing,
    completions: CqRing,
    buffers: Buffers,
    /// Those that wait for room in the ring.
    queued: VecDeque<(PathRecord, Box<Datagram>)>,
    in_flight: usize,
    /// The way from the port to itself, from which a way back is made.
    home: PathRecord,
    cq: Arc<Cq>,
    /// Who is woken by a completion.
    pub(super) reader: Arc<OnceLock<Thread>>,
    pub(super) device: Arc<Device>,
}

impl Mailbox {
    /// Makes the queue pair, ready to send and receive.
    pub fn open(device: &Arc<Device>) -> Result<Self, Error> {
        let (pd, page, port) =
            (Pd::new(device)?, DoorbellPage::new(device)?, device.query_port(PORT)?);
        let reader = Arc::<OnceLock<Thread>>::default();
        let woken = reader.clone();
        let listener = Arc::new(move |_| woken.get().into_iter().for_each(Thread::unpark));
        let (cq, completions) = Cq::with_ring(device, RECEIVES + SENDS, &page, listener)?;
        let config = QpConfig {
            transport: Transport::Management,
            send_blocks: SENDS * BLOCKS_PER_SEND,
            receive_entries: RECEIVES,
            receive_stride: SEGMENT,
            ..QpConfig::new(&cq, &page, Arc::new(drop))
        };
        let buffers = Buffers::new(&pd)?;
        let (qp, sends, mut receives) = Qp::with_rings(&pd, config)?;
        let values = Attributes { port: PORT, qkey: GENERAL_QKEY, ..Attributes::default() };
        let enter =
            |state, mask| qp.modify(&Attributes { mask: Mask::STATE | mask, state, ..values });
        enter(QpState::INIT, Mask::PKEY_INDEX | Mask::PORT | Mask::QKEY)?;
        (0..RECEIVES).for_each(|index| receives.post(&[buffers.segment(index)]));
        enter(QpState::READY_TO_RECEIVE, Mask::empty())?;
        enter(QpState::READY_TO_SEND, Mask::SQ_PSN)?;
        let home = PathRecord::new().with_local_lid(port.lid()).with_local_gid(port.gid());
        Ok(Self {
            qp,
            sends,
            receives,
            completions,
            buffers,
            queued: VecDeque::new(),
            in_flight: 0,
            home: home.with_mtu(port.mtu()).with_pkey(u16::MAX).with_reversible(true),
            cq,
            reader,
            device: device.clone(),
        })
    }

    /// The number under which the card knows this share.
    pub fn number(&self) -> Qpn {
        self.qp.number()
    }

    pub(super) fn send(&mut self, path: PathRecord, datagram: Box<Datagram>) {
        self.queued.push_back((path, datagram));
    }

    /// Whether all that was sent has left.
    pub(super) fn is_idle(&self) -> bool {
        self.in_flight == 0 && self.queued.is_empty()
    }

    /// Hands the card as many sends as it has room for, and returns whether there were any.
    pub(super) fn flush(&mut self) -> bool {
        let count = self.queued.len().min(SENDS - self.in_flight);
        for (path, datagram) in self.queued.drain(..count) {
            let address = AddressVector::new()
                .with_extended(true)
                .with_qpn(Qpn::MANAGEMENT)
                .with_qkey(GENERAL_QKEY)
                .with_remote_lid(path.remote_lid())
                .with_service_level(path.service_level())
                .with_global(path.hop_limit() != 0)
                .with_remote_gid(path.remote_gid())
                .with_hop_limit(path.hop_limit())
                .with_traffic_class(path.traffic_class())
                .with_flow_label(path.flow_label());
            let inline = DataSegment::new().with_inline(true).with_length(mad::SIZE);
            let parts =
                [address.as_bytes(), &inline.as_bytes()[..INLINE_HEADER], &datagram.to_bytes()];
            self.sends.push_transfer(Opcode::SEND, SendFlags::SIGNALLED, 0, &parts);
        }
        self.in_flight += count;
        if count != 0 {
            self.sends.ring_doorbell(self.device.hca());
        }
        count != 0
    }

    /// Takes the next well-formed datagram, with the way back to its sender.
    pub(super) fn receive(&mut self) -> Option<(PathRecord, Datagram)> {
        loop {
            let cqe = self.completions.poll()?;
            match cqe.kind() {
                CqeKind::REQUEST => self.in_flight -= 1,
                CqeKind::REQUEST_ERROR => self.resume(),
                kind => {
                    let index = cqe.wqe_counter().into();
                    let whole = kind == CqeKind::SEND && cqe.length() == BUFFER;
                    let read = whole.then(|| self.read(&cqe, index)).flatten();
                    // A queue pair that flushes would hand the buffer back for ever.
                    if kind != CqeKind::RECEIVE_ERROR {
                        self.receives.post(&[self.buffers.segment(index)]);
                    }
                    if read.is_some() {
                        return read;
                    }
                }
            }
        }
    }

    /// A failed send stops those after it. They count as lost, which the protocol makes up for.
    fn resume(&mut self) {
        self.in_flight -= 1;
        if self.in_flight == 0 {
            let (mask, state) = (Mask::STATE, QpState::READY_TO_SEND);
            let change = Attributes { mask, state, ..Attributes::default() };
            let _ = self.qp.query().and_then(|_| self.qp.modify(&change));
        }
    }

    fn read(&self, cqe: &Cqe, index: usize) -> Option<(PathRecord, Datagram)> {
        let buffer = self.buffers.get(index);
        let mut back =
            self.home.with_remote_lid(cqe.source_lid()).with_service_level(cqe.service_level());
        if cqe.global() {
            let grh: Grh = buffer.read(0);
            back = back.with_remote_gid(roce::gids_of(&grh)[0]).with_hop_limit(u8::MAX);
            if grh.version() == 6 {
                back =
                    back.with_traffic_class(grh.traffic_class()).with_flow_label(grh.flow_label());
            }
        }
        Some((back, Datagram::parse(&buffer.read::<[u8; mad::SIZE]>(size_of::<Grh>())).ok()?))
    }

    /// Has the next completion wake the reader.
    pub(super) fn arm(&self) {
        self.device.hca().arm(self.cq.number(), false);
    }
}
