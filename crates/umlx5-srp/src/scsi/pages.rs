//! The data in which a disk describes itself, and the lists that commands carry.

use super::{Extent, ModeSense, Sense, get, get_size, lun_address, lun_number, put};

const CACHING: u8 = 0x08;
const CONTROL: u8 = 0x0a;
const ALL_PAGES: u8 = 0x3f;
const CHANGEABLE: u8 = 1;
const SAVED: u8 = 3;
const WRITE_PROTECT: u8 = 0x80;
const DPOFUA: u8 = 0x10;
const LBPU: u8 = 0x80;
const LBPWS: u8 = 0x40;
const UNMAP_HEADER: usize = 8;
const UNMAP_DESCRIPTOR: usize = 16;
const MAX_UNMAP_EXTENTS: usize = 256;

codes! {
    /// A page of vital product data.
    Page(u8) {
        SUPPORTED = 0x00,
        SERIAL_NUMBER = 0x80,
        IDENTIFICATION = 0x83,
        BLOCK_LIMITS = 0xb0,
        PROVISIONING = 0xb2,
    }
}

/// What a disk says of itself. Its texts are printable ASCII.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskInfo {
    /// Its logical unit number.
    pub lun: u16,
    /// Its maker.
    pub vendor: String,
    /// Its model.
    pub product: String,
    /// Its serial number, which may be empty.
    pub serial: String,
    /// Its worldwide name, an NAA designator, which may be empty.
    pub name: Vec<u8>,
    /// The bytes in a block.
    pub block_size: usize,
    /// How many blocks it has.
    pub blocks: u64,
    /// It refuses to be changed.
    pub read_only: bool,
    /// It can put a write on stable storage without a flush.
    pub fua: bool,
    /// The most blocks in a read or a write.
    pub max_transfer: u64,
    /// The most blocks in a discard, or zero if it has none.
    pub max_discard: u64,
    /// The most blocks that it zeroes at once, or zero if it cannot.
    pub max_zero: u64,
}

/// Padded with spaces, as inquiry data is.
fn put_text(field: &mut [u8], text: &str) {
    field.iter_mut().zip(text.bytes().chain(std::iter::repeat(b' '))).for_each(|(to, c)| *to = c);
}

fn get_text(bytes: &[u8], start: usize, length: usize) -> String {
    let field = bytes.iter().skip(start).take(length).take_while(|&&byte| byte != 0);
    let shown = |&byte: &u8| if matches!(byte, b' '..=b'~') { char::from(byte) } else { '?' };
    field.map(shown).collect::<String>().trim().to_owned()
}

impl DiskInfo {
    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.blocks.saturating_mul(self.block_size as u64)
    }

    /// Whether a block can have `size` bytes.
    pub fn is_block_size(size: usize) -> bool {
        size.is_power_of_two() && (512..=65536).contains(&size)
    }

    /// Whether all of `extent` is on it.
    pub fn holds(&self, extent: Extent) -> bool {
        extent.start.checked_add(extent.blocks).is_some_and(|end| end <= self.blocks)
    }

    /// The standard inquiry data of `disk`, or of a logical unit that is not there.
    pub fn inquiry(disk: Option<&Self>) -> Vec<u8> {
        // SPC-4, hierarchical addresses, the standard format, and queued commands.
        let mut data = vec![if disk.is_some() { 0 } else { 0x7f }, 0, 6, 0x12, 91, 0, 0, 0x02];
        data.resize(96, 0);
        put_text(&mut data[8..16], disk.map_or("", |disk| &disk.vendor));
        put_text(&mut data[16..32], disk.map_or("", |disk| &disk.product));
        put_text(&mut data[32..36], env!("CARGO_PKG_VERSION_MINOR"));
        // SAM-5, SRP, SPC-4 and SBC-3.
        put(&mut data, 58..66, 0x00a0_0940_0460_04c0);
        data
    }

    /// Takes in standard inquiry data, and says whether it is that of a disk.
    pub fn learn_inquiry(&mut self, data: &[u8]) -> bool {
        (self.vendor, self.product) = (get_text(data, 8, 8), get_text(data, 16, 16));
        data.first() == Some(&0)
    }

    /// The pages that say more than which pages there are.
    pub const PAGES: [Page; 4] =
        [Page::SERIAL_NUMBER, Page::IDENTIFICATION, Page::BLOCK_LIMITS, Page::PROVISIONING];

    /// A page of its vital product data.
    pub fn page(&self, page: Page) -> Result<Vec<u8>, Sense> {
        let mut data = vec![0, page.0, 0, 0];
        match page {
            Page::SUPPORTED => data.extend([page].iter().chain(&Self::PAGES).map(|page| page.0)),
            Page::SERIAL_NUMBER => data.extend(self.serial.bytes()),
            Page::IDENTIFICATION => {
                data.extend([1, 3, 0, 0].iter().chain(&self.name));
                put(&mut data, 7..8, self.name.len() as u64);
            }
            Page::BLOCK_LIMITS => {
                let page_of_memory = 4096_u64.div_ceil(self.block_size as u64);
                data.resize(64, 0);
                // A WRITE SAME of no blocks, which would mean all of them, is refused.
                data[4] = 1;
                put(&mut data, 6..8, page_of_memory);
                put(&mut data, 8..12, self.max_transfer);
                put(&mut data, 20..24, self.max_discard);
                put(&mut data, 24..28, MAX_UNMAP_EXTENTS as u64);
                put(&mut data, 28..32, page_of_memory);
                put(&mut data, 36..44, self.max_zero);
            }
            // Thin, with UNMAP and both WRITE SAMEs, after which blocks read as zeros.
            Page::PROVISIONING => data.extend([0, LBPU | LBPWS | 0x24, 2, 0]),
            _ => return Err(Sense::INVALID_FIELD),
        }
        let length = data.len() - 4;
        put(&mut data, 2..4, length as u64);
        Ok(data)
    }

    /// Takes in `page`. They must come in the order of [`Self::PAGES`].
    pub fn learn_page(&mut self, page: Page, data: &[u8]) {
        let data = data.get(..4 + get_size(data, 2..4)).unwrap_or(data);
        match page {
            Page::SERIAL_NUMBER => self.serial = get_text(data, 4, data.len()),
            Page::IDENTIFICATION => {
                let mut rest = data.get(4..).unwrap_or_default();
                while let Some((&[_, kind, _, length], after)) = rest.split_first_chunk()
                    && let Some((designator, after)) = after.split_at_checked(length.into())
                {
                    // An NAA designator of the logical unit itself.
                    if kind & 0x3f == 3 && self.name.is_empty() {
                        self.name = designator.to_vec();
                    }
                    rest = after;
                }
            }
            Page::BLOCK_LIMITS => {
                self.max_transfer = get(data, 8..12);
                self.max_discard = get(data, 20..24);
                self.max_zero = get(data, 36..44).min(u32::MAX.into());
            }
            Page::PROVISIONING => {
                let has = |flag: u8| get(data, 5..6) & u64::from(flag) != 0;
                self.max_discard *= u64::from(has(LBPU));
                self.max_zero *= u64::from(has(LBPWS));
            }
            _ => {}
        }
    }

    /// The answer to READ CAPACITY (10).
    pub fn short_capacity(&self) -> Vec<u8> {
        let mut data = vec![0; 8];
        put(&mut data, 0..4, self.blocks - 1);
        put(&mut data, 4..8, self.block_size as u64);
        data
    }

    /// The answer to READ CAPACITY (16).
    pub fn capacity(&self) -> Vec<u8> {
        let mut data = vec![0; 32];
        put(&mut data, 0..8, self.blocks - 1);
        put(&mut data, 8..12, self.block_size as u64);
        // Blocks can be unmapped, and then read as zeros.
        data[14] = 0xc0;
        data
    }

    /// Takes in that answer.
    pub fn learn_capacity(&mut self, data: &[u8]) {
        (self.blocks, self.block_size) = (get(data, 0..8).saturating_add(1), get_size(data, 8..12));
    }

    /// The answer to MODE SENSE. Nothing can be changed.
    pub fn modes(&self, asked: ModeSense) -> Result<Vec<u8>, Sense> {
        let ModeSense { long, descriptor, control, page, subpage } = asked;
        if control == SAVED {
            return Err(Sense::CANNOT_SAVE);
        } else if !matches!((page, subpage), (CACHING | CONTROL | ALL_PAGES, 0 | 0xff)) {
            return Err(Sense::INVALID_FIELD);
        }
        let header = if long { 8 } else { 4 };
        let mut data = vec![0; header + descriptor];
        if descriptor != 0 {
            put(&mut data[header..], 0..descriptor / 2, self.blocks);
            put(&mut data[header..], descriptor - 3..descriptor, self.block_size as u64);
        }
        // A write cache; and a task set for each initiator, whose commands run in any order.
        for (code, length, values) in [(CACHING, 18, [0x04, 0]), (CONTROL, 10, [0x20, 0x10])] {
            if page == code || page == ALL_PAGES {
                let end = data.len() + 2 + usize::from(length);
                data.extend([code, length]);
                data.extend(values.map(|value| if control == CHANGEABLE { 0 } else { value }));
                data.resize(end, 0);
            }
        }
        let (counted, length) = (header / 4, data.len());
        put(&mut data, 0..counted, (length - counted) as u64);
        data[counted + 1] = DPOFUA | if self.read_only { WRITE_PROTECT } else { 0 };
        put(&mut data, header - 1..header, descriptor as u64);
        if descriptor == 16 {
            data[4] = 1;
        }
        Ok(data)
    }

    /// What [`Self::learn_modes`] takes the answer to.
    pub const MODES: ModeSense =
        ModeSense { long: false, descriptor: 0, control: 0, page: ALL_PAGES, subpage: 0 };

    /// Takes in that answer.
    pub fn learn_modes(&mut self, data: &[u8]) {
        let flags = data.get(2).copied().unwrap_or(0);
        (self.read_only, self.fua) = (flags & WRITE_PROTECT != 0, flags & DPOFUA != 0);
    }
}

/// The answer to REPORT LUNS.
pub fn encode_luns(luns: impl Iterator<Item = u16>) -> Vec<u8> {
    let mut data: Vec<u8> = [0; 8].into_iter().chain(luns.flat_map(lun_address)).collect();
    let length = data.len() - 8;
    put(&mut data, 0..4, length as u64);
    data
}

/// The logical units in such an answer that have a [number](lun_number).
pub fn decode_luns(data: &[u8]) -> Vec<u16> {
    let addresses = data.as_chunks().0.iter().skip(1).take(get_size(data, 0..4) / 8);
    addresses.copied().filter_map(lun_number).collect()
}

/// The parameter list of an UNMAP of `extent`.
pub fn encode_unmap(extent: Extent) -> [u8; UNMAP_HEADER + UNMAP_DESCRIPTOR] {
    let mut list = [0; _];
    put(&mut list, 0..2, (UNMAP_HEADER + UNMAP_DESCRIPTOR - 2) as u64);
    put(&mut list, 2..4, UNMAP_DESCRIPTOR as u64);
    put(&mut list, 8..16, extent.start);
    put(&mut list, 16..20, extent.blocks);
    list
}

/// The extents in such a list.
pub fn decode_unmap(list: &[u8]) -> Result<Vec<Extent>, Sense> {
    let descriptors = list.get(UNMAP_HEADER..UNMAP_HEADER + get_size(list, 2..4));
    let (descriptors, _) = descriptors.ok_or(Sense::PARAMETER_LENGTH)?.as_chunks();
    if descriptors.len() > MAX_UNMAP_EXTENTS {
        return Err(Sense::INVALID_PARAMETER);
    }
    let extent =
        |it: &[u8; UNMAP_DESCRIPTOR]| Extent { start: get(it, 0..8), blocks: get(it, 8..12) };
    Ok(descriptors.iter().map(extent).collect())
}
