//! The collectives that move data: out of place, on `f32`, as nccl-tests runs them by default.

use weftlink::{Communicator, Op, Result};
use weftlink_collectives::Kind;

use super::{Started, Workload};
use crate::bench::data::{Pattern, Terms, count_wrong, fill, poison, reserve};

const ROOT: usize = 0;

struct Collective<'a> {
    kind: Kind,
    world: &'a Communicator,
    pattern: Pattern,
    input: Vec<f32>,
    output: Vec<f32>,
}

pub(in crate::bench) fn start(kind: Kind, world: &Communicator, max_bytes: usize) -> Started<'_> {
    let (input, output) = (reserve(max_bytes)?, reserve(max_bytes)?);
    Ok(Box::new(Collective { kind, world, pattern: Pattern::default(), input, output }))
}

impl Workload for Collective<'_> {
    fn prepare(&mut self, bytes: usize, pattern: Pattern) -> Result<()> {
        let Self { kind, world, input, output, .. } = self;
        let (rank, ranks) = (world.rank(), world.size());
        let block = bytes / size_of::<f32>() / kind.blocks_in_size(ranks);
        let (input_blocks, output_blocks) = kind.blocks(rank == ROOT, ranks);
        let terms = Terms::new(pattern, ranks);
        let own = |index| {
            if kind.reduces() { terms.term(rank, index) } else { pattern.value(rank, index) }
        };
        fill(input, block * input_blocks, own);
        poison(output, block * output_blocks);
        if *kind == Kind::Broadcast && rank == ROOT {
            fill(output, block, own);
        }
        self.pattern = pattern;
        Ok(())
    }

    fn run(&mut self, iterations: u64) -> Result<()> {
        let Self { kind, world, input, output, .. } = self;
        (0..iterations).try_for_each(|_| match kind {
            Kind::Broadcast => world.broadcast(output, ROOT),
            Kind::Allreduce => world.allreduce(input, output, Op::Sum),
            Kind::ReduceScatter => world.reduce_scatter(input, output, Op::Sum),
            Kind::Allgather => world.allgather(input, output),
            Kind::Alltoall => world.alltoall(input, output),
            Kind::Reduce => world.reduce(input, output, Op::Sum, ROOT),
            Kind::Gather => world.gather(input, output, ROOT),
            Kind::Scatter => world.scatter(input, output, ROOT),
            _ => world.scan(input, output, Op::Sum),
        })
    }

    fn count_wrong(&mut self, _: u64) -> Result<u64> {
        let Self { kind, world, pattern, output, .. } = &*self;
        let (rank, block) = (world.rank(), output.len() / world.size());
        let terms = Terms::new(*pattern, world.size());
        Ok(count_wrong(output, |index| match kind {
            Kind::Broadcast => pattern.value(ROOT, index),
            Kind::Allreduce | Kind::Reduce => terms.sum(index),
            Kind::ReduceScatter => terms.sum(rank * output.len() + index),
            Kind::Allgather | Kind::Gather => pattern.value(index / block, index % block),
            Kind::Alltoall => pattern.value(index / block, rank * block + index % block),
            Kind::Scatter => pattern.value(ROOT, rank * output.len() + index),
            _ => (0..=rank).map(|rank| terms.term(rank, index)).sum(),
        }))
    }
}
