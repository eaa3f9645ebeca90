//! A domain's allocator: blocks whose sizes are powers of two, cut from shared arenas.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::arena::Arena;
use crate::soft::Sharer;
use crate::{Buffer, Result, lock};

/// A cache line, so that two buffers never share one.
const SMALLEST: usize = 64;
/// A larger buffer has an arena to itself.
const LARGEST: usize = 1 << 20;
const CLASSES: usize = class_of(LARGEST) + 1;
/// A class doubles with each arena, within these sizes, so that there are few arenas and little waste.
const ARENA_SIZES: Range<usize> = 64 << 10..64 << 20;

const fn class_of(size: usize) -> usize {
    (size / SMALLEST).ilog2() as usize
}

pub(crate) struct Heap {
    classes: [Mutex<Class>; CLASSES],
    sharer: Sharer,
}

#[derive(Default)]
struct Class {
    /// The blocks that have come back, by address.
    free: Vec<(Arc<Arena>, usize)>,
    /// The newest arena, and the part of it that has never been handed out.
    unused: Option<(Arc<Arena>, Range<usize>)>,
    bytes: usize,
}

/// The bytes that a buffer had before it was split.
pub(super) struct Block {
    pub(super) arena: Arc<Arena>,
    pub(super) addresses: Range<usize>,
    home: Weak<Heap>,
}

impl Block {
    pub(super) fn whole(arena: Arena) -> Self {
        Self { addresses: arena.addresses.clone(), arena: Arc::new(arena), home: Weak::new() }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(heap) = self.home.upgrade() {
            let class = &heap.classes[class_of(self.addresses.len())];
            lock(class).free.push((self.arena.clone(), self.addresses.start));
        }
    }
}

impl Heap {
    pub(crate) fn new(sharer: Sharer) -> Arc<Self> {
        Arc::new(Self { classes: Default::default(), sharer })
    }

    pub(crate) fn allocate(self: &Arc<Self>, length: usize, zeroed: bool) -> Result<Buffer> {
        if length > LARGEST {
            return Ok(Buffer::new(Block::whole(self.arena(length)?), length));
        }
        let size = length.max(SMALLEST).next_power_of_two();
        let mut class = lock(&self.classes[class_of(size)]);
        let used = class.free.pop();
        let is_dirty = used.is_some();
        let (arena, address) = used.map_or_else(|| self.cut(&mut class, size), Ok)?;
        drop(class);
        let block = Block { arena, addresses: address..address + size, home: Arc::downgrade(self) };
        let mut buffer = Buffer::new(block, length);
        if is_dirty && zeroed {
            buffer.fill(0);
        }
        Ok(buffer)
    }

    fn cut(&self, class: &mut Class, size: usize) -> Result<(Arc<Arena>, usize)> {
        loop {
            if let Some((arena, unused)) = &mut class.unused
                && unused.len() >= size
            {
                unused.start += size;
                return Ok((arena.clone(), unused.start - size));
            }
            let length = class.bytes.clamp(ARENA_SIZES.start, ARENA_SIZES.end).max(size);
            let arena = Arc::new(self.arena(length)?);
            class.unused = Some((arena.clone(), arena.addresses.clone()));
            class.bytes += length;
        }
    }

    fn arena(&self, length: usize) -> Result<Arena> {
        self.sharer.share(length).map(Arena::shared).map_or_else(|| Arena::private(length), Ok)
    }
}
