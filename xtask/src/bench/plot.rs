//! Bandwidth and latency against size, beside UCX. No size is a round one.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

use super::contenders::Contenders;
use super::measure::{Measure, Mode, UcxSetup};
use super::report::median;
use super::rows::iterations;
use super::verbs_rows::perftest;

const LENGTHS: [u32; 10] =
    [1, 61, 509, 4093, 30_011, 150_001, 1_000_003, 9_000_011, 100_000_007, (1 << 30) - 35];
/// Past this many, latency is only bandwidth again.
const LATENCY_LENGTHS: usize = 7;

/// From the palette of Okabe and Ito, which colour-blind readers can tell apart. Peers are grey.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(70, 70, 70),
    RGBColor(170, 170, 170),
];

#[derive(Clone, Copy)]
enum Curve {
    Perftest(&'static str),
    Ucx(&'static str, UcxSetup),
}

struct Panel {
    title: &'static str,
    curves: [Curve; 5],
    lengths: &'static [u32],
    iterations: fn(u32) -> u32,
    /// Of a length, and the seconds that it takes.
    figure: fn(f64, f64) -> f64,
    range: Range<f64>,
}

fn panels() -> [Panel; 2] {
    use Curve::{Perftest, Ucx};
    use UcxSetup::{SharedMemory, Tcp, TwoCopy};
    let bandwidth = Panel {
        title: "Bandwidth, GB/s (higher is better)",
        curves: [
            Perftest("ib_write_bw"),
            Perftest("ib_read_bw"),
            Perftest("ib_send_bw"),
            Ucx("tag_bw", SharedMemory),
            Ucx("tag_bw", TwoCopy),
        ],
        lengths: &LENGTHS,
        iterations,
        figure: |length, seconds| length / seconds / 1e9,
        range: 1e-3..1e2,
    };
    let latency = Panel {
        title: "Latency, µs (lower is better)",
        curves: [
            Perftest("ib_write_lat"),
            Perftest("ib_read_lat"),
            Perftest("ib_send_lat"),
            Ucx("tag_lat", SharedMemory),
            Ucx("tag_lat", Tcp),
        ],
        lengths: &LENGTHS[..LATENCY_LENGTHS],
        iterations: |length| (iterations(length) / 8).min(20_000),
        figure: |_, seconds| seconds * 1e6,
        range: 5e-2..2e3,
    };
    [bandwidth, latency]
}

impl Curve {
    fn measure(self, length: u32, iterations: u32) -> Measure {
        match self {
            Self::Perftest(program) => perftest(program, Mode::Plain, length, iterations),
            Self::Ucx(test, setup) => Measure::Ucx { test, length, iterations, setup },
        }
    }

    fn name(self) -> String {
        match self {
            Self::Perftest(program) => format!("{program}, umlx5"),
            Self::Ucx(..) => self.measure(1, 1).to_string(),
        }
    }
}

impl Panel {
    /// The figure of each curve at `length`, from runs that take turns.
    fn take(&self, contenders: &Contenders, length: u32, runs: u32) -> Result<Vec<f64>> {
        let measures = self.curves.map(|curve| curve.measure(length, (self.iterations)(length)));
        measures.iter().try_for_each(|measure| contenders.verify(measure))?;
        let mut figures = vec![Vec::new(); measures.len()];
        for _ in 0..runs {
            for (measure, figures) in measures.iter().zip(&mut figures) {
                figures.push((self.figure)(length.into(), contenders.take(measure)?));
            }
        }
        let medians: Vec<_> =
            figures.into_iter().map(median).collect::<Option<_>>().context("no run")?;
        println!("{length:>10} B: {medians:9.3?}");
        Ok(medians)
    }

    fn draw(&self, area: &DrawingArea<SVGBackend<'_>, Shift>, figures: &[Vec<f64>]) -> Result<()> {
        let lengths = || self.lengths.iter().copied().map(f64::from);
        let longest = lengths().fold(1.0, f64::max);
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, ("sans-serif", 20))
            .margin(20)
            .x_label_area_size(40)
            .y_label_area_size(45)
            .build_cartesian_2d((1.0..longest).log_scale(), self.range.clone().log_scale())?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .label_style(("sans-serif", 14))
            .x_desc("Bytes in a message")
            .x_label_formatter(&|length| format!("{length:.0e}"))
            .y_label_formatter(&|figure| format!("{}", (figure * 1e3).round() / 1e3))
            .draw()?;
        for (index, (curve, colour)) in self.curves.iter().zip(COLOURS).enumerate() {
            let (points, style) = (figures.iter().map(|all| all[index]), colour.stroke_width(2));
            chart
                .draw_series(LineSeries::new(lengths().zip(points), style).point_size(2))?
                .label(curve.name())
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let mut labels = chart.configure_series_labels();
        labels.position(SeriesLabelPosition::UpperLeft).background_style(WHITE);
        Ok(labels.label_font(("sans-serif", 14)).draw()?)
    }
}

pub(super) fn draw(contenders: &Contenders, runs: u32, file: &Path) -> Result<()> {
    let mut picture = String::new();
    let whole = SVGBackend::with_string(&mut picture, (1200, 500)).into_drawing_area();
    whole.fill(&WHITE)?;
    for (panel, area) in panels().iter().zip(whole.split_evenly((1, 2))) {
        println!("{}: {}", panel.title, panel.curves.map(Curve::name).join("; "));
        let figures = panel.lengths.iter().map(|&length| panel.take(contenders, length, runs));
        panel.draw(&area, &figures.collect::<Result<Vec<_>>>()?)?;
    }
    drop(whole);
    std::fs::write(file, picture).with_context(|| format!("cannot write {}", file.display()))
}
