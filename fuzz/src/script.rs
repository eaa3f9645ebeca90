//! Inputs as a list of steps: a kind, a length of 16 bits, and that many bytes.
//!
//! The numbers of objects differ from run to run, so a step names one by a mark, which stands for what
//! an earlier step returned.

use zerocopy::{Immutable, IntoBytes};

const BIG_ENDIAN_MARK: [u8; 2] = [0xf1, 0xf0];
const NATIVE_MARK: [u8; 3] = [0xf2, 0xf3, 0xf4];

/// Stands for result `index` in a big-endian field of 24 bits.
pub(crate) const fn number(index: u8) -> u32 {
    u32::from_be_bytes([0, BIG_ENDIAN_MARK[0], BIG_ENDIAN_MARK[1], index])
}

/// Stands for it in a native field of 32 bits.
pub(crate) const fn handle(index: u8) -> u32 {
    u32::from_ne_bytes([NATIVE_MARK[0], NATIVE_MARK[1], NATIVE_MARK[2], index])
}

/// `bytes`, with `results` in place of the marks.
pub(crate) fn resolve(bytes: &[u8], results: &[u32]) -> Vec<u8> {
    let result = |index: u8| results.get(usize::from(index)).copied().unwrap_or(0);
    let mut resolved = bytes.to_vec();
    for at in 0..bytes.len() {
        match bytes[at..] {
            [a, b, index, ..] if [a, b] == BIG_ENDIAN_MARK => {
                resolved[at..][..3].copy_from_slice(&result(index).to_be_bytes()[1..]);
            }
            [a, b, c, index, ..] if [a, b, c] == NATIVE_MARK => {
                resolved[at..][..4].copy_from_slice(&result(index).to_ne_bytes());
            }
            _ => {}
        }
    }
    resolved
}

/// The kind and the bytes of each step. The last may be cut short.
pub(crate) fn steps(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    const MOST: usize = 128;
    let next = move || {
        let (&[kind, low, high], rest) = input.split_first_chunk()?;
        let (bytes, rest) = rest.split_at(rest.len().min(u16::from_le_bytes([low, high]).into()));
        input = rest;
        Some((kind, bytes))
    };
    std::iter::from_fn(next).take(MOST)
}

/// Writes one step.
pub(crate) fn step(kind: u8, value: &(impl IntoBytes + Immutable + ?Sized)) -> Vec<u8> {
    let length = u16::try_from(size_of_val(value)).expect("seeds are short");
    [&[kind][..], &length.to_le_bytes(), value.as_bytes()].concat()
}

/// The bytes of several values, one after another.
macro_rules! bytes {
    ($($value:expr),* $(,)?) => {
        {
 use zerocopy::IntoBytes as _;
 [$($value.as_bytes()),*].concat() }
    };
}
pub(crate) use bytes;
