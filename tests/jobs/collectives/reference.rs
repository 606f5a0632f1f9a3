//! What each collective should give, worked out on one rank.

use fastrand::Rng;
use weftlink::{Element, Op, bf16, f16};
use weftlink_collectives::Collective;

/// An input repeats after this many elements, which keeps the reference quick. It is a prime, so
/// a block or a segment in the wrong place still shows.
const PERIOD: usize = 1021;

pub(super) trait Number: Element {
    /// A value for which the order of combining does not matter.
    fn random(random: &mut Rng, op: Op) -> Self;
    fn combine(self, other: Self, op: Op) -> Self;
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
                    _ => bits(),
                }
            }

            fn combine(self, other: Self, op: Op) -> Self {
                match op {
                    Op::Sum => self.wrapping_add(other),
                    Op::Product => self.wrapping_mul(other),
                    Op::Min => self.min(other),
                    Op::Max => self.max(other),
                    Op::BitAnd => self & other,
                    Op::BitOr => self | other,
                    Op::BitXor => self ^ other,
                    _ => unimplemented!("the reference lacks {op}"),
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
                    Op::Sum => self + other,
                    Op::Product => self * other,
                    Op::Min => self.min(other),
                    Op::Max => self.max(other),
                    _ => unimplemented!("the reference lacks {op}"),
                }
            }
        }
    )*};
}

floats!(f16: f16::from_f32, bf16: bf16::from_f32, f32: f32::from, f64: f64::from);

/// The inputs of every rank for one call.
pub(super) struct Reference<T> {
    collective: Collective,
    /// The elements of one block, or of the whole where there are no blocks.
    count: usize,
    periods: Vec<Vec<T>>,
}

impl<T: Number> Reference<T> {
    pub(super) fn new(collective: Collective, count: usize, ranks: usize, seed: u64) -> Self {
        let op = match collective {
            Collective::Allreduce(_, op) | Collective::ReduceScatter(_, op) => op,
            _ => Op::Sum,
        };
        let (mut random, len) = (Rng::with_seed(seed), (count * ranks).clamp(1, PERIOD));
        let periods = (0..ranks).map(|_| (0..len).map(|_| T::random(&mut random, op)).collect());
        Self { collective, count, periods: periods.collect() }
    }

    pub(super) fn input(&self, rank: usize) -> Vec<T> {
        let blocks = match self.collective {
            Collective::ReduceScatter(..) | Collective::Alltoall => self.periods.len(),
            _ => 1,
        };
        self.blocks((0..blocks).map(|block| (&self.periods[rank], block)))
    }

    pub(super) fn output(&self, rank: usize) -> Vec<T> {
        let every_rank = self.periods.iter();
        match self.collective {
            Collective::Broadcast { root } => self.input(root),
            Collective::Allreduce(_, op) => self.blocks([(&self.reduced(op), 0)]),
            Collective::ReduceScatter(_, op) => self.blocks([(&self.reduced(op), rank)]),
            Collective::Allgather => self.blocks(every_rank.map(|period| (period, 0))),
            Collective::Alltoall => self.blocks(every_rank.map(|period| (period, rank))),
            other => unimplemented!("the reference lacks {other:?}"),
        }
    }

    fn reduced(&self, op: Op) -> Vec<T> {
        let column = |at: usize| self.periods.iter().map(move |period| period[at]);
        let reduce = |at| column(at).reduce(|left, right| left.combine(right, op)).unwrap();
        (0..self.periods[0].len()).map(reduce).collect()
    }

    /// Joins the given block of each given sequence.
    fn blocks<'a>(&self, blocks: impl IntoIterator<Item = (&'a Vec<T>, usize)>) -> Vec<T> {
        let mut joined = Vec::new();
        for (period, block) in blocks {
            let (mut at, end) = (block * self.count, (block + 1) * self.count);
            joined.reserve(self.count);
            while at < end {
                let rest = &period[at % period.len()..];
                joined.extend_from_slice(&rest[..rest.len().min(end - at)]);
                at += rest.len();
            }
        }
        joined
    }
}
