//! The values that a sum, a minimum and a maximum ignore.

use half::{bf16, f16};

use super::{DataType, Op};

/// Fills whole elements of a plain type.
pub(crate) fn fill(bytes: &mut [u8], data_type: DataType, op: Op) {
    macro_rules! extremes {
        ($($variant:ident: $type:ident $least:ident $greatest:ident),*) => {
            match data_type {
                $(DataType::$variant if op != Op::Sum => {
                    let value = if op == Op::Min { $type::$greatest } else { $type::$least };
                    bytes.as_chunks_mut().0.fill(value.to_ne_bytes());
                })*
                _ => bytes.fill(0),
            }
        };
    }
    extremes! {
        I8: i8 MIN MAX, U8: u8 MIN MAX, I16: i16 MIN MAX, U16: u16 MIN MAX,
        I32: i32 MIN MAX, U32: u32 MIN MAX, I64: i64 MIN MAX, U64: u64 MIN MAX,
        F16: f16 NEG_INFINITY INFINITY, Bf16: bf16 NEG_INFINITY INFINITY,
        F32: f32 NEG_INFINITY INFINITY, F64: f64 NEG_INFINITY INFINITY
    }
}
