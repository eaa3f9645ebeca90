//! SRP's information units and the SCSI data in them, as either end reads them.

use umlx5::Remote;
use umlx5_srp::DiskInfo;
use umlx5_srp::iu::layout::CommandHeader;
use umlx5_srp::iu::{Reply, Request, Response, encode_command};
use umlx5_srp::scsi::*;

use crate::script::bytes;
use crate::{Rig, Tally};

const REQUEST: u8 = 0;
const REPLY: u8 = 1;
const UNMAP: u8 = 2;
/// Any other first byte is the code of a page.
const DESCRIPTION: u8 = 3;

fn disk() -> DiskInfo {
    let mut disk = DiskInfo::default();
    (disk.block_size, disk.blocks, disk.max_transfer, disk.max_discard) = (512, 4096, 64, 64);
    (disk.serial, disk.name) = ("serial".into(), vec![0x30; 8]);
    disk
}

pub(crate) fn run(_: &Rig, input: &[u8]) -> Tally {
    let Some((&[kind, detail], unit)) = input.split_first_chunk() else { return Tally::default() };
    Tally(vec![match kind {
        REQUEST => request(unit, (detail != 0).then_some(detail.into())),
        REPLY => reply(unit),
        UNMAP => decode_unmap(unit).is_ok(),
        _ => description(Page(detail), unit),
    }])
}

fn request(unit: &[u8], immediate: Option<usize>) -> bool {
    let decoded = Request::decode(unit, immediate);
    let Ok(Request::Command(command)) = &decoded else { return decoded.is_ok() };
    command.buffers.iter().flatten().for_each(|data| _ = std::hint::black_box(data.size()));
    if let Some(lun) = lun_number(command.header.lun) {
        assert_eq!(lun_number(lun_address(lun)), Some(lun));
    }
    let Ok(cdb) = Cdb::decode(&command.header.cdb) else { return false };
    assert_eq!(Cdb::decode(&cdb.encode()), Ok(cdb));
    match cdb {
        Cdb::Inquiry { page: Some(page), .. } => disk().page(page).is_ok(),
        Cdb::ModeSense { asked, .. } => disk().modes(asked).is_ok(),
        Cdb::Read { extent, .. } | Cdb::Write { extent, .. } => disk().holds(extent),
        _ => true,
    }
}

fn reply(unit: &[u8]) -> bool {
    let decoded = Reply::decode(unit);
    if let Some(Reply::Response(response)) = &decoded {
        let mut written = Vec::new();
        response.encode(&mut written);
        assert!(written.len() <= Response::MAX_BYTES);
        assert_eq!(Reply::decode(&written), decoded);
    }
    decoded.is_some()
}

/// Reads `data` as each of the things that a disk says of itself.
fn description(page: Page, data: &[u8]) -> bool {
    let mut disk = disk();
    disk.learn_inquiry(data);
    disk.learn_page(page, data);
    disk.learn_capacity(data);
    disk.learn_modes(data);
    assert!(decode_luns(data).len() <= data.len() / 8);
    let texts = [&disk.vendor, &disk.product, &disk.serial];
    assert!(texts.iter().flat_map(|text| text.bytes()).all(|byte| matches!(byte, b' '..=b'~')));
    std::hint::black_box(disk.size());
    true
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let (extent, piece) =
        (Extent { start: 8, blocks: 2 }, Remote { address: 1, key: 2, length: 512 });
    let command = |cdb: Cdb, pieces: &[Remote]| {
        let (mut unit, header) =
            (Vec::new(), CommandHeader { cdb: cdb.encode(), ..Default::default() });
        let table = (pieces.len() > 1).then_some(Remote { length: 16 * pieces.len(), ..piece });
        encode_command(&mut unit, header, cdb.sends_data(), pieces, table, 256);
        bytes![[REQUEST, 80], unit]
    };
    let mut response = Vec::new();
    Response { sense: Some(Sense::POWER_ON), residuals: [1, -1], ..Default::default() }
        .encode(&mut response);
    let mut seeds = vec![
        command(Cdb::TestUnitReady, &[]),
        command(Cdb::Inquiry { page: Some(Page::BLOCK_LIMITS), room: 64 }, &[piece]),
        command(Cdb::Read { extent, fua: false }, &[piece; 2]),
        command(Cdb::Write { extent, fua: true }, &[piece; 20]),
        bytes![[REPLY, 0], response],
        bytes![[UNMAP, 0], encode_unmap(extent)],
    ];
    let data = [DiskInfo::inquiry(Some(&disk())), disk().capacity(), encode_luns(0..3)];
    seeds.extend(data.map(|data| bytes![[DESCRIPTION, 0], data]));
    let page = |page: Page| Some(bytes![[DESCRIPTION, page.0], disk().page(page).ok()?]);
    seeds.extend(DiskInfo::PAGES.into_iter().filter_map(page));
    seeds
}
