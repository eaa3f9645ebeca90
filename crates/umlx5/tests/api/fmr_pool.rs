//! The pool of fast memory regions.

use umlx5::soft::KeyFault;
use umlx5::*;

use crate::rig::{PAGE, Rig, pattern};

fn pool(rig: &Rig, keys: usize, watermark: usize) -> FmrPool {
    rig.near.fmr_pool(FmrPoolOptions::new(keys, 2, Access::READ).watermark(watermark)).unwrap()
}

fn reclaimed(pool: &FmrPool) -> Vec<u64> {
    std::iter::from_fn(|| pool.reclaim()).map(|(id, _)| id).collect()
}

#[test]
fn memory_waits_until_the_watermark_flushes_its_key() {
    let rig = Rig::new();
    let pool = pool(&rig, 4, 3);
    let [a, b, c] = [0, 1, 2].map(|seed| pool.map(rig.filled(100, seed)).unwrap());
    let remotes = [&a, &b, &c].map(|mapping| mapping.remotes()[0]);
    denied!(rig.peer_writes(remotes[0], b"no"), KeyFault::Right(_));
    a.unmap(0);
    drop(b);
    assert_eq!((pool.free_keys(), pool.dirty_keys(), reclaimed(&pool)), (3, 2, vec![]));
    assert_eq!(rig.peer_reads(remotes[1]), Ok(pattern(100, 1)));
    c.unmap(2);
    assert_eq!((pool.dirty_keys(), reclaimed(&pool)), (0, vec![0, 2]));
    remotes.iter().for_each(|&remote| denied!(rig.peer_reads(remote), KeyFault::Free));
}

#[test]
fn memory_comes_back_once_all_its_keys_are_mapped_again() {
    let rig = Rig::new();
    let pool = pool(&rig, 4, 4);
    let mapping = pool.map(rig.filled(4 * PAGE, 1)).unwrap();
    let stale = mapping.remotes().to_vec();
    mapping.unmap(7);
    let _first = pool.map(rig.filled(8, 2)).unwrap();
    assert!(pool.reclaim().is_none() && rig.peer_reads(stale[1]).is_ok());
    let _second = pool.map(rig.filled(8, 3)).unwrap();
    let (id, memory) = pool.reclaim().unwrap();
    assert_eq!((id, &memory.into_buffer().unwrap()[..]), (7, &pattern(4 * PAGE, 1)[..]));
    stale.iter().for_each(|&remote| denied!(rig.peer_reads(remote), KeyFault::Tag(_)));
}

#[test]
fn a_key_outlasts_its_tags() {
    let rig = Rig::new();
    let (pool, (_near, far)) = (pool(&rig, 2, 2), rig.connect());
    for round in 0..600 {
        let mapping = pool.map(rig.filled(16, round)).unwrap();
        assert_eq!(far.read(mapping.remotes()), pattern(16, round));
        mapping.unmap(round);
    }
    pool.flush().unwrap();
    assert_eq!(reclaimed(&pool), Vec::from_iter(0..600));
}

#[test]
fn a_refusal_takes_no_key() {
    let rig = Rig::new();
    let pool = pool(&rig, 2, 1);
    let _held = pool.map(rig.filled(8, 0)).unwrap();
    rejected!(pool.map(rig.filled(5 * PAGE, 0)), Error::Limit { value: 3, limit: 2, .. });
    let memory =
        rejected!(pool.map(rig.filled(3 * PAGE, 0)), Error::PoolEmpty { needed: 2, free: 1 });
    assert_eq!((memory.len(), pool.free_keys()), (3 * PAGE, 1));
    let options = |keys| FmrPoolOptions::new(keys, 1, Access::READ);
    refused!(rig.near.fmr_pool(options(0)), Error::Invalid(_));
    refused!(rig.near.fmr_pool(options(usize::MAX)), Error::Limit { .. });
    refused!(rig.near.fmr_pool(options(2).watermark(3)), Error::Limit { .. });
}

#[test]
fn dropping_the_pool_ends_its_stale_mappings() {
    let rig = Rig::new();
    let mapping = pool(&rig, 4, 4).map(Buffer::from(vec![1])).unwrap();
    let remote = mapping.remotes()[0];
    assert_eq!(rig.peer_reads(remote), Ok(vec![1]));
    mapping.unmap(0);
    denied!(rig.peer_reads(remote), KeyFault::Unknown);
    assert_eq!(rig.near.device().pinned_pages(), 0);
}
