//! Dispatch of tokens to experts, against a dense reference.

mod case;
#[path = "../../../examples/experts.rs"]
#[expect(dead_code, reason = "its `main` is not called")]
mod example;
mod faults;
mod overlap;
mod refusals;

use weftlink::experts::{Mode, Quantisation};
use weftlink::{Communicator, bf16, f16};

use self::case::{Case, Choosing, Number};
use crate::harness::{Fabric, Job, is_long_run, scaled, side_channel};

const MODES: [Mode; 2] = [Mode::Throughput, Mode::LowLatency];

fn random_rounds<T: Number>(world: &Communicator, seed: u64) {
    let mut case = Case::random(world.size(), seed);
    let mut dispatcher = case.config().build::<T>(world).unwrap();
    for _ in 0..3 {
        println!("{case:?}");
        case.round_trip(world, &mut dispatcher);
        case = case.next_batch();
    }
}

#[test]
fn random_layers_match_the_reference() {
    let mut jobs = vec![
        (1, Fabric::Shm),
        (2, Fabric::Tcp),
        (3, Fabric::Shm),
        (5, Fabric::Mixed),
        (3, Fabric::ChaosShm(1)),
        (2, Fabric::ChaosTcp(2)),
    ];
    if is_long_run() {
        jobs.extend(Fabric::sample().into_iter().flat_map(|it| [(2, it), (5, it), (8, it)]));
    }
    for (job, (size, fabric)) in (0..).zip(jobs) {
        Job::new(size, fabric).run(|world| {
            for seed in 0..scaled(if is_long_run() { 60 } else { 6 }, 3) as u64 {
                let run = [random_rounds::<f32>, random_rounds::<bf16>, random_rounds::<f16>];
                run[seed as usize % 3](&world, job << 32 | seed);
            }
        });
    }
}

/// The blocks are beyond every eager limit, and in the long run the shape is DeepSeek-V3's.
#[test]
fn large_batches_match_it_also_when_every_token_picks_one_expert() {
    let tokens = if is_long_run() { scaled(128, 20) } else { 20 };
    for (size, fabric) in [(3, Fabric::Mixed), (2, Fabric::Tcp)] {
        Job::new(size, fabric).run(|world| {
            for mode in MODES {
                let top_k = if is_long_run() { 8 } else { 2 };
                let case = Case { mode, ..Case::plain(size, tokens, (256, 7168, top_k)) };
                let mut dispatcher = case.config().build::<bf16>(&world).unwrap();
                case.round_trip(&world, &mut dispatcher);
                let case = Case { choosing: Choosing::Only(255), ..case.next_batch() };
                Case { tokens: vec![tokens; size], ..case }.round_trip(&world, &mut dispatcher);
            }
        });
    }
}

#[test]
fn quantisation_costs_under_one_percent_in_int8_and_four_in_fp8() {
    Job::new(2, Fabric::any()).run(|world| {
        let (tokens, hidden) = if is_long_run() { (scaled(128, 16), 7168) } else { (16, 1024) };
        for (quantisation, limit) in [(Quantisation::Int8, 0.01), (Quantisation::Fp8, 0.04)] {
            for scale_group in [128, hidden] {
                let case = Case::plain(2, tokens, (256, hidden, 8));
                let case = Case { quantisation: Some(quantisation), scale_group, ..case };
                let mut dispatcher = case.config().build::<bf16>(&world).unwrap();
                let error = case.round_trip(&world, &mut dispatcher);
                side_channel::note(format_args!("{quantisation:?} by {scale_group}: {error:.4}"));
                assert!(error > limit / 4.0 && error < limit, "{error}");
            }
        }
    });
}

#[test]
fn a_token_crosses_once_however_many_of_a_ranks_experts_it_chooses() {
    Job::new(2, Fabric::Tcp).run(|world| {
        let case = Case { choosing: Choosing::Only(7), ..Case::plain(2, 10, (8, 1000, 4)) };
        let mut dispatcher = case.config().build::<f32>(&world).unwrap();
        let sent = || world.counters(1 - world.rank()).unwrap().bytes_sent;
        let before = sent();
        case.round_trip(&world, &mut dispatcher);
        // Rank 0 sends its tokens, and rank 1 their sums.
        assert!((40_000..41_000).contains(&(sent() - before)), "{}", sent() - before);
    });
}

#[test]
fn the_example_matches_its_own_reference() {
    Job::new(3, Fabric::any()).run(|world| assert!(example::run(&world).unwrap() < 1e-6));
}
