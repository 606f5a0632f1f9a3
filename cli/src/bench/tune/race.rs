//! Times one benchmark on communicators that differ in a setting.

use std::time::Duration;

use weftlink::{Communicator, Op};

use crate::bench::catalogue::Benchmark;
use crate::bench::data::Pattern;
use crate::bench::measure::time_batch;
use crate::error::{Error, Result};

/// The entrants take turns, so that a machine whose speed drifts treats them alike.
const TURNS: usize = 11;
const BATCH_TIME: Duration = Duration::from_millis(1);
/// Repeating a longer transfer would find its input in the receiver's cache, as no program does.
const LONGEST_REPEATED: usize = 128 << 10;

/// Each entrant's time over the first one's. It is the same on every rank.
pub(super) fn race(
    entrants: &[&Communicator],
    benchmark: &Benchmark,
    bytes: usize,
) -> Result<Vec<f64>> {
    let mut times = vec![Vec::new(); entrants.len()];
    let mut workloads = Vec::new();
    for &entrant in entrants {
        let mut workload = (benchmark.start)(entrant, bytes)?;
        workload.prepare(bytes, Pattern::new(bytes, 1))?;
        time_batch(entrant, &mut *workload, 1)?;
        let mut wrong = [workload.count_wrong(1)?];
        entrant.allreduce_in_place(&mut wrong, Op::Max)?;
        if wrong != [0] {
            return Err(Error::Verdict(format!(
                "{} of {bytes} bytes gave wrong results; \
                 `weftlink check` can tell whether the backend is at fault",
                benchmark.name
            )));
        }
        workloads.push(workload);
    }
    let mut iterations = 1;
    if bytes <= LONGEST_REPEATED {
        let ten = time_batch(entrants[0], &mut *workloads[0], 10)?.max(Duration::from_nanos(100));
        iterations = (10.0 * BATCH_TIME.div_duration_f64(ten)).ceil() as u64;
    }
    for _ in 0..TURNS {
        for ((entrant, workload), times) in entrants.iter().zip(&mut workloads).zip(&mut times) {
            workload.prepare(bytes, Pattern::new(bytes, 2))?;
            times.push(time_batch(entrant, &mut **workload, iterations)?);
        }
    }
    let median_ratio = |own: &Vec<Duration>| {
        let turns = own.iter().zip(&times[0]);
        let mut ratios = Vec::from_iter(turns.map(|(own, first)| own.div_duration_f64(*first)));
        ratios.sort_by(f64::total_cmp);
        ratios[TURNS / 2]
    };
    Ok(times.iter().map(median_ratio).collect())
}

/// The place of the fastest, if it beats the first by more than noise would.
pub(super) fn winner(ratios: &[f64]) -> Option<usize> {
    let fastest = (0..ratios.len()).min_by(|&a, &b| ratios[a].total_cmp(&ratios[b]))?;
    (ratios[fastest] < 0.9).then_some(fastest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_gain_wins() {
        assert_eq!(winner(&[1.0, 0.95, 1.4]), None);
        assert_eq!(winner(&[1.0, 0.85, 0.7, 0.8]), Some(2));
    }
}
