//! The directory that a fabric is.
//!
//! Its `settings` file appears whole, by a link, and never changes. The first line names the
//! version, since all that members share is laid out as this build lays it out.

use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::Access;

use crate::{Error, Settings};

/// The variable through which `umlx5 run` names its fabric to the programs under it.
pub const FABRIC_VAR: &str = "UMLX5_FABRIC";

/// Raise the last number with every change to a shared layout or to its meaning.
const VERSION: &str = concat!("umlx5 ", env!("CARGO_PKG_VERSION"), " layout 2");
const SETTINGS_FILE: &str = "settings";
const PRIVATE: u32 = 0o700;

/// The directory through which the members of one software card meet.
#[derive(Clone, Debug)]
pub struct Fabric {
    path: Arc<Path>,
    settings: Settings,
}

impl Fabric {
    /// Makes or checks the fabric in `directory`, or else this user's default one for `settings`.
    pub fn open(directory: Option<&Path>, settings: &Settings) -> Result<Self, Error> {
        let path = match directory {
            Some(directory) => directory.to_owned(),
            None => default_path(settings)?,
        };
        DirBuilder::new().recursive(true).mode(PRIVATE).create(&path).map_err(|cause| {
            let is_file = cause.kind() == ErrorKind::AlreadyExists;
            Error::at(&path)(if is_file { rustix::io::Errno::NOTDIR.into() } else { cause })
        })?;
        check_owner(&path, &fs::metadata(&path).map_err(Error::at(&path))?)?;
        let writable = Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK;
        rustix::fs::access(&path, writable).map_err(Error::at(&path))?;
        found(&path, settings)?;

        let fabric = Self::join(&path)?;
        if fabric.settings != *settings {
            let (found, wanted) = (fabric.settings.to_string(), settings.to_string());
            return Err(Error::Settings { path, found, wanted });
        }
        Ok(fabric)
    }

    /// Opens a fabric that exists, and takes its settings.
    pub fn join(directory: &Path) -> Result<Self, Error> {
        let path = directory.canonicalize().map_err(Error::at(directory))?;
        let metadata = fs::metadata(&path).map_err(Error::at(&path))?;
        check_owner(&path, &metadata)?;
        let file = path.join(SETTINGS_FILE);
        let text = fs::read_to_string(&file).map_err(Error::at(&file))?;
        let (version, settings) = text.split_once('\n').unwrap_or((&text, ""));
        if version != VERSION {
            return Err(Error::Version { path, found: version.to_owned(), ours: VERSION });
        }
        if metadata.mode() & 0o777 != PRIVATE {
            make_private(&path)?;
        }
        Ok(Self { path: path.into(), settings: Settings::from_lines(settings) })
    }

    /// This user's default fabrics of this version, whatever their settings.
    pub fn defaults() -> Result<Vec<Self>, Error> {
        let home = default_home()?;
        let entries = fs::read_dir(&home).map_err(Error::at(&home))?.flatten();
        Ok(entries.filter_map(|entry| Self::join(&entry.path()).ok()).collect())
    }

    /// The directory, as an absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What the fabric was made with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }
}

/// Not under `XDG_RUNTIME_DIR`: two terminals, or a shell and a service, often disagree on that.
fn default_home() -> Result<PathBuf, Error> {
    let home = PathBuf::from(format!("/dev/shm/umlx5-{}", rustix::process::geteuid().as_raw()));
    unless_exists(DirBuilder::new().mode(PRIVATE).create(&home)).map_err(Error::at(&home))?;
    // Anyone may create this name, so a link must be the user's own too.
    check_owner(&home, &fs::symlink_metadata(&home).map_err(Error::at(&home))?)?;
    Ok(home)
}

fn default_path(settings: &Settings) -> Result<PathBuf, Error> {
    let mut hasher = DefaultHasher::new();
    (VERSION, settings).hash(&mut hasher);
    Ok(default_home()?.join(format!("{:016x}", hasher.finish())))
}

/// Turns an empty directory into a fabric. Of several founders at once, one wins.
fn found(path: &Path, settings: &Settings) -> Result<(), Error> {
    let file = path.join(SETTINGS_FILE);
    // Listed first: by the time that a rival founder's files show, its settings exist.
    let mut entries = fs::read_dir(path).map_err(Error::at(path))?.flatten();
    let occupied = entries.any(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".tmp"));
    if file.exists() {
        return Ok(());
    } else if occupied {
        return Err(Error::Occupied(path.to_owned()));
    }
    make_private(path)?;
    let mut draft = tempfile::NamedTempFile::new_in(path).map_err(Error::at(path))?;
    write!(draft.as_file_mut(), "{VERSION}\n{}", settings.to_lines()).map_err(Error::at(path))?;
    unless_exists(fs::hard_link(draft.path(), &file)).map_err(Error::at(&file))
}

fn make_private(path: &Path) -> Result<(), Error> {
    fs::set_permissions(path, Permissions::from_mode(PRIVATE)).map_err(Error::at(path))
}

fn check_owner(path: &Path, metadata: &fs::Metadata) -> Result<(), Error> {
    match metadata.uid() {
        owner if owner == rustix::process::geteuid().as_raw() => Ok(()),
        owner => Err(Error::Foreign { path: path.to_owned(), owner }),
    }
}

fn unless_exists(result: io::Result<()>) -> io::Result<()> {
    result
        .or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_directory_becomes_private() {
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
        Fabric::open(Some(directory.path()), &Settings::default()).unwrap();
        assert_eq!(fs::metadata(&directory).unwrap().mode() & 0o777, PRIVATE);
    }

    #[test]
    fn a_directory_of_other_files_is_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("notes"), "mine").unwrap();
        let refused = Fabric::open(Some(directory.path()), &Settings::default());
        assert!(matches!(refused, Err(Error::Occupied(_))));
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }

    #[test]
    fn other_settings_and_other_versions_are_refused() {
        let directory = tempfile::tempdir().unwrap();
        let mut settings = Settings::default();
        settings.set("card", "connectx-5");
        Fabric::open(Some(directory.path()), &settings).unwrap();
        assert_eq!(Fabric::join(directory.path()).unwrap().settings(), &settings);

        let refused = Fabric::open(Some(directory.path()), &Settings::default()).unwrap_err();
        assert!(refused.to_string().contains("card=connectx-5"), "{refused}");
        fs::write(directory.path().join(SETTINGS_FILE), "umlx5 0.0.1 layout 0\n").unwrap();
        assert!(matches!(Fabric::join(directory.path()), Err(Error::Version { .. })));
    }
}
