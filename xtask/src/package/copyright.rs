//! The licences of umlx5, and of all that is compiled into it.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::metadata;

const HEAD: &str = "\
umlx5 is Copyright (c) 2027 The umlx5 contributors, and is licensed under MIT or
Apache-2.0, at your choice. Debian and Ubuntu also have the latter in
/usr/share/common-licenses/Apache-2.0.

It contains Rust's standard library, which is Copyright (c) The Rust Project
Contributors and offers the same choice, and the crates below. The numbers are
those of the texts that follow.

";

/// Lists each crate with its licence files, and gives each distinct text once.
pub(super) fn text() -> Result<String> {
    let (mut file, mut texts) = (String::from(HEAD), Vec::new());
    let ours = format!("umlx5 {}: {}", super::VERSION, env!("CARGO_PKG_LICENSE"));
    writeln!(file, "{ours} {:?}", gather(crate::workspace(), &mut texts)?)?;
    for package in metadata::compiled_in()? {
        let (name, version) = (package.name, package.version);
        let licence = package.license.with_context(|| format!("{name} names no licence"))?;
        let numbers = gather(&package.manifest_path.with_file_name(""), &mut texts)?;
        writeln!(file, "{name} {version}: {licence} {numbers:?}")?;
    }
    for (text, number) in texts.iter().zip(1..) {
        writeln!(file, "\n{:=^80}\n\n{}", format!(" {number} "), text.trim_matches('\n'))?;
    }
    Ok(file)
}

/// Adds the licence files in `folder` to `texts`, and returns their numbers there.
fn gather(folder: &Path, texts: &mut Vec<String>) -> Result<Vec<usize>> {
    let mut files = fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()?;
    files.retain(|file| {
        let name = file.file_name().to_string_lossy().to_uppercase();
        ["LICEN", "UNLICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|it| name.starts_with(it))
    });
    ensure!(!files.is_empty(), "{} has no licence file", folder.display());
    files.sort_by_key(fs::DirEntry::file_name);

    let mut numbers = Vec::new();
    for file in files {
        let text = fs::read_to_string(file.path())?.replace('\r', "");
        let same = |known: &String| known.split_whitespace().eq(text.split_whitespace());
        let index = texts.iter().position(same).unwrap_or(texts.len());
        if index == texts.len() {
            texts.push(text);
        }
        numbers.push(index + 1);
    }
    Ok(numbers)
}
