//! The report as text.

use super::job::{Summary, Unfinished};
use super::traffic::Queue;
use super::{Report, TraceSummary};
use crate::output::{Output, count_of};

const MAX_ROWS: usize = 16;

pub(super) fn print(report: &Report, output: &mut Output) {
    let events = count_of(report.events as usize, "event");
    output.line(format_args!("{events} in {}", count_of(report.traces.len(), "trace")));
    report.notes.iter().for_each(|note| output.line(format_args!("Note: {note}")));
    if report.traces.len() > 1 {
        let columns = "<host|clock ahead by|drift|within|<folder";
        table(output, "Clocks", columns, report.traces.len(), report.traces.iter().map(clock));
    }
    report.jobs.iter().for_each(|job| print_job(job, output));
}

fn clock(trace: &TraceSummary) -> [String; 5] {
    let sign = if trace.clock_ahead_ns < 0 { "-" } else { "" };
    [
        trace.host.clone(),
        format!("{sign}{}", time(trace.clock_ahead_ns.unsigned_abs())),
        format!("{:.1} ppm", trace.clock_drift_ppm),
        trace.clock_within_ns.map_or("unknown".to_owned(), |ns| time(ns.unsigned_abs())),
        trace.folder.clone(),
    ]
}

fn print_job(job: &Summary, output: &mut Output) {
    let ranks = count_of(job.ranks.len(), "rank");
    output.line(format_args!("\nJob {}: {ranks}, {}", job.job, time(job.duration_ns)));
    if let Some(late) = job.late_ranks.first() {
        output.line(format_args!(
            "Rank {} kept the others waiting longest: {}, which is {:.0}% of that time.",
            late.rank,
            time(late.total_ns),
            100.0 * late.total_ns as f64 / job.duration_ns as f64
        ));
    }

    let rows = job.late_ranks.iter().map(|late| {
        let (operation, number) = (&late.worst_operation, late.worst_number);
        let worst = format!("{operation} number {number} on comm {}", late.worst_comm);
        let (rank, calls) = (late.rank.to_string(), late.calls.to_string());
        [rank, calls, time(late.total_ns), time(late.worst_ns), worst]
    });
    table(output, "Late ranks", "rank|calls|late by|at worst|<in", rows.len(), rows);

    let rows = job.collectives.iter().map(|timing| {
        let (least, most) = (bytes(timing.min_bytes), bytes(timing.max_bytes));
        [
            timing.operation.clone(),
            timing.algorithm.clone(),
            if least == most { least } else { format!("{least} to {most}") },
            timing.calls.to_string(),
            time(timing.mean_ns),
            time(timing.longest_ns),
            format!("{:.0}%", 100.0 * timing.waiting_share),
            format!("{:.3}", timing.gb_per_s),
        ]
    });
    let columns = "<operation|<algorithm|size|calls|mean|longest|waiting|GB/s";
    table(output, "Collectives", columns, rows.len(), rows);

    let rows = job.traffic.iter().map(|flow| {
        let (from, to, rail) = (flow.from.to_string(), flow.to.to_string(), flow.rail.to_string());
        [from, to, rail, flow.device.clone(), flow.packets.to_string(), bytes(flow.bytes)]
    });
    table(output, "Traffic", "from|to|rail|<device|packets|data", rows.len(), rows);

    let rows = job.queued.iter().map(|wait| {
        let place = match wait.queue {
            Queue::Sender => "sender",
            Queue::Receiver => "receiver",
        };
        let (from, to, count) =
            (wait.from.to_string(), wait.to.to_string(), wait.count.to_string());
        [from, to, place.to_owned(), count, time(wait.total_ns), time(wait.longest_ns)]
    });
    table(output, "Time queued", "from|to|<at the|requests|in all|longest", rows.len(), rows);

    let rows = job.failures.iter().map(|failure| {
        let (rank, at) = (failure.rank.to_string(), time(failure.at_ns.unsigned_abs()));
        [rank, at, failure.event.to_owned(), failure.cause.clone()]
    });
    table(output, "Failures", "rank|at|<event|<cause", job.failure_count, rows);

    let rows = job.unfinished.iter().map(|request| {
        [request.rank.to_string(), time(request.began_ns.unsigned_abs()), describe(request)]
    });
    table(output, "Never ended", "rank|began at|<what", job.unfinished_count, rows);
}

fn describe(request: &Unfinished) -> String {
    let absent: Vec<_> = request.absent_ranks.iter().map(i64::to_string).collect();
    let details = [
        request.bytes.map(bytes),
        request
            .peer
            .map(|peer| if peer == -1 { "any peer".into() } else { format!("peer {peer}") }),
        request.comm.map(|comm| format!("comm {comm}")),
        request.tag.map(|tag| format!("tag {tag}")),
        request.number.map(|number| format!("number {number}")),
        request.request.as_ref().map(|id| format!("request {id}")),
        request.caller.as_ref().map(|id| format!("caller {id}")),
        (!absent.is_empty()).then(|| format!("never entered by rank {}", absent.join(" or "))),
    ];
    format!("{}: {}", request.operation, Vec::from_iter(details.into_iter().flatten()).join(", "))
}

/// `columns` separates their headings with `|`, and puts `<` before one that is set to the left.
fn table<const N: usize>(
    output: &mut Output,
    title: &str,
    columns: &str,
    count: usize,
    rows: impl Iterator<Item = [String; N]>,
) {
    if count == 0 {
        return;
    }
    let columns: Vec<_> = columns.split('|').collect();
    let headings = std::array::from_fn(|at| columns[at].trim_start_matches('<').to_owned());
    let rows: Vec<_> = [headings].into_iter().chain(rows.take(MAX_ROWS)).collect();
    let widths: [_; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    output.line(format_args!("\n{title}"));
    for row in &rows {
        let cell = |at: usize| match (&row[at], widths[at], columns[at].starts_with('<')) {
            (text, width, true) => format!("  {text:<width$}"),
            (text, width, false) => format!("  {text:>width$}"),
        };
        output.line((0..N).map(cell).collect::<String>().trim_end());
    }
    if count > MAX_ROWS {
        output.line(format_args!("  and {} more; see --json", count - MAX_ROWS));
    }
}

fn time(nanoseconds: u64) -> String {
    scaled(nanoseconds, 1000.0, &["ns", "µs", "ms", "s"])
}

fn bytes(count: u64) -> String {
    scaled(count, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

/// With three digits, in the largest unit that leaves at least one before the point.
fn scaled(count: u64, step: f64, units: &[&str]) -> String {
    let (mut value, mut unit) = (count as f64, 0);
    while value.round() >= step && unit + 1 < units.len() {
        (value, unit) = (value / step, unit + 1);
    }
    let decimals =
        if unit == 0 { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
    format!("{value:.decimals$} {}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_have_three_digits() {
        let times = [0, 999, 1000, 99_960, 999_700, 7_200_000_000_000].map(time);
        assert_eq!(times, ["0 ns", "999 ns", "1.00 µs", "100 µs", "1.00 ms", "7200 s"]);
        assert_eq!([1023, 1536, 20 << 20].map(bytes), ["1023 B", "1.50 KiB", "20.0 MiB"]);
    }
}
