//! How a failure reaches the user: one line on standard error, and an exit status.
//!
//! The statuses are those of `env` and `timeout`, which leave the low ones to the command. The line
//! may quote the user's text, so control characters in it are escaped.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::error::{ContextKind, ContextValue};

const OUR_FAILURE: i32 = 125;
const NOT_EXECUTABLE: i32 = 126;
const NOT_FOUND: i32 = 127;

pub(crate) struct Failure {
    status: i32,
    message: String,
}

impl Failure {
    pub(crate) fn usage(error: &clap::Error) -> Self {
        // The first paragraph says what is wrong; the rest repeats the help.
        let text = error.to_string();
        let lines: Vec<_> =
            text.lines().map(str::trim).take_while(|line| !line.is_empty()).collect();
        let problem = lines.join(" ");
        let nearest = [ContextKind::SuggestedArg, ContextKind::SuggestedSubcommand]
            .into_iter()
            .find_map(|kind| match error.get(kind)? {
                // The best comes last.
                ContextValue::Strings(names) => names.last().cloned(),
                name => Some(name.to_string()),
            });
        let advice = nearest.map_or("try --help".into(), |name| format!("did you mean {name}?"));
        let message = format!("{} ({advice})", problem.trim_start_matches("error: "));
        Self { status: OUR_FAILURE, message }
    }

    /// `program` could not be started.
    pub(crate) fn exec(program: &OsStr, error: &io::Error) -> Self {
        let path = program.as_bytes().contains(&b'/').then_some(Path::new(program));
        let (status, cause) = match error.kind() {
            io::ErrorKind::NotFound if path.is_some_and(Path::exists) => {
                (NOT_EXECUTABLE, "its interpreter was not found".into())
            }
            io::ErrorKind::NotFound => (NOT_FOUND, "command not found".into()),
            _ if path.is_some_and(Path::is_dir) => (NOT_EXECUTABLE, "it is a directory".into()),
            _ => (NOT_EXECUTABLE, error.to_string()),
        };
        Self { status, message: format!("cannot run '{}': {cause}", program.display()) }
    }

    /// Prints the line and returns the exit status.
    pub(crate) fn report(&self) -> i32 {
        say(&self.message);
        self.status
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self { status: OUR_FAILURE, message: format!("{error:#}") }
    }
}

/// Prints one line on standard error.
pub(crate) fn say(message: &str) {
    // The status still tells a caller who has closed standard error.
    let _ = io::stderr().write_all(format!("umlx5: {}\n", printable(message)).as_bytes());
}

/// Keeps only an error's own line, for one that names its cause and also chains to it.
pub(crate) fn one_line(error: impl std::error::Error) -> anyhow::Error {
    anyhow::anyhow!("{error}")
}

pub(crate) fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_letters_are_not() {
        assert_eq!(printable("é'\n\x1b[2J\u{9b}"), r"é'\n\u{1b}[2J\u{9b}");
    }

    #[test]
    fn statuses_tell_missing_from_unusable() {
        let status = |program: &str, kind: io::ErrorKind| {
            Failure::exec(program.as_ref(), &kind.into()).status
        };
        assert_eq!(status("no-such-command", io::ErrorKind::NotFound), NOT_FOUND);
        assert_eq!(status("/bin/sh", io::ErrorKind::NotFound), NOT_EXECUTABLE);
        assert_eq!(status("/", io::ErrorKind::PermissionDenied), NOT_EXECUTABLE);
    }
}
