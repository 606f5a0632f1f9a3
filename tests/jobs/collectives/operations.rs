//! Operations beyond those on plain numbers.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use weftlink::{Collective, Communicator, Error, Located, Op, Operation, Pod, UserOp, bf16, f16};

use super::reference::Arithmetic;
use super::{Sweep, kinds, with_each_algorithm};
use crate::harness::{Fabric, Job, scaled};

fn on_several_jobs(body: impl Fn(&Communicator)) {
    for (size, fabric) in
        [(1, Fabric::Shm), (2, Fabric::Tcp), (3, Fabric::ChaosShm(2)), (6, Fabric::Mixed)]
    {
        Job::new(size, fabric).run(|world| body(&world));
    }
}

/// Runs every reduction by every algorithm that may serve it.
fn check_reductions<T: Pod + Send>(
    world: &Communicator,
    op: impl Operation<T> + Copy,
    random: &dyn Fn(&mut Rng) -> T,
    combine: &dyn Fn(T, T) -> T,
    long: usize,
) {
    let arithmetic = Arithmetic { random, combine, finish: &|result, _| result };
    let mut sweep = Sweep { world, random: Rng::with_seed(world.size() as u64) };
    for kind in kinds().filter(|kind| kind.reduces()) {
        with_each_algorithm(world, kind, |world| {
            for count in [0, 11, long] {
                let case = sweep.case(kind, count);
                case.check(world, &arithmetic, &|blocks| case.collective(op, blocks), None);
            }
        });
    }
}

/// An element of 12 bytes, which no segment is a multiple of.
type Triple = [u32; 3];

fn random_triple(random: &mut Rng) -> Triple {
    [(); 3].map(|()| random.u32(..) | 1)
}

fn elementwise<T: Copy>(combine: fn(T, T) -> T) -> impl Fn(&[T], &mut [T]) {
    move |left, right| {
        left.iter().zip(right).for_each(|(left, right)| *right = combine(*left, *right))
    }
}

#[test]
fn the_users_operation_that_is_not_commutative_gets_the_ranks_in_order() {
    /// The product of two upper triangular matrices.
    fn product([a, b, c]: Triple, [d, e, f]: Triple) -> Triple {
        [a.wrapping_mul(d), a.wrapping_mul(e).wrapping_add(b.wrapping_mul(f)), c.wrapping_mul(f)]
    }
    on_several_jobs(|world| {
        let op = UserOp::ordered(elementwise(product));
        check_reductions(world, &op, &random_triple, &product, scaled(30_001, 12_001));
    });
}

#[test]
fn the_users_commutative_operation() {
    fn mix(left: Triple, right: Triple) -> Triple {
        [left[0].wrapping_add(right[0]), left[1] ^ right[1], left[2].max(right[2])]
    }
    on_several_jobs(|world| {
        let op = UserOp::commutative(elementwise(mix));
        check_reductions(world, &op, &random_triple, &mix, scaled(30_001, 12_001));
    });
}

#[test]
fn min_and_max_with_location() {
    on_several_jobs(|world| {
        let random = |random: &mut Rng| Located {
            value: f64::from(random.i8(-2..2)),
            location: random.u64(..),
        };
        let least = |a: Located<f64>, b: Located<f64>| {
            if (a.value, a.location) <= (b.value, b.location) { a } else { b }
        };
        check_reductions(world, Op::MinLocation, &random, &least, 3001);

        let mut best =
            [Located { value: -(world.rank() as i32 / 2), location: 9 - world.rank() as u32 }];
        world.allreduce_in_place(&mut best, Op::MaxLocation).unwrap();
        assert_eq!(best, [Located { value: 0, location: if world.size() > 1 { 8 } else { 9 } }]);
    });
}

/// `long` is a count that takes several chunks.
pub(super) fn check_widened(world: &Communicator, long: usize) {
    macro_rules! check {
        ($float:ty, $world:expr, $op:expr, $counts:expr) => {{
            let mut sweep = Sweep { world: $world, random: Rng::with_seed(16) };
            for (kind, count) in
                kinds().filter(|kind| kind.reduces()).flat_map(|kind| $counts.map(|it| (kind, it)))
            {
                let sum = std::cell::Cell::new(None);
                let arithmetic = Arithmetic {
                    random: &|random| <$float>::from_f32(f32::from(random.u16(..4000))),
                    // These sums are exact in f32, and would be rounded at every step in 16 bits.
                    combine: &|left: $float, right: $float| {
                        sum.set(Some(sum.get().unwrap_or(left.to_f32()) + right.to_f32()));
                        left
                    },
                    finish: &|only, ranks| {
                        let divisor = if $op == Op::Average { ranks as f32 } else { 1.0 };
                        <$float>::from_f32(sum.take().unwrap_or(only.to_f32()) / divisor)
                    },
                };
                let case = sweep.case(kind, count);
                case.check(
                    $world,
                    &arithmetic,
                    &|blocks| case.collective($op, blocks).accumulate_in_f32(),
                    None,
                );
            }
        }};
    }
    check!(f16, world, Op::Sum, [0, 1, 1000]);
    check!(bf16, world, Op::Average, [7, long]);
}

#[test]
fn sixteen_bit_floats_accumulate_in_f32() {
    on_several_jobs(|world| {
        check_widened(world, if world.size() <= 3 { 600_001 } else { 90_001 });

        let mut large = [f16::MAX];
        world.run(&Collective::allreduce(Op::Average).accumulate_in_f32(), &mut large).unwrap();
        assert_eq!(large, [f16::MAX]);
    });
}

#[test]
fn the_users_operation_runs_outside_the_lock() {
    Job::new(2, Fabric::any()).run(|world| {
        let (inner, calls) = (Arc::new(world.duplicate().unwrap()), Arc::new(AtomicUsize::new(0)));
        let counted = calls.clone();
        let op = UserOp::commutative(move |left: &[u32], right| {
            // Either of these would wait for ever if the lock were held.
            inner.try_probe(0, 0).unwrap();
            std::thread::scope(|threads| {
                threads.spawn(|| inner.backend(0).unwrap()).join().unwrap()
            });
            right[0] += left[0];
            counted.fetch_add(1, Relaxed);
        });
        let mut sum = [2];
        world.allreduce_in_place(&mut sum, &op).unwrap();
        assert_eq!(sum, [4]);
        let mut ran = [calls.load(Relaxed) as u64];
        world.allreduce_in_place(&mut ran, Op::Sum).unwrap();
        assert_ne!(ran, [0]);
    });
}

#[test]
fn an_operation_that_panics_fails_its_collective_on_every_rank() {
    Job::new(3, Fabric::any()).run(|world| {
        let (own, op) =
            (world.duplicate().unwrap(), UserOp::ordered(|_: &[u8], _| panic!("on purpose")));
        let error = own.allreduce_in_place(&mut [0], &op).unwrap_err();
        assert!(matches!(error, Error::OperationPanicked | Error::Abandoned { .. }), "{error:?}");
        assert!(error.to_string().contains("operation panicked"), "{error}");
        world.barrier().unwrap();
    });
}
