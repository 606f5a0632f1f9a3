//! Fuzzing without instrumentation: seeded mutations of valid inputs.

use fastrand::Rng;

use super::{Decoder, MAX_INPUT_BYTES, heap};

const MUTANTS: usize = 500;
const MUTANTS_IN_A_LONG_RUN: usize = 30_000;

/// Runs each decoder on its seeds, and on mutants of them.
///
/// # Panics
/// At a fault, or if a decoder refuses a seed or accepts everything, and so would find none.
pub fn sample(decoders: &[Decoder]) {
    heap::assert_is_measured();
    let is_long =
        std::env::var_os("WEFTLINK_TEST_LONG").is_some_and(|it| !it.is_empty() && it != "0");
    let mutants = if is_long { MUTANTS_IN_A_LONG_RUN } else { MUTANTS };
    for decoder @ Decoder { name, .. } in decoders {
        let run = |bytes: &[u8]| {
            let outcome = std::panic::catch_unwind(|| decoder.run(bytes));
            outcome.unwrap_or_else(|_| panic!("{name} fails on b\"{}\"", bytes.escape_ascii()))
        };
        let (seeds, mut random, mut accepted) = ((decoder.seeds)(), Rng::with_seed(1), 0);
        for (index, seed) in seeds.iter().enumerate() {
            assert!(run(seed), "{name} refuses its seed {index}");
        }
        for seed in seeds.iter().cycle().take(mutants) {
            let mut bytes = seed.clone();
            (0..random.u8(1..4)).for_each(|_| mutate(&mut bytes, &seeds, &mut random));
            bytes.truncate(MAX_INPUT_BYTES);
            accepted += usize::from(run(&bytes));
        }
        assert!(accepted < mutants, "{name} accepts every mutant");
    }
}

fn mutate(bytes: &mut Vec<u8>, seeds: &[Vec<u8>], random: &mut Rng) {
    let start = random.usize(..=bytes.len());
    let span = start..bytes.len().min(start + (1 << random.u8(..4)));
    match random.u8(..8) {
        0 => bytes.truncate(start),
        1 => drop(bytes.drain(span)),
        2 => random.fill(&mut bytes[span]),
        3 => bytes[span].fill([0, 0xff][random.usize(..2)]),
        4 => {
            let other = &seeds[random.usize(..seeds.len())];
            let piece = other.iter().skip(random.usize(..=other.len())).take(random.usize(..64));
            bytes.splice(start..start, piece.copied());
        }
        _ => bytes[span].iter_mut().take(1).for_each(|byte| *byte ^= 1 << random.u8(..8)),
    }
}

/// Gives a crate's tests the measuring allocator, and one that [`sample()`]s these decoders.
#[doc(hidden)]
#[macro_export]
macro_rules! sample_in_tests {
    ($decoders:expr) => {
        #[cfg(test)]
        #[global_allocator]
        static ALLOCATOR: $crate::fuzz::heap::Measuring = $crate::fuzz::heap::Measuring;

        #[test]
        fn mutants_of_valid_inputs_do_no_harm() {
            $crate::fuzz::sample($decoders);
        }
    };
}
