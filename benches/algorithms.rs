//! Times every algorithm of every collective, and judges the choice and the simulator by that.
//!
//! ```sh
//! cargo build --release --example algorithms
//! weftlink run -n 4 -- target/release/examples/algorithms [--mapped] [COLLECTIVE...]
//! ```
//!
//! It prints a row for each algorithm at each size, and then a summary. The candidates take turns,
//! in short batches, so that a machine whose speed drifts treats them alike. A *ratio* is the median
//! of the ratios of two candidates' batches in the same turn.

use std::time::Instant;

use weftlink::{Collective, Communicator, Op, Result, SharedBuffer, Tuning};
use weftlink_collectives::{Kind, Question};

const SIZES: [usize; 8] = [32, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 8 << 20];
const TURNS: usize = 11;
const BATCH_SECONDS: f64 = 0.0015;

fn collective(kind: Kind) -> Option<Collective<f32>> {
    Some(match kind {
        // It has no elements, and is called apart.
        Kind::Barrier => Collective::broadcast(0),
        Kind::Broadcast => Collective::broadcast(0),
        Kind::Allreduce => Collective::allreduce(Op::Sum),
        Kind::ReduceScatter => Collective::reduce_scatter(Op::Sum),
        Kind::Allgather => Collective::allgather(),
        Kind::Alltoall => Collective::alltoall(),
        Kind::Reduce => Collective::reduce(Op::Sum, 0),
        Kind::Gather => Collective::gather(0),
        Kind::Scatter => Collective::scatter(0),
        Kind::Scan => Collective::scan(Op::Sum),
        Kind::ExclusiveScan => Collective::exclusive_scan(Op::Sum),
        _ => return None,
    })
}

fn value(rank: usize, index: usize) -> f32 {
    ((index + 7 * rank) % 251) as f32
}

/// One collective at one size.
struct Case<'a> {
    kind: Kind,
    collective: Collective<f32>,
    count: usize,
    input: &'a mut [f32],
    output: &'a mut [f32],
}

impl Case<'_> {
    /// The seconds of one call on the slowest rank.
    fn batch(&mut self, world: &Communicator, on: &Communicator, calls: usize) -> Result<f64> {
        world.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            match self.kind {
                Kind::Barrier => on.barrier()?,
                Kind::Broadcast => on.run(&self.collective, &mut *self.output)?,
                _ => on.run(&self.collective, (&*self.input, &mut *self.output))?,
            }
        }
        let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
        world.allreduce_in_place(&mut seconds, Op::Max)?;
        Ok(seconds[0])
    }

    fn check(&mut self, world: &Communicator, on: &Communicator) -> Result<()> {
        let (kind, rank, count) = (self.kind, world.rank(), self.count);
        let (input_blocks, output_blocks) = kind.blocks(true, 2);
        let ranks = match kind {
            Kind::Scan => rank + 1,
            Kind::ExclusiveScan => rank,
            _ => world.size(),
        };
        let due = |index: usize| {
            let at = index % count + if input_blocks == 2 { rank * count } else { 0 };
            match output_blocks {
                _ if kind.reduces() => (0..ranks).map(|rank| value(rank, at)).sum(),
                2 => value(index / count, at),
                _ => value(0, at),
            }
        };
        self.output.fill(0.0);
        if kind == Kind::Broadcast && rank == 0 {
            self.output.iter_mut().enumerate().for_each(|(index, it)| *it = due(index));
        }
        self.batch(world, on, 1)?;
        assert!(self.output.iter().enumerate().step_by(61).all(|(index, it)| *it == due(index)));
        Ok(())
    }
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// Ratios, each with the case that it is of.
#[derive(Default)]
struct Ratios(Vec<(f64, String)>);

impl Ratios {
    fn print(&mut self, what: &str, limit: f64) {
        self.0.sort_by(|a, b| b.0.total_cmp(&a.0));
        let over = self.0.iter().filter(|(ratio, _)| *ratio > limit).count();
        let worst =
            self.0.iter().take(over.clamp(1, 8)).map(|(ratio, case)| format!("{ratio:.2} {case}"));
        let middle = median(self.0.iter().map(|it| it.0));
        print!("# {what}: median {middle:.2}, {over} of {} over {limit}; ", self.0.len());
        println!("worst {}", Vec::from_iter(worst).join(", "));
    }
}

fn main() -> Result<()> {
    let world = weftlink::init()?;
    let (rank, ranks) = (world.rank(), world.size());
    let is_mapped = std::env::args().any(|argument| argument == "--mapped");
    let asked: Vec<_> = std::env::args().skip(1).filter_map(|name| Kind::named(&name)).collect();
    let longest = SIZES[SIZES.len() - 1] / 4;
    let mut heap = [vec![0.0; longest], vec![0.0; longest]];
    let mut shared = [SharedBuffer::zeroed(longest)?, SharedBuffer::zeroed(longest)?];
    let [input, output]: [&mut [f32]; 2] = match is_mapped {
        true => shared.each_mut().map(|buffer| &mut buffer[..]),
        false => heap.each_mut().map(|buffer| &mut buffer[..]),
    };
    input.iter_mut().enumerate().for_each(|(index, it)| *it = value(rank, index));
    let (mut chosen, mut reproducible, mut errors) = <(Ratios, Ratios, Ratios)>::default();

    for &kind in Kind::ALL.iter().filter(|kind| asked.is_empty() || asked.contains(kind)) {
        let Some(collective) = collective(kind) else { continue };
        for &size in if kind == Kind::Barrier { &[0] } else { &SIZES[..] } {
            let count = size / 4 / kind.blocks_in_size(ranks);
            let question = Question { kind, len: 4 * count, is_ordered: false, is_mapped };
            let mut candidates = world.chooser().candidates(question);
            candidates.retain(|candidate| candidate.left_out.is_none());
            let (input_blocks, output_blocks) = kind.blocks(rank == 0, ranks);
            let (input, output) =
                (&mut input[..count * input_blocks], &mut output[..count * output_blocks]);
            let mut case = Case { kind, collective: collective.clone(), count, input, output };

            let mut entrants = Vec::new();
            for candidate in &candidates {
                let rule = format!("{kind}:{}", candidate.name);
                let on = world.tuned(&Tuning::default().algorithms(&rule)?)?;
                case.check(&world, &on)?;
                let calls = (BATCH_SECONDS / case.batch(&world, &on, 3)?).ceil() as usize;
                entrants.push((on, calls.max(2), Vec::new()));
            }
            for _ in 0..TURNS {
                for (on, calls, times) in &mut entrants {
                    times.push(case.batch(&world, on, *calls)?);
                }
            }

            let times = |question| {
                let name = world.chooser().choice(question).0;
                (name, &entrants[candidates.iter().position(|it| it.name == name).unwrap()].2)
            };
            let ratio = |a: &[f64], b: &[f64]| median(a.iter().zip(b).map(|(a, b)| a / b));
            let (choice, usual) = times(question);
            let label = |name: &str| format!("{kind}:{size}:{name}");
            let over_best = entrants.iter().map(|other| ratio(usual, &other.2)).fold(1.0, f64::max);
            chosen.0.push((over_best, label(choice)));
            if kind.reduces() {
                let (name, ordered) = times(Question { is_ordered: true, ..question });
                reproducible.0.push((ratio(ordered, usual), label(name)));
            }
            for (candidate, (_, _, times)) in candidates.iter().zip(&entrants).filter(|_| rank == 0)
            {
                let (measured, predicted) =
                    (median(times.clone()) * 1e6, candidate.nanoseconds / 1e3);
                errors.0.push((
                    (measured / predicted).max(predicted / measured),
                    label(candidate.name),
                ));
                let (name, relative) = (candidate.name, ratio(times, usual));
                println!(
                    "{kind}\t{size}\t{name}\t{measured:.3} us\t{predicted:.3} predicted\t{relative:.3} of the choice"
                );
            }
        }
    }
    if rank == 0 {
        chosen.print("the choice over the best", 1.15);
        reproducible.print("reproducible over the choice", 1.3);
        errors.print("the factor between prediction and measurement", 2.0);
    }
    Ok(())
}
