//! Shows a benchmark's results, as a table or as JSON, and its progress.

use std::io::IsTerminal;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use weftlink::Communicator;

use super::catalogue::Benchmark;
use super::measure::{BATCHES, Measurement};
use crate::error::Result;
use crate::output::{Output, count_of};

#[derive(Serialize)]
struct Document {
    format_version: u32,
    weftlink_version: &'static str,
    benchmark: &'static str,
    ranks: usize,
    backends: Vec<String>,
    batches: usize,
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    bytes: usize,
    iterations: u64,
    time_us: f64,
    algbw_gb_per_s: f64,
    busbw_gb_per_s: f64,
    wrong: u64,
}

pub(super) struct Results {
    document: Document,
    bus_factor: f64,
    json: bool,
    output: Output,
    /// It has no thread to tick it, so it is drawn only between sizes.
    progress: ProgressBar,
}

impl Results {
    pub(super) fn begin(
        world: &Communicator,
        benchmark: &Benchmark,
        backends: Vec<String>,
        sizes: usize,
        json: bool,
    ) -> Self {
        let document = Document {
            format_version: crate::bench::FORMAT_VERSION,
            weftlink_version: env!("CARGO_PKG_VERSION"),
            benchmark: benchmark.name,
            ranks: world.size(),
            backends,
            batches: BATCHES,
            results: Vec::new(),
        };
        let mut output = Output::of_rank(world.rank());
        if !json {
            output.line(header(&document, benchmark.operation));
        }
        let progress = if world.rank() == 0 && std::io::stderr().is_terminal() {
            progress_bar(benchmark.name, sizes)
        } else {
            ProgressBar::hidden()
        };
        let bus_factor = (benchmark.bus_factor)(world.size() as f64);
        Self { document, bus_factor, json, output, progress }
    }

    pub(super) fn add(&mut self, bytes: usize, measurement: &Measurement) {
        let bandwidth = bytes as f64 / measurement.seconds / 1e9;
        let row = Row {
            bytes,
            iterations: measurement.operations,
            time_us: measurement.seconds * 1e6,
            algbw_gb_per_s: bandwidth,
            busbw_gb_per_s: bandwidth * self.bus_factor,
            wrong: measurement.wrong.iter().sum(),
        };
        self.progress.inc(1);
        if !self.json {
            self.progress.suspend(|| self.output.line(table_line(&row)));
        }
        self.document.results.push(row);
    }

    /// Whether any further result would be lost.
    pub(super) fn is_unread(&self) -> bool {
        self.output.is_closed()
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.progress.finish_and_clear();
        if self.json {
            self.output.json(&self.document);
        }
        self.output.finish()
    }
}

fn header(document: &Document, operation: &str) -> String {
    let Document { weftlink_version, benchmark, batches, .. } = document;
    let (ranks, backends) = (count_of(document.ranks, "rank"), document.backends.join(" and "));
    format!(
        "# weftlink {weftlink_version}: {benchmark} on {ranks}, over {backends}\n\
         # Time of {operation}: median of {batches} batches, slowest rank\n\
         #\n\
         #       size   iterations         time      algbw      busbw   #wrong\n\
         #        (B)                      (us)     (GB/s)     (GB/s)"
    )
}

fn table_line(row: &Row) -> String {
    format!(
        "{:12} {:12} {:12.3} {:10.3} {:10.3} {:8}",
        row.bytes, row.iterations, row.time_us, row.algbw_gb_per_s, row.busbw_gb_per_s, row.wrong
    )
}

fn progress_bar(name: &'static str, sizes: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{bar:40}] {pos}/{len} sizes");
    let bar = ProgressBar::new(sizes as u64)
        .with_style(style.expect("the template is valid").progress_chars("=> "))
        .with_message(name)
        .with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar
}
