//! `weftlink bench moe`.

mod layer;

use std::process::ExitCode;

use clap::ValueEnum;
use serde::Serialize;
use weftlink::experts::{self, Config};
use weftlink::{Communicator, bf16, f16};

use self::layer::{Layer, Number, Phase};
use super::backends_in_use;
use super::catalogue::Participants;
use super::measure::{BATCHES, measure};
use crate::error::{Error, Result};
use crate::job::JobArguments;
use crate::output::{Output, count_of};

#[derive(clap::Args)]
pub(super) struct Moe {
    #[command(flatten)]
    job: JobArguments,

    #[command(flatten)]
    shape: Shape,

    /// Measure only this mode [default: both]
    #[arg(long)]
    mode: Option<Mode>,

    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::Args, Serialize)]
struct Shape {
    /// How many tokens each rank dispatches
    #[arg(long, value_name = "N", default_value_t = 128)]
    tokens: usize,

    /// The elements of a token
    #[arg(long, value_name = "N", default_value_t = 7168)]
    hidden: usize,

    /// How many experts the job has
    #[arg(long, value_name = "N", default_value_t = 256)]
    experts: usize,

    /// How many different experts each token chooses, at random
    #[arg(long, value_name = "N", default_value_t = 8)]
    top_k: usize,

    /// The type of the elements
    #[arg(long = "type", value_name = "TYPE", default_value = "bf16")]
    #[serde(rename = "type")]
    element: Element,

    /// Dispatch in 8 bits, and restore the tokens on arrival
    #[arg(long, value_name = "FORM")]
    quantisation: Option<Quantisation>,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Element {
    F32,
    Bf16,
    F16,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Quantisation {
    Int8,
    Fp8,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Mode {
    Throughput,
    LowLatency,
}

#[derive(Serialize)]
struct Document {
    format_version: u32,
    weftlink_version: &'static str,
    benchmark: &'static str,
    ranks: usize,
    backends: Vec<String>,
    batches: usize,
    #[serde(flatten)]
    shape: Shape,
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    mode: Mode,
    dispatch_us: f64,
    combine_us: f64,
    round_trip_us: f64,
    wrong: u64,
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

impl Moe {
    pub(super) fn execute(self) -> Result<ExitCode> {
        self.job.on_every_rank(|this| self.run(&this.communicator()?))
    }

    fn run(&self, world: &Communicator) -> Result<()> {
        self.agree_on_arguments(world)?;
        let Shape { experts, top_k, .. } = self.shape;
        if top_k > experts {
            let verdict = format!("--top-k is {top_k}, but there are {experts} experts; lower it");
            return end_together(world, Err(Error::Verdict(verdict)));
        }
        let modes = self.mode.as_ref().map_or(Mode::value_variants(), std::slice::from_ref);
        let results = modes.iter().map(|&mode| match self.shape.element {
            Element::F32 => self.measure::<f32>(world, mode),
            Element::Bf16 => self.measure::<bf16>(world, mode),
            Element::F16 => self.measure::<f16>(world, mode),
        });
        let results = match results.collect::<Result<Vec<_>>>() {
            Err(verdict @ Error::Verdict(_)) => return end_together(world, Err(verdict)),
            results => results?,
        };
        let document = Document {
            format_version: crate::bench::FORMAT_VERSION,
            weftlink_version: env!("CARGO_PKG_VERSION"),
            benchmark: "moe",
            ranks: world.size(),
            backends: backends_in_use(world, Participants::All)?,
            batches: BATCHES,
            shape: self.shape,
            results,
        };
        let mut output = Output::of_rank(world.rank());
        output.line(match self.json {
            true => serde_json::to_string_pretty(&document).expect("it has only plain values"),
            false => document.table(),
        });
        let verdict = document.results.iter().find(|row| row.wrong > 0).map(|row| {
            Error::Verdict(format!(
                "the {} mode gave wrong results; `weftlink check` can tell whether the backend is \
                 at fault",
                name(row.mode)
            ))
        });
        end_together(world, verdict.map_or(output.finish(), Err))
    }

    /// Ranks that differ here would wait for each other, or take right results for wrong ones.
    fn agree_on_arguments(&self, world: &Communicator) -> Result<()> {
        let Shape { tokens, hidden, experts, top_k, element, quantisation } = self.shape;
        let quantisation = quantisation.map_or(0, |it| 1 + it as usize);
        let mode = self.mode.map_or(0, |it| 1 + it as usize);
        let own = [tokens, hidden, experts, top_k, element as usize, quantisation, mode];
        let mut all = vec![own; world.size()];
        world.allgather(&[own], &mut all)?;
        let dissenter = all.iter().position(|arguments| *arguments != all[0]);
        dissenter.map_or(Ok(()), |rank| end_together(world, Err(Error::other_arguments(rank))))
    }

    fn measure<T: Number>(&self, world: &Communicator, mode: Mode) -> Result<Row> {
        let Shape { tokens, hidden, experts, top_k, quantisation, .. } = self.shape;
        let config = Config::new(experts, hidden, top_k).max_tokens(tokens.max(1));
        let config = config.quantisation(quantisation.map(|it| match it {
            Quantisation::Int8 => experts::Quantisation::Int8,
            Quantisation::Fp8 => experts::Quantisation::Fp8,
        }));
        let config = config.mode(match mode {
            Mode::Throughput => experts::Mode::Throughput,
            Mode::LowLatency => experts::Mode::LowLatency,
        });
        let dispatcher = config.build::<T>(world).map_err(|error| match error {
            weftlink::Error::Argument(verdict) => Error::Verdict(verdict),
            error => error.into(),
        })?;
        let (mut layer, mut wrong) = (Layer::new(world, self.shape, dispatcher)?, 0);
        let mut time = |phase: Phase| -> Result<f64> {
            layer.phase = phase;
            // The size only seeds the data.
            let measurement = measure(world, &mut layer, phase as usize)?;
            wrong += measurement.wrong.iter().sum::<u64>();
            Ok(measurement.seconds * 1e6)
        };
        let (dispatch_us, combine_us) = (time(Phase::Dispatch)?, time(Phase::Combine)?);
        let round_trip_us = time(Phase::RoundTrip)?;
        Ok(Row { mode, dispatch_us, combine_us, round_trip_us, wrong })
    }
}

/// No rank fails, and has rank 0 killed, before all is printed.
fn end_together(world: &Communicator, outcome: Result<()>) -> Result<()> {
    world.barrier()?;
    outcome
}

impl Document {
    fn table(&self) -> String {
        let Self { weftlink_version, batches, .. } = self;
        let Shape { tokens, hidden, experts, top_k, element, quantisation } = self.shape;
        let (ranks, backends) = (count_of(self.ranks, "rank"), self.backends.join(" and "));
        let (tokens, experts) = (count_of(tokens, "token"), count_of(experts, "expert"));
        let form = quantisation.map(|it| format!(", sent as {}", name(it))).unwrap_or_default();
        let mut table = format!(
            "# weftlink {weftlink_version}: moe on {ranks}, over {backends}\n\
             # {tokens} of {hidden} {} from each rank{form}, to {top_k} of {experts}\n\
             # Median of {batches} batches, slowest rank\n\
             #\n\
             #       mode     dispatch      combine   round trip   #wrong\n\
             #                    (us)         (us)         (us)",
            name(element)
        );
        for Row { mode, dispatch_us, combine_us, round_trip_us, wrong } in &self.results {
            table += &format!(
                "\n{:>12} {dispatch_us:12.1} {combine_us:12.1} {round_trip_us:12.1} {wrong:8}",
                name(*mode)
            );
        }
        table
    }
}
