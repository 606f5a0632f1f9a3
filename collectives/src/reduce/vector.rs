//! The loop behind every vector kernel.
//!
//! It works on fixed-size arrays, without branches, and loads both before it stores. The compiler
//! turns that into vector instructions with no check for overlap, so reducing in place is as fast.
//! Everything is `inline(always)`, to take on the target features of the kernel that calls it.

use bytemuck::{Pod, cast};
use half::{bf16, f16};

use super::Op;
use super::scalar::{Float, Scalar};

/// One turn of the main loop: a cache line, and one to four vectors.
const BLOCK_BYTES: usize = 64;

/// What the compiler cannot work out for an instruction set.
pub(super) trait InstructionSet {
    /// As many `f16` as widen into one vector.
    type Halves: Pod;

    /// Adds or multiplies them in `f32`, and rounds back.
    ///
    /// # Safety
    /// The CPU must have this instruction set.
    unsafe fn combine_halves(op: Op, left: Self::Halves, right: Self::Halves) -> Self::Halves;
}

/// # Safety
/// As for [`Kernel`](super::Kernel), and the CPU must have `S`.
#[inline(always)]
pub(super) unsafe fn reduce<S: InstructionSet, T: Lanes, const OP: usize>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    bytes: usize,
) {
    let (mut out, mut left, mut right) = (out.cast::<T>(), left.cast::<T>(), right.cast::<T>());
    let count = bytes / size_of::<T>();
    let block = BLOCK_BYTES / size_of::<T>();
    // Whole blocks, then one shorter block for each bit of the remainder. The tail cannot be a
    // whole block that overlaps the last, which in place would combine some elements twice.
    macro_rules! blocks_of {
        ($($lanes:literal),*) => {$(
            if $lanes <= block {
                let turns = if $lanes == block { count / $lanes } else { count / $lanes % 2 };
                for _ in 0..turns {
                    if $lanes == block {
                        keep_turns_apart();
                    }
                    // SAFETY: the blocks add up to `count` elements, for which the caller vouches,
                    // as for the instruction set.
                    unsafe {
                        let results = T::combine_lanes::<S, $lanes>(
                            Op::ALL[OP],
                            left.cast::<[T; $lanes]>().read_unaligned(),
                            right.cast::<[T; $lanes]>().read_unaligned(),
                        );
                        out.cast::<[T; $lanes]>().write_unaligned(results);
                        (out, left, right) = (out.add($lanes), left.add($lanes), right.add($lanes));
                    }
                }
            }
        )*};
    }
    blocks_of!(64, 32, 16, 8, 4, 2, 1);
}

/// Stops the compiler from vectorising across a loop's turns, which it would do with gathers and
/// scatters, several times slower than within each turn.
#[inline(always)]
fn keep_turns_apart() {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) };
}

pub(super) trait Lanes: Pod {
    /// [`Scalar::combine`], in a form that the compiler can vectorise.
    fn combine_lane(op: Op, left: Self, right: Self) -> Self;

    /// # Safety
    /// The CPU must have `S`.
    #[inline(always)]
    unsafe fn combine_lanes<S: InstructionSet, const N: usize>(
        op: Op,
        left: [Self; N],
        right: [Self; N],
    ) -> [Self; N] {
        each_lane(op, left, right)
    }
}

#[inline(always)]
fn each_lane<T: Lanes, const N: usize>(op: Op, mut left: [T; N], right: [T; N]) -> [T; N] {
    for lane in 0..N {
        left[lane] = T::combine_lane(op, left[lane], right[lane]);
    }
    left
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Lanes for $integer {
            #[inline(always)]
            fn combine_lane(op: Op, left: Self, right: Self) -> Self {
                Self::combine(op, left, right)
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Lanes for $float {
            #[inline(always)]
            fn combine_lane(op: Op, left: Self, right: Self) -> Self {
                // The two orders differ only for zeros of unlike sign, which are then merged.
                let lower = |a: Self, b: Self| if a < b { a } else { b }.to_bits();
                let higher = |a: Self, b: Self| if a > b { a } else { b }.to_bits();
                let bits = match op {
                    Op::Min => lower(left, right) | lower(right, left),
                    Op::Max => higher(left, right) & higher(right, left),
                    _ => return Self::combine(op, left, right),
                };
                if left.is_nan() | right.is_nan() { Self::QUIET_NAN } else { Self::from_bits(bits) }
            }
        }
    )*};
}

floats!(f32, f64);

/// Min or max of two 16-bit floats, without widening them. As signed integers, floats are in
/// order, with −0 below +0, unless both are negative.
#[inline(always)]
fn min_or_max<T: Pod + Float>(op: Op, left: T, right: T, infinity: T) -> T {
    let (left, right): (i16, i16) = (cast(left), cast(right));
    let wants_lower = matches!(op, Op::Min) != (left & right < 0);
    let chosen = if wants_lower { left.min(right) } else { left.max(right) };
    let has_nan = (left & i16::MAX).max(right & i16::MAX) > cast(infinity);
    cast(if has_nan { cast(T::QUIET_NAN) } else { chosen })
}

// `f32` has more than twice the precision of either 16-bit type, so rounding a sum or product to
// it first never changes the final result.

/// Rounds with integers, because the conversion in AVX-512 BF16 flushes subnormals to zero.
impl Lanes for bf16 {
    #[inline(always)]
    fn combine_lane(op: Op, left: Self, right: Self) -> Self {
        if matches!(op, Op::Min | Op::Max) {
            return min_or_max(op, left, right, Self::INFINITY);
        }
        let left = f32::from_bits(u32::from(left.to_bits()) << 16);
        let right = f32::from_bits(u32::from(right.to_bits()) << 16);
        let bits = f32::combine(op, left, right).to_bits();
        let just_under_half_unless_odd = 0x7fff + (bits >> 16 & 1);
        Self::from_bits((bits.wrapping_add(just_under_half_unless_odd) >> 16) as u16)
    }
}

impl Lanes for f16 {
    #[inline(always)]
    fn combine_lane(op: Op, left: Self, right: Self) -> Self {
        match op {
            Op::Min | Op::Max => min_or_max(op, left, right, Self::INFINITY),
            _ => Self::combine(op, left, right),
        }
    }

    #[inline(always)]
    unsafe fn combine_lanes<S: InstructionSet, const N: usize>(
        op: Op,
        mut left: [Self; N],
        right: [Self; N],
    ) -> [Self; N] {
        if matches!(op, Op::Min | Op::Max) {
            return each_lane(op, left, right);
        }
        let step = N.min(size_of::<S::Halves>() / size_of::<Self>());
        for turn in 0..N / step {
            let lanes = turn * step..(turn + 1) * step;
            let (first, second) = (padded(&left[lanes.clone()]), padded(&right[lanes.clone()]));
            // SAFETY: the caller vouches for the instruction set.
            let results = [unsafe { S::combine_halves(op, first, second) }];
            left[lanes].copy_from_slice(&bytemuck::cast_slice(&results)[..step]);
        }
        left
    }
}

#[inline(always)]
fn padded<Halves: Pod>(lanes: &[f16]) -> Halves {
    let mut halves = [Halves::zeroed()];
    bytemuck::cast_slice_mut(&mut halves)[..lanes.len()].copy_from_slice(lanes);
    halves[0]
}
