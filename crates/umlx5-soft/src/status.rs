//! What an open device holds, as `umlx5 status` shows it.

use serde::{Deserialize, Serialize};
use umlx5_hw::Qpn;
use umlx5_hw::mkey::Rights;
use umlx5_hw::qp::{QpContext, QpState};
use umlx5_nic::LiveKey;

use crate::SoftDevice;
use crate::control::CacheReport;

/// How many objects of each kind fit in one answer.
pub(crate) const PAGE: usize = 64;

/// One open device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// `active`, `down` or `dead`.
    pub state: String,
    /// Whether it is not the program's own, but serves its connection management.
    pub serves_connections: bool,
    /// How many requests have failed or been refused, not counting those flushed behind them.
    pub errors: u64,
    /// How many queue pairs it has, of which not all may be listed.
    pub queue_pair_count: usize,
    /// How many regions, windows and indirect keys are live, likewise.
    pub region_count: usize,
    /// Its key cache.
    pub cache: CacheReport,
    /// Its queue pairs.
    pub queue_pairs: Vec<QueuePair>,
    /// Its live keys.
    pub regions: Vec<Region>,
}

/// One queue pair.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueuePair {
    /// Its number.
    pub number: u32,
    /// `RC`, `UD` and so on.
    pub transport: String,
    /// As verbs names it: `RTS`, `ERR` and so on.
    pub state: String,
    /// Its protection domain.
    pub domain: u32,
    /// The queue pair that it is connected to.
    pub peer: Option<u32>,
}

/// One live key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Region {
    /// Its lkey and rkey.
    pub key: u32,
    /// Its protection domain.
    pub domain: u32,
    /// The I/O address of its first byte.
    pub address: usize,
    /// Its size in bytes.
    pub length: usize,
    /// What it permits besides local reads, such as `LOCAL_WRITE`.
    pub rights: Vec<String>,
    /// Whether some of its memory has been unmapped.
    pub unmapped: bool,
}

impl From<(Qpn, QpContext)> for QueuePair {
    fn from((number, context): (Qpn, QpContext)) -> Self {
        let is_connected = !context.service().is_datagram()
            && !matches!(context.state(), QpState::RESET | QpState::INIT);
        Self {
            number: number.0,
            transport: format!("{:?}", context.service()),
            state: context.state().to_string(),
            domain: context.pd().0,
            peer: is_connected.then(|| context.remote_qpn().0),
        }
    }
}

impl From<LiveKey> for Region {
    fn from(LiveKey { key, pd, rights, start, length, has_holes }: LiveKey) -> Self {
        let rights = rights.difference(Rights::LOCAL_READ);
        let rights = rights.iter_names().map(|(name, _)| name.to_owned()).collect();
        Self { key: key.0, domain: pd.0, address: start, length, rights, unmapped: has_holes }
    }
}

impl Status {
    /// With one page of objects, after the first `skip` of each kind.
    pub(crate) fn of(open: &SoftDevice, skip: usize, serves_connections: bool) -> Self {
        let found = open.card.inventory(skip, PAGE);
        let state = match open.device.check_alive() {
            Err(_) => "dead",
            Ok(()) if found.is_cut_off => "down",
            Ok(()) => "active",
        };
        Self {
            state: state.to_owned(),
            serves_connections,
            errors: found.failures,
            queue_pair_count: found.queue_pair_count,
            region_count: found.key_count,
            cache: CacheReport::of(&open.device),
            queue_pairs: found.queue_pairs.into_iter().map(QueuePair::from).collect(),
            regions: found.keys.into_iter().map(Region::from).collect(),
        }
    }
}
