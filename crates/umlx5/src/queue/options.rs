//! The shape and the settings of a queue pair.

use std::time::Duration;

use umlx5_driver::{self as driver, Attributes, Mask};
use umlx5_hw::Qpn;
use umlx5_hw::caps::HcaCaps;
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{AddressPath, QpState, RNR_RETRY_FOREVER};
use umlx5_hw::wqe::{self, AddressVector, INLINE_HEADER, MAX_SEGMENTS, SEGMENT};

use crate::error::{at_most, require};
use crate::{Address, CompletionQueue, Error, Result, SharedReceiveQueue};

pub(crate) const PORT: u8 = 1;
pub(super) const HOP_LIMIT: u8 = 64;
pub(super) const MAX_PIECES: usize = 32;
/// Queue pair numbers and sequence numbers have 24 bits.
pub(super) const MAX_NUMBER: u32 = 0xff_ffff;
/// Every slot has room for a UMR with this much table inside, which is 16 pages.
pub(super) const INLINE_TABLE: usize = 128;
const UMR_SEGMENTS: usize = 8 + INLINE_TABLE / SEGMENT;
pub(super) const NO_RECEIVES: &str = "the sending end of XRC takes no receives";
/// Asks a peer that finds no receive to wait 0.12 ms.
const RNR_TIMER: u8 = 7;

/// What a queue pair carries, and to whom.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Reliable connected (RC): every kind of request, to one peer.
    #[default]
    Reliable,
    /// Unreliable connected (UC): sends and writes, to one peer. A request completes whether or not it
    /// arrives, and one that the peer cannot take is dropped.
    Unreliable,
    /// Unreliable datagram (UD): sends of up to the [MTU](QueuePairOptions::mtu), each
    /// [to](crate::Op::to) any peer or group. It needs no connecting.
    Datagram {
        /// Its Q_Key. Datagrams with another are dropped.
        key: u32,
    },
    /// The sending end of an extended reliable connection (XRC). It connects to an
    /// [`XrcTarget`](crate::XrcTarget), and each request goes [via](crate::Op::via) a shared receive
    /// queue there. It receives nothing.
    Xrc,
}

impl Transport {
    pub(super) fn to_driver(self) -> driver::Transport {
        match self {
            Self::Reliable => driver::Transport::Rc,
            Self::Unreliable => driver::Transport::Uc,
            Self::Datagram { .. } => driver::Transport::Ud,
            Self::Xrc => driver::Transport::XrcInitiator,
        }
    }

    /// The most segments that come before inline data. An atomic operation has one more.
    fn header_segments(self) -> usize {
        match self {
            Self::Reliable | Self::Unreliable => 2,
            Self::Xrc => 3,
            Self::Datagram { .. } => 1 + size_of::<AddressVector>() / SEGMENT,
        }
    }
}

/// Checks the length of a scatter list, in a WQE that also needs `hidden` segments.
pub(super) fn check_receive_pieces(pieces: usize, hidden: usize, caps: &HcaCaps) -> Result<()> {
    require(pieces != 0, || Error::Invalid("a request needs at least one piece"))?;
    let room = (usize::from(caps.max_wqe_sz_rq()) / SEGMENT).saturating_sub(hidden);
    at_most("the number of pieces", pieces, MAX_PIECES.min(room))
}

/// How to make a [`QueuePair`](crate::QueuePair).
#[derive(Clone, Debug)]
#[must_use]
pub struct QueuePairOptions {
    pub(super) transport: Transport,
    pub(super) sends: usize,
    pub(super) receives: usize,
    pub(super) pieces: usize,
    pub(super) inline: usize,
    pub(super) pool_keys: usize,
    pub(super) pool_pages: usize,
    pub(super) receive_cq: Option<CompletionQueue>,
    pub(super) shared: Option<SharedReceiveQueue>,
    pub(super) mtu: Option<usize>,
    timeout: Duration,
    retries: u8,
    receiver_retries: Option<u8>,
}

impl Default for QueuePairOptions {
    fn default() -> Self {
        Self {
            transport: Transport::Reliable,
            sends: 128,
            receives: 128,
            pieces: 4,
            inline: 220,
            pool_keys: 0,
            pool_pages: 0,
            receive_cq: None,
            shared: None,
            mtu: None,
            timeout: Duration::from_millis(67),
            retries: 7,
            receiver_retries: None,
        }
    }
}

impl QueuePairOptions {
    /// The defaults, which each method states.
    pub fn new() -> Self {
        Self::default()
    }

    /// What it carries: [`Transport::Reliable`].
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// How many requests other than receives can be outstanding: 128, and never fewer than 2.
    pub fn sends(self, sends: usize) -> Self {
        Self { sends: sends.max(2), ..self }
    }

    /// How many receives can be: 128.
    pub fn receives(self, receives: usize) -> Self {
        Self { receives, ..self }
    }

    /// How long a scatter or gather list can be: 4, and at most 32, or 31 for datagrams.
    pub fn pieces(self, pieces: usize) -> Self {
        Self { pieces, ..self }
    }

    /// How many bytes can be sent [inline](crate::Data::Inline): 220, and at most 972, or a little less
    /// for datagrams and XRC.
    pub fn inline(self, inline: usize) -> Self {
        Self { inline, ..self }
    }

    /// Gives it a pool for [`QueuePair::map`](crate::QueuePair::map), of `keys` that each map up to
    /// `pages` of 4 KiB. The send queue grows by two requests a key, to map and to invalidate it.
    pub fn fast_pool(self, keys: usize, pages: usize) -> Self {
        Self { pool_keys: keys, pool_pages: pages, ..self }
    }

    /// Has receives complete on a queue of their own.
    pub fn receive_completions(self, cq: &CompletionQueue) -> Self {
        Self { receive_cq: Some(cq.clone()), ..self }
    }

    /// Has it take its receives from `queue`, and complete them where that does.
    pub fn shared_receives(self, queue: &SharedReceiveQueue) -> Self {
        Self { shared: Some(queue.clone()), ..self }
    }

    /// The bytes in a packet, which must be the peer's too: a power of two from 256 to the
    /// [port's](crate::Port::mtu), which is the default.
    pub fn mtu(self, mtu: usize) -> Self {
        Self { mtu: Some(mtu), ..self }
    }

    /// How long to wait for an answer, rounded up to 4.096 µs times a power of two, and how often to
    /// try again: 67 ms, and 7 times, which is the most.
    pub fn timeout(self, timeout: Duration, retries: u8) -> Self {
        Self { timeout, retries, ..self }
    }

    /// How often to try again, up to 6 times, while the peer has no receive posted. By default a send
    /// waits for ever.
    pub fn receiver_retries(self, retries: u8) -> Self {
        Self { receiver_retries: Some(retries), ..self }
    }

    pub(super) fn check(&self, caps: &HcaCaps) -> Result<()> {
        let (segments, ring) = (
            MAX_SEGMENTS.min(usize::from(caps.max_wqe_sz_sq()) / SEGMENT),
            1 << caps.log_max_qp_sz(),
        );
        check_receive_pieces(self.pieces, self.is_datagram().into(), caps)?;
        let room = (segments - self.transport.header_segments()) * SEGMENT - INLINE_HEADER;
        at_most("the inline size", self.inline, room)?;
        let what = "the number of sends, with two for each key of the pool,";
        at_most(what, self.send_slots(), ring / self.blocks_per_slot())?;
        at_most("the number of receives", self.receives, ring)?;
        at_most("the number of retries", self.retries.into(), 7)?;
        at_most("the number of receiver retries", self.receiver_retries.unwrap_or(0).into(), 6)?;
        require(self.pool_keys == 0 || self.pool_pages != 0, || {
            Error::Invalid("a pool's keys need pages")
        })?;
        if self.pool_keys != 0 {
            self.check_changes_keys()?;
        }
        self.shared.iter().try_for_each(|queue| self.check_shared(queue))?;
        self.mtu_code().and(self.timeout_code()).map(drop)
    }

    fn check_shared(&self, queue: &SharedReceiveQueue) -> Result<()> {
        let queue = &queue.0;
        require(self.transport != Transport::Xrc, || Error::Invalid(NO_RECEIVES))?;
        require(queue.is_for_datagrams == self.is_datagram(), || {
            Error::Invalid("a shared receive queue serves datagrams or connections, as it was made")
        })?;
        require(self.receive_cq.iter().all(|cq| cq.is(&queue.intake.cq)), || {
            Error::Invalid("shared receives complete on their own queue's completion queue")
        })
    }

    pub(super) fn check_changes_keys(&self) -> Result<()> {
        require(self.transport == Transport::Reliable, || {
            Error::Invalid("only a reliable connected queue pair maps memory and binds windows")
        })
    }

    pub(super) fn is_datagram(&self) -> bool {
        matches!(self.transport, Transport::Datagram { .. })
    }

    pub(super) fn send_slots(&self) -> usize {
        self.sends.saturating_add(self.pool_keys.saturating_mul(2))
    }

    pub(super) fn blocks_per_slot(&self) -> usize {
        let data = (INLINE_HEADER + self.inline).div_ceil(SEGMENT).max(1 + self.pieces);
        wqe::blocks((self.transport.header_segments() + data).max(UMR_SEGMENTS)).into()
    }

    pub(super) fn mtu_code(&self) -> Result<u8> {
        let mtu = self.mtu.unwrap_or(umlx5_hw::qp::MTU);
        let code = (1..=5).find(|code| 128 << code == mtu);
        code.ok_or(Error::Invalid("the MTU must be 256, 512, 1024, 2048 or 4096"))
    }

    fn timeout_code(&self) -> Result<u8> {
        let code = (1..32).find(|code| Duration::from_nanos(4096 << code) >= self.timeout);
        code.ok_or(Error::Invalid("the time-out must be at most 8796 seconds"))
    }

    /// The change that lets a new queue pair take receives. Its keys alone decide what a peer may do.
    pub(super) fn opening(&self, transport: driver::Transport, caps: &HcaCaps) -> Attributes {
        let mut rights = Rights::REMOTE_READ | Rights::REMOTE_WRITE;
        rights.set(Rights::ATOMIC, caps.atomic());
        let qkey = if let Transport::Datagram { key } = self.transport { key } else { 0 };
        let values = Attributes { rights, qkey, port: PORT, ..Attributes::default() };
        change(transport, [QpState::RESET, QpState::INIT], values)
    }

    /// The two changes that connect it.
    pub(super) fn connecting(
        &self,
        own: Address,
        peer: Address,
        caps: &HcaCaps,
    ) -> Result<[Attributes; 2]> {
        require(!self.is_datagram(), || Error::Invalid("a datagram queue pair has no one peer"))?;
        self.connecting_as(self.transport.to_driver(), own, peer, caps)
    }

    pub(super) fn connecting_as(
        &self,
        transport: driver::Transport,
        own: Address,
        peer: Address,
        caps: &HcaCaps,
    ) -> Result<[Attributes; 2]> {
        peer.check()?;
        let path = AddressPath::new().with_port(PORT).with_remote_lid(peer.lid);
        let path = path.with_global(peer.is_global()).with_remote_gid(peer.gid);
        let values = Attributes {
            path: path.with_hop_limit(HOP_LIMIT),
            mtu: self.mtu_code()?,
            remote_qpn: Qpn(peer.queue_pair),
            receive_psn: peer.sequence,
            send_psn: own.sequence,
            reads_answered: 1 << caps.log_max_ra_res_qp(),
            reads_sent: 1 << caps.log_max_ra_req_qp(),
            min_rnr_timer: RNR_TIMER,
            timeout: self.timeout_code()?,
            retry_count: self.retries,
            rnr_retry: self.receiver_retries.unwrap_or(RNR_RETRY_FOREVER),
            ..Attributes::default()
        };
        let (receiving, sending) = (QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND);
        Ok([[QpState::INIT, receiving], [receiving, sending]]
            .map(|states| change(transport, states, values)))
    }
}

/// The change between two states, with those of `values` that it requires.
fn change(
    transport: driver::Transport,
    [from, to]: [QpState; 2],
    values: Attributes,
) -> Attributes {
    Attributes { mask: Mask::STATE | transport.rules(from, to).0, state: to, ..values }
}
