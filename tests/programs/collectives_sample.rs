//! Makes the calls of `collectives_sample.c` with Weftlink, and writes the same lines.

use std::fmt::Write;

use weftlink::{Blocks, Collective, Communicator, Located, Op, Operation, Result, UserOp};

struct Sample<'a> {
    world: &'a Communicator,
    count: usize,
    input: Vec<i64>,
    output: Vec<i64>,
    lines: &'a mut String,
}

fn compose(left: &[i64], right: &mut [i64]) {
    for (&first, then) in left.iter().zip(right) {
        let (factor, addend) = ((*then >> 32) as u32, *then as u32);
        let a = ((first >> 32) as u32).wrapping_mul(factor);
        let b = (first as u32).wrapping_mul(factor).wrapping_add(addend);
        *then = (u64::from(a) << 32 | u64::from(b)) as i64;
    }
}

impl Sample<'_> {
    fn record(&mut self, name: &str) {
        let mix = |hash: u64, &value: &i64| {
            hash.wrapping_mul(1_099_511_628_211).wrapping_add(value as u64)
        };
        let (hash, first) = (self.output.iter().fold(0, mix), self.output[0]);
        writeln!(self.lines, "{name} {}: {first} {hash:016x}", self.count).unwrap();
        self.output.fill(-99);
    }

    fn call(
        &mut self,
        name: &str,
        collective: Collective<i64>,
        lens: (usize, usize),
    ) -> Result<()> {
        self.world.run(&collective, (&self.input[..lens.0], &mut self.output[..lens.1]))?;
        self.record(name);
        Ok(())
    }

    fn varying(&self, from: usize, to: usize) -> usize {
        self.count * ((from + 2 * to + 1) % 3) / 2
    }

    fn reductions(&mut self, op: impl Operation<i64> + Copy, scans: bool) -> Result<()> {
        let (n, ranks) = (self.count, self.world.size());
        let counts = Vec::from_iter((0..ranks).map(|rank| self.varying(rank, 0)));
        let varying = Collective::reduce_scatter_varying(op, &Blocks::packed(&counts)?);
        self.call("allreduce", Collective::allreduce(op), (n, n))?;
        self.call("reduce", Collective::reduce(op, ranks / 2), (n, n))?;
        self.call("reduce-scatter", Collective::reduce_scatter(op), (n * ranks, n))?;
        self.call("reduce-scatterv", varying, (n * ranks, counts[self.world.rank()]))?;
        if scans {
            self.call("scan", Collective::scan(op), (n, n))?;
            self.call("exscan", Collective::exclusive_scan(op), (n, n))?;
        }
        Ok(())
    }
}

fn sample(world: &Communicator, n: usize, lines: &mut String) -> Result<()> {
    let (rank, ranks, root) = (world.rank(), world.size(), world.size() / 2);
    let (size, all) = ((n + 1) * ranks, n * ranks);
    let value = |index: usize| ((index * 2_654_435_761 + rank * 40503) >> 7) as i64 % 15 - 7;
    let input = (0..size).map(value).collect();
    let mut sample = Sample { world, count: n, input, output: vec![-99; size], lines };

    let places = Vec::from_iter((0..ranks).rev().map(|place| place * (n + 1)));
    let blocks = |count: &dyn Fn(usize) -> usize| {
        Blocks::at(&Vec::from_iter((0..ranks).map(count)), &places)
    };
    let common = blocks(&|other| sample.varying(other, 0))?;
    let sent = blocks(&|other| sample.varying(rank, other))?;
    let received = blocks(&|other| sample.varying(other, rank))?;
    let own = sample.varying(rank, 0);

    sample.output[..n].copy_from_slice(&sample.input[..n]);
    world.broadcast(&mut sample.output[..n], root)?;
    sample.record("broadcast");
    sample.call("gather", Collective::gather(root), (n, all))?;
    sample.call("scatter", Collective::scatter(root), (all, n))?;
    sample.call("allgather", Collective::allgather(), (n, all))?;
    sample.call("alltoall", Collective::alltoall(), (all, all))?;
    sample.call("gatherv", Collective::gather_varying(&common, root), (own, size))?;
    sample.call("scatterv", Collective::scatter_varying(&common, root), (size, own))?;
    sample.call("allgatherv", Collective::allgather_varying(&common), (own, size))?;
    sample.call("alltoallv", Collective::alltoall_varying(&sent, &received), (size, size))?;

    for op in [Op::Sum, Op::Product, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor] {
        sample.reductions(op, true)?;
    }
    sample.reductions(&UserOp::ordered(compose), true)?;
    for op in [Op::LogicalAnd, Op::LogicalOr, Op::LogicalXor] {
        sample.reductions(op, false)?;
    }
    for op in [Op::MinLocation, Op::MaxLocation] {
        let pairs: &mut [Located<i32>] = bytemuck::cast_slice_mut(&mut sample.output[..n]);
        for (pair, &value) in pairs.iter_mut().zip(&sample.input) {
            *pair = Located { value: value as i32, location: (ranks - rank) as u32 };
        }
        world.allreduce_in_place(pairs, op)?;
        sample.record("location");
    }
    Ok(())
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let folder = std::env::args().nth(1).ok_or("usage: collectives_sample FOLDER")?;
    let (world, mut lines) = (weftlink::init()?, String::new());
    let colour = if world.size() < 4 { 0 } else { world.rank() as u64 % 2 };
    let half = world.split(Some(colour), -(world.rank() as i64))?.ok_or("no half")?;
    for count in [0, 1, 37, 20011] {
        sample(&world, count, &mut lines)?;
    }
    sample(&half, 5, &mut lines)?;
    Ok(std::fs::write(format!("{folder}/{}", world.rank()), lines)?)
}
