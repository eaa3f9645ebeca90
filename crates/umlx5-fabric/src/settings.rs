//! The choices that all members of a fabric share.

use std::collections::BTreeMap;
use std::fmt;

/// Named values, fixed when a fabric is made. The card gives them meaning, and leaves out those at
/// their defaults, so that equal cards have equal settings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Settings(BTreeMap<String, String>);

impl Settings {
    /// Sets a value. Neither part may hold a line break, nor the name an `=`.
    pub fn set(&mut self, name: &str, value: impl fmt::Display) {
        self.0.insert(name.to_owned(), value.to_string());
    }

    /// The names and values, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(crate) fn from_lines(text: &str) -> Self {
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Self(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    }

    pub(crate) fn to_lines(&self) -> String {
        self.iter().map(|(name, value)| format!("{name}={value}\n")).collect()
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_lines().trim_end().replace('\n', " ") {
            list if list.is_empty() => f.write_str("the default settings"),
            list => write!(f, "the settings {list:?}"),
        }
    }
}
