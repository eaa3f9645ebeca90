//! Why a fabric cannot be used.

use std::io;
use std::path::{Path, PathBuf};

/// Why a fabric cannot be used. Each message is one line, with paths quoted.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error("cannot use fabric path {path:?}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
    #[error("fabric directory {path:?} belongs to another user (uid {owner})")]
    Foreign { path: PathBuf, owner: u32 },
    #[error("{0:?} holds other files, so it cannot be a fabric; name a new or empty directory")]
    Occupied(PathBuf),
    #[error(
        "fabric {path:?} was made by {found:?}, and this is {ours:?}; remove it or name another"
    )]
    Version { path: PathBuf, found: String, ours: &'static str },
    #[error("fabric {path:?} has {found}, not {wanted}; repeat its options or name another fabric")]
    Settings { path: PathBuf, found: String, wanted: String },
    #[error("the fabric has no {0} left")]
    Exhausted(&'static str),
}

impl Error {
    pub(crate) fn at<E: Into<io::Error>>(path: &Path) -> impl FnOnce(E) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause: cause.into() }
    }
}
