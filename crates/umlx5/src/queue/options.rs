//! The shape and the settings of a queue pair.

use std::time::Duration;

use umlx5_driver::{Attributes, Mask};
use umlx5_hw::Qpn;
use umlx5_hw::caps::HcaCaps;
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{AddressPath, QpState, RNR_RETRY_FOREVER};
use umlx5_hw::wqe::{self, INLINE_HEADER, MAX_SEGMENTS, SEGMENT};

use crate::error::{at_most, require};
use crate::{Address, CompletionQueue, Error, Result};

pub(super) const PORT: u8 = 1;
pub(super) const MAX_PIECES: usize = 32;
/// Queue pair numbers and sequence numbers have 24 bits.
pub(super) const MAX_NUMBER: u32 = 0xff_ffff;
/// The most that a control, a remote and an atomic segment come to.
const HEADER_SEGMENTS: usize = 3;
/// Every slot has room for a UMR with this much table inside, which is 16 pages.
pub(super) const INLINE_TABLE: usize = 128;
const UMR_SEGMENTS: usize = 8 + INLINE_TABLE / SEGMENT;
/// Asks a peer that finds no receive to wait 0.12 ms.
const RNR_TIMER: u8 = 7;

/// How to make a [`QueuePair`](crate::QueuePair).
#[derive(Clone, Debug)]
#[must_use]
pub struct QueuePairOptions {
    pub(super) sends: usize,
    pub(super) receives: usize,
    pub(super) pieces: usize,
    pub(super) inline: usize,
    pub(super) pool_keys: usize,
    pub(super) pool_pages: usize,
    pub(super) receive_cq: Option<CompletionQueue>,
    mtu: usize,
    timeout: Duration,
    retries: u8,
    receiver_retries: Option<u8>,
}

impl Default for QueuePairOptions {
    fn default() -> Self {
        Self {
            sends: 128,
            receives: 128,
            pieces: 4,
            inline: 220,
            pool_keys: 0,
            pool_pages: 0,
            receive_cq: None,
            mtu: 4096,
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

    /// How many requests other than receives can be outstanding: 128, and never fewer than 2.
    pub fn sends(self, sends: usize) -> Self {
        Self { sends: sends.max(2), ..self }
    }

    /// How many receives can be: 128.
    pub fn receives(self, receives: usize) -> Self {
        Self { receives, ..self }
    }

    /// How long a scatter or gather list can be: 4, and at most 32.
    pub fn pieces(self, pieces: usize) -> Self {
        Self { pieces, ..self }
    }

    /// How many bytes can be sent [inline](crate::Data::Inline): 220, and at most 972.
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

    /// The bytes in a packet, which must be the peer's too: 4096, or a power of two from 256.
    pub fn mtu(self, mtu: usize) -> Self {
        Self { mtu, ..self }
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
        let pieces = MAX_PIECES.min(usize::from(caps.max_wqe_sz_rq()) / SEGMENT);
        require(self.pieces != 0, || Error::Invalid("a request needs at least one piece"))?;
        at_most("the number of pieces", self.pieces, pieces)?;
        at_most("the inline size", self.inline, (segments - 2) * SEGMENT - INLINE_HEADER)?;
        let what = "the number of sends, with two for each key of the pool,";
        at_most(what, self.send_slots(), ring / self.blocks_per_slot())?;
        at_most("the number of receives", self.receives, ring)?;
        at_most("the number of retries", self.retries.into(), 7)?;
        at_most("the number of receiver retries", self.receiver_retries.unwrap_or(0).into(), 6)?;
        require(self.pool_keys == 0 || self.pool_pages != 0, || {
            Error::Invalid("a pool's keys need pages")
        })?;
        self.mtu_code().and(self.timeout_code()).map(drop)
    }

    pub(super) fn send_slots(&self) -> usize {
        self.sends.saturating_add(self.pool_keys.saturating_mul(2))
    }

    pub(super) fn blocks_per_slot(&self) -> usize {
        let inline = 2 + (INLINE_HEADER + self.inline).div_ceil(SEGMENT);
        wqe::blocks(inline.max(HEADER_SEGMENTS + self.pieces).max(UMR_SEGMENTS)).into()
    }

    fn mtu_code(&self) -> Result<u8> {
        let code = (1..=5).find(|code| 128 << code == self.mtu);
        code.ok_or(Error::Invalid("the MTU must be 256, 512, 1024, 2048 or 4096"))
    }

    fn timeout_code(&self) -> Result<u8> {
        let code = (1..32).find(|code| Duration::from_nanos(4096 << code) >= self.timeout);
        code.ok_or(Error::Invalid("the time-out must be at most 8796 seconds"))
    }

    /// The change that lets a new queue pair take receives. Its keys alone decide what a peer may do.
    pub(super) fn opening(caps: &HcaCaps) -> Attributes {
        let mut rights = Rights::REMOTE_READ | Rights::REMOTE_WRITE;
        rights.set(Rights::ATOMIC, caps.atomic());
        let mask = Mask::STATE | Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS_FLAGS;
        Attributes { mask, state: QpState::INIT, rights, port: PORT, ..Attributes::default() }
    }

    /// The two changes that connect it.
    pub(super) fn connecting(
        &self,
        own: Address,
        peer: Address,
        caps: &HcaCaps,
    ) -> Result<[Attributes; 2]> {
        let largest = MAX_NUMBER as usize;
        at_most("the peer's queue pair number", peer.queue_pair as usize, largest)?;
        at_most("the peer's sequence number", peer.sequence as usize, largest)?;
        let path = AddressPath::new().with_port(PORT).with_remote_lid(peer.lid);
        let values = Attributes {
            path: path.with_global(peer.lid == 0).with_remote_gid(peer.gid).with_hop_limit(64),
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
        let route = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN;
        let receiving = route | Mask::RQ_PSN | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
        let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY;
        let sending = retries | Mask::SQ_PSN | Mask::MAX_QP_RD_ATOMIC;
        Ok([(receiving, QpState::READY_TO_RECEIVE), (sending, QpState::READY_TO_SEND)]
            .map(|(mask, state)| Attributes { mask: mask | Mask::STATE, state, ..values }))
    }
}
