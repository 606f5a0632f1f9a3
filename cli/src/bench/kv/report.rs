//! The results, as a table or as JSON.

use std::time::Duration;

use serde::Serialize;

use super::{ROUNDS, Shape};
use crate::output::{Output, count_of};

#[derive(Serialize)]
pub(super) struct Report {
    format_version: u32,
    weftlink_version: &'static str,
    benchmark: &'static str,
    ranks: usize,
    /// That of the first pair.
    backends: [String; 1],
    batches: usize,
    #[serde(flatten)]
    shape: Shape,
    results: Vec<Row>,
    /// The speed of the scattered pages, over that of the fastest other case.
    share_of_contiguous: f64,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) case: &'static str,
    bytes: usize,
    time_us: f64,
    algbw_gb_per_s: f64,
    pub(super) wrong: u64,
}

impl Row {
    pub(super) fn new(case: &'static str, bytes: usize, time: Duration, wrong: u64) -> Self {
        let time_us = time.as_secs_f64() * 1e6;
        Self { case, bytes, time_us, algbw_gb_per_s: bytes as f64 / time_us / 1e3, wrong }
    }
}

impl Report {
    pub(super) fn new(ranks: usize, backend: &str, shape: Shape, results: Vec<Row>) -> Self {
        let contiguous = results[1..].iter().map(|row| row.time_us).fold(f64::INFINITY, f64::min);
        Self {
            format_version: crate::bench::FORMAT_VERSION,
            weftlink_version: env!("CARGO_PKG_VERSION"),
            benchmark: "kv",
            ranks,
            backends: [backend.to_owned()],
            batches: ROUNDS,
            shape,
            share_of_contiguous: contiguous / results[0].time_us,
            results,
        }
    }

    pub(super) fn print(&self, output: &mut Output, json: bool) {
        if json {
            let text = serde_json::to_string_pretty(self);
            return output.line(text.expect("it has only numbers, strings and lists"));
        }
        let Self { weftlink_version, backends: [backend], batches, shape, .. } = self;
        let (ranks, way) = (count_of(self.ranks, "rank"), if shape.pull { "pull" } else { "push" });
        let layers = count_of(shape.layers as usize, "layer");
        let pages = count_of(shape.pages as usize, "page");
        output.line(format_args!(
            "# weftlink {weftlink_version}: kv on {ranks}, over {backend}\n\
             # Time to {way} {layers} of {pages} of {} bytes: median of {batches} batches, slowest rank\n\
             #\n\
             # case                       size         time      algbw   #wrong\n\
             #                             (B)         (us)     (GB/s)",
            shape.page_bytes
        ));
        for Row { case, bytes, time_us, algbw_gb_per_s, wrong } in &self.results {
            output.line(format_args!(
                "  {case:18} {bytes:12} {time_us:12.3} {algbw_gb_per_s:10.3} {wrong:8}"
            ));
        }
        output.line(format_args!(
            "# Scattered pages move at {:.0}% of the fastest contiguous transfer's speed",
            100.0 * self.share_of_contiguous
        ));
    }
}
