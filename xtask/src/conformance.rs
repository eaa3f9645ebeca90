//! `cargo xtask conformance`: rdma-core's own tests, held to a list of expected results.
//!
//! There is a list for each major version of the suite. A line has a test, its result and, unless that
//! is `pass`, our reason. The result `host` stands for a pass or a skip, as the machine decides.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;
use xtask::job;

use crate::setup;
use crate::umlx5::Umlx5;

const PACKAGES: &[&str] = &["python3-pyverbs", "python3-scapy", "iproute2"];
const SUITE: &str = "/usr/share/doc/rdma-core/tests";
/// The one that the package's modules are built for, whatever comes first on the path.
const PYTHON: &str = "/usr/bin/python3";
const HEADER: &str = "test\tresult\treason\n";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Run only the tests whose names hold this
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
    /// Write the results to the list, keeping its reasons
    #[arg(long)]
    update: bool,
}

/// A result, with our reason for it in a list, or with what the test said in a run.
#[derive(Clone, Debug, Default, PartialEq)]
struct Entry {
    result: String,
    text: String,
}

type Results = BTreeMap<String, Entry>;

impl Entry {
    fn allows(&self, found: &Self) -> bool {
        self.result == found.result || self.result == "host" && found.result != "fail"
    }
}

pub(crate) fn run(Options { filter, update }: &Options) -> Result<()> {
    setup::install_packages(&[setup::TO_RUN, PACKAGES].concat())?;
    let path = list_path()?;
    let mut list = match fs::read_to_string(&path) {
        Err(_) if *update && !path.exists() => Results::new(),
        text => text.map_err(Into::into).and_then(|text| parse(&text)).with_context(|| {
            format!("cannot read {}; --update makes one for a new version", path.display())
        })?,
    };
    let found = run_suite(filter)?;
    let count = |result| found.values().filter(|entry| entry.result == result).count();
    println!("{} passed, {} skipped, {} failed", count("pass"), count("skip"), count("fail"));
    if *update {
        merge(&mut list, &found, filter);
        fs::write(&path, render(&list))?;
    }
    let differences = differences(&list, &found, filter);
    differences.iter().for_each(|difference| println!("{difference}"));
    ensure!(differences.is_empty(), "{} tests are not as in {}", differences.len(), path.display());
    Ok(())
}

fn our_folder() -> PathBuf {
    xtask::workspace().join("xtask/conformance")
}

fn list_path() -> Result<PathBuf> {
    let query = ["--show", "--showformat=${Version}", PACKAGES[0]];
    let version = job::run(Command::new("dpkg-query").args(query))?.stdout;
    let major = version.split('.').next().unwrap_or_default();
    Ok(our_folder().join(format!("rdma-core-{major}.tsv")))
}

fn run_suite(filter: &str) -> Result<Results> {
    ensure!(
        Path::new(SUITE).join("run_tests.py").exists(),
        "the suite is not in {SUITE}; if dpkg is set to leave out documentation, undo that and \
         reinstall {}",
        PACKAGES[0]
    );
    let scratch = TempDir::with_prefix("umlx5-conformance-")?;
    let suite = scratch.path().join("tests");
    job::run(Command::new("cp").args(["--recursive", "--dereference", SUITE]).arg(&suite))?;
    job::run(Command::new("gunzip").arg("--recursive").arg(&suite))?;

    let umlx5 = Umlx5::build()?;
    let mut runner = umlx5.command(PYTHON);
    runner.arg(our_folder().join("runner.py")).arg(&suite).arg(filter).current_dir(&scratch);
    let output = runner.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the runner failed ({})", output.status);
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let entries = lines.map(|line| line.map(|(name, result, text)| (name, Entry { result, text })));
    let found = entries.collect::<Result<Results, _>>()?;
    ensure!(!found.is_empty(), "no test's name holds {filter:?}");
    Ok(found)
}

fn parse(text: &str) -> Result<Results> {
    let entry = |line: &str| {
        let mut fields = line.splitn(3, '\t').map(|field| field.trim().to_owned());
        let [name, result, text] = std::array::from_fn(|_| fields.next().unwrap_or_default());
        match &*result {
            "pass" | "skip" | "fail" | "host" => Ok((name, Entry { result, text })),
            _ => bail!("the line {line:?} has no result of pass, skip, fail or host"),
        }
    };
    text.lines().skip(1).filter(|line| !line.trim().is_empty()).map(entry).collect()
}

fn render(list: &Results) -> String {
    list.iter().fold(HEADER.to_owned(), |mut all, (name, Entry { result, text })| {
        let _ = writeln!(all, "{}", format!("{name}\t{result}\t{text}").trim_end());
        all
    })
}

fn merge(list: &mut Results, found: &Results, filter: &str) {
    list.retain(|name, _| !name.contains(filter) || found.contains_key(name));
    for (name, found) in found {
        let listed = list.entry(name.clone()).or_default();
        if !listed.allows(found) {
            listed.result.clone_from(&found.result);
        }
        if listed.result == "pass" {
            listed.text.clear();
        }
    }
}

fn differences(list: &Results, found: &Results, filter: &str) -> Vec<String> {
    let missing = list.keys().filter(|name| name.contains(filter) && !found.contains_key(*name));
    let differing = found.iter().filter_map(|(name, found)| {
        let problem = match list.get(name) {
            None => "is not listed".into(),
            Some(listed) if !listed.allows(found) => format!("is listed as {}", listed.result),
            Some(listed) if listed.result != "pass" && listed.text.is_empty() => {
                "needs a reason".into()
            }
            Some(_) => return None,
        };
        Some(format!("{name} {problem}, and gave {}: {}", found.result, found.text.trim_end()))
    });
    missing.map(|name| format!("{name} is not in the suite")).chain(differing).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn results(lines: &str) -> Results {
        parse(&format!("{HEADER}{}", lines.replace(' ', "\t").replace(',', "\n"))).unwrap()
    }

    #[test]
    fn any_difference_and_any_missing_reason_is_reported() {
        let list = results("a pass,b skip why,c host why,d host why,e skip,f pass,h fail why");
        let found = results("a skip,b pass,c pass,d fail,e skip,g pass,h fail");
        let named = |filter| -> String {
            differences(&list, &found, filter).iter().map(|line| &line[..1]).collect()
        };
        assert_eq!([named(""), named("a")], ["fabdeg", "abdeg"]);
    }

    #[test]
    fn an_update_keeps_reasons_and_tests_outside_the_filter() {
        let mut list = results("a1 fail why,a2 skip why,a3 host why,a4 pass,b skip why");
        merge(&mut list, &results("a1 skip said,a2 pass,a3 skip,a5 skip said"), "a");
        let updated = results("a1 skip why,a2 pass,a3 host why,a5 skip,b skip why");
        assert_eq!(parse(&render(&list)).unwrap(), updated);
    }
}
