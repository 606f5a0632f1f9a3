//! `weftlink bench overlap`.

mod server;
mod trial;

use std::process::ExitCode;

use serde::Serialize;
use weftlink::{Builder, SharedBuffer};

use self::server::{OwnServer, leave_a_core};
use self::trial::{Buffer, Trial};
use super::catalogue::Participants;
use super::sizes::{SizeArguments, SizeRange, Sizes};
use super::{backends_in_use, data};
use crate::error::{Error, Result};
use crate::job::{JobArguments, Rank};
use crate::output::{Output, count_of};

#[derive(clap::Args)]
pub(super) struct Overlap {
    #[command(flatten)]
    job: JobArguments,

    #[command(flatten)]
    sizes: SizeArguments,

    /// This rank's offload server [default: start one, and leave the last core to it]
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<String>,

    /// Take the buffers from the heap, and not from Weftlink's allocator
    #[arg(long)]
    heap: bool,

    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Document {
    format_version: u32,
    weftlink_version: &'static str,
    benchmark: &'static str,
    ranks: usize,
    backends: Vec<String>,
    memory: &'static str,
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    method: &'static str,
    /// As in OSU, what one rank sends to one other.
    bytes: usize,
    communication_us: f64,
    compute_us: f64,
    overall_us: f64,
    overlap_percent: f64,
    host_cpu_us: f64,
    wrong: u64,
}

impl Overlap {
    pub(super) fn execute(self) -> Result<ExitCode> {
        let range = self.sizes.range()?;
        match self.server {
            Some(_) => self.job.on_every_rank(|this| self.sweep(this, range)),
            None => self.job.on_every_unbound_rank(|this| self.sweep(this, range)),
        }
    }

    fn buffer(&self, bytes: usize) -> Result<Buffer> {
        if !self.heap {
            return Ok(Box::new(SharedBuffer::zeroed(bytes)?));
        }
        let mut buffer = data::reserve(bytes)?;
        buffer.resize(bytes, 0);
        Ok(Box::new(buffer))
    }

    fn sweep(&self, this: &Rank, range: SizeRange) -> Result<()> {
        let core = self.server.is_none().then(leave_a_core).flatten();
        let (world, backends) = (&this.communicator()?, this.backends()?);
        let own =
            self.server.is_none().then(|| OwnServer::start(world, backends, core)).transpose()?;
        let server = own.as_ref().map(|own| &own.socket).or(self.server.as_ref());
        let offloaded = Builder::new()
            .backend(backends)
            .offload(world, server.expect("it is one or the other"))?;
        let mut document = Document {
            format_version: crate::bench::FORMAT_VERSION,
            weftlink_version: env!("CARGO_PKG_VERSION"),
            benchmark: "overlap",
            ranks: world.size(),
            backends: backends_in_use(world, Participants::All)?,
            memory: if self.heap { "heap" } else { "allocator" },
            results: Vec::new(),
        };
        let mut table = Output::of_rank(if self.json { 1 } else { world.rank() });
        print_head(&document, &mut table);
        for bytes in Sizes::Bytes.within(range, world.size()) {
            let whole = bytes.saturating_mul(world.size());
            let (mut input, mut output) = (self.buffer(whole)?, self.buffer(whole)?);
            for (method, measured) in [("offloaded", &offloaded), ("host", world)] {
                let ([alone, both], wrong) =
                    Trial { world, measured, input: &mut input, output: &mut output }.run()?;
                let row = Row {
                    method,
                    bytes,
                    communication_us: alone.overall * 1e6,
                    compute_us: both.compute * 1e6,
                    overall_us: both.overall * 1e6,
                    overlap_percent: (100.0
                        * (1.0 - (both.overall - both.compute) / alone.overall))
                        .max(0.0),
                    host_cpu_us: both.cpu * 1e6,
                    wrong,
                };
                print_row(&row, &mut table);
                document.results.push(row);
            }
        }
        let mut output = Output::of_rank(world.rank());
        if self.json {
            output.json(&document);
        }
        world.barrier()?;
        match document.results.iter().find(|row| row.wrong > 0) {
            Some(Row { method, bytes, .. }) => Err(Error::Verdict(format!(
                "the {method} all-to-all of {bytes} bytes gave wrong results; \
                 `weftlink check` can tell whether the backend is at fault"
            ))),
            None => table.finish().and(output.finish()),
        }
    }
}

fn print_head(document: &Document, output: &mut Output) {
    let Document { weftlink_version, memory, .. } = document;
    let (ranks, backends) = (count_of(document.ranks, "rank"), document.backends.join(" and "));
    output.line(format_args!(
        "# weftlink {weftlink_version}: overlap of an all-to-all with computing\n\
         # On {ranks}, over {backends}, in {memory} memory: means of all ranks\n\
         #\n\
         #      block  method          alone      compute      overall  overlap     host CPU   #wrong\n\
         #        (B)                   (us)         (us)         (us)      (%)         (us)"
    ));
}

fn print_row(row: &Row, output: &mut Output) {
    let Row {
        method,
        bytes,
        communication_us: alone,
        compute_us,
        overall_us,
        overlap_percent,
        host_cpu_us,
        wrong,
    } = row;
    output.line(format_args!(
        "{bytes:12}  {method:9} {alone:11.1} {compute_us:12.1} {overall_us:12.1} \
         {overlap_percent:8.1} {host_cpu_us:12.1} {wrong:8}"
    ));
}
