//! What a change of a queue pair's state must and may say (InfiniBand specification, 11.2.5.2).

use umlx5_hw::Qpn;
use umlx5_hw::caps::HcaCaps;
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{AddressPath, QpState, Service};

use crate::Error;
use crate::error::{at_most, needs};

bitflags::bitflags! {
    /// Which [`Attributes`] a change sets. The bits and names are those of `ibv_qp_attr_mask`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Mask: u32 {
        /// `state`.
        const STATE = 1 << 0;
        /// `current_state`.
        const CUR_STATE = 1 << 1;
        /// `reports_drain`.
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        /// `rights`.
        const ACCESS_FLAGS = 1 << 3;
        /// `pkey_index`.
        const PKEY_INDEX = 1 << 4;
        /// `port`.
        const PORT = 1 << 5;
        /// `qkey`.
        const QKEY = 1 << 6;
        /// `path`.
        const AV = 1 << 7;
        /// `mtu`.
        const PATH_MTU = 1 << 8;
        /// `timeout`.
        const TIMEOUT = 1 << 9;
        /// `retry_count`.
        const RETRY_CNT = 1 << 10;
        /// `rnr_retry`.
        const RNR_RETRY = 1 << 11;
        /// `receive_psn`.
        const RQ_PSN = 1 << 12;
        /// `reads_sent`.
        const MAX_QP_RD_ATOMIC = 1 << 13;
        /// An alternate path, which is not supported.
        const ALT_PATH = 1 << 14;
        /// `min_rnr_timer`.
        const MIN_RNR_TIMER = 1 << 15;
        /// `send_psn`.
        const SQ_PSN = 1 << 16;
        /// `reads_answered`.
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        /// `migration_armed`.
        const PATH_MIG_STATE = 1 << 18;
        /// `remote_qpn`.
        const DEST_QPN = 1 << 20;
    }
}

/// A queue pair's settings. Only those that `mask` selects count.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes {
    /// Which of the rest are set.
    pub mask: Mask,
    /// The state to go to.
    pub state: QpState,
    /// The state that the caller takes it to be in.
    pub current_state: QpState,
    /// What the peer may do: remote reads, remote writes, atomic operations.
    pub rights: Rights,
    /// Which partition key to use.
    pub pkey_index: u16,
    /// Which port to use, from one.
    pub port: u8,
    /// What a datagram must carry to be received.
    pub qkey: u32,
    /// The way to the peer. Its time-out and partition are set by the fields here.
    pub path: AddressPath,
    /// Log2 of the path MTU, less 7.
    pub mtu: u8,
    /// The peer.
    pub remote_qpn: Qpn,
    /// The first sequence number to send.
    pub send_psn: u32,
    /// The first to expect.
    pub receive_psn: u32,
    /// How many reads and atomic operations it may have outstanding.
    pub reads_sent: u8,
    /// How many the peer may.
    pub reads_answered: u8,
    /// A packet is lost after 4.096 µs × 2^this. Zero waits for ever.
    pub timeout: u8,
    /// How often a lost packet is sent again.
    pub retry_count: u8,
    /// How often one is sent again that found no receive posted. Seven never gives up.
    pub rnr_retry: u8,
    /// The code of the time that the peer should wait in that case.
    pub min_rnr_timer: u8,
    /// Path migration is asked for, which is not supported.
    pub migration_armed: bool,
    /// Raise an event once the send queue has drained.
    pub reports_drain: bool,
    /// In the answer to a query: the send queue has not drained yet.
    pub draining: bool,
}

/// What kind of queue pair it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// Reliable connected.
    #[default]
    Rc,
    /// Unreliable connected.
    Uc,
    /// Unreliable datagram.
    Ud,
    /// This open device's share of queue pair 1. It is set up like a datagram one.
    Management,
    /// The sending end of an extended reliable connection.
    XrcInitiator,
    /// Its receiving end.
    XrcTarget,
    /// Dynamically connected: each request names a [`Dct`](super::Dct).
    DcInitiator,
}

impl Transport {
    pub(super) fn service(self, caps: &HcaCaps) -> Result<Service, Error> {
        let (supported, service) = match self {
            Self::Rc => (caps.rc(), Service::RC),
            Self::Uc => (caps.uc(), Service::UC),
            Self::Ud => (caps.ud(), Service::UD),
            Self::Management => (true, Service::QP1),
            Self::XrcInitiator | Self::XrcTarget => (caps.xrc(), Service::XRC),
            Self::DcInitiator => (caps.dct(), Service::DCI),
        };
        needs(supported, "this transport").map(|()| service)
    }

    /// The attributes that mean something to it.
    fn attributes(self) -> Mask {
        let always = Mask::CUR_STATE
            | Mask::EN_SQD_ASYNC_NOTIFY
            | Mask::PKEY_INDEX
            | Mask::PORT
            | Mask::SQ_PSN;
        let peer = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
        let connected = always | peer | Mask::ACCESS_FLAGS | Mask::ALT_PATH | Mask::PATH_MIG_STATE;
        let requester = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
        let responder = Mask::TIMEOUT | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
        match self {
            Self::Ud | Self::Management => always | Mask::QKEY,
            Self::Uc => connected,
            Self::DcInitiator => always | Mask::PATH_MTU | requester,
            Self::XrcInitiator => connected | requester,
            Self::XrcTarget => connected | responder,
            Self::Rc => connected | requester | responder,
        }
    }

    /// The required and the optional attributes of a change that exists.
    pub fn rules(self, from: QpState, to: QpState) -> (Mask, Mask) {
        let local = Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS_FLAGS | Mask::QKEY;
        let peer = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
        let requester = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
        let responder = Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
        let recovering = Mask::CUR_STATE | Mask::ACCESS_FLAGS | Mask::QKEY;
        let migration = Mask::ALT_PATH | Mask::PATH_MIG_STATE;
        let running = recovering | migration | Mask::MIN_RNR_TIMER;
        let none = Mask::empty();
        let (required, optional) = match (from, to) {
            (QpState::RESET, QpState::INIT) => (local, none),
            (QpState::INIT, QpState::INIT) => (none, local),
            (QpState::INIT, QpState::READY_TO_RECEIVE) => {
                (peer | responder, local.difference(Mask::PORT) | Mask::ALT_PATH)
            }
            (QpState::READY_TO_RECEIVE, QpState::READY_TO_SEND) => {
                (requester | Mask::SQ_PSN, running)
            }
            (QpState::SEND_ERROR, QpState::READY_TO_SEND) => (none, recovering),
            (_, QpState::READY_TO_SEND) => (none, running),
            (QpState::READY_TO_SEND, QpState::DRAINED) => (none, Mask::EN_SQD_ASYNC_NOTIFY),
            (QpState::DRAINED, QpState::DRAINED) => {
                (none, local | requester | responder | migration | Mask::AV)
            }
            _ => (none, none),
        };
        (required & self.attributes(), optional & self.attributes())
    }
}

impl Attributes {
    pub(super) fn has(&self, attributes: Mask) -> bool {
        self.mask.intersects(attributes)
    }

    /// Checks a change that exists against the rules, and the values against the card.
    pub(super) fn check(
        &self,
        transport: Transport,
        from: QpState,
        to: QpState,
        caps: &HcaCaps,
    ) -> Result<(), Error> {
        let (required, optional) = transport.rules(from, to);
        let missing = required.difference(self.mask);
        let extra = self.mask.difference(required | optional | Mask::STATE);
        if !missing.is_empty() {
            return Err(Error::MissingAttributes { from, to, missing });
        } else if !extra.is_empty() {
            return Err(Error::ExtraAttributes { from, to, extra });
        }
        let migrates =
            self.has(Mask::ALT_PATH) || self.has(Mask::PATH_MIG_STATE) && self.migration_armed;
        needs(!migrates, "path migration")?;
        let atomic = self.has(Mask::ACCESS_FLAGS) && self.rights.contains(Rights::ATOMIC);
        needs(!atomic || caps.atomic(), "atomic operations")?;

        let ports = 1..=caps.num_ports();
        for (attribute, what, value, valid) in [
            (Mask::PORT, "the port", self.port, ports.clone()),
            (Mask::AV, "the port of the path", self.path.port(), ports),
            (Mask::PATH_MTU, "the code of the path MTU", self.mtu, 1..=5),
        ] {
            if self.has(attribute) && !valid.contains(&value) {
                return Err(Error::Invalid { what, value: value.into() });
            }
        }
        let gid_index = if self.path.global() { self.path.source_gid_index() } else { 0 };
        let limits = [
            (Mask::PKEY_INDEX, "the partition key index", self.pkey_index, 0),
            (Mask::AV, "the source GID index", gid_index.into(), 0),
            (
                Mask::MAX_QP_RD_ATOMIC,
                "max_rd_atomic",
                self.reads_sent.into(),
                1 << caps.log_max_ra_req_qp(),
            ),
            (
                Mask::MAX_DEST_RD_ATOMIC,
                "max_dest_rd_atomic",
                self.reads_answered.into(),
                1 << caps.log_max_ra_res_qp(),
            ),
        ];
        let mut set = limits.into_iter().filter(|&(attribute, ..)| self.has(attribute));
        set.try_for_each(|(_, what, value, limit)| at_most(what, value, limit))
    }
}
