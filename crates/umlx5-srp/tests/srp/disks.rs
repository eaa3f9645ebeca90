//! The initiator and the target together.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use umlx5::Buffer;
use umlx5_srp::scsi::Sense;
use umlx5_srp::*;

use crate::rig::*;

fn block(byte: u8) -> Buffer {
    buffer(&[byte; 512])
}

#[track_caller]
fn fails_with(disk: &mut Initiator, request: Request, sense: Sense) {
    let outcome = disk.run(request);
    assert!(matches!(outcome, Err(Error::Sense(found)) if found == sense), "{outcome:?}");
}

/// `bytes` in up to 16 pieces, of shared or private memory, that start anywhere in a page.
fn scatter(disk: &Initiator, bytes: &[u8], random: &mut fastrand::Rng) -> Vec<Buffer> {
    let grain = [1, 512, 4096][random.usize(..3)];
    let mut cuts = Vec::from_iter(
        (0..random.usize(..16)).map(|_| random.usize(..bytes.len()) / grain * grain),
    );
    cuts.extend([0, bytes.len()]);
    cuts.sort_unstable();
    let piece = |cut: &[usize]| {
        let (part, skew) = (&bytes[cut[0]..cut[1]], random.usize(..4096) * random.usize(..2));
        let shared = disk.domain().allocate(skew + part.len()).unwrap();
        let mut piece = if random.bool() { buffer(&shared) } else { shared }.split_off(skew);
        piece.copy_from_slice(part);
        piece
    };
    cuts.windows(2).map(piece).collect()
}

#[test]
fn random_scatter_lists_carry_every_byte_even_with_few_keys() {
    let rig = Rig::new();
    for (seed, (kind, keys)) in KINDS.into_iter().flat_map(|it| [(it, 17), (it, 999)]).enumerate() {
        let (target, ram) = rig.serve_ram();
        let options = InitiatorOptions::new().registration(kind).pieces(16).keys(keys);
        let mut disk = options.connect(&rig.near, target.address()).unwrap();
        let (mut random, mut model) = (fastrand::Rng::with_seed(seed as u64), pattern(SIZE, 0));
        for round in 0..25 {
            // Each request has a quarter of the disk to itself.
            let places = [0, 1, 2, 3].map(|quarter| {
                let most = 1 << random.u32(..=11);
                let blocks = random.usize(1..=most);
                let start = quarter * 2048 + random.usize(..=2048 - blocks);
                (start * 512..(start + blocks) * 512, random.bool())
            });
            for ((range, writes), id) in places.iter().zip(0..) {
                let data = pattern(range.len(), random.u64(..));
                let (offset, list) = (range.start as u64, scatter(&disk, &data, &mut random));
                if *writes {
                    model[range.clone()].copy_from_slice(&data);
                }
                disk.submit(
                    id,
                    if *writes {
                        Request::write(offset, list)
                    } else {
                        Request::read(offset, list)
                    },
                );
            }
            while let Some(Done { id, result, memory }) = disk.wait() {
                result.unwrap();
                let range = places[usize::try_from(id).unwrap()].0.clone();
                assert!(contents(memory) == model[range], "seed {seed}, round {round}");
            }
        }
        assert!(ram.state().bytes == model, "seed {seed}");
    }
}

#[test]
fn a_request_that_cannot_be_sent_comes_back_with_the_reason() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let mut disk = rig.attach(&target);
    for (request, length, message) in [
        (Request::write(1, block(7)), 512, "not whole blocks"),
        (Request::write(0, buffer(&[7; 513])), 513, "not whole blocks"),
        (Request::write(0, buffer(&vec![7; 2 << 20])), 2 << 20, "the limit is 1048576"),
        (Request::write(0, Vec::from_iter((0..9).map(block))), 4608, "pieces is 9"),
        (Request::write(SIZE as u64, block(7)), 512, "out of range"),
    ] {
        disk.submit(0, request);
        let done = disk.wait().unwrap();
        let error = done.result.unwrap_err().to_string();
        assert!(error.contains(message) && done.memory.len() == length, "{error}");
    }
    disk.run(Request::zero(0, 0, true)).unwrap();
    assert!(ram.is_untouched());
}

#[test]
fn a_flush_or_a_durable_change_is_done_only_once_it_is_stable() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let mut disk = rig.attach(&target);
    disk.run(Request::write(0, block(7))).unwrap();
    assert!(ram.state().bytes[..512] == [7; 512] && ram.state().stable == pattern(SIZE, 0));
    for (request, byte) in [
        (Request::flush(), 7),
        (Request::zero(0, 512, false).durable(), 0),
        (Request::write(0, block(8)).durable(), 8),
        (Request::discard(0, 512).durable(), 0),
    ] {
        disk.run(request).unwrap();
        assert_eq!(ram.state().stable[..512], [byte; 512]);
    }
    disk.run(Request::write(0, block(9))).unwrap();
    target.stop().unwrap();
    assert_eq!(ram.state().stable[..512], [9; 512]);
}

#[test]
fn a_disks_errors_reach_the_program_and_a_failed_flush_is_never_forgotten() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let mut disk = rig.attach(&target);
    ram.state().failure = Some(ErrorKind::StorageFull);
    fails_with(&mut disk, Request::write(0, block(7)), Sense::NO_SPACE);
    ram.state().failure = Some(ErrorKind::Other);
    fails_with(&mut disk, Request::read(0, block(7)), Sense::READ_ERROR);
    fails_with(&mut disk, Request::zero(0, 512, true), Sense::WRITE_ERROR);
    fails_with(&mut disk, Request::flush(), Sense::WRITE_ERROR);
    ram.state().failure = None;
    disk.run(Request::write(0, block(7))).unwrap();
    fails_with(&mut disk, Request::flush(), Sense::WRITE_ERROR);
    fails_with(&mut disk, Request::write(0, block(7)).durable(), Sense::WRITE_ERROR);
    assert!(target.stop().is_err());
}

#[test]
fn a_stalled_disk_holds_up_no_other_initiator_and_a_flush_not_even_its_own() {
    let rig = Rig::new();
    let (target, ram) = rig.serve_ram();
    let [mut writer, mut flusher] = [(); 2].map(|()| rig.attach(&target));
    ram.state().to_stall = 2;
    writer.submit(1, Request::write(0, block(7)));
    flusher.submit(2, Request::flush());
    eventually(|| {
        (writer.poll().or(flusher.poll()).is_none() && ram.state().stalled == 2).then_some(())
    });
    rig.attach(&target).run(Request::write(512, block(8))).unwrap();
    flusher.submit(3, Request::read(512, block(0)));
    assert_eq!(contents(flusher.wait().unwrap().memory), [8; 512]);
    ram.release();
    [writer, flusher].iter_mut().for_each(|disk| disk.wait().unwrap().result.unwrap());
}

#[test]
fn files_are_served_in_order_and_give_space_back() {
    let rig = Rig::new();
    let [first, second] = ["first", "second"].map(|name| rig.folder.path().join(name));
    fs::write(&first, pattern(SIZE, 1)).unwrap();
    fs::write(&second, [5; 512]).unwrap();
    let target =
        rig.serve(vec![Disk::open(&first).unwrap(), Disk::open_read_only(&second).unwrap()]);
    let listed = InitiatorOptions::new().list(&rig.near, target.address()).unwrap();
    assert!(listed.iter().eq(target.disks().iter().map(Disk::info)), "{listed:?}");
    assert_ne!(listed[0].serial, listed[1].serial);

    let (mut disk, mut model) = (rig.attach(&target), pattern(SIZE, 1));
    disk.run(Request::zero(512, 1 << 20, false)).unwrap();
    disk.run(Request::discard(2 << 20, 2 << 20).durable()).unwrap();
    model[512..][..1 << 20].fill(0);
    model[2 << 20..].fill(0);
    assert!(fs::read(&first).unwrap() == model && fs::metadata(&first).unwrap().blocks() < 5000);
    fs::File::options().write(true).open(&first).unwrap().set_len(600).unwrap();
    fails_with(&mut disk, Request::read(512, block(0)), Sense::READ_ERROR);

    let connect = |lun| InitiatorOptions::new().lun(lun).connect(&rig.near, target.address());
    let mut disk = connect(1).unwrap();
    for change in
        [Request::write(0, block(7)), Request::zero(0, 512, true), Request::discard(0, 512)]
    {
        fails_with(&mut disk, change, Sense::WRITE_PROTECTED);
    }
    assert_eq!(contents(disk.run(Request::read(0, block(0))).unwrap()), [5; 512]);
    assert!(matches!(connect(2), Err(Error::NoSuchDisk(2))));
}

#[test]
fn a_file_is_served_whole_and_once_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let [path, link] = ["disk", "link"].map(|name| folder.path().join(name));
    let refusal = |path| Disk::open_read_only(path).err().unwrap().to_string();
    assert!(refusal(folder.path()).contains("neither a file nor"));
    for (size, message) in [(0, "empty"), (513, "513 bytes are not a whole number")] {
        fs::write(&path, vec![1; size]).unwrap();
        assert!(refusal(&path).contains(message) && fs::read(&path).unwrap().len() == size);
    }
    fs::write(&path, [1; 512]).unwrap();
    fs::hard_link(&path, &link).unwrap();
    let disk = Disk::open(&path).unwrap();
    assert!(refusal(&link).contains("being served already"));
    let info = disk.info().clone();
    drop(disk);
    // A process that another test is starting holds the lock until it executes.
    assert_eq!(eventually(|| Disk::open(&path).ok()).info(), &info);
}
