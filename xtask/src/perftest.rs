//! perftest's command line and its report.

use anyhow::{Context, Result};

fn measures_bandwidth(program: &str) -> bool {
    program.ends_with("_bw")
}

/// The size and count, and otherwise only options that affect the report.
pub(crate) fn arguments(program: &str, length: u32, iterations: u32) -> Vec<String> {
    // Finding the peak takes time quadratic in the iterations.
    let no_peak = if measures_bandwidth(program) { "--noPeak" } else { "" };
    let line = format!("-s {length} -n {iterations} -F {no_peak}");
    line.split_whitespace().map(String::from).collect()
}

/// The mean time for one message.
///
/// The bandwidth column counts MiB, whichever unit it names. The message rate has too few digits.
pub(crate) fn seconds_each(program: &str, report: &str) -> Result<f64> {
    const MIB: f64 = 1_048_576.0;
    const BYTES: usize = 0;
    const MEAN_MIB_PER_SECOND: usize = 3;
    const MEAN_MICROSECONDS: usize = 5;
    let row = report.lines().skip_while(|line| !line.contains("#bytes")).nth(1);
    let column = |index| row?.split_whitespace().nth(index)?.parse::<f64>().ok();
    let seconds = if measures_bandwidth(program) {
        column(BYTES).zip(column(MEAN_MIB_PER_SECOND)).map(|(bytes, rate)| bytes / rate / MIB)
    } else {
        column(MEAN_MICROSECONDS).map(|time| 1e-6 * time)
    };
    seconds.filter(|seconds| seconds.is_normal()).with_context(|| format!("no result in\n{report}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_are_read_by_their_kind() {
        let bandwidth =
            "---\n #bytes #iterations peak average MsgRate\n 524288 5 0.00 4.00\t0.0\n---";
        assert_eq!(seconds_each("ib_write_bw", bandwidth).unwrap(), 0.125);
        let latency = " #bytes #iterations min max typical avg\n 8 5 0.5 9.0 0.7 1.00 0.1 2 3";
        assert_eq!(seconds_each("ib_read_lat", latency).unwrap(), 1e-6);
    }

    #[test]
    fn a_failed_clock_calibration_is_no_result() {
        assert!(seconds_each("ib_send_bw", " #bytes\n 8 5 0.00 0.00 0.000000").is_err());
    }
}
