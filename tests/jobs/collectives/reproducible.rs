//! In reproducible mode, a sum is one documented expression, whatever else differs.

use fastrand::Rng;
use weftlink::{Communicator, Op, Tuning};
use weftlink_collectives::Kind;

use crate::harness::{Fabric, Job, scaled};

/// Its sums round differently in nearly every order.
fn input(rank: usize, count: usize) -> Vec<f32> {
    let mut random = Rng::with_seed(rank as u64);
    let period =
        Vec::from_iter((0..1009).map(|_| (random.f32() - 0.5) * 10f32.powi(random.i32(0..4))));
    period.into_iter().cycle().take(count).collect()
}

fn by_halves(terms: &[f32]) -> f32 {
    match terms.split_at(terms.len() / 2) {
        ([], only) => only[0],
        (left, right) => by_halves(left) + by_halves(right),
    }
}

fn sum(terms: &[f32]) -> f32 {
    let (pairs, singles) = terms.split_at(2 * (terms.len() - (1 << terms.len().ilog2())));
    by_halves(&Vec::from_iter(pairs.chunks(2).map(by_halves).chain(singles.iter().copied())))
}

fn prefix(terms: &[f32]) -> f32 {
    match terms.split_at(terms.len() & (terms.len() - 1)) {
        ([], run) => by_halves(run),
        (before, run) => prefix(before) + by_halves(run),
    }
}

fn check(world: &Communicator, kind: Kind, count: usize) {
    let (rank, ranks) = (world.rank(), world.size());
    let (blocks, root) = (kind.blocks_in_size(ranks), ranks / 2);
    let (own, mut output) = (input(rank, count * blocks), vec![0.0; count]);
    let (contributors, combine): (_, fn(&[f32]) -> f32) = match kind {
        Kind::Allreduce => (world.allreduce(&own, &mut output, Op::Sum).map(|()| ranks), sum),
        Kind::ReduceScatter => {
            (world.reduce_scatter(&own, &mut output, Op::Sum).map(|()| ranks), sum)
        }
        Kind::Reduce => (
            world
                .reduce(&own, &mut output, Op::Sum, root)
                .map(|()| ranks * usize::from(rank == root)),
            sum,
        ),
        Kind::Scan => (world.scan(&own, &mut output, Op::Sum).map(|()| rank + 1), prefix),
        _ => (world.exclusive_scan(&own, &mut output, Op::Sum).map(|()| rank), prefix),
    };
    let inputs = Vec::from_iter((0..contributors.unwrap()).map(|rank| input(rank, 1009)));
    if !inputs.is_empty() {
        let period =
            (0..1009).map(|at| combine(&Vec::from_iter(inputs.iter().map(|it| it[at]))).to_bits());
        let expected =
            Vec::from_iter(period).into_iter().cycle().skip(rank % blocks * count % 1009);
        assert!(
            output.iter().map(|sum| sum.to_bits()).eq(expected.take(count)),
            "{kind} of {count}"
        );
    }
}

#[test]
fn the_bits_are_the_same_on_every_backend_placement_size_and_algorithm() {
    let jobs = [
        (3, Fabric::Shm),
        (5, Fabric::Tcp),
        (6, Fabric::Mixed),
        (7, Fabric::ChaosShm(5)),
        (8, Fabric::Shm),
    ];
    for (size, fabric) in jobs {
        let job = Job::new(size, fabric)
            .variables(|it| drop(it.insert("WEFTLINK_REPRODUCIBLE", "On".into())));
        job.run(|world| {
            // The same ranks in another order are another placement.
            let dealt = world.split(Some(0), world.rank() as i64 % 2).unwrap().unwrap();
            for kind in [
                Kind::Allreduce,
                Kind::Reduce,
                Kind::ReduceScatter,
                Kind::Scan,
                Kind::ExclusiveScan,
            ] {
                for count in
                    [1, 50, 3000, scaled(2_000_003, 100_003) / kind.blocks_in_size(size) / 2]
                {
                    check(&world, kind, count);
                    check(&dealt, kind, count.min(3001));
                }
                for name in kind.algorithms() {
                    let tuning =
                        Tuning::default().reproducible(true).algorithms(&format!("{kind}:{name}"));
                    check(&world.tuned(&tuning.unwrap()).unwrap(), kind, 2003);
                }
            }
        });
    }
}
