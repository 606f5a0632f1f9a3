//! Measures overlap at one size, as OSU's `osu_ialltoall` does.

use std::hint::black_box;
use std::ops::DerefMut;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use weftlink::{Collective, Communicator, Op};

use crate::bench::data::{Pattern, count_wrong};
use crate::error::Result;

const WARM_UP: u64 = 5;
/// For each of the two phases.
const MEASURE_FOR: Duration = Duration::from_millis(300);
const ITERATIONS: std::ops::RangeInclusive<u64> = 10..=1000;

pub(super) type Buffer = Box<dyn DerefMut<Target = [u8]>>;

/// Means over the iterations and the ranks, in seconds.
#[derive(Clone, Copy, Default)]
pub(super) struct Times {
    /// From the start of the collective to the end of the wait.
    pub(super) overall: f64,
    pub(super) compute: f64,
    /// What all of a rank's threads took of a CPU in that time, apart from the computing.
    pub(super) cpu: f64,
}

pub(super) struct Trial<'a> {
    /// It keeps the ranks in step.
    pub(super) world: &'a Communicator,
    pub(super) measured: &'a Communicator,
    pub(super) input: &'a mut [u8],
    pub(super) output: &'a mut [u8],
}

fn cpu_time(clock: ClockId) -> f64 {
    clock_gettime(clock).map_or(0.0, |time| Duration::from(time).as_secs_f64())
}

/// Takes this long by the clock, as OSU's does, and lets the other ranks on its core do the same.
fn compute(time: Duration) {
    let began = Instant::now();
    while began.elapsed() < time {
        black_box((0..200).fold(black_box(1.0f64), |x, _| x * 1.000_000_1 + 0.1));
        std::thread::yield_now();
    }
}

impl Trial<'_> {
    /// Gives the times with no computing, those with as much as that took, and the wrong bytes.
    pub(super) fn run(&mut self) -> Result<([Times; 2], u64)> {
        let first = self.phase(WARM_UP, Duration::ZERO)?.0.overall;
        let iterations = ((MEASURE_FOR.as_secs_f64() / first) as u64)
            .clamp(*ITERATIONS.start(), *ITERATIONS.end());
        let (alone, wrong_alone) = self.phase(iterations, Duration::ZERO)?;
        let (overlapped, wrong) = self.phase(iterations, Duration::from_secs_f64(alone.overall))?;
        Ok(([alone, overlapped], wrong_alone + wrong))
    }

    fn phase(&mut self, iterations: u64, computing: Duration) -> Result<(Times, u64)> {
        let (rank, ranks) = (self.world.rank(), self.world.size());
        let (block, pattern) =
            (self.input.len() / ranks, Pattern::new(self.input.len(), computing.is_zero().into()));
        for (index, byte) in self.input.iter_mut().enumerate() {
            *byte = pattern.value(rank, index);
        }
        let expected =
            |index: usize| pattern.value::<u8>(index / block, rank * block + index % block);
        self.output.iter_mut().enumerate().for_each(|(index, byte)| *byte = !expected(index));

        let mut sums = [0.0; 3];
        for _ in 0..iterations {
            self.world.barrier()?;
            let Times { overall, compute, cpu } = self.once(computing)?;
            sums = [sums[0] + overall, sums[1] + compute, sums[2] + cpu];
        }
        self.world.allreduce_in_place(&mut sums, Op::Average)?;
        let mut wrong = [count_wrong(self.output, expected)];
        self.world.allreduce_in_place(&mut wrong, Op::Sum)?;
        let [overall, compute, cpu] = sums.map(|sum| sum / iterations as f64);
        Ok((Times { overall, compute, cpu }, wrong[0]))
    }

    fn once(&mut self, computing: Duration) -> Result<Times> {
        let (buffers, measured) = ((&*self.input, &mut *self.output), self.measured);
        let (cpu_before, began) = (cpu_time(ClockId::CLOCK_PROCESS_CPUTIME_ID), Instant::now());
        let (compute, compute_cpu) = measured.scope(|scope| {
            let request = measured.start_in(scope, &Collective::alltoall(), buffers)?;
            let (began, cpu_before) = (Instant::now(), cpu_time(ClockId::CLOCK_THREAD_CPUTIME_ID));
            compute(computing);
            let cpu = cpu_time(ClockId::CLOCK_THREAD_CPUTIME_ID) - cpu_before;
            let time = began.elapsed().as_secs_f64();
            request.wait().map(|_| (time, cpu))
        })?;
        let overall = began.elapsed().as_secs_f64();
        let cpu = cpu_time(ClockId::CLOCK_PROCESS_CPUTIME_ID) - cpu_before - compute_cpu;
        Ok(Times { overall, compute, cpu })
    }
}
