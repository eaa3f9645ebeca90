//! What Cargo knows of our crates and their dependencies.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;

use crate::job;

const PLATFORM: &str = "x86_64-unknown-linux-gnu";

/// A crate, as `cargo metadata` describes it.
#[derive(Deserialize)]
pub(crate) struct Package {
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) license: Option<String>,
    pub(crate) manifest_path: PathBuf,
    /// Ours have none.
    source: Option<String>,
    #[cfg(test)]
    dependencies: Vec<tests::Dependency>,
}

fn ask_cargo(question: &str) -> Result<String> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(crate::workspace()).args(question.split(' ')).arg("--locked");
    Ok(job::run(&mut cargo)?.stdout)
}

/// Every crate that a build or a test can use, ours included.
fn packages() -> Result<Vec<Package>> {
    #[derive(Deserialize)]
    struct Metadata {
        packages: Vec<Package>,
    }
    let question =
        format!("metadata --format-version 1 --all-features --filter-platform {PLATFORM}");
    Ok(serde_json::from_str::<Metadata>(&ask_cargo(&question)?)?.packages)
}

/// Other people's crates that are compiled into `umlx5`, or into the library that it carries.
pub(crate) fn compiled_in() -> Result<Vec<Package>> {
    let tree = ask_cargo(
        "tree --package umlx5-cli --package umlx5-preload --edges normal,no-proc-macro --prefix none",
    )?;
    let mut packages = packages()?;
    packages.retain(|package| {
        let words = [&package.name, &format!("v{}", package.version)];
        package.source.is_some() && tree.lines().any(|line| line.split(' ').take(2).eq(words))
    });
    Ok(packages)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::fs;

    use spdx::{Expression, Licensee, ParseMode};

    use super::*;

    /// Those that ask no more of a binary's distributor than to pass a notice on.
    const ALLOWED: [&str; 5] = ["Apache-2.0", "ISC", "MIT", "NCSA", "Unicode-3.0"];

    #[derive(Deserialize)]
    pub(super) struct Dependency {
        name: String,
        kind: Option<String>,
        path: Option<PathBuf>,
    }

    fn is_allowed(licence: &str) -> bool {
        let allowed = ALLOWED.map(|name| Licensee::parse(name).unwrap());
        // Older crates write `MIT/Apache-2.0`.
        Expression::parse_mode(licence, ParseMode::LAX).is_ok_and(|expression| {
            expression.evaluate(|asked| allowed.iter().any(|licensee| licensee.satisfies(asked)))
        })
    }

    #[test]
    fn every_licence_is_allowed() -> Result<()> {
        assert!(!is_allowed("(MIT OR Apache-2.0) AND GPL-3.0-only"));
        for Package { name, license, .. } in packages()? {
            assert!(license.as_deref().is_some_and(is_allowed), "{name} is under {license:?}");
        }
        Ok(())
    }

    /// The table of crates starts with the lowest, and its second column has what each uses.
    #[test]
    fn each_crate_uses_only_the_lower_ones_that_the_architecture_names() -> Result<()> {
        let page = fs::read_to_string(crate::workspace().join("docs/architecture.md"))?;
        let mut ours = packages()?;
        ours.retain(|package| package.manifest_path.starts_with(crate::workspace().join("crates")));
        let short = |name: &str| name.trim_matches([' ', '`']).replace("umlx5-", "");

        let mut lower = BTreeSet::new();
        for row in page.lines().filter(|line| line.starts_with("| `umlx5")) {
            let cells = Vec::from_iter(row.split('|'));
            let name = short(cells[1]);
            let named: BTreeSet<_> = cells[2].split('`').skip(1).step_by(2).map(short).collect();
            let package = ours.iter().find(|package| short(&package.name) == name).expect(row);
            let used = (package.dependencies.iter())
                .filter(|used| used.path.is_some() && used.kind.as_deref() != Some("dev"));
            assert_eq!(BTreeSet::from_iter(used.map(|used| short(&used.name))), named, "{name}");
            assert!(named.is_subset(&lower), "{name} uses a crate above it");
            lower.insert(name);
        }
        assert_eq!(lower, ours.iter().map(|package| short(&package.name)).collect());
        Ok(())
    }
}
