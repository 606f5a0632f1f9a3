//! The collectives.

use std::ffi::{c_int, c_void};

use weftlink::{DataType, Op};
use weftlink_collectives::{Call, Kind};

use crate::arguments::{self, bad, communicator};
use crate::result::{Failed, boundary};
use crate::{weftlink_comm, weftlink_result};

/// The type of a reduction's elements.
pub type weftlink_type = c_int;

/// `int8_t`
pub const WEFTLINK_I8: weftlink_type = 0;
/// `uint8_t`
pub const WEFTLINK_U8: weftlink_type = 1;
/// `int16_t`
pub const WEFTLINK_I16: weftlink_type = 2;
/// `uint16_t`
pub const WEFTLINK_U16: weftlink_type = 3;
/// `int32_t`
pub const WEFTLINK_I32: weftlink_type = 4;
/// `uint32_t`
pub const WEFTLINK_U32: weftlink_type = 5;
/// `int64_t`
pub const WEFTLINK_I64: weftlink_type = 6;
/// `uint64_t`
pub const WEFTLINK_U64: weftlink_type = 7;
/// IEEE half precision
pub const WEFTLINK_F16: weftlink_type = 8;
/// bfloat16
pub const WEFTLINK_BF16: weftlink_type = 9;
/// `float`
pub const WEFTLINK_F32: weftlink_type = 10;
/// `double`
pub const WEFTLINK_F64: weftlink_type = 11;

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

#[inline(always)]
fn reduction(data_type: weftlink_type, op: weftlink_op) -> Result<(DataType, Op), Failed> {
    let known_type = DataType::ALL[..=WEFTLINK_F64 as usize].get(data_type as usize);
    let known_type =
        known_type.ok_or_else(|| bad(format_args!("{data_type} is no weftlink_type")))?;
    let known_op = Op::ALL[..=WEFTLINK_BIT_XOR as usize]
        .get(op as usize)
        .ok_or_else(|| bad(format_args!("{op} is no weftlink_op")))?;
    Ok((*known_type, *known_op))
}

#[inline(always)]
fn reducing(call: Call, data_type: weftlink_type, op: weftlink_op) -> Result<Call, Failed> {
    reduction(data_type, op).map(|(data_type, op)| call.reducing(data_type, op))
}

/// # Safety
/// `comm` is live or null, and the buffers are valid for the call's lengths or null.
#[inline(always)]
unsafe fn run(
    comm: *const weftlink_comm,
    call: impl FnOnce() -> Result<Call, Failed>,
    (input, output): (*const c_void, *mut c_void),
) -> weftlink_result {
    // SAFETY: the caller's promise.
    boundary(|| unsafe {
        let (comm, call) = (communicator(comm)?, call()?);
        let (input_bytes, output_bytes) = call.bytes(comm.rank(), comm.size())?;
        let input = arguments::buffer("the input", input, input_bytes)?;
        let output = arguments::buffer("the output", output, output_bytes)?;
        Ok(comm.run_raw(call, input.cast(), output.cast())?)
    })
}

/// Returns when every rank has called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_barrier(comm: *const weftlink_comm) -> weftlink_result {
    let call = || Ok(Call::new(Kind::Barrier, 0));
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { run(comm, call, (std::ptr::null(), std::ptr::null_mut())) }
}

/// Copies the root's `data` to every rank's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_broadcast(
    comm: *const weftlink_comm,
    data: *mut c_void,
    bytes: usize,
    root: c_int,
) -> weftlink_result {
    let call = || Ok(Call::new(Kind::Broadcast, bytes).rooted_at(arguments::rank(root)?));
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { run(comm, call, (std::ptr::null(), data)) }
}

/// Combines the ranks' inputs of `count` elements. In place, `input` equals `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_allreduce(
    comm: *const weftlink_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: weftlink_type,
    op: weftlink_op,
) -> weftlink_result {
    let call = || reducing(Call::new(Kind::Allreduce, count), data_type, op);
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { run(comm, call, (input, output)) }
}

/// Combines the ranks' inputs, each of one block per rank, and gives rank r block r. In place,
/// `output` is this rank's block of `input`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_reduce_scatter(
    comm: *const weftlink_comm,
    input: *const c_void,
    output: *mut c_void,
    count_per_rank: usize,
    data_type: weftlink_type,
    op: weftlink_op,
) -> weftlink_result {
    let call = || reducing(Call::new(Kind::ReduceScatter, count_per_rank), data_type, op);
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { run(comm, call, (input, output)) }
}

/// Gives every rank all the ranks' inputs, in order. In place, `input` is this rank's block of
/// `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_allgather(
    comm: *const weftlink_comm,
    input: *const c_void,
    output: *mut c_void,
    bytes_per_rank: usize,
) -> weftlink_result {
    let call = || Ok(Call::new(Kind::Allgather, bytes_per_rank));
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { run(comm, call, (input, output)) }
}

/// Sends block r of `input` to rank r, and fills block r of `output` from rank r. In place, `input`
/// equals `output`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_alltoall(
    comm: *const weftlink_comm,
    input: *const c_void,
    output: *mut c_void,
    bytes_per_rank: usize,
) -> weftlink_result {
    let call = || Ok(Call::new(Kind::Alltoall, bytes_per_rank));
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { run(comm, call, (input, output)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_constant_names_its_type_or_operation() {
        let types = [
            WEFTLINK_I8,
            WEFTLINK_U8,
            WEFTLINK_I16,
            WEFTLINK_U16,
            WEFTLINK_I32,
            WEFTLINK_U32,
            WEFTLINK_I64,
            WEFTLINK_U64,
            WEFTLINK_F16,
            WEFTLINK_BF16,
            WEFTLINK_F32,
            WEFTLINK_F64,
        ];
        let named = types.map(|number| reduction(number, WEFTLINK_SUM).ok().unwrap().0.to_string());
        assert_eq!(named.join(" "), "i8 u8 i16 u16 i32 u32 i64 u64 f16 bf16 f32 f64");
        let ops = [
            WEFTLINK_SUM,
            WEFTLINK_PRODUCT,
            WEFTLINK_MIN,
            WEFTLINK_MAX,
            WEFTLINK_BIT_AND,
            WEFTLINK_BIT_OR,
            WEFTLINK_BIT_XOR,
        ];
        let named = ops.map(|number| reduction(WEFTLINK_U8, number).ok().unwrap().1);
        assert_eq!(
            named,
            [Op::Sum, Op::Product, Op::Min, Op::Max, Op::BitAnd, Op::BitOr, Op::BitXor]
        );
    }
}
