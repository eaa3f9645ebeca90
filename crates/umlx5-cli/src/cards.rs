//! `umlx5 cards`: a table with a column for each model and a row for each capability.

use std::io::{self, Write};

use anyhow::Result;
use umlx5_nic::model::{KNOBS, MODELS};

pub(crate) fn list() -> Result<()> {
    let mut out = io::stdout().lock();
    let width = KNOBS.iter().map(|knob| knob.name.len()).max().unwrap_or_default();
    write!(out, "{:width$}", "capability")?;
    for model in MODELS {
        write!(out, "  {}", model.name)?;
    }
    writeln!(out, "  range  meaning")?;
    for knob in KNOBS {
        write!(out, "{:width$}", knob.name)?;
        for model in MODELS {
            write!(out, "  {:1$}", knob.value(&model.capabilities()), model.name.len())?;
        }
        writeln!(out, "  {:>5}  {}", format!("{}-{}", knob.range.0, knob.range.1), knob.meaning)?;
    }
    let default = MODELS[0].name;
    writeln!(
        out,
        "\nChoose with `umlx5 run --card NAME --cap NAME=VALUE`. The default is {default}."
    )?;
    Ok(())
}
