//! `weftlink plan`.

mod reshard;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde::Serialize;
use weftlink::transport::settings::{Settings, parse_bytes};
use weftlink_collectives::{Chooser, Cluster, Kind, Question, Tuning};

use crate::error::{Error, Result};
use crate::output::{Output, count_of};

/// Raise it when a field is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;
const MAX_RANKS: usize = 1 << 20;
const MAX_BYTES: usize = 1 << 50;
const MAX_DESCRIPTION_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub(crate) struct Plan {
    #[command(subcommand)]
    tensors: Option<Tensors>,

    /// Such as allreduce, broadcast or alltoall
    #[arg(value_name = "COLLECTIVE", value_parser = parse_kind, required = true)]
    kind: Option<Kind>,

    /// How many ranks take part
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks_up_to::<MAX_RANKS>)]
    #[arg(allow_negative_numbers = true, required = true)]
    ranks: Option<usize>,

    /// The size of a rank's longer buffer, such as 4096, 64k or 1MiB. A barrier needs none
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_negative_numbers = true)]
    bytes: Option<usize>,

    /// A description of the cluster [default: 8 ranks a host, and 100 Gbit/s at 2 us]
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,

    /// Plan a floating-point reduction in reproducible mode [default: WEFTLINK_REPRODUCIBLE]
    #[arg(long)]
    reproducible: bool,

    /// Plan a persistent collective on buffers that the ranks of a host can map
    #[arg(long)]
    mapped: bool,

    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Tensors {
    /// Predict the time of converting a tensor from one layout to another
    Reshard(reshard::Reshard),
}

fn parse_kind(text: &str) -> Result<Kind, String> {
    Kind::named(text).ok_or_else(|| {
        let names: Vec<_> = Kind::ALL.iter().map(|kind| kind.name()).collect();
        format!("the collectives are {}, and reshard", names.join(", "))
    })
}

fn parse_ranks_up_to<const MOST: usize>(text: &str) -> Result<usize, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MOST).contains(ranks));
    ranks.ok_or_else(|| format!("the number of ranks must be from 1 to {MOST}"))
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_bytes(text).filter(|&bytes| bytes <= MAX_BYTES);
    bytes.ok_or("a size must be a number of bytes up to 1PiB, such as 4096, 64k or 1.5MiB")
}

#[derive(Serialize)]
struct Document {
    format_version: u32,
    collective: &'static str,
    ranks: usize,
    hosts: usize,
    bytes: usize,
    choice: &'static str,
    chosen_by: &'static str,
    candidates: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    algorithm: &'static str,
    predicted_time_us: f64,
    scratch_bytes: usize,
    left_out: Option<&'static str>,
}

fn read_cluster(path: &Path) -> Result<Cluster> {
    let failed = |cause: String| Error::Cluster { path: path.to_owned(), cause };
    let mut text = String::new();
    let read = |file: File| file.take(MAX_DESCRIPTION_BYTES + 1).read_to_string(&mut text);
    match File::open(path).and_then(read) {
        Err(cause) => Err(failed(format!("cannot read it as text: {cause}"))),
        Ok(len) if len as u64 > MAX_DESCRIPTION_BYTES => {
            Err(failed("it is over 1 MiB, so it is no description of a cluster".to_owned()))
        }
        Ok(_) => text.parse().map_err(|cause| failed(format!("{cause}"))),
    }
}

impl Plan {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        if let Some(Tensors::Reshard(reshard)) = self.tensors {
            return reshard.execute();
        }
        let (kind, ranks) = self.kind.zip(self.ranks).expect("clap requires both");
        let bytes =
            if kind == Kind::Barrier { 0 } else { self.bytes.ok_or(Error::NoSize(kind))? };
        let cluster = self.cluster.as_deref().map_or(Ok(Cluster::default()), read_cluster)?;
        let tuning = Tuning::from_settings(&Settings::from_env())?;
        let blocks = kind.blocks_in_size(ranks);
        let question = Question {
            kind,
            len: bytes.div_ceil(blocks),
            is_ordered: kind.reduces() && (self.reproducible || tuning.is_reproducible()),
            is_mapped: self.mapped,
        };

        let chooser = Chooser::new(cluster, cluster.hosts(ranks), tuning);
        let (choice, setting) = chooser.choice(question);
        let mut candidates = chooser.candidates(question);
        candidates.sort_by(|a, b| a.nanoseconds.total_cmp(&b.nanoseconds));
        let rows = candidates.into_iter().map(|candidate| Row {
            algorithm: candidate.name,
            predicted_time_us: candidate.nanoseconds / 1e3,
            scratch_bytes: candidate.scratch_bytes,
            left_out: candidate.left_out,
        });
        let document = Document {
            format_version: FORMAT_VERSION,
            collective: kind.name(),
            ranks,
            hosts: ranks.div_ceil(cluster.ranks_per_host),
            bytes: question.len * blocks,
            choice,
            chosen_by: setting.unwrap_or("the cost model"),
            candidates: rows.collect(),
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
    let Document { collective, choice, chosen_by, .. } = document;
    let (ranks, hosts) = (count_of(document.ranks, "rank"), count_of(document.hosts, "host"));
    output.line(format_args!(
        "# {collective} of {} on {ranks}, on {hosts}",
        count_of(document.bytes, "byte")
    ));
    output.line("# The times are predictions.\n#");
    output.line(format_args!("# {:18} {:>16} {:>12}", "algorithm", "time (us)", "scratch (B)"));
    for Row { algorithm, predicted_time_us: time, scratch_bytes, left_out } in &document.candidates
    {
        let note = match left_out {
            _ if algorithm == choice => format!("  chosen by {chosen_by}"),
            Some(reason) => format!("  left out: {reason}"),
            None => String::new(),
        };
        output.line(format_args!("  {algorithm:18} {time:16.3} {scratch_bytes:12}{note}"));
    }
}
