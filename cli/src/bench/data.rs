//! What the benchmarks send, and how they tell that it arrived.

use crate::error::{Error, Result};

/// An element of a buffer.
pub(super) trait Value: Copy + PartialEq {
    /// Equal to nothing that [`from_noise`](Self::from_noise) gives.
    const POISON: Self;

    fn from_noise(noise: u64) -> Self;
}

impl Value for u8 {
    const POISON: Self = Self::MAX;

    fn from_noise(noise: u64) -> Self {
        (noise as Self).min(Self::POISON - 1)
    }
}

impl Value for f32 {
    const POISON: Self = Self::NAN;

    fn from_noise(noise: u64) -> Self {
        (noise % EXACT_IN_F32) as Self
    }
}

/// An `f32` holds every whole number up to this.
const EXACT_IN_F32: u64 = 1 << f32::MANTISSA_DIGITS;

/// Spreads every bit of the input over the output.
pub(super) fn mix(value: u64) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let value = value.wrapping_mul(GOLDEN_RATIO);
    let value = (value ^ value >> 32).wrapping_mul(GOLDEN_RATIO);
    value ^ value >> 32
}

/// Data that depends on rank and position, and that any rank can work out.
#[derive(Clone, Copy, Default)]
pub(super) struct Pattern(u64);

impl Pattern {
    /// Differs with the size and the phase, so that data from an earlier one cannot pass.
    pub(super) fn new(bytes: usize, phase: u64) -> Self {
        Self(mix(mix(bytes as u64) ^ phase))
    }

    pub(super) fn noise(self, rank: usize, index: usize) -> u64 {
        mix(self.0 ^ (rank as u64) << 40 ^ index as u64)
    }

    pub(super) fn value<T: Value>(self, rank: usize, index: usize) -> T {
        T::from_noise(self.noise(rank, index))
    }
}

/// Terms whose sum over the ranks is exact in any order, and is known without adding them up: each
/// is its rank's weight times its position's factor.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pattern: Pattern,
    total_weight: u64,
}

impl Terms {
    pub(super) fn new(pattern: Pattern, ranks: usize) -> Self {
        Self { pattern, total_weight: (0..ranks).map(Self::weight).sum() }
    }

    /// Small enough that the total fits an `f32` in the largest job.
    fn weight(rank: usize) -> u64 {
        1 + rank as u64 % 13
    }

    fn factor(self, index: usize) -> u64 {
        1 + self.pattern.noise(0, index) % (EXACT_IN_F32 / self.total_weight)
    }

    pub(super) fn term(self, rank: usize, index: usize) -> f32 {
        (Self::weight(rank) * self.factor(index)) as f32
    }

    pub(super) fn sum(self, index: usize) -> f32 {
        (self.total_weight * self.factor(index)) as f32
    }
}

/// An empty buffer with room for the largest size, so that one too large fails before any run.
pub(super) fn reserve<T>(bytes: usize) -> Result<Vec<T>> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(bytes / size_of::<T>()).map_err(|_| Error::OutOfMemory { bytes })?;
    Ok(buffer)
}

pub(super) fn fill<T>(buffer: &mut Vec<T>, len: usize, value: impl Fn(usize) -> T) {
    buffer.clear();
    buffer.extend((0..len).map(value));
}

pub(super) fn poison<T: Value>(buffer: &mut Vec<T>, len: usize) {
    buffer.clear();
    buffer.resize(len, T::POISON);
}

pub(super) fn count_wrong<T: Value>(buffer: &[T], expected: impl Fn(usize) -> T) -> u64 {
    buffer.iter().enumerate().filter(|&(index, value)| *value != expected(index)).count() as u64
}
