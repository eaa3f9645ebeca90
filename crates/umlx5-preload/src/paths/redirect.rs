//! Which paths belong to the device, and where the fabric keeps them.
//!
//! Each [`GRAFTS`] entry lives at the same path under the fabric's directory. A path that might lead
//! into one, or out again, is resolved here step by step as the kernel would if they were in place.
//! Every other path costs a scan of its text. Nothing here allocates or calls libc.

use std::ffi::c_int;
use std::io::Write;

use rustix::fs::{CWD, readlinkat_raw};
use rustix::io::Errno;
use umlx5_uverbs::sysfs::{self, GRAFTS};

use super::PathBuffer;

/// The links on the way to the device's files are few and short. Others are left to the kernel.
const MAX_NESTED_LINKS: u8 = 8;
const MAX_LINK: usize = 128;

fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
}

/// Whether `path` is worth resolving. A relative one may start among the device's files, and then
/// matters only if it leaves them or names one whose contents change.
pub(super) fn may_matter(path: &[u8]) -> bool {
    names(path).any(|name| {
        GRAFTS.iter().any(|graft| name.starts_with(graft.prefix.as_bytes()))
            || (name == b".." && !path.starts_with(b"/"))
            || sysfs::is_counter(name)
    })
}

fn is_grafted(path: &[u8]) -> bool {
    GRAFTS.iter().any(|graft| {
        let name = path.strip_prefix(graft.parent.as_bytes()).and_then(|it| it.strip_prefix(b"/"));
        name.is_some_and(|name| name.starts_with(graft.prefix.as_bytes()))
    })
}

/// What the program calls `path`, if that is one of the device's files in `fabric`.
pub(super) fn as_shown<'a>(fabric: &[u8], path: &'a [u8]) -> Option<&'a [u8]> {
    path.strip_prefix(fabric).filter(|shown| is_grafted(shown))
}

/// Writes the path of an open directory, or of `AT_FDCWD`, and returns its length.
pub(super) fn path_of(directory: c_int, buffer: &mut [u8]) -> Option<usize> {
    let mut link = [0; 48];
    match directory {
        libc::AT_FDCWD => write!(&mut link[..], "/proc/thread-self/cwd"),
        _ => write!(&mut link[..], "/proc/thread-self/fd/{directory}"),
    }
    .ok()?;
    readlinkat_raw(CWD, std::ffi::CStr::from_bytes_until_nul(&link).ok()?, buffer).ok()
}

/// A walk along a path.
pub(super) struct Walk<'a> {
    fabric: &'a [u8],
    /// Where the kernel has what was reached, with no link in it but the last name. Empty at the root.
    at: PathBuffer,
    met_the_device: bool,
    /// One of the device's files was missing, so the kernel is left to refuse the rest.
    lost: bool,
}

impl<'a> Walk<'a> {
    pub(super) fn new(fabric: &'a [u8]) -> Self {
        Self { fabric, at: PathBuffer::EMPTY, met_the_device: false, lost: false }
    }

    /// The path to give the kernel in place of `path`, unless that is right as it is.
    pub(super) fn resolve(&mut self, directory: c_int, path: &[u8]) -> Option<&PathBuffer> {
        if !path.starts_with(b"/") {
            self.at.fill(|buffer| path_of(directory, buffer))?;
            match self.at.as_bytes() {
                b"/" => self.at.truncate(0),
                [b'/', ..] => self.met_the_device = self.is_inside(),
                _ => return None,
            }
        }
        let wants_directory = path.ends_with(b"/") || path.ends_with(b"/.");
        self.follow(path, wants_directory, MAX_NESTED_LINKS)?;
        if wants_directory || self.at.as_bytes().is_empty() {
            self.at.push(b"/")?;
        }
        self.met_the_device.then_some(&self.at)
    }

    fn follow(&mut self, path: &[u8], through_last: bool, links_left: u8) -> Option<()> {
        if path.starts_with(b"/") {
            self.at.truncate(0);
        }
        let mut names = names(path).peekable();
        while let Some(name) = names.next() {
            if name == b".." && !self.lost {
                self.go_up()?;
                continue;
            }
            self.go_down(name)?;
            if through_last || names.peek().is_some() {
                let mut target = [0; MAX_LINK];
                match readlinkat_raw(CWD, self.at.as_c_str(), &mut target[..]) {
                    Ok(MAX_LINK) => return None,
                    Ok(len) => {
                        self.go_up()?;
                        self.follow(&target[..len], true, links_left.checked_sub(1)?)?;
                    }
                    Err(Errno::INVAL) => {}
                    // A graft's parent may well be missing, as where sysfs is not mounted.
                    Err(_) => self.lost |= self.is_inside(),
                }
            }
        }
        Some(())
    }

    fn is_inside(&self) -> bool {
        as_shown(self.fabric, self.at.as_bytes()).is_some()
    }

    fn go_down(&mut self, name: &[u8]) -> Option<()> {
        self.at.push(b"/")?;
        self.at.push(name)?;
        if !self.is_inside() && is_grafted(self.at.as_bytes()) {
            self.at.splice(0..0, self.fabric)?;
        }
        self.met_the_device |= self.is_inside();
        Some(())
    }

    fn go_up(&mut self) -> Option<()> {
        let was_inside = self.is_inside();
        self.at.truncate(self.at.as_bytes().iter().rposition(|&byte| byte == b'/').unwrap_or(0));
        if was_inside && !self.is_inside() {
            self.at.splice(0..self.fabric.len(), b"")?;
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::symlink;

    use super::*;

    const CARD: &str = "/sys/devices/pci75f5:00/card";

    /// What `path` becomes from the directory `start`. In each, `@` stands for the fabric.
    fn redirected(start: &str, path: &str) -> Option<String> {
        let folder = tempfile::tempdir().unwrap();
        let fabric = folder.path().canonicalize().unwrap().to_str().unwrap().to_owned();
        fs::create_dir_all(format!("{fabric}{CARD}/ports")).unwrap();
        fs::create_dir_all(format!("{fabric}/sys/class/infiniband")).unwrap();
        symlink("../../devices/pci75f5:00/card", format!("{fabric}/sys/class/infiniband/mlx5_0"))
            .unwrap();
        let start = File::open(start.replace('@', &fabric)).unwrap();
        let mut walk = Walk::new(fabric.as_bytes());
        may_matter(path.as_bytes()).then_some(())?;
        let found = walk.resolve(start.as_raw_fd(), path.as_bytes())?;
        Some(found.as_c_str().to_str().unwrap().replace(&fabric, "@"))
    }

    #[test]
    fn paths_lead_in_and_out_however_they_are_typed() {
        for (start, path, wanted) in [
            ("/", "/sys/class/infiniband", "@/sys/class/infiniband"),
            ("/", "//sys//class/./infiniband//mlx5_0", "@/sys/class/infiniband/mlx5_0"),
            ("/", "/sys/class/infiniband/mlx5_0/", &format!("@{CARD}/")),
            ("/", "sys/class/infiniband/mlx5_0/ports", &format!("@{CARD}/ports")),
            ("/", "/sys/class/infiniband/mlx5_0/..", "@/sys/devices/pci75f5:00"),
            ("/", "/sys/class/infiniband/../net", "/sys/class/net"),
            ("/", "/sys/class/infiniband/no/../..", "@/sys/class/infiniband/no/../.."),
            ("/dev", "infiniband/uverbs0", "@/dev/infiniband/uverbs0"),
            ("/proc", "../dev/infiniband", "@/dev/infiniband"),
            ("@/sys/class/infiniband", "..", "/sys/class"),
            ("@/sys/class/infiniband", "../../..", "/"),
        ] {
            assert_eq!(redirected(start, path).as_deref(), Some(wanted), "{path} from {start}");
        }
    }

    #[test]
    fn other_paths_are_left_alone() {
        for (start, path) in [
            ("/", ""),
            ("/", "/sys/class"),
            ("/", "/sys/class/net/infiniband"),
            ("/", "/devices/infiniband"),
            ("/proc", "dev/infiniband"),
            ("/proc", "../dev"),
            ("@/sys/class", ".."),
        ] {
            assert_eq!(redirected(start, path), None, "{path} from {start}");
        }
    }
}
