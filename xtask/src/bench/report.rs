//! Turns a row's runs into one line of the table, with its verdict.

use super::rows::Row;

#[derive(Clone, Copy)]
pub(super) enum Unit {
    Bandwidth { length: u32 },
    MessageRate,
    Iops,
    Time,
    Memory,
    Share,
    Count,
}

#[derive(Clone, Copy)]
pub(super) enum Target {
    /// At least this many times the peer's speed.
    Faster(f64),
    /// At most this many times the peer's time.
    TimeAtMost(f64),
    /// Our own figure is under this.
    Below(f64),
    Reported,
}

/// The figures of a row. Those of `ours` and `peer` at one index were taken back to back.
#[derive(Default)]
pub(super) struct Runs {
    pub(super) ours: Vec<f64>,
    pub(super) peer: Vec<f64>,
    pub(super) crossings: Vec<f64>,
}

impl Unit {
    fn show(self, figure: f64) -> String {
        match self {
            Self::Bandwidth { length } if f64::from(length) / figure < 1e9 => {
                format!("{:.2} GB/s", f64::from(length) / figure / 1e9)
            }
            Self::Bandwidth { length } => format!("{:.1} GB/s", f64::from(length) / figure / 1e9),
            Self::MessageRate => format!("{:.1} M/s", 1e-6 / figure),
            Self::Iops => format!("{:.0} k/s", 1e-3 / figure),
            Self::Time if figure < 1e-7 => format!("{:.1} ns", figure * 1e9),
            Self::Time if figure < 1e-3 => format!("{:.2} µs", figure * 1e6),
            Self::Time => format!("{:.2} ms", figure * 1e3),
            Self::Memory => format!("{:.1} MiB", figure / f64::from(1 << 20)),
            Self::Share => format!("{:.2}%", figure * 100.0),
            Self::Count => format!("{figure}"),
        }
    }
}

fn sorted(figures: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut figures: Vec<_> = figures.into_iter().collect();
    figures.sort_by(f64::total_cmp);
    figures
}

pub(super) fn median(figures: impl IntoIterator<Item = f64>) -> Option<f64> {
    let figures = sorted(figures);
    let upper = figures.get(figures.len() / 2)?;
    Some(upper.midpoint(figures[(figures.len() - 1) / 2]))
}

impl Runs {
    /// The machine's speed drifts, so only neighbouring runs are compared.
    fn speedup(&self) -> Option<f64> {
        median(self.peer.iter().zip(&self.ours).map(|(peer, ours)| peer / ours))
    }

    /// `None` where there is no target, or nothing to hold against it.
    pub(super) fn meet(&self, target: Target) -> Option<bool> {
        match target {
            Target::Faster(least) => Some(self.speedup()? >= least),
            Target::TimeAtMost(most) => Some(self.speedup()?.recip() <= most),
            Target::Below(limit) => Some(median(self.ours.iter().copied())? < limit),
            Target::Reported => None,
        }
    }

    fn show_crossings(&self) -> Option<String> {
        let times = sorted(self.crossings.iter().map(|seconds| seconds * 1e9));
        let (least, most) = (*times.first()?, *times.last()?);
        Some(format!("{:.0} ({least:.0}-{most:.0})", median(times)?))
    }
}

fn columns([work, ours, against, theirs, ratio, target, verdict, crossing]: [&str; 8]) -> String {
    format!(
        "{work:<32} {ours:>10}  {against:<25} {theirs:>10} {ratio:>14}  {target:<11} {verdict:<7} \
         {crossing}"
    )
}

pub(super) fn heading() -> String {
    columns(["work", "umlx5", "against", "peer", "ratio", "target", "", "crossing, ns"])
}

pub(super) fn line(row: &Row, runs: &Runs) -> String {
    let figure = |figures: &[f64]| median(figures.iter().copied()).map(|f| row.unit.show(f));
    let ratio = runs.speedup().map(|speedup| match (row.target, row.unit) {
        (Target::TimeAtMost(_), _) | (Target::Reported, Unit::Time) => {
            format!("{:.2}x time", speedup.recip())
        }
        _ => format!("{speedup:.2}x speed"),
    });
    let target = match row.target {
        Target::Faster(least) => Some(format!(">= {least}x")),
        Target::TimeAtMost(most) => Some(format!("<= {most}x")),
        Target::Below(limit) => Some(format!("< {}", row.unit.show(limit))),
        Target::Reported => None,
    };
    let cells = [
        Some(row.ours.to_string()),
        figure(&runs.ours),
        row.peer.as_ref().map(ToString::to_string),
        figure(&runs.peer),
        ratio,
        target,
        runs.meet(row.target).map(|met| if met { "met" } else { "MISSED" }.into()),
        runs.show_crossings(),
    ];
    columns(cells.each_ref().map(|cell| cell.as_deref().unwrap_or("-")))
}

pub(super) const LEGEND: &str = "\
Figures are medians of per-run means. A ratio is the median over pairs of neighbouring runs.
A GB is 10^9 bytes. Each perftest row also passed an untimed transfer that checks every byte.
crossing       a cache line's time between two cores before each run: median (least-most)
denied         process_vm_writev and process_vm_readv are refused by a seccomp filter
UCX sm         UCX_TLS=sm,self on ordinary malloc memory (UCX_ALLOC_PRIO=heap)
UCX posix      UCX_TLS=posix,self, its two-copy path, on malloc memory too
UCX own        UCX_TLS=posix,self on buffers that UCX maps into both processes: one memcpy
UCX tcp        on loopback; rc_verbs and rc_mlx5 are UCX on our device, with no other way allowed
-c, -e, -b     perftest's kind of queue pair; its sleeping on events; its traffic both ways, summed
writes, ...    64 requests in flight, in the shape that xtask/probes/shapes.c describes
*_writes       through an indirect key of 16 pieces, or signature keys that add and check a field
socket_wake    one way between two processes that sleep on a Unix socket
*_connect      from nothing to connected and back; rdma_connect includes making its queue pairs
ibv_reg_mr     with ibv_dereg_mr, against mlock with munlock, on resident 4 KiB pages
api            the Rust API: writes are between its allocator's buffers in two processes, and each
               kind of registration includes undoing it, except cached (a hit) and reregister
2T             two threads on one domain: the elapsed time over the operations of both
commands_*     firmware commands in a million registrations; those that the cache saves in a thousand
srp            random reads of a cached file at depth 32: through the Rust API, or by fio through the
               NBD export. nbdkit is read by fio, and tgt by iscsi-perf. Our bytes are checked, untimed
srp memory     the peak resident memory of the target and the export, on a sparse disk of 1 TiB
RoCEv2         between two fabrics, so that packets cross UDP on loopback
udp_stream     a bare stream with segmentation and receive offload, in packets of 4 KiB
guest          both ends inside one emulated guest, where Soft-RoCE has an MTU of 4096
open_*         listing and opening the device: the time, and the growth in resident memory
idle_cpu       the share of a core taken by a process with a connected, silent queue pair
unused_*       in a process that never opens the device: extra threads; a round of malloc, mmap,
               open and stat calls; starting and ending /bin/true";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_taken_pair_by_pair() {
        // The ratio of the medians would be 4.
        let runs = Runs { ours: vec![1., 1., 5.], peer: vec![2., 4., 10.], ..Runs::default() };
        assert_eq!(runs.meet(Target::Faster(2.0)), Some(true));
        assert_eq!(runs.meet(Target::Faster(2.1)), Some(false));
        assert_eq!(runs.meet(Target::TimeAtMost(0.5)), Some(true));
        assert_eq!(runs.meet(Target::TimeAtMost(0.4)), Some(false));
    }

    #[test]
    fn a_missing_figure_meets_no_target() {
        let runs = Runs { ours: vec![1., 3.], ..Runs::default() };
        assert_eq!(runs.meet(Target::Faster(0.0)), None);
        assert_eq!(runs.meet(Target::Below(2.0)), Some(false));
        assert_eq!(runs.meet(Target::Below(2.1)), Some(true));
    }
}
