//! Runs checked allreduces until a file exists. Rank 0 prints a line after each round.
//!
//! Usage: `allreduce_loop LARGEST_BYTES STOP_FILE`

use std::path::Path;
use std::process::ExitCode;

use weftlink::transport::settings::parse_bytes;
use weftlink::{Communicator, Op};

/// Differs in every element and every round, so a repeated or a late fragment gives a wrong sum.
fn seed(round: u64, index: usize) -> u64 {
    (round << 32 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn check_allreduce(world: &Communicator, round: u64, count: usize) -> weftlink::Result<()> {
    let (factor, ranks) = (world.rank() as u64 + 1, world.size() as u64);
    let mut sums = Vec::from_iter((0..count).map(|index| seed(round, index).wrapping_mul(factor)));
    world.allreduce_in_place(&mut sums, Op::Sum)?;
    for (index, sum) in sums.into_iter().enumerate() {
        let expected = seed(round, index).wrapping_mul(ranks * (ranks + 1) / 2);
        assert_eq!(sum, expected, "round {round}, element {index} of {count}");
    }
    Ok(())
}

fn run(largest: usize, stop_file: &Path) -> weftlink::Result<()> {
    let world = weftlink::init()?;
    for round in 0.. {
        for bytes in [8, largest / 64, largest] {
            check_allreduce(&world, round, bytes / 8)?;
        }
        let mut stop = [u8::from(stop_file.exists())];
        world.broadcast(&mut stop, 0)?;
        if stop == [1] {
            break;
        }
        if world.rank() == 0 {
            println!("round {round}");
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [largest, stop_file] = &arguments[..] else { panic!("give LARGEST_BYTES and STOP_FILE") };
    let outcome = run(parse_bytes(largest).expect("a size"), Path::new(stop_file));
    outcome
        .map_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
