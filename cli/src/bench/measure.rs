//! Times a workload at one size, and checks what it did.

use std::time::{Duration, Instant};

use weftlink::{Communicator, Op};

use super::data::Pattern;
use super::workloads::Workload;
use crate::error::Result;

/// Odd, so that one of them is the median.
pub(super) const BATCHES: usize = 7;
/// Long enough to hide the clock, and the ranks' leaving a barrier at different times.
const BATCH_TIME: Duration = Duration::from_millis(8);

/// The same on every rank.
pub(super) struct Measurement {
    /// The time of one operation.
    pub(super) seconds: f64,
    /// How many operations a batch had.
    pub(super) operations: u64,
    /// How many wrong values each rank found.
    pub(super) wrong: Vec<u64>,
}

pub(super) fn measure(
    world: &Communicator,
    workload: &mut dyn Workload,
    bytes: usize,
) -> Result<Measurement> {
    // One iteration is checked alone, because repeating it could cover up what it left out. It
    // also makes the connections and touches the pages.
    workload.prepare(bytes, Pattern::new(bytes, 1))?;
    time_batch(world, workload, 1)?;
    let mut own_wrong = workload.count_wrong(1)?;

    let iterations = warm_up(world, workload)?;
    workload.prepare(bytes, Pattern::new(bytes, 2))?;
    let mut times = [Duration::ZERO; BATCHES];
    for time in &mut times {
        *time = time_batch(world, workload, iterations)?;
    }
    own_wrong += workload.count_wrong(iterations * BATCHES as u64)?;

    let mut wrong = vec![0; world.size()];
    world.allgather(&[own_wrong], &mut wrong)?;
    times.sort_unstable();
    let operations = iterations * workload.operations_per_iteration();
    let seconds = times[BATCHES / 2].as_secs_f64() / operations as f64;
    Ok(Measurement { seconds, operations, wrong })
}

/// Runs ever longer batches, and gives the number of iterations that fills [`BATCH_TIME`]. Ranks
/// agree on it, because they see the same times.
fn warm_up(world: &Communicator, workload: &mut dyn Workload) -> Result<u64> {
    let mut iterations = 1;
    loop {
        let mut time = time_batch(world, workload, iterations)?;
        if time >= BATCH_TIME / 2 {
            // A rank may only have lost its core for a moment.
            time = time.min(time_batch(world, workload, iterations)?);
        }
        if time >= BATCH_TIME / 2 {
            return Ok((iterations as f64 * BATCH_TIME.div_duration_f64(time)).ceil() as u64);
        }
        iterations *= 4;
    }
}

/// The slowest rank's time. Ranks with nothing to do wait in the allreduce, where they also serve
/// their windows.
pub(super) fn time_batch(
    world: &Communicator,
    workload: &mut dyn Workload,
    iterations: u64,
) -> Result<Duration> {
    world.barrier()?;
    let start = Instant::now();
    workload.run(iterations)?;
    let mut nanoseconds = [start.elapsed().as_nanos() as u64];
    world.allreduce_in_place(&mut nanoseconds, Op::Max)?;
    Ok(Duration::from_nanos(nanoseconds[0]))
}
