//! Keys as people are told of them.

use umlx5_hw::Mkey;
use umlx5_hw::mkey::{AccessMode, Rights};

use super::{Grant, Key, Keys};
use crate::LiveKey;

/// The keys that have become live or ceased to be, in order, while anybody asks.
#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) are_wanted: bool,
    pub(crate) list: Vec<(Mkey, bool)>,
}

impl Changes {
    #[cold]
    pub(super) fn record(&mut self, before: Option<Mkey>, after: Option<Mkey>) {
        if before != after {
            self.list.extend(before.map(|key| (key, false)));
            self.list.extend(after.map(|key| (key, true)));
        }
    }
}

impl Key {
    #[inline(always)]
    pub(super) fn if_live(&self) -> Option<Mkey> {
        (!self.free).then_some(self.grant.key)
    }
}

impl Keys {
    /// The key with `index`, under its present tag, if it is live.
    pub(crate) fn live_key(&self, index: u32) -> Option<Mkey> {
        self.board.get(index)?.if_live()
    }

    /// The live keys, but for those through which UMRs fetch their tables.
    pub(crate) fn live(&self) -> impl Iterator<Item = LiveKey> {
        let fetches_tables = |key: &Key| {
            key.mode == AccessMode::PA && !key.flat && key.grant.rights == Rights::LOCAL_READ
        };
        self.board.values().filter(move |key| !key.free && !fetches_tables(key)).map(|found| {
            let Grant { key, pd, rights, start, length, .. } = found.grant;
            let has_holes = found.damage.as_ref().is_some_and(|damage| damage.has_holes());
            LiveKey { key, pd, rights, start, length, has_holes }
        })
    }
}
