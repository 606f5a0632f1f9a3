//! What some operations do to a result once all ranks have been combined.

use half::{bf16, f16};

use super::{DataType, Op, kernel};

/// Whether [`finish`] would do anything.
pub(crate) fn is_needed(op: Op, contributions: usize) -> bool {
    match op {
        Op::Average => contributions > 1,
        Op::LogicalAnd | Op::LogicalOr | Op::LogicalXor => contributions == 1,
        _ => false,
    }
}

/// Divides an average's sum. A logical result that no kernel has seen is made 0 or 1.
pub(crate) fn finish(result: &mut [u8], data_type: DataType, op: Op, contributions: usize) {
    if op == Op::Average {
        divide(result, data_type, contributions);
    } else if let Some(or) = kernel(data_type, Op::LogicalOr) {
        let (start, len) = (result.as_mut_ptr(), result.len());
        // SAFETY: all three operands are the slice.
        unsafe { or(start, start, start, len) };
    }
}

fn divide(sums: &mut [u8], data_type: DataType, count: usize) {
    macro_rules! each {
        ($element:ty, $divide:expr) => {
            for sum in sums.as_chunks_mut().0 {
                *sum = $divide(<$element>::from_ne_bytes(*sum)).to_ne_bytes();
            }
        };
    }
    macro_rules! integers {
        ($element:ty, $wide:ty) => {
            each!($element, |sum| (<$wide>::from(sum) / count as $wide) as $element)
        };
    }
    // `f32` is precise enough that rounding to it first does not change a 16-bit quotient.
    match data_type {
        DataType::I8 => integers!(i8, i32),
        DataType::U8 => integers!(u8, u32),
        DataType::I16 => integers!(i16, i32),
        DataType::U16 => integers!(u16, u32),
        DataType::I32 => integers!(i32, i32),
        DataType::U32 => integers!(u32, u32),
        DataType::I64 => integers!(i64, i64),
        DataType::U64 => integers!(u64, u64),
        DataType::F16 => each!(f16, |sum: f16| f16::from_f32(sum.to_f32() / count as f32)),
        DataType::Bf16 => each!(bf16, |sum: bf16| bf16::from_f32(sum.to_f32() / count as f32)),
        DataType::F32 => each!(f32, |sum: f32| sum / count as f32),
        DataType::F64 => each!(f64, |sum: f64| sum / count as f64),
        _ => unreachable!("{data_type} has no average"),
    }
}
