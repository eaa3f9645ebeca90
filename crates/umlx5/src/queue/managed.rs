//! A queue pair whose peer is found by the connection manager.
//!
//! The route, the MTU and the number of reads are agreed with the peer. Time-outs and retries stay
//! those of its own options.

use std::sync::Arc;

use umlx5_cm::{Offer, Terms};
use umlx5_driver::Attributes;
use umlx5_hw::Qpn;
use umlx5_hw::qp::QpState;

use crate::error::require;
use crate::{Device, Error, QueuePair, Result, Transport};

impl QueuePair {
    /// The two changes that would connect it on its own terms.
    fn own_terms(&self) -> Result<[Attributes; 2]> {
        self.options.connecting(self.address(), self.address(), self.pd.device().caps())
    }

    /// What it says of itself in a request or a reply that `device` sends, and the code of its MTU.
    pub(crate) fn offer(&self, device: &Device, private_data: &[u8]) -> Result<(Offer, u8)> {
        require(Arc::ptr_eq(self.pd.device(), &device.driver), || {
            Error::Invalid("the queue pair belongs to another device")
        })?;
        require(self.options.transport == Transport::Reliable, || {
            Error::Invalid("connection management takes only reliable connected queue pairs")
        })?;
        self.check_unconnected()?;
        let [Attributes { reads_answered, reads_sent, retry_count, rnr_retry, mtu, .. }, _] =
            self.own_terms()?;
        let (qpn, psn) = (Qpn(self.number()), self.address().sequence);
        let offer = Offer {
            qpn,
            psn,
            reads_answered,
            reads_sent,
            retry_count,
            rnr_retry,
            ..Offer::default()
        };
        Ok((Offer { private_data: private_data.into(), ..offer }, mtu))
    }

    /// Connects it, expecting the sequence number of its [offer](Self::offer).
    pub(crate) fn connect_on(&self, terms: &Terms) -> Result<()> {
        let agreed = terms.attributes(QpState::READY_TO_SEND).unwrap_or_default();
        self.enter_connected(self.own_terms()?.map(|own| Attributes {
            path: agreed.path,
            mtu: agreed.mtu,
            remote_qpn: agreed.remote_qpn,
            send_psn: agreed.send_psn,
            reads_sent: agreed.reads_sent.min(own.reads_sent),
            reads_answered: agreed.reads_answered.min(own.reads_answered),
            ..own
        }))
    }
}
