//! The collectives that move data: out of place, on `f32`, as nccl-tests runs them by default.

use weftlink::{Communicator, Op, Result};

use super::{Started, Workload};
use crate::bench::data::{Pattern, Terms, count_wrong, fill, poison, reserve};

const ROOT: usize = 0;

#[derive(Clone, Copy)]
enum Kind {
    Broadcast,
    Allreduce,
    ReduceScatter,
    Allgather,
    Alltoall,
}

struct Collective<'a> {
    kind: Kind,
    world: &'a Communicator,
    pattern: Pattern,
    input: Vec<f32>,
    output: Vec<f32>,
}

pub(in crate::bench) fn broadcast(world: &Communicator, max_bytes: usize) -> Started<'_> {
    start(Kind::Broadcast, world, max_bytes)
}

pub(in crate::bench) fn allreduce(world: &Communicator, max_bytes: usize) -> Started<'_> {
    start(Kind::Allreduce, world, max_bytes)
}

pub(in crate::bench) fn reduce_scatter(world: &Communicator, max_bytes: usize) -> Started<'_> {
    start(Kind::ReduceScatter, world, max_bytes)
}

pub(in crate::bench) fn allgather(world: &Communicator, max_bytes: usize) -> Started<'_> {
    start(Kind::Allgather, world, max_bytes)
}

pub(in crate::bench) fn alltoall(world: &Communicator, max_bytes: usize) -> Started<'_> {
    start(Kind::Alltoall, world, max_bytes)
}

fn start(kind: Kind, world: &Communicator, max_bytes: usize) -> Started<'_> {
    let (input, output) = (reserve(max_bytes)?, reserve(max_bytes)?);
    Ok(Box::new(Collective { kind, world, pattern: Pattern::default(), input, output }))
}

impl Workload for Collective<'_> {
    fn prepare(&mut self, bytes: usize, pattern: Pattern) -> Result<()> {
        let Self { kind, world, input, output, .. } = self;
        let (rank, whole) = (world.rank(), bytes / size_of::<f32>());
        let block = whole / world.size();
        let terms = Terms::new(pattern, world.size());
        let own = |index| pattern.value(rank, index);
        poison(output, if matches!(kind, Kind::ReduceScatter) { block } else { whole });
        match kind {
            Kind::Broadcast if rank == ROOT => fill(output, whole, own),
            Kind::Broadcast => {}
            Kind::Allreduce | Kind::ReduceScatter => {
                fill(input, whole, |index| terms.term(rank, index));
            }
            Kind::Allgather => fill(input, block, own),
            Kind::Alltoall => fill(input, whole, own),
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
        })
    }

    fn count_wrong(&mut self, _: u64) -> Result<u64> {
        let Self { kind, world, pattern, output, .. } = &*self;
        let (rank, block) = (world.rank(), output.len() / world.size());
        let terms = Terms::new(*pattern, world.size());
        Ok(count_wrong(output, |index| match kind {
            Kind::Broadcast => pattern.value(ROOT, index),
            Kind::Allreduce => terms.sum(index),
            Kind::ReduceScatter => terms.sum(rank * output.len() + index),
            Kind::Allgather => pattern.value(index / block, index % block),
            Kind::Alltoall => pattern.value(index / block, rank * block + index % block),
        }))
    }
}
