//! `weftlink plan reshard`.

use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;
use weftlink_collectives::reshard::Conversion;
use weftlink_collectives::{Chooser, Cluster, DataType, Tuning};

use super::{FORMAT_VERSION, parse_ranks_up_to, read_cluster};
use crate::conversion::ConversionArguments;
use crate::error::Result;
use crate::output::{Output, count_of};

/// A round has a message for each rank, so pricing more would take minutes.
const MAX_RANKS: usize = 1 << 16;

#[derive(clap::Args)]
pub(super) struct Reshard {
    /// How many ranks the job has
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks_up_to::<MAX_RANKS>)]
    #[arg(allow_negative_numbers = true)]
    ranks: usize,

    #[command(flatten)]
    conversion: ConversionArguments,

    /// The elements' type, such as bf16 or i64
    #[arg(long = "type", value_name = "TYPE", value_parser = parse_type, default_value = "f32")]
    data_type: DataType,

    /// A description of the cluster [default: 8 ranks a host, and 100 Gbit/s at 2 us]
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,

    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
}

fn parse_type(text: &str) -> Result<DataType, String> {
    let plain = &DataType::ALL[..DataType::LocatedI32 as usize];
    let names = Vec::from_iter(plain.iter().map(DataType::to_string));
    let place = names.iter().position(|name| name.eq_ignore_ascii_case(text.trim()));
    place.map(|place| plain[place]).ok_or_else(|| format!("the types are {}", names.join(", ")))
}

#[derive(Serialize)]
struct Document {
    format_version: u32,
    conversion: String,
    ranks: usize,
    hosts: usize,
    predicted_time_us: f64,
    loads: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    rank: usize,
    rounds: usize,
    bytes_sent: usize,
    bytes_received: usize,
    scratch_bytes: usize,
}

impl Reshard {
    pub(super) fn execute(self) -> Result<ExitCode> {
        let Self { ranks, data_type, .. } = self;
        let cluster = self.cluster.as_deref().map_or(Ok(Cluster::default()), read_cluster)?;
        let (shape, layouts) = (&self.conversion.shape, self.conversion.layouts(ranks));
        let conversion = Conversion { shape, data_type, layouts: layouts.each_ref() };
        let chooser = Chooser::new(cluster, cluster.hosts(ranks), Tuning::default());
        let estimate = conversion.estimate(&chooser)?;
        let rows = estimate.loads.iter().map(|load| Row {
            rank: load.rank,
            rounds: load.rounds,
            bytes_sent: load.bytes_sent,
            bytes_received: load.bytes_received,
            scratch_bytes: load.scratch_bytes,
        });
        let document = Document {
            format_version: FORMAT_VERSION,
            conversion: conversion.to_string(),
            ranks,
            hosts: ranks.div_ceil(cluster.ranks_per_host),
            predicted_time_us: estimate.nanoseconds / 1e3,
            loads: rows.collect(),
        };

        let mut output = Output::of_rank(0);
        if self.json {
            output.json(&document);
        } else {
            print_table(&document, &mut output);
        }
        output.finish().map(|()| ExitCode::SUCCESS)
    }
}

fn print_table(document: &Document, output: &mut Output) {
    let Document { conversion, predicted_time_us: time, .. } = document;
    output.line(format_args!(
        "# {conversion}\n\
         # Predicted time on {}: {time:.3} us\n\
         # The first rank of each mesh has the largest shard:\n\
         #\n\
         #     rank     rounds         sent (B)     received (B)  scratch (B)",
        count_of(document.hosts, "host")
    ));
    for Row { rank, rounds, bytes_sent, bytes_received, scratch_bytes } in &document.loads {
        output.line(format_args!(
            "{rank:10} {rounds:10} {bytes_sent:16} {bytes_received:16} {scratch_bytes:12}"
        ));
    }
}
