//! Short forms of the blocking collectives whose blocks have one length.

use std::ffi::{c_int, c_void};

use weftlink::{Communicator, Gpu};
use weftlink_collectives::{Call, Kind, Untyped};

use crate::arguments::{self, communicator};
use crate::result::{Failed, boundary};
use crate::{reductions, weftlink_comm, weftlink_data_type, weftlink_op, weftlink_result};

#[inline(always)]
fn reducing(call: Call, data_type: weftlink_data_type, op: weftlink_op) -> Result<Call, Failed> {
    Ok(call.reducing(reductions::data_type(data_type)?, reductions::op(op)?))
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
        let input = arguments::buffer("the input", input, input_bytes)?.cast();
        let output = arguments::buffer("the output", output, output_bytes)?.cast();
        if Gpu::may_be_in_use() {
            return run_anywhere(comm, call, input, output);
        }
        Ok(comm.run_raw(call, input, output)?)
    })
}

/// # Safety
/// As for [`run`].
#[inline(never)]
unsafe fn run_anywhere(
    comm: &Communicator,
    call: Call,
    input: *const u8,
    output: *mut u8,
) -> Result<(), Failed> {
    if [Gpu::holding(input)?, Gpu::holding(output)?] == [None; 2] {
        // SAFETY: the caller's promise.
        return Ok(unsafe { comm.run_raw(call, input, output) }?);
    }
    let untyped = Untyped { call, blocks: Default::default(), user: None, input, output };
    // SAFETY: the caller's promise.
    Ok(unsafe { comm.plan(untyped)?.run() }?)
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
    data_type: weftlink_data_type,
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
    data_type: weftlink_data_type,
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

/// Combines the ranks' inputs, and gives the root the result. The others' `output` is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_reduce(
    comm: *const weftlink_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: weftlink_data_type,
    op: weftlink_op,
    root: c_int,
) -> weftlink_result {
    let call = || {
        reducing(Call::new(Kind::Reduce, count).rooted_at(arguments::rank(root)?), data_type, op)
    };
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { run(comm, call, (input, output)) }
}

/// Gives the root all the ranks' inputs, in order. The others' `output` is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_gather(
    comm: *const weftlink_comm,
    input: *const c_void,
    output: *mut c_void,
    bytes_per_rank: usize,
    root: c_int,
) -> weftlink_result {
    let call = || Ok(Call::new(Kind::Gather, bytes_per_rank).rooted_at(arguments::rank(root)?));
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { run(comm, call, (input, output)) }
}

/// Gives rank r block r of the root's input. The others' `input` is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_scatter(
    comm: *const weftlink_comm,
    input: *const c_void,
    output: *mut c_void,
    bytes_per_rank: usize,
    root: c_int,
) -> weftlink_result {
    let call = || Ok(Call::new(Kind::Scatter, bytes_per_rank).rooted_at(arguments::rank(root)?));
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { run(comm, call, (input, output)) }
}

/// Gives rank r the inputs of ranks 0 to r, combined.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_scan(
    comm: *const weftlink_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: weftlink_data_type,
    op: weftlink_op,
) -> weftlink_result {
    let call = || reducing(Call::new(Kind::Scan, count), data_type, op);
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { run(comm, call, (input, output)) }
}

/// Gives rank r the inputs of ranks 0 to r - 1, combined. Rank 0's output is left as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_exclusive_scan(
    comm: *const weftlink_comm,
    input: *const c_void,
    output: *mut c_void,
    count: usize,
    data_type: weftlink_data_type,
    op: weftlink_op,
) -> weftlink_result {
    let call = || reducing(Call::new(Kind::ExclusiveScan, count), data_type, op);
    // SAFETY: the caller's pointers are valid during the call.
    unsafe { run(comm, call, (input, output)) }
}
