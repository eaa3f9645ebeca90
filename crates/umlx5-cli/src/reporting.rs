//! The options that say what programs report, and where.

use std::env;
use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use umlx5_soft::{BACKTRACE_VAR, EXPLAIN_VAR, LEAKS_VAR, LOG_VAR};

use crate::launch::Variables;

#[derive(clap::Args)]
pub(crate) struct ReportingOptions {
    /// Do not explain failures on standard error
    #[arg(long, short)]
    quiet: bool,

    /// Add every explanation and report to FILE, each as a line of JSON
    #[arg(long, value_name = "FILE")]
    log_json: Option<PathBuf>,

    /// Say where a key was registered and released. This slows registration down
    #[arg(long)]
    backtrace: bool,

    /// Report objects that are left when a device is closed or a process exits
    #[arg(long)]
    pub(crate) leaks: bool,
}

impl ReportingOptions {
    /// What is not given here is inherited.
    pub(crate) fn variables(&self) -> Result<Variables> {
        let log = self.log_json.as_ref().map(|path| {
            let opened = File::options().append(true).create(true).open(path);
            let absolute = opened.and_then(|_| std::path::absolute(path));
            absolute.with_context(|| format!("cannot log to {}", path.display()))
        });
        let chosen = [
            (EXPLAIN_VAR, self.quiet.then(|| "0".into()), Some("1".into())),
            (LOG_VAR, log.transpose()?.map(PathBuf::into_os_string), None),
            (LEAKS_VAR, self.leaks.then(|| "1".into()), None),
            (BACKTRACE_VAR, self.backtrace.then(|| "1".into()), None),
        ];
        let inherited = |name| env::var_os(name).filter(|value| !value.is_empty());
        let values = chosen.into_iter();
        Ok(values
            .filter_map(|(name, given, default)| {
                Some((name, given.or(inherited(name)).or(default)?))
            })
            .collect())
    }
}
