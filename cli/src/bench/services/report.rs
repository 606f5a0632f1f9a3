//! The results, as a table or as JSON.

use serde::Serialize;

use super::ROUNDS;
use crate::output::Output;

#[derive(Serialize)]
pub(super) struct Report {
    format_version: u32,
    weftlink_version: &'static str,
    benchmark: &'static str,
    ranks: usize,
    backends: [String; 1],
    batches: usize,
    results: Vec<Row>,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) case: &'static str,
    bytes: usize,
    time_us: f64,
    million_per_s: f64,
    algbw_gb_per_s: f64,
    pub(super) wrong: u64,
}

impl Row {
    pub(super) fn new(case: &'static str, bytes: usize, seconds: f64, wrong: u64) -> Self {
        let (time_us, algbw_gb_per_s) = (seconds * 1e6, bytes as f64 / seconds / 1e9);
        Self { case, bytes, time_us, million_per_s: 1.0 / time_us, algbw_gb_per_s, wrong }
    }
}

impl Report {
    pub(super) fn new(benchmark: &'static str, backend: String, results: Vec<Row>) -> Self {
        Self {
            format_version: crate::bench::FORMAT_VERSION,
            weftlink_version: env!("CARGO_PKG_VERSION"),
            benchmark,
            ranks: 2,
            backends: [backend],
            batches: ROUNDS,
            results,
        }
    }

    pub(super) fn print(&self, output: &mut Output, json: bool) {
        if json {
            return output.json(self);
        }
        let Self { weftlink_version, benchmark, backends: [backend], batches, .. } = self;
        output.line(format_args!(
            "# weftlink {weftlink_version}: {benchmark} with one client, over {backend}\n\
             # Time for each operation: median of {batches} batches\n\
             #\n\
             # case                             size         time       rate      algbw   #wrong\n\
             #                                   (B)         (us)      (M/s)     (GB/s)"
        ));
        for Row { case, bytes, time_us, million_per_s, algbw_gb_per_s, wrong } in &self.results {
            output.line(format_args!(
                "  {case:24} {bytes:12} {time_us:12.3} {million_per_s:10.3} {algbw_gb_per_s:10.3} {wrong:8}"
            ));
        }
    }
}
