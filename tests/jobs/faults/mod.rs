//! Faults that are named, and jobs that carry on. `lost_peers`, `mismatches` and `timeouts` have
//! the single cases, and `tests/simulation` the races.

mod blame;
mod deadlines;
mod exhaustion;
mod host_program;
mod matrix;
mod recovery;
mod soak;

use std::time::Duration;

use weftlink::{Communicator, Error, Op, PeerName, Result};

use crate::common::{is_long_run, named_backend, scale};
use crate::harness::{Fabric, side_channel};

/// Long enough for a rank that lives to answer, on a busy machine.
fn short_timeout() -> Duration {
    Duration::from_secs(if scale() > 8 { 6 } else { 2 })
}

/// For a test that takes a while.
fn fabrics() -> Vec<Fabric> {
    if is_long_run() && named_backend().is_none() {
        vec![Fabric::Shm, Fabric::Tcp]
    } else {
        vec![Fabric::any()]
    }
}

#[track_caller]
fn assert_lost<T>(result: Result<T>, rank: usize) {
    match result.map(drop) {
        Err(Error::PeerLost { peer, .. }) if peer == PeerName::Rank(rank) => {}
        other => panic!("expected the loss of rank {rank}, got {other:?}"),
    }
}

/// Checks that a communicator has these ranks of the job, and works.
#[track_caller]
fn assert_consists_of(world: &Communicator, ranks: &[usize]) {
    let own = world.job_rank(world.rank()).unwrap();
    let mut all = vec![usize::MAX; world.size()];
    world.allgather(&[own], &mut all).unwrap();
    assert_eq!(all, ranks);
    let mut sums = vec![own as u64; 40_000];
    world.allreduce_in_place(&mut sums, Op::Sum).unwrap();
    assert!(sums.iter().all(|&sum| sum as usize == ranks.iter().sum::<usize>()));
}

/// Kills this rank, if it is the victim, once every rank has started.
fn kill_at_the_start(world: &Communicator, victim: usize) {
    side_channel::meet("started", world.rank(), world.size());
    if world.rank() == victim {
        side_channel::kill_this_rank();
    }
}
