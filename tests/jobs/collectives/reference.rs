//! What each collective should give, worked out on one rank.

use std::ops::Range;

use fastrand::Rng;
use weftlink::{Element, Op, Pod, bf16, f16};
use weftlink_collectives::Kind;

/// An input repeats after this many elements, which keeps the reference quick. It is a prime, so
/// a block or a segment in the wrong place still shows.
const PERIOD: usize = 1021;

pub(super) trait Number: Element {
    /// A value for which the order of combining does not matter.
    fn random(random: &mut Rng, op: Op) -> Self;
    fn combine(self, other: Self, op: Op) -> Self;
    /// The result, from this many ranks' values combined.
    fn finish(self, op: Op, ranks: usize) -> Self;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Number for $integer {
            fn random(random: &mut Rng, op: Op) -> Self {
                // Or else eight ranks' results would nearly all be the same.
                let mut bits = || random.u64(..) as Self;
                match op {
                    Op::Product => bits() | 1,
                    Op::BitAnd => bits() | bits() | bits(),
                    Op::BitOr => bits() & bits() & bits(),
                    Op::LogicalAnd => if bits() % 8 == 0 { 0 } else { bits() },
                    Op::LogicalOr | Op::LogicalXor => if bits() % 4 == 0 { bits() } else { 0 },
                    _ => bits(),
                }
            }

            fn combine(self, other: Self, op: Op) -> Self {
                match op {
                    Op::Sum | Op::Average => self.wrapping_add(other),
                    Op::Product => self.wrapping_mul(other),
                    Op::Min => self.min(other),
                    Op::Max => self.max(other),
                    Op::BitAnd => self & other,
                    Op::BitOr => self | other,
                    Op::BitXor => self ^ other,
                    Op::LogicalAnd => (self != 0 && other != 0).into(),
                    Op::LogicalOr => (self != 0 || other != 0).into(),
                    Op::LogicalXor => ((self == 0) != (other == 0)).into(),
                    _ => unimplemented!("the reference lacks {op}"),
                }
            }

            fn finish(self, op: Op, ranks: usize) -> Self {
                match op {
                    Op::Average => self / ranks as Self,
                    Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor => (self != 0).into(),
                    _ => self,
                }
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);

macro_rules! floats {
    ($($float:ty: $from_f32:expr),*) => {$(
        impl Number for $float {
            fn random(random: &mut Rng, op: Op) -> Self {
                // Eight of these add or multiply exactly, even in the eight bits of a bf16.
                let size = if op == Op::Product {
                    [0.5, 1.0, 2.0][random.usize(..3)]
                } else {
                    f32::from(random.u8(1..32))
                };
                $from_f32(if random.bool() { size } else { -size })
            }

            fn combine(self, other: Self, op: Op) -> Self {
                match op {
                    Op::Sum | Op::Average => self + other,
                    Op::Product => self * other,
                    Op::Min => self.min(other),
                    Op::Max => self.max(other),
                    _ => unimplemented!("the reference lacks {op}"),
                }
            }

            fn finish(self, op: Op, ranks: usize) -> Self {
                if op == Op::Average { self / $from_f32(ranks as f32) } else { self }
            }
        }
    )*};
}

floats!(f16: f16::from_f32, bf16: bf16::from_f32, f32: f32::from, f64: f64::from);

/// What a test knows of an element type and an operation.
pub(super) struct Arithmetic<'a, T> {
    pub(super) random: &'a dyn Fn(&mut Rng) -> T,
    pub(super) combine: &'a dyn Fn(T, T) -> T,
    pub(super) finish: &'a dyn Fn(T, usize) -> T,
}

/// The inputs of every rank for one call.
pub(super) struct Reference<T> {
    kind: Kind,
    root: usize,
    /// The elements that each rank gives each other.
    counts: Vec<Vec<usize>>,
    periods: Vec<Vec<T>>,
    seed: u64,
}

impl<T: Pod> Reference<T> {
    /// `count` is that of a block, or the most that a varying one has.
    pub(super) fn new(
        (kind, root, count): (Kind, usize, usize),
        ranks: usize,
        seed: u64,
        arithmetic: &Arithmetic<'_, T>,
    ) -> Self {
        let between = |from: usize, to: usize| {
            let pair = match kind {
                Kind::GatherVarying | Kind::AllgatherVarying => (from, 0),
                Kind::ScatterVarying | Kind::ReduceScatterVarying => (0, to),
                Kind::AlltoallVarying if Self::is_symmetric(seed) => (from.min(to), from.max(to)),
                Kind::AlltoallVarying => (from, to),
                _ => return count,
            };
            let mut random = Rng::with_seed(seed ^ (pair.0 << 20 | pair.1) as u64);
            [0, count.min(1), random.usize(..=count), count][random.usize(..4)]
        };
        let counts = (0..ranks).map(|from| (0..ranks).map(|to| between(from, to)).collect());
        let (mut random, len) = (Rng::with_seed(seed), (count * ranks).clamp(1, PERIOD));
        let periods =
            (0..ranks).map(|_| (0..len).map(|_| (arithmetic.random)(&mut random)).collect());
        Self { kind, root, counts: counts.collect(), periods: periods.collect(), seed }
    }

    /// Whether a varying all-to-all can be in place.
    pub(super) fn is_symmetric(seed: u64) -> bool {
        seed.is_multiple_of(2)
    }

    /// A rank's blocks of input and of output. Varying ones are shuffled, and have gaps.
    pub(super) fn blocks(&self, rank: usize) -> [Vec<Range<usize>>; 2] {
        let (ranks, is_varying) = (self.counts.len(), self.kind.is_varying());
        let blocks: [_; 2] = self.kind.blocks(rank == self.root, 2).into();
        [0, 1].map(|side| {
            let count = |other: usize| {
                if side == 0 { self.counts[rank][other] } else { self.counts[other][rank] }
            };
            let mut order = Vec::from_iter(0..[0, 1, ranks][blocks[side]]);
            if is_varying {
                Rng::with_seed(self.seed + rank as u64).shuffle(&mut order);
            }
            let (mut ranges, mut end) = (vec![0..0; order.len()], 0);
            for other in order {
                ranges[other] = end..end + count(other);
                end = ranges[other].end + usize::from(is_varying);
            }
            ranges
        })
    }

    pub(super) fn fill_input(&self, rank: usize, input: &mut [T]) {
        for (index, block) in self.blocks(rank)[0].iter().enumerate() {
            fill(&mut input[block.clone()], &self.periods[rank], index);
        }
    }

    /// Writes the blocks that the call should, and nothing else.
    pub(super) fn fill_output(
        &self,
        rank: usize,
        output: &mut [T],
        arithmetic: &Arithmetic<'_, T>,
    ) {
        let contributors = match self.kind {
            Kind::ExclusiveScan if rank == 0 => return,
            Kind::ExclusiveScan => rank,
            Kind::Scan => rank + 1,
            _ => self.periods.len(),
        };
        let reduce = |at: usize| {
            let column = self.periods[..contributors].iter().map(|period| period[at]);
            (arithmetic.finish)(column.reduce(arithmetic.combine).unwrap(), contributors)
        };
        let reduced =
            Vec::from_iter((0..self.periods[0].len()).filter(|_| self.kind.reduces()).map(reduce));
        let (input_blocks, output_blocks) = self.kind.blocks(true, 2);
        for (index, block) in self.blocks(rank)[1].iter().enumerate() {
            let source = &self.periods[if output_blocks == 2 { index } else { self.root }];
            let period = if self.kind.reduces() { &reduced } else { source };
            fill(&mut output[block.clone()], period, if input_blocks == 2 { rank } else { 0 });
        }
    }
}

/// Each block of an input starts at another place in its rank's period.
fn fill<T: Copy>(mut block: &mut [T], period: &[T], index: usize) {
    let mut rest = &period[index * 97 % period.len()..];
    while !block.is_empty() {
        let len = rest.len().min(block.len());
        block[..len].copy_from_slice(&rest[..len]);
        (block, rest) = (&mut block[len..], period);
    }
}
