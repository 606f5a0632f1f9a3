//! Shows that the checks can fail, by doing the operations wrongly.

use weftlink::{Builder, Communicator};
use weftlink_bootstrap::MAX_RANKS;
use weftlink_collectives::Kind;

use super::catalogue::{BENCHMARKS, Benchmark};
use super::data::{Pattern, Terms, count_wrong, fill};
use super::sizes::SizeRange;
use super::sweep;
use super::workloads::{Started, Workload, barrier, collectives};
use crate::error::Error;
use crate::launch::ranks::reserve_port;

const BYTES: usize = 64;

/// Runs a job of two threads.
fn on_two_ranks<T: Send>(work: impl Fn(&Communicator) -> T + Sync) -> [T; 2] {
    let (_reservation, root) = reserve_port().unwrap();
    let job = Builder::new().size(2).root(root).secret("known to both threads");
    let run = |rank| work(&job.clone().rank(rank).init().unwrap());
    std::thread::scope(|scope| {
        [0, 1].map(|rank| scope.spawn(move || run(rank))).map(|thread| thread.join().unwrap())
    })
}

/// Each rank's wrong values after one iteration was due.
fn wrong_after(benchmark: &Benchmark, iterations: u64, phases: [u64; 2]) -> [u64; 2] {
    on_two_ranks(|world| {
        let mut workload = (benchmark.start)(world, BYTES).unwrap();
        let mut wrong = 0;
        // A correct round comes first, whose results must not be mistaken for the second's.
        for (iterations, phase) in [(1, 1), (iterations, phases[world.rank()])] {
            assert_eq!(wrong, 0);
            workload.prepare(BYTES, Pattern::new(BYTES, phase)).unwrap();
            world.barrier().unwrap();
            workload.run(iterations).unwrap();
            world.barrier().unwrap();
            wrong = workload.count_wrong(1).unwrap();
            world.barrier().unwrap();
        }
        wrong
    })
}

#[test]
fn an_operation_that_is_left_out_or_moves_other_data_is_noticed() {
    for benchmark in BENCHMARKS.iter().filter(|benchmark| benchmark.name != "barrier") {
        let receivers = match benchmark.name {
            "stream" | "put" | "atomic" | "broadcast" => [false, true],
            "get" | "reduce" | "gather" => [true, false],
            _ => [true, true],
        };
        let left_out = wrong_after(benchmark, 0, [1, 1]);
        assert_eq!(left_out.map(|wrong| wrong > 0), receivers, "{}", benchmark.name);
        assert_ne!(wrong_after(benchmark, 1, [1, 2]), [0, 0], "{}", benchmark.name);
    }
}

#[test]
fn a_barrier_that_ends_before_every_rank_has_arrived_is_noticed() {
    let wrong = on_two_ranks(|world| {
        let mut workload = barrier::barrier(world, 0).unwrap();
        let wrong = if world.rank() == 0 {
            workload.count_wrong(1).unwrap()
        } else {
            world.barrier().map(|()| 0).unwrap()
        };
        world.barrier().unwrap();
        wrong
    });
    assert_eq!(wrong, [1, 0]);
}

#[test]
fn wrong_results_on_one_rank_fail_every_rank() {
    /// Rank 1 expects other data than it is sent.
    struct Misled<'a>(Box<dyn Workload + 'a>, usize);
    impl Workload for Misled<'_> {
        fn prepare(&mut self, bytes: usize, _: Pattern) -> weftlink::Result<()> {
            self.0.prepare(bytes, Pattern::new(bytes, self.1 as u64))
        }
        fn run(&mut self, iterations: u64) -> weftlink::Result<()> {
            self.0.run(iterations)
        }
        fn count_wrong(&mut self, iterations: u64) -> weftlink::Result<u64> {
            self.0.count_wrong(iterations)
        }
    }
    fn start(world: &Communicator, bytes: usize) -> Started<'_> {
        Ok(Box::new(Misled(collectives::start(Kind::Broadcast, world, bytes)?, world.rank())))
    }
    let broadcast = BENCHMARKS.iter().find(|benchmark| benchmark.name == "broadcast").unwrap();
    let (misled, range) = (Benchmark { start, ..*broadcast }, SizeRange { min: 64, max: 256 });
    for outcome in on_two_ranks(|world| sweep(world, &misled, range, false)) {
        let Err(Error::Verdict(verdict)) = outcome else { panic!("{outcome:?}") };
        assert!(verdict.starts_with("broadcast of 64 bytes gave rank 1 wrong"), "{verdict}");
    }
}

#[test]
fn data_from_another_rank_or_position_is_noticed() {
    let (pattern, mut bytes) = (Pattern::new(4096, 1), Vec::<u8>::new());
    fill(&mut bytes, 4096, |index| pattern.value(0, index));
    for (rank, shift) in [(1, 0), (256, 0), (0, 1), (0, 256), (0, 1 << 16)] {
        assert!(count_wrong(&bytes, |index| pattern.value(rank, index + shift)) > 4000);
    }
    bytes[4095] ^= 1;
    assert_eq!(count_wrong(&bytes, |index| pattern.value(0, index)), 1);
}

#[test]
fn sums_are_exact_in_jobs_of_any_size() {
    for ranks in [1, 2, 14, 1000, MAX_RANKS] {
        let terms = Terms::new(Pattern::new(BYTES, 1), ranks);
        for index in 0..4 {
            let sum: f32 = (0..ranks).rev().map(|rank| terms.term(rank, index)).sum();
            assert_eq!(sum, terms.sum(index), "{ranks} ranks");
        }
    }
}
