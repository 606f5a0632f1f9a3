//! The reference kernels, written to be plainly right. CPUs with no vector kernels use them.

use half::{bf16, f16};

use super::{Op, Table, table};

pub(super) static TABLE: Table = table!(reduce);

/// # Safety
/// As for [`Kernel`](super::Kernel).
unsafe fn reduce<T: Scalar, const OP: usize>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    bytes: usize,
) {
    let (out, left, right) = (out.cast::<T>(), left.cast::<T>(), right.cast::<T>());
    for at in 0..bytes / size_of::<T>() {
        // SAFETY: the caller vouches for `bytes` bytes at each pointer.
        unsafe {
            let (left, right) = (left.add(at).read_unaligned(), right.add(at).read_unaligned());
            out.add(at).write_unaligned(T::combine(Op::ALL[OP], left, right));
        }
    }
}

pub(super) trait Scalar: Copy {
    fn combine(op: Op, left: Self, right: Self) -> Self;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Scalar for $integer {
            #[inline(always)]
            fn combine(op: Op, left: Self, right: Self) -> Self {
                match op {
                    Op::Sum => left.wrapping_add(right),
                    Op::Product => left.wrapping_mul(right),
                    Op::Min => left.min(right),
                    Op::Max => left.max(right),
                    Op::BitAnd => left & right,
                    Op::BitOr => left | right,
                    Op::BitXor => left ^ right,
                    Op::LogicalAnd => ((left != 0) & (right != 0)).into(),
                    Op::LogicalOr => ((left != 0) | (right != 0)).into(),
                    Op::LogicalXor => ((left != 0) ^ (right != 0)).into(),
                    _ => unreachable!("the table has no kernel for {op}"),
                }
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64);

pub(super) trait Float {
    /// The one NaN that kernels give. CPUs differ in the sign of a new NaN and in which operand's
    /// payload they keep, and the compiler may swap the operands.
    const QUIET_NAN: Self;
}

macro_rules! floats {
    ($($float:ty: $nan:literal),*) => {$(
        impl Float for $float {
            const QUIET_NAN: Self = Self::from_bits($nan);
        }

        impl Scalar for $float {
            #[inline(always)]
            fn combine(op: Op, left: Self, right: Self) -> Self {
                let result = match op {
                    Op::Sum => left + right,
                    Op::Product => left * right,
                    _ if left.is_nan() || right.is_nan() => Self::QUIET_NAN,
                    Op::Min => std::cmp::min_by(left, right, Self::total_cmp),
                    Op::Max => std::cmp::max_by(left, right, Self::total_cmp),
                    _ => unreachable!("the table has no bitwise kernel for floats"),
                };
                if result.is_nan() { Self::QUIET_NAN } else { result }
            }
        }
    )*};
}

floats!(f16: 0x7e00, bf16: 0x7fc0, f32: 0x7fc0_0000, f64: 0x7ff8_0000_0000_0000);
