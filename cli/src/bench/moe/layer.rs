//! One rank's tokens, the calls on them that are timed, and what those should give.

use weftlink::experts::{Batch, Dispatcher, Float, Route};
use weftlink::{Communicator, Result, bf16, f16};

use super::{Quantisation, Shape};
use crate::bench::data::{Pattern, mix, reserve};
use crate::bench::workloads::Workload;
use crate::error::{self, Error};

pub(super) trait Number: Float + Into<f32> {
    /// The most by which rounding changes a value of 1.
    const ROUNDING: f32;

    fn nearest(value: f32) -> Self;
}

impl Number for f32 {
    const ROUNDING: f32 = f32::EPSILON;

    fn nearest(value: f32) -> Self {
        value
    }
}

impl Number for bf16 {
    const ROUNDING: f32 = 1.0 / 256.0;

    fn nearest(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Number for f16 {
    const ROUNDING: f32 = 1.0 / 2048.0;

    fn nearest(value: f32) -> Self {
        Self::from_f32(value)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Dispatch,
    /// Of results that differ between the experts.
    Combine,
    /// The rows go back as they came.
    RoundTrip,
}

pub(super) struct Layer<T> {
    pub(super) phase: Phase,
    shape: Shape,
    rank: usize,
    dispatcher: Dispatcher<T>,
    pattern: Pattern,
    tokens: Vec<T>,
    choices: Vec<i32>,
    weights: Vec<f32>,
    /// The expert, rank and token of each row that this rank should get.
    expected: Vec<(usize, usize, usize)>,
    rows: Vec<T>,
    output: Vec<T>,
    route: Option<Route>,
}

fn choices_of(shape: Shape, rank: usize, token: usize) -> Vec<usize> {
    let (mut choices, mut noise) = (Vec::new(), mix(mix(rank as u64 + 1) ^ token as u64));
    while choices.len() < shape.top_k {
        noise = mix(noise.wrapping_add(1));
        let expert = noise as usize % shape.experts;
        choices.extend((!choices.contains(&expert)).then_some(expert));
    }
    choices
}

/// What an expert multiplies by.
fn factor(expert: usize) -> f32 {
    [1.0, -0.5, 0.25, -1.0, 0.5][expert % 5]
}

/// From −1 to 1, and exact in every type.
fn value(pattern: Pattern, rank: usize, at: usize) -> f32 {
    (pattern.noise(rank, at) as i8) as f32 / 128.0
}

fn filled<T: Copy>(rows: usize, width: usize, value: T) -> error::Result<Vec<T>> {
    let bytes = rows.saturating_mul(width).saturating_mul(size_of::<T>());
    let mut buffer = reserve(bytes).map_err(|_| Error::TooManyTokens { bytes })?;
    buffer.resize(rows * width, value);
    Ok(buffer)
}

impl<T: Number> Layer<T> {
    pub(super) fn new(
        world: &Communicator,
        shape: Shape,
        dispatcher: Dispatcher<T>,
    ) -> error::Result<Self> {
        let Shape { tokens: count, hidden, top_k, .. } = shape;
        let (tokens, output) =
            (filled(count, hidden, T::zeroed())?, filled(count, hidden, T::zeroed())?);
        let (mut choices, mut weights) = (filled(count, top_k, 0)?, filled(count, top_k, 0.0)?);
        let (mut expected, local) = (Vec::new(), dispatcher.local_experts());
        for (rank, token) in (0..world.size()).flat_map(|rank| (0..count).map(move |it| (rank, it)))
        {
            for (at, expert) in (token * top_k..).zip(choices_of(shape, rank, token)) {
                expected.extend(local.contains(&expert).then_some((expert, rank, token)));
                if rank == world.rank() {
                    choices[at] = expert as i32;
                    weights[at] = (1 + mix(at as u64) % 8) as f32 / 8.0 / top_k as f32;
                }
            }
        }
        expected.sort_unstable();
        Ok(Self {
            phase: Phase::Dispatch,
            shape,
            rank: world.rank(),
            dispatcher,
            pattern: Pattern::default(),
            tokens,
            choices,
            weights,
            rows: filled(expected.len(), hidden, T::zeroed())?,
            expected,
            output,
            route: None,
        })
    }

    fn dispatch(&mut self) -> Result<()> {
        let batch = Batch::new(&self.tokens, &self.choices, &self.weights);
        self.route = Some(self.dispatcher.dispatch(batch, &mut self.rows)?);
        Ok(())
    }

    /// How many of a row's values are further than this from a multiple of a token's.
    fn wrong_in(&self, row: &[T], (rank, token): (usize, usize), times: f32, slack: f32) -> u64 {
        let is_right = |&(at, &found): &(usize, &T)| {
            (found.into() - times * value(self.pattern, rank, at)).abs() <= slack
        };
        (row.len() - (token * row.len()..).zip(row).filter(is_right).count()) as u64
    }
}

impl<T: Number> Workload for Layer<T> {
    fn prepare(&mut self, _: usize, pattern: Pattern) -> Result<()> {
        self.pattern = pattern;
        for (at, element) in self.tokens.iter_mut().enumerate() {
            *element = T::nearest(value(pattern, self.rank, at));
        }
        self.rows.fill(T::nearest(f32::NAN));
        self.output.fill(T::nearest(f32::NAN));
        if self.phase == Phase::Combine {
            self.dispatch()?;
            for (row, &(expert, ..)) in self.rows.chunks_mut(self.shape.hidden).zip(&self.expected)
            {
                row.iter_mut().for_each(|it| *it = T::nearest((*it).into() * factor(expert)));
            }
        }
        Ok(())
    }

    fn run(&mut self, iterations: u64) -> Result<()> {
        for _ in 0..iterations {
            if self.phase != Phase::Combine {
                self.dispatch()?;
            }
            if let Some(route) = self.route.as_ref().filter(|_| self.phase != Phase::Dispatch) {
                self.dispatcher.combine(route, &self.rows, &mut self.output)?;
            }
        }
        Ok(())
    }

    fn count_wrong(&mut self, _: u64) -> Result<u64> {
        let Shape { hidden, top_k, quantisation, .. } = self.shape;
        let in_transit = quantisation.map_or(0.0, |it| match it {
            Quantisation::Int8 => 0.5 / 127.0 + 2.0 * T::ROUNDING,
            Quantisation::Fp8 => 16.0 / 448.0 + 2.0 * T::ROUNDING,
        });
        if self.phase == Phase::Dispatch {
            let groups = self.route.iter().flat_map(Route::groups);
            let experts = groups.flat_map(|(expert, rows)| rows.map(move |_| expert));
            let is_grouped = experts.eq(self.expected.iter().map(|&(expert, ..)| expert));
            let rows = self.rows.chunks(hidden).zip(&self.expected);
            let wrong =
                rows.map(|(row, &(_, rank, it))| self.wrong_in(row, (rank, it), 1.0, in_transit));
            return Ok(wrong.sum::<u64>() + u64::from(!is_grouped));
        }
        // A token's weights add up to at most 1.
        let slack = in_transit + 2.0 * T::ROUNDING + 2.0 * top_k as f32 * f32::EPSILON;
        let term = |at: usize| match self.phase {
            Phase::Combine => self.weights[at] * factor(self.choices[at] as usize),
            _ => self.weights[at],
        };
        let wrong = self.output.chunks(hidden).enumerate().map(|(token, row)| {
            let times = (token * top_k..(token + 1) * top_k).map(term).sum();
            self.wrong_in(row, (self.rank, token), times, slack)
        });
        Ok(wrong.sum())
    }
}
