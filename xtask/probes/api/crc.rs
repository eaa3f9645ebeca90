//! The CRC library alone, on the blocks that a signature key would have.

use std::hint;

use anyhow::Result;
use crc_fast::CrcAlgorithm;

pub(crate) fn blocks(algorithm: CrcAlgorithm, block: usize, length: usize) -> Result<f64> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    crate::time_of(|| {
        for block in hint::black_box(&bytes).chunks(block) {
            hint::black_box(crc_fast::checksum(algorithm, block));
        }
        Ok(())
    })
}
