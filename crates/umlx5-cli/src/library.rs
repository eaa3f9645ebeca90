//! Putting the preloaded library, which this executable carries, where the loader can read it.
//!
//! It must be a file with a lasting name, since the program's descendants load it too. The name
//! holds a hash of the contents and the file appears by rename, so concurrent runs and different
//! builds share a folder safely. Whoever can change that file can run code as the user, so the
//! folder is private and nobody else can replace any folder above it.

use std::cmp::Reverse;
use std::env;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Mode;
use rustix::process::geteuid;

use crate::os;

/// The loader splits `LD_PRELOAD` at these, and has no way to quote them.
pub(crate) const PRELOAD_SEPARATORS: &[u8] = b": ";

const PREFIX: &str = "libumlx5-";

/// A build's file is removed when this many others were used since, and it has lain unused this
/// long.
const BUILDS_KEPT: usize = 4;
const GRACE: Duration = Duration::from_hours(7 * 24);

struct Library {
    hash: &'static str,
    bytes: &'static [u8],
}

#[cfg(not(clippy))]
static EMBEDDED: Library =
    Library { hash: env!("UMLX5_PRELOAD_HASH"), bytes: include_bytes!(env!("UMLX5_PRELOAD_PATH")) };
#[cfg(clippy)]
static EMBEDDED: Library = Library { hash: "", bytes: &[] };

/// Returns the library's path, in the first place that will serve.
pub(crate) fn install() -> Result<PathBuf> {
    let mut refusals = Vec::new();
    for parent in cache_parents() {
        match private_folder(&parent).and_then(|folder| EMBEDDED.install_in(&folder)) {
            Ok(path) => return Ok(path),
            Err(reason) => refusals.push(format!("{}: {reason:#}", parent.display())),
        }
    }
    bail!("nowhere to keep the preloaded library; set XDG_CACHE_HOME ({})", refusals.join("; "))
}

/// Whether `path` names some build of the library.
pub(crate) fn is_ours(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(PREFIX.as_bytes()))
}

fn cache_parents() -> impl Iterator<Item = PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let preferred = [
        variable("XDG_CACHE_HOME"),
        variable("HOME").map(|home| home.join(".cache")),
        variable("XDG_RUNTIME_DIR"),
        variable("TMPDIR"),
    ];
    preferred.into_iter().flatten().chain(["/tmp", "/var/tmp", "/dev/shm"].map(PathBuf::from))
}

/// Creates or checks our folder in `parent`, which is itself created if only it is missing.
fn private_folder(parent: &Path) -> Result<PathBuf> {
    if !parent.exists()
        && let Some(above) = parent.parent()
    {
        // Checked first, so that under `sudo` root leaves nothing in the user's home.
        create_folder(&trusted(above)?.join(parent.file_name().unwrap_or_default()))?;
    }
    let user = geteuid().as_raw();
    let folder = trusted(parent)?.join(format!("umlx5-lib-{user}"));
    create_folder(&folder)?;
    let status = fs::symlink_metadata(&folder)?;
    let is_shared = Mode::from_raw_mode(status.mode()).intersects(Mode::RWXG | Mode::RWXO);
    ensure!(
        status.is_dir() && status.uid() == user && !is_shared,
        "{} is not a folder private to this user",
        folder.display()
    );
    Ok(folder)
}

fn create_folder(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(Mode::RWXU.bits()).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result,
    }
}

/// Resolves `folder`, and checks that the loader can be given it and that others cannot replace it.
fn trusted(folder: &Path) -> Result<PathBuf> {
    let folder = folder.canonicalize()?;
    // The loader also expands words such as `$LIB`.
    let is_special = |byte| PRELOAD_SEPARATORS.contains(byte) || *byte == b'$';
    ensure!(
        !folder.as_os_str().as_bytes().iter().any(is_special),
        "LD_PRELOAD cannot hold a space, colon or dollar sign"
    );
    // In a user namespace, root's files may show under another number.
    let owners = [geteuid().as_raw(), 0, fs::metadata("/")?.uid()];
    for ancestor in folder.ancestors() {
        let status = fs::metadata(ancestor)?;
        let mode = Mode::from_raw_mode(status.mode());
        let is_open = mode.intersects(Mode::WGRP | Mode::WOTH) && !mode.contains(Mode::SVTX);
        ensure!(
            owners.contains(&status.uid()) && !is_open,
            "other users can change {}",
            ancestor.display()
        );
    }
    Ok(folder)
}

impl Library {
    fn install_in(&self, folder: &Path) -> Result<PathBuf> {
        // From a place that it cannot map, the loader only warns and runs the program without us.
        let check_loadable =
            |file: &File| os::check_loadable(file).context("code cannot be loaded from there");
        let path = folder.join(format!("{PREFIX}{}.so", self.hash));
        if let Ok(file) = &File::open(&path)
            && file.metadata()?.len() == self.bytes.len() as u64
        {
            check_loadable(file)?;
            // Records the use for `prune`, which cannot harm a read-only folder anyway.
            let _ = file.set_modified(SystemTime::now());
            return Ok(path);
        }
        let mut draft = tempfile::Builder::new().prefix(PREFIX).tempfile_in(folder)?;
        check_loadable(draft.as_file())?;
        draft.write_all(self.bytes)?;
        draft.as_file().sync_data()?;
        draft.persist(&path).map_err(|failure| failure.error)?;
        prune(folder)?;
        Ok(path)
    }
}

/// Removes old builds and abandoned drafts. Another run may be doing the same.
fn prune(folder: &Path) -> io::Result<()> {
    let mut files: Vec<_> = fs::read_dir(folder)?
        .flatten()
        .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
        .filter(|(_, path)| is_ours(path))
        .collect();
    files.sort_by_key(|&(used, _)| Reverse(used));
    for (used, path) in files.into_iter().skip(BUILDS_KEPT) {
        if used.elapsed().is_ok_and(|idle| idle > GRACE) {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs::Permissions;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use tempfile::TempDir;

    use super::*;

    const LIBRARY: Library = Library { hash: "new", bytes: b"code" };

    fn scratch() -> TempDir {
        tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir().unwrap()
    }

    fn refusal(parent: &Path) -> String {
        private_folder(parent).unwrap_err().to_string()
    }

    #[test]
    fn a_truncated_file_is_replaced() {
        let folder = scratch();
        let path = LIBRARY.install_in(folder.path()).unwrap();
        fs::write(&path, b"co").unwrap();
        assert_eq!(LIBRARY.install_in(folder.path()).unwrap(), path);
        assert_eq!(fs::read(path).unwrap(), LIBRARY.bytes);
    }

    #[test]
    fn only_builds_both_old_and_superseded_are_removed() {
        let folder = scratch();
        let survivors = |ages: &[Duration]| {
            for (index, &age) in ages.iter().enumerate() {
                let file = File::create(folder.path().join(format!("{PREFIX}{index}.so"))).unwrap();
                file.set_modified(SystemTime::now() - age).unwrap();
            }
            prune(folder.path()).unwrap();
            fs::read_dir(folder.path()).unwrap().count()
        };
        assert_eq!(survivors(&[GRACE / 2; BUILDS_KEPT + 2]), BUILDS_KEPT + 2);
        assert_eq!(survivors(&[GRACE * 2; BUILDS_KEPT + 2]), BUILDS_KEPT);
    }

    #[test]
    fn a_folder_that_others_could_change_is_refused() {
        let parent = scratch();
        let folder = private_folder(parent.path()).unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o770)).unwrap();
        assert!(refusal(parent.path()).contains("private"));

        fs::remove_dir(&folder).unwrap();
        symlink(parent.path(), &folder).unwrap();
        assert!(refusal(parent.path()).contains("private"));

        fs::set_permissions(parent.path(), Permissions::from_mode(0o777)).unwrap();
        assert!(refusal(parent.path()).contains("other users"));
    }

    #[test]
    fn a_path_that_the_loader_would_misread_is_refused() {
        let home = scratch();
        for name in ["a b", "a:b", "$LIB"] {
            assert!(refusal(&home.path().join(name)).contains("LD_PRELOAD"), "{name}");
        }
    }
}
