//! Telling which disk is behind a block device's node, since a node can lead to another at any time.

use std::fs;
use std::path::Path;

use rustix::fs::{major, minor};

/// What sets the disk or partition with `number` apart from every other, as the `sys` and `proc` under
/// `root` have it. `None` if they cannot say.
pub(super) fn name(root: &Path, number: u64) -> Option<Vec<u8>> {
    let node = root.join(format!("sys/dev/block/{}:{}", major(number), minor(number)));
    // Only a partition has a start, and its folder lies in its disk's.
    let start = attribute(&node, "start");
    let disk = if start.is_some() { node.join("..") } else { node };
    // NVMe has the first, and SCSI the second. That of a card reader is the same for every card.
    let wwid = attribute(&disk, "wwid").or_else(|| attribute(&disk, "device/wwid"));
    let is_removable = attribute(&disk, "removable").is_some_and(|flag| flag == b"1");
    let mut parts = match wwid.filter(|_| !is_removable) {
        Some(wwid) => vec![wwid],
        // Linux numbers each medium that it meets, and starts again when it boots.
        None => {
            vec![attribute(&disk, "diskseq")?, attribute(root, "proc/sys/kernel/random/boot_id")?]
        }
    };
    parts.extend(start);
    Some(parts.join(&0))
}

/// A disk with no name still has the file for it, which is empty or cannot be read.
fn attribute(folder: &Path, name: &str) -> Option<Vec<u8>> {
    let value = fs::read(folder.join(name)).ok()?.trim_ascii().to_vec();
    (!value.is_empty()).then_some(value)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use rustix::fs::makedev;

    use super::*;

    const BOOT: &str = "proc/sys/kernel/random/boot_id";

    /// The names of a disk and its partition on a machine with these files, of which the last counts.
    fn names(files: &[(&str, &str)]) -> [Option<Vec<u8>>; 2] {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        for (file, value) in [(BOOT, "a"), ("sdb/sdb1/start", "2048")].iter().chain(files) {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), format!("{value}\n")).unwrap();
        }
        fs::create_dir_all(root.join("sys/dev/block")).unwrap();
        symlink("../../../sdb", root.join("sys/dev/block/8:16")).unwrap();
        symlink("../../../sdb/sdb1", root.join("sys/dev/block/8:17")).unwrap();
        [16, 17].map(|minor| name(root, makedev(8, minor)))
    }

    /// Whether `change` renames the disk, and the partition.
    fn renames(files: &[(&str, &str)], change: (&str, &str)) -> [bool; 2] {
        let (old, new) = (names(files), names(&[files, &[change]].concat()));
        assert_ne!(old[0], old[1]);
        [0, 1].map(|index| old[index].as_ref().unwrap() != new[index].as_ref().unwrap())
    }

    #[test]
    fn a_worldwide_name_outlasts_a_boot_and_a_partition_adds_its_start() {
        for wwid in ["sdb/wwid", "sdb/device/wwid"] {
            let files = [(wwid, "naa.1"), ("sdb/diskseq", "1"), ("sdb/removable", "0")];
            assert_eq!(renames(&files, (wwid, "naa.2")), [true; 2]);
            assert_eq!(renames(&files, ("sdb/diskseq", "2")), [false; 2]);
            assert_eq!(renames(&files, (BOOT, "b")), [false; 2]);
            assert_eq!(renames(&files, ("sdb/sdb1/start", "4096")), [false, true]);
        }
    }

    #[test]
    fn any_other_medium_is_known_by_its_number_in_this_boot() {
        let reader = [("sdb/device/wwid", "naa.1"), ("sdb/removable", "1")];
        for kind in [&[][..], &[("sdb/device/wwid", "")], &reader] {
            let files = [kind, &[("sdb/diskseq", "1")]].concat();
            assert_eq!(renames(&files, ("sdb/diskseq", "1")), [false; 2]);
            assert_eq!(renames(&files, ("sdb/diskseq", "2")), [true; 2]);
            assert_eq!(renames(&files, (BOOT, "b")), [true; 2]);
            assert_eq!(names(kind), [None, None]);
        }
    }
}
