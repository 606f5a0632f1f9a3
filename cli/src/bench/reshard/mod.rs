//! `weftlink bench reshard`.

mod tensor;

use std::process::ExitCode;

use serde::Serialize;
use weftlink::reshard::Placement;
use weftlink::{Communicator, Op};
use weftlink_collectives::DataType;
use weftlink_collectives::reshard::Conversion;

use self::tensor::{Method, Tensor};
use super::backends_in_use;
use super::catalogue::Participants;
use super::measure::{BATCHES, measure};
use super::workloads::Workload;
use crate::conversion::ConversionArguments;
use crate::error::{Error, Result};
use crate::job::JobArguments;
use crate::output::{Output, count_of};

#[derive(clap::Args)]
pub(super) struct Reshard {
    #[command(flatten)]
    job: JobArguments,

    #[command(flatten)]
    conversion: ConversionArguments,

    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Document {
    format_version: u32,
    weftlink_version: &'static str,
    benchmark: &'static str,
    conversion: String,
    ranks: usize,
    backends: Vec<String>,
    batches: usize,
    bytes: usize,
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    method: &'static str,
    iterations: u64,
    time_us: f64,
    bytes_sent: u64,
    wrong: u64,
}

impl Reshard {
    pub(super) fn execute(self) -> Result<ExitCode> {
        self.job.on_every_rank(|this| self.compare(&this.communicator()?))
    }

    fn compare(&self, world: &Communicator) -> Result<()> {
        let (shape, layouts) = (&self.conversion.shape, self.conversion.layouts(world.size()));
        let conversion =
            Conversion { shape, data_type: DataType::F32, layouts: layouts.each_ref() };
        if let Err(error) = conversion.validate(world.size()) {
            // Rank 0 prints it, and must not be killed before it has.
            world.barrier()?;
            return Err(Error::Verdict(error.to_string()));
        }
        let bytes = shape.iter().fold(size_of::<f32>(), |bytes, &len| bytes.saturating_mul(len));
        let is_partial_to_broadcast = layouts.each_ref().map(|layout| layout.placements())
            == [[Placement::Partial(Op::Sum)], [Placement::Broadcast]];
        let mut tensor = Tensor::new(world, &self.conversion, &layouts)?;
        let mut results = Vec::new();
        for (name, method) in [("weftlink", Method::Library), ("all-pairs", Method::AllPairs)] {
            if method == Method::Library || is_partial_to_broadcast {
                tensor.choose(method)?;
                let measurement = measure(world, &mut tensor, bytes)?;
                results.push(Row {
                    method: name,
                    iterations: measurement.operations,
                    time_us: measurement.seconds * 1e6,
                    bytes_sent: count_traffic(world, &mut tensor)?,
                    wrong: measurement.wrong.iter().sum(),
                });
            }
        }
        let document = Document {
            format_version: crate::bench::FORMAT_VERSION,
            weftlink_version: env!("CARGO_PKG_VERSION"),
            benchmark: "reshard",
            conversion: conversion.to_string(),
            ranks: world.size(),
            backends: backends_in_use(world, Participants::All)?,
            batches: BATCHES,
            bytes,
            results,
        };
        let mut output = Output::of_rank(world.rank());
        if self.json {
            output.json(&document);
        } else {
            print_table(&document, &mut output);
        }
        world.barrier()?;
        match document.results.iter().find(|row| row.wrong > 0) {
            Some(Row { method, wrong, .. }) => Err(Error::Verdict(format!(
                "{method} gave {wrong} wrong results; \
                 `weftlink check` can tell whether the backend is at fault"
            ))),
            None => output.finish(),
        }
    }
}

/// What all ranks send in one more iteration, by their counters.
fn count_traffic(world: &Communicator, tensor: &mut Tensor<'_>) -> Result<u64> {
    let so_far = || -> weftlink::Result<u64> {
        (0..world.size()).map(|rank| Ok(world.counters(rank)?.bytes_sent)).sum()
    };
    let before = so_far()?;
    tensor.run(1)?;
    let mut sent = [so_far()? - before];
    world.allreduce_in_place(&mut sent, Op::Sum)?;
    Ok(sent[0])
}

fn print_table(document: &Document, output: &mut Output) {
    let Document { weftlink_version, conversion, batches, bytes, results, .. } = document;
    let (ranks, backends) = (count_of(document.ranks, "rank"), document.backends.join(" and "));
    output.line(format_args!(
        "# weftlink {weftlink_version}: {conversion}\n\
         # On {ranks}, over {backends}: median of {batches} batches, slowest rank\n\
         #\n\
         # method       iterations         time    relative        sent   #wrong\n\
         #                                 (us)        time   (tensors)"
    ));
    for Row { method, iterations, time_us, bytes_sent, wrong } in results {
        let relative = time_us / results[0].time_us;
        let tensors = *bytes_sent as f64 / (*bytes).max(1) as f64;
        output.line(format_args!(
            "  {method:10} {iterations:12} {time_us:12.3} {relative:11.2} {tensors:11.2} {wrong:8}"
        ));
    }
}
