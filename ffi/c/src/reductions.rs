//! The types and operations of reductions.

use std::ffi::c_int;

use weftlink::Op;
use weftlink_collectives::DataType;

use crate::arguments::bad;
use crate::result::Failed;

/// The type of a collective's elements.
pub type weftlink_data_type = c_int;

/// `int8_t`
pub const WEFTLINK_I8: weftlink_data_type = 0;
/// `uint8_t`
pub const WEFTLINK_U8: weftlink_data_type = 1;
/// `int16_t`
pub const WEFTLINK_I16: weftlink_data_type = 2;
/// `uint16_t`
pub const WEFTLINK_U16: weftlink_data_type = 3;
/// `int32_t`
pub const WEFTLINK_I32: weftlink_data_type = 4;
/// `uint32_t`
pub const WEFTLINK_U32: weftlink_data_type = 5;
/// `int64_t`
pub const WEFTLINK_I64: weftlink_data_type = 6;
/// `uint64_t`
pub const WEFTLINK_U64: weftlink_data_type = 7;
/// IEEE half precision
pub const WEFTLINK_F16: weftlink_data_type = 8;
/// bfloat16
pub const WEFTLINK_BF16: weftlink_data_type = 9;
/// `float`
pub const WEFTLINK_F32: weftlink_data_type = 10;
/// `double`
pub const WEFTLINK_F64: weftlink_data_type = 11;
/// `struct { int32_t value; uint32_t location; }`
pub const WEFTLINK_LOCATED_I32: weftlink_data_type = 12;
/// `struct { uint32_t value; uint32_t location; }`
pub const WEFTLINK_LOCATED_U32: weftlink_data_type = 13;
/// `struct { float value; uint32_t location; }`
pub const WEFTLINK_LOCATED_F32: weftlink_data_type = 14;
/// `struct { int64_t value; uint64_t location; }`
pub const WEFTLINK_LOCATED_I64: weftlink_data_type = 15;
/// `struct { uint64_t value; uint64_t location; }`
pub const WEFTLINK_LOCATED_U64: weftlink_data_type = 16;
/// `struct { double value; uint64_t location; }`
pub const WEFTLINK_LOCATED_F64: weftlink_data_type = 17;

/// How a reduction combines elements.
pub type weftlink_op = c_int;

/// The sum. Integers wrap.
pub const WEFTLINK_SUM: weftlink_op = 0;
/// The product. Integers wrap.
pub const WEFTLINK_PRODUCT: weftlink_op = 1;
/// The least, or NaN if any is.
pub const WEFTLINK_MIN: weftlink_op = 2;
/// The greatest, or NaN if any is.
pub const WEFTLINK_MAX: weftlink_op = 3;
/// Bitwise and, for integers.
pub const WEFTLINK_BIT_AND: weftlink_op = 4;
/// Bitwise or, for integers.
pub const WEFTLINK_BIT_OR: weftlink_op = 5;
/// Bitwise exclusive or, for integers.
pub const WEFTLINK_BIT_XOR: weftlink_op = 6;
/// 1 if no element is 0, for integers.
pub const WEFTLINK_LOGICAL_AND: weftlink_op = 7;
/// 1 if any element is not 0, for integers.
pub const WEFTLINK_LOGICAL_OR: weftlink_op = 8;
/// 1 if an odd number of elements are not 0, for integers.
pub const WEFTLINK_LOGICAL_XOR: weftlink_op = 9;
/// The sum, divided once by the number of ranks that went into it.
pub const WEFTLINK_AVERAGE: weftlink_op = 10;
/// The least of a WEFTLINK_LOCATED_ type, with the lowest location that has it.
pub const WEFTLINK_MIN_LOCATION: weftlink_op = 11;
/// The greatest of a WEFTLINK_LOCATED_ type, with the lowest location that has it.
pub const WEFTLINK_MAX_LOCATION: weftlink_op = 12;

#[inline(always)]
pub(crate) fn data_type(number: weftlink_data_type) -> Result<DataType, Failed> {
    let known = DataType::ALL.get(number as usize).copied();
    known.ok_or_else(|| bad(format_args!("{number} is no weftlink_data_type")))
}

#[inline(always)]
pub(crate) fn op(number: weftlink_op) -> Result<Op, Failed> {
    let known = Op::ALL.get(number as usize).copied();
    known.ok_or_else(|| bad(format_args!("{number} is no weftlink_op")))
}
