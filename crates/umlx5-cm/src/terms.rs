//! What two ends say of their queue pairs, and the settings that follow from it.

use umlx5_driver::{Attributes, Mask};
use umlx5_hw::Qpn;
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{AddressPath, QpState};
use umlx5_wire::PathRecord;

pub(crate) const PORT: u8 = 1;

/// The transport of a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// Reliable connected.
    #[default]
    Rc,
    /// Unreliable connected.
    Uc,
    /// Extended reliable connected. The end that asks for it is the one that sends.
    Xrc,
}

/// What one end says in its request or its reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// Its queue pair.
    pub qpn: Qpn,
    /// The first sequence number that it expects.
    pub psn: u32,
    /// How many reads and atomic operations it answers at once: its responder resources.
    pub reads_answered: u8,
    /// How many it sends at once: its initiator depth.
    pub reads_sent: u8,
    /// Whether it gives credits for its receives.
    pub flow_control: bool,
    /// How often both ends send a lost packet again. Only a request carries it.
    pub retry_count: u8,
    /// How often the other end sends a packet again that found no receive.
    pub rnr_retry: u8,
    /// Whether it receives through a shared queue.
    pub shared_receives: bool,
    /// Whose `vendor_options` are.
    pub vendor: u32,
    /// Options for enhanced connection establishment.
    pub vendor_options: u32,
    /// For the program at the other end, which gets it padded with zeros.
    pub private_data: Vec<u8>,
}

/// The settings of one end's queue pair, as far as they are known.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    /// The way to the other end.
    pub path: PathRecord,
    pub(crate) transport: Transport,
    /// This end sent the request.
    pub(crate) active: bool,
    pub(crate) qpn: Qpn,
    pub(crate) remote_qpn: Qpn,
    pub(crate) send_psn: u32,
    pub(crate) receive_psn: u32,
    pub(crate) reads_sent: u8,
    pub(crate) reads_answered: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry: u8,
    pub(crate) ack_timeout: u8,
}

/// `path` as a card takes it.
pub fn address_path(path: &PathRecord) -> AddressPath {
    let local = AddressPath::new()
        .with_port(PORT)
        .with_remote_lid(path.remote_lid())
        .with_service_level(path.service_level());
    if path.hop_limit() == 0 {
        return local;
    }
    local
        .with_global(true)
        .with_remote_gid(path.remote_gid())
        .with_flow_label(path.flow_label())
        .with_hop_limit(path.hop_limit())
        .with_traffic_class(path.traffic_class())
}

impl Terms {
    pub(crate) fn say(&mut self, own: &Offer) {
        (self.qpn, self.receive_psn) = (own.qpn, own.psn);
        (self.reads_sent, self.reads_answered) = (own.reads_sent, own.reads_answered);
    }

    pub(crate) fn hear(&mut self, peer: &Offer) {
        (self.remote_qpn, self.send_psn, self.rnr_retry) = (peer.qpn, peer.psn, peer.rnr_retry);
        (self.reads_sent, self.reads_answered) = (peer.reads_answered, peer.reads_sent);
    }

    /// The change that takes the queue pair to `state`, if that is on the way to sending. Until this
    /// end has made its offer, the sequence number to expect is zero.
    pub fn attributes(&self, state: QpState) -> Option<Attributes> {
        let (sends, answers) = match self.transport {
            Transport::Rc => (true, true),
            Transport::Uc => (false, false),
            Transport::Xrc => (self.active, !self.active),
        };
        let only = |holds: bool, mask: Mask| if holds { mask } else { Mask::empty() };
        let mask = match state {
            QpState::INIT => Mask::ACCESS_FLAGS | Mask::PKEY_INDEX | Mask::PORT,
            QpState::READY_TO_RECEIVE => {
                let route = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
                route | only(answers, Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER)
            }
            QpState::READY_TO_SEND => {
                let retries = Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
                Mask::SQ_PSN | only(sends, retries) | only(sends || answers, Mask::TIMEOUT)
            }
            _ => return None,
        };
        let mut rights = Rights::REMOTE_WRITE;
        rights.set(Rights::REMOTE_READ | Rights::ATOMIC, self.reads_answered != 0);
        Some(Attributes {
            mask: mask | Mask::STATE,
            state,
            rights,
            port: PORT,
            path: address_path(&self.path),
            mtu: self.path.mtu(),
            remote_qpn: self.remote_qpn,
            send_psn: self.send_psn,
            receive_psn: self.receive_psn,
            reads_sent: self.reads_sent,
            reads_answered: self.reads_answered,
            timeout: self.ack_timeout,
            retry_count: self.retry_count,
            rnr_retry: self.rnr_retry,
            ..Attributes::default()
        })
    }
}
