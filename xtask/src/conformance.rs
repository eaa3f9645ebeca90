//! `cargo xtask conformance`: rdma-core's own tests, held to a list of expected results.
//!
//! There is a list for each major version of the suite. A line has a test, its result and, unless that
//! is `pass`, our reason. The result `host` stands for a pass or a skip, as the machine decides. A second
//! list has the lines that differ on Ethernet.

use std::collections::{BTreeMap, BTreeSet};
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
    /// Run on only this link layer
    #[arg(long)]
    link: Option<Link>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Link {
    Infiniband,
    Ethernet,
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

pub(crate) fn run(options: &Options) -> Result<()> {
    setup::install_packages(&[setup::TO_RUN, PACKAGES].concat())?;
    let (mut base, mut passed, mut wrong) = (Results::new(), BTreeSet::new(), 0);
    for link in [Link::Infiniband, Link::Ethernet] {
        let (path, mut list) = (list_path(link)?, base.clone());
        if !options.update || path.exists() {
            let text = fs::read_to_string(&path).map_err(Into::into);
            list.extend(text.and_then(|text| parse(&text)).with_context(|| {
                format!("cannot read {}; --update makes one for a new version", path.display())
            })?);
        }
        if options.link.is_none_or(|only| only == link) {
            let found = run_suite(link, &options.filter)?;
            let with = |result| found.iter().filter(move |(_, entry)| entry.result == result);
            let [passes, skips, failures] = ["pass", "skip", "fail"].map(|it| with(it).count());
            println!("{link:?}: {passes} passed, {skips} skipped, {failures} failed");
            passed.extend(with("pass").map(|(name, _)| name.clone()));
            if options.update {
                merge(&mut list, &found, &options.filter);
                let mut own = list.clone();
                own.retain(|name, entry| base.get(name) != Some(entry));
                fs::write(&path, render(&own))?;
            }
            let differences = differences(&list, &found, &options.filter);
            differences.iter().for_each(|difference| println!("{link:?}: {difference}"));
            wrong += differences.len();
        }
        base = list;
    }
    println!("{} passed on at least one link layer", passed.len());
    ensure!(wrong == 0, "{wrong} results are not as listed in {}", our_folder().display());
    Ok(())
}

fn our_folder() -> PathBuf {
    xtask::workspace().join("xtask/conformance")
}

fn list_path(link: Link) -> Result<PathBuf> {
    let query = ["--show", "--showformat=${Version}", PACKAGES[0]];
    let version = job::run(Command::new("dpkg-query").args(query))?.stdout;
    let major = version.split('.').next().unwrap_or_default();
    let suffix = if link == Link::Ethernet { "-ethernet" } else { "" };
    Ok(our_folder().join(format!("rdma-core-{major}{suffix}.tsv")))
}

fn run_suite(link: Link, filter: &str) -> Result<Results> {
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

    let umlx5 = Umlx5::build_for_tests()?;
    let mut runner = umlx5.command(PYTHON);
    if link == Link::Ethernet {
        // The suite takes the first address of the port's network interface.
        runner = umlx5.on_ethernet("127.0.0.1");
        runner.arg(PYTHON);
    }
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
