//! What a card holds, for people to look at.

use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{QpContext, Service};
use umlx5_hw::{Mkey, Pdn, Qpn};

use crate::engine::Engine;

/// The state of a card, and one page of its objects. The driver's own are left out.
pub struct Inventory {
    /// Whether an injected fault has taken the port down.
    pub is_cut_off: bool,
    /// How many requests have failed or been refused, not counting those flushed behind them.
    pub failures: u64,
    /// How many queue pairs there are in all.
    pub queue_pair_count: usize,
    /// Those of this page.
    pub queue_pairs: Vec<(Qpn, QpContext)>,
    /// How many live keys there are in all.
    pub key_count: usize,
    /// Those of this page.
    pub keys: Vec<LiveKey>,
}

/// What a live key permits.
#[expect(missing_docs, reason = "they are those of a key's context")]
pub struct LiveKey {
    pub key: Mkey,
    pub pd: Pdn,
    pub rights: Rights,
    pub start: usize,
    pub length: usize,
    /// Some of its memory has been unmapped.
    pub has_holes: bool,
}

impl Engine {
    pub(crate) fn inventory(&self, skip: usize, take: usize) -> Inventory {
        let qps = || self.qps.values().filter(|qp| qp.context.service() != Service::REG_UMR);
        Inventory {
            is_cut_off: self.core.is_cut_off,
            failures: self.failures,
            queue_pair_count: qps().count(),
            queue_pairs: qps().skip(skip).take(take).map(|qp| (qp.number, qp.context)).collect(),
            key_count: self.core.keys.live().count(),
            keys: self.core.keys.live().skip(skip).take(take).collect(),
        }
    }
}
