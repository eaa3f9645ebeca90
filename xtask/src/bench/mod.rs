//! `cargo xtask bench`: our figures beside the peers', taken in turns in one run.

mod api_rows;
mod contenders;
mod measure;
mod offload_rows;
mod plot;
mod report;
mod roce_rows;
mod rows;
mod shape_rows;
mod srp_rows;
mod verbs_rows;

use std::num::NonZeroU32;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::contenders::Contenders;
pub(crate) use self::contenders::compile_device_probes;
use self::report::Runs;
use self::rows::Row;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Only the rows whose work or peer contains this text
    filter: Option<String>,
    /// How many times to run each contender
    #[arg(long, value_name = "N", default_value = "5")]
    runs: NonZeroU32,
    /// Instead of the table, draw bandwidth and latency against size in this SVG file
    #[arg(long, value_name = "FILE", conflicts_with = "filter")]
    plot: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if let Some(file) = &options.plot {
        return plot::draw(&Contenders::prepare()?, options.runs.get(), file);
    }
    let mut rows = rows::all();
    rows.extend(shape_rows::all());
    rows.extend(verbs_rows::all());
    rows.extend(offload_rows::all());
    rows.extend(api_rows::all());
    rows.extend(srp_rows::all());
    rows.extend(roce_rows::all());
    if let Some(filter) = &options.filter {
        rows.retain(|row| {
            row.peer.iter().chain([&row.ours]).any(|m| m.to_string().contains(filter))
        });
        ensure!(!rows.is_empty(), "no row mentions '{filter}'");
    }
    let contenders = Contenders::prepare()?;
    println!("UCX {}; runs of each contender: {}\n", contenders.ucx_version()?, options.runs);
    println!("{}", report::heading());

    let (mut met, mut missed, mut failed) = (0, 0, 0);
    for row in &rows {
        let runs = measure_row(&contenders, row, options.runs.get()).unwrap_or_else(|error| {
            eprintln!("xtask: {}: {error:#}", row.ours);
            failed += 1;
            Runs::default()
        });
        println!("{}", report::line(row, &runs));
        match runs.meet(row.target) {
            Some(true) => met += 1,
            Some(false) => missed += 1,
            None => {}
        }
    }
    println!("\n{}\n\nTargets met: {met}; missed: {missed}.", report::LEGEND);
    ensure!(failed == 0, "rows that could not be measured: {failed}");
    Ok(())
}

fn measure_row(contenders: &Contenders, row: &Row, count: u32) -> Result<Runs> {
    contenders.verify(&row.ours)?;
    let mut runs = Runs::default();
    let mut peer = row.peer.as_ref();
    for _ in 0..count {
        runs.crossings.push(contenders.crossing_time()?);
        runs.ours.push(contenders.take(&row.ours)?);
        let Some(measure) = peer else { continue };
        runs.crossings.push(contenders.crossing_time()?);
        match contenders.take(measure) {
            Ok(figure) => runs.peer.push(figure),
            // Our own figure still stands: locking a gibibyte, for one, takes privilege.
            Err(error) => {
                eprintln!("xtask: {measure}: {error:#}");
                runs.peer.clear();
                peer = None;
            }
        }
    }
    Ok(runs)
}
