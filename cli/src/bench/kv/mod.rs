//! `weftlink bench kv`: scattered pages, beside each way to move as many bytes in one piece.

mod cases;
mod report;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use weftlink::transport::settings::parse_bytes;
use weftlink::{Communicator, Op};

use self::cases::{Case, Pairing};
use self::report::{Report, Row};
use super::data::Pattern;
use crate::error::{Error, Result};
use crate::job::{JobArguments, Rank};
use crate::output::Output;

/// Odd, so that one of them is the median.
const ROUNDS: usize = 15;
/// A batch repeats a shorter transfer, to hide the ranks' leaving a barrier at different times.
const BATCH_BYTES: usize = 32 << 20;
const MOST_IN_A_BATCH: usize = 16;

#[derive(clap::Args)]
pub(super) struct Kv {
    #[command(flatten)]
    job: JobArguments,

    #[command(flatten)]
    shape: Shape,

    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args, Clone, Copy, serde::Serialize)]
struct Shape {
    /// How many layers a transfer has
    #[arg(long, value_name = "N", default_value_t = 32, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 16))]
    layers: u32,

    /// How many pages it moves of each layer. No two of them are adjacent
    #[arg(long, value_name = "N", default_value_t = 64, allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pages: u32,

    /// The size of a page
    #[arg(long, value_name = "SIZE", default_value = "32k", allow_negative_numbers = true)]
    #[arg(value_parser = parse_page_bytes)]
    page_bytes: u32,

    /// Have the destination start each transfer, and not the source
    #[arg(long)]
    pull: bool,
}

fn parse_page_bytes(text: &str) -> Result<u32, &'static str> {
    let bytes = parse_bytes(text).filter(|bytes| (1..=1 << 30).contains(bytes));
    bytes.map(|bytes| bytes as u32).ok_or("a page must have from 1 byte to 1G, such as 4096 or 32k")
}

impl Shape {
    fn bytes(self) -> usize {
        (self.layers as usize * self.pages as usize).saturating_mul(self.page_bytes as usize)
    }
}

impl Kv {
    pub(super) fn execute(self) -> Result<ExitCode> {
        self.job.on_every_rank(|this| self.run(this))
    }

    fn run(&self, this: &Rank) -> Result<()> {
        let (world, shape) = (this.communicator()?, self.shape);
        let mut all = vec![[0; 4]; world.size()];
        world.allgather(
            &[[shape.layers, shape.pages, shape.page_bytes, shape.pull.into()]],
            &mut all,
        )?;
        if let Some(rank) = all.iter().position(|arguments| *arguments != all[0]) {
            return Err(Error::other_arguments(rank));
        }
        let pairing = Pairing::connect(&world, &this.settings)?;
        let rows = measure(&world, &mut pairing.cases(&world, shape)?, shape.bytes())?;
        let wrong = rows.iter().find(|row| row.wrong > 0).map(|row| row.case);

        let mut output = Output::of_rank(world.rank());
        Report::new(world.size(), pairing.backend(), shape, rows).print(&mut output, self.json);
        // No rank fails, and has rank 0 killed, before all is printed.
        world.barrier()?;
        match wrong {
            None => output.finish(),
            Some(case) => Err(Error::Verdict(format!(
                "the case {case:?} gave wrong results; \
                 `weftlink check` can tell whether the backend is at fault"
            ))),
        }
    }
}

/// The cases take turns, so that a host whose speed drifts slows them alike.
fn measure(
    world: &Communicator,
    cases: &mut [Box<dyn Case + '_>],
    bytes: usize,
) -> Result<Vec<Row>> {
    let repeats = (BATCH_BYTES / bytes).clamp(1, MOST_IN_A_BATCH);
    let (mut wrong, mut times) = (vec![0; cases.len()], vec![Vec::new(); cases.len()]);
    // One transfer is checked alone, because repeating it could cover up what it left out.
    for (phase, rounds, repeats) in [(1, 1, 1), (2, ROUNDS, repeats)] {
        let pattern = Pattern::new(bytes, phase);
        cases.iter_mut().try_for_each(|case| case.prepare(pattern))?;
        times.iter_mut().for_each(Vec::clear);
        for _ in 0..rounds {
            for (case, times) in cases.iter_mut().zip(&mut times) {
                times.push(time_batch(world, &mut **case, repeats)?);
            }
        }
        for (case, wrong) in cases.iter().zip(&mut wrong) {
            *wrong += case.count_wrong(pattern)?;
        }
    }
    world.allreduce_in_place(&mut wrong, Op::Sum)?;
    let row = |index: usize| {
        times[index].sort_unstable();
        Row::new(cases[index].name(), bytes, times[index][ROUNDS / 2], wrong[index])
    };
    Ok((0..cases.len()).map(row).collect())
}

/// The slowest rank's time for one transfer.
fn time_batch(world: &Communicator, case: &mut dyn Case, repeats: usize) -> Result<Duration> {
    world.barrier()?;
    let start = Instant::now();
    (0..repeats).try_for_each(|_| case.run())?;
    let mut nanoseconds = [start.elapsed().as_nanos() as u64];
    world.allreduce_in_place(&mut nanoseconds, Op::Max)?;
    Ok(Duration::from_nanos(nanoseconds[0] / repeats as u64))
}
